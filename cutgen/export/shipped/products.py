"""Runs one kernel on the weights that some linear layers hold now, eagerly, under autograd and in a compiled graph."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from weakref import WeakValueDictionary

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled, strided
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx
from torch.compiler import is_compiling
from torch.nn import functional

from . import runtime
from .probes import activate

Operator = Callable[..., Tensor]
Tensors = Sequence[Tensor]

_Parameter = torch.nn.Parameter
_UNSUITED_WEIGHT = "a weight is no longer a contiguous Parameter of the kernel's size and type, on its GPU."
_UNSUITED_BIAS = "a bias was added or removed, or is no longer a Parameter of the kernel's type."


def _starts(counts: Iterable[int]) -> tuple[int, ...]:
    """Returns the offset of each part after the first, in elements of the merged tensor."""
    return tuple(accumulate(counts))[:-1]


def are_adjacent(parts: Tensors, starts: Sequence[int], itemsize: int) -> bool:
    """Returns whether some contiguous tensors follow one another in one storage."""
    address = parts[0].data_ptr()
    for index, start in enumerate(starts, 1):
        if parts[index].data_ptr() != address + start * itemsize:
            return False
    return bool(parts[len(starts)].storage_offset() == parts[0].storage_offset() + starts[-1])


def merge(linears: Sequence[torch.nn.Module]) -> None:
    """Moves the layers' weights into one tensor, and their biases into another. The parameters become views."""
    for name in ("weight", "bias"):
        parts = [getattr(linear, name) for linear in linears]
        if parts[0] is None or are_adjacent(parts, _starts(map(Tensor.numel, parts)), parts[0].itemsize):
            continue
        with torch.inference_mode(False), torch.no_grad():
            for part, view in zip(parts, torch.cat(parts).split([len(part) for part in parts]), strict=True):
                part.data = view
        if parts[0].is_cuda:
            torch.cuda.synchronize(parts[0].device)  # with constant_b, a kernel reads B before its predecessor ends


def with_own_storage(tensor: Tensor) -> Tensor:
    """Returns a tensor over the same memory whose storage holds nothing else, which safetensors requires."""
    is_plain = type(tensor) is Tensor and tensor.layout == strided and not tensor.is_meta
    if not is_plain or tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    return torch.from_dlpack(torch.to_dlpack(tensor))


class Product:
    """Pairs a kernel with the layers that it suits. `shapes` are the weights' as stored, so K x N in a Conv1D."""

    def __init__(self, operator: Operator, linears: Sequence[torch.nn.Module], activation: str, is_gated: bool) -> None:
        first = linears[0]
        self.operator, self.activation, self.is_gated = operator, activation, is_gated
        self.is_transposed, self.has_bias = not isinstance(first, torch.nn.Linear), first.bias is not None
        self.shapes = tuple(tuple(linear.weight.shape) for linear in linears)
        self.widths = tuple(shape[self.is_transposed] for shape in self.shapes)
        self.dtype, self.device_type, self.devices = first.weight.dtype, first.weight.device.type, _alike(first.weight)
        self.key = repr(vars(self))
        self._rows = sum(self.widths)
        self._takes_parts = isinstance(getattr(operator, "__self__", None), runtime.Operator)  # with no view made
        self._weight_starts, self._bias_starts = _starts(map(math.prod, self.shapes)), _starts(self.widths)

    def shared(self) -> "Product":
        """Returns the one instance that equals this, so that blocks which are alike can share a compiled graph."""
        return _products.setdefault(self.key, self)

    def parameters(self, linears: Sequence[torch.nn.Module]) -> list[Tensor] | str:
        """Returns the layers' weights and then their biases, or the reason that the kernel cannot read them."""
        weights, biases = [], []
        for index, shape in enumerate(self.shapes):
            # Pruning and parametrizing take a name out of _parameters, and reading the attribute would compute it.
            own = linears[index]._parameters
            weight, bias = own.get("weight"), own.get("bias", False)
            if not self._suits(weight, shape):
                return _UNSUITED_WEIGHT
            weights.append(weight)
            if self.has_bias and self._suits(bias, (self.widths[index],)):
                biases.append(bias)
            elif self.has_bias or bias is not None:
                return _UNSUITED_BIAS
        return weights + biases

    def _suits(self, tensor: Tensor, shape: tuple[int, ...]) -> bool:
        is_alike = type(tensor) is _Parameter and tensor.dtype is self.dtype and tensor.shape == shape
        return is_alike and tensor.is_contiguous() and tensor.device in self.devices

    def are_merged(self, parameters: Tensors) -> bool:
        size = self.dtype.itemsize
        if self.has_bias and not are_adjacent(parameters[len(self.widths) :], self._bias_starts, size):
            return False
        return are_adjacent(parameters, self._weight_starts, size)

    def why_not_now(self, x: Tensor, residual: Tensor | None) -> str | None:
        """Returns the reason that the kernel cannot serve this call, if there is one."""
        if is_autocast_enabled(self.device_type) and torch.get_autocast_dtype(self.device_type) != self.dtype:
            return "the latest call was under autocast to another type."
        for tensor in (x,) if residual is None else (x, residual):
            if type(tensor) is not Tensor or tensor.is_nested or tensor.layout is not strided:
                return "the latest call's input was not a plain tensor."
            if tensor.dtype is not self.dtype:
                return "the latest call's input had another type."
        if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return "the latest call was under torch.func or forward-mode differentiation."
        return None

    def run(self, x: Tensor, residual: Tensor | None, parameters: Tensors) -> Tensor:
        if is_grad_enabled():
            for tensor in (x, residual, *parameters):
                if tensor is not None and tensor.requires_grad:
                    return _Recorded.apply(self, x, residual, *parameters)
        return self.launch(x, residual, parameters)

    def launch(self, x: Tensor, residual: Tensor | None, parameters: Tensors) -> Tensor:
        if len(self.widths) > 1:
            if is_compiling():
                return _merged(self.key, x, parameters)
            return self.launch_merged(x, parameters)
        weight = parameters[0].T if self.is_transposed else parameters[0]
        if residual is None:
            return self.operator(x, weight, *parameters[1:])
        return self.operator(x, weight, *parameters[1:], residual.contiguous())

    def launch_merged(self, x: Tensor, parameters: Tensors) -> Tensor:
        given = (x, parameters[0], parameters[len(self.widths)]) if self.has_bias else (x, parameters[0])
        if self._takes_parts:
            return self.operator(*given, merged_rows=self._rows)
        return self.operator(*runtime.with_merged_rows(given, self._rows))

    def weights(self, parameters: Tensors) -> list[Tensor]:
        """Returns each weight as N x K."""
        return [weight.T if self.is_transposed else weight for weight in parameters[: len(self.widths)]]

    def accumulators(self, x: Tensor, parameters: Tensors) -> Tensor:
        """Computes in PyTorch what the kernel holds before its activation."""
        biases = parameters[len(self.widths) :]
        pairs = enumerate(self.weights(parameters))
        return torch.cat([functional.linear(x, weight, biases[i] if biases else None) for i, weight in pairs], -1)

    def activate(self, accumulators: Tensor) -> Tensor:
        return activate(accumulators, self.activation, self.is_gated) if self.activation else accumulators


