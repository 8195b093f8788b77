"""What a GEMM computes: its Spec from options, its Signature, and its epilogue as a kernel evaluates it."""

import keyword
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from cutgen.core.dtypes import DTYPES, FLOATS, LARGEST, default_out_dtype
from cutgen.core.errors import Refused
from cutgen.core.options import SHARED, Options
from cutgen.core.signature import Argument, Extent, Signature
from cutgen.core.spec import Input, Problem, Recipe, Spec, traits_of
from cutgen.epilogue import steps
from cutgen.epilogue.expr import Call, Expr, names, picked, substitute, to_text
from cutgen.epilogue.ops import RESERVED
from cutgen.epilogue.parse import MAX_LENGTH, parse
from cutgen.epilogue.rows.base import RowStep
from cutgen.epilogue.rows.form import RowForm
from cutgen.epilogue.steps import Norm, Step, Store
from cutgen.families import rows
from cutgen.families.gemm import outputs, scales
from cutgen.families.gemm.form import FP8, TRAITS, Form, weight_format
from cutgen.families.gemm.formats.decoded import decoded_traits, is_decoded
from cutgen.families.requests import common_options, declared_inputs, has_shape

MAX_INPUTS = 12
MAX_MATRIX_INPUTS = 4
LAYOUT_NAMES = {"r": "row_major", "c": "col_major"}  # in C++

# The values of --accumulate for each type, with the default first.
_ACCUMULATE = {"fp16": ("fp32", "fp16"), "int8": ("int32",), **dict.fromkeys(FP8, ("fp32", "fast"))}
_ACCUMULATORS = ("acc", "gate", "up")
ROW, COL = "at.row", "at.col"  # an element's coordinates in a functor's expression, which no user's name can equal
_COORDINATES = {"row": ROW, "col": COL}
_BUILT_IN = {"bias": "n", "residual": "mn", "c": "mn", "alpha": "scalar", "beta": "scalar"}
_RESERVED = {"a", "b", "out", "stream", "self", *_ACCUMULATORS, *RESERVED, *keyword.kwlist}
_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu"}
_MAX_EXTRAS = 3
_EXTRA_COST = 3  # a further output takes the room of this many inputs among a launch's parameters


def _types(options: Options, is_bare: bool) -> tuple[str, str, str, str]:
    """Returns the types of A, B, the output and the accumulators. `is_bare` says that the epilogue is `acc`."""
    dtype = options.get("dtype", "bf16")
    b_dtype = options.get("b_dtype", dtype)
    if b_dtype != dtype and not is_decoded(dtype, b_dtype) and not (dtype in FP8 and b_dtype in FP8):
        raise Refused(
            f"there are no mixed-type kernels for {dtype} by {b_dtype}. Drop --b-dtype: only the two FP8 types mix, "
            "and e4m3, int4, mxfp4 or nvfp4 with bf16 or fp16.",
            "b_dtype",
        )
    is_integer = dtype == "int8" and is_bare and not any(options.get(name) for name in TRAITS)
    quantised = dtype if dtype in LARGEST else "e4m3"
    out_dtype = options.get(
        "out_dtype", "int32" if is_integer else quantised if "scale_out" in options else default_out_dtype(dtype)
    )
    if out_dtype not in (*FLOATS, *LARGEST) and not (is_integer and out_dtype == "int32"):
        raise Refused(
            f"the output cannot be {out_dtype}. --out-dtype is one of {', '.join((*FLOATS, *LARGEST))}; "
            "int32 holds the accumulators of --dtype int8 unchanged, with no epilogue.",
            "out_dtype",
        )
    allowed = _ACCUMULATE.get(dtype, ("fp32",))
    accumulate = options.get("accumulate", allowed[0])
    if accumulate not in allowed:
        other = "" if dtype == "int8" else ", or fp16 with --dtype fp16, or fast with FP8"
        raise Refused(f"{dtype} inputs cannot use --accumulate {accumulate}. Use {allowed[0]}{other}.", "accumulate")
    return dtype, b_dtype, out_dtype, accumulate


def float_dtype(dtype: str, out_dtype: str) -> str:
    """Returns the default type of a bias, a residual and the like."""
    return out_dtype if out_dtype in FLOATS else default_out_dtype(dtype)


def _epilogue_text(options: Options) -> str:
    activation = options.get("activation")
    if "epilogue" in options:
        if activation:
            raise Refused("--activation is shorthand for an --epilogue, so give only one of them.", "activation")
        return str(options["epilogue"])
    if activation in _GATES:
        return f"{_GATES[activation]}(gate) * up"
    text = "acc + bias" if options.get("bias") else "acc"
    return f"{activation}({text})" if activation else text


