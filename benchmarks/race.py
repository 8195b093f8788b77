"""One shape's race. It runs in the GPU worker."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from cutgen.core.errors import Refused
from cutgen.core.spec import Problem, Spec, Trial
from cutgen.families.baselines import Baseline
from cutgen.gpu.bench import Race
from cutgen.gpu.kernel import LoadedKernel, find_device
from cutgen.gpu.verify import verify_cases
from cutgen.jit.artifact import Artifact

FINALISTS = 4
FINAL_ROUNDS = 31


@dataclass(frozen=True)
class Result:
    """`heats` chose the finalists. The other times are from a fresh set of rounds."""

    heats: list[Trial]
    winner: int
    seconds: float
    seconds_without_pdl: float
    baseline: str
    baseline_seconds: float
    code: str  # what ran
    baselines: dict[str, float] = field(default_factory=dict)  # every one

    def against(self, peer: str = "") -> float:
        """The best time among the baselines whose names begin so."""
        return min(seconds for name, seconds in self.baselines.items() if name.startswith(peer))


def mean_ratios(results: Iterable[Result], peer: str = "") -> tuple[float, float]:
    """Geometric means: as the kernels run, and without dependent launch."""
    pairs = [(r.against(peer) / r.seconds, r.against(peer) / r.seconds_without_pdl) for r in results]
    mean, serial = map(statistics.geometric_mean, zip(*pairs, strict=True))
    return mean, serial


def against_forms(
    artifact: Artifact, problem: Problem, forms: Callable[[Spec, Any], dict[str, Baseline]], rounds: int
) -> tuple[float, dict[str, float]]:
    """One kernel's time, and that of each of some other baselines."""
    device = find_device(artifact)
    with device.current(), Race(device, artifact.recipe.spec, problem) as track:
        ours = track.kernel(LoadedKernel(artifact, device))
        times = track.time({"ours": ours, **track.baselines(forms=forms)}, rounds)
    return times.pop("ours"), times


def race(artifacts: list[Artifact], problem: Problem, baseline_spec: Spec | None) -> Result:
    device = find_device(artifacts[0])
    with device.current(), Race(device, artifacts[0].recipe.spec, problem) as track:
        kernels = [LoadedKernel(artifact, device) for artifact in artifacts]
        heats = [Trial(artifact.name, artifact.recipe.launch, problem, device.name) for artifact in artifacts]
        replays = {}
        for index, kernel in enumerate(kernels):
            try:
                replays[index] = track.kernel(kernel)
            except Refused as error:
                heats[index] = replace(heats[index], failure=type(error).__name__, message=str(error))
        times = track.time(replays, 9)
        heats = [replace(heat, seconds=times.get(index)) for index, heat in enumerate(heats)]
        # Short heats end before the card throttles, which reorders close kernels.
        finalists = sorted(times, key=times.__getitem__)[:FINALISTS]
        times = track.time({index: replays[index] for index in finalists}, FINAL_ROUNDS)
        winner = min(times, key=times.__getitem__)
        verify_cases(kernels[winner])
        serial = track.kernel(kernels[winner], replace(artifacts[winner].recipe.launch, pdl=False))
        final = track.time({"ours": replays[winner], "serial": serial, **track.baselines(baseline_spec)}, FINAL_ROUNDS)
    seconds, without_pdl = final.pop("ours"), final.pop("serial")
    baseline = min(final, key=final.__getitem__)
    return Result(heats, winner, seconds, without_pdl, baseline, final[baseline], kernels[winner].code, final)
