"""Builds a GEMM that doubles its result with the step in docs/architecture.md, in place of its expression."""

from dataclasses import replace

from cutgen.families.gemm import GEMM
from cutgen.families.pipeline import Builder
from tests import catalog, manual

KERNELS = {"persistent": "--tile 128x128x64", "split-k": "--swap on --tile 64x16x128"}


def doubling(kernel):
    doubled, plain = (catalog.recipe(f"--mainloop cute {KERNELS[kernel]} --epilogue {e}") for e in ("2*acc", "acc"))
    source, (step,) = GEMM.source(plain), manual.blocks("architecture", "cpp")
    head, _, rest = source.text.partition("namespace {")
    rest = rest.replace("using Format =", "using Steps = cutgen::Steps<cutgen::step::Double>;\n  using Format =")
    text = f"{head}namespace cutgen::step {{\n{step}}}\nnamespace {{{rest}"
    return Builder().build_source(doubled, "doubling", replace(source, text=text), GEMM.supports(doubled)).artifact
