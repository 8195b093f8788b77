"""Hardware counters, from Nsight Compute."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

from cutgen.core.errors import KernelFailed, KernelHung, MachineLacks
from cutgen.core.spec import Problem, Recipe
from cutgen.gpu.kernel import LoadedKernel, find_device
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


def find_ncu() -> Path:
    if found := find_cuda_program("ncu"):
        return found
    raise MachineLacks("--ncu needs Nsight Compute's ncu on PATH or under CUDA_HOME. The full CUDA toolkit has it.")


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
    """Profiles one launch of the kernel stored in the Artifact's folder, leaving the clocks alone."""
    command = [str(find_ncu()), "--clock-control", "none", "--csv", "--kernel-name", MAIN_ENTRY, "--launch-count", "1"]
    command += ["--metrics", ",".join(METRICS.values()), sys.executable, "-P", "-m", __name__]
    command += [str(artifact.folder), json.dumps({**artifact.recipe.to_json(), "problem": problem.to_json()})]
    environment = {**os.environ, "LC_ALL": "C.UTF-8", "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT, env=environment, check=False)
    except subprocess.TimeoutExpired:
        raise KernelHung(f"ncu did not finish in {_TIMEOUT} s. Try a smaller --shape.") from None
    return parse(done.stdout + done.stderr)


def _launch_once(folder: str, recipe_json: str) -> None:
    artifact, recipe = Artifact.open(Path(folder)), Recipe.from_json(json.loads(recipe_json))
    device = find_device(artifact)
    assert recipe.problem
    with device.current(), Workload(recipe.spec, recipe.problem) as workload:
        workload.check(LoadedKernel(artifact, device), recipe.launch)


if __name__ == "__main__":
    _launch_once(*sys.argv[1:])
