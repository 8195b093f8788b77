"""Reads other libraries' arrays, and borrows their allocators and streams."""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.gpu.device import Buffer, StreamMemory, get_device, synchronize


class Form(NamedTuple):
    """Holds all of an array but its address. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: object  # the library's own, which prints as its name
    device: int


def _element_strides(name: str, array: Any) -> tuple[int, ...]:
    if any(stride % array.itemsize for stride in array.strides):
        raise Refused(f"{name}'s strides are not whole elements. Pass a contiguous copy.")
    return tuple(stride // array.itemsize for stride in array.strides)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("device", ctypes.c_int32)),
        *(("ndim", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64))),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DLPACK_FP8 = {10: "float8_e4m3fn", 12: "float8_e5m2"}
_DLPACK_GPU = (2, 13)  # device memory, managed memory


class DLPack:
    """Reads any GPU array. It has no allocator or stream to borrow, so the caller gives `out` and `stream`."""

    def read(self, name: str, array: Any, stream: int | None) -> tuple[int, Form]:
        if not hasattr(array, "__dlpack__"):
            raise Refused(f"{name} is a {type(array).__name__}, not an array.")
        if array.__dlpack_device__()[0] not in _DLPACK_GPU:
            raise Refused(f"{name} is not on a GPU. Move it there, or pass only numpy arrays.")
        stream = self.stream(array.__dlpack_device__()[1]) if stream is None else stream
        capsule = array.__dlpack__(stream=stream or 1)  # DLPack numbers the default stream 1
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
        packed = tuple(int(np.prod(shape[i + 1 :])) for i in range(len(shape)))
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed
        dtype = _DLPACK_FP8.get(tensor.code) or f"{_DLPACK_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
        return tensor.data + tensor.byte_offset, Form(shape, strides, dtype, tensor.device)

    def stream(self, device: int) -> int:
        raise Refused("for arrays that are not torch's, CuPy's or numpy's, pass out= and stream=.")

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        raise Refused("for arrays that are not torch's, CuPy's or numpy's, pass out= and stream=.")

    def workspace(self, size: int, device: int, stream: int) -> tuple[int, object]:
        """Returns an address, and an object that frees it in stream order once dropped."""
        memory = StreamMemory(get_device(device), size, stream)
        return memory.address, memory


class Torch(DLPack):
    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch

    def read(self, name: str, array: Any, stream: int | None) -> tuple[int, Form]:
        if not (isinstance(array, self._torch.Tensor) and array.is_cuda):
            return super().read(name, array, stream)
        if array.layout is not self._torch.strided or array.is_neg():
            raise Refused(f"{name} is sparse or a lazy negation. Pass a plain dense tensor.")
        return array.data_ptr(), Form(array.shape, array.stride(), array.dtype, array.get_device())

    def stream(self, device: int) -> int:
        return int(self._torch._C._cuda_getCurrentRawStream(device))

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        torch = self._torch
        if stream == self.stream(device):
            return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
        # The caching allocator orders reuse only within the stream that allocated.
        other = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        with torch.cuda.stream(other):
            return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)

    def workspace(self, size: int, device: int, stream: int) -> tuple[int, object]:
        memory = self.empty((size,), (1,), "uint8", device, stream)
        return memory.data_ptr(), memory


class CuPy(DLPack):
    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy

    def read(self, name: str, array: Any, stream: int | None) -> tuple[int, Form]:
        if not isinstance(array, self._cupy.ndarray):
            return super().read(name, array, stream)
        return array.data.ptr, Form(array.shape, _element_strides(name, array), array.dtype, array.device.id)

    def stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def _allocate(self, size: int, device: int, stream: int) -> Any:
        cuda = self._cupy.cuda
        with cuda.Device(device):
            if stream == self.stream(device):
                return cuda.alloc(size)
            with cuda.ExternalStream(stream, device):
                return cuda.alloc(size)

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        kind = _numpy_dtype(dtype)
        memory = self._allocate(int(np.prod(shape)) * kind.itemsize, device, stream)
        with self._cupy.cuda.Device(device):
            return self._cupy.ndarray(shape, kind, memory, tuple(stride * kind.itemsize for stride in strides))

    def workspace(self, size: int, device: int, stream: int) -> tuple[int, object]:
        memory = self._allocate(size, device, stream)
        return memory.ptr, memory


def _numpy_dtype(array_name: str) -> Any:
    return next(dtype.numpy for dtype in DTYPES.values() if dtype.array_name == array_name)


def library_of(array: object) -> DLPack:
    """Returns the adapter for an array's library. It looks only at libraries that the caller has imported."""
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return Torch(torch)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return CuPy(cupy)
    return DLPack()


class HostCopies(DLPack, ExitStack):
    """Copies numpy arrays to one GPU for the length of a call, in whatever order the kernel wants."""

    def __init__(self, device: int, row_major: dict[str, bool], outputs: Sequence[str] = ("out",)) -> None:
        super().__init__()
        self._device, self._row_major, self._outputs = device, row_major, outputs
        self._copies: dict[str, tuple[np.ndarray, Buffer]] = {}
        self.enter_context(get_device(device).current())

    def read(self, name: str, array: Any, stream: int | None) -> tuple[int, Form]:
        if not isinstance(array, np.ndarray):
            raise Refused(f"{name} is a {type(array).__name__}, but the first array is numpy's. Pass one kind.")
        if name in self._outputs and not array.flags.writeable:
            raise Refused(f"{name} is read-only.")
        flip = 2 <= array.ndim <= 3 and not self._row_major[name]
        packed = np.array(array.mT if flip else array, order="C", copy=True if name in self._outputs else None)
        buffer = self.enter_context(Buffer(packed.nbytes))
        buffer.upload(packed)
        self._copies[name] = packed, buffer
        view = packed.mT if flip else packed
        return buffer.address, Form(view.shape, _element_strides(name, view), view.dtype, self._device)

    def stream(self, device: int) -> int:
        return 0

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        return np.empty(shape, _numpy_dtype(dtype))

    def workspace(self, size: int, device: int, stream: int) -> tuple[int, object]:
        return self.enter_context(Buffer(size)).address, None

    def copy_back(self, out: np.ndarray, name: str = "out") -> None:
        synchronize()
        packed, buffer = self._copies[name]
        result = buffer.download().view(packed.dtype).reshape(packed.shape)
        out[...] = result.mT if 2 <= result.ndim <= 3 and not self._row_major[name] else result
