"""Reads one layer's tensors, or a stack of experts', from an MXFP4 or NVFP4 checkpoint."""

from cutgen.core import arrays
from cutgen.core.arrays import Array
from cutgen.core.errors import Refused
from cutgen.fp4.packing import by_row, pack_pairs
from cutgen.fp4.weight import GROUP_SIZES, Weight


def _pairs(name: str, codes: Array, scales: Array, b_dtype: str) -> Array:
    """Returns the bytes as [experts x] N x K/2. They may come with an axis for the groups, as gpt-oss's do."""
    axes = 3 if getattr(scales, "ndim", 0) == 3 else 2
    is_split = getattr(codes, "ndim", 0) == axes + 1
    arrays.check(name, codes, "e2m1 pairs", axes + is_split)
    pairs, size = arrays.reinterpret(codes, "uint8"), GROUP_SIZES[b_dtype]
    if is_split:
        arrays.check_shape(name, pairs, (*pairs.shape[:-1], size // 2), f"the last axis is a group of {size} codes")
    return pairs.reshape(*pairs.shape[: axes - 1], -1)


def global_scale_of(
    pairs: Array, weight_scale_2: Array | float | None = None, weight_global_scale: Array | float | None = None
) -> Array:
    """Returns what multiplies each row of an NVFP4 weight, from the one global scale that its checkpoint has."""
    if weight_scale_2 is not None and weight_global_scale is None:
        return by_row("weight_scale_2", weight_scale_2, pairs)
    if weight_global_scale is None or weight_scale_2 is not None:
        raise Refused(
            "an NVFP4 layer has one global scale, and its value does not tell whether it multiplies or divides. Pass "
            "weight_scale_2= for a ModelOpt checkpoint, or weight_global_scale= for a compressed-tensors one."
        )
    divisors = by_row("weight_global_scale", weight_global_scale, pairs)
    if not divisors.all():
        raise Refused("weight_global_scale is 0, and it divides the weight. Check the checkpoint.")
    return 1 / divisors


def from_mxfp4(blocks: Array, scales: Array, *, dtype: object = None) -> Weight:
    """Packs an MXFP4 layer. `scales` is [experts x] N x K/32, and `dtype` is the activations' type.

    `blocks` is [experts x] N x K/32 x 16, as gpt-oss stores it, or [experts x] N x K/2, as compressed-tensors does.
    """
    pairs = _pairs("blocks", blocks, scales, "mxfp4")
    return pack_pairs(pairs, scales, None, 2 * pairs.shape[-1], "mxfp4", dtype)


def from_nvfp4(
    weight: Array,
    scales: Array,
    *,
    weight_scale_2: Array | float | None = None,
    weight_global_scale: Array | float | None = None,
    dtype: object = None,
) -> Weight:
    """Packs an NVFP4 layer. `weight` is [experts x] N x K/2, and `scales` is [experts x] N x K/16 in e4m3.

    Pass the global scale by its name in the checkpoint: ModelOpt's `weight_scale_2` multiplies the weight, and
    compressed-tensors' `weight_global_scale` divides it.
    """
    pairs = _pairs("weight", weight, scales, "nvfp4")
    factors = global_scale_of(pairs, weight_scale_2, weight_global_scale)
    return pack_pairs(pairs, scales, factors, 2 * pairs.shape[-1], "nvfp4", dtype)
