"""torch's real lock, held by real processes, on extensions that muster did not build."""

import pytest
from harness import TORCH
from jit_support import add_baton_builder, builder

pytestmark = pytest.mark.skipif(TORCH >= (2, 14), reason="this torch holds a kernel lock, which ends with its owner")


@pytest.fixture
def site(site):
    return add_baton_builder(site)


def test_a_live_lock_is_left_even_if_its_owner_is_in_another_container(site, cluster):
    builder(site, site.build)
    site.write("nothing.py", "")
    own = f"--env=TORCH_EXTENSIONS_DIR={site.build.parent}"
    jobs = [site.run("run", "nothing.py"), site.run("run", own, "nothing.py", on=cluster["node1"])]
    assert (site.build / "lock").exists() and (site.build / "half.o").exists()
    assert not any("lock" in job.err for job in jobs)
