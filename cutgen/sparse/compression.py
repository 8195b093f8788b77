"""From a Linear's weight to a 2:4 one, and from that to the packed form."""

from typing import Any

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, quoted
from cutgen.sparse import form
from cutgen.sparse.weight import GATINGS, TYPES, SparseWeight, array_name, first_true, is_array, type_of

_PRUNED_TYPES = (*(DTYPES[name].array_name for name in TYPES), "float32", "float64")


def _matrix(weight: Any) -> Any:
    if not is_array(weight):
        raise Refused(f"the weight is a {type(weight).__name__}. Pass a numpy array or a torch tensor.")
    if weight.ndim != 2:
        raise Refused(f"the weight has shape {tuple(weight.shape)}, but must be N x K, as a Linear keeps it.")
    if not hasattr(weight, "detach"):
        return weight
    if weight.is_meta or weight.layout is not form.library(weight).strided:
        raise Refused("the weight is a meta or a sparse tensor. Pass a plain dense one that holds its values.")
    return weight.detach().resolve_neg()


def prune(weight: Any) -> Any:
    """A copy that keeps the two largest magnitudes in each four along K. A tie goes to the first, and NaN is kept."""
    weight = _matrix(weight)
    if array_name(weight) not in _PRUNED_TYPES:
        raise Refused(f"the weight is {array_name(weight)}, and prune takes {', '.join(_PRUNED_TYPES)}.")
    bits = form.padded(form.bits_of(weight), 1, 4)
    sizes, kept = form.quarters(form.magnitudes(bits)), []
    for i, quarter in enumerate(form.quarters(bits)):
        a, b, c = (other >= sizes[i] if j < i else other > sizes[i] for j, other in enumerate(sizes) if j != i)
        kept.append(form.library(bits).where(a & b | a & c | b & c, 0, quarter))
    return form.interleaved(kept)[:, : weight.shape[1]].reshape(-1).reshape(weight.shape).view(weight.dtype)


def _crowded(nonzero: Any) -> Any:
    """Which groups of four have more than two."""
    return sum(form.quarters(form.padded(nonzero.view(form.library(nonzero).uint8), 1, 4))) > 2


def _check_pattern(weight: Any, nonzero: Any) -> None:
    if not (bad := _crowded(nonzero)).any():
        return
    row, group = first_true(bad)
    found = [float(value) for value in weight[row, 4 * group : 4 * group + 4]]
    is_transposed = min(weight.shape) >= 16 and not _crowded(nonzero.T).any()
    raise Refused(
        f"the weight is not 2:4: row {row}, columns {4 * group} to {4 * group + len(found) - 1} hold "
        f"{', '.join(f'{value:.4g}' for value in found)}. That is the first of {int(bad.sum()):,} groups with more "
        "than two non-zeros. "
        + ("Its transpose is 2:4, so pass that." if is_transposed else "Use cutgen.sparse.prune.")
    )


def compress(weight: Any, gating: str = "none") -> SparseWeight:
    """Packs a 2:4 weight, on its own device.

    For a gated kernel, `gating` says where the rows of gate and up are: in two `halves`, or `interleaved`.
    """
    weight = _matrix(weight)
    dtype = type_of(weight)
    if not isinstance(gating, str) or gating not in GATINGS:
        raise Refused(f"gating cannot be {quoted(gating)}. Choose from {', '.join(GATINGS)}.")
    (n, k), halves = weight.shape, 1 if gating == "none" else 2
    if n % halves:
        raise Refused(f"a gated weight has as many rows of up as of gate, but this one has {n} in all.")
    bits = form.bits_of(weight)
    nonzero = form.magnitudes(bits) != 0
    _check_pattern(weight, nonzero)
    bits = form.library(bits).where(nonzero, bits, 0)
    parts = (
        bits.reshape(n // 2, 2, k).swapaxes(0, 1) if gating == "interleaved" else bits.reshape(halves, n // halves, k)
    )
    values, metadata = form.pack(parts)
    return SparseWeight(values.view(weight.dtype), metadata, n, k, dtype, gating)
