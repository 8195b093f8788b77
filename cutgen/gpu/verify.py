"""Runs a kernel on its family's cases and on one large problem, and compares the outputs with the reference."""

from dataclasses import dataclass

import numpy as np

from cutgen.core.arch import HOPPER
from cutgen.core.errors import WrongResult
from cutgen.core.spec import Launch, Problem
from cutgen.families import family
from cutgen.families.comparison import POISON, Accuracy
from cutgen.gpu.device import Buffer, get_device, synchronize
from cutgen.gpu.disturbers import Disturbers
from cutgen.gpu.kernel import LoadedKernel, find_device
from cutgen.gpu.samples import GUARD_BYTES, Sample
from cutgen.gpu.worker import progress
from cutgen.gpu.workload import Workload
from cutgen.jit.artifact import Artifact
from cutgen.jit.cache import Cache, default_root

_BESIDE_NEIGHBOUR = "beside another stream's kernel that kept shared memory busy"
_AFTER_WRITER = "after a kernel that let it start early and wrote its inputs late"
_SMALL_RUN_SECONDS, _LARGE_RUN_SECONDS = 3e-4, 3e-3  # for which the neighbour stays
_MOST_REPEATS, _REPEATED_BYTES = 16, 128 << 20  # of a large problem's outputs, which are compared whole


@dataclass(frozen=True)
class Verification:
    """Records a pass. The error and the cosine are the worst over the cases with random data.

    `code` is what ran, such as "sm_80 PTX, compiled by the driver for sm_90". `on_own_chip` says that the card is the
    chip which the kernel was built for. `disturbed_runs` counts the repeats that looked for races.
    """

    card: str
    cases: int
    elements: int
    largest_error: float
    cosine: float
    code: str = ""
    on_own_chip: bool = True
    disturbed_runs: int = 0


def _early_starters(kernel: LoadedKernel, launch: Launch | None) -> list[LoadedKernel]:
    """Returns each way in which the kernel may start before its predecessor ends."""
    is_dependent = (launch or kernel.artifact.recipe.launch).pdl and kernel.device.capability >= HOPPER.capability
    return kernel.under_each_promise() if is_dependent else []


def run_sample(kernel: LoadedKernel, sample: Sample, launch: Launch | None = None) -> np.ndarray:
    """Runs a sample alone and then disturbed, and returns its memory afterwards, which must be the same each time.

    The first run finds garbage in the workspace, and each later one finds what the last left there.
    """
    problem = sample.case.problem
    with Buffer(sample.memory.size) as memory, Disturbers(kernel.device, kernel.artifact.report.smem_bytes) as disturb:
        tensors = sample.tensors(memory.address)
        needed = kernel.plan(problem, tensors, launch=launch).workspace_bytes
        with Buffer(needed + 2 * GUARD_BYTES) as workspace:
            workspace.fill(POISON)
            start = workspace.address + GUARD_BYTES
            steps = kernel.bind(kernel.plan(problem, tensors, (start, needed), launch), start, disturb.stream)
            memory.upload(sample.memory)
            synchronize()
            steps.run()
            synchronize()
            alone = memory.download()
            memory.upload(sample.memory)
            disturb.beside_busy_neighbour(steps, _SMALL_RUN_SECONDS)
            repeats = {_BESIDE_NEIGHBOUR: memory.download()}
            for own in _early_starters(kernel, launch):
                with Buffer(memory.size) as inputs:
                    inputs.upload(sample.memory)
                    memory.upload(sample.only_constants(own.constant_b))
                    steps = own.bind(own.plan(problem, tensors, (start, needed), launch), start, disturb.stream)
                    disturb.after_late_writer(steps, memory, inputs)
                repeats[_AFTER_WRITER + (", with --constant-b" if own.constant_b else "")] = memory.download()
            guards = workspace.download(0, GUARD_BYTES), workspace.download(GUARD_BYTES + needed)
    if any((guard != POISON).any() for guard in guards):
        raise WrongResult(f"{sample}: the kernel wrote outside its workspace.")
    for how, repeat in repeats.items():
        if not np.array_equal(alone, repeat):
            sample.judge(alone)  # a wrong value says more than a difference does
            raise WrongResult(f"{sample}: the kernel has a race. It gave other bits {how}.")
    return alone


def _repeat_beside_neighbour(kernel: LoadedKernel, workload: Workload) -> int:
    """Repeats a checked workload, which cycles every SM's stages for longer than a sample does. Returns the count."""
    outputs = [workload.buffers[output.name] for output in workload.signature.outputs]
    alone = [output.download() for output in outputs]
    count = min(_REPEATED_BYTES // max(sum(output.size for output in outputs), 1) + 1, _MOST_REPEATS)
    with Disturbers(kernel.device, kernel.artifact.report.smem_bytes) as disturb:
        steps = workload.steps(kernel, disturb.stream)
        for _ in range(count):
            disturb.beside_busy_neighbour(steps, _LARGE_RUN_SECONDS)
            if not all(np.array_equal(output.download(), bits) for output, bits in zip(outputs, alone, strict=True)):
                where = family(workload.spec.family).describe(workload.problem)
                raise WrongResult(f"{where}: the kernel has a race. It gave other bits {_BESIDE_NEIGHBOUR}.")
    return count


def verify_cases(kernel: LoadedKernel, launch: Launch | None = None) -> list[Accuracy]:
    recipe = kernel.artifact.recipe
    results = []
    for seed, case in enumerate(family(recipe.spec.family).cases(recipe)):
        sample = Sample(recipe.spec, case, seed)
        progress(f"verifying {sample}")
        accuracy = sample.judge(run_sample(kernel, sample, launch))
        # An integer sum can be in the hundreds, and its rounding would swamp the reported error. So can an odd case's.
        results.append(Accuracy(accuracy.elements, 0.0, 1.0) if case.integers or case.flavour else accuracy)
    return results


def verify(artifact: Artifact, problem: Problem | None = None, ordinal: int | None = None) -> Verification:
    """Verifies a kernel, or raises WrongResult with the case and the first bad element."""
    recipe, device = artifact.recipe, find_device(artifact) if ordinal is None else get_device(ordinal)
    kind = family(recipe.spec.family)
    problem = problem or recipe.problem or kind.default_problem(recipe)
    with device.current():
        kernel = LoadedKernel(artifact, device)
        results = verify_cases(kernel)
        disturbed_runs = len(results) * (1 + len(_early_starters(kernel, None)))
        progress(f"verifying {kind.describe(problem)}", kind.flops(problem))
        with Workload(recipe.spec, problem, sample_rows=128) as workload:
            results.append(workload.check(kernel))
            workload.check_all_written()
            disturbed_runs += _repeat_beside_neighbour(kernel, workload)
    if kernel.on_own_chip:
        Cache(default_root()).record_own_chip(artifact, device.name)
    return Verification(
        device.name,
        len(results),
        sum(result.elements for result in results),
        max(result.largest_error for result in results),
        min(result.cosine for result in results),
        kernel.code,
        kernel.on_own_chip,
        disturbed_runs,
    )
