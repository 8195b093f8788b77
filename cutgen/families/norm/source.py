"""A recipe's options and source text."""

from typing import Any

from cutgen.core.spec import Recipe
from cutgen.epilogue.steps import ScaleOut
from cutgen.families import rows
from cutgen.families.norm.compute import TAKES, formula, row_steps, signature, type_of
from cutgen.families.norm.form import Form
from cutgen.families.requests import common_options
from cutgen.families.search import pdl_choices
from cutgen.families.sources import digest, render_source
from cutgen.jit.render import Source

_NORMS = {"rms": "RMSNorm", "layer": "LayerNorm"}
_INPUTS = ("x", "ids", "a_scale", "residual", "norm_weight", "norm_bias", "eps")
_OWN_ARGUMENTS = (*_INPUTS, "out", "residual_out", "out_scale")


def options_of(recipe: Recipe) -> dict[str, Any]:
    spec, problem = recipe.spec, recipe.problem
    options = {"family": "norm", **common_options(recipe, TAKES)}
    if typed := tuple((item.name, item.shape, item.dtype) for item in spec.inputs if item.dtype != spec.dtype):
        options["input"] = typed
    if problem:
        options |= {"shape": (problem["m"], problem["n"]), "batch": problem["batch"], **rows.size_options(problem)}
    return options


def default_name(recipe: Recipe) -> str:
    spec, form = recipe.spec, Form.of(recipe.spec)
    kind = f"{form.norm}_norm" if form.norm else "quantise" if form.scale_out else "gather" if form.gather else "scale"
    kind = next((step.OPTION for step in reversed(row_steps(spec))), kind)
    return f"{kind}_{spec.dtype}_{spec.out_dtype}_{digest(options_of(recipe))}"


def source(recipe: Recipe) -> Source:
    spec, config, form = recipe.spec, recipe.config, Form.of(recipe.spec)
    scales = f", with {form.scale_out} scales" if form.scale_out else ""
    what = _NORMS[form.norm] if form.norm else "A quantiser" if form.scale_out else "A kernel over rows"
    # The row steps take their own arguments, by name. A reduction's `out` is one of those.
    bindings = {own.name: own.field for own in signature(spec).arguments if own.name in _OWN_ARGUMENTS}
    if form.reduce:
        del bindings["out"]
    context = {
        "row_steps": row_steps(spec),
        "bindings": bindings | ({"table_rows": rows.rows_of("x")} if form.gather else {}),
        "summary": f"{what} for {config.arch}, from {spec.dtype} to {spec.out_dtype}{scales}:",
        "formula": formula(spec),
        "form": form,
        "scaling": ScaleOut(form.scale_out, spec.out_dtype).scaling if form.scale_out else "none",
        "types": {name: type_of(spec, name) for name in ("residual", "norm_weight", "norm_bias")},
        "has_pdl": True in pdl_choices(config),
    }
    return render_source("norm/kernel.cu.j2", recipe, options_of(recipe), signature(spec), context)
