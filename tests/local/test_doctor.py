import shutil
import sys

import pytest
from harness import need
from jit_support import bare_venv, cudnn, examine, shared_library, toolkit


def test_tools_are_judged_by_running_them(site):
    python, _ = bare_venv(site.folder / "venv", torch_cuda="12.8")
    site.tool("ninja", "echo must run as root")
    site.tool("c++", """[ "$1" = --version ] && echo "c++ 4.8.5" || { echo "c++: error: no C++17" >&2; exit 1; }""")
    old = toolkit(site.folder / "cuda", 11080)
    variables = {"PATH": f"{site.bin}:/usr/bin:/bin", "CUDA_HOME": str(old)}
    found = examine(site, "ninja,compiler,nvcc", "--python", python, env=variables, code=1)
    assert "must run as root" in found["ninja"]["text"]
    assert found["ninja"]["cure"] == f"{python} -m pip install --force-reinstall ninja"
    assert "no C++17" in found["compiler"]["text"]
    assert "is CUDA 11.8, and torch was built with 12.8" in found["nvcc"]["text"]
    assert all(finding["level"] == "fault" and finding["cure"] for finding in found.values())


def test_a_missing_torch_and_python_header_are_faults(site):
    python, packages = bare_venv(site.folder / "venv")
    (packages / "headless.pth").write_text(
        "import sysconfig; sysconfig.get_config_vars()['installed_base'] = '/none'\n"
    )
    found = examine(site, "torch,python_h", "--python", python, code=1)
    assert found["torch"]["cure"] == f"{python} -m pip install torch"
    assert "Python.h is missing" in found["python_h"]["text"] and "-dev" in found["python_h"]["cure"]


def test_an_incomplete_cudnn_is_a_fault_until_a_whole_one_is_installed(site):
    python, packages = bare_venv(site.folder / "venv", torch_cuda="12.8")
    site.env["CUDA_HOME"] = str(toolkit(site.folder / "cuda", stray_cudnn=True))
    found = examine(site, "cudnn", "--python", python, code=1)["cudnn"]
    assert "lacks cudnn_version.h" in found["text"] and found["cure"].endswith("install nvidia-cudnn-cu12")
    wheel = cudnn(packages / "nvidia/cudnn")
    assert examine(site, "cudnn", "--python", python)["cudnn"]["text"] == f"9.1.0 ({wheel})"


def test_the_report_survives_a_check_that_hangs_and_one_that_crashes(site):
    python, packages = bare_venv(site.folder / "venv", torch_cuda="12.8")
    (packages / "mpi4py.py").write_text("import subprocess; subprocess.run(['sleep', '600'])")
    (packages / "torch/__init__.py").write_text("import os; os.kill(os.getpid(), 11)")
    found = examine(site, "mpi4py,devices,shm", "--python", python, "--timeout", 3, code=1)
    assert found["mpi4py"]["text"] == "no answer in 3 s"
    assert "killed by SIGSEGV" in found["devices"]["text"]
    assert found["shm"]["text"].startswith("/dev/shm")


@pytest.mark.parametrize("name", ["libcudart.so.11.0", "libnvf.so"])
def test_the_library_that_mpi4py_lacks_is_named_with_a_copy_and_the_cure_works(site, name):
    copy = shared_library(site.folder / "sdk/compilers/lib" / name, "int needed;")
    libmpi = shared_library(site.folder / "mpi/libmpi.so.40", "", "-Wl,--no-as-needed", copy)
    (site.folder / "sdk/bin").mkdir()
    site.env |= {"PATH": f"{site.env['PATH']}:{site.folder}/sdk/bin"}
    site.env |= {"MPI4PY_LIBMPI": str(libmpi)}
    found = examine(site, "mpi4py", code=1)["mpi4py"]
    assert f"{name} is not found; a copy is {copy}" in found["text"]
    assert "MPICC=" in found["cure"] and "--no-binary mpi4py" in found["cure"]
    load = f"{found['cure']}\n{sys.executable} -c \"import ctypes; ctypes.CDLL('{libmpi}')\""
    site.spawn("sh", "-c", load).wait(0)


def test_mpi4py_for_another_mpi_than_the_launchers_is_a_fault_and_the_cures_work(site):
    need(shutil.which("mpiexec.mpich") and shutil.which("mpiexec.openmpi"), "needs MPICH and Open MPI")
    site.tool("mpiexec", 'exec mpiexec.mpich "$@"')
    found = examine(site, "mpi4py", env={"MPI4PY_MPIABI": "openmpi"}, code=1)["mpi4py"]
    assert "loads Open MPI" in found["text"] and "launcher is MPICH's" in found["text"]
    assert found["cure"].startswith("MPICC=/usr/bin/mpicc.mpich ")

    site.env["MPI4PY_MPIABI"] = "mpich"  # Debian has no libmpi.so.12
    found = examine(site, "mpi4py", code=1)["mpi4py"]
    assert "libmpi.so.12 is not found; a copy is" in found["text"]
    assert "MPICH" in site.spawn("sh", "-c", f"{found['cure']}\nmuster doctor --only mpi4py").wait(0).out

    del site.env["MPI4PY_MPIABI"]
    site.write("train.py", "def later():\n    from mpi4py import MPI\n")
    launch = site.run("run", "train.py", env={"MPI4PY_MPIABI": "mpich"})
    assert "libmpi.so.12 is not found" in launch.err


def test_crays_mpi_with_gpu_support_needs_gtl_and_mpi_is_never_initialised(site):
    cray = shared_library(
        site.folder / "libcray.so",
        """
        #include <stdlib.h>
        #include <string.h>
        int MPI_Get_library_version(char *text, int *length) {
            *length = strlen(strcpy(text, "MPI VERSION    : CRAY MPICH version 8.1.28"));
            return 0;
        }
        int MPI_Init() { abort(); }
        int MPI_Init_thread() { abort(); }
        """,
    )
    gtl = shared_library(site.folder / "libmpi_gtl_cuda.so.0", "")
    site.tool("mpiexec", "echo mpiexec version 1.3.4 of Cray PALS")
    site.env["MPICH_GPU_SUPPORT_ENABLED"] = "1"
    site.env["MPI4PY_MPIABI"] = "openmpi"  # supplies the other symbols
    found = examine(site, "mpi4py", f"--env=LD_PRELOAD={cray}", code=1)["mpi4py"]
    assert "GTL" in found["text"] and "MPICC='cc -shared'" in found["cure"]
    examine(site, "mpi4py", f"--env=LD_PRELOAD={cray}:{gtl}")


def test_a_mistyped_check_is_refused(site):
    assert "is not one of python, torch" in site.run("doctor", "--only", "ninga", code=2).verdict
