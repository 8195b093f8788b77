"""Times kernels that were built as standalone projects, against the same kernels under `cutgen profile`."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import cutgen
from benchmarks.command import benchmark, compile_only_flag
from benchmarks.exports import c_function, time_both
from benchmarks.tables import Target, header, row
from cutgen.core.options import KernelOptions
from cutgen.export import standalone
from cutgen.jit.artifact import Artifact
from cutgen.jit.toolchain import find_toolchain

KERNELS: dict[str, KernelOptions] = {
    "bias_gelu": {"shape": "4096x3072x768", "epilogue": "gelu(acc + bias)"},
    "decode_swiglu": {"shape": "16x28672x4096", "activation": "swiglu", "constant_b": True},
}
TARGET = Target(0.99, 1.00)
ROUNDS = 201  # so that the median's noise is well inside the floor's one per cent


def _run(*command: str | Path, **environment: str) -> str:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise cutgen.KernelFailed(f"{command[0]} failed: {done.stderr.strip()[-1000:]}")
    return done.stdout


def _build(name: str, folder: Path) -> Artifact:
    """Builds a project with its own script, and returns the same kernel as cutgen builds it."""
    tools, artifact = find_toolchain(), cutgen.build(name=name, verify=False, **KERNELS[name]).artifact
    standalone.destination(folder).write(standalone.Project.of(artifact.recipe, name).files())
    _run("sh", folder / standalone.SCRIPT, tools.cutlass.path, NVCC=str(tools.nvcc.path), CXX=str(tools.host.path))
    _run(tools.host.path, "-shared", folder / "build/launch.o", "-ldl", "-lpthread", "-o", folder / "build/shared.so")
    return artifact


@benchmark
@compile_only_flag
def main(compile_only: bool) -> bool:
    """Time standalone kernels against `cutgen profile`.

    The speed-up comes from replays that alternate in one process. A project's `main` runs apart, so it is only shown.
    """
    with TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        folders = [Path(scratch, name) for name in KERNELS]
        artifacts = list(pool.map(_build, KERNELS, folders))
        if compile_only:
            return True
        header("Kernel", "Its main, us", "Standalone, us", "cutgen, us", "Speed-up", "Floor", "Goal", "Reached")
        ratios = []
        for artifact, folder in zip(artifacts, folders, strict=True):
            (alone,) = re.findall(r"([\d.]+) us", _run(folder / "build/main"))
            function = c_function(folder / "build/shared.so", artifact.name)
            profiled, own = time_both(artifact, cutgen.Kernel(artifact).problem, function, ROUNDS)
            ratios.append(profiled / own)
            times = (f"{seconds * 1e6:.2f}" for seconds in (own, profiled))
            row(artifact.name, alone, *times, f"{ratios[-1]:.3f}", *TARGET.cells(ratios[-1]))
    return min(ratios) >= TARGET.floor


if __name__ == "__main__":
    main()