def _tables(options: Options, used: list[str]) -> dict[str, tuple[str, str | None]]:
    """Returns the shape and type of each name in a table[ids], which needs no --input."""
    declared, implied = declared_inputs(options), dict[str, tuple[str, str | None]]()
    pairs = list(filter(None, map(picked, used)))
    for table, ids in pairs:
        if taken := next((name for name in (table, ids) if name in _RESERVED or name in _BUILT_IN), None):
            raise Refused(f"in {table}[{ids}], {taken} already means something. Rename it.", "epilogue")
        if table in used or sum(table in pair for pair in pairs) > 1 or table == ids:
            raise Refused(f"{table} is a table, so the epilogue can read it only as {table}[{ids}].", "epilogue")
        implied |= {ids: ("m", "int32"), table: declared.get(table, ("mn", None))}
        if implied[table][0] != "mn" or declared.get(ids) not in (None, ("m", None), ("m", "int32")):
            raise Refused(f"{table}[{ids}] takes --input {table}:mn and {ids}:m:int32. Drop any other.", "input")
    return implied


def _inputs(
    options: Options, used: list[str], default_dtype: str, tables: Mapping[str, tuple[str, str | None]]
) -> tuple[Input, ...]:
    declared = {**declared_inputs(options), **tables}
    if unused := [name for name in declared if name not in used]:
        raise Refused(f"the epilogue never reads --input {unused[0]}. Use it in --epilogue, or drop it.", "input")
    inputs = []
    for name in used:
        shape, dtype = declared.get(name) or (_BUILT_IN[name], None)
        inputs.append(Input(name, shape, dtype or (default_dtype if shape == "mn" or name == "bias" else "fp32")))
    if len(inputs) > MAX_INPUTS or sum(item.shape == "mn" for item in inputs) > MAX_MATRIX_INPUTS:
        raise Refused(f"an epilogue reads at most {MAX_INPUTS} inputs, {MAX_MATRIX_INPUTS} of them mn.", "epilogue")
    return tuple(inputs)


def _check_gating(options: Options, main: list[str], used: list[str]) -> bool:
    """Returns whether the kernel is gated. `main` are the names in the epilogue, and `used` those in any output."""
    gated = "gate" in used or "up" in used
    if gated == ("acc" in used) or set(_ACCUMULATORS).isdisjoint(main):
        raise Refused("an epilogue reads the product either as acc, or as gate and up.", "epilogue")
    if gated and "bias" in used:
        raise Refused(
            "in a gated epilogue, gate and up already include the bias. Leave it out, and give --bias.", "epilogue"
        )
    if options.get("bias") and not gated and "bias" not in used:
        raise Refused("--bias is given, but the epilogue never reads bias. Add it there, as in acc + bias.", "bias")
    if options.get("interleaved") and not gated:
        raise Refused("--interleaved describes a gated weight. Add --activation swiglu, or drop it.", "interleaved")
    return gated


def _check_arguments(spec: Spec) -> None:
    taken = [*(argument.name for argument in signature(spec).arguments), *dict(signature(spec).keywords)]
    if twice := next((name for name in taken if taken.count(name) > 1), None):
        option = "store" if any(store.name == twice for store in stores(spec)) else "input"
        raise Refused(f"this kernel has another argument called {twice}. Rename the --{option}.", option)
    if Form.of(spec).whole_norm and spec.layout[2] != "r":
        raise Refused(f"a norm runs along rows, so it needs --layout {spec.layout[:2]}r.", "layout")
    lowered, out = functor(spec), whole_out(spec)
    if spec.batch_invariant and ROW in lowered.coordinates:
        raise Refused("an epilogue that reads row is not batch-invariant. Drop --batch-invariant.", "batch_invariant")
    if any(extra.dtype == "int32" for extra in lowered.extras):
        raise Refused("a norm stores the residual stream in the residual's type, which cannot be int32.", "input")
    late_inputs = sum(len(step.last_arguments(out)) for step in lowered.steps if step not in lowered.row_steps)
    most = MAX_INPUTS - sum(step.ROOM for step in lowered.row_steps)
    room = most - _EXTRA_COST * len(lowered.extras) - len(lowered.reads) - late_inputs
    if not is_plain(spec) and (room < 0 or len(lowered.extras) > _MAX_EXTRAS):
        raise Refused(
            f"this epilogue is too large for one launch: it has room for {most} inputs, counting scales, and "
            f"each of up to {_MAX_EXTRAS} further outputs takes that of {_EXTRA_COST}. Drop some.",
            "store",
        )


