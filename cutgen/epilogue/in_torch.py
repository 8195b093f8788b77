"""Norms and quantisers as PyTorch operations on fp32, for baselines to compile."""

from collections.abc import Mapping
from typing import Any

from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.epilogue.quantise import BLOCK, SMALLEST_AMAX


def normed(torch: Any, y: Any, kind: str, offset: bool, tensors: Mapping[str, Any], has_bias: bool) -> Any:
    weight = tensors["norm_weight"].float() + 1 if offset else tensors["norm_weight"].float()
    if kind == "layer":
        variance, mean = torch.var_mean(y, -1, correction=0, keepdim=True)
        y = (y - mean) * torch.rsqrt(variance + tensors["eps"]) * weight
    else:
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + tensors["eps"]) * weight
    return y + tensors["norm_bias"].float() if has_bias else y


def quantised(torch: Any, y: Any, dtype: str, scaling: str, tensors: Mapping[str, Any]) -> list[Any]:
    """The 8-bit values, and their scales unless `scaling` is tensor."""
    n, largest, is_given = y.shape[-1], LARGEST[dtype], scaling == "tensor"
    if scaling == "1x128":
        y = (torch.nn.functional.pad(y, (0, -n % BLOCK)) if n % BLOCK else y).unflatten(-1, (-1, BLOCK))
    scale = tensors["out_scale"] if is_given else y.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_AMAX) / largest
    y = y / scale
    y = y.round().clamp(-128, 127) if dtype == "int8" else y.clamp(-largest, largest)
    y = y.to(DTYPES[dtype].in_torch(torch))
    if scaling == "1x128":
        return [y.flatten(-2)[..., :n], scale.squeeze(-1)]
    return [y] if is_given else [y, scale]
