"""Takes the rungs as far as this machine can: source, compiling, verifying, timing and the plot."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from cutgen.core.arch import Arch
from cutgen.core.errors import KernelFailed, MachineLacks, Refused
from cutgen.core.files import XML_COMMENT, Folder, seal
from cutgen.core.spec import Problem
from cutgen.families.gemm import GEMM
from cutgen.families.pipeline import Builder, core_count, write_source
from cutgen.jit.artifact import Artifact, check_destination
from cutgen.ladder.results import Baseline, Ladder, Row
from cutgen.ladder.rungs import Rung
from cutgen.runtime.kernel import Kernel
from cutgen.tune.report.page import NO_CHARTS, can_draw

PLOT = "roofline.svg"

Update = Callable[[str], object]


@contextmanager
def _catching(ladder: Ladder, *rows: Row) -> Iterator[None]:
    """Records a failure in its rows, so that it does not stop the other rungs."""
    try:
        yield
    except (KernelFailed, Refused, MachineLacks) as error:
        ladder.status = min(ladder.status or error.exit_status, error.exit_status)
        for row in rows:
            row.error = str(error)


def _build(ladder: Ladder, rungs: Sequence[Rung], builder: Builder, update: Update) -> dict[str, Artifact]:
    """Builds the rungs. With no compiler, one that is not in the cache only gets its source."""
    toolchain, built, missing = builder.toolchain(), {}, []
    pool = ThreadPoolExecutor(core_count())
    try:
        jobs = [pool.submit(builder.build_source, r.recipe, r.name, r.source, r.supports) for r in rungs]
        for rung, row, job in zip(rungs, ladder.rows, jobs, strict=True):
            update(f"building rung {rung.id}")
            if isinstance(toolchain, str) and isinstance(job.exception(), MachineLacks):
                missing.append(rung.id)
            else:
                with _catching(ladder, row):
                    built[rung.id] = job.result().artifact.save(row.dir)
                    report = built[rung.id].report
                    row.registers, row.spill_bytes = report.registers, report.spill_bytes
                    row.smem_bytes = report.smem_bytes
            if rung.id not in built:
                write_source(rung.source.text, row.dir)
    finally:
        pool.shutdown(cancel_futures=True)
    if missing:
        ladder.remarks.append(f"Not compiled (rung {', '.join(missing)}): {toolchain}")
    return built


def _measure(ladder: Ladder, built: Mapping[str, Artifact], baseline: bool, update: Update) -> None:
    from cutgen.gpu.kernel import find_device
    from cutgen.gpu.ladder import time_together
    from cutgen.gpu.verify import verify
    from cutgen.gpu.worker import Worker

    device, tera = find_device(next(iter(built.values()))), GEMM.flops(ladder.problem) / 1e12
    ladder.card, ladder.sms = device.name, device.sm_count
    with Worker(update) as worker:
        for row in (row for row in ladder.rows if row.rung in built):
            with _catching(ladder, row):
                worker.call(verify, built[row.rung], ladder.problem, device.ordinal)
                row.verified = True
        for dtype in dict.fromkeys(row.dtype for row in ladder.rows if row.verified):
            rows = [row for row in ladder.rows if row.verified and row.dtype == dtype]
            with _catching(ladder, *rows):
                candidates = {row.rung: built[row.rung] for row in rows}
                timings = worker.call(time_together, candidates, ladder.problem, baseline, device.ordinal)
                theirs, ceilings = timings.baseline_seconds, (timings.ceiling_flops, timings.ceiling_bytes_per_second)
                ladder.baselines[dtype] = Baseline(
                    timings.baseline, theirs, theirs and tera / theirs, *(ceiling / 1e12 for ceiling in ceilings)
                )
                for row in rows:
                    # The planner has seen this card, and may split K other than as foreseen.
                    row.split_k = row.split_k * timings.blocks[row.rung] // row.blocks
                    row.blocks, row.code = timings.blocks[row.rung], timings.code[row.rung]
                    row.seconds = seconds = timings.seconds[row.rung]
                    row.tflops, row.ratio = tera / seconds, theirs and theirs / seconds
                why = f"No comparison: {timings.why_no_baseline}"
                if timings.why_no_baseline and why not in ladder.remarks:
                    ladder.remarks.append(why)


def climb(
    arch: Arch,
    problem: Problem,
    rungs: Sequence[Rung],
    folder: Path,
    builder: Builder,
    *,
    run: bool = True,
    baseline: bool = True,
    update: Update = lambda _: None,
) -> Ladder:
    """Builds each rung into a kernel's folder inside `folder`. Only a rung that verifies is timed."""
    ladder = Ladder(problem, arch.name, arch.typical_sms, [Row.of(rung, folder) for rung in rungs])
    Folder(folder).check([PLOT])
    for row in ladder.rows:
        check_destination(row.dir)
    if built := _build(ladder, rungs, builder, update):
        if reason := Kernel(next(iter(built.values()))).why_not_runnable() if run else "--no-run was given.":
            ladder.remarks.append(f"Nothing was verified or timed. {reason}")
        else:
            _measure(ladder, built, baseline, update)
    if ladder.baselines and not can_draw():
        ladder.remarks.append(NO_CHARTS)
    elif ladder.baselines:
        from cutgen.ladder.plot import roofline

        Folder(folder).write({PLOT: seal(roofline(ladder).decode(), XML_COMMENT).encode()})
        ladder.plot = folder / PLOT
    return ladder