def make_spec(options: Options) -> Spec:
    options = {name: value for name, value in options.items() if (name, value) != ("scale_a", "none")}
    declared = [name for name, _, _ in options.get("input", ())]
    for name in declared:
        if name in _RESERVED:
            raise Refused(f"an input cannot be called {name}, which already means something. Rename it.", "input")
    known = list(dict.fromkeys([*_ACCUMULATORS, *_BUILT_IN, *_COORDINATES, *declared]))
    expr = parse(_epilogue_text(options), known, picks=True)
    dtype, b_dtype, out_dtype, accumulate = _types(options, expr == "acc")
    default_dtype, used, stores = float_dtype(dtype, out_dtype), names(expr), []
    for store in (outputs.StoreOption.read(written, default_dtype) for written in options.get("store", ())):
        if store.name in _RESERVED:
            raise Refused(f"an output cannot be called {store.name}, which already means something.", "store")
        stored = parse(store.text, known, option="store", picks=True)
        used = list(dict.fromkeys(used + names(stored)))
        stores.append(str(store._replace(text=to_text(stored))))
    gated = _check_gating(options, names(expr), used)
    tables = _tables(options, used)  # each one's ids come before it, as a kernel loads them in order
    read = list(dict.fromkeys([*tables, *(name for name in used if name in _BUILT_IN or name in declared)]))
    if gated and options.get("bias"):
        read.insert(0, "bias")
    inputs = _inputs(options, read, default_dtype, tables)
    if gated and any(item.name == "bias" and item.shape != "n" for item in inputs):
        raise Refused("a gated kernel's bias has shape n.", "input")
    given = {name: options.get(name) for name in TRAITS} | {"store": stores}
    given |= decoded_traits(options)
    scales.check_options(options, dtype, b_dtype)
    given |= outputs.traits(options, out_dtype, gated)
    spec = Spec(
        family="gemm",
        dtype=dtype,
        b_dtype=b_dtype,
        out_dtype=out_dtype,
        accumulate=accumulate,
        layout=options.get("layout", "rcr"),
        epilogue=to_text(expr),
        inputs=inputs,
        gating="interleaved" if options.get("interleaved") else "halves" if gated else "none",
        constant_b=options.get("constant_b", False),
        batch_invariant=options.get("batch_invariant", False),
        traits=traits_of(**given),
    )
    form = Form.of(spec)
    spec = replace(spec, inputs=(*inputs, *scales.inputs(spec), *outputs.inputs(form, default_dtype)))
    _check_arguments(spec)
    return spec


def written_inputs(spec: Spec) -> tuple[Input, ...]:
    """Returns the inputs that the user's expressions name. They come before those of scales and norms."""
    form = Form.of(spec)
    return spec.inputs[: len(spec.inputs) - len(scales.inputs(spec)) - len(outputs.inputs(form, ""))]


def _parsed(spec: Spec, text: str) -> Expr:
    known = [*_ACCUMULATORS, *_COORDINATES, *(item.name for item in spec.inputs)]
    return parse(text, known, 8 * MAX_LENGTH, picks=True)  # the canonical text can be longer than what was typed


@lru_cache(maxsize=256)
def picks(spec: Spec) -> dict[str, str]:
    """Returns each input that is a table, with the input that picks its rows."""
    texts = spec.epilogue, *(store.text for store in stores(spec))
    return dict(filter(None, (picked(name) for text in texts for name in names(_parsed(spec, text)))))


def _switched_off_by(spec: Spec, item: Input) -> str | None:
    """Returns the scalar whose zero leaves an input unread. As in BLAS, c is not read where beta is 0."""
    shapes = {other.name: other.shape for other in spec.inputs}
    return "beta" if (item.name, item.shape, shapes.get("beta")) == ("c", "mn", "scalar") else None


def can_run_in_place(spec: Spec) -> bool:
    """Returns whether the output has the shape and type of an input, which it may then overwrite."""
    out = signature(spec).output
    return any(
        (own.role, own.axes, own.dtype) == ("input", out.axes, out.dtype)
        for own in signature(spec).arguments
        if out.cols
    )


def _is_mean_square(spec: Spec, item: Input) -> bool:
    return item.name == "a_squares" and Form.of(spec).finishes_norm


def _spans_product(spec: Spec, item: Input) -> bool:
    """Returns whether an input has length N even in a gated kernel, and so applies before gate and up."""
    return item.name == "bias" or (item.shape == "n" and item in scales.inputs(spec))


