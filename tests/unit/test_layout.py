"""The code is laid out as docs/architecture.md says."""

import ast
import graphlib
import re

from harness import ROOT

SOURCE = ROOT / "launcher"
PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}


def modules_named_in(name, strings=True):
    """By any kind of import, those for annotations too; or in a string, by which another process is started."""
    package = name if PATHS[name].stem == "__init__" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(TREES[name]):
        match node:
            case ast.Import(aliases):
                found |= {alias.name for alias in aliases}
            case ast.ImportFrom(module, aliases, level):
                stem = ".".join(filter(None, [package.rsplit(".", level - 1)[0] if level else "", module]))
                found |= {whole if (whole := f"{stem}.{alias.name}") in PATHS else stem for alias in aliases}
            case ast.Constant(str() as text) if strings and text != "muster":
                found.add(text)
    return found & PATHS.keys() - {name}


def test_imports_point_one_way():
    (line,) = re.findall(r"(?m)^    (api -> .*)", (ROOT / "docs/architecture.md").read_text())
    depth = {package: at for at, layer in enumerate(line.split(" -> ")) for package in layer.split(", ")}
    assert "muster.agent.remote" in modules_named_in("muster.backends.base")
    for name in PATHS.keys() - {"muster", "muster.__main__"}:
        own = name.split(".")[1]
        for other in {module.split(".")[1] for module in modules_named_in(name) - {"muster"}} - {own}:
            assert own != "forkserver", name
            assert depth[other] > depth[own], (name, other)


def test_no_module_imports_itself_by_way_of_others():
    imports = {name: modules_named_in(name, strings=False) for name in PATHS if name != "muster"}
    assert "muster.job.spec" in imports["muster.job.launch"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, and names the cycle


def test_a_schedulers_variables_are_named_in_its_own_file_alone():
    for prefix, owner in {"SLURMD?|SRUN|SBATCH": "slurm", "PBS": "pbs", "LSB": "lsf", "RAY_JOB_CONFIG": "ray"}.items():
        users = {
            name
            for name, tree in TREES.items()
            for node in ast.walk(tree)
            if isinstance(node, ast.Constant) and re.search(rf"\b(?:{prefix})_", str(node.value))
        }
        assert users == {f"muster.schedulers.{owner}"}


def test_no_python_runs_between_a_fork_and_an_exec():
    """It can deadlock in a process with threads, as every muster process has."""
    assert [name for name, path in PATHS.items() if "preexec_fn" in path.read_text()] == []
