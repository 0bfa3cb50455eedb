"""The manual's links lead somewhere, and its reference is whole."""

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
