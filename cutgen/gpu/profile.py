"""Times one kernel on one problem, against the card's ceilings and the vendor's library."""

from dataclasses import dataclass

from cutgen.core.errors import Refused
from cutgen.core.spec import Problem
from cutgen.families import family
from cutgen.gpu.bench import Timer
from cutgen.gpu.ceilings import is_rated, measure_ceilings, peak_flops
from cutgen.gpu.kernel import ANY_WORKSPACE, LoadedKernel, find_device
from cutgen.gpu.worker import progress
from cutgen.jit.artifact import Artifact


@dataclass(frozen=True)
class Profile:
    """Holds a kernel's speed. `bound` is compute or memory, and a `ratio` above 1 means that cutgen is faster."""

    card: str
    problem: dict[str, int]
    seconds: float
    tflops: float
    tb_per_second: float
    bound: str
    ceiling_tflops: float
    ceiling_tb_per_second: float
    share_of_ceiling: float
    sms: int
    waves: int
    idle_sms_in_last_wave: int
    staged: bool
    baseline: str | None
    baseline_seconds: float | None
    ratio: float | None
    why_no_baseline: str | None
    code: str = ""  # what ran, as in a Verification
    ceiling_is_rated: bool = False  # `ceiling_tflops` comes from the clock, and was not measured


def profile(artifact: Artifact, problem: Problem | None = None, baseline: bool = True) -> Profile:
    recipe, device = artifact.recipe, find_device(artifact)
    kind = family(recipe.spec.family)
    problem = problem or recipe.problem or kind.default_problem(recipe)
    if not kind.flops(problem):
        raise Refused(f"{kind.describe(problem)} has no work to time. Give a --shape without a zero.")
    progress(f"timing {kind.describe(problem)}", kind.flops(problem))
    with device.current(), Timer(device, recipe.spec, problem) as timer:
        kernel = LoadedKernel(artifact, device)
        ours = timer.kernel(kernel)
        baselines, why_not = timer.baselines_or_reason(baseline)
        times = timer.time({"cutgen": ours, **baselines})
        plan = kernel.plan(problem, timer.workload.tensors(), ANY_WORKSPACE)
        flops, moved = timer.flops, timer.workload.bytes_moved
    ceilings = measure_ceilings(device)
    peak = peak_flops(device, recipe.spec.dtype, recipe.spec.accumulate) * kind.TENSOR_RATE
    floors = {"compute": flops / peak, "memory": moved / ceilings.bytes_per_second}
    seconds = times.pop("cutgen")
    best = min(times, key=times.__getitem__, default=None)
    last_wave = (plan.tiles - 1) % plan.blocks + 1
    return Profile(
        card=device.name,
        problem=problem.to_json(),
        seconds=seconds,
        tflops=flops / seconds / 1e12,
        tb_per_second=moved / seconds / 1e12,
        bound=max(floors, key=floors.__getitem__),
        ceiling_tflops=peak / 1e12,
        ceiling_tb_per_second=ceilings.bytes_per_second / 1e12,
        share_of_ceiling=max(floors.values()) / seconds,
        sms=device.sm_count,
        waves=-(-plan.tiles // plan.blocks),
        idle_sms_in_last_wave=max(device.sm_count - last_wave, 0),
        staged=any(getattr(step, "entry", None) == "cutgen_copy" for step in plan.steps),
        baseline=best,
        baseline_seconds=times[best] if best else None,
        ratio=times[best] / seconds if best else None,
        why_no_baseline=why_not,
        code=kernel.code,
        ceiling_is_rated=is_rated(device, recipe.spec.dtype),
    )
