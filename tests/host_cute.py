"""Compiles and runs C++ CuTe on the host, as the reference for cutgen.cute."""

import re
import subprocess

from cutgen import cute
from cutgen.jit.render import INCLUDE
from cutgen.jit.toolchain import toolkit_root


def run_on_host(toolchain, folder, text, *flags):
    """The lines that a C++ program prints."""
    (folder / "reference.cpp").write_text(text)
    cuda = toolkit_root(toolchain.nvcc) / "include"
    command = [toolchain.host.path, "-std=c++17", "-w", *flags, "reference.cpp", "-o", "reference"]
    command += [f"-I{path}" for path in (toolchain.cutlass.path, INCLUDE, cuda, cuda / "cccl")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    errors = [line[:400] for line in done.stderr.splitlines() if re.search("error|undefined", line)]
    assert not done.returncode, "\n".join(errors[:10])
    return subprocess.run([folder / "reference"], capture_output=True, text=True, check=True).stdout.splitlines()


def cpp(value):
    """A static C++ value, in a form that `cutgen layout` reads too."""
    if isinstance(value, tuple):
        return f"make_tile({', '.join(map(cpp, value))})"
    return "_" if value is None else f"Int<{value}>{{}}" if isinstance(value, int) else f"{value.cpp}{{}}"


def random_shape(rng, depth=2):
    if depth == 0 or rng.random() < (0.15, 0.7)[depth == 1]:
        return rng.choice([1, 2, 2, 2, 3, 4, 4, 6, 8])
    return tuple(random_shape(rng, depth - 1) for _ in range(rng.choice([1, 2, 2, 2, 3])))


def random_layout(rng, depth=2):
    """Compact in any order, with gaps, with broadcasts, or with any strides at all."""
    shape = random_shape(rng, depth)
    extents = cute.tuples.leaves(shape)
    strides, reach, kind = [0] * len(extents), 1, rng.choice(["compact", "compact", "gaps", "zeros", "any"])
    for place in rng.sample(range(len(extents)), len(extents)):
        reach = reach * rng.choice([1, 1, 2]) + (rng.random() < 0.2) if kind == "gaps" else reach
        if kind != "zeros" or rng.random() < 0.6:
            strides[place] = rng.choice([0, 1, 2, 3, 4, 6, 8, 12]) if kind == "any" else reach
            reach *= extents[place]
    layout = cute.Layout(shape, cute.tuples.nest_like(shape, iter(strides)))
    return layout if layout.size <= 400 else random_layout(rng, depth)


def random_tiler(rng, layout):
    if rng.random() < 0.45:
        return random_layout(rng, rng.choice([0, 1, 1]))
    parts = [rng.choice([2, 3, 4, random_layout(rng, 0), None]) for _ in range(rng.randint(1, layout.rank))]
    return tuple(parts) if rng.random() < 0.9 else rng.choice([2, 4, 6])
