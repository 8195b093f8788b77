"""Registers a C library's operations as PyTorch operators."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch.compiler import is_compiling

from .convention import Convention, Parameter, Sized, order_of, packed, strides_of
from .schema import Operation
from .shapes import Shape

Result: TypeAlias = torch.Tensor | tuple[torch.Tensor, ...] | None
# An output's field in the C struct, and its shape, order of axes, type and `has_padding`.
_Output = tuple[int, Shape, Shape | None, torch.dtype, bool]
_REFUSED, _NEEDS_WORKSPACE = 1, 2
_REMEMBERED_FORMS = 4096
_TENSOR, _TENSOR_FIELDS, _VALUE = "Qqqqf4x", 5, 4  # cutgen_tensor's format, its count of fields, and `value`'s index

_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
_tracing_state = torch._C._get_tracing_state


# The public functions take microseconds, where these take tens of nanoseconds. A CPU build of PyTorch lacks them.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


def gpu_of(tensor: torch.Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def with_merged_rows(given: Sequence[Any], rows: int) -> Sequence[Any]:
    """Returns x, and views of the merged weight and bias that begin with the given ones. 0 rows changes nothing."""
    if not rows:
        return given
    x, weight, *bias = given
    k = weight.shape[1]
    return [x, weight.as_strided((rows, k), (k, 1)), *(own.as_strided((rows,), (1,)) for own in bias)]


@dataclass(slots=True)
class _Form:
    """Holds what the tensors' shapes, strides and types imply, whatever their addresses."""

    device: int
    fields: list[float]  # of the C struct
    fresh: list[_Output]
    tensors: list[tuple[int, int]]  # the field of each given tensor, and its place in the call
    values: list[tuple[int, int]]  # the same for numbers
    workspace_bytes: int = 0  # the most that a call has needed


