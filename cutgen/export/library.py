"""Gathers kernels and tunes into a library of operations, each with a dispatch table for each chip."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from cutgen.core.arch import HOPPER
from cutgen.core.errors import Refused, WrongResult, quoted
from cutgen.core.signature import Signature
from cutgen.core.spec import Launch, Spec
from cutgen.export.names import operation_names
from cutgen.families import family
from cutgen.families.pipeline import check_name
from cutgen.jit.artifact import MANIFEST, Artifact
from cutgen.models import plan_stored
from cutgen.models.call import Call
from cutgen.models.layer import Plan
from cutgen.models.step import Step, step_or_reason
from cutgen.runtime.kernel import Kernel
from cutgen.runtime.tuned import Tuned
from cutgen.store import dispatch, results, runs
from cutgen.store.dispatch import Dispatch
from cutgen.store.results import Results


@dataclass(frozen=True)
class Row:
    """Serves every M from `first_m` until the next row's, with the launch choices of the artifact's recipe."""

    first_m: int
    artifact: Artifact
    verification: dict[str, Any] | None = None

    @property
    def code(self) -> str:
        return runs.code_of(self.artifact)

    @property
    def launch(self) -> Launch:
        return self.artifact.recipe.launch

    @property
    def constant_b(self) -> bool:
        return self.artifact.recipe.spec.constant_b


@dataclass(frozen=True)
class Route:
    """Holds one chip's kernels for an operation, and their times. Any `step_rows` serve inside the step."""

    rows: tuple[Row, ...]
    timings: tuple[dict[str, Any], ...] = ()
    step_rows: tuple[Row, ...] = ()

    @property
    def all_rows(self) -> tuple[Row, ...]:
        return self.rows + self.step_rows

    @property
    def arch(self) -> str:
        return self.rows[0].artifact.recipe.config.arch


@dataclass(frozen=True)
class Operation:
    """`title` is the layer's or kernel's own name, and `size` the N and K that a layer was tuned for.

    `sizes` are the layer's others, such as its number of experts.
    """

    title: str
    size: tuple[int, int] | None
    routes: tuple[Route, ...]
    name: str = ""
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def tuned_sizes(self) -> dict[str, int]:
        """Returns those of the Signature's sizes that the layer fixes."""
        known = {"n": self.size[0], "k": self.size[1], **self.sizes} if self.size else {}
        return {name: known[name] for name in self.signature.sizes if name in known}

    def computes(self, call: Call) -> bool:
        return bool(self.size and call.is_run_by(self.routes[0].rows[0].artifact.recipe, *self.size, self.sizes))

    @property
    def is_plain(self) -> bool:
        """Returns whether the operation is only an epilogue of a @ b."""
        return family(self.spec.family).is_linear_layer(self.spec)

    @property
    def reads_weights_early(self) -> bool:
        return any(row.constant_b and row.launch.pdl for route in self.routes for row in route.rows)

    @property
    def spec(self) -> Spec:
        return self.routes[0].rows[0].artifact.recipe.spec

    @property
    def signature(self) -> Signature:
        return family(self.spec.family).signature(self.spec)

    @property
    def formula(self) -> str:
        return family(self.spec.family).formula(self.spec)


@dataclass(frozen=True)
class Untuned:
    """Holds the cost model's kernels for a model, and why any of its layers has none."""

    plan: Plan
    operations: list[Operation]
    not_covered: dict[str, str]


Source = Kernel | Untuned | str | os.PathLike[str]


@dataclass(frozen=True)
class Library:
    name: str
    operations: tuple[Operation, ...]
    not_tuned: dict[str, str] = field(default_factory=dict)
    step: Step | None = None  # whose calls are the titles of operations

    @property
    def rows(self) -> list[Row]:
        return [row for operation in self.operations for route in operation.routes for row in route.all_rows]

    def kernels(self) -> dict[str, Artifact]:
        """Returns each distinct kernel by its code's hash, under a name that no other has."""
        by_code: dict[str, Artifact] = {}
        for row in self.rows:
            if (code := row.code) not in by_code:
                name = check_name(row.artifact.name)
                is_taken = any(name == other.name for other in by_code.values())
                by_code[code] = replace(row.artifact, name=f"{name[:90]}_{code[:6]}" if is_taken else name)
        return by_code


def library_of(
    name: str, operations: Sequence[Operation], not_tuned: dict[str, str] | None = None, step: Step | None = None
) -> Library:
    names = operation_names((operation.title for operation in operations), has_step=bool(step))
    if not step:
        operations = [replace(own, routes=tuple(replace(r, step_rows=()) for r in own.routes)) for own in operations]
    named = (replace(operation, name=own) for operation, own in zip(operations, names, strict=True))
    return Library(name, tuple(named), not_tuned or {}, step)


def is_tuned(folder: str | os.PathLike[str]) -> bool:
    """Returns whether a folder holds a tuned model and not a built kernel, and refuses one that holds neither."""
    if not any(Path(folder, name).exists() for name in (dispatch.FILE_NAME, MANIFEST)):
        raise Refused(
            f"{folder} is not a built kernel or a tuned model. Give a folder that `cutgen build` or `cutgen tune` "
            "wrote, or one shape's folder from a sweep."
        )
    return Path(folder, dispatch.FILE_NAME).exists()


def _of_kernel(artifact: Artifact) -> Operation:
    newest_first = runs.results_of(artifact, "verification")[::-1]
    row = Row(1, artifact, max(newest_first, key=lambda run: run.get("on_own_chip", True), default=None))
    return Operation(artifact.name, None, (Route((row,), tuple(runs.results_of(artifact, "profile"))),))


