"""Patches a model on the CPU with an operator that, like a kernel, is strict, opaque and has no gradient."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from cutgen.core.signature import Argument, Extent, Signature
from cutgen.export.shipped import patching, runtime
from cutgen.export.shipped.schema import Operation

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu(acc) * relu": lambda x: functional.relu(x) ** 2,
    "": lambda x: x,
}
launches = []  # the epilogue of each


def _compute(epilogue, x, weight, bias, residual):
    acc = functional.linear(x.double(), weight.double(), None if bias is None else bias.double())
    activation = ACTIVATIONS[epilogue.rpartition("(")[0]]
    result = activation(acc.chunk(2, -1)[0]) * acc.chunk(2, -1)[1] if "gate" in epilogue else activation(acc)
    return (result if residual is None else result + residual).to(x.dtype)


def _launch(epilogue, *tensors):
    launches.append(epilogue)
    with torch.no_grad():
        return _compute(epilogue, *tensors)


_registry = torch.library.Library("stand_in", "DEF")
_registry.define("gemm(str epilogue, Tensor x, Tensor weight, Tensor? bias, Tensor? residual) -> Tensor")
_registry.impl("gemm", _launch, "CPU")
_registry.impl("gemm", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("stand_in::gemm", _compute, lib=_registry)


def stand_in(need):
    size, dtype, epilogue, names = (need.n, need.k), getattr(torch, need.dtype), need.epilogue, need.inputs

    def operator(x, weight, *inputs):
        assert weight.shape == size and all(tensor.dtype == dtype for tensor in (x, weight, *inputs))
        named = dict(zip(names, inputs, strict=True))
        return torch.ops.stand_in.gemm(epilogue, x, weight, named.get("bias"), named.get("residual"))

    return operator


def patch(model, available=lambda need: True):
    operators = {}
    for need in patching.needs_of(model, available):
        axes = {"a": "mk", "b": "kn", "out": "mn", "bias": (None, "n"), "residual": "mn"}
        roles = {"a": "operand", "b": "weight", "out": "output"}
        arguments = tuple(
            Argument(
                name,
                roles.get(name, "input"),
                need.dtype,
                *(size and Extent(size) for size in axes[name]),
                row_major=name != "b" or need.layout == "rrr",
            )
            for name in (*roles, *need.inputs)
        )
        signature = Signature(("m", "n", "k"), arguments)
        operators[Operation("", need.epilogue, "none", (need.n, need.k), True, signature)] = stand_in(need)
    return patching.patch_with(model, operators)


@pytest.fixture(autouse=True)
def cpu_counts_as_a_gpu(monkeypatch):
    monkeypatch.setattr(runtime, "gpu_of", lambda tensor: None if tensor.is_meta else 0)
    with torch.no_grad():
        yield
