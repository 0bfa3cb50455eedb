"""What the tests of extensions, `muster env` and `muster doctor` share."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from harness import BIN, Desk


class Site(Desk):
    """A user with a home of their own and a bare environment, on a node with a disk of its own."""

    def __init__(self, folder):
        super().__init__(folder)
        self.home, self.bin = folder / "home", folder / "bin"
        self.home.mkdir()
        self.cache = self.home / ".cache/muster/builds"
        self.env = {"HOME": str(self.home), "PATH": f"{BIN}:{self.bin}:/usr/local/bin:/usr/bin:/bin"}
        self.new_node()

    def new_node(self):
        disk = self.folder / f"disk{len(list(self.folder.glob('disk*')))}"
        disk.mkdir()
        self.env["TMPDIR"] = str(disk)
        self.local = disk / f"muster-builds-{os.geteuid()}"

    def tool(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n")

    def watch_compiler(self):
        """The real compiler, which logs its calls. While the file `hold` exists, it stalls on a half-written output."""
        self.log, self.hold = self.folder / "compiled", self.folder / "hold"
        self.log.touch()
        self.tool(
            "c++",
            f"""case "$*" in *" -o "*)
                if [ -e {self.hold} ]; then
                    for word; do [ "$before" != -o ] || echo half >"$word"; before=$word; done
                fi
                echo "by${{RANK:+_rank}} $*" >>{self.log}
                while [ -e {self.hold} ]; do sleep 0.05; done
            esac
            exec /usr/bin/c++ "$@" """,
        )

    def compiled(self):
        """The source files compiled since the last call, each marked if a rank did it."""
        calls = [line.split() for line in self.log.read_text().splitlines()]
        self.log.write_text("")
        return sorted(
            Path(call[call.index("-c") + 1]).name + " by a rank" * (call[0] == "by_rank")
            for call in calls
            if "-c" in call
        )


def cudnn(root, major=9, library=True):
    """cuDNN's layout, with one function: its wheel is too large for a test."""
    (root / "include").mkdir(parents=True)
    (root / "lib").mkdir()
    (root / "include/cudnn.h").write_text('#include "cudnn_version.h"\n#include "cudnn_graph.h"\n')
    (root / "include/cudnn_graph.h").write_text('extern "C" int cudnnGetVersion();\n')
    numbers = {"MAJOR": major, "MINOR": 1, "PATCHLEVEL": 0}
    (root / "include/cudnn_version.h").write_text("".join(f"#define CUDNN_{k} {v}\n" for k, v in numbers.items()))
    if library:
        shared_library(root / f"lib/libcudnn.so.{major}", f"int cudnnGetVersion() {{ return {major}; }}")
    return root


def shared_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-", "-xnone", *flags]
    subprocess.run(command, input=source.encode(), check=True)
    return path


def toolkit(root, version=12080, stray_cudnn=False):
    (root / "include").mkdir(parents=True)
    (root / "bin").mkdir()
    (root / "include/cuda_runtime_api.h").write_text(f"#define CUDART_VERSION {version}\n")
    release = f"{version // 1000}.{version % 1000 // 10}"
    (root / "bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    (root / "bin/nvcc").chmod(0o755)
    if stray_cudnn:  # of cuDNN 8, whose siblings have other names than those of 9
        (root / "include/cudnn.h").write_text('#include "cudnn_version.h"\n#include "cudnn_ops_infer.h"\n')
    return root


def bare_venv(root, torch_cuda=None):
    """An interpreter without muster or ninja. Returns it and its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
    (packages,) = root.glob("lib/python3*/site-packages")
    if torch_cuda:  # only what is read without importing torch
        (packages / "torch").mkdir()
        (packages / "torch/__init__.py").touch()
        (packages / "torch/version.py").write_text(f"__version__ = '2.8.0'\ncuda: Optional[str] = '{torch_cuda}'\n")
    return root / "bin/python", packages


# Python's C API compiles in a fraction of a second, and torch/extension.h in half a minute.
SOURCE = """
    #include <Python.h>
    static PyObject *answer(PyObject *, PyObject *) { return PyLong_FromLong(42); }
    static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny", nullptr, -1, methods};
    PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&module); }
"""

BY_SOURCES = '[[extension]]\nname = "tiny"\nsources = ["tiny.cpp"]\n'


BATON = Path(importlib.util.find_spec("torch").origin).parent / "utils/file_baton.py"  # spares importing torch


def builder(site, folder, **settings):
    folder.mkdir(parents=True)
    (folder / "whole.o").touch()
    (folder / "build.ninja").touch()
    return site.spawn(sys.executable, "build.py", folder, "hold", **settings).wait_for("holding")


def add_tiny_extension(site):
    site.watch_compiler()
    site.write("tiny.cpp", SOURCE)
    site.write(
        "kernels.py",
        """
        from torch.utils.cpp_extension import load
        def tiny():
            return load("tiny", ["tiny.cpp"])
        """,
    )
    site.write("train.py", "import kernels\nprint(kernels.tiny().answer())")
    site.write("nothing.py", "")
    return site


def add_baton_builder(site):
    site.write(
        "build.py",
        f"""
        import runpy, sys, time
        baton = runpy.run_path("{BATON}")["FileBaton"](sys.argv[1] + "/lock")
        if not baton.try_acquire():
            baton.wait()
        elif sys.argv[2:]:
            time.sleep(0.05)
            open(sys.argv[1] + "/half.o", "w").close()
            print("holding", flush=True)
            time.sleep(600)
        else:
            baton.release()
        """,
    )
    site.build = site.home / ".cache/torch_extensions/py311_cpu/theirs"
    return site


def examine(site, checks, *options, code=0, **settings):
    report = json.loads(site.run("doctor", "--json", "--only", checks, *options, code=code, **settings).out)
    assert report["ok"] == (code == 0)
    return {finding["check"]: finding for finding in report["findings"]}