def _alike(tensor: Tensor) -> tuple[torch.device, ...]:
    """Returns the devices that can run the same kernels as the one that holds the tensor."""
    if not tensor.is_cuda:
        return (tensor.device,)
    chips = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    return tuple(torch.device("cuda", i) for i, chip in enumerate(chips) if chip == chips[tensor.get_device()])


class _Recorded(torch.autograd.Function):
    """Gives a kernel the gradients of the layers that it replaces. An activation's input is computed again."""

    @staticmethod
    def forward(ctx: FunctionCtx, product: Product, x: Tensor, residual: Tensor | None, *parameters: Tensor) -> Tensor:
        ctx.product = product
        # As in the stock layer, x is kept only for a gradient that reads it, and may otherwise be overwritten.
        reads_x = product.activation or any(weight.requires_grad for weight in parameters[: len(product.widths)])
        ctx.save_for_backward(x if reads_x else None, *parameters)
        return product.launch(x, residual, parameters)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        product, (x, *parameters) = ctx.product, ctx.saved_tensors
        _, needs_x, needs_residual, *needs_parameter = ctx.needs_input_grad
        inner = grad
        if product.activation:
            inner = torch.func.vjp(product.activate, product.accumulators(x, parameters))[1](grad)[0]
        parts, for_x, for_weights, for_biases = inner.split(product.widths, -1), None, [], []
        for index, (part, weight) in enumerate(zip(parts, product.weights(parameters), strict=True)):
            if needs_x:
                for_x = part @ weight if for_x is None else for_x + part @ weight
            rows, for_weight = part.reshape(-1, part.shape[-1]), None
            if needs_parameter[index]:
                for_weight = rows.T @ x.reshape(-1, x.shape[-1])
                for_weight = for_weight.T if product.is_transposed else for_weight
            for_weights.append(for_weight)
            if product.has_bias:
                for_biases.append(rows.sum(0))
        return None, for_x, grad if needs_residual else None, *for_weights, *for_biases


def _run_merged(key: str, x: Tensor, parameters: Tensors) -> Tensor:
    product = _products[key]
    if product.are_merged(parameters):
        return product.launch_merged(x, parameters)
    return product.activate(product.accumulators(x, parameters))


def _fake_merged(key: str, x: Tensor, parameters: Tensors) -> Tensor:
    product = _products[key]
    return x.new_empty((*x.shape[:-1], sum(product.widths) // (2 if product.is_gated else 1)))


# A compiled graph has no guard on where a parameter's memory is, so this operator looks each time that it runs.
_products: WeakValueDictionary[str, Product] = WeakValueDictionary()
_NAMESPACE = __name__.replace(".", "_")
_registry = torch.library.Library(_NAMESPACE, "DEF")
_registry.define("merged(str product, Tensor x, Tensor[] parameters) -> Tensor")
_registry.impl("merged", _run_merged, "CompositeExplicitAutograd")
_registry.impl("merged", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(f"{_NAMESPACE}::merged", _fake_merged, lib=_registry)
_merged = getattr(torch.ops, _NAMESPACE).merged.default
