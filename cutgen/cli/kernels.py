"""The commands that work on kernels: check, gen, build, verify and profile."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click

from cutgen.cli import output
from cutgen.cli.fidelity import verify_model
from cutgen.cli.flags import Invocation, Request, compiler_flags, destination_flags, kernel_flags, no_compile_flag
from cutgen.core.errors import CutgenError, KernelFailed, KernelHung, MachineLacks, Refused
from cutgen.core.files import Folder
from cutgen.core.spec import Recipe
from cutgen.families import checking, family, pipeline
from cutgen.jit.artifact import CUBIN, SOURCE, check_destination
from cutgen.runtime.kernel import Kernel
from cutgen.store import dispatch, runs

_names = click.argument("names", nargs=-1, metavar="[NAME]...")
_target = click.argument("target", required=False, metavar="[FOLDER|NAME]")
_no_baseline = click.option("--no-baseline", is_flag=True, help="Do not time cuBLAS.")


@dataclass
class Outcome:
    """What happened to one kernel, both as JSON and as lines of text."""

    title: str
    document: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    status: int = 0

    def add(self, lines: list[str], **document: Any) -> None:
        self.lines += lines
        self.document |= document

    @contextmanager
    def catching(self) -> Iterator[None]:
        """One kernel's failure does not hide what went before it, or stop the others."""
        try:
            yield
        except CutgenError as error:
            self.status = error.exit_status
            self.add([output.line("FAILED", str(error))], error=str(error))


def _finish(call: Invocation, outcomes: list[Outcome], single: bool) -> int:
    documents = [{"ok": not outcome.status, **outcome.document} for outcome in outcomes]
    status = min((outcome.status for outcome in outcomes if outcome.status), default=0)
    if call.as_json:
        output.print_json(documents[0] if single else {"ok": not status, "kernels": documents})
    else:
        output.echo("\n\n".join("\n".join([outcome.title, *outcome.lines]) for outcome in outcomes))
    return status


def accept(call: Invocation, request: Request, chosen_name: str | None) -> tuple[Recipe, str, Outcome]:
    verdict = checking.check(request.options)
    try:
        recipe = verdict.accepted()
    except Refused as error:
        raise (
            Refused(f"{call.project.path}: in [kernels.{request.entry}], {error}") if request.entry else error
        ) from None
    name = pipeline.name_of(recipe, request.entry if chosen_name is None else chosen_name)
    document = {"name": name, **recipe.to_json(), "warnings": verdict.to_json()["warnings"]}
    return recipe, name, Outcome(name, document, output.recipe_lines(recipe) + output.warning_lines(verdict))


def _accept_all(
    call: Invocation, names: Sequence[str], check_folder: Callable[[Path], None]
) -> list[tuple[Recipe, str, Outcome]]:
    """Refuses the whole command before any work starts."""
    accepted = [accept(call, request, call.flags.get("name")) for request in call.requests(names)]
    for _, name, _ in accepted:
        check_folder(call.folder(name))
    return accepted


def _record(kernel: Kernel, stage: str, result: dict[str, Any], passed: bool = True) -> None:
    try:
        runs.record(kernel.artifact, kernel.problem, stage, result, passed)
    except CutgenError as error:
        output.notice(f"this result is not kept for `cutgen export`: {error}")


def _run(kernel: Kernel, outcome: Outcome, verify: bool, profile: bool, baseline: bool = True) -> None:
    from cutgen.gpu.profile import profile as run_profile
    from cutgen.gpu.verify import verify as run_verify
    from cutgen.gpu.worker import Worker

    with output.working(f"running {kernel.artifact.name}") as update, Worker(update) as worker:
        if verify:
            try:
                passed = worker.call(run_verify, kernel.artifact, kernel.problem)
            except KernelFailed as error:
                if not isinstance(error, KernelHung):  # the GPU may only have been busy
                    _record(kernel, "verification", {"error": str(error)}, passed=False)
                raise
            _record(kernel, "verification", asdict(passed))
            outcome.add(output.verification_lines(passed), verified=True, verification=asdict(passed))
        if profile:
            timed = worker.call(run_profile, kernel.artifact, kernel.problem, baseline)
            _record(kernel, "profile", asdict(timed))
            outcome.add(output.profile_lines(kernel.artifact.recipe, timed), profile=asdict(timed))


@click.command()
@_names
@kernel_flags
def check(names: tuple[str, ...], **flags: Any) -> int:
    """Say whether a kernel is valid, why not, and the nearest that is.

    Needs neither nvcc nor a GPU. NAME is a kernel in cutgen.toml; with no NAME and no options, all of them.
    """
    call, outcomes = Invocation(flags), []
    for request in call.requests(names):
        verdict = checking.check(request.options)
        title = (f"{request.entry}: " if request.entry else "") + ("valid" if verdict.ok else "not valid")
        document = {"name": request.entry, **verdict.to_json()}
        outcomes.append(
            Outcome(title, document, output.verdict_lines(verdict), 0 if verdict.ok else Refused.exit_status)
        )
    return _finish(call, outcomes, call.is_one_kernel(names))


@click.command()
@_names
@kernel_flags
@destination_flags
def gen(names: tuple[str, ...], **flags: Any) -> int:
    """Write a kernel's CUDA source.

    NAME is a kernel in cutgen.toml; with no NAME and no options, all of them.
    """
    call = Invocation(flags)
    accepted = _accept_all(call, names, lambda folder: Folder(folder).check([SOURCE]))
    for recipe, name, outcome in accepted:
        source = pipeline.write_source(family(recipe.spec.family).source(recipe).text, call.folder(name))
        outcome.add([output.line("source", str(source))], dir=source.parent, source=source)
    return _finish(call, [outcome for _, _, outcome in accepted], call.is_one_kernel(names))


