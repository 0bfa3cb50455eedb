"""The manual's commands run, its links lead somewhere, and the code is laid out as it says."""

import ast
import graphlib
import re

from harness import PAGES, ROOT

from muster.cli import COMMANDS, options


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
