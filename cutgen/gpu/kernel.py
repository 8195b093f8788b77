"""Loads an Artifact on a device, and carries out its planner's steps."""

import ctypes
from collections.abc import Sequence
from copy import copy
from functools import cache
from typing import Any

from cuda.bindings import driver

from cutgen.core.arch import AMPERE, ARCHS, HOPPER, arch_for, smem_limit
from cutgen.core.errors import MachineLacks
from cutgen.core.signature import Tensor
from cutgen.core.spec import Launch, Problem
from cutgen.families import family
from cutgen.gpu.device import Device, call, device_count, driver_library, driver_version, get_device, outside_capture
from cutgen.jit.artifact import CUBIN, PLANNER, PTX, Artifact
from cutgen.jit.compiler import MAIN_ENTRY
from cutgen.jit.planner import MAX_CLUSTER, Clear, DeviceFacts, Plan, Planner, Run

Workspace = tuple[int, int]  # an address and a size
ANY_WORKSPACE = 256, 1 << 62  # always suffices, for a plan that is only read


def check_runs_on(device: Device, arch: str, nvcc_version: str, smem_bytes: int = 0) -> str:
    """Returns what the GPU runs of such a kernel: its cubin, or its PTX."""
    chip, own = ARCHS[arch], arch_for(device.capability)
    gpu = f"GPU {device.ordinal} is an {device.name} ({device.chip})"
    fix = f"Build with --arch {own.name}." if own else f"cutgen needs {AMPERE.name} or newer."
    if not (code := chip.code_for(device.capability)):
        chips = f"{chip.chips} and later chips" if chip.portable else chip.chips
        raise MachineLacks(f"A kernel built for {arch} runs only on {chips}, and {gpu}. {fix}")
    if (limit := smem_limit(device.capability)) and smem_bytes > limit:
        raise MachineLacks(f"This kernel needs {smem_bytes:,} bytes of shared memory, and {gpu}, with {limit:,}. {fix}")
    # A cubin runs on any driver of its own major version or a later one. PTX needs the minor version too.
    needed, (major, minor) = tuple(map(int, nvcc_version.split(".")[: 2 if code == "PTX" else 1])), driver_version()
    if needed > (major, minor):
        older = f"{major}.{minor}" if code == "PTX" else major
        raise MachineLacks(
            f"The driver supports CUDA {major}.{minor}, which is older than the toolkit, {nvcc_version}. "
            f"Upgrade the driver, or build with --nvcc pointing at a CUDA {older} toolkit."
        )
    return code


def find_device(artifact: Artifact) -> Device:
    return find_devices_for(artifact.recipe.config.arch, artifact.toolchain["nvcc"], artifact.report.smem_bytes)[0]


def find_device_for(arch: str, nvcc_version: str = "0") -> Device:
    return find_devices_for(arch, nvcc_version)[0]


def find_devices_for(arch: str, nvcc_version: str = "0", smem_bytes: int = 0) -> list[Device]:
    """Returns the GPUs that can run such a kernel, preferring its own chip. If none can, raises the reason."""
    usable, reasons = [], []
    for ordinal in range(max(device_count(), 1)):
        try:
            check_runs_on(get_device(ordinal), arch, nvcc_version, smem_bytes)
            usable.append(get_device(ordinal))
        except MachineLacks as error:
            reasons.append(error)
    if not usable:
        raise reasons[0]
    return [device for device in usable if device.capability == ARCHS[arch].capability] or usable


def plain_run(entry: str, blocks: int, threads: int, smem_bytes: int, params: bytes) -> Run:
    """Returns a one-dimensional launch with no cluster and no PDL."""
    return Run(entry, (blocks, 1, 1), (threads, 1, 1), (1, 1, 1), smem_bytes, False, params)


def _launch_config(step: Run, always_cluster: bool = False) -> driver.CUlaunchConfig:
    attributes = []
    if always_cluster or step.cluster != (1, 1, 1):
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attributes[-1].value.clusterDim
        size.x, size.y, size.z = step.cluster
    if step.pdl:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = step.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = step.block
    config.sharedMemBytes = step.smem_bytes
    if attributes:
        config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


