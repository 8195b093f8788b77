"""The cases on which an attention kernel is verified, and their data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.epilogue.bounds import Array
from cutgen.families.attention.form import Form
from cutgen.families.attention.problems import Lengths, problem_for
from cutgen.families.base import Case
from cutgen.families.shared_memory import ceil_div

LONG_CONTEXT = 1 << 17
_INT32 = np.iinfo(np.int32)

# What each flavour multiplies the usual 1 / sqrt(head size) by. With scores that deviate by 2, a few keys carry a row,
# so losing one shows; "level" rows weigh every key alike, so losing any shows.
_SCALES = {"large scores": 3e3, "huge scores": 1e12, "negative scale": -2.0, "zero scale": 0.0}
_LEVEL, _WILD, _SHARED = "level rows", "indices out of range", "shared pages"


@dataclass(frozen=True)
class Ragged(Case):
    """A case whose sequences differ in length."""

    lengths: tuple[tuple[int, int], ...] = ()


def ragged(spec: Spec, lengths: Lengths, heads: tuple[int, int], page: int = 16, spare: int = 3, **how: Any) -> Ragged:
    return Ragged(problem_for(spec, lengths, *heads, page, spare), lengths=tuple(lengths), **how)


def cases(recipe: Recipe) -> list[Case]:
    spec, form = recipe.spec, Form.of(recipe.spec)
    rows, keys, _ = recipe.config.tile
    deep = (recipe.config.stages + 2) * keys + 5  # more key tiles than stages
    # No query asks for the keys of (0, n), so they are NaN. With more queries than keys, the first rows see nothing.
    mixed = [(1, 1), (0, 7), (rows + 3, rows + 3), (0, 0), (0, 9), (5, deep), (3, 0), (40, 17), (0, 30), (1, keys)]
    # Several pieces of work for every block, so that the queue and the stages wrap from one to the next.
    many = [(1 + i % 3, 1 + i * 37 % (keys // 2 if i % 4 else 3 * keys)) for i in range(HOPPER.typical_sms + 3)]
    # Long enough to split; and to slide, for the windows of real models.
    long = [(1, 40 * keys + 1), (2, 3), (0, 5), (4, min(form.window, 8192) + 9 * keys + 7)]
    runs: list[Case] = [
        ragged(spec, [(1, 1)], (1, 1), spare=0),
        ragged(spec, [(2 * rows, 2 * rows)], (2, 2), spare=0),
        ragged(spec, mixed, (4, 2), placement="padded", scalars="pointers"),
        ragged(spec, mixed, (3, 1), 48, integers=True, flavour=_LEVEL),
        ragged(spec, [(rows // 4 + 1, deep), (1, 2 * keys + 1)], (14, 2), 256),
        ragged(spec, [(2, keys + 1)], (2 * rows, 1), 32),
        ragged(spec, many, (4, 4), integers=True),
        ragged(spec, long, (8, 2), placement="padded"),
        ragged(spec, long, (8, 2), 64, integers=True, flavour=_LEVEL),
        *(ragged(spec, [(9, 9), (2, 9 * keys)], (2, 1), integers=True, flavour=flavour) for flavour in _SCALES),
        ragged(spec, [(2, 48), (1, 0), (3, 48)], (2, 1), spare=0, flavour=_WILD),
        ragged(spec, [(2, 0)], (2, 1), spare=0),
        ragged(spec, [(0, 5)], (2, 1), spare=0),
        ragged(spec, [], (2, 1)),
    ]
    if form.paged:
        runs.append(ragged(spec, long + [(0, 0)] * 32, (4, 1)))  # too many sequences to go without a list
        runs.append(ragged(spec, [(1, 4 * keys + 1)] * 35, (4, 4)))  # a few tiles more than a wave, which are split
        # Pages that are not whole TMA boxes.
        runs.append(ragged(spec, mixed, (4, 2), 1, placement="padded"))
        runs.append(ragged(spec, long, (2, 2), 7, integers=True, flavour=_LEVEL))
        runs.append(ragged(spec, [(2, 48), (1, 0), (3, 48)], (2, 1), 8, spare=0, flavour=_WILD))
        # A few pages, each named many times, keep it small.
        sizes = problem_for(spec, [(1, LONG_CONTEXT)], 2, 1).to_json() | {"pages": 509}
        runs.append(Ragged(Problem.of(**sizes), True, flavour=_SHARED, lengths=((1, LONG_CONTEXT),)))
    return runs


def draw(spec: Spec, case: Case, argument: Argument, shape: Shape, rng: Generator) -> ArrayLike | None:
    if argument.name == "scale":
        return np.float32(_SCALES.get(case.flavour, 1.0 if case.integers else 2.0) / math.sqrt(case.problem["k"]))
    if argument.name == "out_scale":  # a few values saturate
        return np.float32(2.5 / LARGEST[spec.out_dtype])
    if argument.name == "sinks":
        return rng.normal(3, 2, shape).astype(DTYPES[argument.dtype].numpy)
    return None


def _fill_pages(form: Form, case: Case, lengths: Lengths, arrays: Mapping[str, Array], rng: Generator) -> Array:
    """Assigns the pages at random, and returns which of their rows some query sees."""
    page, pages, table = case.problem["page"], case.problem["pages"], arrays["table"][0]
    arrays["lengths"][...] = [keys for _, keys in lengths]
    table[...] = rng.choice([_INT32.min, -1, pages, _INT32.max], table.shape)
    wanted = sum(ceil_div(keys, page) for _, keys in lengths)
    shuffled = rng.integers(0, pages, wanted) if wanted > pages else rng.permutation(pages)
    live = np.zeros((pages, page), bool)
    for entries, (queries, keys) in zip(table, lengths, strict=True):
        seen = np.arange(form.first_seen(keys - queries), keys if queries else 0)
        used = np.unique(seen // page)
        entries[used], shuffled = shuffled[: len(used)], shuffled[len(used) :]
        live[entries[seen // page], seen % page] = True
    return live


def _fill_offsets(form: Form, case: Case, lengths: Lengths, arrays: Mapping[str, Array]) -> Array:
    """Writes the keys' offsets, and returns which rows of K some query sees."""
    live = np.zeros((1, case.problem["keys"]), bool)
    ends = np.cumsum([0, *(keys for _, keys in lengths)])
    arrays["k_offsets"][...] = ends = ends + (live.size - ends[-1]) // 2
    for end, (queries, keys) in zip(ends[1:], lengths, strict=True):
        live[0, end - keys + form.first_seen(keys - queries) : end] = queries > 0
    return live


def arrange(spec: Spec, case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
    """Writes the lengths and the table. What no query may see is NaN, or a page that does not exist."""
    form, problem = Form.of(spec), case.problem
    lengths = case.lengths if isinstance(case, Ragged) else [(problem["m"], problem["n"])] * problem["batch"]
    arrays["q_offsets"][...] = ends = np.cumsum([0, *(queries for queries, _ in lengths)])
    live = _fill_pages(form, case, lengths, arrays, rng) if form.paged else _fill_offsets(form, case, lengths, arrays)
    if "q" not in arrays:
        return
    if case.flavour == _WILD:  # each is clamped to a value that is as good
        for name in ("q_offsets",) if form.paged else ("q_offsets", "k_offsets"):
            arrays[name][0, 0, [0, -1]] = _INT32.min, _INT32.max
        if form.paged:
            arrays["lengths"][0, 0, :2] = _INT32.max, _INT32.min
            arrays["table"][0, 0, -2:] = _INT32.min, _INT32.max
        return
    if case.flavour in (_LEVEL, _SHARED):
        arrays["q"][:, :, ::2] = 0
    arrays["q"][:, ends[-1] :] = np.nan
    for name in form.caches:
        arrays[name][~live] = np.nan
