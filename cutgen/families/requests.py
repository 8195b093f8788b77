"""Reads the options that every family treats alike."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from cutgen.core.detection import default_arch
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options
from cutgen.core.spec import Recipe

Tile = tuple[int, int, int]

_SPEC_OPTIONS = ("dtype", "out_dtype", "accumulate", "layout", "constant_b", "batch_invariant")


def with_arch(options: Options) -> Options:
    return options if "arch" in options else {**options, "arch": default_arch().name}


def common_options(recipe: Recipe, takes: frozenset[str]) -> dict[str, Any]:
    """Returns the options that a recipe holds under their own names, for a family that takes these."""
    spec, chosen = recipe.spec, asdict(recipe.config) | asdict(recipe.launch)
    chosen |= {name: getattr(spec, name) for name in _SPEC_OPTIONS}
    taken = {name: value for name, value in chosen.items() if name in {"arch", *takes} and value not in (None, "auto")}
    return {**taken, **dict(spec.traits)}


def has_shape(options: Options, *dependents: str) -> bool:
    """Returns whether --shape is given, and refuses any of the dependent sizes that comes without it."""
    if "shape" in options:
        return True
    for name in dependents:
        if name in options:
            raise Refused(f"{OPTIONS[name].flag} needs --shape. Every kernel takes any size at the call.", name)
    return False


def declared_inputs(options: Options) -> dict[str, tuple[str, str | None]]:
    """Returns each --input's shape, and its type if it has one."""
    declared: dict[str, tuple[str, str | None]] = {}
    for name, shape, dtype in options.get("input", ()):
        if name in declared:
            raise Refused(f"--input {name} is given twice. Keep one.", "input")
        declared[name] = shape, dtype
    return declared


def nearest_tiles(options: Options, tiles: Iterable[Tile]) -> list[Tile]:
    """Returns the tiles in the order of their distance from --tile."""

    def distance(tile: Tile) -> float:
        return float(sum(abs(a - b) / max(a, b) for a, b in zip(tile, options["tile"], strict=True)))

    return sorted(tiles, key=lambda tile: (distance(tile), tile))
