"""Times the fp32 kernel and the exported `solve` against cuBLAS, and prints Markdown tables."""

import ctypes
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import click

import cutgen
from benchmarks.command import benchmark, compile_only_flag
from benchmarks.tables import header, reached, row
from cutgen.core.detection import default_arch
from cutgen.core.options import show
from cutgen.core.signature import Tensor
from cutgen.core.spec import Problem
from cutgen.export import leetgpu
from cutgen.families import family
from cutgen.gpu.bench import Timer
from cutgen.gpu.device import Device, get_device
from cutgen.gpu.kernel import find_device_for
from cutgen.gpu.ladder import time_together
from cutgen.gpu.worker import Worker
from cutgen.jit.planner import Plan
from cutgen.jit.toolchain import find_toolchain, toolkit_root

CUBE = (4096, 4096, 4096)
FLOORS_AND_GOALS = {"fp32": (0.80, 1.00), "solve": (0.35, 0.60)}  # at CUBE, on Hopper

FP32 = [(layout, CUBE) for layout in ("rcr", "rrr", "crr", "ccr")] + [
    ("rcr", shape)
    for shape in ((2048,) * 3, (1024,) * 3, (512,) * 3, (4095, 4097, 4093), *((m, 4096, 4096) for m in (256, 16, 1)))
]
SOLVE = [CUBE, (2048,) * 3, (1024,) * 3, (4095, 4097, 4093)]

# `solve` itself takes no stream, and a Timer captures one.
_ON_STREAM = """
extern "C" void solve_on(cudaStream_t stream, half* a, half* b, half* c, int m, int n, int k) {
  run({a, b, c, m, n, k, 1, 0}, stream);
}
"""


class Solve:
    """Wraps the compiled file in as much of a LoadedKernel as a Timer uses."""

    def __init__(self, library: Path) -> None:
        self._call = ctypes.CDLL(str(library)).solve_on
        self._call.argtypes = (*[ctypes.c_void_p] * 4, *[ctypes.c_int] * 3)

    def plan(self, problem: Problem, tensors: list[Tensor], *_: object, **__: object) -> Plan:
        self._arguments = *(tensor.address for tensor in tensors), *(problem[size] for size in "mnk")
        return Plan(0, (), 0, 0)

    def bind(self, plan: Plan, workspace: int, stream: int) -> SimpleNamespace:
        arguments = self._arguments
        return SimpleNamespace(run=lambda: self._call(stream, *arguments))


def compile_solve(device: Device, folder: Path) -> Path:
    toolchain, source, library = find_toolchain(), folder / "solve.cu", folder / "solve.so"
    source.write_text(leetgpu.source() + _ON_STREAM)
    flags = ["-O3", f"-arch={device.chip}", "-shared", "-Xcompiler=-fPIC", f"-L{toolkit_root(toolchain.nvcc)}/lib"]
    subprocess.run([toolchain.nvcc.path, "-ccbin", toolchain.host.path, *flags, source, "-o", library], check=True)
    return library


def time_solve(library: Path, problem: Problem, ordinal: int) -> tuple[float, float]:
    """Returns our seconds and cuBLAS's. It runs in the GPU worker, and checks the result first."""
    device, spec = get_device(ordinal), family("gemm").make_spec({"dtype": "fp16", "layout": "rrr"})
    kernel: Any = Solve(library)
    with device.current(), Timer(device, spec, problem) as timer:
        times = timer.time({"solve": timer.kernel(kernel), **timer.baselines()})
    return times.pop("solve"), min(times.values())


def _report(name: str, layout: str, shape: tuple[int, ...], ours: float, theirs: float) -> float:
    tera = family("gemm").flops(Problem.gemm(*shape)) / 1e12
    figures = f"{ours * 1e6:.1f}", f"{tera / ours:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.3f}"
    row(name, layout, show(shape), *figures)
    return theirs / ours


@benchmark
@compile_only_flag
def main(compile_only: bool) -> bool:
    """Time true fp32 and `solve` against cuBLAS. Nothing is tuned: each fp32 kernel is what `build` picks."""
    device = None if compile_only else find_device_for(default_arch().name)
    built = [cutgen.build(dtype="fp32", layout=layout, shape=shape, verify=False).artifact for layout, shape in FP32]
    if not device:
        return True
    click.echo(device.name)
    header("Kernel", "Layout", "Shape", "cutgen, us", "TFLOP/s", "cuBLAS, us", "Ratio")
    ratios: dict[tuple[str, tuple[int, ...]], list[float]] = {}
    with Worker() as worker, TemporaryDirectory() as folder:
        for (layout, shape), artifact in zip(FP32, built, strict=True):
            timings = worker.call(time_together, {"": artifact}, Problem.gemm(*shape), True, device.ordinal)
            if not timings.baseline_seconds:
                raise cutgen.MachineLacks(f"there is no cuBLAS to compare with: {timings.why_no_baseline}")
            name = f"fp32, {show(artifact.recipe.config.tile)}"
            ratio = _report(name, layout, shape, timings.seconds[""], timings.baseline_seconds)
            ratios.setdefault(("fp32", shape), []).append(ratio)
        library = compile_solve(device, Path(folder))
        for shape in SOLVE:
            times = worker.call(time_solve, library, Problem.gemm(*shape), device.ordinal)
            ratios["solve", shape] = [_report("solve", "rrr", shape, *times)]
    header("Work", "Lowest ratio at 4096x4096x4096", "Floor", "Goal", "Reached")
    for name, (floor, goal) in FLOORS_AND_GOALS.items():
        lowest = min(ratios[name, CUBE])
        row(name, f"{lowest:.3f}", f"{floor:.2f}", f"{goal:.2f}", reached(lowest, floor, goal))
    return all(min(ratios[name, CUBE]) >= floor for name, (floor, _) in FLOORS_AND_GOALS.items())


if __name__ == "__main__":
    from benchmarks import ladder  # the worker finds time_solve by this name, and not in __main__

    ladder.main()
