"""Builds the kernels of several races at once."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import click

from cutgen.core.errors import CutgenError
from cutgen.core.spec import Recipe
from cutgen.families.pipeline import Builder
from cutgen.jit.artifact import Artifact
from cutgen.tune.record import speed_options
from cutgen.tune.report.analysis import describe
from cutgen.tune.runner import kernel_of

K = TypeVar("K", bound=Hashable)


def build_entrants(races: Mapping[K, Sequence[Recipe]]) -> dict[K, list[Artifact]]:
    """Each is named by its choices. One that is listed twice in a race runs once."""
    distinct = list({kernel_of(recipe): recipe for recipes in races.values() for recipe in recipes}.values())
    click.echo(f"building {len(distinct)} kernels...", err=True)
    built = {}
    for index, outcome in Builder().build_all([(recipe, None) for recipe in distinct]):
        if isinstance(outcome, CutgenError):
            raise outcome
        built[kernel_of(distinct[index])] = outcome.artifact
    return {
        key: [replace(built[kernel_of(r)], recipe=r, name=describe(speed_options(r))) for r in dict.fromkeys(recipes)]
        for key, recipes in races.items()
    }
