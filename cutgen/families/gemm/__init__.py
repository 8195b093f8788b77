"""Dense GEMMs with a fused epilogue."""

from cutgen.core.options import SHARED
from cutgen.families.defaults import OPTIONS, TENSOR_RATE, arrange, bytes_moved
from cutgen.families.gemm.baseline import baselines
from cutgen.families.gemm.choose import alternatives, make_spec, options_of, problem_of, recipes, seconds, supports
from cutgen.families.gemm.compute import signature
from cutgen.families.gemm.expecting import expected, reference, sample
from cutgen.families.gemm.source import default_name, formula, source
from cutgen.families.gemm.space import space
from cutgen.families.gemm.testing import cases, default_problem, describe, draw, flops, spread

TAKES = SHARED

__all__ = [
    "OPTIONS",
    "TAKES",
    "TENSOR_RATE",
    "alternatives",
    "arrange",
    "baselines",
    "bytes_moved",
    "cases",
    "default_name",
    "default_problem",
    "describe",
    "draw",
    "expected",
    "flops",
    "formula",
    "make_spec",
    "options_of",
    "problem_of",
    "recipes",
    "reference",
    "sample",
    "seconds",
    "signature",
    "source",
    "space",
    "spread",
    "supports",
]
