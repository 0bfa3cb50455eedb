"""The key, the private folders, and the cache's bound."""

import os

from muster.extensions import machine
from muster.system import cgroup


def test_the_key_changes_with_the_cpu_the_gpus_torch_the_compiler_and_flags_and_with_nothing_else(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(machine, "CPUINFO", tmp_path / "cpuinfo")

    def key(flags="avx2", mhz=2400, gpu="8.0", torch="2.8", compiler="12.2", **environ):
        machine.CPUINFO.write_text(f"processor\t: 0\ncpu MHz\t\t: {mhz}\nflags\t\t: fpu {flags}\n\nprocessor\t: 1\n")
        return machine.build_key({"torch": {"__version__": torch}, "compiler": {"says": compiler}}, [gpu], environ)

    assert key() == key(mhz=3100, SLURM_JOB_ID="7", HOSTNAME="other")
    changes = [{"flags": "avx2 avx512f"}, {"gpu": "9.0"}, {"torch": "2.9"}, {"compiler": "13.1"}, {"CPATH": "/x"}]
    assert len({key(), *(key(**change) for change in changes)}) == 1 + len(changes)


def test_compilers_stay_within_the_granted_cpus_and_memory(tmp_path, monkeypatch):
    assert machine.compiler_slots({"MAX_JOBS": "1"}, None) == machine.compiler_slots({}, 1) == 1
    assert machine.compiler_slots({"MAX_JOBS": "999"}, None) <= len(os.sched_getaffinity(0))
    limits = {
        "job/memory.max": 6 << 30,
        "job/step/memory.max": "max",
        "job/step/cpu.max": "400000 100000",
        "cpu,cpuacct/old/cpu.cfs_quota_us": 500000,
        "cpu,cpuacct/old/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    for name, value in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    for membership, cpus in (("0::/job/step\n", 4), ("0::/job/step\n3:cpu,cpuacct:/old\n", 5)):
        (tmp_path / "membership").write_text(membership)
        assert (cgroup.memory_limit(), cgroup.cpu_limit()) == (6 << 30, cpus)
    (tmp_path / "job/memory.max").write_text(str(3 << 30))
    assert machine.compiler_slots({}, None) == 1
