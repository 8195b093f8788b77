"""Prunes a Linear's weight to 2:4, and compresses that to the packed form."""

import numpy as np

from cutgen.core.arrays import Array, interleaved, is_array, library, padded, type_name
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, quoted
from cutgen.sparse import form
from cutgen.sparse.weight import GATINGS, TYPES, SparseWeight, first_true

_TELLING_SIDE = 16  # a smaller matrix's transpose may be 2:4 by accident
_BY_ARRAY_NAME = {DTYPES[name].array_name: name for name in TYPES}
_PRUNED_TYPES = (*_BY_ARRAY_NAME, "float32", "float64")


def _matrix(weight: Array) -> Array:
    if not is_array(weight):
        raise Refused(f"the weight is a {type(weight).__name__}. Pass a numpy array or a torch tensor.")
    if weight.ndim != 2:
        raise Refused(f"the weight has shape {tuple(weight.shape)}, but must be N x K, as a Linear keeps it.")
    if isinstance(weight, np.ndarray):
        return weight
    if weight.is_meta or weight.layout is not library(weight).strided:
        raise Refused("the weight is a meta or a sparse tensor. Pass a plain dense one that holds its values.")
    return weight.detach().resolve_neg()


def prune(weight: Array) -> Array:
    """Returns a copy that keeps the two largest magnitudes of each four along K. The first wins a tie; NaN is kept."""
    weight = _matrix(weight)
    if type_name(weight) not in _PRUNED_TYPES:
        raise Refused(f"the weight is {type_name(weight)}, and prune takes {', '.join(_PRUNED_TYPES)}.")
    bits = padded(form.bits_of(weight), 1, 4)
    sizes, kept = form.quarters(form.magnitudes(bits)), []
    for i, quarter in enumerate(form.quarters(bits)):
        a, b, c = (other >= sizes[i] if j < i else other > sizes[i] for j, other in enumerate(sizes) if j != i)
        kept.append(library(bits).where(a & b | a & c | b & c, 0, quarter))
    return interleaved(kept)[:, : weight.shape[1]].reshape(-1).reshape(weight.shape).view(weight.dtype)


def _crowded(nonzero: Array) -> Array:
    """Returns a mask of the groups of four that have more than two non-zeros."""
    return sum(form.quarters(padded(nonzero.view(library(nonzero).uint8), 1, 4))) > 2


def _check_pattern(weight: Array, nonzero: Array) -> None:
    if not (bad := _crowded(nonzero)).any():
        return
    row, group = first_true(bad)
    values = [float(value) for value in weight[row, 4 * group : 4 * group + 4]]
    is_transposed = min(weight.shape) >= _TELLING_SIDE and not _crowded(nonzero.T).any()
    raise Refused(
        f"the weight is not 2:4: row {row}, columns {4 * group} to {4 * group + len(values) - 1} hold "
        f"{', '.join(f'{value:.4g}' for value in values)}. That is the first of {int(bad.sum()):,} groups with more "
        "than two non-zeros. "
        + ("Its transpose is 2:4, so pass that." if is_transposed else "Use cutgen.sparse.prune.")
    )


def compress(weight: Array, gating: str = "none") -> SparseWeight:
    """Packs a 2:4 weight, on its own device.

    For a gated kernel, `gating` says where the rows of gate and up are: in two `halves`, or `interleaved`.
    """
    weight = _matrix(weight)
    if not (dtype := _BY_ARRAY_NAME.get(type_name(weight))):
        taken = ", ".join(_BY_ARRAY_NAME)
        raise Refused(f"the weight is {type_name(weight)}, and the sparse kernels take {taken}. Convert it first.")
    if not isinstance(gating, str) or gating not in GATINGS:
        raise Refused(f"gating cannot be {quoted(gating)}. Choose from {', '.join(GATINGS)}.")
    (n, k), halves = weight.shape, 1 if gating == "none" else 2
    if n % halves:
        raise Refused(f"a gated weight has as many rows of up as of gate, but this one has {n} in all.")
    bits = form.bits_of(weight)
    nonzero = form.magnitudes(bits) != 0
    _check_pattern(weight, nonzero)
    bits = library(bits).where(nonzero, bits, 0)
    is_interleaved = gating == "interleaved"
    parts = bits.reshape(n // 2, 2, k).swapaxes(0, 1) if is_interleaved else bits.reshape(halves, n // halves, k)
    values, metadata = form.pack(parts)
    return SparseWeight(values.view(weight.dtype), metadata, n, k, dtype, gating)
