"""Defines the commands that autotune kernels: sweep and tune."""

import hashlib
import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from cutgen.cli import output
from cutgen.cli.flags import (
    PATH,
    Invocation,
    builder_flags,
    invocation_flags,
    listed_kernel_flags,
    model_flags,
    no_baseline_flag,
    own_flag,
    plan_of,
    together,
)
from cutgen.cli.reports import report_lines
from cutgen.core.errors import Refused, quoted, suggest
from cutgen.core.options import parse_lists, parse_options
from cutgen.core.spec import Recipe
from cutgen.core.spellings import MAX_SIZE
from cutgen.store.results import Results
from cutgen.tune.report.analysis import Analysis

if TYPE_CHECKING:
    from cutgen.tune.setup import Settings

_LONGEST_BUDGET, _LONGEST_NAME = 40, 100  # characters
_MOST_TOLERANCE, _MOST_BARE_TOLERANCE = 10, 0.25
_UNITS = {"h": 3600, "m": 60, "s": 1}
_UNIT = r"(\d+\.?\d*|\.\d+) *(?:(h)(?:ours?|rs?)?|(m)(?:in(?:ute)?s?)?|(s)(?:ec(?:ond)?s?)?) *"


def _budget(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    word = re.sub(r"^([\d.]+)$", r"\1s", text.strip().lower())
    if re.fullmatch(f"(?:{_UNIT})+", word[:_LONGEST_BUDGET]) and len(word) <= _LONGEST_BUDGET:
        seconds = sum(float(number) * _UNITS["".join(units)] for number, *units in re.findall(_UNIT, word))
        if seconds > 0:
            return seconds
    raise Refused(f"--budget cannot be {quoted(text)}. Give a time such as 90s, 5m or 1h30m.")


def _tolerance(_: click.Context, __: click.Parameter, text: str) -> float:
    """Parses a tolerance. Without a percent sign, only a small fraction is unambiguous."""
    with suppress(ValueError):
        percent = text.strip().endswith("%")
        value = float(text.strip().removesuffix("%")) / (100 if percent else 1)
        if 0 <= value <= (_MOST_TOLERANCE if percent else _MOST_BARE_TOLERANCE):
            return value
    raise Refused(f"--tolerance cannot be {quoted(text)}. Give a percentage such as 2%.")


def _numbers(least: int, _: click.Context, flag: click.Parameter, texts: Sequence[str]) -> list[int]:
    words = [word for text in texts for word in re.split(r"[,; ]+", text.strip(",; "))]
    if not all(re.fullmatch(r"[0-9]{1,10}", word) and least <= int(word) <= MAX_SIZE for word in words):
        given = quoted(" ".join(texts))
        raise Refused(f"{flag.opts[0]} cannot be {given}. List whole numbers from {least}, with commas.")
    return sorted(set(map(int, words)))


_ordinals, _sizes = partial(_numbers, 0), partial(_numbers, 1)
_run_flags = together(
    click.option("--budget", metavar="TIME", callback=_budget, help="Wall time to spend, such as 90s or 5m."),
    click.option("--top", type=click.IntRange(1), help="Try only this many of the likeliest candidates at a size."),
    click.option("--dry-run", is_flag=True, help="Show the count and the expected time, and stop."),
    click.option("--compile-only", is_flag=True, help="Fill the cache and stop; needs no GPU."),
    click.option("-o", "--output", type=PATH, help="The run's folder. Default: under generated/."),
    click.option("-j", "--jobs", type=click.IntRange(1), help="Most compilers at once."),
    click.option("--gpus", metavar="0,1", multiple=True, callback=_ordinals, help="GPUs to use. Default: all."),
    click.option("--scheduler", metavar="ADDRESS", help="Compile and time on this Dask cluster."),
    no_baseline_flag,
    builder_flags,
)


def _carry_out(
    call: Invocation,
    name: str,
    budget: float,
    recipes: Sequence[Recipe],
    reported: int,
    facts: dict[str, Any],
    run: Callable[["Settings"], Results],
) -> dict[str, Any]:
    """Does the run, or as much of it as the flags ask, and prints the outcome unless it is wanted as JSON."""
    from cutgen.tune import setup

    flags, folder = call.flags, call.folder(name)
    machines = flags["jobs"], flags["gpus"], flags["scheduler"], not flags["no_baseline"]
    settings = setup.Settings(folder, budget, call.builder(), *machines, notice=output.notice, started=call.started)
    if flags["dry_run"]:
        document = facts | setup.forecast(settings, recipes, reported, flags["compile_only"])
        lines = output.forecast_lines(document)
    elif flags["compile_only"]:
        with output.working("compiling") as update:
            document = facts | setup.compile_only(replace(settings, update=update), recipes)
        lines = [f"{document['compiled']} kernels are in {document['cache']}."]
        lines += [f"{failure['kernel']}: {failure['message']}" for failure in document["failures"]] + facts["notes"]
        lines.append("Copy that folder to the machine with the GPU, and run the same command without --compile-only.")
    else:
        with output.working(f"timing {len(recipes):,} candidates") as update:
            analysis = Analysis(run(replace(settings, update=update)))
        document = {**analysis.to_json(), "dir": folder}
        where = f"The kernels are in {folder}. `cutgen report {output.typed(folder)}` draws the results."
        lines = [*report_lines(analysis), where]
    if not call.as_json:
        output.echo("\n".join(lines))
    return document


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@listed_kernel_flags
@click.option("--exhaustive", is_flag=True, help="Try every valid candidate.")
@_run_flags
def sweep(names: tuple[str, ...], **flags: Any) -> None:
    """Time configurations on the given shapes, and keep each shape's fastest verified kernel.

    Options that affect only speed take lists, as in --tile 128x256x64,128x128x64 --stages 3-5; those left out range
    over cutgen's own space. NAME is a [sweeps.NAME] table in cutgen.toml. The same command resumes a stopped run.

    \b
    Examples:
      cutgen sweep --shape 256x4096x4096 --bias
      cutgen sweep --shape 4096x4096x4096 --tile 128x256x64,128x128x64 --stages 3-5
      cutgen sweep --family attention --shape 4096x4096 --exhaustive --dry-run
    """
    from cutgen.tune import sweep as sweeping

    call = Invocation(flags)
    if flags["exhaustive"] and flags["top"]:
        raise Refused("--exhaustive tries every candidate, and --top only some. Give one of them.")
    entries: list[str | None] = [*dict.fromkeys(names)] or (
        [None] if call.options else [*call.project.sweeps] or [None]
    )
    if flags["output"] and len(entries) > 1:
        raise Refused("-o applies to one sweep, and there are several. Name one.")
    everything = flags["exhaustive"] or bool(flags["budget"])
    requests = (call.project.options(entry, call.options, "sweeps") for entry in entries)
    spaces = [sweeping.search_space(options, flags["top"], everything) for options in requests]
    documents, budget = [], flags["budget"] or math.inf
    for entry, space in zip(entries, spaces, strict=True):
        name = entry or f"sweep_{hashlib.sha256(repr(sorted(map(repr, space.candidates))).encode()).hexdigest()[:6]}"
        facts = {"name": name, "valid": space.valid, "pruned": space.pruned, "notes": space.notes}
        run = partial(sweeping.sweep, space, title=name)
        documents.append(_carry_out(call, name, budget, space.recipes, len(space.candidates), facts, run))
        call.started = time.monotonic()
    if call.as_json:
        output.print_json({"ok": True, **(documents[0] if len(documents) == 1 else {"sweeps": documents})})


@click.command()
@model_flags
@click.option("--m", metavar="1,16,...", multiple=True, callback=_sizes, help="M to search deepest and report.")
@click.option("--layer", "layers", metavar="NAME", multiple=True, help="Tune only these layers.")
@click.option("--max-kernels", type=click.IntRange(1), help="Keep at most this many compiled kernels.")
@click.option(
    "--tolerance", metavar="2%", default="1%", callback=_tolerance, help="Speed to trade for fewer kernels. Default 1%."
)
@click.option("--batch-invariant", is_flag=True, help="Keep a row's bits independent of M, and report the cost.")
@click.option("--constant-b", is_flag=True, help="Promise that no kernel still in flight writes a weight.")
@own_flag("arch", "Chip to tune for. Default: the GPU present, else sm_90a.")
@own_flag("mainloop", "Only builder, or only cute.")
@_run_flags
@invocation_flags
def tune(model: str, **flags: Any) -> None:
    """Find the fastest verified kernel for each of a model's operations at every M, and compare GEMMs with cuBLAS.

    MODEL is a config.json, a model's folder, a Hugging Face name, or a CSV or JSON list of shapes. The budget is 5m
    unless given. The same command resumes a stopped run.

    \b
    Examples:
      cutgen tune Qwen/Qwen3-8B --tp 2 --budget 5m
      cutgen tune config.json --layer o_proj --m 1,16,256 --constant-b
    """
    from cutgen.tune import model as tuning
    from cutgen.tune.grid import by_expected_gain

    call = Invocation(flags)
    plan = plan_of(model, flags)
    chip = parse_options({"arch": flags["arch"]})
    choices = parse_lists({"mainloop": flags["mainloop"], **chip})
    demands = {name: values[0] for name, values in choices.items()} | {"batch_invariant": flags["batch_invariant"]}
    layers = [replace(layer, options=layer.options | demands) for layer in plan.layers]
    plan = replace(
        plan, layers=layers, model=plan.model and replace(plan.model, batch_invariant=flags["batch_invariant"])
    )
    wishes = {name: flags[name] for name in ("tolerance", "max_kernels", "batch_invariant", "top", "constant_b")}
    goal = tuning.Goal(flags["m"], **wishes)
    calls, why_no_step = tuning.with_step(plan, goal, choices)
    if wanted := flags["layers"]:
        known = {layer.name: layer.runs_in or layer.name for layer in plan.layers} | {
            own.name: own.name for own in calls
        }
        if unknown := [name for name in wanted if name not in known]:
            raise Refused(f"{plan.name} has no layer {quoted(unknown[0])}. {suggest(unknown[0], known)}")
        goal = replace(goal, layers=[known[name] for name in wanted])
    elif why_no_step:
        plan = replace(plan, notes=[*plan.notes, why_no_step])
    budget = flags["budget"] or tuning.DEFAULT_BUDGET
    grids = tuning.grids_for(plan, calls, goal, budget, choices)
    # Runs that would write different tables get different folders.
    dtype = plan.layers[0].options["dtype"] if flags["dtype"] else ""
    degrees = [f"{flag}{degree}" for flag, degree in (("tp", plan.tp), ("ep", plan.ep)) if degree > 1]
    traits = [plan.name, *degrees, dtype, "invariant" if goal.batch_invariant else ""]
    if plan.model:
        traits += [plan.model.quantise or "", f"kv-{plan.model.kv_dtype}" if plan.model.kv_dtype else ""]
    traits += [*sorted(wanted), *chip.values()]
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", "-".join(filter(None, traits))).strip(".")[:_LONGEST_NAME] or "model"
    asked = [layer for layer in plan.calls if not wanted or layer.name in goal.layers]
    skipped = [f"{layer.name} is left out: {layer.not_covered}" for layer in asked if layer.not_covered]
    facts = {"name": name, "notes": plan.notes + skipped}
    reported = sum(point.is_anchor for grid in grids for point in grid.points)
    run = partial(tuning.tune, plan, grids, goal)
    document = _carry_out(call, name, budget, by_expected_gain(grids), reported, facts, run)
    if call.as_json:
        output.print_json({"ok": True, **document})
