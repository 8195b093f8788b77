"""A recipe's options and source text."""

from typing import Any

from cutgen.core.spec import Recipe, Spec
from cutgen.families.positions.compute import TAKES, signature
from cutgen.families.requests import common_options
from cutgen.families.sources import digest, render_source
from cutgen.jit.render import Source


def options_of(recipe: Recipe) -> dict[str, Any]:
    options = {"family": "positions", **common_options(recipe, TAKES)}
    if problem := recipe.problem:
        options |= {"shape": (problem["m"], problem["n"]), "batch": problem["batch"], "page_size": problem["page"]}
    return options


def formula(spec: Spec) -> str:
    return "magnitude * the cosines and sines of each token's position * frequencies[length > long_after]"


def default_name(recipe: Recipe) -> str:
    return f"positions_{digest(options_of(recipe))}"


def source(recipe: Recipe) -> Source:
    summary = f"Each token's RoPE angles and cache slot, and each sequence's last row, for {recipe.config.arch}:"
    context = {"summary": summary, "formula": formula(recipe.spec)}
    return render_source("positions/kernel.cu.j2", recipe, options_of(recipe), signature(recipe.spec), context)