def whole_out(spec: Spec) -> Argument:
    """Returns `out` as it is before any row step takes columns from it."""
    return Argument("out", "output", spec.out_dtype, Extent("m"), Extent("n", spec.halves), spec.layout[2] == "r")


@lru_cache(maxsize=256)
def signature(spec: Spec) -> Signature:
    m, n, k, out = Extent("m"), Extent("n"), Extent("k"), whole_out(spec)
    weight, own_steps, row_steps = weight_format(spec), functor(spec).steps, functor(spec).row_steps

    def argument(item: Input) -> Argument:
        if _is_mean_square(spec, item):
            return Argument(item.name, "input", item.dtype, m, Extent("k", group=steps.SQUARES_BLOCK))
        if item.name in picks(spec):
            return Argument(item.name, "input", item.dtype, Extent(rows.rows_of(item.name)), out.cols)
        down = m if item.shape in ("m", "mn") else None
        cols = (n if _spans_product(spec, item) else out.cols) if item.shape in ("n", "mn") else None
        return Argument(item.name, "input", item.dtype, down, cols, out.row_major, _switched_off_by(spec, item))

    arguments = (
        Argument("a", "operand", spec.dtype, m, k, spec.layout[0] == "r"),
        *weight.arguments(),
        *steps.arguments_of(own_steps, out),
        *weight.later_arguments(),
        *map(argument, spec.inputs),
        *(own for step in own_steps if step not in row_steps for own in step.last_arguments(out)),
    )
    return rows.signature_with(row_steps, ("m", "n", "k", "batch"), arguments, out)


@dataclass(frozen=True)
class Read:
    """One value that a kernel hands its functor. A gated kernel reads the bias twice, once for each `half`."""

    input: Input
    half: str | None = None
    unread_if_zero: str | None = None
    is_mean_square: bool = False
    picked_by: str | None = None

    @property
    def name(self) -> str:
        """Returns the value's name in the functor's expression, which no user's name can equal."""
        return f"{self.half}.{self.input.name}" if self.half else self.input.name


@dataclass(frozen=True)
class Functor:
    """An epilogue as a kernel evaluates it: `expr` over the accumulators and the reads, and then the steps in order."""

    expr: Expr
    accumulators: tuple[str, ...]
    reads: tuple[Read, ...]
    steps: tuple[Step, ...]

    @property
    def extras(self) -> list[Store]:
        return [step for step in self.steps if isinstance(step, Store)]

    @property
    def coordinates(self) -> set[str]:
        """Returns which of ROW and COL any of the expressions reads."""
        return {ROW, COL} & {
            name for expr in (self.expr, *(extra.expr for extra in self.extras)) for name in names(expr)
        }

    @property
    def norm(self) -> Norm | None:
        return next((step for step in self.steps if isinstance(step, Norm)), None)

    @cached_property
    def row_steps(self) -> list[RowStep]:
        return [step for step in self.steps if isinstance(step, RowStep)]

    @property
    def columns(self) -> int:
        """Returns how many neighbouring columns one block must hold. A whole norm and row steps arrange their own."""
        return 1 if self.norm else max((step.columns for step in self.steps), default=1)


def stores(spec: Spec) -> list[outputs.StoreOption]:
    return [outputs.StoreOption.read(written, "") for written in Form.of(spec).store]


def _reads(spec: Spec, accumulators: Sequence[str]) -> tuple[list[Read], dict[str, Expr]]:
    """Returns what the functor is handed, and what each name in the user's expressions means in those terms."""
    form = Form.of(spec)
    reads: list[Read] = []
    taken = {item.name for item in spec.inputs}
    meanings: dict[str, Expr] = {name: meaning for name, meaning in _COORDINATES.items() if name not in taken}
    for item in spec.inputs:
        if spec.gated and _spans_product(spec, item):
            reads += [Read(item, half) for half in accumulators]
            continue
        factor, ids = _switched_off_by(spec, item), picks(spec).get(item.name)
        reads.append(Read(item, None, factor, _is_mean_square(spec, item), ids))
        if ids:
            meanings[f"{item.name}[{ids}]"] = item.name
        if factor:
            meanings[item.name] = Call("where", (factor, item.name, 0.0))
    inverse_rms = Call("rsqrt", (Call("add", ("a_squares", "eps")),)) if form.finishes_norm else None
    for half in accumulators:
        own = {read.input.name: read.name for read in reads if read.half == half}
        meanings[half] = scales.real_product(spec, half, own, inverse_rms)
        if "bias" in own:
            meanings[half] = Call("add", (meanings[half], own["bias"]))
    return reads, meanings


