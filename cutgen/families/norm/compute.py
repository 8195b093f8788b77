"""What a norm kernel computes: its Spec from options, and its Signature."""

from functools import lru_cache

from cutgen.core.dtypes import FLOATS, LARGEST
from cutgen.core.errors import Refused
from cutgen.core.options import Option, Options
from cutgen.core.signature import Argument, Extent, Signature
from cutgen.core.spec import Input, Problem, Spec, traits_of
from cutgen.core.spellings import switch
from cutgen.epilogue.rows import form as row_form
from cutgen.epilogue.rows.base import RowStep
from cutgen.epilogue.steps import Norm, ScaleOut, Step, arguments_of
from cutgen.families import rows
from cutgen.families.norm.form import Form
from cutgen.families.requests import declared_inputs, has_shape

OPTIONS = (
    Option("residual", "spec", switch, None, "A norm kernel first adds a residual, and stores the sum."),
    Option("gather", "spec", switch, None, "x is a table, such as an embedding, and ids pick its rows."),
)
TAKES = frozenset(
    {
        *("dtype", "out_dtype", "input", "norm", "norm_bias", "norm_offset", "scale_a", "scale_out"),
        *("constant_b", "batch_invariant", "stages", "pdl", "shape", "batch"),
        *row_form.TAKES,
    }
)


def _types(options: Options) -> tuple[str, str]:
    dtype, scaled = options.get("dtype", "bf16"), "scale_out" in options
    if dtype not in FLOATS:
        fix = f" To store {dtype}, give it as --out-dtype." if dtype in LARGEST else ""
        raise Refused(f"a norm kernel reads {', '.join(FLOATS)}, not {dtype}.{fix}", "dtype")
    out_dtype = options.get("out_dtype", "e4m3" if scaled else dtype)
    if out_dtype not in (*FLOATS, *LARGEST):
        raise Refused(f"a norm kernel stores {', '.join([*FLOATS, *LARGEST])}, not {out_dtype}.", "out_dtype")
    if scaled and out_dtype in FLOATS:
        raise Refused(f"--scale-out needs an 8-bit --out-dtype: {', '.join(LARGEST)}.", "out_dtype")
    if not scaled and out_dtype in LARGEST:
        raise Refused(f"an {out_dtype} output needs scales. Add --scale-out tensor, row or 1x128.", "out_dtype")
    return dtype, out_dtype


def _inputs(options: Options, dtype: str, normalises: bool) -> tuple[Input, ...]:
    """Returns the inputs besides x. Each has the type of x, unless --input gives it another."""
    wanted = {"residual": options.get("residual"), "norm_weight": normalises, "norm_bias": options.get("norm_bias")}
    shapes = {name: "mn" if name == "residual" else "n" for name, is_read in wanted.items() if is_read}
    types: dict[str, str] = {}
    for name, (shape, own_dtype) in declared_inputs(options).items():
        if shapes.get(name) != shape:
            known = ", ".join(f"{known}:{axes}" for known, axes in shapes.items()) or "nothing but x"
            raise Refused(f"this kernel has no input {name}:{shape} for --input to type; it reads {known}.", "input")
        if own_dtype == "int32":
            raise Refused(f"a norm's {name} cannot be int32. Use one of {', '.join(FLOATS)}.", "input")
        types[name] = own_dtype or dtype
    return tuple(Input(name, shape, types.get(name, dtype)) for name, shape in shapes.items())


def make_spec(options: Options) -> Spec:
    dtype, out_dtype = _types(options)
    of_rows = row_form.traits(options, out_dtype)
    has_other_work = any(map(options.get, ("scale_a", "scale_out", "gather"))) or row_form.asked_for(options)
    norm = options.get("norm", None if has_other_work else "rms")
    if options.get("scale_a", "tensor") != "tensor":
        raise Refused("a norm kernel multiplies x by one number, so its --scale-a is tensor.", "scale_a")
    for name in ("norm_bias", "norm_offset", "constant_b"):
        if options.get(name) and not norm and not (name == "norm_offset" and options.get("qk_norm")):
            raise Refused(f"--{name.replace('_', '-')} describes a norm's weights. Add --norm, or drop it.", name)
    return Spec(
        family="norm",
        dtype=dtype,
        b_dtype=dtype,
        out_dtype=out_dtype,
        accumulate="fp32",
        layout="",
        epilogue="",
        inputs=_inputs(options, dtype, bool(norm)),
        constant_b=options.get("constant_b", False),
        batch_invariant=options.get("batch_invariant", False),
        traits=traits_of(
            norm=norm,
            **of_rows,
            **{name: options.get(name) for name in ("residual", "gather", "norm_bias", "scale_a", "scale_out")},
        ),
    )


def problem_of(options: Options, spec: Spec) -> Problem | None:
    if not has_shape(options, "batch", *rows.SIZE_OPTIONS):
        return None
    if len(options["shape"]) != 2:
        raise Refused("a norm's --shape is 2 whole numbers, MxN, such as 16x4096.", "shape")
    m, n = options["shape"]
    return rows.asked_problem(signature(spec), row_steps(spec), rows_of(m, n, options.get("batch", 1)), options)


def rows_of(m: int, n: int, batch: int = 1) -> Problem:
    return Problem.gemm(m, n, 1, batch)  # reports list a K


def type_of(spec: Spec, name: str) -> str:
    """Returns the type of an input, or that of x if the kernel has no such input."""
    return next((item.dtype for item in spec.inputs if item.name == name), spec.dtype)


def row_steps(spec: Spec) -> list[RowStep]:
    return Form.of(spec).row_steps(spec.out_dtype)


def steps_of(spec: Spec) -> list[Step]:
    """Returns the epilogue steps that follow the residual add."""
    form, steps = Form.of(spec), list[Step]()
    if form.norm:
        steps.append(
            Norm(form.norm, form.norm_bias, form.norm_offset, type_of(spec, "norm_weight"), is_standalone=True)
        )
    return [*steps, ScaleOut(form.scale_out, spec.out_dtype)] if form.scale_out else [*steps, *row_steps(spec)]


@lru_cache(maxsize=256)
def signature(spec: Spec) -> Signature:
    m, n, form = Extent("m"), Extent("n"), Form.of(spec)
    out = Argument("out", "output", spec.out_dtype, m, n)
    arguments = [Argument("x", "operand", spec.dtype, Extent(rows.rows_of("x")) if form.gather else m, n)]
    if form.gather:
        arguments.append(Argument("ids", "index", form.ids, m, None, is_flat=True))
    arguments += arguments_of(steps_of(spec), out)
    if form.residual:
        arguments.append(Argument("residual_out", "output", type_of(spec, "residual"), m, n))
    arguments += [
        Argument(item.name, "input", item.dtype, m if item.shape == "mn" else None, n, is_parameter=item.shape == "n")
        for item in spec.inputs
    ]
    if form.norm:
        arguments.append(Argument("eps", "input", "fp32", None, None))
    if form.scale_a:
        arguments.append(Argument("a_scale", "input", "fp32", None, None))
    return rows.signature_with(row_steps(spec), ("m", "n", "batch"), arguments, out)


def formula(spec: Spec) -> str:
    x = "x[ids]" if Form.of(spec).gather else "x"
    if Form.of(spec).scale_a:
        x = f"a_scale * {x}"
    text, definition = ("residual_out", f", where residual_out = {x} + residual") if Form.of(spec).residual else (x, "")
    for step in steps_of(spec):
        text = step.formula(text)
    return text + definition
