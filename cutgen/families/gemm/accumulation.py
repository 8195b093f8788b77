"""A product in float64, and the largest error of a tensor core's accumulation of it."""

from typing import Any

import numpy as np

from cutgen.core.spec import Spec
from cutgen.epilogue.bounds import FP32_ROUNDING, Array, Bounds, are_small_integers
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.gemm.form import FP8, weight_format

# An FP8 instruction aligns its 32 products and the accumulator to the largest of them, and drops all below this bit.
_FP8_DEPTH, _FP8_LAST_BIT = 32, 2.0**-13
_SMALLEST_NORMAL = {"e4m3": 2.0**-6, "e5m2": 2.0**-14}  # a smaller value is aligned as if it were this
_DEVIATIONS = 6
_EXACT_UP_TO = 256  # bf16 holds every whole number up to this


def _wide_error(spec: Spec, a: Array, b: Array) -> Any:
    """Returns the largest error for operands other than FP8, in any order of the K tiles and splits."""
    if spec.accumulate == "int32":
        return 0.0
    depth = a.shape[-1]
    magnitude = np.abs(a) @ np.abs(b)
    if spec.accumulate == "fp16":
        # Each 16 products are added to the accumulator with one rounding, which may be towards zero.
        error, exact_up_to = (depth / 16 + 2) * (magnitude * 2.0**-10 + 2.0**-24) * (depth > 0), 2.0**11
    else:
        error, exact_up_to = (depth + 32) * FP32_ROUNDING * magnitude, 2.0**24
    if are_small_integers(_EXACT_UP_TO, a, b):
        return np.where(magnitude <= exact_up_to, 0.0, error)
    # tf32 rounds both factors to 11 significant bits.
    return error + magnitude * 2.0**-10 * (1 + 2.0**-10) if spec.dtype == "tf32" else error


def _fp8_product(spec: Spec, a: Array, b: Array, a_scale: Array | None, b_scale: Array | None) -> Bounds:
    """Returns an FP8 product's bounds. Terms are cut towards zero, so their losses cancel as far as their signs do.

    The radius allows the whole loss for the signs that are in excess, and six deviations for the rest. That holds for
    independent random data, which is all that it is used on, and is several times tighter than the worst case.
    """
    depth, is_whole = a.shape[-1], are_small_integers(_EXACT_UP_TO, a, b)
    span = weight_format(spec).K_SPAN  # such a kernel may promote after any block up to this many
    window, mma_k, begins_anywhere = span * BLOCK, span * _FP8_DEPTH, spec.accumulate == "fast" or span > 1
    zero = np.zeros(np.broadcast_shapes((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1])))
    total = magnitude = least = most = bits = squared_bits = zero
    for block, start in enumerate(range(0, depth, window)):
        scale = 1.0 if a_scale is None else a_scale[..., block, None]
        scale = scale if b_scale is None else scale * b_scale[..., block, None, :]
        left, right = a[..., start : start + window], b[..., start : start + window, :]
        running = total if spec.accumulate == "fast" else zero  # without promotion, accumulation may begin anywhere
        before = running
        least, most = (least, most) if spec.accumulate == "fast" else (zero, zero)
        starts = range(0, left.shape[-1], mma_k)
        for k in starts:
            running = running + left[..., k : k + mma_k] @ right[..., k : k + mma_k, :]
            least, most = np.minimum(least, running), np.maximum(most, running)
        largest_a = np.abs(left).max(-1, keepdims=True, initial=_SMALLEST_NORMAL[spec.dtype])
        largest_b = np.abs(right).max(-2, keepdims=True, initial=_SMALLEST_NORMAL[spec.b_dtype])
        peak = np.maximum(most - least if begins_anywhere else np.maximum(most, -least), largest_a * largest_b)
        bit = np.abs(scale) * np.where(is_whole & (peak * _FP8_LAST_BIT < 1), 0.0, peak * _FP8_LAST_BIT)
        bits, squared_bits = bits + len(starts) * bit, squared_bits + len(starts) * bit**2
        total = total + scale * (running - before)
        magnitude = magnitude + np.abs(scale) * peak
    excess = np.abs(np.sign(a) @ np.sign(b)) * span / max(depth, 1)
    cut = bits * (2 + _FP8_DEPTH * excess) + _DEVIATIONS * np.sqrt(_FP8_DEPTH * squared_bits)
    rounding = (depth / BLOCK + 32) * FP32_ROUNDING * magnitude
    scales = [np.frexp(scale)[0] for scale in (a_scale, b_scale) if scale is not None]
    if is_whole and all(np.all(fraction == 0.5) for fraction in scales):  # the test data's powers of two are near 1
        rounding = np.where(magnitude <= 2.0**20, 0.0, rounding)
    return Bounds.around(total, np.minimum(cut, (_FP8_DEPTH + 2) * bits) + rounding)


def product(spec: Spec, a: Array, b: Array, a_scale: Array | None = None, b_scale: Array | None = None) -> Bounds:
    """Returns the bounds of a @ b. The scales are those of blocks: M x blocks of K, and blocks of K x N."""
    if spec.dtype in FP8:
        return _fp8_product(spec, a, b, a_scale, b_scale)
    return Bounds.around(a @ b, _wide_error(spec, a, b))
