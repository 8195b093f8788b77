"""How a sparse GEMM is verified: as a dense one, on the weight that its packed arrays stand for."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.families import gemm
from cutgen.families.base import Case, Expected, Reader
from cutgen.families.gemm.sums import SPAN
from cutgen.families.sparse.compute import with_format
from cutgen.sparse import form

_NIBBLES = [first | second << 2 for first, second in itertools.combinations(range(4), 2)]
_BYTES = np.array([low | high << 4 for low, high in itertools.product(_NIBBLES, repeat=2)], np.uint8)


def spread(problem: Problem) -> float:
    return math.sqrt(2) * gemm.spread(problem)


def default_problem(recipe: Recipe) -> Problem:
    is_persistent = recipe.config.cluster != (1, 1)
    return with_format(Problem.gemm(4096 if is_persistent else recipe.config.tile[1], 4096, 4096))


def cases(recipe: Recipe) -> list[Case]:
    """The dense kernel's. The weight's padding is random too, which a kernel must never let into a result."""
    found = [replace(case, problem=with_format(case.problem)) for case in gemm.cases(recipe)]
    # A long batch is there to give each block several tiles. Gaps keep the planner from folding it into a few.
    return [replace(case, placement="padded") if case.problem["batch"] > 3 else case for case in found]


def draw(spec: Spec, case: Case, argument: Argument, shape: Any, rng: Any) -> Any:
    """Any values make a 2:4 weight, with any ascending pairs of positions."""
    if argument.name != "b_metadata":
        return gemm.draw(spec, case, argument, shape, rng)
    return rng.choice(_BYTES, 4 * math.prod(shape)).view(np.int32).reshape(shape)


def _weight(spec: Spec, problem: Problem, read: Reader, wanted: Any) -> Any:
    """Some rows of the weight, with their zeros. Only their own parts of each unit are read."""
    size, width = DTYPES[spec.b_dtype].size, problem["n"] // (2 if spec.gated else 1)
    rows, halves = np.divmod(wanted, 2) if spec.gating == "interleaved" else np.divmod(wanted, max(width, 1))[::-1]
    blocks, lines = np.divmod(rows, form.UNIT_ROWS)
    value_places, byte_places = form.value_order(size).places(), form.metadata_order(size).places()
    found = np.empty((len(wanted), problem["k"]))
    for half, line in set(zip(halves, lines, strict=True)):
        same = np.flatnonzero((halves == half) & (lines == line))
        kept = read("b", [half], blocks[same], None, value_places[line]).reshape(len(same), -1)
        words = read("b_metadata", [half], blocks[same], None, byte_places[line] // 4).astype(np.int64)
        metadata = (words >> 8 * (byte_places[line] % 4) & 255).reshape(len(same), -1)
        found[same] = form.expand(kept, metadata)[:, : problem["k"]]
    return found


def expected(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    def read_dense(name: str, /, *index: Any) -> Any:
        return _weight(spec, problem, read, index[2]).T[None] if name == "b" else read(name, *index)

    skipping = replace(spec, traits=(*spec.traits, (SPAN, 2)))
    return gemm.expected(skipping, problem, read_dense, limit)
