"""A recipe's source text."""

from dataclasses import astuple, replace
from typing import Any

from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options, show
from cutgen.core.signature import Signature
from cutgen.core.spec import Recipe, Spec
from cutgen.epilogue.expr import to_cpp
from cutgen.epilogue.steps import ScaleOut, stored_of
from cutgen.families.gemm.compute import (
    COL,
    LAYOUT_NAMES,
    ROW,
    Functor,
    Read,
    functor,
    options_of,
    product_spec,
    signature,
    stores,
    whole_out,
)
from cutgen.families.gemm.form import Form, promotes, weight_format
from cutgen.families.gemm.kernels import kernel_of
from cutgen.families.rows import rows_of
from cutgen.families.sources import digest, render_source
from cutgen.jit.render import Source


def default_name(recipe: Recipe) -> str:
    spec, config = recipe.spec, recipe.config
    return f"gemm_{spec.dtype}_{spec.layout}_{config.mainloop}_{show(config.tile)}_{digest(options_of(recipe))}"


def _input(read: Read, reads: tuple[Read, ...]) -> dict[str, str]:
    extra = f", Half::{read.half}" if read.half else ""
    if read.unread_if_zero:
        extra = f", Half::none, {[other.name for other in reads].index(read.unread_if_zero)}"
    if read.is_mean_square:
        extra = ", Half::none, -1, true"
    if read.picked_by:
        extra = f", Half::none, -1, false, {[other.name for other in reads].index(read.picked_by)}"
    name, axes, dtype = astuple(read.input)
    return {"name": name, "axes": axes, "dtype": dtype, "extra": extra, "source": f"args->in_{name}"}


def _function(lowered: Functor) -> dict[str, Any]:
    variables = {name: name for name in lowered.accumulators}
    variables |= {ROW: "row", COL: "col"} if lowered.coordinates else {}
    variables |= {read.name: f"{read.half or 'in'}_{read.input.name}" for read in lowered.reads}
    return {
        "parameters": [f"float {variable}" for variable in variables.values()],
        "reads_row": ROW in lowered.coordinates,
        "reads_col": COL in lowered.coordinates,
        "statements": to_cpp(lowered.expr, variables),
        "extras": [{**vars(extra), "statements": to_cpp(extra.expr, variables)} for extra in lowered.extras],
    }


def _bindings(spec: Spec) -> dict[str, str]:
    """Returns the fields of a C++ Call besides a, b, out and the expression's inputs, each with its argument's."""
    lowered, out, weight = functor(spec), whole_out(spec), weight_format(spec)
    steps = [step for step in lowered.steps if step not in lowered.row_steps]  # those take their own, by name
    lists = {
        "format": (0, [*weight.arguments()[1:], *weight.later_arguments()]),
        "extras": (0, [own for step in lowered.extras for own in step.arguments(out)]),
        "steps": (0, [own for step in steps if step.HEADER for own in step.arguments(out)]),
        "inputs": (len(lowered.reads), [own for step in steps for own in step.last_arguments(out)]),
    }
    arrays = {
        f"{name}[{i}]": own.field for name, (first, listed) in lists.items() for i, own in enumerate(listed, first)
    }
    return arrays | {f"table_rows[{i}]": rows_of(read.name) for i, read in enumerate(lowered.reads) if read.picked_by}


def formula(spec: Spec) -> str:
    form = Form.of(spec)
    a = "(a - a_zero)" if form.zero_a else "a"
    a = f"({a} * a_scale)" if form.scale_a else a
    real = f"{a} @ {'(b * b_scale)' if form.scale_b else weight_format(spec).formula}"
    if form.finishes_norm:
        real += " / sqrt(sum(a_squares) / K + eps)"
    product = f"acc is {real}"
    if spec.gated:
        parts = "even and odd columns" if spec.gating == "interleaved" else "two halves"
        bias = " + bias" if any(item.name == "bias" for item in spec.inputs) else ""
        product = f"gate and up are the {parts} of {real}{bias}"
    value, others = spec.epilogue, [f"{store.name} is {store.text}" for store in stores(spec)]
    if form.begins_norm:
        value = f"residual_out * {'(1 + norm_weight)' if form.norm_offset else 'norm_weight'}"
        others += [f"residual_out is {spec.epilogue}", "squares sums its squares over each 64 columns"]
    for step in functor(spec).steps:
        value = step.formula(value)
    return f"{value}, where {'; '.join([product, *others])}"


def spec_context(spec: Spec) -> dict[str, Any]:
    """Returns what gemm/base.cu.j2 needs to describe a product and its epilogue."""
    lowered, weight = functor(spec), weight_format(spec)
    return {
        "layouts": [LAYOUT_NAMES[letter] for letter in spec.layout],
        "has_bytes": 8 in (DTYPES[name].bits for name in (spec.dtype, spec.b_dtype, spec.out_dtype))
        or weight.has_zero_points,
        "promotes": promotes(spec),
        "format": weight,
        "steps": [step for step in functor(product_spec(spec)).steps if step.HEADER],
        "keeps_out": bool(stored_of(lowered.steps, whole_out(spec))),
        "bindings": _bindings(spec),
        "inputs": [_input(read, lowered.reads) for read in lowered.reads],
        "functor": _function(lowered),
    }


def source(recipe: Recipe) -> Source:
    return source_with(recipe, options_of(recipe), signature(recipe.spec))


def source_with(recipe: Recipe, options: Options, arguments: Signature) -> Source:
    spec, config = recipe.spec, recipe.config
    kernel = kernel_of(spec, config)
    summary = (
        f"{'An' if spec.dtype[0] in 'ie' else 'A'} {spec.dtype} GEMM for {config.arch}, "
        f"accumulated in {spec.accumulate} and stored as {spec.out_dtype}:"
    )
    context = {"summary": summary, "formula": formula(spec), **spec_context(spec), **kernel.context(spec, config)}
    template, lowered = kernel.TEMPLATE, functor(spec)
    if lowered.norm or lowered.row_steps:
        context |= {"of_product": template, "spec": product_spec(spec), "out_dtype": spec.out_dtype}
        template, context["row_steps"] = "gemm/row_steps.cu.j2", lowered.row_steps
    if lowered.norm:
        scaling = next((step.scaling for step in lowered.steps if isinstance(step, ScaleOut)), "none")
        template, context = "gemm/normed.cu.j2", {"fused": False, "norm": lowered.norm, "scaling": scaling} | context
    return replace(
        render_source(template, recipe, options, arguments, context),
        planner_needs_nvcc=kernel.PLANNER_NEEDS_NVCC,
        compile_bytes=kernel.COMPILE_BYTES,
        compile_seconds=kernel.COMPILE_SECONDS,
    )
