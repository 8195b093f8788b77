"""docs/layouts.md shows what the commands print and draw. CONTRIBUTING.md says how to refresh it."""

import re
from pathlib import Path

import pytest

from cutgen import cute
from cutgen.cli.layouts import layout
from cutgen.cli.swizzles import swizzle
from cutgen.cute import experiments, functions
from tests.examples import PAGE, examples
from tests.manual import blocks

TEXT = PAGE.read_text()


def test_the_output_and_the_pictures_are_current(cli):
    for args, pattern in examples():
        if "--kernel" not in args:  # tests/compile has that one
            assert re.match(pattern, cli(*args)[1]), args
    drawn, kept = ({path.name: path.read_text() for path in root.glob("layouts/*")} for root in (Path(), PAGE.parent))
    assert [name for name in drawn.keys() | kept.keys() if drawn.get(name) != kept.get(name)] == []
    assert set(re.findall(r"]\(layouts/(.*)\)", TEXT)) == kept.keys()


def test_the_python_example_runs():
    names = {}
    exec(blocks("layouts", "python")[0], names)
    assert (PAGE.parent / "layouts/compare.svg").read_text().startswith(names["picture"].svg())


@pytest.mark.parametrize("heading", ["To write", "Atom", "Tiling"])
def test_the_tables_expressions_are_read(heading):
    rows = re.search(rf"\| {heading} \|.*\n.*\n((?:\|.*\n)+)", TEXT)[1].splitlines()
    texts = [text for row in rows for text in re.findall(r"`(.*?)`", row.split("|")[2])]
    whole = [text for text in texts if not re.search(r"^\.|\bB\b", text)]
    assert len(whole) >= 4
    assert None not in map(cute.evaluate, whole)


def test_every_function_and_flag_is_there():
    names = [*functions.FUNCTIONS, *functions.QUERIES, *functions.TEMPLATES]
    assert [name for name in names if f"`{name}" not in TEXT] == []
    shared = {"--json", "--nvcc", "--ccbin", "--config"}
    options = [option for command in (layout, swizzle) for option in command.params if option.opts[0][0] == "-"]
    spellings = [{*option.opts, *option.secondary_opts} for option in options]
    assert [flags for flags in spellings if not flags & shared and not any(flag in TEXT for flag in flags)] == []
    assert f"runs {len(experiments.standard())} kernels" in TEXT
