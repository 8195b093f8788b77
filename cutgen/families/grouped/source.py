"""A grouped recipe's source text."""

from dataclasses import replace

from cutgen.core.options import show
from cutgen.core.spec import Recipe, Spec
from cutgen.families.gemm.compute import LAYOUT_NAMES
from cutgen.families.gemm.source import formula as dense_formula
from cutgen.families.gemm.source import spec_context
from cutgen.families.grouped import kernels
from cutgen.families.grouped.compute import dense, has_bias, hidden_dtype, is_scaled, options_of, routing_of, signature
from cutgen.families.grouped.form import Form
from cutgen.families.sources import EXTENDED_SHAPES, digest, render_source
from cutgen.jit.render import Source

_INSTRUCTIONS = {"bf16": "x16_F32BF16BF16_SS", "fp16": "x16_F32F16F16_SS", "e4m3": "x32_F32E4M3E4M3_SS_TN"}
_PLANS = {"combine": "cutgen::grouped::plan_combined<Kernel>", "layer": "Layer::plan"}


def default_name(recipe: Recipe) -> str:
    spec = recipe.spec
    return f"grouped_{routing_of(spec)}_{spec.b_dtype}_{show(recipe.config.tile)}_{digest(options_of(recipe))}"


def formula(spec: Spec) -> str:
    routing, own = routing_of(spec), dense_formula(dense(spec))
    if routing == "layer":
        row = "hidden @ b_down + down_bias" if has_bias(spec) else "hidden @ b_down"
        return f"the sum over a token's experts of topk_weights * ({row}), with hidden = {own}"
    if routing == "combine":
        return f"the sum of topk_weights * rows[positions], with rows = {own} for each expert"
    return f"{own} for each expert's rows{' of a[token_ids]' if routing == 'gather' else ''}"


def _helpers(spec: Spec) -> list[tuple[str, str, str, str]]:
    """Returns the name, threads, parameters and function of each small kernel around the product."""
    routing, helpers = routing_of(spec), []
    if routing == "layer":
        helpers.append(("sort", "kSortThreads", "SortParams", f"sort_choices<{Form.of(spec).id_dtype}_t>"))
    if (routing == "layer" and is_scaled(spec)) or Form.of(spec).scale_out:
        helpers.append(("quantise", "kRowThreads", "QuantiseParams", f"quantise_rows<Type::{hidden_dtype(spec)}>"))
    if routing in _PLANS:
        helpers.append(("combine", "kRowThreads", "CombineParams", f"combine_rows<Type::{spec.out_dtype}>"))
    return helpers


def source(recipe: Recipe) -> Source:
    spec, config, arguments = recipe.spec, recipe.config, signature(recipe.spec)
    routing, layout, widths = routing_of(spec), kernels.read_layout(spec), kernels.widths(config)
    majors = "" if is_scaled(spec) else f"gmma::Major::{'K' if layout == 'c' else 'MN'}, gmma::Major::K"
    kind = "An expert layer" if routing == "layer" else "A grouped GEMM"
    plan = "plan_quantised" if Form.of(spec).scale_out else "plan"
    context = {
        **spec_context(dense(spec)),
        "summary": f"{kind} for {config.arch} with {spec.b_dtype} weights, stored as {spec.out_dtype}:",
        "spec": dense(spec),
        "formula": formula(spec),
        "macros": [EXTENDED_SHAPES] if max(widths) > 32 or 24 in widths else [],
        "has_bytes": is_scaled(spec),
        "routing": routing,
        "blocks_per_sm": kernels.blocks_per_sm(spec, config),
        "smem_budget": kernels.smem_budget(spec, config),
        "read_layout": LAYOUT_NAMES[layout],
        "hidden_dtype": hidden_dtype(spec),
        "id_dtype": Form.of(spec).id_dtype,
        "maps": Form.of(spec).expert_map,
        "biased": has_bias(spec),
        "instructions": [f"MMA_64x{width}{_INSTRUCTIONS[spec.b_dtype]}<{majors}>" for width in widths],
        "helpers": _helpers(spec),
        "members": [*arguments.sizes, *(argument.name for argument in arguments.arguments if argument.role != "input")],
        "plan": _PLANS.get(routing, f"cutgen::grouped::{plan}<Kernel>"),
    }
    rendered = render_source("grouped/grouped.cu.j2", recipe, options_of(recipe), arguments, context)
    return replace(rendered, compile_seconds=rendered.compile_seconds + len(widths) * (1 + (routing == "layer")) / 4)
