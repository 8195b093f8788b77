"""What a sparse GEMM computes: the dense one's Spec and Signature, with a packed weight."""

from dataclasses import replace
from functools import lru_cache

from cutgen.core.arch import HOPPER
from cutgen.core.errors import Refused
from cutgen.core.options import Options
from cutgen.core.signature import Signature
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.rows.form import TAKES as ROW_OPTIONS
from cutgen.families.gemm import compute as dense
from cutgen.families.gemm.formats.decoded import is_decoded
from cutgen.sparse import form
from cutgen.sparse.weight import TYPES

TAKES = frozenset(
    (
        *("dtype", "b_dtype", "out_dtype", "accumulate", "layout", "scale_a", "scale_b"),
        *("epilogue", "bias", "activation", "input", "interleaved", "constant_b", "batch_invariant"),
        *("tile", "stages", "cluster", "raster", "swizzle", "split_k", "pdl", "shape", "batch"),
        *ROW_OPTIONS,
    )
)

_KEYWORDS = ("n", "k", "b_format")

# What is narrower than in the dense family: the values that are left, and why.
_LIMITS = {
    "arch": ((HOPPER.name,), "its instructions are Hopper's"),
    "dtype": (TYPES, "it has no other kernels"),
    "b_dtype": (TYPES, "it has no other kernels"),
    "out_dtype": (("bf16", "fp16", "fp32"), "it does not quantise its output"),
    "accumulate": (("fp32", "fast"), "it has no other kernels"),
    "layout": (("rcr",), "it is called like a Linear layer"),
    "scale_a": (("tensor", "row"), "it has no block scales"),
    "scale_b": (("tensor", "col"), "it has no block scales"),
}


def check_limits(options: Options) -> None:
    for name, (allowed, reason) in _LIMITS.items():
        if options.get(name, allowed[0]) not in allowed:
            flag = "--" + name.replace("_", "-")
            raise Refused(
                f"--family sparse cannot take {flag} {options[name]}: {reason}. Use {flag} {', '.join(allowed)}.", name
            )


def make_spec(options: Options) -> Spec:
    check_limits(options)
    if is_decoded(dtype := options.get("dtype", "bf16"), b_dtype := options.get("b_dtype", dtype)):
        raise Refused(f"there are no mixed-type sparse kernels for {dtype} by {b_dtype}. Drop --b-dtype.", "b_dtype")
    spec = replace(dense.make_spec(options), family="sparse")
    if taken := next((item.name for item in spec.inputs if item.name in ("b_metadata", *_KEYWORDS)), None):
        raise Refused(f"an input cannot be called {taken}, which the packed weight brings. Rename it.", "input")
    return spec


def with_format(problem: Problem) -> Problem:
    """Adds the packed form's version as a size, so that the planner checks a C caller's too."""
    return Problem.of(**problem.to_json() | {"b_format": form.FORMAT})


@lru_cache(maxsize=256)
def signature(spec: Spec) -> Signature:
    """Returns the dense Signature with N and K as keywords, since the packed arrays are padded."""
    plain, keywords = dense.signature(spec), tuple((name, None) for name in _KEYWORDS)
    return Signature(
        (*plain.sizes, "b_format"), plain.arguments, True, (*keywords, *plain.keywords), "cutgen.sparse.compress"
    )
