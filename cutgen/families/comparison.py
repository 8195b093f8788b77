"""Compares what a kernel stored with what its family expects. Needs no GPU."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutgen.core.errors import WrongResult
from cutgen.epilogue.bounds import Array, Bounds, bound, rounded
from cutgen.epilogue.expected import Positions
from cutgen.epilogue.expr import Call

# All ones is a NaN in every type, and not the NaN that arithmetic makes. It fills outputs, gaps and guard bands, so an
# out-of-bounds read spoils the result, and an out-of-bounds write shows, as does an element that was never written.
POISON = 0xFF


def poison_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Returns the byte that fills an output, and an unwritten element read as an integer.

    -1 is a likely int32 result, so that type gets a number which no int8 kernel can reach.
    """
    byte = 0x80 if dtype.kind == "i" else POISON
    return byte, int.from_bytes(bytes([byte] * dtype.itemsize), signed=True)


def unwritten(stored: Array) -> Any:
    """Returns which elements still hold poison. In int8 that is also a result, so there none counts."""
    return (stored.view(f"i{stored.itemsize}") == poison_of(stored.dtype)[1]) & (stored.dtype != np.int8)


@dataclass(frozen=True)
class Accuracy:
    """How an output compares with the float64 reference, over its finite elements."""

    elements: int
    largest_error: float
    cosine: float

    @classmethod
    def worst_of(cls, parts: Iterable["Accuracy"]) -> "Accuracy":
        listed = [cls(0, 0.0, 1.0), *parts]
        largest, cosine = max(part.largest_error for part in listed), min(part.cosine for part in listed)
        return cls(sum(part.elements for part in listed), largest, cosine)


def positions_of(shape: Sequence[int], index: Sequence[Positions]) -> tuple[Array, ...]:
    """Returns the positions along each axis that a Reader's index stands for."""
    padded = [*index, *[None] * (len(shape) - len(index))]
    return tuple(
        np.arange(length) if wanted is None or length == 1 else np.asarray(wanted, np.int64)
        for length, wanted in zip(shape, padded, strict=True)
    )


def readable(stored: Array, role: str) -> Array:
    with np.errstate(invalid="ignore"):
        return stored.astype(np.int64 if role == "index" else np.float64)


def compare(got: Array, bounds: Bounds, where: str, indices: Sequence[Array], scales: Array | None) -> Accuracy:
    """Refuses an output with any element outside its bounds. `indices` are its positions in the whole output."""
    values = readable(got, "output")
    if scales is not None:
        bounds = bound(Call("div", ("x", "scale")), {"x": bounds, "scale": Bounds.exactly(scales)})
    missed = unwritten(got)
    wrong = missed | ~bounds.allows(values, got.dtype)
    expected = np.broadcast_to(bounds.value, got.shape)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        batch, row, col, *inner = (axis[i] for axis, i in zip(indices, first, strict=True))
        low, high = (np.broadcast_to(end, got.shape)[first] for end in (bounds.low, bounds.high))
        state = "was never written" if missed[first] else f"is {values[first]:.9g}"
        place = f"row {row}, column {col}" + "".join(f", element {i}" for i in inner) + f" of batch {batch}"
        raise WrongResult(
            f"{where}: {wrong.sum():,} of {wrong.size:,} elements are wrong. The first, at {place}, {state}; "
            f"it should be {expected[first]:.9g} ({low:.9g} to {high:.9g} before rounding)."
        )
    if scales is not None:
        largest = float(rounded(np.inf, got.dtype))  # saturating is no error
        values, expected = values * scales, np.clip(expected, -largest, largest) * scales
    finite = np.isfinite(values) & np.isfinite(expected)
    values, expected = values[finite], expected[finite]
    norms = math.sqrt(values @ values) * math.sqrt(expected @ expected)
    cosine = float(values @ expected) / norms if norms else 1.0
    return Accuracy(got.size, float(np.abs(values - expected).max(initial=0)), min(cosine, 1.0))
