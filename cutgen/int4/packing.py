"""Makes packed weights from plain arrays."""

import math
from collections.abc import Sequence

from cutgen.core import arrays
from cutgen.core import weights as packed
from cutgen.core.arrays import Array
from cutgen.core.errors import Refused, quoted
from cutgen.core.weights import TYPES, activation_type
from cutgen.int4.weight import CHUNK, FORMAT, GROUP_SIZES, MAX_CODE, MIDDLE, Weight, check_group_size, to_words

# 15 times a scale must be finite in fp16. In bf16 a kernel first multiplies it by 2^109.
_SCALE_LIMITS = {"float16": 1 << 12, "bfloat16": 1 << 19}


def _codes(name: str, array: Array, signed: bool) -> Array:
    """Returns 4-bit integers as bytes from 0 to 15, and refuses any that are out of range."""
    low, high, first = int(array.min()), int(array.max()), -MIDDLE if signed else 0
    if low < first or high > first + MAX_CODE:
        fix = "For -8 to 7, pass signed=True." if -MIDDLE <= low < 0 and high < MIDDLE else "Pass one in each element."
        raise Refused(f"{name} run from {low} to {high}, and must be from {first} to {first + MAX_CODE}. {fix}")
    return arrays.cast(arrays.cast(array, "int8") - first, "uint8")


def group_length(group_size: object, k: int) -> int:
    """Returns how much of K a checkpoint's group spans. A size of -1 stands for all of K."""
    if not isinstance(group_size, int) or (group_size != -1 and (group_size <= 0 or group_size % GROUP_SIZES[0])):
        raise Refused(f"a group size is a multiple of 32, or -1 for all of K; got {quoted(group_size)}.", "group_size")
    return k + -k % GROUP_SIZES[-1] if group_size == -1 else group_size


def pack(
    values: Array,
    scales: Array,
    zeros: Array | None = None,
    group_size: int = 128,
    *,
    dtype: object = None,
    signed: bool = False,
) -> Weight:
    """Packs the weight (values - zeros) * scales. `values` is N x K; the others are N x groups.

    Values and zeros are from 0 to 15, and without zeros 8 stands for zero. With `signed` they are from -8 to 7.
    A group size that kernels lack is cut into the largest that divides it. `dtype` is the activations' type.
    """
    arrays.check("values", values, "integers", 2)
    n, k = values.shape
    length = group_length(group_size, k)
    size = math.gcd(length, GROUP_SIZES[-1])
    group = arrays.indices(-(-k // size), values) // (length // size)

    def table(what: str, array: Array, holds: str) -> Array:
        arrays.check(what, array, holds, 2, values)
        arrays.check_shape(what, array, (n, -(-k // length)), f"N x groups, with group_size={group_size}")
        return array.T[group]

    scales = table("scales", scales, "floats")
    name = activation_type(dtype, scales)
    scales = arrays.cast(scales, name)
    if not (abs(arrays.cast(scales, "float32")) < _SCALE_LIMITS[name]).all():
        raise Refused(f"scales must be finite, and below {_SCALE_LIMITS[name]} in {TYPES[name]}. Check the weight.")
    if zeros is not None:
        zeros = arrays.cast(_codes("zeros", table("zeros", zeros, "integers"), signed), "int8")
    padded = arrays.padded(_codes("values", values, signed), 1, CHUNK)
    padded[:, k:] = MIDDLE if zeros is None else zeros[-1][:, None]
    return Weight(to_words(padded), scales, zeros, k, size, FORMAT)


def quantise(weight: Array, group_size: int = 128, zero_point: bool = False, *, dtype: object = None) -> Weight:
    """Rounds an N x K weight to the nearest of 16 even levels in each group.

    They span the group's largest magnitude on both sides of 0, or with `zero_point` its least and greatest values.
    """
    check_group_size(group_size)
    arrays.check("weight", weight, "floats", 2)
    xp, (n, k), name = arrays.library(weight), weight.shape, activation_type(dtype, weight)
    groups = arrays.padded(arrays.cast(weight, "float32"), 1, group_size).reshape(n, -1, group_size)
    if not xp.isfinite(groups).all():
        raise Refused("the weight has a NaN or an infinity, which 4 bits cannot hold.")
    below, above = (-xp.amin(groups, 2)).clip(0), xp.amax(groups, 2).clip(0)
    step = below / MAX_CODE + above / MAX_CODE if zero_point else xp.maximum(below, above) / (MAX_CODE / 2)
    scales = arrays.cast(step, name)
    step = arrays.cast(scales, "float32")  # as rounded, so that the levels are the kernel's
    step = xp.where(step > 0, step, 1)
    zeros = (below / step).round().clip(0, MAX_CODE) if zero_point else xp.full_like(step, MIDDLE)
    values = arrays.cast(((groups / step[..., None]).round() + zeros[..., None]).clip(0, MAX_CODE), "uint8")
    return pack(values.reshape(n, -1)[:, :k], scales, arrays.cast(zeros, "uint8") if zero_point else None, group_size)


def _check_orders(weights: Sequence[Weight]) -> None:
    orders = [getattr(weight, "order", None) for weight in weights]
    if len({None if order is None else tuple(order.tolist()) for order in orders}) > 1:
        raise Refused("these weights have different act-orders, so they cannot share an input. Keep them apart.")


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Returns one weight with the rows of all those given: Q, K and V, or gate and then up."""
    joined = packed.concatenate(weights)
    _check_orders(weights)
    return joined


def stack(weights: Sequence[Weight]) -> Weight:
    """Returns one weight for a grouped kernel, with those given as its experts."""
    stacked = packed.stack(weights)
    _check_orders(weights)
    return stacked
