"""What a GEMM stores besides one float matrix: a quantised output, further ones, and a norm or a stage of one."""

import re
from typing import Any, NamedTuple

from cutgen.core.dtypes import FLOATS, LARGEST
from cutgen.core.errors import Refused, quoted
from cutgen.core.options import OPTIONS, Options
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Input, Spec
from cutgen.core.spellings import INPUT_NAME, dtype_named
from cutgen.epilogue.quantise import BLOCK

SQUARES_BLOCK = 64  # the columns in one partial sum of squares
RESIDUAL_OUT = "residual_out"


class Store(NamedTuple):
    """A further output, as --store gives it."""

    name: str
    dtype: str
    text: str

    def __str__(self) -> str:
        return f"{self.name}:{self.dtype}={self.text}"

    @classmethod
    def read(cls, written: str, default_dtype: str) -> "Store":
        if not (found := re.fullmatch(rf"\s*({INPUT_NAME})\s*(?::([^=]*))?=(.*)", written, re.DOTALL)):
            raise Refused(f'--store cannot be {quoted(written)}. Write NAME=EXPR, as in "before=acc + bias".', "store")
        try:
            dtype = default_dtype if found[2] is None else dtype_named(found[2])
        except ValueError:
            dtype = ""
        if dtype not in FLOATS:
            raise Refused(f"--store {found[1]} is one of {', '.join(FLOATS)}; only out is quantised.", "store")
        return cls(found[1], dtype, found[3])


def stores(spec: Spec) -> list[Store]:
    return [Store.read(written, "") for written in spec.trait("store", ())]


def begins_norm(spec: Spec) -> bool:
    return spec.trait("norm_stage") in ("begin", "both")


def finishes_norm(spec: Spec) -> bool:
    return spec.trait("norm_stage") in ("finish", "both")


def whole_norm(spec: Spec) -> str | None:
    return None if spec.trait("norm_stage") else spec.trait("norm")


def _norm_traits(options: Options) -> dict[str, Any]:
    stage = options.get("norm_stage")
    norm = options.get("norm", stage and "rms")
    if stage and norm != "rms":
        raise Refused("only an RMSNorm splits into stages. Drop --norm-stage, or use --family norm.", "norm_stage")
    for name, suits in (("norm_bias", norm and not stage), ("norm_offset", norm and stage != "finish")):
        if options.get(name) and not suits:
            fix = f"with --norm-stage {stage}. Drop it" if stage else "without a norm. Add --norm rms or layer"
            raise Refused(f"{OPTIONS[name].flag} means nothing {fix}.", name)
    if options.get("amax") and norm and not stage:
        raise Refused("--amax cannot follow a whole norm. Drop it, or use --scale-out 1x128.", "amax")
    return {"norm": norm, "norm_stage": stage, **{name: options.get(name) for name in ("norm_bias", "norm_offset")}}


def traits(options: Options, out_dtype: str) -> dict[str, Any]:
    """All but `store`, whose expressions need the epilogue's names."""
    scale = options.get("scale_out", "tensor" if out_dtype in LARGEST else None)
    if scale and out_dtype not in LARGEST:
        raise Refused("--scale-out is for an 8-bit output. Give --out-dtype e4m3, e5m2 or int8.", "scale_out")
    if scale == "row":
        raise Refused(
            "a GEMM's tiles do not span a row, so --scale-out is tensor or 1x128. --family norm scales by rows.",
            "scale_out",
        )
    return {"scale_out": scale, "amax": options.get("amax"), **_norm_traits(options)}


def inputs(given: dict[str, Any], dtype: str) -> list[Input]:
    """Those that a stage of a norm adds to the epilogue. The kernel reads `a_squares` as each row's mean square."""
    stage = given["norm_stage"]
    begun = [Input("norm_weight", "n", dtype)] * (stage in ("begin", "both"))
    return begun + [Input("a_squares", "m", "fp32"), Input("eps", "scalar", "fp32")] * (stage in ("finish", "both"))


def small_arguments(spec: Spec, width: Extent) -> list[Argument]:
    """The outputs that are smaller than the matrix, and a given scale."""

    def for_blocks(name: str, columns: int, row_major: bool) -> Argument:
        return Argument(name, "output", "fp32", Extent("m"), Extent("n", width.divisor, columns), row_major)

    scales = {
        "1x128": for_blocks("out_scale", BLOCK, False),
        "tensor": Argument("out_scale", "input", "fp32", None, None),
    }
    return [
        *([scales[spec.trait("scale_out")]] if spec.trait("scale_out") else []),
        *[for_blocks("squares", SQUARES_BLOCK, True)] * begins_norm(spec),
        *[Argument("amax", "output", "fp32", None, None, updated=True)] * bool(spec.trait("amax")),
    ]


def norm_arguments(spec: Spec, width: Extent, dtype: str) -> list[Argument]:
    """Those of a whole norm, which follows the epilogue."""
    vectors = ["norm_weight", *["norm_bias"] * bool(spec.trait("norm_bias"))]
    found = [
        Argument("eps", "input", "fp32", None, None),
        *(Argument(name, "input", dtype, None, width) for name in vectors),
    ]
    return found if whole_norm(spec) else []


def shared_columns(spec: Spec) -> int:
    """How many neighbouring columns of the output one block must hold."""
    if whole_norm(spec):
        return 1
    return BLOCK if spec.trait("scale_out") == "1x128" else SQUARES_BLOCK if begins_norm(spec) else 1
