"""Judges the toolchain by what tasks.describe found. A launch and `muster doctor` both ask here."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

INSTALL_COMPILER = "sudo apt-get install g++  # on Red Hat: sudo dnf install gcc-c++; or set CXX"


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warning", "fault"]
    text: str
    cure: str = ""  # a shell command
    bandwidth: float = 0  # in GB/s. It is not in the text, which is to be equal on nodes that are alike

    def __str__(self) -> str:
        return f"{self.text}\n  To cure it: {self.cure}" if self.cure else self.text


def pip_install(python: str, arguments: str) -> str:
    return f"{shlex.quote(python)} -m pip install {arguments}"


def first_line(text: str) -> str:
    return next(iter(text.strip().splitlines()), "")[:300]


def first_error(output: str) -> str:
    """The line of a compiler's output that names the cause."""
    line = re.search(r"^.*(\berror\b ?:|#error|undefined reference|cannot find -l|nvcc fatal).*", output, re.MULTILINE)
    return first_line(line[0]) if line else ""


def host_faults(facts: Mapping[str, Any], python: str) -> list[Finding]:
    """In what every extension needs."""
    findings = (ninja(facts, python), compiler(facts), python_header(facts))
    return [finding for finding in findings if finding.level != "ok"]


def ninja(facts: Mapping[str, Any], python: str) -> Finding:
    return _tool("ninja", facts["ninja"], r"^\d+\.\d+", pip_install(python, "--force-reinstall ninja"))


def compiler(facts: Mapping[str, Any]) -> Finding:
    return _tool("compiler", facts["compiler"], r"\d+\.\d+", INSTALL_COMPILER)


def python_header(facts: Mapping[str, Any]) -> Finding:
    header = facts["python"]["header"]
    if facts["has_header"]:
        return Finding("python_h", "ok", header)
    return Finding("python_h", "fault", f"{header} is missing", install_headers(facts))


def install_headers(facts: Mapping[str, Any]) -> str:
    python = "python" + ".".join(facts["python"]["version"].split(".")[:2])
    return f"sudo apt-get install {python}-dev  # on Red Hat: sudo dnf install {python}-devel"


def nvcc(facts: Mapping[str, Any], python: str) -> Finding:
    wanted = (facts["torch"] or {}).get("cuda")
    release = re.search(r"release (\d+)\.(\d+)", facts["nvcc"]["says"])
    if not wanted:
        return Finding("nvcc", "ok", f"{release[0] if release else 'none'}; torch has no CUDA, and needs none")
    cure = (
        pip_install(python, f'"cuda-toolkit[nvcc,cccl,cudart]=={wanted}.*"')
        if int(wanted.split(".")[0]) >= 13  # earlier wheels hold no nvcc
        else f"conda install -c conda-forge cuda-nvcc cuda-libraries-dev cuda-version={wanted}"
    ) + f"  # or set CUDA_HOME to a CUDA {wanted} toolkit"
    if not release:
        return _tool("nvcc", facts["nvcc"], "release", cure)
    text = f"{facts['nvcc']['path']} is CUDA {release[1]}.{release[2]}, and torch was built with {wanted}"
    if release[1] != wanted.split(".")[0]:
        return Finding("nvcc", "fault", text, cure)
    return Finding("nvcc", "ok", text)  # the releases of one major version work together


def _tool(name: str, tool: Mapping[str, Any], answer: str, cure: str) -> Finding:
    says = first_line(tool["says"])
    if not tool["path"]:
        return Finding(name, "fault", f"{tool['command']} is not found", cure)
    if not (tool["works"] and re.search(answer, tool["says"], re.MULTILINE)):
        return Finding(name, "fault", f'{tool["path"]} is not a working {name}: --version answers "{says}"', cure)
    return Finding(name, "ok", f"{says} ({tool['path']})")
