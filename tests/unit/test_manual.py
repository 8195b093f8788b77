"""The manual's kernel commands are accepted, its links lead somewhere, and it names every kernel option."""

import re
import shlex

import pytest

from cutgen.core.options import OPTIONS
from tests.manual import PAGES, ROOT, blocks

WITHOUT_RUNNING = {"build": ["check"], "profile": ["check"], "sweep": ["sweep", "--dry-run", "--no-baseline"]}
COMMANDS = [
    words[1:]
    for page in PAGES
    if page != "editing"  # whose commands need its folders, and which tests/compile/test_edited.py runs
    for block in blocks(page, "sh")
    for line in block.replace("\\\n", " ").splitlines()
    if (words := shlex.split(line, comments=True))[0] == "cutgen" and words[1] in WITHOUT_RUNNING
    if "--help" not in words
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_is_accepted(cli, executor, words):
    status, result = cli(*WITHOUT_RUNNING[words[0]], *words[1:], "--json")
    assert (status, result["ok"], result.get("warnings", [])) == (0, True, [])


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = "".join(PAGES[page].read_text().split("```")[::2])
    for name, anchor in re.findall(r"]\(([^)#:]*)#?([^):]*)\)", prose):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), (name, anchor)


def test_every_page_and_option_is_listed():
    readme, everything = PAGES["README"].read_text(), "".join(path.read_text() for path in PAGES.values())
    assert [page for page in PAGES if page != "README" and f"({PAGES[page].relative_to(ROOT)})" not in readme] == []
    assert [option.flag for option in OPTIONS.values() if f"`{option.flag}" not in everything] == []


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"README", "architecture"}))
def test_a_page_starts_with_an_example(page):
    assert re.match(r"# .*\n\n(.*:\n\n)?```", PAGES[page].read_text())


def test_ci_runs_the_commands_that_the_manual_gives():
    script = (ROOT / ".ci/run").read_text()
    [readme] = [block.strip() for block in blocks("README", "sh") if "pytest" in block]
    [with_torch] = re.findall(r"pytest \$\(grep.*", PAGES["CONTRIBUTING"].read_text())
    assert readme in script
    assert with_torch in script
