"""Makes packed MXFP4 and NVFP4 weights from plain arrays."""

import numbers
from itertools import pairwise

import numpy as np

from cutgen.core import arrays
from cutgen.core.arrays import Array
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.errors import Refused
from cutgen.core.weights import TYPES, activation_type
from cutgen.fp4.weight import (
    E5M3_SHIFT,
    E8M0_BIAS,
    FORMAT,
    GROUP_SIZES,
    MAGNITUDES,
    SIGN,
    Weight,
    check_b_dtype,
    to_spans,
    to_words,
)
from cutgen.int4.weight import nibbles

_E4M3 = DTYPES["e4m3"].array_name
_E4M3_NAN, _E4M3_SIGN = 0x7F, 0x80
_LARGEST_E8M0 = 152  # a bf16 kernel folds the bias of the codes' exponent into the scale, which must stay finite
_FP16_MAX = float(np.finfo(np.float16).max)
_SAFE_E8M0 = E8M0_BIAS + 13  # no code overflows fp16 up to here: 6 * 2^13 is finite


def _checked_e8m0(groups: Array, scales: Array, dtype: str) -> Array:
    """Returns MXFP4's scales, and refuses those that a kernel cannot apply. An all-zero group's large scale is 0."""
    large = scales > _SAFE_E8M0
    if not large.any():
        return scales
    xp = arrays.library(scales)
    peaks = arrays.looked_up(np.array(MAGNITUDES, np.float32), xp.amax(nibbles(groups[large]) & (SIGN - 1), -1))
    kept = xp.where(peaks > 0, scales[large], 0)
    if (highest := int(kept.max())) > _LARGEST_E8M0:
        meaning = "NaN" if highest == 255 else f"2^{highest - E8M0_BIAS}"
        raise Refused(
            f"an MXFP4 scale is the byte {highest}, which stands for {meaning}, and kernels take at most "
            f"{_LARGEST_E8M0}. Check that these are the weight's e8m0 scales."
        )
    factors = 2.0 ** (arrays.cast(kept, "float32") - E8M0_BIAS)
    if dtype == "fp16" and (largest := float((peaks.clip(1) * factors).max())) > _FP16_MAX:
        raise Refused(f"a weight or its scale is {largest:g}, which overflows fp16. Pass dtype='bf16'.", "dtype")
    scales = xp.where(large, 0, scales)
    scales[large] = kept
    return scales


def _e5m3(scales: Array) -> Array:
    """Re-encodes the bytes of NVFP4's e4m3 scales without loss, and refuses those that are negative or NaN."""
    if ((scales == _E4M3_NAN) | (scales > _E4M3_SIGN)).any():
        raise Refused("an NVFP4 scale is negative or NaN. Check that these are the weight's e4m3 scales.")
    values = np.arange(_E4M3_SIGN + 1, dtype=np.uint8).view(DTYPES["e4m3"].numpy).astype(np.float16)
    return arrays.looked_up((values.view(np.uint16) >> E5M3_SHIFT).astype(np.uint8), scales)


def by_row(name: str, scale: Array | float, rows: Array) -> Array:
    """Returns a global scale in fp32 for each row of `rows`. It is given once, for each expert, or for each row."""
    xp, shape = arrays.library(rows), tuple(rows.shape[:-1])
    if isinstance(scale, numbers.Real | np.generic):
        scale = xp.asarray(float(scale), device=rows.device)
    arrays.check(name, scale, "floats", getattr(scale, "ndim", 0), rows)
    given = tuple(np.shape(scale))
    values = arrays.cast(scale, "float32")
    if given == shape:
        spread = values
    elif given in ((), (1,), shape[:-1], (*shape[:-1], 1)):
        spread = xp.broadcast_to(values.reshape(-1, 1) if len(shape) > 1 else values.reshape(1), shape)
    else:
        raise Refused(f"{name} has shape {given}. Pass one number, one for each expert, or one for each row: {shape}.")
    if not (xp.isfinite(spread) & (spread >= 0)).all():
        raise Refused(f"{name} is negative, infinite or NaN. Check the checkpoint.")
    return spread * 1  # a contiguous copy