@click.command()
@_names
@kernel_flags
@destination_flags
@compiler_flags
@no_compile_flag
@click.option(
    "-j", "--jobs", type=click.IntRange(1), help="Most compilers at once. Default: what cores and memory allow."
)
@click.option("--no-run", is_flag=True, help="Only compile, even with a GPU present.")
@_no_baseline
def build(names: tuple[str, ...], **flags: Any) -> int:
    """Compile a kernel and, with a matching GPU, verify and time it.

    NAME is a kernel in cutgen.toml; with no NAME and no options, all of them.
    """
    call = Invocation(flags)
    accepted = _accept_all(call, names, check_destination)
    kernels: dict[int, Kernel] = {}
    started = time.perf_counter()
    with output.working(f"building {accepted[0][1] if len(accepted) == 1 else f'{len(accepted)} kernels'}") as update:
        results = call.builder().build_all([(recipe, name) for recipe, name, _ in accepted], flags["jobs"])
        for done, (index, built) in enumerate(results, 1):
            _, name, outcome = accepted[index]
            if isinstance(built, MachineLacks):
                raise built
            with outcome.catching():
                if isinstance(built, CutgenError):
                    raise built
                kernels[index] = Kernel(built.artifact.save(call.folder(name)))
                _add_built(outcome, built, call.folder(name), time.perf_counter() - started)
            update(f"built {done} of {len(accepted)}")
    for index, kernel in sorted(kernels.items()):
        outcome = accepted[index][2]
        if reason := "--no-run was given." if flags["no_run"] else kernel.why_not_runnable():
            outcome.add(
                [output.line("not run", f"The kernel was neither verified nor timed. {reason}")], not_run=reason
            )
            continue
        with outcome.catching():
            _run(kernel, outcome, True, all(kernel.problem.to_json().values()), not flags["no_baseline"])
    for index, kernel in kernels.items():
        if support := output.chip_support(kernel.artifact):
            accepted[index][2].add([output.line(kernel.config.arch, support)], support=support)
    return _finish(call, [outcome for _, _, outcome in accepted], call.is_one_kernel(names))


def _add_built(outcome: Outcome, built: pipeline.Built, folder: Path, seconds: float) -> None:
    outcome.add(
        [*output.built_lines(built), output.line("folder", str(folder))],
        dir=folder,
        source=folder / SOURCE,
        cubin=folder / CUBIN,
        cached=built.cached,
        seconds=round(seconds, 3),
        **asdict(built.artifact.report),
        toolchain=built.artifact.toolchain,
        verified=False,
    )


def _runnable(call: Invocation, target: str | None) -> tuple[Kernel, Outcome]:
    """The stored kernel in a folder, or the one that cutgen.toml or the options describe."""
    if target is not None and not call.project.names_kernel(target):
        if Path(target, dispatch.FILE_NAME).exists():
            raise Refused(f"{target} is a tuned model. Name one of the kernels in {Path(target, dispatch.KERNELS)}.")
        kernel = Kernel.load(target).with_options(**call.options)
        recipe = kernel.artifact.recipe
        outcome = Outcome(
            kernel.artifact.name, {"name": kernel.artifact.name, **recipe.to_json()}, output.recipe_lines(recipe)
        )
        if reason := kernel.why_not_runnable():
            raise MachineLacks(reason)
        return kernel, outcome
    from cutgen.gpu.kernel import find_device_for

    recipe, name, outcome = accept(call, Request(target, call.project.options(target, call.options)), None)
    find_device_for(recipe.config.arch)  # before a minute of compiling
    with output.working(f"building {name}"):
        return Kernel(call.builder().build(recipe, name).artifact), outcome


@click.command()
@_target
@kernel_flags
@compiler_flags
@no_compile_flag
@click.option("--model", metavar="FOLDER|NAME", help="Check a transformers model, patched with FOLDER's tuned kernels.")
@click.option("--text", type=click.Path(path_type=Path), help="With --model: a file of text to run through it.")
@click.option(
    "--quantise", "--quantize", metavar="SCHEME", help="With --model: show what fp8, fp8-block, int8 or int4 costs."
)
def verify(target: str | None, **flags: Any) -> int:
    """Check a kernel's results on the GPU against float64, or a whole model's against fp32."""
    call = Invocation(flags)
    if flags["model"] is not None:
        return verify_model(call, target)
    if flags["quantise"] is not None:
        raise Refused("--quantise applies to the model that --model names. Give a model too, or drop it.")
    if flags["text"]:
        raise Refused("--text is what --model reads. Give a model too, or drop it.")
    kernel, outcome = _runnable(call, target)
    outcome.add([], verified=False)
    with outcome.catching():
        _run(kernel, outcome, verify=True, profile=False)
    return _finish(call, [outcome], single=True)


@click.command()
@_target
@kernel_flags
@compiler_flags
@no_compile_flag
@_no_baseline
@click.option("--ncu", "with_ncu", is_flag=True, help="Add hardware counters from Nsight Compute.")
def profile(target: str | None, **flags: Any) -> int:
    """Time a kernel against the card's ceilings and cuBLAS."""
    from cutgen.gpu import ncu

    call = Invocation(flags)
    if flags["with_ncu"]:
        ncu.find_ncu()
    kernel, outcome = _runnable(call, target)
    with outcome.catching():
        _run(kernel, outcome, verify=False, profile=True, baseline=not flags["no_baseline"])
        if flags["with_ncu"]:
            with output.working("reading counters"):
                counters = ncu.read_counters(kernel.artifact, kernel.problem)
            outcome.add(output.counter_lines(counters), ncu=counters)
    return _finish(call, [outcome], single=True)
