"""4-bit weights against bf16 cuBLAS and torch._weight_int4pack_mm, on the Llama-8B weights."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import click

import cutgen
from benchmarks.command import compile_only_flag, json_flag, save
from benchmarks.entrants import build_entrants
from benchmarks.int4pack import against_int4pack
from benchmarks.race import Result, mean_ratios, race
from benchmarks.suite import LLAMA_8B, Shape
from benchmarks.tables import exit_on_error, header, reached, row
from cutgen.core.options import show
from cutgen.core.spec import Problem, Spec
from cutgen.families.gemm import GEMM
from cutgen.gpu.kernel import find_device_for
from cutgen.gpu.worker import Worker

SETS = {"decode": (1, 16), "middle": (256,), "prefill": (4096,)}
FLOOR, GOAL = 1.8, 3.2  # of decode
ENTRANTS = 6  # the cost model's first
_INT4PACK_UP_TO_M = 256  # its time grows in step with M


def _summarise(results: Mapping[Shape, Result], sets: list[str]) -> bool:
    header("Set", "Ratio", "Without PDL", "Floor", "Goal", "Reached")
    means = {}
    for name in sets:
        means[name], serial = mean_ratios(result for shape, result in results.items() if shape[0] in SETS[name])
        verdict = (FLOOR, GOAL, reached(means[name], FLOOR, GOAL)) if name == "decode" else ("", "", "")
        row(name, f"{means[name]:.3f}", f"{serial:.3f}", *verdict)
    return means.get("decode", FLOOR) >= FLOOR


def _run(sets: list[str], spec: Spec, compile_only: bool, json_path: Path | None) -> bool:
    card = "" if compile_only else find_device_for("sm_90a").name
    shapes = [(m, n, k) for name in sets for m in SETS[name] for n, k in LLAMA_8B]
    entrants = build_entrants(
        {shape: GEMM.space(spec, Problem.gemm(*shape), {"arch": ["sm_90a"]}).recipes[:ENTRANTS] for shape in shapes}
    )
    if compile_only:
        return True
    click.echo(card)
    header("Shape", "Winner", "cutgen, us", "cuBLAS, us", "Ratio", "Without PDL", "Against int4pack")
    results, rows = {}, []
    with Worker() as worker:
        for shape, artifacts in entrants.items():
            problem = Problem.gemm(*shape)
            found = results[shape] = worker.call(race, artifacts, problem, None)
            winner, theirs = artifacts[found.winner], found.baseline_seconds
            peer = worker.call(against_int4pack, winner, problem) if shape[0] <= _INT4PACK_UP_TO_M else None
            figures = (
                found.seconds * 1e6,
                theirs * 1e6,
                theirs / found.seconds,
                theirs / found.seconds_without_pdl,
                peer,
            )
            row(show(shape), winner.name, *(f"{figure:.2f}" if figure else "" for figure in figures))
            rows.append({"shape": shape, **asdict(found), "against_int4pack": peer})
            save(json_path, card=card, spec=spec.to_json(), results=rows)
    return _summarise(results, sets)


@click.command()
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@click.option("--group-size", type=click.Choice(["32", "64", "128"]), default="128", show_default=True)
@click.option("--zero-b", is_flag=True, help="Weights with zero points.")
@compile_only_flag
@json_flag
def main(sets: tuple[str, ...], group_size: str, zero_b: bool, compile_only: bool, json_path: Path | None) -> None:
    """Race int4 kernels on SETS, by default all. Exits with 1 if the floor is missed."""
    with exit_on_error():
        verdict = cutgen.check(arch="sm_90a", b_dtype="int4", group_size=group_size, zero_b=zero_b, constant_b=True)
        sys.exit(not _run(list(dict.fromkeys(sets or SETS)), verdict.accepted().spec, compile_only, json_path))


if __name__ == "__main__":
    main()