def pack_pairs(
    pairs: Array, scales: Array, global_scale: Array | float | None, k: int, b_dtype: str, dtype: object
) -> Weight:
    """Packs codes that are stored two in a byte, as checkpoints hold them: [experts x] N x ceil(K / 2)."""
    xp, size, is_nvfp4 = arrays.library(pairs), GROUP_SIZES[b_dtype], b_dtype == "nvfp4"
    arrays.check("scales", scales, "e4m3" if is_nvfp4 else "e8m0", pairs.ndim, pairs)
    arrays.check_shape("scales", scales, (*pairs.shape[:-1], -(-k // size)), f"one for each {size} of K = {k}")
    name, scales = TYPES[activation_type(dtype, pairs)], arrays.reinterpret(scales, "uint8")
    groups = arrays.padded(pairs, 1, size // 2).reshape(*scales.shape, size // 2)
    if not is_nvfp4:
        scales = _checked_e8m0(groups, scales, name)
    elif not (scales := _e5m3(scales)).all():
        groups = xp.where(scales[..., None] == 0, 0, groups)
    words = to_words(groups.reshape(*pairs.shape[:-1], -1))
    by_column = None if global_scale is None else arrays.cast(by_row("global_scale", global_scale, pairs), "float32")
    return Weight(words, to_spans(scales, b_dtype), by_column, k, b_dtype, name, FORMAT)


def pairs_of(codes: Array) -> Array:
    """Puts each two codes in a byte, the first in its low nibble."""
    even = arrays.padded(arrays.cast(codes, "uint8"), 1, 2)
    return even[..., ::2] | even[..., 1::2] << 4


def pack(
    codes: Array, scales: Array, global_scale: Array | float | None = None, *, b_dtype: str, dtype: object = None
) -> Weight:
    """Packs e2m1 codes from 0 to 15, [experts x] N x K. `scales` is [experts x] N x groups, in e8m0 or e4m3.

    NVFP4's weights are also multiplied by `global_scale`. `dtype` is the activations' type, and bf16 by default.
    """
    check_b_dtype(b_dtype)
    arrays.check("codes", codes, "integers", 3 if getattr(codes, "ndim", 0) == 3 else 2)
    if (low := int(codes.min())) < 0 or int(codes.max()) >= 2 * SIGN:
        raise Refused(f"codes run from {low} to {int(codes.max())}, and must be from 0 to 15. Pass them unpacked.")
    return pack_pairs(pairs_of(codes), scales, global_scale, codes.shape[-1], b_dtype, dtype)


def _nearest_codes(values: Array) -> Array:
    """Rounds to e2m1. A tie goes to the even code, and a magnitude above 6 to 6."""
    codes, sizes = arrays.cast(values < 0, "uint8") * SIGN, abs(values)
    for code, (below, above) in enumerate(pairwise(MAGNITUDES)):
        codes += sizes >= (below + above) / 2 if code % 2 else sizes > (below + above) / 2
    return codes


def rounded(weight: Array, b_dtype: str, largest: Array | None = None) -> tuple[Array, Array, Array | None]:
    """Returns a weight's codes, scales and global scale. `largest` is the peak of a weight that this is a part of."""
    xp, (*rows, k), size = arrays.library(weight), weight.shape, GROUP_SIZES[b_dtype]
    groups = arrays.padded(arrays.cast(weight, "float32"), 1, size).reshape(*rows, -1, size)
    peaks = xp.amax(abs(groups), -1)
    if not xp.isfinite(peaks).all():
        raise Refused("the weight has a NaN or an infinity, which 4 bits cannot hold.")
    if b_dtype == "nvfp4":
        largest = xp.amax(peaks.reshape(*rows[:-1], -1), -1)[..., None] if largest is None else largest
        global_scale = xp.where(largest > 0, largest / (LARGEST["e4m3"] * MAGNITUDES[-1]), 1)
        scales = arrays.cast((peaks / MAGNITUDES[-1] / global_scale[..., None]).clip(0, LARGEST["e4m3"]), _E4M3)
        steps = arrays.cast(scales, "float32") * global_scale[..., None]
    else:
        # The scale is the power of two that puts the peak in [3.5, 7): adding a quarter carries into the exponent.
        exponents = (((arrays.reinterpret(peaks, "int32") + (1 << 21)) >> 23) - 2).clip(0)
        global_scale, scales = None, arrays.cast(exponents, "uint8")
        steps = 2.0 ** (arrays.cast(exponents, "float32") - E8M0_BIAS)
    codes = _nearest_codes(groups / xp.where(steps > 0, steps, 1)[..., None])
    return codes.reshape(*rows, -1)[..., :k], scales, global_scale


def quantise(weight: Array, b_dtype: str, *, dtype: object = None) -> Weight:
    """Rounds a weight, [experts x] N x K, to the nearest e2m1 values. It picks scales as compressed-tensors does."""
    check_b_dtype(b_dtype)
    arrays.check("weight", weight, "floats", 3 if getattr(weight, "ndim", 0) == 3 else 2)
    return pack(*rounded(weight, b_dtype), b_dtype=b_dtype, dtype=activation_type(dtype, weight))
