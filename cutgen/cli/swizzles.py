"""The `swizzle` command predicts and measures bank conflicts."""

import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from cutgen import cute
from cutgen.cli.flags import PATH, Invocation, compiler_flags, completing, config_flag
from cutgen.cli.output import line, table, working
from cutgen.cli.pictures import picture_flags, print_result, save_svg
from cutgen.core.arch import HOPPER
from cutgen.core.errors import KernelFailed, Refused
from cutgen.core.files import File
from cutgen.core.text import counted
from cutgen.cute.access import PATTERNS, WIDTHS, access_name
from cutgen.cute.banks import count_conflicts, span
from cutgen.cute.elements import ELEMENTS
from cutgen.cute.measuring import METHODS, Reading
from cutgen.cute.search import write_access
from cutgen.cute.tile import read_tile_layout

_STORAGE = ("pad", "xor", "formula", "zigzag", "layout")
_ACCESS = ("access", "width", "write", "write_width")
_ABOUT_A_TILE = ("rows", "cols", "dtype", "compare", "suggest", "svg", *_STORAGE, *_ACCESS)
_ABOUT_MEASURING = ("method", "output", "nvcc", "ccbin")

_pattern_flag = partial(click.option, metavar="HOW", shell_complete=completing(PATTERNS))
_width_flag = partial(click.option, type=int, metavar="BYTES", shell_complete=completing(WIDTHS))


