"""Reads one layer's tensors from a GPTQ or AWQ checkpoint."""

from dataclasses import replace

from cutgen.core import arrays
from cutgen.core.arrays import Array
from cutgen.core.errors import Refused, quoted
from cutgen.int4.packing import group_length, pack
from cutgen.int4.weight import GROUP_SIZES, MIDDLE, Weight, nibbles

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of its 8 columns
_TELLING_COUNT = 64  # so many equal zero points are no accident


def _group_size(given: int | None, scales: Array, k: int, g_idx: Array | None = None) -> int:
    """Returns the group size that was given, or else the only one that the tensors allow."""
    if given is not None:
        return given
    arrays.check("scales", scales, "floats", 2)
    if len(scales) == 1:
        return -1
    fitting = [size for size in range(GROUP_SIZES[0], k, GROUP_SIZES[0]) if -(-k // size) == len(scales)]
    if g_idx is not None and (first := int((g_idx == 0).sum())) in fitting:
        return first
    if len(fitting) != 1:
        raise Refused(
            f"{len(scales)} rows of scales for K = {k} do not tell the group size. "
            "Pass group_size, from the checkpoint's quantization_config.",
            "group_size",
        )
    return fitting[0]


def _check_tables(qweight: Array, scales: Array, qzeros: Array, n: int, k: int, group_size: int, source: str) -> None:
    groups = -(-k // group_length(group_size, k))
    meaning = f"for a 4-bit {source} layer with N = {n}, K = {k} and group_size={group_size}"
    for name, array, holds, width in (("scales", scales, "floats", n), ("qzeros", qzeros, "int32", -(-n // 8))):
        arrays.check(name, array, holds, 2, qweight)
        arrays.check_shape(name, array, (groups, width), meaning)


def _gptq_zeros(qzeros: Array, checkpoint_format: str | None, n: int) -> Array:
    """Returns the zero points. Only a symmetric layer's, which are all 8, show the format that they are stored in."""
    words = arrays.reinterpret(qzeros, "int32")
    # The first format stores each zero point less one. It is taken from the whole word, so a 0 borrows from the next.
    readings = {"gptq": nibbles(words + 0x11111111)[:, :n], "gptq_v2": nibbles(words)[:, :n]}
    if checkpoint_format not in (None, *readings):
        raise Refused(f"checkpoint_format is gptq or gptq_v2, and {quoted(checkpoint_format)} is not.")
    for shown, zeros in readings.items():
        if len(zeros) * n >= _TELLING_COUNT and (zeros == MIDDLE).all():
            if checkpoint_format not in (None, shown):
                raise Refused(
                    f"read as {checkpoint_format}, every zero point is one away from 8. This is a symmetric layer of "
                    f"the other format: pass checkpoint_format='{shown}'."
                )
            return zeros
    if checkpoint_format is None:
        raise Refused(
            "these zero points do not show how they are stored. Pass checkpoint_format='gptq' or 'gptq_v2', as the "
            "checkpoint's quantization_config says; if it names no format, pass 'gptq'."
        )
    return readings[checkpoint_format]


def _act_order(g_idx: Array, k: int, group_size: int, sort_k: bool) -> Array | None:
    """Returns the permutation of K that makes each group contiguous, or None if they already are."""
    contiguous = arrays.indices(k, g_idx) // group_length(group_size, k)
    if (g_idx == contiguous).all():
        return None
    if not sort_k:
        raise Refused(
            "this layer uses act-order (desc_act): g_idx scatters each group along K. Pass sort_k=True, "
            "and then call the kernel on x[:, weight.order]."
        )
    order = arrays.library(g_idx).argsort(g_idx, stable=True)
    if not (g_idx[order] == contiguous).all():
        raise Refused(
            f"g_idx does not put {group_size} of K in each group, as when an act-order layer is sharded along K. "
            "Sort the whole layer, then shard it."
        )
    return order


def from_gptq(
    qweight: Array,
    scales: Array,
    qzeros: Array,
    g_idx: Array | None = None,
    group_size: int | None = None,
    *,
    checkpoint_format: str | None = None,
    desc_act: bool | None = None,
    dtype: object = None,
    sort_k: bool = False,
    keep_zeros: bool = False,
) -> Weight:
    """Packs a GPTQ layer. `qweight` is K/8 x N, `scales` groups x N, and `qzeros` groups x N/8.

    A setting that is left out is read from the tensors, or refused if they cannot tell it. Zero points that are all 8
    are dropped, unless `keep_zeros`. An act-order layer needs `sort_k`.
    """
    arrays.check("qweight", qweight, "int32", 2)
    k, n = 8 * len(qweight), qweight.shape[1]
    if g_idx is not None:
        arrays.check("g_idx", g_idx, "integers", 1, qweight)
        arrays.check_shape("g_idx", g_idx, (k,), "a group for each of K")
    group_size = _group_size(group_size, scales, k, g_idx)
    _check_tables(qweight, scales, qzeros, n, k, group_size, "GPTQ")
    if g_idx is None and len(scales) > 1 and (desc_act is None or desc_act):
        raise Refused(
            "only g_idx tells which of K share a scale. Pass the layer's g_idx; or desc_act=False, if the "
            "checkpoint's quantization_config says so."
        )
    zeros = _gptq_zeros(qzeros, checkpoint_format, n)
    order = None if g_idx is None else _act_order(g_idx, k, group_size, sort_k)
    kept = zeros.T if keep_zeros or (zeros != MIDDLE).any() else None
    values = nibbles(qweight.T)
    packed = pack(values if order is None else values[:, order], scales.T, kept, group_size, dtype=dtype)
    return replace(packed, order=order)


def from_awq(
    qweight: Array, scales: Array, qzeros: Array, group_size: int | None = None, *, dtype: object = None
) -> Weight:
    """Packs an AWQ layer of version `gemm`. `qweight` is K x N/8, `scales` groups x N, and `qzeros` groups x N/8."""
    arrays.check("qweight", qweight, "int32", 2)
    k, n = len(qweight), 8 * qweight.shape[1]
    group_size = _group_size(group_size, scales, k)
    _check_tables(qweight, scales, qzeros, n, k, group_size, "AWQ (version gemm)")

    def rows(words: Array) -> Array:
        return nibbles(words).reshape(len(words), -1, 8)[..., _AWQ_NIBBLES].reshape(len(words), n).T

    return pack(rows(qweight), scales.T, rows(qzeros), group_size, dtype=dtype)
