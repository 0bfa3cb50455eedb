import json

import pytest
from harness import BIN
from store_programs import EVERY_WAY


@pytest.mark.parametrize(
    "line",
    [
        "run --nproc-per-node 3 job.py",
        "run --nproc-per-node 2 --no-python sh job.sh",
        pytest.param("run --nproc-per-node 2 --cold job.py", marks=pytest.mark.slow),
        pytest.param("torchrun --nproc-per-node 2 job.py", marks=pytest.mark.slow),
        pytest.param("deepspeed --num_gpus 2 job.py", marks=pytest.mark.slow),
    ],
)
def test_the_store_needs_no_rank_0_and_a_script_may_still_serve_its_port(desk, line):
    desk.write("job.py", EVERY_WAY)
    desk.write("job.sh", "python job.py; exit $?")
    job = desk.run(*line.split())
    assert job.out.count("rank 0 is gone 0") == (2 if " 3 " in line else 1), job
    assert "cold" not in job.err and "not preloaded" not in job.err


def test_the_agents_store_answers_as_torchs_does_and_only_on_loopback(desk):
    desk.write(
        "job.py",
        """
        import datetime, json, os, random, socket, threading, time, psutil, torch.distributed as dist
        port, brief = int(os.environ["MASTER_PORT"]), datetime.timedelta(milliseconds=20)
        ours, theirs = (dist.TCPStore("localhost", each, None, True) for each in (port, 0))
        listeners = [
            (each.laddr.ip, each.pid == os.getpid())
            for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port
        ]
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
            assert not stranger.recv(1)

        draw = random.Random(1)
        key, number, queue = (lambda kind=kind: kind + draw.choice("abc") for kind in ("k", "n", "q"))
        value = lambda: draw.choice(["", "x", "y", "é" * 200_000])
        calls = {
            "set": lambda: (key(), value()), "append": lambda: (key(), value()), "get": lambda: (key(),),
            "compare_set": lambda: (key(), value(), value()), "delete_key": lambda: (draw.choice([key, number])(),),
            "add": lambda: (number(), draw.randint(-2**40, 2**40)), "check": lambda: ([key(), queue()],),
            "multi_set": lambda: ([key(), key()], [value(), value()]), "multi_get": lambda: ([key(), number()],),
            "wait": lambda: ([key(), number()], brief), "num_keys": tuple, "list_keys": tuple,
            "queue_push": lambda: (queue(), value()), "queue_pop": lambda: (queue(), False), "queue_len": lambda: (queue(),),
        }
        def answer(store, name, arguments):
            if name.endswith("get") and not store.check(arguments[0] if name == "multi_get" else list(arguments)):
                return None
            if name == "wait" and store.check(arguments[0]):
                arguments = arguments[:1]
            try:
                found = getattr(store, name)(*arguments)
            except Exception as error:
                return type(error)
            return sorted(found) if name == "list_keys" else found
        names = [name for name in calls if hasattr(ours, name)]
        for _ in range(400):
            arguments = calls[name := draw.choice(names)]()
            assert answer(ours, name, arguments) == answer(theirs, name, arguments), name

        def in_threads(count, work, then=lambda: None):
            found = []
            threads = [threading.Thread(target=lambda: found.append(work(dist.TCPStore("localhost", port)))) for _ in range(count)]
            [each.start() for each in threads]
            time.sleep(0.1)
            early = len(found)
            then()
            [each.join() for each in threads]
            assert not early
            return sorted(found, key=str)
        assert in_threads(2, lambda store: store.multi_get(["1", "2"]), lambda: ours.multi_set(["2", "1"], "b a".split())) == [[b"a", b"b"]] * 2
        if hasattr(ours, "queue_pop"):
            assert in_threads(2, lambda store: store.queue_pop("jobs"), lambda: [ours.queue_push("jobs", each) for each in "ab"]) == [b"a", b"b"]
        if hasattr(ours, "barrier"):
            assert in_threads(2, lambda store: store.barrier("all", 3), lambda: ours.barrier("all", 3)) == [None] * 2

        # A server that is handed its socket, as vLLM's is, keeps the client that came first.
        del ours
        early = dist.TCPStore("localhost", port)
        early.set("first", "here")
        own = socket.create_server(("127.0.0.1", port))
        handed = dist.TCPStore("localhost", port, None, True, master_listen_fd=own.fileno())
        assert handed.get("first") == b"here"
        del handed
        own.close()
        try:
            dist.TCPStore("localhost", port, 2, True, datetime.timedelta(seconds=1))
        except RuntimeError as error:
            print(json.dumps({"listeners": listeners, "alone": str(error)}))
        """,
    )
    (report,) = desk.run("run", "--nproc-per-node", 1, "job.py").reports
    assert report == {
        "listeners": [["127.0.0.1", False]],
        "alone": "Timed out after 1 seconds waiting for clients. 1/2 clients joined.",
    }


@pytest.mark.slow
def test_a_rank_may_be_one_process_after_another_and_may_spawn_the_next(desk):
    desk.write(
        "job.py",
        """
        import multiprocessing, sys, torch, torch.distributed as dist
        def add_up():
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.ones(1))
            print("sum", total.item())
            dist.destroy_process_group()
        if __name__ == "__main__":
            add_up()
            if sys.argv[1:]:
                (child := multiprocessing.get_context("spawn").Process(target=add_up)).start()
                child.join()
        """,
    )
    two = "--nproc-per-node", 2
    assert desk.run("run", *two, "--no-python", "sh", "-c", "python job.py && python job.py").out.count("sum 2.0") == 4
    assert desk.run("run", *two, "job.py", "spawn").out.count("sum 2.0") == 4


def test_a_python_that_a_program_starts_keeps_its_path_and_its_own_sitecustomize(desk):
    desk.write("lib/sitecustomize.py", "MINE = True")
    show = "import json, sys; print(json.dumps([sys.path, sorted(sys.modules), hasattr(sys.modules.get('sitecustomize'), 'MINE')]))"
    for env in ({"PYTHONPATH": str(desk.folder / "lib")}, {"PYTHONPATH": None}):
        plain = desk.spawn(BIN / "python", "-c", show, env=env).wait(0)
        job = desk.run("run", "--no-python", "python", "-c", show, env=env)
        assert json.loads(job.out) == json.loads(plain.out) and "sitecustomize" not in job.err


@pytest.mark.sites
def test_nccls_monitor_is_quiet_when_rank_0_ends_first_so_that_a_hang_is_found(desk, cuda_python):
    desk.write(
        "job.py",
        """
        import os, time, torch, torch.distributed as dist
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(x := torch.ones(8, device="cuda")); x[0].item()
        if rank:
            time.sleep(999)
        """,
    )
    job = desk.run("run", "--python", cuda_python, "--nproc-per-node", 2, "--hang-timeout", 20, "job.py", code=124)
    assert "TCPStore" not in job.err and "job.py:6" in job.err