def _given(flags: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    return [name for name in names if flags[name] is not None and flags[name] is not False]


def _tile(flags: dict[str, Any]) -> cute.Tile:
    storage = {name: flags[name] for name in _given(flags, _STORAGE)}
    shape = [flags["rows"], flags["cols"]]
    dtype = "fp16" if "matrix" in access_name(flags["access"] or "row") else "fp32"
    if "layout" in storage:
        layout = storage["layout"] = read_tile_layout(storage["layout"])
        shape = [mode.size if given is None else given for given, mode in zip(shape, layout, strict=True)]
        dtype = f"uint{layout.pointer_bits}" if layout.pointer_bits else dtype
    if None in shape:
        raise Refused("give the tile with --rows and --cols, as in --rows 32 --cols 32 --dtype fp32 --access column.")
    return cute.Tile(shape[0], shape[1], dtype if flags["dtype"] is None else flags["dtype"], **storage)


def _access_json(conflicts: cute.Conflicts) -> dict[str, object]:
    counts = {name: getattr(conflicts, name) for name in ("ways", "instructions", "phases", "wavefronts", "broadcasts")}
    worst = [asdict(lane) for lane in conflicts.worst_phase]
    return {**counts, "access": conflicts.access.name, "width": conflicts.access.width, "worst_phase": worst}


def _tile_json(read: cute.Conflicts, write: cute.Conflicts | None) -> dict[str, object]:
    tile = read.tile
    return {
        **_access_json(read),
        "write": write and _access_json(write),
        **{name: getattr(tile, name) for name in ("rows", "cols", "name", "args", "bytes", "wasted_bytes")},
        "dtype": tile.element.name,
        "swizzle": tile.swizzle and tile.swizzle.cpp,
        "layout": tile.layout and str(tile.layout),
        "cpp": tile.cpp(),
    }


def _access_line(label: str, conflicts: cute.Conflicts) -> str:
    counts = {"wavefront": conflicts.wavefronts, "phase": conflicts.phases, "instruction": conflicts.instructions}
    text = f"{conflicts.access.summary}: {conflicts.verdict}\n"
    text += "{} for {} in {}".format(*(counted(count, noun) for noun, count in counts.items()))
    if conflicts.broadcasts:
        text += f"; {conflicts.broadcasts:,} lanes are served by broadcast"
    if conflicts.ways > 1:
        words = {lane.address // 4: lane.banks[0] for lane in conflicts.worst_phase}
        first, last = conflicts.worst_phase[0], conflicts.worst_phase[-1]
        text += (
            f"\nlanes {first.lane}-{last.lane}, from ({first.row},{first.col}) to ({last.row},{last.col}), "
            f"ask bank {Counter(words.values()).most_common(1)[0][0]} for {conflicts.ways} different words"
        )
    return line(label, text)


def _tile_lines(read: cute.Conflicts, write: cute.Conflicts | None) -> list[str]:
    tile = read.tile
    lines = [f"{tile}: {read.verdict}", _access_line("read", read), *([_access_line("write", write)] if write else [])]
    too_large = f"; a Hopper block has only {HOPPER.smem_per_block:,}" if tile.bytes > HOPPER.smem_per_block else ""
    lines.append(line("memory", f"{tile.bytes:,} bytes, {tile.wasted_bytes:,} bytes wasted{too_large}"))
    if tile.formula:
        equal = "no Swizzle<B,M,S>"
        if tile.swizzle:
            equal = tile.swizzle.cpp if tile.swizzle.bits else "the plain order"
        lines.append(line("formula", f"no two elements collide, and it equals {equal}"))
    return [*lines, line("layout", str(tile.layout))] if tile.layout else lines


def _comparison_lines(choices: dict[str, cute.Choice]) -> list[str]:
    plain = choices["plain"].read
    facts: dict[str, Callable[[cute.Choice], str]] = {
        "stored as": lambda choice: choice.tile.name,
        "read": lambda choice: f"{choice.read.ways}-way",
        "write": lambda choice: f"{choice.write.ways}-way",
        "wavefronts": lambda choice: f"{choice.read.wavefronts + choice.write.wavefronts:,}",
        "bytes": lambda choice: f"{choice.tile.bytes:,}",
        "bytes wasted": lambda choice: f"{choice.tile.wasted_bytes:,}",
    }
    rows = [{"": label, **{kind: fact(choice) for kind, choice in choices.items()}} for label, fact in facts.items()]
    for lane in plain.worst_phase:
        banks = {
            kind: span(choice.read.lane(plain.worst_instruction, lane.lane).banks) for kind, choice in choices.items()
        }
        rows.append({"": f"banks of ({lane.row},{lane.col})", **banks})
    return [
        f"{plain.tile.rows}x{plain.tile.cols} {plain.tile.element}",
        line("read", plain.access.summary),
        line("write", choices["plain"].write.access.summary),
        "",
        table(rows, words=("",)),
    ]


def _suggestion_lines(choice: cute.Choice) -> list[str]:
    lines = [*_tile_lines(choice.read, choice.write), line("flags", shlex.join(choice.tile.args) or "(none)")]
    if not choice.conflict_free:
        lines.append(line("note", "no padding or swizzle frees both the write and the read; this comes closest"))
    return [*lines, "", choice.tile.cpp()]


def _reading_json(reading: Reading) -> dict[str, object]:
    return {
        "kernel": reading.kernel,
        "tile": str(reading.predicted.tile),
        "access": reading.predicted.access.summary,
        "ways": reading.predicted.ways,
        "measured_ways": reading.ways,
        **{name: getattr(reading, name) for name in ("expected", "measured", "agrees")},
    }


def _measurement_lines(measurement: cute.Measurement) -> list[str]:
    unit = "wavefronts" if measurement.method == "ncu" else "cycles"
    rows = [
        {
            "kernel": reading.kernel,
            "tile": reading.predicted.tile,
            "access": reading.predicted.access.summary,
            "predicted": f"{reading.predicted.ways}-way",
            "measured": "-" if reading.ways is None else f"{round(reading.ways, 2):g}-way",
            unit: f"{reading.expected:g}",
            "seen": f"{reading.measured:.2f}",
            "": "" if reading.agrees else "DIFFERS",
        }
        for reading in measurement.readings
    ]
    where = f"on the {measurement.card}, by {measurement.method}"
    agreeing = sum(reading.agrees for reading in measurement.readings)
    return [
        f"{agreeing} of {len(rows)} predictions agree {where}. Every result was right.",
        *([line("note", f"timed, since {measurement.why_not_ncu}")] if measurement.why_not_ncu else []),
        table(rows, words=("kernel", "tile", "access")),
    ]


def _measure(reads: list[cute.Conflicts], flags: dict[str, Any]) -> cute.Measurement:
    call, file = Invocation(flags), flags["output"] and File(flags["output"], "cutgen swizzle --measure")
    if file:
        file.check()
    with working("measuring"):
        measurement = cute.measure(reads, flags["method"] or "auto", call.nvcc, call.ccbin)
    if file:
        file.write(measurement.source)
    return measurement


def _predict(flags: dict[str, Any]) -> tuple[dict[str, Any], list[str], list[cute.Conflicts], cute.Picture]:
    """Returns a prediction's JSON and text, the reads that it covers, and its picture."""
    tile, access = _tile(flags), "column" if flags["access"] is None else flags["access"]
    both = access, flags["width"], flags["write"], flags["write_width"]
    document: dict[str, Any] = {}
    lines: list[str] = []
    write: cute.Conflicts | None = None
    choices = cute.compare(tile, *both) if flags["compare"] else {}
    if choices:
        asked = next((each for each in choices.values() if each.tile.args == tile.args), choices["plain"])
        read, write = asked.read, asked.write
        document["compare"] = [{"kind": kind, **_tile_json(each.read, each.write)} for kind, each in choices.items()]
        lines += _comparison_lines(choices)
    if flags["suggest"]:
        best = cute.suggest(choices["plain"].tile if choices else tile, *both)
        read, write = best.read, best.write
        document["conflict_free"] = best.conflict_free
        lines += ([""] if lines else []) + _suggestion_lines(best)
    elif not choices:
        read = cute.conflicts(tile, access, flags["width"])
        if _given(flags, ("write", "write_width")):
            write = count_conflicts(tile, write_access(tile, read.access, *both[2:]))
        lines = _tile_lines(read, write)
    document = _tile_json(read, write) | document
    document["offsets"] = read.tile.offsets.tolist() if tile.rows * tile.cols <= 1 << 16 else None
    reads = {str(each.tile): each for each in [*(choice.read for choice in choices.values()), read]}
    return document, lines, list(reads.values()), cute.draw(choices or read)


@click.command()
@click.option("--rows", type=int, help="The tile's rows.")
@click.option("--cols", type=int, help="Its columns, which are contiguous.")
@click.option(
    "--dtype", metavar="TYPE", shell_complete=completing(ELEMENTS), help="Default: fp16 for ldmatrix, else fp32."
)
@_pattern_flag("--access", help=f"{', '.join(PATTERNS)}; or lane t's 'ROW, COL'. Default: column.")
@_width_flag("--width", help="What a lane reads: up to 16. Default: one element.")
@click.option("--pad", type=int, metavar="N", help="Add N elements to each row.")
@click.option("--xor", metavar="B,M,S", help="Apply Swizzle<B,M,S> to element offsets.")
@click.option("--formula", metavar="EXPR", help="The physical column of row r and column c, such as 'c ^ (r & 7)'.")
@click.option("--zigzag", is_flag=True, help="Store the tile as layers of 16 columns.")
@click.option("--layout", metavar="EXPR", help="Store the tile as this CuTe layout.")
@_pattern_flag("--write", help="How the tile is written; as --access. Default: row.")
@_width_flag("--write-width", help="What a lane writes. Default: as it reads.")
@click.option("--compare", is_flag=True, help="Set plain, padded and swizzled side by side.")
@click.option("--suggest", is_flag=True, help="Find the cheapest layout with no conflicts, and print its C++.")
@click.option("--measure", is_flag=True, help="Check the prediction on the GPU; with no tile, on standard kernels.")
@click.option("--method", type=click.Choice(METHODS), help="How to measure. Default: ncu if it can, else timing.")
@click.option("-o", "--output", type=PATH, help="Keep the measured CUDA source in this file.")
@compiler_flags
@config_flag
@picture_flags
def swizzle(**flags: Any) -> int:
    """Show a shared-memory tile's banks and conflicts, and what padding or a swizzle does to them.

    With --measure, exits with 1 if the GPU disagrees with a prediction.

    \b
    Examples:
      cutgen swizzle --rows 32 --cols 32 --dtype fp32 --access column --pad 1
      cutgen swizzle --rows 16 --cols 64 --dtype fp16 --access ldmatrix --xor 3,3,3
      cutgen swizzle --rows 64 --cols 32 --dtype bf16 --access ldmatrix --suggest
      cutgen swizzle --measure
    """
    if not flags["measure"] and (idle := _given(flags, _ABOUT_MEASURING)):
        raise Refused(f"--{idle[0]} applies only with --measure.")
    document: dict[str, Any] = {}
    lines: list[str] = []
    reads: list[cute.Conflicts] = []
    picture = None
    if not flags["measure"] or _given(flags, _ABOUT_A_TILE):
        document, lines, reads, picture = _predict(flags)
        save_svg(picture, flags["svg"])
    agrees = True
    if flags["measure"]:
        measurement = _measure(reads, flags)
        agrees = measurement.agrees
        document = {"ways": max(reading.predicted.ways for reading in measurement.readings), **document}
        document["readings"] = [_reading_json(reading) for reading in measurement.readings]
        document |= {name: getattr(measurement, name) for name in ("card", "method", "why_not_ncu", "agrees")}
        lines += ([""] if lines else []) + _measurement_lines(measurement)
    is_one_table = not (flags["compare"] or flags["suggest"] or flags["measure"])
    print_result(flags, {"ok": agrees, **document}, lines, picture if is_one_table else None)
    return 0 if agrees else KernelFailed.exit_status
