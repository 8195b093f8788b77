"""Measures what exporting costs: host time from C and PyTorch, the kernels' own time, and a whole decode step."""

import ctypes
import importlib
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

import cutgen
from benchmarks import decode_step
from benchmarks.autotuned import ROUNDS
from benchmarks.command import benchmark
from benchmarks.tables import header, reached, row
from cutgen import export
from cutgen.core.signature import Tensor
from cutgen.core.spec import Problem
from cutgen.gpu.bench import Timer
from cutgen.gpu.device import Graph, Stream, synchronize
from cutgen.gpu.kernel import LoadedKernel, Module, find_device_for
from cutgen.gpu.worker import Worker
from cutgen.gpu.workload import Workload
from cutgen.jit.artifact import CUBIN, Artifact
from cutgen.jit.planner import Run
from cutgen.jit.render import INCLUDE
from cutgen.jit.toolchain import find_host_compiler

NAME = "tuned_llama"
HOST_LAYER, HOST_M = "qkv_proj", 16
CALLS = 200  # few enough that the driver's queue never fills, so the host never waits for the GPU
HOST_ROUNDS = 101
BATCHES = (1, 16)


def _arguments(problem: Problem, tensors: Sequence[Tensor]) -> bytes:
    sizes = struct.pack("4q", *(problem[size] for size in ("m", "n", "k", "batch")))
    return sizes + b"".join(struct.pack("Qqqqf4x", *tensor) for tensor in tensors)


