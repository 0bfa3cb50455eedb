"""Limits of processes."""

import sys

APPLY = """
import resource as r
from muster.system import limits
r.setrlimit(r.RLIMIT_STACK, (8 << 20, 16 << 20))
r.setrlimit(r.RLIMIT_CPU, (900, 900))
wanted = {r.RLIMIT_STACK: r.RLIM_INFINITY, r.RLIMIT_CPU: 60, r.RLIMIT_FSIZE: 1 << 30, r.RLIMIT_NOFILE: 99}
limits.ShellSettings(wanted, frozenset({r.RLIMIT_CPU}), 0o22, 0).apply()
print(*(r.getrlimit(kind)[0] for kind in (r.RLIMIT_STACK, r.RLIMIT_CPU, r.RLIMIT_FSIZE)), limits.open_files()[0])
"""


def test_a_limit_is_carried_up_to_the_nodes_hard_one_and_a_login_hosts_own_lowers_none(desk):
    assert desk.spawn(sys.executable, "-c", APPLY).wait(0).out == f"{16 << 20} 900 {1 << 30} 99\n"


def test_a_rank_that_runs_out_of_files_gets_a_cure(desk):
    desk.write("t.py", "import socket\nheld = [socket.socket() for _ in range(300)]")
    assert "ulimit -n" in desk.spawn("sh", "-c", "ulimit -Sn 256; muster run t.py").wait(1).verdict
