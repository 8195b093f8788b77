"""Defines the packed form of a 4-bit weight. docs/int4.md describes it bit by bit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from cutgen.core import arrays
from cutgen.core.arrays import Array
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, quoted
from cutgen.core.weights import TYPES, PackedWeight, check_format

FORMAT = 1
GROUP_SIZES = (32, 64, 128)
CHUNK, CHUNK_WORDS = 32, 4  # this much of a row is packed together
MAX_CODE = 15
MIDDLE = 8  # the zero point of a weight that stores none


def nibbles(words: Array) -> Array:
    """Splits each word of the last axis into its 8 nibbles, lowest first."""
    octets = arrays.reinterpret(words, "uint8")
    return arrays.interleaved([octets & 15, octets >> 4])


def to_words(values: Array) -> Array:
    """Packs N x K bytes as N x K/32 x 4 words. Word t of a chunk holds k = 8p + 2t + e at bit 4p + 16e."""
    xp, rows = arrays.library(values), len(values)
    split = values.reshape(rows, -1, 2, 2, 8)  # p / 2, p % 2, 2t + e
    octets = xp.swapaxes(split[:, :, :, 0] | split[:, :, :, 1] << 4, 2, 3)
    return arrays.reinterpret(octets.reshape(rows, -1, 4 * CHUNK_WORDS), "int32")


def from_words(words: Array, k: int) -> Array:
    """Unpacks words, which may have any leading axes, into a byte for each of K."""
    *rows, chunks, _ = words.shape
    split = nibbles(words).reshape(*rows, chunks, 8, 4)  # 2t + e, p
    return arrays.library(words).swapaxes(split, -1, -2).reshape(*rows, chunks * CHUNK)[..., :k]


def real_values(values: Array, scales: Array, zeros: Array | None, group_size: int, dtype: str) -> Array:
    """Returns exactly what a kernel multiplies. `values` is N x K, and `scales` and `zeros` are N x groups."""
    group = arrays.indices(values.shape[-1], values) // group_size
    centred = arrays.cast(values, "float32") - (MIDDLE if zeros is None else arrays.cast(zeros, "float32")[..., group])
    return arrays.cast(centred * arrays.cast(scales, "float32")[..., group], DTYPES[dtype].array_name)


def check_group_size(group_size: object) -> None:
    if not isinstance(group_size, int) or group_size not in GROUP_SIZES:
        raise Refused(f"the group size is 32, 64 or 128, and {quoted(group_size)} is not.", "group_size")


@dataclass(frozen=True, eq=False, repr=False)
class Weight(PackedWeight):
    """Holds an N x K weight or a stack of them, ready to be a kernel's b. To store one, keep these fields."""

    scales: Array  # groups x N, bf16 or fp16
    zeros: Array | None  # groups x N, int8
    k: int
    group_size: int
    format: int
    order: Array | None = None  # if K was sorted; see `presorted`

    N_AXES: ClassVar[Mapping[str, int]] = {"words": -3, "scales": -1, "zeros": -1}

    def __post_init__(self) -> None:
        stack = self._check_words()
        check_group_size(self.group_size)
        chunks, groups = -(-self.k // CHUNK), -(-self.k // self.group_size)
        arrays.check_shape("words", self.words, (*stack, self.n, chunks, CHUNK_WORDS), "N x ceil(K / 32) x 4")
        for name, table, holds in (("scales", self.scales, "floats"), ("zeros", self.zeros, "integers")):
            if table is not None or name == "scales":
                arrays.check(name, table, holds, len(stack) + 2, self.words)
                arrays.check_shape(name, table, (*stack, groups, self.n), "groups x N")
        if arrays.type_name(self.scales) not in TYPES:
            raise Refused(f"a packed weight's scales are bfloat16 or float16, not {arrays.type_name(self.scales)}.")

    def _check_format(self) -> None:
        check_format(self.format, FORMAT)

    @property
    def dtype(self) -> str:
        """Returns the type of the scales, and of the activations that go with them."""
        return TYPES[arrays.type_name(self.scales)]

    @property
    def options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "b_dtype": "int4", "group_size": self.group_size, "zero_b": self.zeros is not None}

    @property
    def presorted(self) -> "Weight":
        """Drops `order`, for a caller who sorts the input: `kernel(x[:, w.order], w.presorted)`."""
        return replace(self, order=None)

    def _check_unsorted(self) -> None:
        """Refuses an act-order weight, since nothing shows whether its input has been sorted to match."""
        if self.order is not None:
            raise Refused(
                "this weight's K is sorted (act-order), so its input must be sorted too. Multiply x[:, weight.order] "
                "by weight.presorted."
            )

    @property
    def arguments(self) -> dict[str, Array]:
        self._check_unsorted()
        return {"b": self.words, "b_scale": self.scales} | ({} if self.zeros is None else {"b_zero": self.zeros})

    def unpack(self) -> tuple[Array, Array, Array | None]:
        """Returns the values, scales and zeros, as `pack` takes them."""
        self._check_unsorted()
        return from_words(self.words, self.k), self.scales.mT, None if self.zeros is None else self.zeros.mT

    def dequantise(self) -> Array:
        """Returns the N x K weight in `dtype`, exactly as a kernel multiplies it."""
        return real_values(*self.unpack(), self.group_size, self.dtype)

    def __repr__(self) -> str:
        zeros = "with" if self.zeros is not None else "no"
        return f"<int4 weight, {self._extents}, {self.dtype}, groups of {self.group_size}, {zeros} zero points>"
