"""The configurations and launch choices that a sweep races, likeliest winners first."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any

from cutgen.arch import HOPPER
from cutgen.dtypes import DTYPES
from cutgen.families.base import Choices, Finding, Space
from cutgen.families.gemm import cute
from cutgen.families.gemm.choose import MAINLOOPS, SWAP_UP_TO_M, assess, check_chip, complete, swapped_depths
from cutgen.families.gemm.cost import blocks_of, estimate
from cutgen.spec import Config, Launch, Problem, Recipe, Spec

Seed = dict[str, Any]


# The builder takes fifteen times as long to compile, so only what has won somewhere is tried unasked.
# Tile K counts 128-byte lines.
_BUILDER = (
    (False, (128, 256, 1), "cooperative", (2, 1)),
    (False, (256, 128, 1), "cooperative", (1, 2)),
    (False, (128, 192, 1), "pingpong", (2, 1)),
    (False, (128, 128, 1), "pingpong", (2, 1)),
    (False, (64, 128, 1), "pingpong", (1, 1)),
    (False, (64, 32, 2), "pingpong", (1, 1)),
    (False, (128, 256, 1), "stream-k", (2, 1)),
    (False, (128, 128, 1), "stream-k", (1, 1)),
    (True, (64, 16, 4), "pingpong", (1, 1)),
    (True, (64, 16, 2), "pingpong", (1, 1)),
    (True, (128, 16, 2), "cooperative", (1, 1)),
    (True, (128, 64, 2), "cooperative", (1, 1)),
)
_CUTE_PER_BUILDER = 16

# Near twins win or lose together, so each one already listed makes the next wait as if it were this much slower.
_TWIN_PENALTY = 0.012


def _seeds(spec: Spec) -> Iterator[Seed]:
    line = 128 // DTYPES[spec.dtype].size

    def seed(mainloop: str, swap: bool, tile: tuple[int, int, int], schedule: str, cluster: tuple[int, int]) -> Seed:
        deep = tile[0], tile[1], tile[2] * line
        return {"mainloop": mainloop, "swap": swap, "tile": deep, "schedule": schedule, "cluster": cluster}

    for m, n, schedule, cluster in itertools.product(
        (64, 128, 256), range(32, 257, 8), ("cooperative", "pingpong"), ((2, 1), (1, 2), (1, 1))
    ):
        if n % 16 == 0 or (m == 128 and cluster != (2, 1)):
            for lines in (1, 2) if m + n <= 256 and n % 16 == 0 else (1,):
                yield seed("cute", False, (m, n, lines), schedule, cluster)
    for m, tokens in itertools.product((64, 128, 192, 256), range(8, 257, 8)):
        for lines in swapped_depths(m, tokens):
            yield seed("cute", True, (m, tokens, lines), "cooperative", (1, 1))
    for row in _BUILDER:
        yield seed("builder", *row)


def _stage_counts(spec: Spec, config: Config) -> set[int]:
    """A swapped cute kernel trades depth against a second block on each SM."""
    return cute.stage_counts(spec, config) if config.mainloop == "cute" and config.swap else {config.stages}


@lru_cache(maxsize=64)
def _configs(spec: Spec, listed: tuple[tuple[str, tuple[Any, ...]], ...]) -> dict[Config, Finding | None]:
    """Each configuration, and the rule that it breaks. A listed value replaces the seeds' own, and None keeps it."""
    choices = dict(listed)
    found: dict[Config, Finding | None] = {}
    varied = [name for name in ("mainloop", "tile", "schedule", "cluster", "smem_swizzle", "stages") if name in choices]
    swaps = choices.get("swap", (None,))
    seeds = [seed for seed in _seeds(spec) if None in swaps or seed["swap"] in swaps]
    for values in itertools.product(*(choices[name] for name in varied)):
        chosen = {name: value for name, value in zip(varied, values, strict=True) if value is not None}
        for request in dict.fromkeys(tuple((seed | chosen).items()) for seed in seeds):
            config = complete(spec, **dict(request))
            for stages in [config.stages] if "stages" in chosen else sorted(_stage_counts(spec, config)):
                staged = replace(config, stages=stages)
                found[staged] = next(iter(assess({}, spec, staged, None)[1].faults), None)
    return found


def _suits(config: Config, problem: Problem) -> bool:
    """Whether a swapped tile cuts the tokens into a few nearly full parts."""
    if not config.swap:
        return True
    m, tokens = problem["m"], config.tile[1]
    parts = -(-m // tokens)
    return m <= SWAP_UP_TO_M and parts <= (2 if m <= 64 else 8) and parts * (tokens - 16) < m


def _launches(spec: Spec, config: Config, problem: Problem, choices: Choices) -> Iterator[Launch | Finding]:
    allowed = MAINLOOPS[config.mainloop].supports(spec, config)
    listed, blocks = allowed.keys() & choices.keys(), blocks_of(config, problem)
    splits: list[Any] = [None]
    if len(allowed["split_k"]) > 1:
        steps = -(-problem["k"] // config.tile[2])
        useful = [n for n in range(2, HOPPER.max_cluster + 1) if 2 * n <= steps]
        useful = [n for n in useful if blocks * n <= 4 * HOPPER.typical_sms]
        splits = [1, *useful] if config.mainloop == "cute" else [None, *useful[:3]]
    orders: list[tuple[Any, Any]] = [(None, None)]
    if "raster" in choices or "swizzle" in choices:
        orders = list(itertools.product(choices.get("raster", [None]), choices.get("swizzle", [None])))
    elif len(allowed["raster"]) > 1 and blocks > 2 * HOPPER.typical_sms and problem["m"] > 4 * config.tile[0]:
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
    timed = sorted(((estimate(r.spec, r.config, problem, r.launch), r) for r in recipes), key=itemgetter(0))
    listed: Counter[object] = Counter()
    queues: dict[str, list[tuple[float, Recipe]]] = {"cute": [], "builder": []}
    for time, recipe in timed:
        twins = recipe.config.mainloop, recipe.config.swap, recipe.config.tile[:2]
        queues[recipe.config.mainloop].append((time * (1 + _TWIN_PENALTY * listed[twins]), recipe))
        listed[twins] += 1
    ordered, builder = ([recipe for _, recipe in sorted(queue, key=itemgetter(0))] for queue in queues.values())
    for index, recipe in enumerate(builder, 1):
        ordered.insert(index * (_CUTE_PER_BUILDER + 1) - 1, recipe)
    return ordered


def space(spec: Spec, problem: Problem, choices: Choices) -> Space:
    for name in ("arch", "warp_tile"):
        for value in filter(None, choices.get(name, ())):
            check_chip({name: value})
    compiled = ("mainloop", "swap", "tile", "schedule", "cluster", "smem_swizzle", "stages")
    configs = _configs(spec, tuple((name, tuple(choices[name])) for name in compiled if name in choices))
    asked_for = None not in choices.get("swap", [None]) and None not in choices.get("tile", [None])
    suited = [config for config in configs if asked_for or _suits(config, problem)] or list(configs)
    recipes, pruned = [], []
    for config in suited:
        for outcome in [fault] if (fault := configs[config]) else _launches(spec, config, problem, choices):
            if isinstance(outcome, Finding):
                pruned.append(outcome)
            else:
                recipes.append(Recipe(spec, config, outcome, problem))
    return Space(_ordered(recipes, problem), pruned)
