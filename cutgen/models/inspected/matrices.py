"""Finds out how a module uses the matrices that it holds as bare parameters, by running its own forward."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from cutgen.epilogue.expr import to_torch
from cutgen.epilogue.parse import parse
from cutgen.models import probes
from cutgen.models.parts import clamped_gate, with_bias

_PRODUCTS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)
_SMALL_EXPERTS, _SMALL_WIDTH, _SMALL_HIDDEN = 3, 8, 12
_MAGNITUDES = (0.1, 1.0, 3.0, 30.0, 1000.0)  # of tokens: enough to tell the GELUs apart, and to meet any clamp
_TOLERANCE = 1e-5  # of a token's largest output, since some experts round to fp32 on the way


class Dense(NamedTuple):
    n: int
    k: int
    layout: str
    has_bias: bool
    is_fp32: bool


class Experts(NamedTuple):
    """Describes experts that are an `epilogue` between two products. If they `combine`, they also route and sum."""

    inward: str
    outward: str
    layout: str
    activation: str  # empty if the epilogue is more than that
    epilogue: str
    is_gated: bool
    is_interleaved: bool
    combine: bool


class _FirstProduct(torch.overrides.TorchFunctionMode):
    """Stops a forward at its first matrix product, and keeps that product's weight as N x K."""

    weight: torch.Tensor | None = None
    has_bias = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is functional.linear or func in _PRODUCTS:
            self.weight = args[1] if func is functional.linear else args[1].mT
            self.has_bias = any(own is not None for own in (*args[2:], (kwargs or {}).get("bias")))
            raise StopIteration
        return func(*args, **kwargs or {})


def read_dense(module: torch.nn.Module) -> Dense | None:
    """Recognises a module, such as a router, whose first product is of its input and its whole `weight`."""
    for k in reversed(module.weight.shape):
        x = torch.empty(1, 4, k, dtype=torch.bfloat16, device="meta")
        with suppress(Exception), _FirstProduct() as first:  # whatever else it raises, it is not the pattern
            module.forward(x, *[None] * (probes.count_required(module) - 1))
        if first.weight is not None and sorted(first.weight.shape) == sorted(module.weight.shape):
            layout = "rcr" if first.weight.stride(1) == 1 else "rrr"
            n, k = first.weight.shape
            adds_bias = isinstance(module, torch.nn.Linear) and module.bias is not None  # perhaps after the product
            return Dense(n, k, layout, first.has_bias or adds_bias, first.weight.dtype == torch.float32)
    return None


def _epilogues(module: torch.nn.Module, is_gated: bool, has_bias: bool) -> Iterator[tuple[str, str]]:
    """Yields the epilogues to try, each with its plain activation if it is one. Clamps take the module's numbers."""
    for name in probes.ACTIVATIONS:
        yield name, probes.epilogue_of(name, is_gated, with_bias(has_bias))
    numbers = {name: float(own) for name, own in vars(module).items() if type(own) in (int, float) and own > 0}
    for limit in (own for name, own in numbers.items() if is_gated and "limit" in name):
        up = f"clamp(up, -{limit!r}, {limit!r})"
        yield "", f"silu(min(gate, {limit!r})) * {up}"
        yield "", f"min(silu(gate), {limit!r}) * {up}"
        yield from (("", clamped_gate(limit, own)) for name, own in numbers.items() if "alpha" in name)


def _small_twin(module: torch.nn.Module, small: Mapping[int, int]) -> torch.nn.Module:
    """Returns a copy of a module with random weights, in which each size in `small` is replaced."""
    generator, twin = torch.Generator().manual_seed(0), copy.copy(module)
    vars(twin).update({name: small.get(own, own) for name, own in vars(module).items() if type(own) is int})
    twin.training, twin._parameters = False, dict(module._parameters)
    for name, own in module.named_parameters(recurse=False):
        shape = [small.get(size, _SMALL_EXPERTS) for size in own.shape]
        twin._parameters[name] = torch.randn(shape, generator=generator, dtype=torch.float64) / 3
    return twin


def _read_pair(module: torch.nn.Module, inward: str, outward: str, layout: str) -> Experts | None:
    def n_by_k(owner: torch.nn.Module, name: str) -> torch.Tensor:
        return getattr(owner, name) if layout == "rcr" else getattr(owner, name).mT

    (experts, n, hidden), (_, out, width) = n_by_k(module, inward).shape, n_by_k(module, outward).shape
    if out != hidden or n not in (width, 2 * width):
        return None
    small = {experts: _SMALL_EXPERTS, hidden: _SMALL_HIDDEN, width: _SMALL_WIDTH, 2 * width: 2 * _SMALL_WIDTH}
    twin, generator = _small_twin(module, small), torch.Generator().manual_seed(1)
    tokens, combine, is_gated = len(_MAGNITUDES), len(inspect.signature(module.forward).parameters) > 1, n > width
    x = torch.randn(tokens, small[hidden], generator=generator, dtype=torch.float64)
    x *= torch.tensor(_MAGNITUDES)[:, None]
    ids = (torch.arange(tokens)[:, None] + torch.arange(2)) % small[experts]
    shares = torch.rand(tokens, 2, generator=generator, dtype=torch.float64)
    if not combine:  # it takes as many sorted rows for each expert
        x, ids = x.repeat(small[experts], 1), torch.arange(small[experts]).repeat_interleave(tokens)[:, None]
        shares = torch.ones_like(ids)
    try:
        result = twin.forward(x.clone(), ids, shares) if combine else twin.forward(x.clone())
        result = result.reshape(x.shape)
    except Exception:  # whatever it wanted instead, it is not the pattern
        return None
    biases = [getattr(twin, f"{name}_bias", None) for name in (inward, outward)]
    if (biases[0] is None) != (biases[1] is None):
        return None
    bias, down_bias = (0 if own is None else own[ids] for own in biases)
    acc = torch.einsum("tk,tenk->ten", x, n_by_k(twin, inward)[ids])
    for is_interleaved in (False, True) if is_gated else (False,):
        biased = acc + bias
        gate, up = (biased[..., ::2], biased[..., 1::2]) if is_interleaved else biased.chunk(2, -1)
        known = {"gate": gate, "up": up} if is_gated else {"acc": acc, "bias": bias}
        for activation, text in _epilogues(module, is_gated, biases[0] is not None):
            rows = torch.einsum("tek,tenk->ten", to_torch(parse(text, known), torch)(known), n_by_k(twin, outward)[ids])
            expected = ((rows + down_bias) * shares[..., None]).sum(1)
            if ((result - expected).abs() <= _TOLERANCE * expected.abs().amax(1, keepdim=True)).all():
                return Experts(inward, outward, layout, activation, text, is_gated, is_interleaved, combine)
    return None


def read_experts(module: torch.nn.Module, stacks: Sequence[str]) -> Experts | None:
    """Recognises experts whose two `stacks` of weights have only an activation or a gate between them."""
    orders = itertools.product(itertools.permutations(stacks), ("rcr", "rrr")) if len(stacks) == 2 else ()
    return next(filter(None, (_read_pair(module, first, last, layout) for (first, last), layout in orders)), None)