def c_function(library: Path, symbol: str) -> Any:
    function = ctypes.CDLL(str(library))[symbol]
    function.argtypes = (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    return function


def _function(scratch: Path, layer: str) -> Any:
    return c_function(scratch / NAME / f"lib{NAME}.so", f"{NAME}_{layer}")


def _host_times(loops: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Returns median microseconds, with the loops in alternation and the GPU idle at the start of each."""
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(HOST_ROUNDS):
        for name, loop in loops.items():
            synchronize()
            times[name].append(loop())
    if min(map(min, times.values())) < 0:
        raise cutgen.KernelFailed("a timed call failed.")
    return {name: 1e6 * statistics.median(own) for name, own in times.items()}


def _host_row(title: str, ours: float, baseline: str, theirs: float, floor: float, goal: float) -> bool:
    header("Call", "us", "Against", "us", "Ratio", "Floor", "Goal", "Reached")
    verdict = reached(-ours / theirs, -floor, -goal)
    row(title, f"{ours:.2f}", baseline, f"{theirs:.2f}", f"{ours / theirs:.2f}", floor, goal, verdict)
    return verdict != "NEITHER"


def c_host(tuned: Path, scratch: Path) -> bool:
    source, harness = Path(__file__).with_name("host_time.cpp"), scratch / "host_time.so"
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{INCLUDE}"]
    subprocess.run([find_host_compiler().path, *flags, source, "-ldl", "-o", harness], check=True)
    loops, pointer = ctypes.CDLL(str(harness)), ctypes.c_void_p
    loops.time_calls.restype = loops.time_launches.restype = ctypes.c_double
    layer, device = cutgen.Tuned.load(tuned)[HOST_LAYER], find_device_for("sm_90a")
    artifact, problem = layer.kernel_for(HOST_M).artifact, Problem.gemm(HOST_M, layer.n, layer.k)
    with device.current(), Workload(layer.spec, problem) as workload, Stream() as stream:
        (step,) = LoadedKernel(artifact, device).plan(problem, workload.tensors()).steps
        assert isinstance(step, Run)
        function = pointer(int(Module(artifact.files[CUBIN]).function(step.entry, step.smem_bytes)))
        geometry = (ctypes.c_uint32 * 4)(step.grid[0], step.block[0], step.cluster[0], step.smem_bytes)
        call = CALLS, _function(scratch, HOST_LAYER), _arguments(problem, workload.tensors()), pointer(stream.handle)
        bare = CALLS, function, geometry, step.pdl, step.params, pointer(stream.handle)
        times = _host_times(
            {
                "repeated": partial(loops.time_calls, *call, False),
                "unseen": partial(loops.time_calls, *call, True),
                "bare": partial(loops.time_launches, *bare),
            }
        )
        synchronize()
    is_met = _host_row("C, repeated", times["repeated"], "cuLaunchKernelEx", times["bare"], 1.5, 1.1)
    unseen = f"{times['unseen']:.2f}", "cuLaunchKernelEx", f"{times['bare']:.2f}"
    row("C, new arguments", *unseen, f"{times['unseen'] / times['bare']:.2f}", "", "", "")
    return is_met


def torch_host(tuned: Path, scratch: Path) -> bool:
    import torch

    sys.path.insert(0, str(scratch))
    ours, layer = getattr(importlib.import_module(NAME), HOST_LAYER), cutgen.Tuned.load(tuned)[HOST_LAYER]
    x, weight = (torch.randn(rows, layer.k, device="cuda", dtype=torch.bfloat16) for rows in (HOST_M, layer.n))
    torch.cuda.synchronize()
    wanted = (x.double() @ weight.double().T).bfloat16()
    torch.testing.assert_close(ours(x, weight), wanted, rtol=2**-7, atol=0.01)

    def loop(function: Any, second: Any) -> float:
        started = time.perf_counter()
        for _ in range(CALLS):
            function(x, second)
        return (time.perf_counter() - started) / CALLS

    times = _host_times({"ours": partial(loop, ours, weight), "mm": partial(loop, torch.mm, weight.T)})
    return _host_row("PyTorch, eager", times["ours"], "torch.mm", times["mm"], 2, 1)


def time_both(artifact: Artifact, problem: Problem, function: Any, rounds: int = ROUNDS) -> tuple[float, float]:
    """Returns a GEMM's seconds as `cutgen profile` launches it, and through a C function that gives the same bits."""
    device, name, m = find_device_for("sm_90a"), function.__name__, problem["m"]
    with device.current(), Timer(device, artifact.recipe.spec, problem) as timer:
        profiled, workload = timer.kernel(LoadedKernel(artifact, device)), timer.workload
        output, wanted = workload.buffers["out"], workload.buffers["out"].download()

        def record(count: int = timer.launches) -> None:
            for i in range(count):
                if function(_arguments(problem, workload.tensors(i)), None, 0, timer.stream.handle):
                    raise cutgen.KernelFailed(f"{name} failed at M = {m}.")

        output.fill(0)
        synchronize()
        record(1)
        synchronize()
        if (output.download() != wanted).any():
            raise cutgen.WrongResult(f"{name} gives other bits at M = {m}.")
        with Graph(timer.stream, record) as exported:
            times = timer.time({"profiled": profiled, "exported": exported.replay}, rounds)
    return times["profiled"], times["exported"]


def _exported_ratio(layer: cutgen.TunedLayer, m: int, function: Any) -> float:
    profiled, exported = time_both(layer.kernel_for(m).artifact, Problem.gemm(m, layer.n, layer.k), function)
    return profiled / exported


def kernels(tuned: Path, scratch: Path) -> bool:
    sizes, ratios = (1, 16, 256, 4096), []
    header("Layer", *map(str, sizes))
    for name, layer in cutgen.Tuned.load(tuned).items():
        ratios += [_exported_ratio(layer, m, _function(scratch, name)) for m in sizes]
        row(name, *(f"{ratio:.3f}" for ratio in ratios[-len(sizes) :]))
    mean = statistics.geometric_mean(ratios)
    header("Exported against profiled", "Lowest", "Floor", "Goal", "Reached")
    row(f"{mean:.3f}", f"{min(ratios):.3f}", 0.98, "1.00", verdict := reached(mean, 0.98, 1))
    return verdict != "NEITHER"


def decode(tuned: Path, scratch: Path) -> bool:
    """Each batch size compiles in its own process, and they are timed one after the other."""
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        workers = {batch: stack.enter_context(Worker(timeout=600)) for batch in BATCHES}
        list(pool.map(lambda batch: workers[batch].call(decode_step.prepare, tuned, batch), BATCHES))
        times = {batch: worker.call(decode_step.time_steps, ROUNDS) for batch, worker in workers.items()}
    header("Batch", "Stock, ms", "Merged weights, ms", "Patched, ms", "Ratio", "Floor", "Goal", "Reached")
    verdicts = []
    for batch, own in times.items():
        stock, merged = (own[name] / own["patched"] for name in ("stock", "merged"))
        verdicts.append(reached(stock, 1.02, 1.15))
        milliseconds = (f"{own[name] * 1e3:.3f}" for name in ("stock", "merged", "patched"))
        row(batch, *milliseconds, f"{stock:.3f} ({merged:.3f})", 1.02, 1.15, verdicts[-1])
    click.echo("\nIn brackets: where cuBLAS also gets Q, K and V, and gate and up, as one weight.")
    return "NEITHER" not in verdicts


PARTS = {"c-host": c_host, "torch-host": torch_host, "kernels": kernels, "decode": decode}


@benchmark
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--tuned", type=click.Path(path_type=Path), default="generated/benchmark/tuned", help="Of Llama-3.1-8B.")
def main(parts: tuple[str, ...], tuned: Path) -> bool:
    """Run PARTS, by default all, on the folder from `benchmarks.tuning tune --model llama-3.1-8b`."""
    click.echo((device := find_device_for("sm_90a")).name)
    with TemporaryDirectory() as scratch, device.current():
        export.to_torch(tuned, NAME, scratch)
        met = [PARTS[part](tuned, Path(scratch)) for part in parts or PARTS]
    return all(met)


if __name__ == "__main__":
    main()
