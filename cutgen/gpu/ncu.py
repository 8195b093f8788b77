"""Reads hardware counters with Nsight Compute."""

import csv
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

from cutgen.core.errors import KernelFailed, KernelHung, MachineLacks
from cutgen.core.spec import Problem
from cutgen.gpu.kernel import LoadedKernel, find_device
from cutgen.gpu.worker import child_environment
from cutgen.gpu.workload import Workload
from cutgen.jit.artifact import Artifact
from cutgen.jit.compiler import MAIN_ENTRY
from cutgen.jit.toolchain import find_cuda_program

METRICS = {
    "compute_percent": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "memory_percent": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
}
_TIMEOUT = 300
_CALL_PICKLE = "import pathlib, pickle, sys; pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())()"


def find_ncu() -> Path:
    if ncu := find_cuda_program("ncu"):
        return ncu
    raise MachineLacks("--ncu needs Nsight Compute's ncu on PATH or under CUDA_HOME. The full CUDA toolkit has it.")


def run_under(ncu: Path, flags: Sequence[str], function: Callable[..., object], *args: object, advice: str) -> str:
    """Calls a function in another Python under ncu, which leaves the clocks alone, and returns what both print."""
    command = [str(ncu), "--clock-control", "none", "--csv", *flags, sys.executable, "-P", "-c", _CALL_PICKLE]
    with NamedTemporaryFile() as job:
        Path(job.name).write_bytes(pickle.dumps(partial(function, *args)))
        env = child_environment() | {"LC_ALL": "C.UTF-8"}
        try:
            done = subprocess.run([*command, job.name], capture_output=True, text=True, timeout=_TIMEOUT, env=env)
        except subprocess.TimeoutExpired:
            raise KernelHung(f"ncu did not finish in {_TIMEOUT} s. {advice}") from None
    return done.stdout + done.stderr


def parse(output: str) -> dict[str, float]:
    if "ERR_NVGPUCTRPERM" in output:
        raise MachineLacks(
            "the driver keeps this GPU's counters for administrators (ERR_NVGPUCTRPERM). Run as root, or give a "
            "container --cap-add SYS_ADMIN, or have an administrator load the nvidia module with "
            "NVreg_RestrictProfilingToAdminUsers=0. Timing works without --ncu."
        )
    rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    values = {row.get("Metric Name"): row.get("Metric Value", "") for row in rows}
    try:
        return {name: float(values[metric].replace(",", "")) for name, metric in METRICS.items()}
    except (KeyError, ValueError):
        raise KernelFailed(f"ncu read no counters. It printed:\n{output.strip()[-1000:]}") from None


def read_counters(artifact: Artifact, problem: Problem) -> dict[str, float]:
    """Returns the counters of one launch of a kernel."""
    flags = ["--kernel-name", MAIN_ENTRY, "--launch-count", "1", "--metrics", ",".join(METRICS.values())]
    return parse(run_under(find_ncu(), flags, _launch_once, artifact, problem, advice="Try a smaller --shape."))


def _launch_once(artifact: Artifact, problem: Problem) -> None:
    device = find_device(artifact)
    with device.current(), Workload(artifact.recipe.spec, problem) as workload:
        workload.check(LoadedKernel(artifact, device))
