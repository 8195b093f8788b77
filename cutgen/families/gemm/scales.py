"""The scales and zero points of 8-bit operands.

One for a tensor, a row or a column is an input of the epilogue. Those of blocks apply within the mainloop.
"""

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options
from cutgen.core.spec import Input, Spec
from cutgen.epilogue.expr import Call, Expr
from cutgen.families.gemm.form import FP8, Form, weight_format

_AXES = {"tensor": "scalar", "row": "m", "col": "n"}


def check_options(options: Options, dtype: str, b_dtype: str) -> None:
    given = {name: options[name] for name in ("scale_a", "scale_b", "zero_a") if options.get(name)}
    for name, kind in given.items():
        flag, scaled = f"{OPTIONS[name].flag} {kind}", b_dtype if name == "scale_b" else dtype
        if DTYPES[scaled].bits != 8:
            raise Refused(f"{flag} is for 8-bit operands. Give --dtype e4m3, e5m2 or int8, or drop it.", name)
        if name == "zero_a" and dtype != "int8":
            raise Refused(f"{flag} is for --dtype int8: FP8 has no zero point. Drop it.", name)
        if kind not in _AXES and scaled not in FP8:
            raise Refused(f"{flag} is for FP8. For int8, use --scale-a row and --scale-b col.", name)
        if kind not in _AXES and options.get("accumulate") == "fast":
            raise Refused(
                f"{flag} is applied as the accumulators are promoted, so drop --accumulate fast.", "accumulate"
            )
    if given.get("scale_b") == "128x128" and options.get("interleaved"):
        raise Refused("128x128 scales cannot go with --interleaved. Stack gate and up instead.", "interleaved")


def inputs(spec: Spec) -> list[Input]:
    """Returns the inputs that scales bring. `b_sums`, the sum of each column of B, goes with a zero point."""
    form = Form.of(spec)
    kinds = (form.scale_a, "a_scale", "fp32"), (form.scale_b, "b_scale", "fp32"), (form.zero_a, "a_zero", "int32")
    given = [Input(name, _AXES[kind], dtype) for kind, name, dtype in kinds if kind and kind in _AXES]
    if factor := weight_format(spec).column_factor:
        given.append(Input(factor, "n", "fp32"))
    return [*given, Input("b_sums", "n", "int32")] if form.zero_a else given


def factor_of_b(spec: Spec) -> str | None:
    """Returns the name of the input that scales B's columns, or all of B."""
    return "b_scale" if Form.of(spec).scale_b in _AXES else weight_format(spec).column_factor


def real_product(spec: Spec, stored: str, names: dict[str, str], row_factor: Expr | None) -> Expr:
    """Returns an accumulator in real units. `names` has the inputs that the functor knows by another name."""
    form = Form.of(spec)
    product: Expr = stored
    if form.zero_a:
        product = Call("sub", (product, Call("mul", ("a_zero", names.get("b_sums", "b_sums")))))
    if form.scale_a in _AXES:
        row_factor = Call("mul", ("a_scale", row_factor)) if row_factor else "a_scale"
    if row_factor:
        product = Call("mul", (product, row_factor))
    if factor := factor_of_b(spec):
        product = Call("mul", (product, names.get(factor, factor)))
    return product
