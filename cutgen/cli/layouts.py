"""The `layout` command shows CuTe's algebra, thread maps, and the layouts of a built kernel."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np

from cutgen import cute
from cutgen.cli.flags import PATH, completing
from cutgen.cli.output import line, recipe_lines, table
from cutgen.cli.pictures import picture_flags, print_result, save_svg
from cutgen.core.errors import Refused, suggest
from cutgen.cute.tuples import show
from cutgen.runtime.kernel import Kernel

_LISTED = 1 << 16  # the most indices that are counted, or put in JSON

Report = tuple[dict[str, object], list[str]]


def _layout_report(layout: cute.Layout) -> Report:
    indices = layout.indices() if layout.size <= _LISTED and layout.rank <= 32 else None
    distinct = None if indices is None else len(np.unique(indices))
    facts = ("shape", "stride", "offset", "size", "cosize", "rank", "depth", "cpp")
    document = {
        **{name: getattr(layout, name) for name in facts},
        "swizzle": layout.swizzle and list(asdict(layout.swizzle).values()),
        "injective": None if distinct is None else distinct == layout.size,
        "indices": None if indices is None else indices.tolist(),
    }
    lines = [line("offset", str(layout.pointer_offset))] if layout.pointer_offset else []
    lines += [line("size", f"{layout.size:,}; cosize {layout.cosize:,}, rank {layout.rank}, depth {layout.depth}")]
    if indices is not None and distinct:
        low, high = int(indices.min()), int(indices.max())
        kind = "injective" if distinct == layout.size else f"not injective: {distinct:,} distinct"
        gaps = "no gaps" if distinct > high - low else "gaps"
        lines += [line("indices", f"{low:,} to {high:,}, {kind}, with {gaps}")]
    if layout.pointer_bits and layout.swizzle:
        lines += [line("swizzle", f"{layout.swizzle} is on bytes, which is {layout.element_swizzle} on these elements")]
    return document, lines


def _map_json(tv: cute.ThreadMap, thread: int | None) -> dict[str, object]:
    document = {name: getattr(tv, name) for name in ("name", "axes", "shape", "threads", "values", "row_major")}
    document |= {"layout": str(tv.layout), "thread_ids": tv.thread_ids or None}
    return document if thread is None else {**document, "elements": tv.elements(thread)}


def _thread_line(tv: cute.ThreadMap, thread: int) -> str:
    places = [show(place) for place in tv.elements(thread)]
    shown = " ".join(places[:256]) + (f" and {len(places) - 256:,} more" if len(places) > 256 else "")
    return line(f"T{thread}", f"{tv.name} ({','.join(tv.axes)}): {shown}")


def _atom_report(atom: cute.MMA | cute.Copy, maps: list[cute.ThreadMap], thread: int | None) -> Report:
    lines = [
        line({"source": "S", "destination": "D"}.get(tv.name, tv.name), f"(thread, value) to index: {tv.layout}")
        for tv in maps
    ]
    if isinstance(atom, cute.MMA) and not atom.b:
        lines += [line("note", f"{'B is' if atom.a else 'A and B are'} read from shared memory, and held by no thread")]
    lines += [] if thread is None else [_thread_line(tv, thread) for tv in maps]
    return {"threads": atom.threads, "maps": [_map_json(tv, thread) for tv in maps]}, lines


def _chosen_maps(atom: cute.MMA | cute.Copy, operand: str | None) -> list[cute.ThreadMap]:
    if operand is None:
        return atom.maps
    name = {"s": "source", "src": "source", "d": "destination", "dst": "destination"}.get(operand.lower(), operand)
    if maps := [tv for tv in atom.maps if tv.name.lower() == name.lower()]:
        return maps
    raise Refused(f"no thread of {atom.name} holds that operand. {suggest(operand, [tv.name for tv in atom.maps])}")


def _accumulator_lines(layouts: cute.KernelLayouts, thread: int | None) -> list[str]:
    if not (tv := layouts.accumulators):
        if thread is not None:
            raise Refused("this kernel's accumulators are in tensor memory, so no thread holds them. Drop --thread.")
        return [line("acc", f"in tensor memory, by {layouts.instruction}")]
    text = f"{tv.values} a thread, by {layouts.instruction}; (thread, value) to {show(tv.axes)}:\n{tv.layout}"
    return [line("acc", text), *([] if thread is None else [_thread_line(tv, thread)])]


def _kernel_report(kernel: Kernel, layouts: cute.KernelLayouts, thread: int | None) -> Report:
    buffers = [
        {**vars(own), "element": own.element and own.element.name, "layout": own.layout and str(own.layout)}
        for own in layouts.buffers
    ]
    tv, in_stages = layouts.accumulators, layouts.stages * layouts.stage_bytes
    document = {
        "name": kernel.artifact.name,
        **vars(layouts),
        "buffers": buffers,
        "threads": layouts.threads,
        "roles": [asdict(role) for role in layouts.roles],
        "accumulators": tv and _map_json(tv, thread),
    }
    rows = []
    for own in layouts.buffers:
        holds = "; ".join(filter(None, [f"{own.element} {show(own.axes)}" if own.element else "", own.note]))
        rows.append({"buffer": own.name, "offset": f"{own.offset:,}", "bytes": f"{own.bytes:,}", "holds": holds})
    budget = (
        f"{layouts.stages} x {layouts.stage_bytes:,} bytes, and {layouts.smem_bytes - in_stages:,} besides: "
        f"{layouts.smem_bytes:,} of {layouts.smem_limit:,}. At most {layouts.most_stages} fit."
    )
    lines = [
        kernel.artifact.name,
        *recipe_lines(kernel.artifact.recipe),
        line("stages", budget),
        *(line("threads", f"{role.first}-{role.last}: {role.job}") for role in layouts.roles),
        *_accumulator_lines(layouts, thread),
        "",
        table(rows, words=("buffer", "holds")),
        "",
        *(f"  {buffer.name}: {buffer.layout}" for buffer in layouts.buffers if buffer.layout),
    ]
    return document, lines


def _expression_report(text: str, operand: str | None, thread: int | None) -> tuple[Report, cute.Picture | None]:
    notes: list[str] = []
    value = cute.evaluate(text, notes.append)
    document: dict[str, object]
    lines: list[str] = []
    picture = None
    if isinstance(value, cute.MMA | cute.Copy):
        maps = _chosen_maps(value, operand)
        document, lines = _atom_report(value, maps, thread)
        picture = cute.Picture(str(value), [grid for tv in maps for grid in cute.draw(tv).grids], columns=2)
    elif operand is not None or thread is not None:
        raise Refused(f"--operand and --thread apply to an atom, such as m16n8k16, and the result is {show(value)}.")
    elif isinstance(value, cute.Layout):
        (document, lines), picture = _layout_report(value), cute.draw(value)
    elif isinstance(value, cute.Swizzle):
        document, picture = {"swizzle": list(asdict(value).values())}, cute.draw(value)
        lines = [line("flips", f"the bits of {value.target:#b} by those of {value.source:#b}")]
    else:
        document = {"value": value}
    kind = {cute.Layout: "layout", cute.Swizzle: "swizzle", cute.MMA: "mma", cute.Copy: "copy", int: "integer"}
    document = {"result": show(value), "kind": kind.get(type(value), "tuple"), **document, "notes": notes}
    return (document, [show(value), *lines, *(line("note", note) for note in notes)]), picture


@click.command()
@click.argument("expression", metavar="[EXPR]", required=False)
@click.option("--kernel", "folder", type=PATH, metavar="FOLDER", help="Show a built kernel.")
@click.option("--operand", metavar="A|B|C|S|D", shell_complete=completing("ABCSD"), help="Show only this operand.")
@click.option("--thread", type=int, metavar="T", help="List the elements that this thread holds.")
@picture_flags
def layout(expression: str | None, folder: Path | None, operand: str | None, thread: int | None, **flags: Any) -> None:
    """Evaluate and draw a CuTe layout or an atom, or show a built kernel's layouts.

    \b
    Examples:
      cutgen layout "composition((6,2):(8,2), (4,3):(3,1))"
      cutgen layout "Swizzle<3,0,3> o (_8,_8):(_8,_1)"
      cutgen layout "make_tiled_mma(m16n8k16, (2,2,1))" --svg mma.svg
      cutgen layout --kernel generated/bias_gelu
    """
    picture: cute.Picture | None
    if expression is not None and folder is None:
        (document, lines), picture = _expression_report(expression, operand, thread)
    elif folder is not None and expression is None and operand is None:
        kernel = Kernel.load(folder)
        layouts = cute.kernel_layouts(kernel)
        (document, lines), picture = _kernel_report(kernel, layouts, thread), cute.draw(layouts)
    else:
        raise Refused('give either an expression, such as "(4,8):(8,1)", or --kernel FOLDER without --operand.')
    if picture:
        save_svg(picture, flags["svg"])
    elif flags["svg"]:
        raise Refused(f"the result is {lines[0]}, which has no picture. Leave out --svg.")
    print_result(flags, document, lines, picture)
