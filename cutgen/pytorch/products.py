"""Builds the kernels that run a quantised model's layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cutgen import fp4, int4
from cutgen.core.errors import Refused
from cutgen.export.shipped.patching import Need
from cutgen.export.untuned import build_in_order
from cutgen.families import checking
from cutgen.families.pipeline import Builder
from cutgen.fp4.weight import E8M0_BIAS, MAGNITUDES, SIGN
from cutgen.models.rounding import GROUP, Scheme
from cutgen.pytorch.quantised import Kernels, Product, chains
from cutgen.pytorch.simulation import Matrix, Quantised
from cutgen.runtime.kernel import Kernel


def options_for(need: Need, scheme: Scheme) -> dict[str, Any]:
    options = {"dtype": scheme.b_dtype if scheme.activation_block else need.dtype, "b_dtype": scheme.b_dtype}
    options["out_dtype"] = need.dtype
    if chains(scheme, need):
        options |= {"out_dtype": scheme.b_dtype, "scale_out": "1x128"}
    inputs = [f"{name}:{'n' if name == 'bias' else 'mn'}:{need.dtype}" for name in need.inputs]
    return {
        **options,
        **scheme.weights.options,
        "epilogue": need.epilogue,
        "bias": "bias" in need.inputs,
        "input": inputs,
    }


def packed(weight: Quantised, b_dtype: str, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Returns a simulated weight as the arguments of a kernel whose activations have 16 bits."""
    if b_dtype == "int4":
        return int4.pack(weight.codes, weight.scales, weight.zeros, group_size=GROUP).arguments
    if b_dtype not in fp4.GROUP_SIZES:
        return {"b": weight.codes.T, "b_scale": weight.scales[:, 0]}
    codes = torch.bucketize(weight.codes.abs(), weight.codes.new_tensor(MAGNITUDES)) + SIGN * (weight.codes < 0)
    if weight.global_scale is None:
        scales = (weight.scales.log2().round() + E8M0_BIAS).to(torch.uint8)
    else:
        scales = weight.scales.to(torch.float8_e4m3fn)
    return fp4.pack(codes, scales, weight.global_scale, b_dtype=b_dtype, dtype=dtype).arguments


def _product(decode: Kernel, prefill: Kernel, b_dtype: str) -> Product:
    arguments: dict[int, dict[str, torch.Tensor]] = {}

    def product(a: Matrix, weight: Quantised, inputs: dict[str, torch.Tensor]) -> Matrix:
        kernel = decode if len(a.codes if isinstance(a, Quantised) else a) == 1 else prefill
        if not isinstance(a, Quantised):
            if (key := weight.codes.data_ptr()) not in arguments:
                arguments[key] = packed(weight, b_dtype, a.dtype)
            return kernel(a, **arguments[key], **inputs)
        a_scale, b_scale = (a.scales, weight.scales.T) if a.block[1] else (a.scales[:, 0], weight.scales[:, 0])
        result = kernel(a.codes, weight.codes.T, a_scale=a_scale, b_scale=b_scale, **inputs)
        return Quantised(result[0], result[1], None, a.block) if isinstance(result, tuple) else result

    return product


def requests(needs: Sequence[Need], scheme: Scheme, tokens: int) -> list[dict[str, Any]]:
    """Returns the options of each layer's kernels, for one token and for all, and then of any activation quantiser."""
    kernels = [options_for(need, scheme) | {"shape": (m, need.n, need.k)} for need in needs for m in (1, tokens)]
    if scheme.activation_block:
        types = {"dtype": needs[0].dtype, "out_dtype": scheme.b_dtype, "scale_out": scheme.weights.options["scale_a"]}
        kernels.append({"family": "norm", **types, "shape": (tokens, max(need.k for need in needs))})
    return kernels


def build(
    needs: Sequence[Need], scheme: Scheme, tokens: int, builder: Builder, on_progress: Callable[[str], object]
) -> Kernels:
    """Builds the cost model's pick for each request."""
    try:
        recipes = [checking.check(options).accepted() for options in requests(needs, scheme, tokens)]
    except Refused as error:
        raise Refused(f"no kernel here runs all the model's layers in {scheme.b_dtype}: {error}") from None
    kernels = [Kernel(artifact) for artifact in build_in_order(recipes, builder, on_progress)]
    products = {
        need: _product(kernels[2 * index], kernels[2 * index + 1], scheme.b_dtype) for index, need in enumerate(needs)
    }
    if not (block := scheme.activation_block):
        return Kernels(products, None)

    def quantiser(x: torch.Tensor) -> Quantised:
        codes, scales = kernels[-1](x)
        return Quantised(codes, scales, None, block)

    return Kernels(products, quantiser)
