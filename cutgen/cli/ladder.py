"""The `ladder` command builds and times a series of GEMM kernels, from naive to wgmma."""

import textwrap
from pathlib import Path
from typing import Any

import click

from cutgen.cli import output
from cutgen.cli.flags import PATH, Invocation, build_flags, invocation_flags, own_flag
from cutgen.core.arch import ARCHS, HOPPER
from cutgen.core.detection import default_arch
from cutgen.core.options import OPTIONS, parse_options, show
from cutgen.core.text import counted
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.compute import gemm_sizes
from cutgen.ladder.climb import climb
from cutgen.ladder.results import Ladder, Row
from cutgen.ladder.rungs import plan_rungs

_SIZES = ("tile", "thread_tile", "warp_tile")
_KEY = (
    "global and shared are reads for each multiply-add; inner is a thread's tile, or on tensor cores a warp's or one "
    "wgmma's; ways is the bank conflict when A is stored; cuBLAS is this rung's speed over cuBLAS's."
)


def _cells(ladder: Ladder, row: Row) -> dict[str, object]:
    return {
        "rung": row.rung,
        "idea": row.idea,
        "tile": show(row.tile),
        "inner": show(row.inner_tile),
        "global": f"{row.global_reads:.3g}",
        "shared": f"{row.shared_reads:.3g}",
        "ways": row.store_ways or "-",
        "blocks/SMs": f"{row.blocks}/{ladder.sms}",
        "regs": row.registers or "",
        "us": f"{row.seconds * 1e6:.1f}" if row.seconds else "FAILED" if row.error else "",
        "TFLOP/s": f"{row.tflops:.1f}" if row.tflops else "",
        "cuBLAS": f"{row.ratio:.3f}" if row.ratio else "",
    }


def _lines(ladder: Ladder, folder: Path) -> list[str]:
    def filled(label: str, text: str) -> str:
        return output.line(label, textwrap.fill(text, 106, break_long_words=False, break_on_hyphens=False))

    card = f"on {ladder.card}, which has" if ladder.card else f"for {ladder.arch}, where a typical card has"
    rows = [_cells(ladder, row) for row in ladder.rows]
    lines = [f"{GEMM.describe(ladder.problem)} {card} {ladder.sms} SMs", output.table(rows, ("rung", "idea")), ""]
    lines.append(filled("key", _KEY))
    if verified := [row.rung for row in ladder.rows if row.verified]:
        lines.append(output.line("verified", f"against float64: rung {', '.join(verified)}"))
    for dtype, timed in ladder.baselines.items():
        if timed.seconds:
            what = f"{timed.baseline} in {dtype}" + (", with TF32 off" if dtype == "fp32" else "")
            lines.append(output.line("baseline", f"{what}: {timed.seconds * 1e6:.1f} us, {timed.tflops:.1f} TFLOP/s"))
    foreign = [row for row in ladder.rows if row.code and not row.code.startswith(f"{ladder.arch} cubin")]
    for code in dict.fromkeys(row.code for row in foreign):
        lines.append(output.line("code", f"rung {', '.join(r.rung for r in foreign if r.code == code)}: {code}"))
    lines += [filled("note", note) for note in ladder.notes()]
    lines += [output.line("FAILED", f"rung {row.rung}: {row.error}") for row in ladder.rows if row.error]
    lines.append(output.line("sources", str(folder)))
    return [*lines, output.line("roofline", str(ladder.plot))] if ladder.plot else lines


@click.command()
@click.option("--shape", metavar="MxNxK", default="4096x4096x4096", show_default=True, help="Size to time.")
@click.option("--rungs", metavar="LIST", help="Only these, such as 1,2 or 3-5. They are 1 to 5, 6a, 6b and 6c.")
@click.option("--tile", multiple=True, metavar="[RUNG=]MxNxK", help="A block's tile. With no RUNG, in 3, 4 and 5.")
@click.option("--thread-tile", multiple=True, metavar="[RUNG=]MxN", help="A thread's tile, in rungs 3 and 4.")
@click.option("--warp-tile", multiple=True, metavar="[RUNG=]MxNxK", help="A warp's tile, in rung 5, or in 6b.")
@own_flag("arch", OPTIONS["arch"].help)
@click.option("-o", "--output", type=PATH, help="Where rungs go. Default: generated/ladder.")
@build_flags
@invocation_flags
def ladder(**flags: Any) -> int:
    """Generate, verify and time GEMM kernels from naive to wgmma, each one idea beyond the last.

    Without a GPU, it shows what the tile sizes imply.

    \b
    Examples:
      cutgen ladder --shape 512x512x512
      cutgen ladder --rungs 2-4 --tile 2=16 --thread-tile 3=8x4
    """
    call = Invocation(flags)
    arch_name = flags["arch"] or call.project.defaults.get("arch")
    options = {"shape": (4096, 4096, 4096), **parse_options({"shape": flags["shape"], "arch": arch_name})}
    arch, problem = ARCHS[options["arch"]] if "arch" in options else default_arch(), gemm_sizes(options["shape"])
    rungs = plan_rungs(arch, problem, flags["rungs"], {name: flags[name] for name in _SIZES})
    folder, wanted = call.folder("ladder"), {"run": not flags["no_run"], "baseline": not flags["no_baseline"]}
    with output.working(f"building {counted(len(rungs), 'rung')}") as update:
        results = climb(arch, problem, rungs, folder, call.builder(), update=update, **wanted)
    if arch != HOPPER and rungs[-1].id == "6b":
        results.remarks.append(f"Rung 6c is wgmma, which needs --arch {HOPPER.name} and a Hopper GPU.")
    output.result(call.as_json, results.to_json(), _lines(results, folder))
    return results.status
