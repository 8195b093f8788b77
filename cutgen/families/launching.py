"""Changes the choices of a recipe that are not compiled in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, parse_options, show
from cutgen.core.spec import Recipe
from cutgen.families import family, family_for
from cutgen.families.base import Supports

_MOST_LISTED = 8  # values in a refusal


def relaunched(
    recipe: Recipe, supports: Supports, options: Mapping[str, object], takes_promise: bool, if_compiled_in: str
) -> Recipe:
    """Returns a recipe with other launch choices, sizes or promise. `if_compiled_in` ends the refusal of the rest."""
    parsed, spec, kind = parse_options(options), recipe.spec, family(recipe.spec.family)
    built_with = kind.options_of(recipe)
    launch: dict[str, Any] = {}
    for name in (name for name, value in options.items() if value is not None):
        flag = OPTIONS[name].flag
        if name == "constant_b" and takes_promise:
            continue
        if OPTIONS[name].part_among(built_with) in ("spec", "config"):
            raise Refused(f"{flag} is compiled in, {if_compiled_in}")
        if (allowed := supports.get(name)) is None:
            continue
        if name in parsed and parsed[name] not in allowed:
            is_long = len(allowed) > _MOST_LISTED
            listed = f"{allowed[0]} to {allowed[-1]}" if is_long else ", ".join(map(show, allowed))
            raise Refused(f"this kernel cannot run with {flag} {show(parsed[name])}. It takes: {listed}.")
        launch[name] = parsed.get(name, True in allowed if name == "pdl" else None)
    problem = family_for(parsed, spec.family).problem_of(parsed, spec) or recipe.problem
    if "constant_b" in parsed and kind.signature(spec).constants:
        spec = replace(spec, constant_b=parsed["constant_b"])
    return Recipe(spec, recipe.config, replace(recipe.launch, **launch), problem)
