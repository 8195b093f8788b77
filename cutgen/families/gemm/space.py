"""The configurations and launch choices that a sweep races, likeliest winners first."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any

from cutgen.core.arch import ARCHS, HOPPER
from cutgen.core.errors import Refused
from cutgen.core.spec import Config, Launch, Problem, Recipe, Spec
from cutgen.families.base import Choices, Finding, Space
from cutgen.families.gemm.choose import assess, seconds
from cutgen.families.gemm.cost import blocks_of
from cutgen.families.gemm.mainloops import chosen, mainloop_of
from cutgen.families.search import one_arch

_COMPILED = ("mainloop", "swap", "tile", "warp_tile", "schedule", "cluster", "smem_swizzle", "stages")
_CUTE_PER_BUILDER = 16

# Near twins win or lose together, so each one already listed makes the next wait as if it were this much slower.
_TWIN_PENALTY = 0.012


@lru_cache(maxsize=64)
def _configs(spec: Spec, arch: str, listed: tuple[tuple[str, tuple[Any, ...]], ...]) -> dict[Config, Finding | None]:
    """Each configuration, and the rule that it breaks. None in a list leaves that choice to the mainloop."""
    found: dict[Config, Finding | None] = {}
    for values in itertools.product(*(values for _, values in listed)):
        given = {name: value for (name, _), value in zip(listed, values, strict=True) if value is not None}
        given["arch"] = arch
        with suppress(Refused):  # a listed mainloop that this chip lacks
            for mainloop in chosen(spec, given).values():
                for config in mainloop.searched(spec, given):
                    found[config] = next(iter(assess({}, spec, config, None)[1].faults), None)
    return found


def _launches(spec: Spec, config: Config, problem: Problem, choices: Choices) -> Iterator[Launch | Finding]:
    mainloop = mainloop_of(spec, config)
    allowed = mainloop.supports(spec, config)
    listed, blocks = allowed.keys() & choices.keys(), blocks_of(config, problem)
    splits = mainloop.splits(spec, config, problem) if len(allowed["split_k"]) > 1 else [None]
    orders: list[tuple[Any, Any]] = [(None, None)]
    if "raster" in choices or "swizzle" in choices:
        orders = list(itertools.product(choices.get("raster", [None]), choices.get("swizzle", [None])))
    elif (
        len(allowed["raster"]) > 1 and blocks > 2 * ARCHS[config.arch].typical_sms and problem["m"] > 4 * config.tile[0]
    ):
        orders += [("m", 8), ("n", 8)]
    for (raster, swizzle), split_k, pdl in itertools.product(
        orders, choices.get("split_k", splits), choices.get("pdl", [None])
    ):
        launch = Launch(raster, swizzle, split_k, True in allowed["pdl"] if pdl is None else pdl)
        given = {name: getattr(launch, name) for name in listed if getattr(launch, name) is not None}
        if all(value in allowed[name] for name, value in given.items()):
            yield launch
        else:
            yield assess(given, spec, config, problem)[1].problems[0]


def _ordered(recipes: list[Recipe], problem: Problem) -> list[Recipe]:
    timed = sorted(((seconds(r, problem), r) for r in recipes), key=itemgetter(0))
    listed: Counter[object] = Counter()
    queues: dict[str, list[tuple[float, Recipe]]] = {"cute": [], "builder": []}
    for time, recipe in timed:
        twins = recipe.config.mainloop, recipe.config.swap, recipe.config.tile[:2]
        queues[recipe.config.mainloop].append((time * (1 + _TWIN_PENALTY * listed[twins]), recipe))
        listed[twins] += 1
    ordered, builder = ([recipe for _, recipe in sorted(queue, key=itemgetter(0))] for queue in queues.values())
    if builder and builder[0].config.arch != HOPPER.name:  # there, only the builder reaches the fast tensor cores
        return builder + ordered
    for index, recipe in enumerate(builder, 1):
        ordered.insert(index * (_CUTE_PER_BUILDER + 1) - 1, recipe)
    return ordered


def space(spec: Spec, problem: Problem, choices: Choices) -> Space:
    arch = one_arch(choices)
    configs = _configs(spec, arch, tuple((name, tuple(choices[name])) for name in _COMPILED if name in choices))
    asked_for = None not in choices.get("tile", [None]) and (
        None not in choices.get("swap", [None]) or not any(config.swap for config in configs)
    )
    suited = [config for config in configs if asked_for or mainloop_of(spec, config).suits(config, problem)]
    recipes, pruned = [], []
    for config in suited or configs:
        for outcome in [fault] if (fault := configs[config]) else _launches(spec, config, problem, choices):
            if isinstance(outcome, Finding):
                pruned.append(outcome)
            else:
                recipes.append(Recipe(spec, config, outcome, problem))
    return Space(_ordered(recipes, problem), pruned)
