"""Times kernels of one Spec beside each other and the vendor's library, however far apart their speeds are."""

from collections.abc import Mapping
from dataclasses import dataclass

from cutgen.core.spec import Problem
from cutgen.gpu.bench import ROUNDS, Timer
from cutgen.gpu.ceilings import measure_ceilings, peak_flops
from cutgen.gpu.device import get_device
from cutgen.gpu.kernel import ANY_WORKSPACE, LoadedKernel
from cutgen.gpu.worker import progress
from cutgen.jit.artifact import Artifact

_TIMING_SECONDS = 3  # a naive kernel on a large problem gets fewer rounds
_ROUNDS_PER_WARM_UP = 5


@dataclass(frozen=True)
class Timings:
    """Holds times from one run. `seconds`, `blocks` and `code` have an entry for each kernel."""

    seconds: dict[str, float]
    blocks: dict[str, int]
    code: dict[str, str]
    baseline: str | None
    baseline_seconds: float | None
    why_no_baseline: str | None
    ceiling_flops: float
    ceiling_bytes_per_second: float


def time_together(artifacts: Mapping[str, Artifact], problem: Problem, baseline: bool, ordinal: int) -> Timings:
    spec, device = next(iter(artifacts.values())).recipe.spec, get_device(ordinal)
    with device.current(), Timer(device, spec, problem) as timer:
        kernels = {name: LoadedKernel(artifact, device) for name, artifact in artifacts.items()}
        progress("preparing to time", timer.flops * len(kernels))
        replays = {name: timer.kernel(kernel) for name, kernel in kernels.items()}
        baselines, why_not = timer.baselines_or_reason(baseline)
        times = timer.time(replays | baselines, 1, warm_up=0)
        if rounds := min(int(_TIMING_SECONDS / (sum(times.values()) * timer.launches)), ROUNDS):
            times = timer.time(replays | baselines, rounds, warm_up=rounds // _ROUNDS_PER_WARM_UP)
        tensors = timer.workload.tensors()
        blocks = {name: kernel.plan(problem, tensors, ANY_WORKSPACE).tiles for name, kernel in kernels.items()}
    best = min(baselines, key=times.__getitem__, default=None)
    progress("measuring the card's ceilings")
    return Timings(
        seconds={name: times[name] for name in kernels},
        blocks=blocks,
        code={name: kernel.code for name, kernel in kernels.items()},
        baseline=best,
        baseline_seconds=times[best] if best else None,
        why_no_baseline=why_not,
        ceiling_flops=peak_flops(device, spec.dtype, spec.accumulate),
        ceiling_bytes_per_second=measure_ceilings(device).bytes_per_second,
    )