def _timings(measured: Results | None, layer: str, rows: Sequence[Row], card: str) -> Iterator[dict[str, Any]]:
    """Returns the tune's times of the kernels that the table still holds, in the form that `cutgen profile` gives."""
    for point in measured.points if measured and measured.card == card else ():
        serving = [row for row in rows if row.first_m <= point.m][-1]
        if (point.layer, point.kernel) == (layer, serving.artifact.name):
            problem = {name: getattr(point, name) for name in results.SHAPE} | point.sizes
            times = {name: asdict(point)[name] for name in ("seconds", "baseline", "baseline_seconds")}
            ran = {"card": card, "code": (serving.verification or {}).get("code", "")}
            yield {**ran, "problem": problem, **times, "ratio": point.ratio}


def _of_tuned(folder: Path, table: Dispatch, constant_b: bool) -> Iterator[Operation]:
    tuned = Tuned.load(folder, constant_b=constant_b)
    measured = Results.open(folder) if (folder / results.FILE_NAME).exists() else None

    def row_of(name: str, row: dispatch.Row) -> Row:
        artifact = tuned[name].kernel_of(row).artifact
        is_the_one_tried = artifact.toolchain == table.toolchain and not artifact.edited  # nor rebuilt since
        return Row(row.first_m, artifact, row.verification if is_the_one_tried else None)

    for name, route in table.layers.items():
        rows, step_rows = (tuple(row_of(name, row) for row in own) for own in (route.rows, route.step_rows))
        as_timed = [row.launch for row in rows] == [row.launch for row in route.rows]
        timings = _timings(measured, name, rows, table.card) if as_timed and all(r.verification for r in rows) else ()
        yield Operation(name, (route.n, route.k), (Route(rows, tuple(timings), step_rows),), sizes=route.sizes)


def _step_of(plan: Plan, operations: Sequence[Operation]) -> tuple[Step | None, dict[str, str]]:
    """Returns a tuned model's step if the operations are all there, or else why there is none."""
    chips = {route.arch for operation in operations for route in operation.routes}
    step, reason = step_or_reason(plan, HOPPER.name if HOPPER.name in chips else min(chips))
    held = {operation.title: operation for operation in operations}
    calls = step.calls.values() if step else ()
    if missing := [call.name for call in calls if call.name not in held or not held[call.name].computes(call)]:
        step, reason = None, f"it also needs {', '.join(missing)}. Tune the whole model into the same folder."
    return step, {"step": reason} if reason else {}


def _join(first: Operation, second: Operation) -> Operation:
    """Merges two chips' forms of one operation."""
    is_same_spec = replace(first.spec, constant_b=second.spec.constant_b) == second.spec
    if not is_same_spec or (first.size, first.sizes) != (second.size, second.sizes):
        raise Refused(f"two layers are named {quoted(first.title)}, and they differ. Export them as two libraries.")
    if second.routes[0].arch in (route.arch for route in first.routes):
        raise Refused(
            f"{quoted(first.title)} is given twice for {second.routes[0].arch}. Give one kernel or tuned folder for "
            "each chip; `cutgen tune` chooses among kernels by M."
        )
    return replace(first, routes=first.routes + second.routes)


def collect(name: str, sources: Source | Sequence[Source], constant_b: bool = False) -> Library:
    """Gathers a library. Layers of one name, and kernels of one Spec on different chips, become one operation."""
    merged: dict[str | Spec, Operation] = {}
    not_tuned: dict[str, str] = {}
    plan = None
    for source in [sources] if isinstance(sources, Kernel | Untuned | str | os.PathLike) else sources:
        if not isinstance(source, Kernel | str | os.PathLike | Untuned):
            raise Refused(f"cannot export {quoted(source)}. Give a Kernel, its folder, or a tuned model's folder.")
        if isinstance(source, Untuned):
            operations, not_tuned, plan = source.operations, not_tuned | source.not_covered, plan or source.plan
        elif isinstance(source, Kernel) or not is_tuned(source):
            operations = [_of_kernel((source if isinstance(source, Kernel) else Kernel.load(source)).artifact)]
        else:
            table = Dispatch.open(Path(source))
            operations, not_tuned = list(_of_tuned(Path(source), table, constant_b)), not_tuned | table.not_tuned
            if table.model and not plan:
                plan = plan_stored(table.model, Path(source, dispatch.FILE_NAME))
        for operation in operations:
            key = operation.title if operation.size else operation.spec
            if not operation.size and key in merged and operation.routes[0].arch == merged[key].routes[0].arch:
                key = operation.title  # two kernels for one chip stay two operations, under their own names
            merged[key] = _join(merged[key], operation) if key in merged else operation
    operations = list(merged.values())
    if not operations:
        raise Refused("there is nothing to export. Give a Kernel, its folder, or a tuned model's folder.")
    if len(operations) == 1 and not operations[0].size:
        operations = [replace(operations[0], title="run")]
    step, without_step = _step_of(plan, operations) if plan else (None, {})
    library = library_of(name, operations, not_tuned | without_step, step)
    for artifact in (row.artifact for row in library.rows):
        if failures := runs.failures_of(artifact):
            raise WrongResult(
                f"{artifact.folder} failed verification, so it is not used: {failures[-1]} "
                "If the GPU was at fault, repeat that `cutgen verify`."
            )
    return library
