"""What differs between the shell and the nodes, or among the nodes."""

import pytest

SETTINGS = """
import os, resource as r, sys
print(*(r.getrlimit(kind)[0] for kind in (r.RLIMIT_NOFILE, r.RLIMIT_STACK, r.RLIMIT_CORE, r.RLIMIT_CPU)), oct(os.umask(0)), os.nice(0) >= 3, sys.flags.optimize)
"""


@pytest.mark.parametrize("backend", ["ssh", pytest.param("pdsh", marks=pytest.mark.slow)])
def test_what_the_shell_has_set_reaches_every_rank(desk, cluster, backend):
    desk.write("t.py", SETTINGS)
    line = f"ulimit -Sn 777; ulimit -Ss 65536; ulimit -Sc 8; ulimit -t 5000; umask 027; nice -n 3 muster python -O --backend {backend} --hosts node1,node2 t.py"
    assert (
        desk.spawn("bash", "-c", line, on=cluster["node1"]).wait(0).lines
        == [f"777 {64 << 20} 8192 5000 0o27 True 1"] * 2
    )


def test_a_launch_says_once_that_its_nodes_differ_in_torch(desk, cluster):
    site, arguments = (
        f"/tmp/site-{desk.folder.name}",
        ["run", "--quiet", "--hosts", "node[1-3]", desk.write("t.py", "")],
    )
    assert desk.run(*arguments, env={"PYTHONPATH": site}, on=cluster["node1"]).err == ""
    cluster["node3"].sh(f"mkdir -p {site}/torch && echo '__version__ = \"2.4.0\"' > {site}/torch/__init__.py")
    (line,) = desk.run(*arguments, env={"PYTHONPATH": site}, on=cluster["node1"]).err.splitlines()
    assert "differ in torch's version" in line and "on node[1-2]; 2.4.0 on node3" in line
