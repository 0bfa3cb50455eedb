"""Scripts that use MASTER_PORT in every way that is known, for the tests of the store on one host and on several."""

_HEAD = """
import datetime, os, socket, sys, time, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

def done(step):
    open(f"{step}.{rank}", "w").close()

def after(step, ranks=range(size)):
    while not all(os.path.exists(f"{step}.{each}") for each in ranks):
        time.sleep(0.01)

def meet(step):
    done(step); after(step)

def add_up(totals=[], **how):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60), **how)
    dist.all_reduce(total := torch.ones(1))
    assert total == dist.get_world_size()
    totals.append(total); time.sleep(0.05)  # Gloo's destructor can deadlock with a thread that frees a tensor
"""

# Files order the steps, so that each race is lost every time.
EVERY_WAY = (
    _HEAD
    + """
# Until a TCPStore wants the port, it is the script's, and a peer that dials early reaches nobody else.
if rank == 0:
    after("refused", range(1, size))
    with socket.create_server(("", port)) as server:
        for _ in range(1, size):
            with server.accept()[0] as link:
                link.sendall(b"own")
                link.recv(1)
else:
    assert socket.socket().connect_ex((host, port))
    done("refused")
    while (link := socket.socket()).connect_ex((host, port)):
        time.sleep(0.01)
    assert link.recv(3) == b"own"
    link.close()
meet("own")

# A client needs no server, nor rank 0.
if rank:
    early = dist.TCPStore(host, port, is_master=False, wait_for_workers=False)
    early.add("early", 1)
    done("early")
else:
    after("early", range(1, size))
    with socket.socket() as plain:  # the store lets go of its port
        plain.bind(("", port))
meet("bound")

# A script's own server finds the clients that came before it, and is empty when it is made anew.
for turn in range(2):
    store = dist.TCPStore(host, port, size, rank == 0)
    assert store.add("early", 0) == (0 if turn else size - 1)
    if rank == 0:
        for taken in (lambda: socket.create_server(("", port)), lambda: dist.TCPStore(host, port, 1, True)):
            try:
                taken()
                sys.exit("the port was given twice")
            except (OSError, RuntimeError) as error:
                assert "already in use" in str(error)
    add_up(store=store, rank=rank, world_size=size)
    dist.destroy_process_group()
    del store
    meet(f"closed{turn}")

# The others begin their second group while rank 0 still has its first.
for turn in range(2):
    if rank and turn:
        done("again")
    add_up()
    if rank == 0 and not turn:
        after("again", range(1, size)); time.sleep(0.2)
    dist.destroy_process_group()

# Some ranks sit out a smaller world.
if rank == 0:
    add_up(init_method="env://", rank=0, world_size=1); dist.destroy_process_group()
add_up()
kept = dist.distributed_c10d._get_default_store()

# Another port is torch's business.
if rank == 0:
    with socket.create_server(("", 0)) as probe:
        kept.set("port", str(probe.getsockname()[1]))
    kept.set("closed", "")
kept.wait(["closed"])
other = int(kept.get("port"))
dist.destroy_process_group()
add_up(init_method=f"tcp://{host}:{other}", rank=rank, world_size=size)
meet("other")
dist.destroy_process_group()

if rank == 0:
    lifeline = open("lifeline", "w"); __import__("fcntl").flock(lifeline, 2); done("locked")
    os._exit(0)
after("locked", [0]); __import__("fcntl").flock(open("lifeline"), 2); time.sleep(0.2)
kept.set("late", "rank 0 is gone")
print(kept.get("late").decode(), dist.TCPStore(host, port).add("new client", 0))
"""
)
