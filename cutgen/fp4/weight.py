"""Defines the packed form of an MXFP4 or NVFP4 weight. docs/fp4.md describes it bit by bit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from cutgen.core import arrays
from cutgen.core.arrays import Array
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, quoted
from cutgen.core.weights import TYPES, PackedWeight, check_format
from cutgen.int4.weight import CHUNK, CHUNK_WORDS, nibbles

FORMAT = 1
GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}
SPAN = 64  # the scales of this much of a row are stored together
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the e2m1 codes 0 to 7
SIGN = 8  # a code's sign bit
E8M0_BIAS = 127
E5M3_SHIFT = 7  # an NVFP4 scale's byte is bits 14 to 7 of its fp16 value

# Where a word keeps the mantissa, the low and high exponent bits and the sign of k = 8p + 2t + e: [p][e].
_BITS = (
    ((6, 7, 8, 15), (22, 23, 24, 31)),
    ((2, 3, 4, 11), (18, 19, 20, 27)),
    ((12, 13, 14, 21), (28, 29, 30, 5)),
    ((0, 1, 10, 9), (16, 17, 26, 25)),
)
_BLOCK_CHUNKS = 1 << 14  # so many are permuted at a time, to keep the temporaries in a CPU's cache


@cache
def _byte_tables(unpacking: bool) -> np.ndarray:
    """Returns, for each value of each of four bytes, the bits that it sets in the permuted word."""
    places = (np.argsort(np.ravel(_BITS)) if unpacking else np.ravel(_BITS)).reshape(4, 1, 8)
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    return np.asarray((bits << places).sum(-1)).astype(np.uint32).view(np.int32)


def _permuted(octets: Array, unpacking: bool) -> Array:
    """Moves the bits of chunks x 4 x 4 bytes, whose last axis holds the four bytes that make one word."""
    xp = arrays.library(octets)
    tables = xp.asarray(_byte_tables(unpacking), device=octets.device)
    words = xp.zeros(octets.shape[:2], dtype=xp.int32, device=octets.device)
    block = _BLOCK_CHUNKS if str(octets.device) == "cpu" else _BLOCK_CHUNKS << 8
    for start in range(0, len(octets), block):
        for byte, table in enumerate(tables):
            words[start : start + block] |= arrays.looked_up(table, octets[start : start + block, :, byte])
    return words


def to_words(pairs: Array) -> Array:
    """Packs ... x K/2 bytes, each with an even k's code in its low nibble, as ... x ceil(K/32) x 4 words."""
    chunks = arrays.padded(pairs, 1, CHUNK // 2).reshape(-1, 4, CHUNK_WORDS)  # p, t
    words = _permuted(arrays.library(pairs).swapaxes(chunks, 1, 2), unpacking=False)
    return words.reshape(*pairs.shape[:-1], -1, CHUNK_WORDS)


def from_words(words: Array, k: int) -> Array:
    """Unpacks words, which may have any leading axes, into a byte for each of K."""
    *rows, chunks, _ = words.shape
    permuted = _permuted(arrays.reinterpret(words, "uint8").reshape(-1, CHUNK_WORDS, 4), unpacking=True)
    pairs = arrays.library(words).swapaxes(arrays.reinterpret(permuted, "uint8").reshape(-1, CHUNK_WORDS, 4), 1, 2)
    return nibbles(pairs.reshape(*rows, chunks * CHUNK // 2))[..., :k]


def to_spans(scales: Array, b_dtype: str) -> Array:
    """Rearranges ... x N x groups bytes as a kernel's `b_scale`."""
    groups = SPAN // GROUP_SIZES[b_dtype]
    spans = arrays.padded(scales, 1, groups).reshape(*scales.shape[:-1], -1, groups)
    return arrays.cast(arrays.library(scales).swapaxes(spans, -2, -3), "uint8")


def _by_group(scales: Array, k: int, b_dtype: str) -> Array:
    """Rearranges a kernel's `b_scale` as ... x N x groups bytes."""
    rows = arrays.library(scales).swapaxes(scales, -2, -3)
    return rows.reshape(*rows.shape[:-2], math.prod(rows.shape[-2:]))[..., : -(-k // GROUP_SIZES[b_dtype])]


@cache
def scale_values(b_dtype: str) -> np.ndarray:
    """Returns the fp32 value of each byte of `b_scale`."""
    every = np.arange(256, dtype=np.uint16)
    if b_dtype == "nvfp4":
        return (every << E5M3_SHIFT).view(np.float16).astype(np.float32)
    return np.append(np.ldexp(np.float32(1), np.arange(255) - E8M0_BIAS), np.float32("nan"))


def real_values(codes: Array, scales: Array, b_dtype: str, dtype: str) -> Array:
    """Returns exactly what a kernel multiplies, without a global scale. `scales` is `b_scale`, in its packed shape."""
    xp, name, k, size = arrays.library(codes), DTYPES[dtype].array_name, codes.shape[-1], GROUP_SIZES[b_dtype]
    factors = arrays.cast(arrays.looked_up(scale_values(b_dtype), _by_group(scales, k, b_dtype)), name)
    signed = np.array([*MAGNITUDES, *(-value for value in MAGNITUDES)], np.float32)
    values = arrays.looked_up(signed, arrays.padded(codes, 1, size))
    products = xp.reshape(values, (*factors.shape, size)) * arrays.cast(factors, "float32")[..., None]
    return arrays.cast(products.reshape(values.shape)[..., :k], name)


def check_b_dtype(b_dtype: object) -> None:
    if not isinstance(b_dtype, str) or b_dtype not in GROUP_SIZES:
        raise Refused(f"b_dtype is mxfp4 or nvfp4, and {quoted(b_dtype)} is not.", "b_dtype")


@dataclass(frozen=True, eq=False, repr=False)
class Weight(PackedWeight):
    """Holds an N x K weight or a stack of them, ready to be a kernel's b. To store one, keep these fields."""

    scales: Array  # ceil(K / 64) x N x the groups in 64, uint8
    global_scale: Array | None  # N, fp32; NVFP4 has one and MXFP4 does not
    k: int
    b_dtype: str
    dtype: str  # of the activations
    format: int

    N_AXES: ClassVar[Mapping[str, int]] = {"words": -3, "scales": -2, "global_scale": -1}

    def __post_init__(self) -> None:
        stack = self._check_words()
        check_b_dtype(self.b_dtype)
        if self.dtype not in TYPES.values():
            raise Refused(f"a packed weight's dtype is bf16 or fp16, and {quoted(self.dtype)} is not.", "dtype")
        chunks, spans, groups = -(-self.k // CHUNK), -(-self.k // SPAN), SPAN // self.group_size
        arrays.check_shape("words", self.words, (*stack, self.n, chunks, CHUNK_WORDS), "N x ceil(K / 32) x 4")
        arrays.check("scales", self.scales, "uint8", self.words.ndim, self.words)
        arrays.check_shape("scales", self.scales, (*stack, spans, self.n, groups), f"ceil(K / 64) x N x {groups}")
        if (self.global_scale is None) == (self.b_dtype == "nvfp4"):
            raise Refused("an NVFP4 weight needs a global_scale, and an MXFP4 weight takes none.")
        if self.global_scale is not None:
            arrays.check("global_scale", self.global_scale, "float32", len(stack) + 1, self.words)
            arrays.check_shape("global_scale", self.global_scale, (*stack, self.n), "one for each of N")

    def _check_format(self) -> None:
        check_format(self.format, FORMAT)

    @property
    def group_size(self) -> int:
        return GROUP_SIZES[self.b_dtype]

    @property
    def options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "b_dtype": self.b_dtype}

    @property
    def arguments(self) -> dict[str, Array]:
        own = {"b": self.words, "b_scale": self.scales}
        return own if self.global_scale is None else own | {"b_global_scale": self.global_scale}

    def unpack(self) -> tuple[Array, Array, Array | None]:
        """Returns the codes, the scales and the global scale, as `pack` takes them."""
        scales = _by_group(self.scales, self.k, self.b_dtype)
        if self.global_scale is not None:
            scales = arrays.cast(arrays.looked_up(scale_values(self.b_dtype), scales), DTYPES["e4m3"].array_name)
        return from_words(self.words, self.k), scales, self.global_scale

    def dequantise(self) -> Array:
        """Returns the N x K weight in `dtype`. NVFP4's is rounded after its global scale, and a kernel's is not."""
        values = real_values(from_words(self.words, self.k), self.scales, self.b_dtype, self.dtype)
        if self.global_scale is None:
            return values
        return arrays.cast(arrays.cast(values, "float32") * self.global_scale[..., None], arrays.type_name(values))

    def __repr__(self) -> str:
        return f"<{self.b_dtype} weight, {self._extents}, {self.dtype}>"
