"""Calls a kernel's launch planner: the ctypes side of abi.h. Needs no GPU."""

import ctypes
import itertools
import os
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_float, c_int32, c_int64, c_ubyte, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache

from cutgen.core.errors import MachineLacks, Refused
from cutgen.core.signature import Signature, Tensor
from cutgen.core.spec import Launch, Problem

ABI_VERSION = 2
MAX_CLUSTER = 8
_REFUSED = 1
_CLEAR = 0
_RASTERS = {None: 0, "m": 1, "n": 2}
_loads = itertools.count()


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row", c_int64), ("col", c_int64), ("batch", c_int64), ("value", c_float))


class _Step(ctypes.Structure):
    _fields_ = (
        *(("kind", c_int32), ("pdl", c_int32), ("clear_offset", c_uint64), ("clear_bytes", c_uint64)),
        *(("entry", c_char * 32), ("grid", c_uint32 * 3), ("block", c_uint32 * 3), ("cluster", c_uint32 * 3)),
        *(("smem_bytes", c_uint32), ("param_bytes", c_uint64), ("params", c_ubyte * 2048)),
    )


class _Plan(ctypes.Structure):
    _fields_ = (
        *(("workspace", c_void_p), ("workspace_capacity", c_uint64), ("workspace_bytes", c_uint64)),
        *(("step_count", c_int32), ("tiles", c_int32), ("blocks", c_int32)),
        *(("message", c_char * 500), ("steps", _Step * 16)),
    )


class DeviceFacts(ctypes.Structure):
    """Tells a planner about the GPU."""

    _fields_ = (
        ("sm_count", c_int32),
        ("resident_clusters", c_int32 * (MAX_CLUSTER + 1)),
        ("encode_tensor_map", c_void_p),
    )


@dataclass(frozen=True)
class Clear:
    """This step of a plan zeroes part of the workspace."""

    offset: int
    size: int


@dataclass(frozen=True)
class Run:
    """This step of a plan launches one of the cubin's entry points."""

    entry: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    smem_bytes: int
    pdl: bool
    params: bytes


@dataclass(frozen=True)
class Plan:
    """With too small a workspace there are no steps, and `workspace_bytes` says how much is needed."""

    workspace_bytes: int
    steps: tuple[Clear | Run, ...]
    tiles: int
    blocks: int


def launch_fields(launch: Launch, constant_b: bool) -> tuple[int, ...]:
    """Returns the launch choices in the order and encoding of the C struct `cutgen_launch`."""
    return _RASTERS[launch.raster], launch.swizzle or 0, launch.split_k or 0, int(launch.pdl), int(constant_b)


class Planner:
    def __init__(self, library: bytes) -> None:
        handle = _load(library)
        info = (c_int32 * 4)()
        handle.cutgen_describe(info)
        self.version, self.threads, self.smem_bytes, self.stages = info
        if self.version > ABI_VERSION:
            raise Refused(f"this kernel's planner has interface {self.version}. Upgrade cutgen, or build it again.")
        self._make_plan = handle.cutgen_make_plan
        self._make_plan.argtypes = (c_void_p, c_void_p, POINTER(DeviceFacts), POINTER(_Plan))

    def plan(
        self,
        signature: Signature,
        problem: Problem,
        tensors: Sequence[Tensor],
        launch: Launch,
        device: DeviceFacts,
        workspace: tuple[int, int] = (0, 0),
        constant_b: bool = False,
    ) -> Plan:
        """Plans one call. `tensors` follow the signature's order, and `workspace` is an address and a size."""
        arguments = _arguments_type(len(signature.sizes), len(signature.arguments))(
            tuple(problem[size] for size in signature.sizes), tuple(tensors)
        )
        choices = (c_int32 * 5)(*launch_fields(launch, constant_b))
        plan = _Plan(*workspace)
        if self._make_plan(ctypes.byref(arguments), choices, device, plan) == _REFUSED:
            raise Refused(f"{plan.message.decode()}.")
        return Plan(plan.workspace_bytes, tuple(map(_step, plan.steps[: plan.step_count])), plan.tiles, plan.blocks)


def _step(step: _Step) -> Clear | Run:
    if step.kind == _CLEAR:
        return Clear(step.clear_offset, step.clear_bytes)
    geometry = tuple(step.grid), tuple(step.block), tuple(step.cluster)
    params = ctypes.string_at(step.params, step.param_bytes)
    return Run(step.entry.decode(), *geometry, step.smem_bytes, bool(step.pdl), params)


@cache
def _arguments_type(sizes: int, tensors: int) -> type[ctypes.Structure]:
    fields = (("sizes", c_int64 * sizes), ("tensors", _Tensor * tensors))
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


@cache
def _load(library: bytes) -> ctypes.CDLL:
    """Loads from memory, because dlopen remembers a path and would return the old planner of a rebuilt folder."""
    # A sweep loads more planners than a process may keep files open, so descriptors are reused. Each load spells its
    # number into the path, with separators that lead to the same folder.
    detour = f"{next(_loads):b}".replace("0", "/").replace("1", "/.")
    with os.fdopen(os.memfd_create("cutgen-planner"), "wb") as file:
        file.write(library)
        file.flush()
        try:
            return ctypes.CDLL(f"/proc/self/fd{detour}/{file.fileno()}")
        except OSError as error:
            raise MachineLacks(
                f"this kernel's planner does not load here ({error}). Build it on this machine."
            ) from error
