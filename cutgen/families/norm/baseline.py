"""The same computation in PyTorch, compiled for its shape."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Spec
from cutgen.epilogue.rows.base import rows_in_torch
from cutgen.epilogue.steps import steps_in_torch
from cutgen.families.baselines import Baseline, Tensors, static_compiler
from cutgen.families.norm.compute import signature, steps_of, type_of

if TYPE_CHECKING:
    from torch import Tensor


def in_torch(spec: Spec, torch: ModuleType) -> Callable[[Tensors], tuple["Tensor", ...]]:
    """Returns a function from the inputs to the outputs, in the Signature's order."""
    residual_dtype = DTYPES[type_of(spec, "residual")].in_torch(torch)
    finish = steps_in_torch(steps_of(spec), spec.out_dtype, torch)

    def run(t: Tensors) -> tuple["Tensor", ...]:
        x = rows_in_torch(t["x"], t["ids"]) if "ids" in t else t["x"]
        if "a_scale" in t:
            x = x.float() * t["a_scale"]
        if "residual" not in t:
            return tuple(finish(x.float(), t))
        total = (x.float() + t["residual"].float()).to(residual_dtype)
        return *finish(total.float(), t), total

    return run


def baselines(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    compiled = static_compiler(torch)(in_torch(spec, torch))
    names = [argument.name for argument in signature(spec).arguments if argument.role != "output" or argument.updated]
    names += dict(signature(spec).keywords)
    return {"torch.compile": lambda t: compiled({name: t[name] for name in names})}
