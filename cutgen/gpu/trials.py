"""Defines the jobs that the autotuner sends to a GPU worker. Each takes the GPU's ordinal first."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

from cutgen.core.errors import MachineLacks
from cutgen.core.spec import Problem, Spec
from cutgen.families import family
from cutgen.gpu.bench import TUNED_SPEED_UP, Baselines, Timer
from cutgen.gpu.ceilings import is_rated, measure_ceilings
from cutgen.gpu.device import Device, get_device
from cutgen.gpu.kernel import LoadedKernel
from cutgen.gpu.verify import verify
from cutgen.gpu.worker import progress
from cutgen.gpu.workload import Workload
from cutgen.jit.artifact import Artifact

_SAMPLE_ROWS = 32
_LONG_REPLAY_SECONDS = 4e-3  # one replay this long already averages out the noise

# Trials on one Problem come in runs, so its arguments stay on the GPU until another is asked for.
_timers: dict[tuple[Device, Spec, Problem], Timer] = {}


def clear_timers() -> None:
    while _timers:
        (device, _, _), timer = _timers.popitem()
        with device.current():
            timer.close()


@contextmanager
def _timer(device: Device, spec: Spec, problem: Problem) -> Iterator[Timer]:
    kind = family(spec.family)
    progress(f"running {kind.describe(problem)}", kind.flops(problem) // TUNED_SPEED_UP)
    with device.current():
        if (device, spec, problem) not in _timers:
            clear_timers()
            _timers[device, spec, problem] = Timer(device, spec, problem, _SAMPLE_ROWS)
        yield _timers[device, spec, problem]


def first_pass(ordinal: int, artifacts: Sequence[Artifact], problem: Problem, give_up_above: float) -> dict[str, Any]:
    """Checks a sample of the output, then times briefly: once only, if that shows the kernel to be far too slow."""
    (artifact,), device = artifacts, get_device(ordinal)
    with _timer(device, artifact.recipe.spec, problem) as timer, timer.capture(LoadedKernel(artifact, device)) as graph:
        seconds = timer.time({0: graph.replay}, rounds=1, warm_up=1)[0]
        if seconds < give_up_above and seconds * timer.launches < _LONG_REPLAY_SECONDS:
            seconds = timer.time({0: graph.replay}, rounds=3, warm_up=1)[0]
    return {"seconds": seconds}


def retime(
    ordinal: int,
    artifacts: Sequence[Artifact],
    problem: Problem,
    rounds: int,
    baseline: bool,
    forms: Baselines | None = None,
) -> dict[str, Any]:
    """Times kernels in alternation, and with `baseline` the vendor's library among them."""
    device = get_device(ordinal)
    with _timer(device, artifacts[0].recipe.spec, problem) as timer, ExitStack() as graphs:
        ours = [graphs.enter_context(timer.capture(LoadedKernel(artifact, device))).replay for artifact in artifacts]
        baselines, why_not = timer.baselines_or_reason(baseline, forms)
        times = timer.time({str(index): replay for index, replay in enumerate(ours)} | baselines, rounds)
        return {
            "seconds": [times[str(index)] for index in range(len(ours))],
            "baselines": {name: times[name] for name in baselines},
            "why_no_baseline": why_not,
            "bytes": timer.workload.bytes_moved,
        }


def verification(ordinal: int, artifacts: Sequence[Artifact], problem: Problem) -> dict[str, Any]:
    """Runs the whole verification, as `cutgen verify` does."""
    clear_timers()
    return asdict(verify(artifacts[0], problem, ordinal))


def fingerprint(ordinal: int, artifacts: Sequence[Artifact], problem: Problem) -> dict[str, Any]:
    """Returns a hash of the whole output on seeded inputs, which kernels share only if they agree bit for bit."""
    (artifact,), device = artifacts, get_device(ordinal)
    progress("comparing bits")
    with device.current(), Workload(artifact.recipe.spec, problem) as workload:
        workload.check(LoadedKernel(artifact, device))
        outputs = [workload.buffers[output.name].download().tobytes() for output in workload.signature.outputs]
    return {"bits": hashlib.sha256(b"".join(outputs)).hexdigest()}


def ceilings(ordinal: int) -> dict[str, Any]:
    progress("measuring the card's ceilings")
    device = get_device(ordinal)
    return asdict(measure_ceilings(device)) | ({"flops_are_rated": 1.0} if is_rated(device, "bf16") else {})


def warm_baselines(ordinal: int, tasks: Sequence[tuple[Spec, Problem]]) -> dict[str, Any]:
    """Loads PyTorch and its compiler while the first kernels compile, when the GPU has nothing else to do."""
    for spec, problem in tasks:
        try:
            with _timer(get_device(ordinal), spec, problem) as timer:
                timer.baselines_or_reason(True)
        except MachineLacks:
            break
    return {}
