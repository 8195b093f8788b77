"""Wraps the CUDA driver's devices, memory, streams and graphs."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from cuda.bindings import driver

from cutgen.core.errors import KernelFailed, MachineLacks

_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "The GPU is out of memory. Free some, or use a smaller --shape.",
    "CUDA_ERROR_NO_DEVICE": "The driver sees no GPU. Check CUDA_VISIBLE_DEVICES, or a container's --gpus.",
    "CUDA_ERROR_INVALID_DEVICE": "There is no GPU with that number.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The driver's library and kernel module differ. Reboot to finish the upgrade.",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "The driver cannot compile PTX: libnvidia-ptxjitcompiler is missing.",
    "CUDA_ERROR_STUB_LIBRARY": "A toolkit's stub of libcuda was loaded. Take its stubs folder off LD_LIBRARY_PATH.",
}


def call(function: Callable[..., Any], *args: object) -> Any:
    """Calls the driver, and returns its one result or raises."""
    status, *results = function(*args)
    if status:
        if status.name in _ADVICE or function is driver.cuInit:
            raise MachineLacks(_ADVICE.get(status.name, f"The driver did not start: {status.name}."))
        raise KernelFailed(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None


@cache
def driver_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise MachineLacks("No NVIDIA driver is installed (libcuda.so.1 was not found).") from None


@cache
def driver_version() -> tuple[int, int]:
    """Returns the newest CUDA version that the driver supports."""
    driver_library()
    version = call(driver.cuDriverGetVersion)
    return version // 1000, version % 1000 // 10


def device_count() -> int:
    driver_library()
    call(driver.cuInit, 0)
    return int(call(driver.cuDeviceGetCount))


def attribute(device: driver.CUdevice, name: str) -> int:
    key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(driver.cuDeviceGetAttribute, key, device))


@dataclass(frozen=True)
class Device:
    ordinal: int
    name: str
    capability: tuple[int, int]
    sm_count: int
    handle: driver.CUdevice = field(compare=False, repr=False)

    @property
    def chip(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def top_clock(self) -> float:
        """Returns the highest clock, in hertz."""
        return 1e3 * attribute(self.handle, "CLOCK_RATE")

    @property
    def uuid(self) -> str:
        return bytes(call(driver.cuDeviceGetUuid, self.handle).bytes).hex()

    @cached_property
    def context(self) -> driver.CUcontext:
        """Returns the primary context, which the frameworks use too."""
        return call(driver.cuDevicePrimaryCtxRetain, self.handle)

    def current(self) -> "_Current":
        return _Current(self.context)


class _Current:
    def __init__(self, context: driver.CUcontext) -> None:
        self._context = context

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()


@cache
def get_device(ordinal: int = 0) -> Device:
    if ordinal >= (count := device_count()):
        raise MachineLacks(f"There is no GPU {ordinal}: the driver sees {count}.")
    handle = call(driver.cuDeviceGet, ordinal)
    major, minor = (attribute(handle, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    name = call(driver.cuDeviceGetName, 256, handle).split(b"\0")[0].decode().strip()
    return Device(ordinal, name, (major, minor), attribute(handle, "MULTIPROCESSOR_COUNT"), handle)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allows set-up calls, such as loading a module, while a graph is being captured."""
    before = call(driver.cuThreadExchangeStreamCaptureMode, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(before)


def synchronize() -> None:
    call(driver.cuCtxSynchronize)


def captured_nodes(stream: int) -> int:
    """Returns how many launches and copies the graph that this stream is capturing has so far."""
    graph = driver.cuStreamGetCaptureInfo(stream)[3]
    return int(driver.cuGraphGetNodes(graph)[2])


def clear(address: int, size: int, stream: int) -> None:
    if size:
        call(driver.cuMemsetD8Async, address, 0, size, stream)


def _seconds_between(start: int, end: int) -> float:
    """Calls the driver's library itself, since cuda-python 13 asks for a later form that drivers before 12.8 lack."""
    milliseconds = ctypes.c_float()
    events = ctypes.c_void_p(start), ctypes.c_void_p(end)
    if status := driver_library().cuEventElapsedTime(ctypes.byref(milliseconds), *events):
        raise KernelFailed(f"cuEventElapsedTime failed with {driver.CUresult(status).name}.")
    return milliseconds.value / 1e3


class _Resource:
    """Is released on leaving a `with`. Errors then are ignored, because after a fault every call fails."""

    def __enter__(self) -> Self:
        return self


class Buffer(_Resource):
    """Owns device memory in the current context. Its copies go through the default stream."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = int(call(driver.cuMemAlloc, max(size, 1)))

    def __exit__(self, *_: object) -> None:
        driver.cuMemFree(self.address)

    def upload(self, array: np.ndarray, offset: int = 0) -> None:
        if array.nbytes:
            call(driver.cuMemcpyHtoD, self.address + offset, array.ctypes.data, array.nbytes)

    def download(self, offset: int = 0, size: int | None = None) -> np.ndarray:
        host = np.empty(self.size - offset if size is None else size, np.uint8)
        if host.size:
            call(driver.cuMemcpyDtoH, host.ctypes.data, self.address + offset, host.size)
        return host

    def fill(self, byte: int) -> None:
        if self.size:
            call(driver.cuMemsetD8, self.address, byte, self.size)

    def repeat(self, pattern: np.ndarray) -> None:
        """Fills the buffer with copies of a host array, doubling them on the device."""
        self.upload(pattern[: self.size // pattern.itemsize])
        done = pattern.nbytes
        while done < self.size:
            call(driver.cuMemcpyDtoD, self.address + done, self.address, min(done, self.size - done))
            done *= 2

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 3}


class StreamMemory:
    """Owns device memory that is allocated in a stream's order, and freed in it once this object is dropped."""

    def __init__(self, device: Device, size: int, stream: int) -> None:
        with device.current():
            self.address = int(call(driver.cuMemAllocAsync, size, stream))
        weakref.finalize(self, _free_in_order, device, self.address, stream)


def _free_in_order(device: Device, address: int, stream: int) -> None:
    with device.current():
        driver.cuMemFreeAsync(address, stream)


class Stream(_Resource):
    def __init__(self) -> None:
        self.handle = int(call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def __exit__(self, *_: object) -> None:
        driver.cuStreamDestroy(self.handle)

    def time(self, actions: Sequence[Callable[[], object]]) -> list[float]:
        """Queues the actions back to back, so that the GPU never idles, and returns each one's seconds."""
        events = [call(driver.cuEventCreate, 0) for _ in range(len(actions) + 1)]
        try:
            call(driver.cuEventRecord, events[0], self.handle)
            for action, end in zip(actions, events[1:], strict=True):
                action()
                call(driver.cuEventRecord, end, self.handle)
            call(driver.cuEventSynchronize, events[-1])
            return [_seconds_between(int(start), int(end)) for start, end in pairwise(events)]
        finally:
            for event in events:
                driver.cuEventDestroy(event)


class Graph(_Resource):
    """Captures whatever `record` launches on the stream, for replay."""

    def __init__(self, stream: Stream, record: Callable[[], object]) -> None:
        self._stream = stream.handle
        call(driver.cuStreamBeginCapture, self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            record()
        finally:
            graph = call(driver.cuStreamEndCapture, self._stream)
        self._executable = call(driver.cuGraphInstantiate, graph, 0)
        driver.cuGraphDestroy(graph)

    def replay(self) -> None:
        call(driver.cuGraphLaunch, self._executable, self._stream)

    def __exit__(self, *_: object) -> None:
        driver.cuGraphExecDestroy(self._executable)
