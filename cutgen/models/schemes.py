"""Describes the ways in which a weight is stored, and the kernel options that each needs."""

import math
from dataclasses import dataclass, field, replace

from cutgen import fp4, int4

_BLOCK = (128, 128)
_SCALES = {"tensor": "one for the tensor", "col": "one for each column", "128x128": "128x128 blocks"}


@dataclass(frozen=True)
class Weights:
    """Says how a quantised layer is stored. `block` is the (N, K) that shares a scale, where a shard must not cut it.

    `options` are the kernel options that its scales need. A scheme with no kernels has none.
    """

    b_dtype: str
    scales: str
    dtype: str | None = None  # of the activations, if they are quantised too
    block: tuple[int, int] = (1, 1)
    options: dict[str, object] = field(default_factory=dict, hash=False)
    is_static: bool = False  # the checkpoint holds the activations' scales
    is_act_order: bool = False
    note: str = ""  # what a caller must do beyond running the kernel
    remark: str = ""  # how the kernel departs from the checkpoint, where that asks nothing of a caller
    group: int = 0  # how much of K shares a scale in a 4-bit checkpoint, or -1 for all of it

    def having(self, **options: object) -> "Weights":
        return replace(self, options=self.options | options) if self.options else self

    def noting(self, note: str) -> "Weights":
        return replace(self, note=f"{self.note} {note}".strip())

    @property
    def shard_multiple(self) -> int:
        """Returns what a shard of an MLP's width is padded to. Engines pad FP4's shards, and refuse to cut others."""
        return self.block[1] if self.b_dtype in fp4.GROUP_SIZES else 1

    @property
    def _fusable_input(self) -> tuple[str | None, object] | None:
        """Returns the activations' type and scale, if an epilogue can write them: no scale may need a whole row."""
        scale = self.options.get("scale_a")
        is_local = scale == "1x128" or (scale == "tensor" and self.is_static)
        return (self.dtype, scale) if is_local and not self.options.get("zero_a") else None

    def feeding(self, consumer: "Weights | None") -> "Weights":
        """Returns this scheme with its output quantised, if the consumer takes activations of the same form."""
        if consumer and self._fusable_input and self._fusable_input == consumer._fusable_input:
            return self.having(out_dtype=self.dtype, scale_out=self.options["scale_a"])
        return self


def grouped(b_dtype: str, group: int, dtype: str | None = None) -> Weights:
    """Returns a scheme with no kernels. A `group` below 1 stands for all of K."""
    if group <= 0:
        return Weights(b_dtype, "one for each column", dtype)
    return Weights(b_dtype, f"groups of {group}", dtype, (1, group))


def weights_only(b_dtype: str, group: int, has_zeros: bool, is_act_order: bool = False) -> Weights:
    weights = grouped(b_dtype, group)
    size = math.gcd(max(group, 0), int4.GROUP_SIZES[-1])  # packing repeats the scales of a larger group
    if b_dtype != "int4" or size not in int4.GROUP_SIZES:
        return weights
    weights = replace(
        weights, options={"group_size": size, "zero_b": has_zeros, "layout": "rcr"}, group=group if group > 0 else -1
    )
    if group <= 0:
        return weights  # the order of K within one group does not matter
    scales = f"{weights.scales}, in act-order" if is_act_order else weights.scales
    return replace(weights, scales=scales, block=(1, size), is_act_order=is_act_order)


def four_bit_floats(b_dtype: str, group: int = 0, dtype: str | None = None) -> Weights:
    """Returns MXFP4's or NVFP4's scheme. `dtype` is the type that the checkpoint gives its activations, if any."""
    own = fp4.GROUP_SIZES[b_dtype]
    if group not in (0, own):
        return grouped(b_dtype, group, dtype)
    remark = f"Its activations stay in 16 bits, and not {dtype} as in the checkpoint: Hopper has no 4-bit products."
    return replace(grouped(b_dtype, own), options={"layout": "rcr"}, remark=remark if dtype else "")


def eight_bit(dtype: str, scale_a: str, scale_b: str, is_static: bool = False) -> Weights:
    return Weights(
        dtype, _SCALES[scale_b], dtype, options={"scale_a": scale_a, "scale_b": scale_b}, is_static=is_static
    )


def fp8_weights(scale_b: str) -> Weights:
    """Returns the scheme of e4m3 weights that meet 16-bit activations."""
    block = _BLOCK if scale_b == "128x128" else (1, 1)
    return Weights("e4m3", _SCALES[scale_b], block=block, options={"scale_b": scale_b, "layout": "rcr"})


def blocked(b_dtype: str, block: tuple[int, int], dtype: str | None, is_1x128: bool = False) -> Weights:
    """Returns a scheme of 2-D blocks. `is_1x128` says that each 128 of K of the activations gets a dynamic scale."""
    weights = Weights(b_dtype, f"{block[0]}x{block[1]} blocks", dtype, block)
    if block == _BLOCK and dtype == b_dtype and is_1x128:
        return replace(weights, options={"scale_a": "1x128", "scale_b": "128x128"})
    return fp8_weights("128x128") if (b_dtype, block, dtype) == ("e4m3", _BLOCK, None) else weights


def with_ue8m0_scales(weights: Weights) -> Weights:
    weights = replace(weights, scales=f"{weights.scales}, as powers of two (ue8m0)")
    note = "Kernels take scales as fp32, and do not round those that they compute to powers of two."
    return weights.noting(note) if weights.options else weights
