"""Reads the options that add steps to a GEMM's epilogue, and refuses those that do not go together."""

import re
from typing import Any, NamedTuple

from cutgen.core.dtypes import FLOATS, LARGEST
from cutgen.core.errors import Refused, quoted
from cutgen.core.options import OPTIONS, Options
from cutgen.core.spec import Input
from cutgen.core.spellings import INPUT_NAME, dtype_named
from cutgen.epilogue.rows import form as rows
from cutgen.families.gemm.form import Form


class StoreOption(NamedTuple):
    """A further output, as --store gives it."""

    name: str
    dtype: str
    text: str

    def __str__(self) -> str:
        return f"{self.name}:{self.dtype}={self.text}"

    @classmethod
    def read(cls, written: str, default_dtype: str) -> "StoreOption":
        if not (match := re.fullmatch(rf"\s*({INPUT_NAME})\s*(?::([^=]*))?=(.*)", written, re.DOTALL)):
            raise Refused(f'--store cannot be {quoted(written)}. Write NAME=EXPR, as in "before=acc + bias".', "store")
        try:
            dtype = default_dtype if match[2] is None else dtype_named(match[2])
        except ValueError:
            dtype = ""
        if dtype not in FLOATS:
            raise Refused(f"--store {match[1]} is one of {', '.join(FLOATS)}; only out is quantised.", "store")
        return cls(match[1], dtype, match[3])


def _norm_traits(options: Options) -> dict[str, Any]:
    stage = options.get("norm_stage")
    norm = options.get("norm", stage and "rms")
    if stage and norm != "rms":
        raise Refused("only an RMSNorm splits into stages. Drop --norm-stage, or use --family norm.", "norm_stage")
    has_weight = options.get("qk_norm") or (norm and stage != "finish")
    for name, suits in (("norm_bias", norm and not stage), ("norm_offset", has_weight)):
        if options.get(name) and not suits:
            fix = f"with --norm-stage {stage}. Drop it" if stage else "without a norm. Add --norm rms or layer"
            raise Refused(f"{OPTIONS[name].flag} means nothing {fix}.", name)
    if options.get("amax") and norm and not stage:
        raise Refused("--amax cannot follow a whole norm. Drop it, or use --scale-out 1x128.", "amax")
    return {"norm": norm}


def _check_row_steps(options: Options, step: str, gated: bool) -> None:
    is_whole_norm, flag = "norm" in options and "norm_stage" not in options, OPTIONS[step].flag
    for option, clashes, what in (
        (step, gated, "a gate"),
        ("amax", options.get("amax"), "--amax"),
        ("norm", is_whole_norm, "a whole norm in a GEMM, though it can in --family norm"),
        ("norm_stage", options.get("norm_stage", "finish") != "finish", "the beginning of a norm"),
    ):
        if clashes:
            raise Refused(f"{flag} cannot follow {what}. Drop one.", option)
    if (layout := options.get("layout", "rcr"))[2] != "r":
        raise Refused(f"{flag} runs along rows, so it needs --layout {layout[:2]}r.", "layout")


def traits(options: Options, out_dtype: str, gated: bool) -> dict[str, Any]:
    """Returns the steps' traits that have defaults, and refuses the options that do not go together."""
    of_rows = rows.traits(options, out_dtype)
    if step := rows.asked_for(options):
        _check_row_steps(options, step, gated)
    scale = options.get("scale_out", "tensor" if out_dtype in LARGEST else None)
    if scale and out_dtype not in LARGEST:
        raise Refused("--scale-out is for an 8-bit output. Give --out-dtype e4m3, e5m2 or int8.", "scale_out")
    if scale == "row":
        raise Refused(
            "a GEMM's tiles do not span a row, so --scale-out is tensor or 1x128. --family norm scales by rows.",
            "scale_out",
        )
    return {"scale_out": scale, **_norm_traits(options), **of_rows}


def inputs(form: Form, dtype: str) -> list[Input]:
    """Returns the inputs that a stage of a norm adds. The kernel reads `a_squares` as each row's mean square."""
    begun = [Input("norm_weight", "n", dtype)] if form.begins_norm else []
    return [*begun, Input("a_squares", "m", "fp32"), Input("eps", "scalar", "fp32")] if form.finishes_norm else begun
