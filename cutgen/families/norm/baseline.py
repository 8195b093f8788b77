"""The same computation in PyTorch, compiled for its shape."""

from collections.abc import Callable
from typing import Any

from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Spec
from cutgen.epilogue.in_torch import normed, quantised
from cutgen.families.norm.compute import signature, type_of
from cutgen.families.peers import Baseline, Tensors, static_compiler


def in_torch(spec: Spec, torch: Any) -> Callable[[Tensors], tuple[Any, ...]]:
    """A function from the inputs to the outputs, in the Signature's order."""
    out_dtype, residual_dtype = (DTYPES[name].in_torch(torch) for name in (spec.out_dtype, type_of(spec, "residual")))
    norm, scale_out, offset = spec.trait("norm"), spec.trait("scale_out"), spec.trait("norm_offset")

    def run(t: Tensors) -> tuple[Any, ...]:
        y, sums = t["x"].float(), []
        if "residual" in t:
            sums = [(y + t["residual"].float()).to(residual_dtype)]
            y = sums[0].float()
        if norm:
            y = normed(torch, y, norm, offset, t, "norm_bias" in t)
        return *(quantised(torch, y, spec.out_dtype, scale_out, t) if scale_out else [y.to(out_dtype)]), *sums

    return run


def baselines(spec: Spec, torch: Any) -> dict[str, Baseline]:
    compiled = static_compiler(torch)(in_torch(spec, torch))
    names = [argument.name for argument in signature(spec).arguments if argument.role != "output"]
    return {"torch.compile": lambda t: compiled({name: t[name] for name in names})}