def _empty(like: torch.Tensor, shape: Shape, order: Shape | None, dtype: torch.dtype) -> torch.Tensor:
    if order is None:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty([shape[axis] for axis in order], dtype=dtype).permute(_inverse(order))


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _in_order(own: Parameter, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy, with leading axes that flatten into the rows of a packed matrix."""
    order = order_of(own, tensor.dim())
    return tensor.contiguous() if order is None else tensor.permute(order).contiguous().permute(_inverse(order))


class Operator:
    """Runs one operation. `call` takes the arguments that it does not allocate, in order, then any keyword sizes."""

    def __init__(self, operation: Operation, library: "Library", suffix: str = "") -> None:
        signature, self._name = operation.signature, operation.name + suffix
        self.operation, self._library = operation, library
        self._title = f"{library.name}.{operation.name}"
        self._convention = convention = Convention(signature)
        self._given, sizes = convention.given, len(signature.sizes)
        self._field_of = {own: sizes + _TENSOR_FIELDS * index for index, own in enumerate(convention.parameters)}
        self._fields = [self._field_of[own] for own in self._given]
        self._has_keywords = bool(signature.keywords)
        self._pack = struct.Struct(f"{sizes}q" + _TENSOR * len(signature.arguments)).pack
        self._forms: dict[tuple[object, ...], _Form | None] = {}
        self._run = library.function(operation.name, ctypes.c_void_p, ctypes.c_size_t)
        self._workspace_size = library.function(f"{operation.name}_workspace_size", ctypes.c_void_p)
        self._scalars = [index for index, own in enumerate(self._given) if own.argument.is_scalar]
        self._by_value = self._define("", "float", self._launch)
        self._by_address = self._define(".tensors", "Tensor", self._launch) if self._scalars else None
        self.call = self._either if self._scalars else self._by_value
        if convention.fresh:
            arguments = tuple(replace(own, updated=own.role == "output") for own in signature.arguments)
            self._into = Operator(
                operation._replace(signature=replace(signature, arguments=arguments)), library, "__into"
            )
            self._allocate = self._define(".empty", "float", self._allocate_outputs)
            self._places = [convention.parameters.index(own) for own in convention.fresh]

    def _define(self, overload: str, scalar: str, run: Callable[..., Result]) -> torch._ops.OpOverload:
        name, registry = self._name + overload, self._library.registry
        parameters = []
        for index, (argument, own_name, *_) in enumerate(self._given):
            kind = f"Tensor(a{index}!)" if argument.updated else scalar if argument.is_scalar else "Tensor"
            field = argument.field if own_name == argument.name else own_name.rstrip("_")
            parameters.append(f"{kind}? {field}" if argument.unread_if_zero else f"{kind} {field}")
        parameters += [f"SymInt {size}" for size, _ in self._convention.signature.keywords]
        results = ", ".join(["Tensor"] * len(self._convention.fresh))
        registry.define(f"{name}({', '.join(parameters)}) -> {results if results == 'Tensor' else f'({results})'}")
        registry.impl(name, run, "CUDA")
        registry.impl(name, run, "CPU")  # for the refusal
        registry.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"{self._library.name}::{name}", self._fake, lib=registry)
        packet = getattr(getattr(torch.ops, self._library.name), self._name)
        return getattr(packet, overload[1:] or "default")

    def call_into(self, outputs: tuple[torch.Tensor | None, ...], *given: Any) -> Any:
        """Calls the kernel with the caller's memory for each of `outputs` that is not None, and returns them all."""
        if any(out is None for out in outputs):
            fresh = self._allocate(*(0.0 if index in self._scalars else value for index, value in enumerate(given)))
            outputs = tuple(new if out is None else out for out, new in zip(outputs, fresh, strict=True))
        arguments = list(given)
        for place, out in zip(self._places, outputs, strict=True):
            arguments.insert(place, out)
        self._into.call(*arguments)
        return outputs if len(outputs) > 1 else outputs[0]

    def call_on_plain_tensors(self, *given: torch.Tensor, merged_rows: int = 0) -> Result:
        """Calls the kernel without the host time of PyTorch's dispatcher, unless a tracer or a mode is watching.

        With `merged_rows`, the weight and any bias are only the first parts of merged ones, which saves making views.
        """
        is_watched = is_compiling() or _dispatch_modes() or _function_modes() or _tracing_state()
        if is_watched or given[0].is_neg() or given[-1].is_neg():  # the dispatcher applies a lazy negation
            return self.call(*with_merged_rows(given, merged_rows))
        return self._launch(*given, merged_rows=merged_rows)

    def _either(self, *given: Any) -> Result:
        """Passes scalars all as numbers, which are fixed at the call, or all as tensors, read when the kernel runs."""
        if not any(isinstance(given[index], torch.Tensor) for index in self._scalars):
            return self._by_value(*given)
        tensors = list(given)
        for index in self._scalars:
            if not isinstance(given[index], torch.Tensor):
                dtype = getattr(torch, self._given[index].argument.dtype)
                tensors[index] = given[0].new_full((), given[index], dtype=dtype)
        assert self._by_address
        return self._by_address(*tensors)

    def _check(self, given: Sequence[Any]) -> Sized:
        shapes = []
        for own, value in zip(self._given, given, strict=False):
            shapes.append(tuple(value.shape) if isinstance(value, torch.Tensor) else None)
            if shapes[-1] is not None and value.dtype != getattr(torch, own.argument.dtype):
                raise TypeError(f"{self._title}: {own.name} is {value.dtype}, but must be torch.{own.argument.dtype}.")
        try:
            return self._convention.sizes(shapes, given[len(shapes) :])
        except ValueError as error:
            raise ValueError(f"{self._title}: {error}") from None

    def _fresh(self, sized: Sized) -> list[_Output]:
        outputs = []
        for own in self._convention.fresh:
            shape, dtype = own.shape(*sized), getattr(torch, own.argument.dtype)
            outputs.append((self._field_of[own], shape, order_of(own, len(shape)), dtype, own.argument.has_padding))
        return outputs

    def _fake(self, *given: Any) -> Result:
        outputs = self._fresh(self._check(given))
        results = tuple(_empty(given[0], shape, order, dtype) for _, shape, order, dtype, _ in outputs)
        return results[0] if len(results) == 1 else results or None

    def _allocate_outputs(self, *given: Any) -> Result:
        results = self._fake(*given)
        for own, out in zip(self._convention.fresh, results if isinstance(results, tuple) else [results], strict=True):
            if own.argument.has_padding and out is not None:
                out.zero_()
        return results

    def _strides(self, own: Parameter, tensor: Any, sized: Sized) -> tuple[int, int, int] | None:
        """Returns None if the leading axes do not flatten, or if the first tensor is not in the kernel's order."""
        if not isinstance(tensor, torch.Tensor):  # a number, or None
            return 0, 0, 0
        if own.has_tokens:
            try:
                tensor = tensor.view(math.prod(sized.tokens), *tensor.shape[len(sized.tokens) :])
            except RuntimeError:
                if own.argument.updated:
                    raise ValueError(f"{own.name} is updated in place, so its leading axes must flatten.") from None
                return None
            last = int(own.argument.row_major)
            if own is self._given[0] and tensor.numel() and tensor.shape[last] > 1 and tensor.stride(last) != 1:
                return None
        return strides_of(own, tuple(tensor.shape), tensor.stride())

    def _form(self, given: Sequence[Any]) -> _Form | None:
        """Returns what the arguments imply for a launch, or None if an activation must be copied first."""
        sized, device = self._check(given), gpu_of(given[0])
        places = {tensor.device for tensor in given if isinstance(tensor, torch.Tensor)}
        if device is None or len(places) > 1:
            listed = " and ".join(sorted(map(str, places)))
            raise ValueError(f"{self._title}: the tensors are on {listed}, but must all be on one GPU.")
        if wrong := [name for name, _ in self._convention.signature.keywords if sized.sizes[name] < 0]:
            raise ValueError(f"{self._title}: {wrong[0]} is {sized.sizes[wrong[0]]}, but cannot be negative.")
        try:
            strides = {own: self._strides(own, value, sized) for own, value in zip(self._given, given, strict=False)}
        except ValueError as error:
            raise ValueError(f"{self._title}: {error}") from None
        fields: list[float] = [sized.sizes[name] for name in self._convention.signature.sizes]
        for own in self._convention.parameters:
            if (own_strides := strides[own] if own in strides else packed(own, sized.sizes)) is None:
                return None
            fields += [0, *own_strides, 0.0]
        supplied = [(field, index) for index, field in enumerate(self._fields) if given[index] is not None]
        tensors = [(field, index) for field, index in supplied if isinstance(given[index], torch.Tensor)]
        values = [(field + _VALUE, index) for field, index in supplied if (field, index) not in tensors]
        return _Form(device, fields, self._fresh(sized), tensors, values)

    def _launch(self, *given: Any, merged_rows: int = 0) -> Result:
        is_tensor = torch.Tensor
        key = tuple([(t.shape, t.stride(), t.dtype, t.device) if isinstance(t, is_tensor) else 0 for t in given])
        if merged_rows:
            key += (merged_rows,)
        if self._has_keywords:
            key += given[len(self._fields) :]
        try:
            form = self._forms[key]
        except KeyError:
            if len(self._forms) >= _REMEMBERED_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._form(with_merged_rows(given, merged_rows))
        if form is None:
            copies = [
                _in_order(own, t) if own.has_tokens and t is not None and not own.argument.updated else t
                for own, t in zip(self._given, given, strict=False)
            ]
            return self._launch(*copies, *given[len(copies) :], merged_rows=merged_rows)
        if form.device != current_device():  # the default stream belongs to whichever GPU is current
            with torch.cuda.device(form.device):
                return self._launch(*given, merged_rows=merged_rows)

        fields, results = form.fields.copy(), []
        for field, shape, order, dtype, has_padding in form.fresh:
            out = given[0].new_empty(shape, dtype=dtype) if order is None else _empty(given[0], shape, order, dtype)
            if has_padding:
                out.zero_()
            fields[field] = out.data_ptr()
            results.append(out)
        for field, index in form.tensors:
            fields[field] = given[index].data_ptr()
        for field, index in form.values:
            fields[field] = ctypes.c_float(given[index]).value  # too large a number is infinite, as in C
        args, stream = self._pack(*fields), current_stream(form.device)
        status = _NEEDS_WORKSPACE if form.workspace_bytes else self._run(args, None, 0, stream)
        if status == _NEEDS_WORKSPACE:
            status = self._run_with_workspace(form, given[0], args, stream)
        if status:
            raise (ValueError if status == _REFUSED else RuntimeError)(self._library.last_error())
        return results[0] if len(results) == 1 else tuple(results) or None

    def _run_with_workspace(self, form: _Form, like: torch.Tensor, args: bytes, stream: int) -> int:
        """Tries the size that served before, since asking costs a plan."""

        def run(size: int) -> int:
            workspace = like.new_empty(size, dtype=torch.uint8)
            return self._run(args, workspace.data_ptr(), size, stream)

        if form.workspace_bytes and (status := run(form.workspace_bytes)) != _NEEDS_WORKSPACE:
            return status
        size = ctypes.c_size_t()
        self._workspace_size(args, ctypes.byref(size), stream)
        form.workspace_bytes = size.value
        return run(size.value)


class Library:
    """Loads a C library, without touching the GPU. The operators last as long as this object."""

    def __init__(self, path: str, name: str, operations: Sequence[Operation]) -> None:
        self.name, self.handle = name, ctypes.CDLL(path)
        self.registry = torch.library.Library(name, "DEF")
        self._last_error = self.handle[f"{name}_last_error"]
        self._last_error.restype = ctypes.c_char_p
        self.operators = {operation.name: Operator(operation, self) for operation in operations}

    def function(self, name: str, *between: type[ctypes.c_void_p | ctypes.c_size_t]) -> Callable[..., int]:
        """Returns a C function that takes an operation's arguments first, and a stream last."""
        function = self.handle[f"{self.name}_{name}"]
        function.argtypes = (ctypes.c_char_p, *between, ctypes.c_void_p)
        return function

    def last_error(self) -> str:
        return str(self._last_error().decode(errors="replace"))

    def load_on(self, device: int) -> None:
        """Loads the kernels now, and not at the first call. Raises if they cannot run there."""
        if self.handle[f"{self.name}_init"](device):
            raise RuntimeError(self.last_error())
