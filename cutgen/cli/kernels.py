"""These commands work on kernels: check, gen, build, verify and profile."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click

from cutgen.cli import output
from cutgen.cli.fidelity import model_check_flags, verify_model
from cutgen.cli.flags import (
    PATH,
    PATH_OR_NAME,
    Invocation,
    build_flags,
    builder_flags,
    kernel_flags,
    no_baseline_flag,
    quantise_flag,
)
from cutgen.cli.steps import profile_model
from cutgen.core.errors import CutgenError, KernelFailed, KernelHung, MachineLacks, Refused
from cutgen.core.spec import Recipe
from cutgen.families import checking, family, pipeline
from cutgen.families.edited import SourceFolder
from cutgen.jit.artifact import CUBIN, SOURCE, check_destination
from cutgen.runtime.kernel import Kernel
from cutgen.store import dispatch, runs

_NEEDS_MODEL = "--quantise applies to the model that --model names. Give a model too, or drop it."
_names = click.argument("names", nargs=-1, metavar="[NAME]...")
_target = click.argument("target", required=False, type=PATH_OR_NAME, metavar="[FOLDER|NAME]")
_name = click.option("--name", help="The kernel's name. Default: made from its options.")
_output = click.option("-o", "--output", type=PATH, help="Its folder. Default: generated/NAME.")


@dataclass
class Outcome:
    """An outcome records what happened to one kernel, both as JSON and as lines of text."""

    title: str
    document: dict[str, object] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    status: int = 0

    def add(self, lines: list[str], **document: object) -> None:
        self.lines += lines
        self.document |= document

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Records a kernel's failure, so that it neither hides the earlier results nor stops the other kernels."""
        try:
            yield
        except CutgenError as error:
            self.status = error.exit_status
            self.add([output.line("FAILED", str(error))], error=str(error))


def _finish(call: Invocation, outcomes: list[Outcome], names: Sequence[str] | None = None) -> int:
    """Prints the outcomes and returns the exit status. The JSON is a list unless one kernel was asked for."""
    documents = [{"ok": not outcome.status, **outcome.document} for outcome in outcomes]
    status = min((outcome.status for outcome in outcomes if outcome.status), default=0)
    is_single = names is None or len(names) == 1 or call.entries(names) == [None]
    text = "\n\n".join("\n".join([outcome.title, *outcome.lines]) for outcome in outcomes)
    output.result(call.as_json, documents[0] if is_single else {"ok": not status, "kernels": documents}, [text])
    return status


def accept(call: Invocation, entry: str | None, chosen_name: str | None = None) -> tuple[Recipe, str, Outcome]:
    verdict = checking.check(call.project.options(entry, call.options))
    try:
        recipe = verdict.accepted()
    except Refused as error:
        raise (Refused(f"{call.project.path}: in [kernels.{entry}], {error}") if entry else error) from None
    name = pipeline.name_of(recipe, entry if chosen_name is None else chosen_name)
    document = {"name": name, **recipe.to_json(), "warnings": verdict.to_json()["warnings"]}
    return recipe, name, Outcome(name, document, output.recipe_lines(recipe) + output.warning_lines(verdict))


