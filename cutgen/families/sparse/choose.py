"""Fills in the choices that a request leaves out."""

import itertools
from collections.abc import Iterator
from typing import Any

from cutgen.core.options import Options
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.families import gemm
from cutgen.families.requests import nearest_tiles
from cutgen.families.search import Search
from cutgen.families.sparse import kernels
from cutgen.families.sparse.compute import TAKES, make_spec, with_format


def problem_of(options: Options, spec: Spec) -> Problem | None:
    problem = gemm.problem_of(options, spec)
    return problem and with_format(problem)


def options_of(recipe: Recipe) -> dict[str, Any]:
    options = gemm.options_of(recipe)
    return {"family": "sparse"} | {name: value for name, value in options.items() if name in {"arch", *TAKES}}


def alternatives(options: Options, name: str) -> Iterator[Any]:
    if name != "tile":
        return gemm.alternatives(options, name)
    tokens = {min(-(-options["tile"][1] // step) * step, 256) for step in (8, 16)} | {96, 128, 192}
    return iter(nearest_tiles(options, itertools.product((64, 128, 192, 256), tokens, (64, 128, 256))))


_search = Search(kernels, make_spec, problem_of, lambda _: Problem.gemm(4096, 4096, 4096))
recipes, space, supports, seconds = _search.recipes, _search.space, _search.supports, _search.seconds
