"""DeepSpeed's real ops, which are built once for this file."""

import pytest
from harness import ROOT
from jit_support import Site

CONFIG = ROOT / "examples/ds_zero2_offload.json"
EXAMPLE = [ROOT / "examples/ds_zero2_offload.py", "--deepspeed_config", CONFIG]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("deepspeed"))
    site.watch_compiler()
    site.first = site.run("run", "--nproc-per-node", 2, *EXAMPLE, timeout=500)
    site.first_compiled = site.compiled()
    yield site
    site.close()


def test_zero2_with_offload_trains_on_ops_that_were_built_before_its_ranks(site):
    assert site.first_compiled == ["cpu_adam.cpp", "cpu_adam_impl.cpp", "shm.cpp", "shm_interface.cpp"]
    assert "built cpu_adam in" in site.first.err and "built deepspeed_shm_comm in" in site.first.err
    *_, before, _, after = next(line for line in site.first.lines if line.startswith("2 ranks")).split()
    assert float(after) < float(before)
    assert "not preloaded" not in site.first.err  # though DeepSpeed patches torch ahead of torch._dynamo's import


def test_new_hosts_get_the_ops_of_a_config_without_compiling(site, cluster):
    hosts = ["--hosts", "node[2-3]", f"--env=PATH={site.env['PATH']}", "--env=TMPDIR=/tmp"]
    hosts.append(f"--env=XDG_CACHE_HOME={site.home}/.cache")
    job = site.run("prebuild", *hosts, "--config", CONFIG, on=cluster["node1"])
    assert job.out.startswith("node[2-3]: cpu_adam, deepspeed_shm_comm in /tmp/")
    assert "building" not in job.err and site.log.read_text() == ""


def test_a_guessed_op_that_fails_is_a_warning_and_one_that_was_asked_for_an_error(site):
    site.write("lamb.py", "def unused():\n    from deepspeed.ops.lamb import FusedLamb\nprint('trained')")
    first, second = site.run("run", "lamb.py"), site.run("run", "lamb.py")
    assert first.lines == second.lines == ["trained"]
    assert "could not build fused_lamb" in first.err and "could not build fused_lamb" in second.err
    assert "building fused_lamb" in first.err and "building fused_lamb" not in second.err

    refused = site.run("run", "--prebuild", "fused_lamb", "lamb.py", code=1)
    assert "no op fused_lamb for the cpu accelerator" in refused.verdict and not refused.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "nothing to build"), (["--config", "none.json"], "cannot read"), (["--config", "bad.json"], "line 2")],
)
def test_prebuild_names_a_mistake_before_it_starts_anything(desk, arguments, message):
    desk.write("bad.json", '{"optimizer":\n ]}')
    assert message in desk.run("prebuild", *arguments, code=2).verdict
