"""Output and input, by every road that they can take."""

import pytest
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
