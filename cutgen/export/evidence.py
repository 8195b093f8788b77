"""Verifies an export's kernels, and records which were verified and timed, on what card and with what toolchain."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from cutgen.core.errors import CutgenError
from cutgen.core.text import counted
from cutgen.export.library import Library, Route, Row
from cutgen.runtime.kernel import Kernel
from cutgen.store import runs

_STEP = "The step as a whole was not verified: `cutgen verify --model` checks it against transformers."
_OF_A_KERNEL = ("config", "toolchain", "sha256", "headers", "edited")  # keys of its manifest


def _was_checked_for_races(row: Row) -> bool:
    return "disturbed_runs" in (row.verification or {})


def verify_the_rest(library: Library, on_progress: Callable[[str], object] | None = None) -> Library:
    """Verifies each row that has no complete verification yet, where a GPU here can run it. A wrong kernel raises."""
    if all(map(_was_checked_for_races, library.rows)):
        return library
    from cutgen.gpu.verify import verify
    from cutgen.gpu.worker import Worker

    passed: dict[object, dict[str, Any]] = {}

    def verified(row: Row) -> Row:
        kernel, key = Kernel(row.artifact), (row.code, row.launch)
        if _was_checked_for_races(row) or kernel.why_not_runnable():
            return row
        if key not in passed:
            passed[key] = asdict(worker.call(verify, row.artifact, kernel.problem))
            with suppress(CutgenError):  # a read-only folder only costs another verification
                runs.record(row.artifact, kernel.problem, "verification", passed[key])
        return replace(row, verification=passed[key])

    def verified_route(route: Route) -> Route:
        return replace(route, rows=tuple(map(verified, route.rows)), step_rows=tuple(map(verified, route.step_rows)))

    with Worker(on_progress) as worker:
        operations = [replace(own, routes=tuple(map(verified_route, own.routes))) for own in library.operations]
    return replace(library, operations=tuple(operations))


def _summary(arch: str, routes: list[Route]) -> str:
    rows = [row for route in routes for row in route.all_rows]
    every = {row.code for row in rows}
    verified = every - {row.code for row in rows if not row.verification}
    timings = [timing for route in routes for timing in route.timings]
    count = f"{arch}: {counted(len(every), 'kernel')}"
    if edited := {row.code for row in rows if row.artifact.edited}:
        count += ", edited" if edited == every else f", {len(edited)} of them edited"
    if not verified and not timings:
        return f"{count}; compiled, not run on this chip. Nothing was verified or timed."
    passes = [row.verification for row in rows if row.verification]
    cards = ", ".join(sorted({run["card"] for run in passes}))
    checked = f"{'all' if verified == every else len(verified)} verified on {cards}" if verified else "none verified"
    cards = ", ".join(sorted({timing["card"] for timing in timings}))
    timed = f"{counted(len(timings), 'size')} timed on {cards}" if timings else "nothing was timed"
    elsewhere = ", ".join(sorted({run["code"] for run in passes if not run.get("on_own_chip", True)}))
    caveat = f" Compiled, not run on this chip: what ran was {elsewhere}." if elsewhere else ""
    return f"{count}; {checked}; {timed}.{caveat}"


def describe(library: Library) -> dict[str, Any]:
    kernels, step = library.kernels(), library.step
    by_arch: dict[str, list[Route]] = {}
    for route in (route for operation in library.operations for route in operation.routes):
        by_arch.setdefault(route.arch, []).append(route)

    def row_of(row: Row) -> dict[str, Any]:
        kernel, launch = kernels[row.code].name, asdict(row.launch)
        return {"first_m": row.first_m, "kernel": kernel, "launch": launch, "verification": row.verification}

    return {
        "summary": [_summary(arch, routes) for arch, routes in by_arch.items()] + ([_STEP] if step else []),
        "step": step and {"layout": step.layout, "operations": list(step.calls), "verified": False},
        "edited": any(row.artifact.edited for row in library.rows),
        "verified": all(row.verification for row in library.rows),
        "timed": all(route.timings for routes in by_arch.values() for route in routes),
        "operations": {
            operation.name: {
                "layer": operation.title,
                "spec": operation.spec.to_json(),
                **dict(zip("nk", operation.size or (None, None), strict=True)),
                "sizes": operation.sizes,
                "chips": {
                    route.arch: {"rows": list(map(row_of, route.rows)), "timings": list(route.timings)}
                    | ({"step_rows": list(map(row_of, route.step_rows))} if route.step_rows else {})
                    for route in operation.routes
                },
            }
            for operation in library.operations
        },
        "not_tuned": library.not_tuned,
        "kernels": {
            manifest["name"]: {key: manifest[key] for key in _OF_A_KERNEL if key in manifest}
            for manifest in (artifact.manifest() for artifact in kernels.values())
        },
    }
