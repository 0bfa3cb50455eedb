"""Output and input, by every road that they can take."""

import subprocess

import pytest
from harness import BIN, need_programs, until
from programs import AWKWARD_ARGUMENTS

WAYS = {
    "local": ["--nproc-per-node", 4],
    "ssh": ["--hosts", "node[2-3]:2"],
    "pdsh": ["--backend", "pdsh", "--hosts", "node[2-3]:2"],
    "slurm": ["--nnodes", 2, "--nproc-per-node", 2],
    "openmpi": ["--backend", "mpi", "--mpi-flavour", "openmpi", "--hosts", "node[2-3]:2"],
    "mpich": ["--backend", "mpi", "--mpi-flavour", "mpich", "--hosts", "node[2-3]:2"],
}


@pytest.fixture(params=WAYS)
def start(request, desk):
    """Starts a job of four ranks."""
    name = request.param
    on = None if name == "local" else request.getfixturevalue("cluster" if "sh" in name else "slurm_cluster")["node1"]
    prefix = ["salloc", "-Q", "-N2"] if name == "slurm" else []
    return lambda *arguments, **more: desk.spawn(
        *prefix, "muster", "run", "--quiet", *WAYS[name], *arguments, on=on, **more
    )


def test_lines_stay_whole_streams_stay_apart_and_bytes_are_unchanged(desk, start):
    script = r"""
    import os, sys
    rank = os.environ["RANK"].encode()
    for _ in range(500):
        for piece in (rank * 30, b"\xff\0\r\x1b@muster:1.", rank * 30, b"\n"):
            os.write(1, piece)
    sys.stdout.buffer.write(rank * 5_000_000 + b"\n")
    print("error of", rank.decode(), file=sys.stderr)
    if rank == b"3":
        os.write(2, b"last words")
        os._exit(0)
    """
    job = start(desk.write("o.py", script)).wait(0)
    expected = []
    for rank in (b"0", b"1", b"2", b"3"):
        expected += [rank * 30 + b"\xff\0\r\x1b@muster:1." + rank * 30] * 500 + [rank * 5_000_000]
    lines = job.bytes.split(b"\n")
    assert lines.pop() == b"" and len(lines) == len(expected) and bool(sorted(lines) == sorted(expected))
    assert sorted(job.err.splitlines()) == [*(f"error of {rank}" for rank in range(4)), "last words"]


def test_arguments_arrive_and_stdin_reaches_the_chosen_rank_alone(desk, start):
    script = "import hashlib, json, os, sys\ndata = sys.stdin.buffer.read()\n"
    script += "print(json.dumps(dict(rank=os.environ['RANK'], argv=sys.argv[1:], same=data == bytes(range(256)) * 900, size=len(data))))"
    job = start("--stdin-rank", 3, desk.write("i.py", script), *AWKWARD_ARGUMENTS, input=bytes(range(256)) * 900)
    assert [(report["same"], report["size"]) for report in job.wait(0).reports] == [(False, 0)] * 3 + [(True, 230400)]
    assert all(report["argv"] == AWKWARD_ARGUMENTS for report in job.reports)


def test_a_progress_bar_moves_and_a_failure_elsewhere_is_the_last_word(desk, start):
    script = r"""
    import os, sys, time
    if os.environ["RANK"] == "3":
        for percent in (10, 20):
            print(f"\r{percent}%", end="", file=sys.stderr)
            while not os.path.exists(f"seen{percent}"):
                time.sleep(0.02)
        sys.exit(5)
    time.sleep(600)
    """
    job = start(desk.write("b.py", script))
    for percent in (10, 20):
        job.wait_for(f"{percent}%")
        desk.write(f"seen{percent}", "")
    assert job.wait(5).verdict.startswith("rank 3 on ")


def test_stdin_reaches_rank_0_by_default(desk):
    script = desk.write("i.py", "import os, sys; print(os.environ['RANK'], repr(sys.stdin.read()))")
    assert desk.run("run", "--nproc-per-node", 2, script, input=b"hi").lines == ["0 'hi'", "1 ''"]


def test_label_prefixes_every_line(desk):
    script = desk.write("l.py", r"import sys; sys.stdout.write('a\n\nb\r\n\rc\rd\n')")
    assert desk.run("run", "--label", script).bytes == b"[0] a\n[0] \n[0] b\r\n[0] \r[0] c\r[0] d\n"


def test_an_unfinished_line_is_shown_but_never_continued_by_another_rank(desk):
    script = """
    import os, time
    def wait(name):
        while not os.path.exists(name): time.sleep(0.02)
    if os.environ["RANK"] == "0":
        print("loading...", end=""); wait("second"); print()
    else:
        wait("first"); print("other")
    """
    job = desk.start("run", "--nproc-per-node", 2, desk.write("u.py", script))
    job.wait_for("loading...")
    desk.write("first", "")
    job.wait_for("other")
    desk.write("second", "")
    assert job.wait(0).out == "loading...\nother\n"


def test_a_full_disk_under_stdout_is_reported_and_does_not_end_the_job(desk):
    with open("/dev/full", "wb") as full:
        job = desk.run("run", desk.write("p.py", "print('x'); import time; time.sleep(0.2)"), stdout=full)
    assert "No space left" in job.err and desk.run("logs").out == "x\n"


@pytest.mark.parametrize("where", ["local", "remote"])
def test_on_a_terminal_ranks_see_a_terminal_and_pdb_works(desk, request, where):
    need_programs("tmux")
    script = """
    import os, sys
    if os.environ["RANK"] == "1":
        print("terminals", sys.stdin.isatty(), sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size()[0])
        answer = 6 * 7
        breakpoint()
        print("went", "on")
    """
    on = request.getfixturevalue("cluster")["node1"] if where == "remote" else None
    place = "--hosts node2,node3" if on else "--nproc-per-node 2"
    command = f"{BIN}/muster run {place} --stdin-rank 1 --hang-timeout 1 {desk.write('t.py', script)}; echo ended $?; sleep 600"
    if on:
        command = f"{' '.join(map(str, on.prefix))} {command}"

    def tmux(*arguments):
        env = desk.env | (on.env if on else {}) | {"SHELL": "/bin/sh"}
        return subprocess.check_output(["tmux", "-S", "tmux", *arguments], cwd=desk.folder, env=env, text=True)

    def expect(text):
        until(lambda: text in tmux("capture-pane", "-p"), lambda: f"{text!r} in\n{tmux('capture-pane', '-p')}", 60)

    tmux("new-session", "-d", "-x", "111", "-y", "40", command)
    try:
        expect("terminals True True True 111")
        expect("(Pdb)")
        tmux("send-keys", "__import__('time').sleep(2.5) or answer + 1", "Enter")  # a prompt is not a hang
        expect("43")
        tmux("send-keys", "c", "Enter")
        expect("went on\nended 0")
    finally:
        tmux("kill-server")