class Module:
    """Loads a cubin or PTX in the current context, for the life of the process."""

    def __init__(self, image: bytes) -> None:
        with outside_capture():
            self._handle = call(driver.cuModuleLoadData, image + b"\0")
        self._functions: dict[str, driver.CUfunction] = {}

    def function(self, name: str, smem_bytes: int = 0, prefers_smem: bool = False) -> driver.CUfunction:
        """Returns an entry point. The first call sets its limit on shared memory, and whether L1 gives way to it."""
        if name not in self._functions:
            with outside_capture():
                function = call(driver.cuModuleGetFunction, self._handle, name.encode())
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(driver.cuFuncSetAttribute, function, limit, smem_bytes)
                if prefers_smem:
                    carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                    call(driver.cuFuncSetAttribute, function, carveout, 100)
            self._functions[name] = function
        return self._functions[name]


class Steps:
    """Binds planned steps to a stream, ready to be queued any number of times."""

    def __init__(self, module: Module, steps: Sequence[Clear | Run], workspace: int, stream: int) -> None:
        self._calls: list[tuple[Any, ...]] = []
        self._alive: list[object] = []
        for step in steps:
            if isinstance(step, Clear):
                self._calls.append((driver.cuMemsetD8Async, workspace + step.offset, 0, step.size, stream))
                continue
            config = _launch_config(step)
            config.hStream = driver.CUstream(stream)
            params = ctypes.create_string_buffer(step.params)
            pointers = (ctypes.c_void_p * 1)(ctypes.addressof(params))
            self._alive += [params, pointers]
            function = module.function(step.entry, step.smem_bytes)
            self._calls.append((driver.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0))

    def run(self) -> None:
        for queued in self._calls:
            call(*queued)


class LoadedKernel:
    """Loads an Artifact on one device. Its methods need that device to be current."""

    def __init__(self, artifact: Artifact, device: Device) -> None:
        arch = artifact.recipe.config.arch
        code = check_runs_on(device, arch, artifact.toolchain["nvcc"], artifact.report.smem_bytes)
        # What really runs, for whoever reports a result.
        self.code = f"{arch} PTX, compiled by the driver for {device.chip}" if code == "PTX" else f"{arch} {code}"
        self.artifact, self.device = artifact, device
        self.constant_b = artifact.recipe.spec.constant_b
        self.signature = family(artifact.recipe.spec.family).signature(artifact.recipe.spec)
        self.on_own_chip = device.capability == ARCHS[arch].capability
        image = artifact.files[PTX if code == "PTX" else CUBIN]
        self._planner, self._module, self._facts = _load(artifact.files[PLANNER], image, device)

    def plan(
        self, problem: Problem, tensors: Sequence[Tensor], workspace: Workspace = (0, 0), launch: Launch | None = None
    ) -> Plan:
        launch = launch or self.artifact.recipe.launch
        return self._planner.plan(self.signature, problem, tensors, launch, self._facts, workspace, self.constant_b)

    def under_each_promise(self) -> list["LoadedKernel"]:
        """Returns this kernel, and if its planner lets a caller choose, the same with the opposite `constant_b`."""
        other = copy(self)
        other.constant_b = not self.constant_b
        return [self, other] if self.artifact.report.takes_promise else [self]

    def bind(self, plan: Plan, workspace: int, stream: int) -> Steps:
        return Steps(self._module, plan.steps, workspace, stream)


@cache
def _load(planner_library: bytes, image: bytes, device: Device) -> tuple[Planner, Module, DeviceFacts]:
    planner = Planner(planner_library)
    facts = DeviceFacts(device.sm_count)
    facts.encode_tensor_map = ctypes.cast(driver_library().cuTensorMapEncodeTiled, ctypes.c_void_p).value
    with device.current():
        module = Module(image)
        function = module.function(MAIN_ENTRY, planner.smem_bytes)
        if device.capability < HOPPER.capability:  # no clusters, but a lone block counts as one
            occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            blocks = call(occupancy, function, planner.threads, planner.smem_bytes)
            facts.resident_clusters[1] = blocks * device.sm_count
            return planner, module, facts
        for size in range(1, MAX_CLUSTER + 1):
            probe = Run(MAIN_ENTRY, (size, 1, 1), (planner.threads, 1, 1), (size, 1, 1), planner.smem_bytes, False, b"")
            status, count = driver.cuOccupancyMaxActiveClusters(function, _launch_config(probe, always_cluster=True))
            facts.resident_clusters[size] = 0 if status else count
    return planner, module, facts
