"""The manual's commands run, its links lead somewhere, and the code is laid out as it says."""

import ast
import graphlib
import re
import shlex
import shutil
import sys

import pytest
from harness import ROOT

from muster.cli import COMMANDS, options

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """From `muster` to the end of each line that has it; what stands before it is srun or mpirun."""
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if "muster" in words[:-1] and words[words.index("muster") + 1] in COMMANDS:
                yield words[words.index("muster") + 1 :]


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_the_commands_of_a_page_are_accepted(desk, page):
    """Their hosts are made up, so jobs are only planned. Commands that would reach out are only parsed."""
    shutil.copytree(ROOT / "examples", desk.folder / "examples")
    desk.write("hosts", "gpu01 slots=4\ngpu02 slots=4")
    desk.write("ds.json", "{}")
    desk.run("run", "--nproc-per-node", 4, desk.write("train.py", ""))
    for command, *rest in commands(page):
        for script in (word for word in rest if word.endswith(".py") and not (desk.folder / word).exists()):
            desk.write(script, "")
        if command in ("run", "torchrun", "deepspeed", "submit") and not {"mpi", "ray", "--ray-address"} & set(rest):
            desk.run(command, "--dry-run", *rest)
        elif command in ("ps", "show", "logs"):
            desk.run(command, *rest)
        else:
            flags = rest[: rest.index("--")] if "--" in rest else rest
            flags = flags[: next((at for at, word in enumerate(flags) if word.endswith(".py")), None)]
            known = desk.run(command, "--help").out
            assert all(flag.partition("=")[0] in known for flag in flags if flag.startswith("--")), rest


def test_the_python_examples_run(desk):
    for example in blocks(ROOT / "docs/python.md", "python"):
        desk.spawn(sys.executable, desk.write("example.py", example)).wait(0)


def test_the_example_profile_loads(desk):
    (text,) = blocks(ROOT / "docs/slurm.md", "toml")
    desk.write("muster.toml", text)
    assert "--account=project" in desk.run("submit", "--dry-run", "train.py").out


def test_every_link_leads_to_a_page_and_a_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = [
                re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in re.findall(r"(?m)^#+ (.*)", text)
            ]
            assert not anchor or anchor in headings, (page.name, target, anchor)


def test_the_reference_has_every_command_and_option():
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in COMMANDS if f"| `{name}` |" not in text] == []
    assert [
        name for name, option in options.OPTIONS.items() if f"`--{name}" not in text or option.help not in text
    ] == []


def test_imports_point_one_way():
    (line,) = re.findall(r"(?m)^    (api -> .*)", (ROOT / "docs/architecture.md").read_text())
    layers = [layer.split(", ") for layer in line.split(" -> ")]
    depth = {package: at for at, layer in enumerate(layers) for package in layer}
    for path in (ROOT / "launcher/muster").glob("*/**/*.py"):
        own = path.relative_to(ROOT / "launcher/muster").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("muster."):
                other = node.module.split(".")[1]
                assert "forkserver" not in path.parts and (other == own or depth[other] > depth[own]), (path, other)


def test_no_module_imports_itself_by_way_of_others():
    """What is imported only for annotations does not count."""
    source = ROOT / "launcher"
    paths = {".".join(path.relative_to(source).with_suffix("").parts): path for path in source.rglob("*.py")}
    imports = {
        name: {
            module
            for node in ast.walk(
                ast.parse(re.sub(r"if TYPE_CHECKING:\n(?:    .*\n|\n)+", "if 0: pass\n", path.read_text()))
            )
            if isinstance(node, ast.ImportFrom)
            for package in [name.rpartition(".")[0] + "." if node.level else ""]
            for stem in [(package + (node.module or "")).rstrip(".")]
            for module in (stem, *(f"{stem}.{alias.name}" for alias in node.names))
            if module in paths
        }
        for name, path in paths.items()
    }
    assert "muster.job.spec" in imports["muster.job.launch"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, and names the cycle
