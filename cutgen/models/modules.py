"""Reads one linear module of a checkpoint, in any of the formats that tools write, or rounds a 16-bit one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cutgen import int4
from cutgen.core import arrays
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.errors import Refused
from cutgen.families.shared_memory import ceil_div
from cutgen.int4.packing import group_length
from cutgen.int4.weight import CHUNK, MIDDLE, nibbles
from cutgen.models.checkpoint import Checkpoint
from cutgen.models.rounding import GROUP
from cutgen.models.schemes import Weights

WEIGHT_NAMES = ("weight", "qweight", "weight_packed")
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_LEAST_RANGE = 1e-10  # keeps the scale of a block of zeros above 0
_ROUNDED_ROWS = 8 * GROUP  # at a time, which bounds the fp32 copies
_NIBBLES = 8  # in a word


class Tiled(NamedTuple):
    """Holds an array whose first two axes follow N and K, with an entry for each block of the weight."""

    array: np.ndarray
    block: tuple[int, int] = (1, 1)


Module = dict[str, Tiled]  # its weight, and any scale and zero


@contextmanager
def _naming(checkpoint: Checkpoint, module: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Refused(f"in {checkpoint.title}, {module} cannot be packed: {error}") from None


def floats(checkpoint: Checkpoint, name: str, dtype: str, *shapes: tuple[int, ...]) -> np.ndarray:
    """Returns a tensor of plain numbers in the given type."""
    stored, wanted = checkpoint.read(name, *shapes), DTYPES[dtype].array_name
    if stored.dtype.name not in _FLOATS:
        raise Refused(
            f"in {checkpoint.title}, {name} is {stored.dtype}, and the plan takes it to be unquantised. "
            "Check the config's quantization_config, and do not give --dtype for a quantised checkpoint."
        )
    cast: np.ndarray = arrays.cast(stored, wanted).reshape(stored.shape)
    if stored.dtype.name != wanted and np.isinf(cast).any():
        raise Refused(f"in {checkpoint.title}, {name} has values too large for {dtype}. Give --dtype bf16.")
    return cast


def _of_int4(weight: int4.Weight) -> Module:
    tables = {"scale": weight.scales, "zero": weight.zeros}
    grouped = {part: Tiled(own.T, (1, weight.group_size)) for part, own in tables.items() if own is not None}
    return {"weight": Tiled(weight.words, (1, CHUNK)), **grouped}


def _gptq_format(settings: Mapping[str, Any]) -> str | None:
    """Returns how zero points are stored, or None where only a symmetric layer's own values can tell."""
    if packing := settings.get("packing_format"):
        return "gptq" if str(packing).endswith("auto_gptq") else None
    named = settings.get("checkpoint_format") or settings.get("format")
    return str(named).lower() if named else "gptq" if str(settings["quant_method"]).lower() == "gptq" else None


