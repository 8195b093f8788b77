"""These functions format what the commands print. Results go to standard output, and progress to standard error."""

import json
import re
import shlex
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from cutgen.core.arch import HOPPER
from cutgen.core.errors import writing_to
from cutgen.core.options import OPTIONS, show, to_args
from cutgen.core.spec import Problem, Recipe
from cutgen.core.text import counted
from cutgen.families import family
from cutgen.families.checking import Verdict
from cutgen.families.pipeline import Built
from cutgen.jit.artifact import Artifact
from cutgen.jit.cache import Cache, default_root

if TYPE_CHECKING:
    from cutgen.gpu.profile import Profile
    from cutgen.gpu.verify import Verification


def write(text: str) -> None:
    with writing_to("standard output", "Send it somewhere else."):
        click.echo(text)


def print_json(document: Mapping[str, object]) -> None:
    write(json.dumps(document, indent=2, default=str))


def echo(text: str) -> None:
    """Prints text that may hold names from a user's files, without the control characters that drive a terminal."""
    write(re.sub(r"[\0-\t\v-\x1f\x7f-\x9f\ud800-\udfff]", "?", text))


def result(as_json: bool, document: Mapping[str, object], lines: Iterable[str]) -> None:
    """Prints a command's result as JSON or as text. The document is `ok` unless it says otherwise."""
    if as_json:
        print_json({"ok": True, **document})
    else:
        echo("\n".join(lines))


def notice(text: str) -> None:
    click.echo(f"note: {text}", err=True)


def typed(value: object) -> str:
    return shlex.quote(str(value))


def table(rows: Sequence[Mapping[str, object]], words: Collection[str] = ()) -> str:
    """Returns a table that aligns the columns in `words` left and the others right, and omits empty columns."""
    columns = [[name, *(str(row[name]) for row in rows)] for name in rows[0] if any(row[name] != "" for row in rows)]
    padded = [
        [cell.ljust(width) if column[0] in words else cell.rjust(width) for cell in column]
        for column in columns
        for width in [max(map(len, column))]
    ]
    return "\n".join(f"  {'  '.join(cells)}".rstrip() for cells in zip(*padded, strict=True))


def line(label: str, text: str) -> str:
    return f"  {label:<10}{text}".replace("\n", "\n" + " " * 12)


@contextmanager
def working(title: str) -> Iterator[Callable[[str], None]]:
    """Shows a spinner on a terminal, or a line every few seconds in a log. Yields a function that sets its text."""
    if not sys.stderr.isatty():
        last = time.monotonic()

        def log(text: str) -> None:
            nonlocal last
            if time.monotonic() - last > 5:
                last = time.monotonic()
                click.echo(f"{text}...", err=True)

        click.echo(f"{title}...", err=True)
        yield log
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=None)
        yield lambda text: progress.update(task, description=text)


def recipe_lines(recipe: Recipe) -> list[str]:
    """Describes a recipe, without the choices that its family does not have."""
    spec, config, takes = recipe.spec, recipe.config, family(recipe.spec.family).TAKES
    what = [spec.epilogue] if spec.family == "gemm" else [spec.family, spec.epilogue]
    operands = spec.dtype if spec.b_dtype == spec.dtype else f"{spec.dtype} and {spec.b_dtype}"
    layout = f", layout {spec.layout}" if "layout" in takes else ""
    traits = shlex.join(to_args({name: value for name, value in spec.traits if name in OPTIONS}))
    how = {"mainloop": f"{config.mainloop} mainloop", "tile": f"tile {show(config.tile)}"}
    if config.warp_tile:
        how |= {"warp_tile": f"warp tile {show(config.warp_tile)}", "stages": counted(config.stages, "stage")}
    else:
        how |= {"stages": counted(config.stages, "stage"), "cluster": f"cluster {show(config.cluster)}"}
        how |= {"schedule": config.schedule} | ({"swap": "swapped"} if config.swap else {})
    return [
        line("computes", f"{'; '.join(filter(None, what))}; {operands} to {spec.out_dtype}{layout}"),
        *([line("with", traits)] if traits else []),
        line("kernel", ", ".join([config.arch, *(words for name, words in how.items() if name in takes)])),
    ]


def warning_lines(verdict: Verdict) -> list[str]:
    lines = [line("warning", f"{warning.message} [{warning.rule}]") for warning in verdict.warnings]
    lines += [line("problem", f"{problem.message} [{problem.rule}]") for problem in verdict.problems]
    if verdict.problems or verdict.spills:
        lines.append(line("nearest", shlex.join(verdict.nearest_args) or "(the defaults)"))
    return lines


