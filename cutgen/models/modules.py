"""Reads one linear module of a checkpoint, in any of the formats that tools write, or rounds a 16-bit one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cutgen import fp4, int4
from cutgen.core import arrays
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.errors import Refused
from cutgen.families.shared_memory import ceil_div
from cutgen.fp4.checkpoints import global_scale_of
from cutgen.fp4.packing import pack_pairs, pairs_of, rounded
from cutgen.int4.packing import group_length
from cutgen.int4.weight import CHUNK, MIDDLE, from_words, nibbles, real_values
from cutgen.models.checkpoint import Checkpoint
from cutgen.models.rounding import GROUP
from cutgen.models.schemes import Weights

WEIGHT_NAMES = ("weight", "qweight", "weight_packed")
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_LEAST_RANGE = 1e-10  # keeps the scale of a block of zeros above 0
_ROUNDED_ROWS = 8 * GROUP  # at a time, which bounds the fp32 copies
_NIBBLES = 8  # in a word
ALL_OF_K = 1 << 40  # as a block's width


class Tiled(NamedTuple):
    """Holds an array whose first two axes follow N and K, with an entry for each block of the weight."""

    array: np.ndarray
    block: tuple[int, int] = (1, 1)


Module = dict[str, Tiled]  # its weight, and any scale, zero, global_scale and bias
Shard = dict[str, np.ndarray]  # the same parts, of one GPU


@contextmanager
def naming(checkpoint: Checkpoint, module: str) -> Iterator[None]:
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


@dataclass(frozen=True)
class Reader:
    """Reads the modules of one layer, in a form that can be cut into shards. This class is for 16-bit weights.

    `dtype` is the activations' type, and `settings` are the checkpoint's, if it is quantised.
    """

    checkpoint: Checkpoint
    dtype: str
    settings: Any

    K_MULTIPLE: ClassVar[int] = 1  # where a module can be cut along K

    def read(self, name: str, n: int, k: int) -> Module:
        return {"weight": Tiled(self.matrix(name, n, k))}

    def matrix(self, name: str, n: int, k: int) -> np.ndarray:
        """Returns the numbers that a stored weight stands for, in `dtype`."""
        return floats(self.checkpoint, f"{name}.weight", self.dtype, (n, k))

    def finished(self, shard: Shard, k: int) -> Shard:
        """Returns the arrays that a kernel takes, from those of a shard whose modules have been stacked."""
        return shard


@dataclass(frozen=True)
class _Quantised(Reader, ABC):
    """Reads a quantised module, or rounds a 16-bit one where the checkpoint has no settings."""

    weights: Weights

    @abstractmethod
    def _stored(self, name: str, n: int, k: int) -> Module: ...

    @abstractmethod
    def _rounded(self, rows: np.ndarray, largest: np.ndarray) -> Module:
        """Rounds some rows of a weight whose largest magnitude is `largest`."""

    @abstractmethod
    def _dequantised(self, module: Module, k: int) -> np.ndarray: ...

    def matrix(self, name: str, n: int, k: int) -> np.ndarray:
        if not self.settings:
            return super().matrix(name, n, k)
        return self._dequantised(self._stored(name, n, k), k).astype(DTYPES[self.dtype].numpy)

    def read(self, name: str, n: int, k: int) -> Module:
        if self.settings:
            return self._stored(name, n, k)
        matrix = self.matrix(name, n, k)
        parts = [matrix[first : first + _ROUNDED_ROWS] for first in range(0, n, _ROUNDED_ROWS)]
        largest = np.max([np.abs(rows.astype(np.float32)).max() for rows in parts], keepdims=True)
        with naming(self.checkpoint, name):
            if not np.isfinite(largest):
                raise Refused("the weight has a NaN or an infinity.")
            pieces = [self._rounded(rows, largest) for rows in parts]
        return {
            part: Tiled(np.concatenate([own[part].array for own in pieces]), first.block)
            for part, first in pieces[0].items()
        }


class _Int4(_Quantised):
    K_MULTIPLE = CHUNK

    def _stored(self, name: str, n: int, k: int) -> Module:
        checkpoint, weights, dtype = self.checkpoint, self.weights, self.dtype
        has_zeros, groups = bool(weights.options["zero_b"]), ceil_div(k, group_length(weights.group, k))
        if checkpoint.require(f"{name}.qweight", f"{name}.weight_packed").endswith("packed"):  # compressed-tensors
            words = checkpoint.read(f"{name}.weight_packed", (n, ceil_div(k, _NIBBLES)))
            scales, zeros = checkpoint.read(f"{name}.weight_scale", (n, groups)), None
            if has_zeros:
                points = checkpoint.read(f"{name}.weight_zero_point", (ceil_div(n, _NIBBLES), groups))
                zeros = nibbles(points.T)[:, :n].T
            with naming(checkpoint, name):
                return _of_int4(int4.pack(nibbles(words)[:, :k], scales, zeros, weights.group, dtype=dtype))
        words = checkpoint.read(f"{name}.qweight", (k // _NIBBLES, n), (k, n // _NIBBLES))
        tensors = words, checkpoint.read(f"{name}.scales", (groups, n)), checkpoint.read(f"{name}.qzeros")
        g_idx = checkpoint.read(f"{name}.g_idx") if checkpoint.first_of(f"{name}.g_idx") else None
        with naming(checkpoint, name):
            if len(words) == k:
                packed = int4.from_awq(*tensors, weights.group, dtype=dtype)
            else:
                packed = int4.from_gptq(
                    *tensors,
                    g_idx,
                    weights.group,
                    checkpoint_format=_gptq_format(self.settings),
                    desc_act=False,
                    dtype=dtype,
                    keep_zeros=has_zeros,
                )
            if not has_zeros and packed.zeros is not None and (packed.zeros != MIDDLE).any():
                raise Refused("it has zero points, and the config says that it is symmetric.")
        return {part: own for part, own in _of_int4(packed).items() if has_zeros or part != "zero"}

    def _rounded(self, rows: np.ndarray, largest: np.ndarray) -> Module:
        return _of_int4(int4.quantise(rows, GROUP, zero_point=bool(self.weights.options["zero_b"])))

    def _dequantised(self, module: Module, k: int) -> np.ndarray:
        scales, zeros = module["scale"], module["zero"].array if "zero" in module else None
        values = from_words(module["weight"].array, k)
        return np.asarray(real_values(values, scales.array, zeros, scales.block[1], self.dtype))

    def finished(self, shard: Shard, k: int) -> Shard:
        return {part: array.T if part in ("scale", "zero") else array for part, array in shard.items()}


class _Fp4(_Quantised):
    """Keeps a checkpoint's bytes until they are sharded, since a shard may cut the packed form's words and spans."""

    def _module(self, pairs: np.ndarray, scales: np.ndarray, global_scale: np.ndarray | None) -> Module:
        module = {"weight": Tiled(pairs, (1, 2)), "scale": Tiled(scales, self.weights.block)}
        if global_scale is not None:
            module["global_scale"] = Tiled(np.broadcast_to(global_scale, len(pairs))[:, None], (1, ALL_OF_K))
        return module

    def _stored(self, name: str, n: int, k: int) -> Module:
        checkpoint, global_scale = self.checkpoint, None
        pairs = checkpoint.read(checkpoint.require(f"{name}.weight_packed", f"{name}.weight"), (n, ceil_div(k, 2)))
        scales = checkpoint.read(f"{name}.weight_scale", (n, ceil_div(k, self.weights.block[1])))
        with naming(checkpoint, name):
            arrays.check("its weight", pairs, "e2m1 pairs", 2)
        if self.weights.b_dtype == "nvfp4":
            stored = checkpoint.require(f"{name}.weight_global_scale", f"{name}.weight_scale_2")
            value = floats(checkpoint, stored, "fp32", (), (1,), (1, 1)).reshape(1)
            with naming(checkpoint, name):
                global_scale = global_scale_of(pairs, **{stored.rpartition(".")[2]: value})
        return self._module(pairs.view(np.uint8), scales, global_scale)

    def _rounded(self, rows: np.ndarray, largest: np.ndarray) -> Module:
        codes, scales, global_scale = rounded(rows, self.weights.b_dtype, largest)
        return self._module(pairs_of(codes), scales, global_scale)

    def _packed(self, shard: Shard, k: int) -> fp4.Weight:
        factors = shard["global_scale"][:, 0] if "global_scale" in shard else None
        return pack_pairs(shard["weight"], shard["scale"], factors, k, self.weights.b_dtype, self.dtype)

    def _dequantised(self, module: Module, k: int) -> np.ndarray:
        return np.asarray(self._packed({part: own.array for part, own in module.items()}, k).dequantise())

    def finished(self, shard: Shard, k: int) -> Shard:
        packed = self._packed(shard, k)
        return shard | {"weight": packed.words, "scale": packed.scales}


class _EightBit(_Quantised):
    def _stored(self, name: str, n: int, k: int) -> Module:
        checkpoint, weights = self.checkpoint, self.weights
        values = checkpoint.read(f"{name}.weight", (n, k))
        if values.dtype != DTYPES[weights.b_dtype].numpy:
            raise Refused(
                f"in {checkpoint.title}, {name}.weight is {values.dtype}, and its config says {weights.b_dtype}."
            )
        scale = checkpoint.require(f"{name}.weight_scale", f"{name}.weight_scale_inv")
        if weights.block[0] == 1:
            each = [(n, 1), (n,)] if weights.options["scale_b"] == "col" else []
            scales = floats(checkpoint, scale, "fp32", *each, (), (1,), (1, 1)).reshape(-1, 1)
            return {"weight": Tiled(values), "scale": Tiled(np.broadcast_to(scales, (n, 1)), (1, ALL_OF_K))}
        if n % weights.block[0] and checkpoint.is_half(scale):
            raise Refused(
                f"{checkpoint.title} stores {name} in one tensor with its other half, and at {n} rows each they share "
                "a block of scales. Quantise gate and up apart, or pack the 16-bit model with --quantise fp8-block."
            )
        rows, columns = ceil_div(n, weights.block[0]), ceil_div(k, weights.block[1])
        scales = floats(checkpoint, scale, "fp32", (rows, columns), (rows, 1, columns, 1))  # the second is ModelOpt's
        return {"weight": Tiled(values), "scale": Tiled(scales.reshape(rows, columns), weights.block)}

    def _dequantised(self, module: Module, k: int) -> np.ndarray:
        values, (scales, (height, width)) = module["weight"].array, module["scale"]
        each = scales[np.ix_(np.arange(len(values)) // height, np.arange(k) // width)]
        return np.asarray(values.astype(np.float32) * each)

    def _rounded(self, rows: np.ndarray, largest: np.ndarray) -> Module:
        (n, k), weights, top = rows.shape, self.weights, LARGEST[self.weights.b_dtype]
        height, width = weights.block if weights.block[0] > 1 else (1, k)
        blocks = arrays.padded(rows.astype(np.float32), height, width).reshape(-1, height, ceil_div(k, width), width)
        scales = np.maximum(np.abs(blocks).max((1, 3), keepdims=True), np.float32(_LEAST_RANGE)) / np.float32(top)
        codes = (blocks / scales).clip(-top, top).reshape(len(blocks) * height, -1)[:n, :k]
        values = (codes.round() if weights.b_dtype == "int8" else codes).astype(DTYPES[weights.b_dtype].numpy)
        return {"weight": Tiled(values), "scale": Tiled(scales[:, 0, :, 0], (height, width))}


_READERS: dict[str, type[_Quantised]] = {"int4": _Int4, **dict.fromkeys(fp4.GROUP_SIZES, _Fp4)}


def reader_for(checkpoint: Checkpoint, weights: Weights | None, dtype: str, settings: Any) -> Reader:
    if not weights:
        return Reader(checkpoint, dtype, settings)
    return _READERS.get(weights.b_dtype, _EightBit)(checkpoint, dtype, settings, weights)
