"""What the tests of edited and standalone kernels share."""

import shlex
from pathlib import Path

from tests.exports import sh
from tests.manual import blocks

MAINLOOP = "include/cutgen/sm90/mainloop.cuh"


def edit(path, old, new):
    """Replaces the first `old` in a file, and returns the number of its line."""
    text = Path(path).read_text()
    Path(path).write_text(text.replace(old, new, 1))
    return text[: text.index(old)].count("\n") + 1


def follow_guide(cli, *starts):
    """Runs those of the guide's commands that start so. Yields the document of each cutgen command."""
    for line in "".join(blocks("editing", "sh")).splitlines():
        if line.startswith("sed "):
            path = Path(shlex.split(line)[-1])
            before = path.read_text()
            sh(*shlex.split(line))
            assert path.read_text() != before, line
        elif line.startswith(starts):
            status, document = cli(*shlex.split(line)[1:], "--json")
            assert status == 0, document
            yield document


def build_project(folder, toolchain):
    """Builds a project without CMake, and returns its main."""
    sh("sh", Path(folder, "build.sh"), toolchain.cutlass.path, NVCC=toolchain.nvcc.path, CXX=toolchain.host.path)
    return Path(folder, "build/main").absolute()