def _record(kernel: Kernel, stage: str, result: dict[str, object], passed: bool = True) -> None:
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

    \b
    Examples:
      cutgen check --tile 128x256x64 --stages 4
      cutgen check --family attention --head-dim 256 --json
    """
    call, outcomes = Invocation(flags), []
    for entry in call.entries(names):
        verdict = checking.check(call.project.options(entry, call.options))
        title = (f"{entry}: " if entry else "") + ("valid" if verdict.ok else "not valid")
        status = 0 if verdict.ok else Refused.exit_status
        outcomes.append(Outcome(title, {"name": entry, **verdict.to_json()}, output.verdict_lines(verdict), status))
    return _finish(call, outcomes, names)


@click.command()
@_names
@kernel_flags
@_name
@_output
@click.option("--standalone", is_flag=True, help="Write a whole project that needs only nvcc and CUTLASS.")
def gen(names: tuple[str, ...], **flags: Any) -> int:
    """Write a kernel's CUDA source.

    NAME is a kernel in cutgen.toml; with no NAME and no options, all of them.

    \b
    Examples:
      cutgen gen --mainloop cute --epilogue "gelu(acc + bias)" -o bias_gelu
      cutgen gen --standalone --shape 16x8192x4096 --activation swiglu --name mlp_up -o mlp_up
    """
    call = Invocation(flags)
    accepted = [accept(call, entry, flags["name"]) for entry in call.entries(names)]
    if flags["standalone"]:
        _write_projects(call, accepted)
    else:
        for _, name, _ in accepted:  # a refusal comes before anything is written
            check_destination(call.folder(name), [SOURCE])
    for recipe, name, outcome in accepted:
        source = pipeline.write_source(family(recipe.spec.family).source(recipe).text, call.folder(name))
        outcome.add([output.line("source", str(source))], dir=source.parent, source=source)
    return _finish(call, [outcome for _, _, outcome in accepted], names)


def _write_projects(call: Invocation, accepted: Sequence[tuple[Recipe, str, Outcome]]) -> None:
    from cutgen.export import standalone

    projects = [standalone.Project.of(recipe, name) for recipe, name, _ in accepted]
    files = [project.files() for project in projects]
    for project, own in zip(projects, files, strict=True):
        standalone.destination(call.folder(project.name)).check(own)
    for project, own, (_, name, outcome) in zip(projects, files, accepted, strict=True):
        standalone.destination(folder := call.folder(name)).write(own)
        header, script = folder / project.header, output.typed(folder / standalone.SCRIPT)
        lines = [
            output.line("call", f"{project.function}, declared in {header}"),
            output.line("build", f"with CMake, or `sh {script} CUTLASS_DIR`; build/main then checks and times it"),
        ]
        outcome.add(lines, function=project.function, header=header)


def _is_folder(call: Invocation, target: str) -> bool:
    """Returns whether a target of `build` is a path. A name in cutgen.toml wins over a folder."""
    return not call.project.names_kernel(target) and ("/" in target or os.path.lexists(target))


def _read_folder(call: Invocation, target: str) -> tuple[SourceFolder, Outcome]:
    from cutgen.export import standalone

    if call.flags["name"] is not None or call.flags["output"] is not None:
        raise Refused(f"{target} is a folder, which is built in place under its own name. Drop --name and -o.")
    if Path(target, dispatch.FILE_NAME).exists():
        raise Refused(f"{target} is a tuned model. Name one of the kernels in {Path(target, dispatch.KERNELS)}.")
    folder = SourceFolder.read(Path(target), standalone.remembered(Path(target))).with_options(call.options)
    document = {"name": folder.name, **folder.recipe.to_json(), "warnings": []}
    return folder, Outcome(folder.name, document, output.recipe_lines(folder.recipe))


def _build_folder(call: Invocation, folder: SourceFolder, outcome: Outcome) -> Kernel | None:
    from cutgen.export import standalone

    started = time.perf_counter()
    try:
        with output.working(f"building {folder.name}"):
            built = folder.build(call.builder())
    except KernelFailed as error:
        with outcome.catching():
            raise error
        return None
    _add_built(outcome, built, folder.path, time.perf_counter() - started)
    for path in standalone.refresh(built.artifact):
        output.notice(f"{path} was edited, so it still describes the kernel as it was. Delete it to get a new one.")
    return Kernel(built.artifact)


def _build_recipes(call: Invocation, accepted: Sequence[tuple[Recipe, str, Outcome]]) -> list[Kernel | None]:
    kernels: list[Kernel | None] = [None] * len(accepted)
    started = time.perf_counter()
    with output.working(f"building {accepted[0][1] if len(accepted) == 1 else f'{len(accepted)} kernels'}") as update:
        results = call.builder().build_all([(recipe, name) for recipe, name, _ in accepted], call.flags["jobs"])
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
    return kernels


@click.command()
@click.argument("names", nargs=-1, type=PATH_OR_NAME, metavar="[NAME|FOLDER]...")
@kernel_flags
@_name
@_output
@build_flags
@click.option("-j", "--jobs", type=click.IntRange(1), help="Most compilers at once. Default: as many as fit.")
def build(names: tuple[str, ...], **flags: Any) -> int:
    """Compile a kernel and, with a matching GPU, verify and time it.

    NAME is a kernel in cutgen.toml; with no NAME and no options, all of them. FOLDER's source and headers are
    compiled as they stand, with your edits.

    \b
    Examples:
      cutgen build generated/bias_gelu
      cutgen build --shape 16x28672x4096 --activation swiglu
      cutgen build --dtype e4m3 --scale-a row --scale-b col --shape 16x4096x4096
      cutgen build --family attention --paged --shape 1x8192 --batch 32
    """
    call = Invocation(flags)
    entries = call.entries(names)
    folders = {entry: _read_folder(call, entry) for entry in entries if entry and _is_folder(call, entry)}
    accepted = {entry: accept(call, entry, flags["name"]) for entry in entries if entry not in folders}
    for _, name, _ in accepted.values():  # a refusal comes before any compile
        check_destination(call.folder(name))
    kernels = dict(zip(accepted, _build_recipes(call, list(accepted.values())), strict=True)) if accepted else {}
    kernels |= {entry: _build_folder(call, *own) for entry, own in folders.items()}
    outcomes = {entry: folders[entry][1] if entry in folders else accepted[entry][2] for entry in entries}
    for entry, outcome in outcomes.items():
        if not (kernel := kernels[entry]):
            continue
        if reason := "--no-run was given." if flags["no_run"] else kernel.why_not_runnable():
            text = f"The kernel was neither verified nor timed. {reason}"
            outcome.add([output.line("not run", text)], not_run=reason)
        else:
            with outcome.catching():
                _run(kernel, outcome, True, all(kernel.problem.to_json().values()), not flags["no_baseline"])
        if support := output.chip_support(kernel.artifact):
            outcome.add([output.line(kernel.config.arch, support)], support=support)
    return _finish(call, list(outcomes.values()), names)


def _add_built(outcome: Outcome, built: pipeline.Built, folder: Path, seconds: float) -> None:
    outcome.add(
        [*output.edited_lines(built.artifact), *output.built_lines(built), output.line("folder", str(folder))],
        dir=folder,
        source=folder / SOURCE,
        cubin=folder / CUBIN,
        edited=built.artifact.edited,
        cached=built.cached,
        seconds=round(seconds, 3),
        **asdict(built.artifact.report),
        toolchain=built.artifact.toolchain,
        verified=False,
    )


def _runnable(call: Invocation, target: str | None) -> tuple[Kernel, Outcome]:
    """Opens the kernel in a folder, or builds the one that cutgen.toml or the options describe."""
    if target is not None and not call.project.names_kernel(target):
        if Path(target, dispatch.FILE_NAME).exists():
            raise Refused(f"{target} is a tuned model. Name one of the kernels in {Path(target, dispatch.KERNELS)}.")
        kernel = Kernel.load(target).with_options(**call.options)
        if reason := kernel.why_not_runnable():
            raise MachineLacks(reason)
        recipe, name = kernel.artifact.recipe, kernel.artifact.name
        document = {"name": name, **recipe.to_json(), "edited": kernel.artifact.edited}
        return kernel, Outcome(name, document, output.recipe_lines(recipe) + output.edited_lines(kernel.artifact))
    from cutgen.gpu.kernel import find_device_for

    recipe, name, outcome = accept(call, target)
    find_device_for(recipe.config.arch)  # before a minute of compiling
    with output.working(f"building {name}"):
        return Kernel(call.builder().build(recipe, name).artifact), outcome


@click.command()
@_target
@kernel_flags
@builder_flags
@model_check_flags
def verify(target: str | None, **flags: Any) -> int:
    """Check a kernel's results on the GPU against float64, or a whole model's against fp32.

    \b
    Examples:
      cutgen verify generated/bias_gelu --shape 100x3072x768
      cutgen verify --model HuggingFaceTB/SmolLM2-135M-Instruct --quantise fp8
    """
    call = Invocation(flags)
    if flags["model"] is not None:
        return verify_model(call, target)
    if flags["quantise"] is not None:
        raise Refused(_NEEDS_MODEL)
    if flags["text"]:
        raise Refused("--text is what --model reads. Give a model too, or drop it.")
    kernel, outcome = _runnable(call, target)
    outcome.add([], verified=False)
    with outcome.catching():
        _run(kernel, outcome, verify=True, profile=False)
    return _finish(call, [outcome])


@click.command()
@_target
@kernel_flags
@builder_flags
@no_baseline_flag
@click.option("--ncu", "with_ncu", is_flag=True, help="Add hardware counters from Nsight Compute.")
@click.option("--model", type=PATH_OR_NAME, help="Time a model's whole step, with FOLDER's tuned kernels.")
@quantise_flag
def profile(target: str | None, **flags: Any) -> int:
    """Time a kernel against the card's ceilings and cuBLAS, or a model's whole step.

    With --model, --shape is each sequence's new tokens by its context, and --batch counts the sequences.

    \b
    Examples:
      cutgen profile generated/bias_gelu --ncu
      cutgen profile --family norm --residual --shape 16x4096
      cutgen profile --model Qwen/Qwen3-8B --shape 1x512 --batch 16
    """
    from cutgen.gpu import ncu

    call = Invocation(flags)
    if flags["model"] is not None:
        return profile_model(call, target)
    if flags["quantise"] is not None:
        raise Refused(_NEEDS_MODEL)
    if flags["with_ncu"]:
        ncu.find_ncu()
    kernel, outcome = _runnable(call, target)
    with outcome.catching():
        _run(kernel, outcome, verify=False, profile=True, baseline=not flags["no_baseline"])
        if flags["with_ncu"]:
            with output.working("reading counters"):
                counters = ncu.read_counters(kernel.artifact, kernel.problem)
            outcome.add(output.counter_lines(counters), ncu=counters)
    return _finish(call, [outcome])