def _four_bits(
    checkpoint: Checkpoint, name: str, n: int, k: int, weights: Weights, dtype: str, settings: Any
) -> Module:
    has_zeros, groups = bool(weights.options["zero_b"]), ceil_div(k, group_length(weights.group, k))
    if checkpoint.require(f"{name}.qweight", f"{name}.weight_packed").endswith("packed"):  # compressed-tensors
        words = checkpoint.read(f"{name}.weight_packed", (n, ceil_div(k, _NIBBLES)))
        scales, zeros = checkpoint.read(f"{name}.weight_scale", (n, groups)), None
        if has_zeros:
            zeros = nibbles(checkpoint.read(f"{name}.weight_zero_point", (ceil_div(n, _NIBBLES), groups)).T)[:, :n].T
        with _naming(checkpoint, name):
            return _of_int4(int4.pack(nibbles(words)[:, :k], scales, zeros, weights.group, dtype=dtype))
    words = checkpoint.read(f"{name}.qweight", (k // _NIBBLES, n), (k, n // _NIBBLES))
    tensors = words, checkpoint.read(f"{name}.scales", (groups, n)), checkpoint.read(f"{name}.qzeros")
    g_idx = checkpoint.read(f"{name}.g_idx") if checkpoint.first_of(f"{name}.g_idx") else None
    with _naming(checkpoint, name):
        if len(words) == k:
            packed = int4.from_awq(*tensors, weights.group, dtype=dtype)
        else:
            written = _gptq_format(settings)
            packed = int4.from_gptq(
                *tensors,
                g_idx,
                weights.group,
                checkpoint_format=written,
                desc_act=False,
                dtype=dtype,
                keep_zeros=has_zeros,
            )
        if not has_zeros and packed.zeros is not None and (packed.zeros != MIDDLE).any():
            raise Refused("it has zero points, and the config says that it is symmetric.")
    return {part: own for part, own in _of_int4(packed).items() if has_zeros or part != "zero"}


def _eight_bits(checkpoint: Checkpoint, name: str, n: int, k: int, weights: Weights) -> Module:
    values = checkpoint.read(f"{name}.weight", (n, k))
    if values.dtype != DTYPES[weights.b_dtype].numpy:
        raise Refused(f"in {checkpoint.title}, {name}.weight is {values.dtype}, and its config says {weights.b_dtype}.")
    scale = checkpoint.require(f"{name}.weight_scale", f"{name}.weight_scale_inv")
    if weights.block[0] > 1:
        blocks = ceil_div(n, weights.block[0]), ceil_div(k, weights.block[1])
        return {"weight": Tiled(values), "scale": Tiled(floats(checkpoint, scale, "fp32", blocks), weights.block)}
    each = [(n, 1), (n,)] if weights.options["scale_b"] == "col" else []
    scales = floats(checkpoint, scale, "fp32", *each, (), (1,), (1, 1)).reshape(-1, 1)
    return {"weight": Tiled(values), "scale": Tiled(np.broadcast_to(scales, (n, 1)), (1, k))}


def _round_to_eight_bits(matrix: np.ndarray, weights: Weights) -> Module:
    (n, k), top = matrix.shape, LARGEST[weights.b_dtype]
    height, width = weights.block if weights.block[0] > 1 else (1, k)
    blocks = arrays.padded(matrix.astype(np.float32), height, width).reshape(-1, height, ceil_div(k, width), width)
    scales = np.maximum(np.abs(blocks).max((1, 3), keepdims=True), np.float32(_LEAST_RANGE)) / np.float32(top)
    if not np.isfinite(scales).all():
        raise Refused("the weight has a NaN or an infinity.")
    codes = (blocks / scales).clip(-top, top).reshape(len(blocks) * height, -1)[:n, :k]
    values = (codes.round() if weights.b_dtype == "int8" else codes).astype(DTYPES[weights.b_dtype].numpy)
    return {"weight": Tiled(values), "scale": Tiled(scales[:, 0, :, 0], (height, width))}


def _rounded(matrix: np.ndarray, weights: Weights) -> Module:
    def rounded(rows: np.ndarray) -> Module:
        if weights.b_dtype != "int4":
            return _round_to_eight_bits(rows, weights)
        return _of_int4(int4.quantise(rows, GROUP, zero_point=bool(weights.options["zero_b"])))

    pieces = [rounded(matrix[first : first + _ROUNDED_ROWS]) for first in range(0, len(matrix), _ROUNDED_ROWS)]
    return {
        part: Tiled(np.concatenate([own[part].array for own in pieces]), first.block)
        for part, first in pieces[0].items()
    }


def read_module(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int], weights: Weights | None, dtype: str, settings: Any
) -> Module:
    """Returns an N x K module as kernels take it. Without quantisation `settings`, it is rounded to `weights`."""
    if weights and settings:
        if weights.b_dtype == "int4":
            return _four_bits(checkpoint, name, *shape, weights, dtype, settings)
        return _eight_bits(checkpoint, name, *shape, weights)
    matrix = floats(checkpoint, f"{name}.weight", dtype, shape)
    with _naming(checkpoint, name):
        return _rounded(matrix, weights) if weights else {"weight": Tiled(matrix)}
