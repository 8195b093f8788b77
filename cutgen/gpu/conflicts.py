"""Runs the kernels of conflicts.cuh, and counts their shared-memory wavefronts with ncu or by the clock."""

import csv
import os
import pickle
import struct
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from cuda.bindings import driver

from cutgen.core.errors import KernelHung, MachineLacks, WrongResult
from cutgen.gpu.device import Buffer, Device, call, device_count, driver_version, get_device, synchronize
from cutgen.gpu.kernel import Module, Steps
from cutgen.gpu.worker import progress
from cutgen.jit.planner import Run
from cutgen.jit.toolchain import find_cuda_program

METRIC = "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum"

_OLDEST = (8, 0)  # m16n8k16 came with Ampere
_TIMED_WARPS, _REPEATS, _TRIES = 32, 1024, 3
_ALWAYS_FITS = 48 << 10
_TIMEOUT = 300


@dataclass(frozen=True)
class Probe:
    """One launch: its inputs, the output that it must give, and how many instructions read shared memory."""

    title: str
    entry: str
    threads: int
    smem_bytes: int
    tile: bytes
    extra: bytes
    expected: bytes
    instructions: int


def find_device() -> Device:
    devices = [get_device(ordinal) for ordinal in range(max(device_count(), 1))]
    if found := next((device for device in devices if device.capability >= _OLDEST), None):
        return found
    raise MachineLacks(f"--measure needs an Ampere GPU or a newer one, and this is an {devices[0].name}.")


def check_driver(nvcc_version: str) -> None:
    if int(nvcc_version.partition(".")[0]) > (major := driver_version()[0]):
        raise MachineLacks(f"The driver is older than nvcc {nvcc_version}. Point --nvcc at a CUDA {major} toolkit.")


def check_fits(device: Device, probes: Sequence[Probe]) -> None:
    if (largest := max(probe.smem_bytes for probe in probes)) <= _ALWAYS_FITS:
        return
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    if largest > (limit := call(driver.cuDeviceGetAttribute, attribute, device.handle)):
        raise MachineLacks(f"the tile has {largest:,} bytes, and a block on an {device.name} has {limit:,} at most.")


def _launch(module: Module, probe: Probe, threads: int, repeats: int) -> int:
    """Checks the result, and returns the cycles of the repeated reads."""
    sizes = len(probe.tile), len(probe.extra), len(probe.expected), 8
    with Buffer(sizes[0]) as tile, Buffer(sizes[1]) as extra, Buffer(sizes[2]) as out, Buffer(sizes[3]) as cycles:
        tile.upload(np.frombuffer(probe.tile, np.uint8))
        extra.upload(np.frombuffer(probe.extra, np.uint8))
        out.fill(0xFF)
        params = struct.pack("4PiI", tile.address, extra.address, out.address, cycles.address, repeats, 0)
        step = Run(probe.entry, (1, 1, 1), (threads, 1, 1), (1, 1, 1), probe.smem_bytes, False, params)
        Steps(module, [step], 0, 0).run()
        synchronize()
        if out.download().tobytes() != probe.expected:
            raise WrongResult(f"{probe.title} gave a wrong result.")
        return int.from_bytes(cycles.download().tobytes(), "little")


def check_results(cubin: bytes, probes: Sequence[Probe]) -> None:
    with find_device().current():
        module = Module(cubin)
        for probe in probes:
            progress(f"running {probe.title}")
            _launch(module, probe, probe.threads, 0)


def time_wavefronts(cubin: bytes, probes: Sequence[Probe]) -> list[float]:
    """Each probe's cycles for an instruction. The difference of two runs leaves out what starting and ending cost."""
    found = []
    with find_device().current():
        module = Module(cubin)
        for probe in probes:
            progress(f"timing {probe.title}")
            short, long = (
                min(_launch(module, probe, 32 * _TIMED_WARPS, repeats) for _ in range(_TRIES))
                for repeats in (_REPEATS, 2 * _REPEATS)
            )
            found.append((long - short) / (_REPEATS * _TIMED_WARPS))
    return found


def parse_counters(output: str, probes: Sequence[Probe]) -> list[float]:
    if "ERR_NVGPUCTRPERM" in output:
        raise MachineLacks("the driver keeps this GPU's counters for administrators (ERR_NVGPUCTRPERM).")
    rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    try:
        totals = [float(row["Metric Value"].replace(",", "")) for row in rows if row["Metric Name"] == METRIC]
        return [total / probe.instructions for total, probe in zip(totals, probes, strict=True)]
    except (KeyError, ValueError, AttributeError):
        errors = [line.removeprefix("==ERROR==").strip() for line in output.splitlines() if "==ERROR==" in line]
        raise MachineLacks(f"ncu read no counters: {errors[0] if errors else output.strip()[-300:]}") from None


def count_wavefronts(cubin: bytes, probes: Sequence[Probe]) -> list[float]:
    """Each probe's wavefronts for an instruction, from its one real launch. Leaves the clocks alone."""
    if not (ncu := find_cuda_program("ncu")):
        raise MachineLacks("Nsight Compute's ncu is not on PATH or under CUDA_HOME.")
    environment = {**os.environ, "LC_ALL": "C.UTF-8", "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    with TemporaryDirectory() as scratch:
        (job := Path(scratch, "job")).write_bytes(pickle.dumps((cubin, probes)))
        command = [str(ncu), "--clock-control", "none", "--cache-control", "none", "--csv", "--metrics", METRIC]
        command += [sys.executable, "-P", "-c", f"from {__name__} import run_job; run_job()", str(job)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT, env=environment)
        except subprocess.TimeoutExpired:
            raise KernelHung(f"ncu did not finish in {_TIMEOUT} s. Try --method timing.") from None
    return parse_counters(done.stdout + done.stderr, probes)


def run_job() -> None:
    check_results(*pickle.loads(Path(sys.argv[1]).read_bytes()))
