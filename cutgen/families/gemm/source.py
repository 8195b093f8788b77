"""A recipe's source text."""

from dataclasses import replace
from typing import Any

from cutgen.core.dtypes import DTYPES
from cutgen.core.options import show
from cutgen.core.spec import Recipe, Spec
from cutgen.epilogue.expr import to_cpp
from cutgen.families.gemm import int4_spec, outputs, scales
from cutgen.families.gemm.choose import options_of
from cutgen.families.gemm.compute import LAYOUT_NAMES, Functor, Read, before_norm, float_dtype, functor, signature
from cutgen.families.gemm.mainloops import mainloop_of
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
    item = read.input
    return {
        "name": item.name,
        "axes": item.shape,
        "dtype": item.dtype,
        "extra": extra,
        "source": f"args->in_{item.name}",
    }


def _function(lowered: Functor) -> dict[str, Any]:
    variables = {name: name for name in lowered.sums}
    variables |= {read.name: f"{read.half or 'in'}_{read.input.name}" for read in lowered.reads}
    return {
        "parameters": [f"float {variable}" for variable in variables.values()],
        "statements": to_cpp(lowered.expr, variables),
        "extras": [{**vars(extra), "statements": to_cpp(extra.expr, variables)} for extra in lowered.extras],
    }


def _switches(spec: Spec) -> list[str]:
    """The members of PlainSpec that this Spec replaces, but for the extras."""
    in_blocks, scale = scales.in_blocks(spec), spec.trait("scale_out")
    flags = {
        "kPromotes": scales.promotes(spec),
        "kBlockScalesA": in_blocks[0],
        "kBlockScalesB": in_blocks[1],
        "kAmax": spec.trait("amax"),
        "kSquares": outputs.begins_norm(spec),
    }
    found = [f"bool {', '.join(f'{name} = true' for name, is_on in flags.items() if is_on)}"] * any(flags.values())
    found += int4_spec.switches(spec)
    return found + [f"auto kOutScale = cutgen::OutScale::{'block' if scale == '1x128' else scale}"] * bool(scale)


def _bindings(spec: Spec) -> dict[str, str]:
    """The fields of a Call besides the operands and the inputs, each with its argument's."""
    width = signature(spec).output.cols
    assert width
    small = (*int4_spec.arguments(spec)[1:], *scales.block_arguments(spec), *outputs.small_arguments(spec, width))
    found = {argument.name: argument.field for argument in small}
    of_norm = enumerate(outputs.norm_arguments(spec, width, ""), len(functor(spec).reads))
    found |= {f"inputs[{index}]": argument.field for index, argument in of_norm}
    fields = {argument.name: argument.field for argument in signature(spec).arguments}
    return found | {f"extras[{index}]": fields[extra.name] for index, extra in enumerate(functor(spec).extras)}


def formula(spec: Spec) -> str:
    a = "(a - a_zero)" if spec.trait("zero_a") else "a"
    a, b = f"({a} * a_scale)" if spec.trait("scale_a") else a, "(b * b_scale)" if spec.trait("scale_b") else "b"
    real = f"{a} @ {int4_spec.formula(spec) or b}" + " / sqrt(sum(a_squares) / K + eps)" * outputs.finishes_norm(spec)
    product = f"acc is {real}"
    if spec.gated:
        parts = "even and odd columns" if spec.gating == "interleaved" else "two halves"
        product = f"gate and up are the {parts} of {real}" + " + bias" * any(
            item.name == "bias" for item in spec.inputs
        )
    value, others = spec.epilogue, [f"{store.name} is {store.text}" for store in outputs.stores(spec)]
    weight = "(1 + norm_weight)" if spec.trait("norm_offset") else "norm_weight"
    if outputs.begins_norm(spec):
        value = f"residual_out * {weight}"
        others += [f"residual_out is {spec.epilogue}", "squares sums its squares over each 64 columns"]
    elif norm := outputs.whole_norm(spec):
        value = f"{norm}_norm({value}) * {weight}" + " + norm_bias" * bool(spec.trait("norm_bias"))
    if spec.trait("scale_out"):
        value = f"({value}) / out_scale"
    return f"{value}, where {'; '.join([product, *others])}"


def spec_context(spec: Spec) -> dict[str, Any]:
    """What gemm/base.cu.j2 needs to describe a product and its epilogue."""
    lowered = functor(spec)
    return {
        "layouts": [LAYOUT_NAMES[letter] for letter in spec.layout],
        "has_bytes": 8 in (DTYPES[spec.dtype].bits, DTYPES[spec.out_dtype].bits) or spec.trait("zero_b"),
        "switches": _switches(before_norm(spec)),
        "bindings": _bindings(spec),
        "inputs": [_input(read, lowered.reads) for read in lowered.reads],
        "functor": _function(lowered),
    }


def _norm_context(spec: Spec, template: str) -> dict[str, Any]:
    norm = {
        "kind": spec.trait("norm"),
        "scaling": {None: "none", "tensor": "tensor", "1x128": "group"}[spec.trait("scale_out")],
        "has_bias": spec.trait("norm_bias", False),
        "has_offset": spec.trait("norm_offset", False),
        "dtype": float_dtype(spec.dtype, spec.out_dtype),
        "out_dtype": spec.out_dtype,
    }
    return {"unnormed": template, "spec": before_norm(spec), "norm": norm}


def source(recipe: Recipe) -> Source:
    spec, config = recipe.spec, recipe.config
    mainloop = mainloop_of(spec, config)
    summary = (
        f"{'An' if spec.dtype[0] in 'ie' else 'A'} {spec.dtype} GEMM for {config.arch}, "
        f"summed in {spec.accumulate} and stored as {spec.out_dtype}:"
    )
    context = {"summary": summary, "formula": formula(spec), **spec_context(spec), **mainloop.context(spec, config)}
    template = mainloop.TEMPLATE
    if outputs.whole_norm(spec):
        template, context = "gemm/normed.cu.j2", {"fused": False} | context | _norm_context(spec, template)
    return replace(
        render_source(template, recipe, options_of(recipe), signature(spec), context),
        planner_needs_nvcc=mainloop.PLANNER_NEEDS_NVCC,
        compile_bytes=mainloop.COMPILE_BYTES,
        compile_seconds=mainloop.COMPILE_SECONDS,
    )
