"""Output and input, by every road that they can take."""

import subprocess

import pytest
from harness import BIN, need_programs, until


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