@lru_cache(maxsize=256)
def functor(spec: Spec) -> Functor:
    form, accumulators = Form.of(spec), _ACCUMULATORS[1:] if spec.gated else _ACCUMULATORS[:1]
    reads, meanings = _reads(spec, accumulators)

    def lower(text: str, dtype: str) -> Expr:
        return substitute(_parsed(spec, text), meanings, narrow=DTYPES[dtype].bits <= 16)

    dtype = float_dtype(spec.dtype, spec.out_dtype)
    row_steps = form.row_steps(dtype)
    expr = lower(spec.epilogue, "fp32" if form.whole_norm or row_steps else spec.out_dtype)
    own: list[Step] = [steps.FinishNorm()] if form.finishes_norm else []
    if form.begins_norm:
        residual = next((item.dtype for item in spec.inputs if item.name == "residual"), dtype)
        own += [steps.StoreResidual(steps.RESIDUAL_OUT, residual, expr), steps.Squares()]
        expr = Call("mul", (expr, Call("add", (1.0, "norm_weight")) if form.norm_offset else "norm_weight"))
    if form.whole_norm:
        own.append(Norm(form.whole_norm, form.norm_bias, form.norm_offset, dtype))
    own += [Store(store.name, store.dtype, lower(store.text, store.dtype)) for store in stores(spec)]
    return Functor(expr, accumulators, tuple(reads), (*own, *form.last_steps(spec), *row_steps))


def is_plain(spec: Spec) -> bool:
    """Returns whether the kernel only stores an expression of unscaled operands."""
    return not (functor(spec).steps or scales.inputs(spec) or weight_format(spec).span or picks(spec))


def dense_spec(spec: Spec) -> Spec:
    """Returns the Spec of the same GEMM on a plain matrix. A decoded weight has A's type and its scales applied."""
    if weight_format(spec).FEED != "registers":
        return replace(spec, family="gemm")
    inputs = tuple(item for item in spec.inputs if item not in scales.inputs(spec))
    plain = replace(Form.of(spec), group_size=0, zero_b=False, scale_b=None)
    return plain.applied_to(replace(spec, family="gemm", b_dtype=spec.dtype, inputs=inputs))


def product_spec(spec: Spec) -> Spec:
    """Returns the Spec of the product and its expression alone, which hand fp32 to a whole norm or to row steps."""
    form = Form.of(spec)
    if form.whole_norm:
        form = replace(form, norm=None, norm_bias=False, scale_out=None)
    elif not functor(spec).row_steps:
        return spec
    return replace(form, **vars(RowForm())).applied_to(replace(spec, out_dtype="fp32"))


def columns_of(spec: Spec, half: str, n: int) -> slice:
    """Returns which of the product's `n` columns are acc, gate or up."""
    if half == "acc":
        return slice(0, n)
    second = half == "up"
    return slice(second, n, 2) if spec.gating == "interleaved" else slice(second * n // 2, (1 + second) * n // 2)


def gemm_sizes(shape: tuple[int, ...], batch: int = 1) -> Problem:
    if len(shape) != 3:
        raise Refused("a GEMM's --shape is 3 whole numbers, MxNxK, such as 4096x4096x4096.", "shape")
    return Problem.gemm(shape[0], shape[1], shape[2], batch)


def check_halves(spec: Spec, n: int) -> None:
    if n % spec.halves:
        raise Refused(f"N counts both gate and up, so it must be even, and {n} is not.", "shape")


def problem_of(options: Options, spec: Spec) -> Problem | None:
    if not has_shape(options, "batch", *rows.SIZE_OPTIONS):
        return None
    problem = gemm_sizes(options["shape"], options.get("batch", 1))
    check_halves(spec, problem["n"])
    return rows.asked_problem(signature(spec), functor(spec).row_steps, problem, options)


def options_of(recipe: Recipe) -> dict[str, Any]:
    spec, problem = recipe.spec, recipe.problem
    options = {
        **common_options(recipe, SHARED),
        "b_dtype": None if spec.b_dtype == spec.dtype else spec.b_dtype,
        "epilogue": spec.epilogue,
        "bias": spec.gated and any(item.name == "bias" for item in spec.inputs),
        "input": tuple((item.name, item.shape, item.dtype) for item in written_inputs(spec)),
        "interleaved": spec.gating == "interleaved",
    }
    if problem:
        options |= {"shape": (problem["m"], problem["n"], problem["k"]), "batch": problem["batch"]}
        options |= rows.size_options(problem)
    return {name: value for name, value in options.items() if value not in (None, "auto", ())}
