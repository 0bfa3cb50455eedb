"""A small torch extension through real jobs, with the real compiler and ninja."""

import pytest
from jit_support import BY_SOURCES, add_tiny_extension


@pytest.fixture
def site(site):
    return add_tiny_extension(site)


def test_a_compile_error_is_shown_once_with_its_hosts_first_error_and_log(site, cluster):
    site.write("muster.toml", BY_SOURCES)
    site.write("tiny.cpp", "int one() { return first; }\nint two() { return second; }\n")
    variables = [f"--env=XDG_CACHE_HOME={site.folder}/cache", "--env=TMPDIR=/tmp"]
    job = site.run("run", "--hosts", "node[1-2]", *variables, "nothing.py", on=cluster["node1"], code=1)
    assert job.err.count("tiny.cpp:1:20: error:") == 1
    assert "node[1-2]" in job.verdict and "second" not in job.err
    log = job.verdict.partition("The full log is ")[2].split()[0]
    assert "second" in cluster["node3"].sh(f"cat {log}")
