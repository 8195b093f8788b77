"""A recipe's options and source text."""

from typing import Any

from cutgen.core.spec import Recipe
from cutgen.epilogue.steps import ScaleOut
from cutgen.families.norm.compute import TAKES, formula, signature, type_of
from cutgen.families.norm.form import Form
from cutgen.families.requests import common_options
from cutgen.families.search import pdl_choices
from cutgen.families.sources import digest, render_source
from cutgen.jit.render import Source

_NORMS = {"rms": "RMSNorm", "layer": "LayerNorm", None: "A quantiser"}


def options_of(recipe: Recipe) -> dict[str, Any]:
    spec, problem = recipe.spec, recipe.problem
    options = {"family": "norm", **common_options(recipe, TAKES)}
    if typed := tuple((item.name, item.shape, item.dtype) for item in spec.inputs if item.dtype != spec.dtype):
        options["input"] = typed
    if problem:
        options |= {"shape": (problem["m"], problem["n"]), "batch": problem["batch"]}
    return options


def default_name(recipe: Recipe) -> str:
    spec = recipe.spec
    kind = f"{Form.of(spec).norm}_norm" if Form.of(spec).norm else "quantise"
    return f"{kind}_{spec.dtype}_{spec.out_dtype}_{digest(options_of(recipe))}"


def source(recipe: Recipe) -> Source:
    spec, config, form = recipe.spec, recipe.config, Form.of(recipe.spec)
    scales = f", with {form.scale_out} scales" if form.scale_out else ""
    context = {
        "summary": f"{_NORMS[form.norm]} for {config.arch}, from {spec.dtype} to {spec.out_dtype}{scales}:",
        "formula": formula(spec),
        "form": form,
        "scaling": ScaleOut(form.scale_out, spec.out_dtype).scaling if form.scale_out else "none",
        "types": {name: type_of(spec, name) for name in ("residual", "norm_weight", "norm_bias")},
        "has_pdl": True in pdl_choices(config),
    }
    return render_source("norm/kernel.cu.j2", recipe, options_of(recipe), signature(spec), context)
