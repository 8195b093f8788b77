"""Quantises a model's blocks. Each layer runs as a simulation, or on a kernel with the simulation beside it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from cutgen.export.shipped import patching
from cutgen.models.rounding import Scheme
from cutgen.pytorch import simulation
from cutgen.pytorch.simulation import Matrix, Quantised

# Takes x, the weight and the inputs by name. The result is Quantised where the layer chains.
Product = Callable[[Matrix, Quantised, dict[str, torch.Tensor]], Matrix]


class Kernels(NamedTuple):
    products: dict[patching.Need, Product]
    quantiser: Callable[[torch.Tensor], Quantised] | None  # of activations, where the scheme quantises them


def chains(scheme: Scheme, need: patching.Need) -> bool:
    return scheme.chains and "gate" in need.epilogue


class QuantisedBlocks:
    """Patches `blocks` at once. Layers are simulated until `kernels` is set."""

    def __init__(self, blocks: torch.nn.Module, scheme: Scheme, dtype: str) -> None:
        self._scheme = scheme
        self._weights: dict[tuple[int, ...], Quantised] = {}
        self._handed_on: tuple[torch.Tensor, Quantised] | None = (
            None  # a gate's result, and the form that its kernel wrote
        )
        self._errors: list[float] = []
        self.kernels: Kernels | None = None
        for module in blocks.modules():
            if hasattr(module, "_apply_gate") and hasattr(module, "gate_up_proj"):  # transformers' fused experts
                module.forward = partial(self._experts, module)
        self.needs = patching.needs_of(blocks, lambda need: need.dtype == dtype)
        self.patch = patching.patch_by(blocks, lambda need: self._operator(need) if need in self.needs else None)

    def worst_error(self) -> float:
        """Returns the largest error of the kernels that have run since the last call of this method."""
        errors, self._errors = self._errors, []
        return max(errors, default=0.0)

    def _stored(self, weight: torch.Tensor) -> Quantised:
        if (key := (weight.data_ptr(), *weight.shape)) not in self._weights:
            scheme = self._scheme
            self._weights[key] = simulation.quantise(weight.contiguous(), scheme.b_dtype, scheme.weight_block)
        return self._weights[key]

    def _activations(self, matrix: torch.Tensor) -> Matrix:
        block = self._scheme.activation_block
        return simulation.quantise(matrix, self._scheme.b_dtype, block) if block else matrix

    def _expert(self, module: torch.nn.Module, name: str, expert: int, x: torch.Tensor) -> torch.Tensor:
        """Returns one product of one expert. Its weight is rounded each time, so that no second copy is kept."""
        weight, scheme = getattr(module, name)[expert], self._scheme
        stored = simulation.quantise(weight.T if module.is_transposed else weight, scheme.b_dtype, scheme.weight_block)
        inputs = {"bias": getattr(module, f"{name}_bias")[expert]} if module.has_bias else {}
        return simulation.layer(_real(self._activations(x)), stored.real(), "acc", inputs)

    def _experts(
        self, module: torch.nn.Module, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Simulates a block's experts. They are never patched, so only the whole step runs them on kernels."""
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, choices = torch.where(ids == expert)
            hidden = module._apply_gate(self._expert(module, "gate_up_proj", expert, x[tokens])).to(x.dtype)
            out.index_add_(
                0, tokens, self._expert(module, "down_proj", expert, hidden) * weights[tokens, choices, None]
            )
        return out.to(x.dtype)

    def _operand(self, x: torch.Tensor) -> Matrix:
        if self._handed_on and self._handed_on[0] is x:
            return self._handed_on[1]
        rounded = self._activations(matrix := x.flatten(0, -2).contiguous())
        if not (self.kernels and self.kernels.quantiser):
            return rounded
        result, exact = self.kernels.quantiser(matrix), matrix.float()
        self._errors.append(simulation.kernel_error(result.real(), exact, _real(rounded), exact))
        return result

    def _operator(self, need: patching.Need) -> Callable[..., torch.Tensor]:
        def operator(x: torch.Tensor, weight: torch.Tensor, *values: torch.Tensor) -> torch.Tensor:
            inputs = {
                name: value.flatten(0, -2) if name == "residual" else value
                for name, value in zip(need.inputs, values, strict=True)
            }
            a, stored = self._operand(x), self._stored(weight)
            own_part = simulation.layer(_real(a), stored.real(), need.epilogue, inputs)
            exact = own_part + inputs.get("residual", 0)
            result = rounded = self._activations(exact) if chains(self._scheme, need) else exact.to(x.dtype)
            if self.kernels:
                result = self.kernels.products[need](a, stored, inputs)
                self._errors.append(simulation.kernel_error(_real(result), exact, _real(rounded), own_part))
            out = _real(result).to(x.dtype).unflatten(0, x.shape[:-1])
            self._handed_on = (out, result) if isinstance(result, Quantised) else None
            return out

        return operator


def _real(matrix: Matrix) -> torch.Tensor:
    return matrix.real() if isinstance(matrix, Quantised) else matrix
