"""Runs the kernels of conflicts.cuh, and counts their shared-memory wavefronts with ncu or by the clock."""

import csv
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cutgen.core.errors import MachineLacks, WrongResult
from cutgen.gpu.device import Buffer, Device, attribute, device_count, driver_version, get_device, synchronize
from cutgen.gpu.kernel import Module, Steps, plain_run
from cutgen.gpu.ncu import run_under
from cutgen.gpu.worker import progress
from cutgen.jit.toolchain import find_cuda_program

METRIC = "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum"

_OLDEST = (8, 0)  # m16n8k16 came with Ampere
_TIMED_WARPS, _REPEATS, _TRIES = 32, 1024, 3
_WARP_THREADS, _ALWAYS_FITS = 32, 48 << 10


@dataclass(frozen=True)
class Probe:
    """Describes one launch: its inputs, the output that it must give, and how many instructions read shared memory."""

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
    if device := next((device for device in devices if device.capability >= _OLDEST), None):
        return device
    raise MachineLacks(f"--measure needs an Ampere GPU or a newer one, and this is an {devices[0].name}.")


def check_driver(nvcc_version: str) -> None:
    if int(nvcc_version.partition(".")[0]) > (major := driver_version()[0]):
        raise MachineLacks(f"The driver is older than nvcc {nvcc_version}. Point --nvcc at a CUDA {major} toolkit.")


def check_fits(device: Device, probes: Sequence[Probe]) -> None:
    if (largest := max(probe.smem_bytes for probe in probes)) <= _ALWAYS_FITS:
        return
    if largest > (limit := attribute(device.handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")):
        raise MachineLacks(f"the tile has {largest:,} bytes, and a block on an {device.name} has {limit:,} at most.")


def _launch(module: Module, probe: Probe, threads: int, repeats: int) -> int:
    """Checks the result, and returns the cycles of the repeated reads."""
    sizes = len(probe.tile), len(probe.extra), len(probe.expected), struct.calcsize("Q")
    with Buffer(sizes[0]) as tile, Buffer(sizes[1]) as extra, Buffer(sizes[2]) as out, Buffer(sizes[3]) as cycles:
        tile.upload(np.frombuffer(probe.tile, np.uint8))
        extra.upload(np.frombuffer(probe.extra, np.uint8))
        out.fill(0xFF)
        params = struct.pack("4PiI", tile.address, extra.address, out.address, cycles.address, repeats, 0)
        Steps(module, [plain_run(probe.entry, 1, threads, probe.smem_bytes, params)], 0, 0).run()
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
    """Returns each probe's cycles for an instruction. The difference of two runs leaves out the fixed costs."""
    cycles = []
    with find_device().current():
        module = Module(cubin)
        for probe in probes:
            progress(f"timing {probe.title}")
            short, long = (
                min(_launch(module, probe, _WARP_THREADS * _TIMED_WARPS, repeats) for _ in range(_TRIES))
                for repeats in (_REPEATS, 2 * _REPEATS)
            )
            cycles.append((long - short) / (_REPEATS * _TIMED_WARPS))
    return cycles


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
    """Returns each probe's wavefronts for an instruction, from ncu's count of its one real launch."""
    if not (ncu := find_cuda_program("ncu")):
        raise MachineLacks("Nsight Compute's ncu is not on PATH or under CUDA_HOME.")
    flags = ["--cache-control", "none", "--metrics", METRIC]
    return parse_counters(run_under(ncu, flags, check_results, cubin, probes, advice="Try --method timing."), probes)
