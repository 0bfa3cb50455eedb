"""The manual's options exist, and its Python examples and profiles run."""

import re
import sys

from harness import PAGES, ROOT

from muster.cli import COMMANDS


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_every_command_in_the_manual_has_only_options_that_exist(desk):
    """Also those in running text, which test_manual_commands.py does not type."""
    text = "\n".join(page.read_text() for page in PAGES)
    for command in COMMANDS:
        lines = re.findall(rf"muster {command} (-.*?)(?: -- | -m |\.py|[`#|]|$)", text, re.MULTILINE)
        flags = {flag for line in lines for flag in re.findall(r"(?<!\S)--[\w-]+", line)}
        of_sbatch = {"--gpus-per-node", "--time"} if command == "submit" else set()
        known = set(re.findall(r"--[\w-]+", desk.run(command, "--help").out))
        assert flags <= known | of_sbatch and (flags or command != "run"), command


def test_the_python_examples_run(desk):
    for example in blocks(ROOT / "docs/python.md", "python"):
        desk.spawn(sys.executable, desk.write("example.py", example)).wait(0)


def test_the_example_profile_loads(desk):
    (text,) = blocks(ROOT / "docs/slurm.md", "toml")
    desk.write("muster.toml", text)
    assert "--account=project" in desk.run("submit", "--dry-run", "train.py").out
