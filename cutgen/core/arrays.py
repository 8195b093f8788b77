"""Wraps the few array operations that numpy and torch spell differently."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np

from cutgen.core.errors import MachineLacks, Refused

if TYPE_CHECKING:
    import torch

Array: TypeAlias = Union[np.ndarray, "torch.Tensor"]
Device: TypeAlias = "torch.device | str | int"

_NUMBERS = {
    "floats": ("float16", "bfloat16", "float32", "float64"),
    "integers": ("int", "uint"),
    "int32": ("int32", "uint32"),
    "float32": ("float32",),
    "uint8": ("uint8",),
    "e4m3": ("float8_e4m3fn", "uint8"),
    "e8m0": ("float8_e8m0fnu", "uint8"),
    "e2m1 pairs": ("float4_e2m1fn_x2", "uint8", "int8"),
}


def is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or bool(torch and isinstance(value, torch.Tensor))


def library(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def type_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def cast(array: Array, name: str) -> Array:
    """Returns a contiguous array of the named type."""
    if isinstance(array, np.ndarray):
        import ml_dtypes  # slow to load

        with np.errstate(over="ignore"):
            return np.ascontiguousarray(array, getattr(ml_dtypes, name, name))
    return array.detach().to(getattr(library(array), name)).contiguous()


def reinterpret(array: Array, name: str) -> Array:
    """Returns the same bytes as another type, which scales the last axis."""
    return cast(array, type_name(array)).view(getattr(library(array), name))


def to_device(array: Array, device: Device) -> "torch.Tensor":
    try:
        import torch
    except ImportError:
        raise MachineLacks("PyTorch is not installed (pip install torch).") from None
    if isinstance(array, np.ndarray):  # it goes as integers, since torch cannot read numpy's bfloat16
        array = torch.from_numpy(array.copy().view(f"int{8 * array.itemsize}")).view(getattr(torch, type_name(array)))
    return array.to(device=device)


def check(name: str, array: Array, holds: str, axes: int, beside: Array | None = None) -> None:
    """Refuses an array unless it `holds` that kind of number, and shares the library and device of `beside`."""
    if not is_array(array):
        raise Refused(f"{name} is a {type(array).__name__}. Pass a numpy array or a torch tensor.")
    if not type_name(array).startswith(_NUMBERS[holds]):
        raise Refused(f"{name} holds {type_name(array)}, and must hold {holds}.")
    if array.ndim != axes or 0 in array.shape:
        raise Refused(f"{name} has shape {tuple(array.shape)}, and must have {axes} axes, none of them empty.")
    if beside is not None and (library(array), array.device) != (library(beside), beside.device):
        raise Refused(f"{name} is not of the same library and device as the weight. Move them together.")


def check_shape(name: str, array: Array, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(array.shape) != shape:
        raise Refused(f"{name} has shape {tuple(array.shape)}, and must have {shape}: {meaning}.")


def indices(count: int, beside: Array) -> Array:
    return library(beside).arange(count, device=beside.device)


def looked_up(table: Array, indices: Array) -> Array:
    """Returns a table's entry for each index, on the indices' device. The table may be numpy's."""
    if isinstance(indices, np.ndarray):
        return np.take(table, indices)
    entries = library(indices).as_tensor(table, device=indices.device)
    return entries.index_select(0, cast(indices, "int32").reshape(-1)).reshape(indices.shape)


def padded(array: Array, rows: int, depth: int) -> Array:
    """Adds zeros until the last two axes are multiples of `rows` and `depth`."""
    *stack, n, k = array.shape
    if n % rows == 0 and k % depth == 0:
        return array
    larger = library(array).zeros((*stack, n + -n % rows, k + -k % depth), dtype=array.dtype, device=array.device)
    larger[..., :n, :k] = array
    return larger


def interleaved(parts: list[Array]) -> Array:
    """Returns a matrix that takes a column from each part in turn."""
    *others, width = parts[0].shape
    return library(parts[0]).stack(parts, -1).reshape(*others, width * len(parts))
