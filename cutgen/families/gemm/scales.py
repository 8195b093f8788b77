"""The scales and zero points of 8-bit operands.

One for a tensor, a row or a column is an input of the epilogue. Those of blocks apply within the mainloop.
"""

from typing import Any

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Input, Spec
from cutgen.epilogue.expr import Call, Expr
from cutgen.epilogue.quantise import BLOCK

FP8 = ("e4m3", "e5m2")
_AXES = {"tensor": "scalar", "row": "m", "col": "n"}


def traits(options: Options, dtype: str) -> dict[str, Any]:
    given = {name: options[name] for name in ("scale_a", "scale_b", "zero_a") if name in options}
    for name, kind in given.items():
        flag = f"{OPTIONS[name].flag} {kind}"
        if DTYPES[dtype].bits != 8:
            raise Refused(f"{flag} is for 8-bit operands. Give --dtype e4m3, e5m2 or int8, or drop it.", name)
        if name == "zero_a" and dtype != "int8":
            raise Refused(f"{flag} is for --dtype int8: FP8 has no zero point. Drop it.", name)
        if kind not in _AXES and dtype not in FP8:
            raise Refused(f"{flag} is for FP8. For int8, use --scale-a row and --scale-b col.", name)
        if kind not in _AXES and options.get("accumulate") == "fast":
            raise Refused(f"{flag} is applied as the sums are promoted, so drop --accumulate fast.", "accumulate")
    if given.get("scale_b") == "128x128" and options.get("interleaved"):
        raise Refused("128x128 scales cannot go with --interleaved. Stack gate and up instead.", "interleaved")
    return given


def inputs(given: dict[str, Any]) -> list[Input]:
    """`b_sums` is the sum of each column of B, which a zero point multiplies."""
    found = [
        Input(name, _AXES[given[option]], dtype)
        for option, name, dtype in (
            ("scale_a", "a_scale", "fp32"),
            ("scale_b", "b_scale", "fp32"),
            ("zero_a", "a_zero", "int32"),
        )
        if given.get(option) in _AXES
    ]
    return found + [Input("b_sums", "n", "int32")] * ("zero_a" in given)


def in_blocks(spec: Spec) -> tuple[bool, bool]:
    """Whether A's scales are, and B's."""
    return spec.trait("scale_a") == "1x128", spec.trait("scale_b") == "128x128"


def promotes(spec: Spec) -> bool:
    return spec.dtype in FP8 and spec.accumulate == "fp32"


def along_n(spec: Spec) -> list[str]:
    """The inputs that, like a bias, have one element for each column of the product."""
    return ["b_scale"] * (spec.trait("scale_b") == "col") + ["b_sums"] * bool(spec.trait("zero_a"))


def block_arguments(spec: Spec) -> list[Argument]:
    """They may have any strides. These orders are the ones that PyTorch asks for."""
    depth = Extent("k", group=BLOCK)
    both = (
        Argument("a_scale", "operand", "fp32", Extent("m"), depth, row_major=False),
        Argument("b_scale", "weight", "fp32", depth, Extent("n", group=BLOCK), row_major=False),
    )
    return [argument for argument, present in zip(both, in_blocks(spec), strict=True) if present]


def real_product(spec: Spec, stored: str, names: dict[str, str], row_factor: Expr | None) -> Expr:
    """The sum of the stored values, in real units. `names` has the inputs that the functor knows by another name."""
    product: Expr = stored
    if spec.trait("zero_a"):
        product = Call("sub", (product, Call("mul", ("a_zero", names.get("b_sums", "b_sums")))))
    if spec.trait("scale_a") in _AXES:
        row_factor = Call("mul", ("a_scale", row_factor)) if row_factor else "a_scale"
    if row_factor:
        product = Call("mul", (product, row_factor))
    if spec.trait("scale_b") in _AXES:
        product = Call("mul", (product, names.get("b_scale", "b_scale")))
    return product
