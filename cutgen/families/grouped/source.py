"""A grouped recipe's source text."""

from dataclasses import replace
from typing import Any

from cutgen.core.options import show
from cutgen.core.spec import Recipe, Spec
from cutgen.epilogue.steps import ScaleOut
from cutgen.families.gemm.compute import LAYOUT_NAMES
from cutgen.families.gemm.source import formula as dense_formula
from cutgen.families.gemm.source import spec_context
from cutgen.families.grouped import kernels
from cutgen.families.grouped.compute import options_of, routing_of, signature
from cutgen.families.grouped.form import Form
from cutgen.families.grouped.weights import (
    Product,
    first_product,
    has_bias,
    hidden_dtype,
    is_decoded,
    is_scaled,
    products,
)
from cutgen.families.sources import EXTENDED_SHAPES, digest, render_source
from cutgen.jit.render import Source

_INSTRUCTIONS = {"bf16": "x16_F32BF16BF16", "fp16": "x16_F32F16F16", "e4m3": "x32_F32E4M3E4M3"}
_PLANS = {"combine": "cutgen::grouped::plan_combined<Kernel>", "layer": "Layer::plan"}


def default_name(recipe: Recipe) -> str:
    spec = recipe.spec
    return f"grouped_{routing_of(spec)}_{spec.b_dtype}_{show(recipe.config.tile)}_{digest(options_of(recipe))}"


def formula(spec: Spec) -> str:
    routing, own = routing_of(spec), dense_formula(first_product(spec).spec)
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
    if scale := Form.of(spec).scale_a if routing == "layer" else Form.of(spec).scale_out:
        function = f"quantise_rows<Type::{hidden_dtype(spec)}, cutgen::Scaling::{ScaleOut(scale, 'e4m3').scaling}>"
        helpers.append(("quantise", "kRowThreads", "QuantiseParams", function))
    if routing in _PLANS:
        helpers.append(("combine", "kRowThreads", "CombineParams", f"combine_rows<Type::{spec.out_dtype}>"))
    return helpers


def _product(product: Product) -> dict[str, Any]:
    """Returns what the template needs of a product: its epilogue, and the arguments that each of its arrays is."""
    context, fields = spec_context(product.spec), {own.name: own for own in signature(product.of).arguments}
    for item in context["inputs"]:
        own = fields[product.name(item["name"])]
        item |= {"name": own.name, "source": f"args->{own.field}", "repeats": bool(own.stack and not own.cols)}
    return context | {"arrays": [product.name(own.name) for own in product.arrays()]}


def source(recipe: Recipe) -> Source:
    spec, config, arguments = recipe.spec, recipe.config, signature(recipe.spec)
    routing, layout, widths = routing_of(spec), kernels.read_layout(spec), kernels.widths(spec, config)
    first, *down = parts = [_product(product) for product in products(spec)]
    majors = f"gmma::Major::{'K' if layout == 'c' else 'MN'}, gmma::Major::K"
    operands = "SS_TN<>" if is_scaled(spec) else f"{'RS' if is_decoded(spec) else 'SS'}<{majors}>"
    form, dense = Form.of(spec), first_product(spec).spec
    bound = {name for part in parts for name in (*part["arrays"], *(item["name"] for item in part["inputs"]))}
    kind = "An expert layer" if routing == "layer" else "A grouped GEMM"
    plan = "plan_quantised" if Form.of(spec).scale_out else "plan"
    context = {
        **first,
        "down": down and down[0],
        "summary": f"{kind} for {config.arch} with {spec.b_dtype} weights, stored as {spec.out_dtype}:",
        "spec": dense,
        "given_dtype": spec.dtype,
        "scaling": ScaleOut(form.scale_a, "e4m3").scaling if form.scale_a else "none",
        "scales_apart": form.scales_apart,
        "formula": formula(spec),
        "macros": [EXTENDED_SHAPES] if max(widths) > 32 or 24 in widths else [],
        "routing": routing,
        "blocks_per_sm": kernels.blocks_per_sm(spec, config),
        "smem_budget": kernels.smem_budget(spec, config),
        "read_layout": LAYOUT_NAMES[layout],
        "hidden_dtype": hidden_dtype(spec),
        "id_dtype": Form.of(spec).id_dtype,
        "maps": Form.of(spec).expert_map,
        "instructions": [f"MMA_64x{width}{_INSTRUCTIONS[dense.dtype]}_{operands}" for width in widths],
        "helpers": _helpers(spec),
        "members": [*arguments.sizes, *(own.name for own in arguments.arguments if own.name not in bound)],
        "plan": _PLANS.get(routing, f"cutgen::grouped::{plan}<Kernel>"),
    }
    rendered = render_source("grouped/grouped.cu.j2", recipe, options_of(recipe), arguments, context)
    return replace(rendered, compile_seconds=rendered.compile_seconds + len(widths) * (1 + (routing == "layer")) / 4)