def verdict_lines(verdict: Verdict) -> list[str]:
    if not verdict.recipe:
        return warning_lines(verdict)
    spills = "spills" if verdict.spills else "no spills"
    needs = f"{verdict.smem_bytes:,} bytes of shared memory, {verdict.accumulator_registers} accumulator registers"
    return [*recipe_lines(verdict.recipe), line("expect", f"{needs}, {spills}"), *warning_lines(verdict)]


def built_lines(built: Built) -> list[str]:
    report, toolchain = built.artifact.report, built.artifact.toolchain
    when = "from the cache" if built.cached else f"in {report.compile_seconds:.1f} s"
    memory = f"{report.smem_bytes:,} bytes of shared memory, {report.spill_bytes:,} bytes spilled"
    present = {True: "{}", False: "no {}", None: "{} not checked (no cuobjdump)"}
    sass = f"{present[report.tma].format('TMA')}, {report.mma or present[report.wgmma].format('wgmma')}"
    return [
        line("compiled", f"{when}, by nvcc {toolchain['nvcc']} with CUTLASS {toolchain['cutlass']}"),
        line("uses", f"{report.registers} registers, {memory}"),
        line("SASS", sass),
        *(line("ptxas", warning) for warning in report.ptxas_warnings),
    ]


def edited_lines(artifact: Artifact) -> list[str]:
    return [line("edited", ", ".join(artifact.edited))] if artifact.edited else []


def chip_support(artifact: Artifact) -> str | None:
    """Says whether a kernel has run on its own chip. Returns None for Hopper, which cutgen is tested on."""
    if artifact.recipe.config.arch == HOPPER.name:
        return None
    card = Cache(default_root()).own_chip_card(artifact)
    return f"verified on {card}" if card else "compiled, not run on this chip"


def verification_lines(passed: "Verification") -> list[str]:
    return [
        *([] if passed.on_own_chip else [line("ran", f"the {passed.code}; this is not the chip that it is for")]),
        line("verified", f"on {passed.card}: {passed.cases} cases, {passed.elements:,} elements within their bounds"),
        line("error", f"largest {passed.largest_error:.3g}, cosine similarity {passed.cosine:.7f}"),
    ]


def profile_lines(recipe: Recipe, timed: "Profile") -> list[str]:
    shape = family(recipe.spec.family).describe(Problem.of(**timed.problem))
    ceiling = (
        f"{'rated' if timed.ceiling_is_rated else 'measured'} {timed.ceiling_tflops:.0f} TFLOP/s"
        if timed.bound == "compute"
        else f"measured {timed.ceiling_tb_per_second:.2f} TB/s"
    )
    rates = f"{timed.tflops:.1f} TFLOP/s, {timed.tb_per_second:.2f} TB/s"
    versus = f"no comparison: {timed.why_no_baseline}"
    if timed.baseline_seconds:
        versus = f"{timed.ratio:.2f}x the speed of {timed.baseline} ({timed.baseline_seconds * 1e6:.1f} us)"
    return [
        line("time", f"{timed.seconds * 1e6:.1f} us at {shape}: {rates}"),
        *([line("timed", f"the {timed.code}, on {timed.card}")] if "PTX" in timed.code else []),
        line("bound", f"by {timed.bound}, at {timed.share_of_ceiling:.0%} of this card's {ceiling}"),
        line("waves", f"{timed.waves}, with {timed.idle_sms_in_last_wave} of {timed.sms} SMs idle in the last"),
        *([line("staged", "the time includes copying an operand into the workspace")] if timed.staged else []),
        line("baseline", versus),
    ]


def counter_lines(counters: Mapping[str, float]) -> list[str]:
    text = (
        "compute {compute_percent:.0f}% and memory {memory_percent:.0f}% of peak, occupancy {occupancy_percent:.0f}%, "
        "L2 hit rate {l2_hit_percent:.0f}%, {bank_conflicts:,.0f} bank conflicts"
    )
    return [line("ncu", text.format(**counters))]


def forecast_lines(plan: Mapping[str, Any]) -> list[str]:
    def duration(seconds: float) -> str:
        return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"

    of_all = f", the likeliest of {plan['valid']:,} that are valid" if plan.get("valid", 0) > plan["trials"] else ""
    pruned = ", ".join(f"{count:,} for {rule}" for rule, count in plan.get("pruned", {}).items())
    return [
        plan["name"],
        line("trials", f"{plan['trials']:,}{of_all}"),
        *([line("pruned", pruned)] if pruned else []),
        line("kernels", f"{plan['kernels']:,}, of which {plan['to_compile']:,} are still to compile"),
        line("time", f"about {duration(plan['expected_seconds'])} on this machine"),
        *(line("note", note) for note in plan["notes"]),
    ]
