"""The few array operations that numpy and torch spell differently."""

import sys
from typing import Any

import numpy as np

from cutgen.core.errors import Refused

_NUMBERS = {
    "floats": ("float16", "bfloat16", "float32", "float64"),
    "integers": ("int", "uint"),
    "int32": ("int32", "uint32"),
}


def library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def type_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def cast(array: Any, name: str) -> Any:
    """A contiguous array of the named type."""
    if isinstance(array, np.ndarray):
        import ml_dtypes  # slow to load

        with np.errstate(over="ignore"):
            return np.ascontiguousarray(array, getattr(ml_dtypes, name, name))
    return array.detach().to(getattr(library(array), name)).contiguous()


def reinterpret(array: Any, name: str) -> Any:
    """The same bytes as another type, which scales the last axis."""
    return cast(array, type_of(array)).view(getattr(library(array), name))


def check(name: str, array: Any, holds: str, axes: int, beside: Any = None) -> None:
    """`holds` is floats, integers or int32. `beside` is an array whose library and device it must share."""
    torch = sys.modules.get("torch")
    if not (isinstance(array, np.ndarray) or (torch and isinstance(array, torch.Tensor))):
        raise Refused(f"{name} is a {type(array).__name__}. Pass a numpy array or a torch tensor.")
    if not type_of(array).startswith(_NUMBERS[holds]):
        raise Refused(f"{name} holds {type_of(array)}, and must hold {holds}.")
    if array.ndim != axes or 0 in array.shape:
        raise Refused(f"{name} has shape {tuple(array.shape)}, and must have {axes} axes, none of them empty.")
    if beside is not None and (library(array), array.device) != (library(beside), beside.device):
        raise Refused(f"{name} is not of the same library and device as the weight. Move them together.")


def check_shape(name: str, array: Any, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(array.shape) != shape:
        raise Refused(f"{name} has shape {tuple(array.shape)}, and must have {shape}: {meaning}.")


def indices(count: int, beside: Any) -> Any:
    return library(beside).arange(count, device=beside.device)


def pad_columns(matrix: Any, multiple: int) -> Any:
    """With zeros, up to a multiple."""
    xp, (rows, cols) = library(matrix), matrix.shape
    if cols % multiple == 0:
        return matrix
    return xp.concatenate([matrix, xp.zeros((rows, -cols % multiple), dtype=matrix.dtype, device=matrix.device)], 1)


def nibbles(words: Any) -> Any:
    """Each word of the last axis as its 8 nibbles, lowest first."""
    octets = reinterpret(words, "uint8")
    return library(words).stack([octets & 15, octets >> 4], -1).reshape(*words.shape[:-1], 8 * words.shape[-1])
