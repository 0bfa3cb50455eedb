import signal
import subprocess

import pytest
from harness import ROOT, Cluster, Desk, installed, need_programs
from hypothesis import HealthCheck, settings
from jit_support import Site
from peers import Peers

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts a background command with SIGINT ignored, and every job would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
COSTS = ("unit", "local", "cluster", "gpu")  # the folders, each of which is a marker too


def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(item.path.parent.name if item.path.parent.name in COSTS else "local")
    for marker in ("slow", "sites"):
        if marker not in config.option.markexpr:
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture
def desk(tmp_path):
    """Every test that uses this also checks that no process is left behind."""
    desk = Desk(tmp_path)
    yield desk
    desk.close()


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    need_programs("cc")
    subprocess.run([ROOT / "tests/fakegpu/build", folder := tmp_path_factory.mktemp("fakegpu")], check=True)
    return folder


@pytest.fixture
def fake_gpus(desk, fake_driver):
    """Gives the desk's jobs four stand-in GPUs, and returns the folder of their state. See fakegpu/README.md."""
    (state := desk.folder / ".gpus").mkdir()
    desk.env |= {"LD_PRELOAD": f"{fake_driver}/libfakegpu.so", "LD_LIBRARY_PATH": str(fake_driver)}
    desk.env |= {"FAKEGPU_DIR": str(state), "CUDA_VISIBLE_DEVICES": None}
    return state


@pytest.fixture
def cuda_python(fake_gpus):
    """An interpreter with the CUDA build of torch, for --python. Mark the test `sites`."""
    return installed("cuda") / "bin/python"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Three hosts with sshd. A test that changes them uses `own_cluster`."""
    with Cluster(tmp_path_factory.getbasetemp(), 3, ["pdsh"]) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def slurm_cluster(tmp_path_factory):
    """Three hosts with Slurm and both MPIs; each has a loopback name and a decoy docker0."""
    yield from with_slurm(tmp_path_factory)


@pytest.fixture(scope="session")
def newer_cluster(tmp_path_factory):
    """The same with Slurm 24.11 and Open MPI 5."""
    yield from with_slurm(tmp_path_factory, LAB_OVER=str(installed("newer")))


def with_slurm(tmp_path_factory, **env):
    programs = ["slurmctld", "munged", "mpirun.openmpi", "mpiexec.mpich"]
    with Cluster(tmp_path_factory.getbasetemp(), 3, programs, **env) as cluster:
        cluster.do("slurm")
        cluster.do("quirk", "all", "loopback", "docker0")
        yield cluster


@pytest.fixture(scope="session")
def mpi_cluster(cluster):
    need_programs("mpirun.openmpi", "mpiexec.mpich")
    return cluster


@pytest.fixture
def own_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.getbasetemp(), 3, ["pdsh", "nft"]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def peers():
    peers = Peers()
    yield peers
    peers.close()


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()
