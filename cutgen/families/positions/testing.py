"""How the positions kernel is verified: the problems to run, their data, and the float64 reference."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.epilogue.bounds import Array, Bounds
from cutgen.epilogue.expected import Expected, Reader
from cutgen.epilogue.rows.base import scatter_wild
from cutgen.families.base import Case
from cutgen.families.positions.compute import sized
from cutgen.families.rows import WILD
from cutgen.families.sampling import spaced

_RAGGED = "ragged"  # a Case's flavour
_SINE_ERROR = 2.0**-21  # absolute: sincosf is within 2 units in the last place, and the product rounds once more
_MOST_PAGES, _INT32 = 1 << 20, np.iinfo(np.int32)


def cases(recipe: Recipe) -> list[Case]:
    return [
        Case(sized(1, 128, 1)),
        Case(sized(3, 64, 70, spare=5), placement="padded", scalars="pointers", flavour=_RAGGED),
        Case(sized(90, 6, 3, page=5), placement="unaligned", flavour=_RAGGED),
        Case(sized(2, 256, 300, page=1, spare=1), flavour=WILD),
        Case(sized(0, 64, 9)),
        Case(sized(1, 64, 0, spare=3)),
    ]


def draw(spec: Spec, case: Case, argument: Argument, shape: Shape, rng: Generator) -> ArrayLike | None:
    return 10 ** rng.uniform(-5, 0, shape) if argument.name == "frequencies" else None


def arrange(spec: Spec, case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
    problem = case.problem
    offsets, most = np.arange(problem["batch"] + 1) * problem["m"], problem["max_pages"] * problem["page"]
    if case.flavour:  # some sequences are empty, and the first tokens may belong to none
        offsets = np.sort(rng.integers(0, offsets[-1] + 1, offsets.shape))
    arrays["q_offsets"][...] = offsets
    arrays["lengths"][...] = rng.integers(np.diff(offsets), most + 1)
    arrays["table"][...] = rng.integers(0, _MOST_PAGES, arrays["table"].shape)
    if case.flavour == WILD:
        arrays["q_offsets"][0, 0, [0, -1]] = _INT32.min, _INT32.max
        scatter_wild(arrays["lengths"], most, rng)
        scatter_wild(arrays["table"], _MOST_PAGES, rng)


def expected(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    tokens, page = problem["tokens"], problem["page"]
    offsets, rows = np.clip(read("q_offsets").ravel(), 0, tokens), spaced(tokens, limit)
    lengths = np.clip(read("lengths").ravel(), 0, problem["max_pages"] * page)
    positions, slots, is_long = np.zeros_like(rows), np.full_like(rows, -1), np.zeros_like(rows)
    for sequence, length in enumerate(lengths):
        own = (rows >= max(offsets[sequence], offsets[sequence + 1] - length)) & (rows < offsets[sequence + 1])
        if own.any():
            positions[own], is_long[own] = length - offsets[sequence + 1] + rows[own], length > problem["long_after"]
            entries = read("table", None, [sequence]).ravel()[positions[own] // page]
            slot = entries * page + positions[own] % page
            slots[own] = np.where((entries >= 0) & (slot <= _INT32.max), slot, -1)
    # The angle is rounded to fp32, as transformers rounds it.
    angles = (positions[:, None].astype(np.float32) * read("frequencies")[0, is_long].astype(np.float32)).astype(float)
    magnitude = read("magnitude").item()
    turned = magnitude * np.concatenate([np.cos(angles), np.sin(angles)], -1)
    yield Expected("cos_sin", (None, rows, None), Bounds.around(turned[None], _SINE_ERROR * abs(magnitude)))
    yield Expected("slots", (None, rows, None), Bounds.exactly(slots[None, :, None]))
    yield Expected("every_row", (None, rows, None), Bounds.exactly(rows[None, :, None]))
    last = np.where(np.diff(offsets) > 0, offsets[1:] - 1, -1)
    yield Expected("last_rows", (None, np.arange(len(last)), None), Bounds.exactly(last[None, :, None]))
