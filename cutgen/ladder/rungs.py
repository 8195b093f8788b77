"""Turns a request into rungs, each with its kernel and what its parameters imply. It needs no nvcc or GPU."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutgen.core.arch import AMPERE, HOPPER, Arch
from cutgen.core.errors import Refused, quoted
from cutgen.core.options import show
from cutgen.core.spec import Config, Launch, Problem, Recipe
from cutgen.families.checking import check
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.kernels import cost, simt_fma
from cutgen.families.gemm.kernels.sm80_mma import cost as mma_cost
from cutgen.families.gemm.kernels.sm90 import cost as wgmma_cost
from cutgen.jit.render import Source
from cutgen.ladder.teaching import Sizes, Teaching


class Step(NamedTuple):
    """Describes a rung before it is sized. A production kernel has no default tile: the shape decides it."""

    name: str
    idea: str
    dtype: str = "fp32"
    tile: Sizes = ()
    thread: Sizes = (1, 1)


STEPS = {
    "1": Step("naive", "one thread an output", tile=(8, 32, 1)),
    "2": Step("shared", "shared-memory tiles", tile=(32, 32, 32)),
    "3": Step("registers", "register tiles", tile=(64, 64, 16), thread=(4, 4)),
    "4": Step("vectors", "float4, no conflict", tile=(128, 128, 16), thread=(8, 8)),
    "5": Step("pipelined", "double buffer, warp tiles"),
    "6a": Step("naive", "fp16: naive", "fp16", (8, 32, 1)),
    "6b": Step("mma", "fp16: mma.sync", "fp16"),
    "6c": Step("wgmma", "fp16: wgmma, TMA", "fp16"),
}

# For each flag, the rungs that have such a size, with an example; then those that it sets when no rung is named.
_SIZES = {
    "tile": (
        {"1": "8x32", "2": "32", "3": "64x64x16", "4": "128x128x16", "5": "128x256x16"}
        | {"6a": "8x32", "6b": "128x128x64", "6c": "128x256x64"},
        ("3", "4", "5"),
    ),
    "thread_tile": ({"3": "4x4", "4": "8x8"}, ("3", "4")),
    "warp_tile": ({"5": "64x64x16", "6b": "64x64x64"}, ("5",)),
}
_WGMMA_ROWS = 64


@dataclass(frozen=True)
class Rung:
    """Describes a sized rung. Reads are elements for each multiply-add; `inner_tile` is a thread's or a warp's."""

    id: str
    recipe: Recipe
    source: Source
    supports: dict[str, list[Any]]
    inner_tile: Sizes
    global_reads: float
    shared_reads: float
    store_ways: int | None
    splits: int = 1

    @property
    def name(self) -> str:
        return f"{self.id}-{STEPS[self.id].name}"

    @property
    def tile(self) -> Sizes:
        """Returns the tile along the output's rows and columns, and along K if the kernel tiles K."""
        m, n, k = self.recipe.config.tile
        return (n, m, k) if self.recipe.config.swap else (m, n, k) if self.shared_reads else (m, n)

    @property
    def blocks(self) -> int:
        assert self.recipe.problem
        return cost.blocks_of(self.recipe.config, self.recipe.problem) * self.splits


def _reads(rows: int, cols: int) -> float:
    """Returns the reads for each multiply-add: rows x cols accumulators need rows + cols values for each k."""
    return (rows + cols) / (rows * cols)


def _named(word: str) -> list[str]:
    if rungs := [rung for rung in STEPS if word.strip().lower() in (rung, rung[0])]:
        return rungs
    raise Refused(f"there is no rung {quoted(word)}. Choose from {', '.join(STEPS)}.", "rungs")


def parse_rungs(text: str) -> list[str]:
    """Returns the rungs in text such as `1,2`, `3-5` or `6`, which stands for 6a, 6b and 6c."""
    order, chosen = list(STEPS), set()
    for part in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split() or [text]:
        first, dash, last = part.partition("-")
        span = order[order.index(_named(first)[0]) : order.index(_named(last if dash else first)[-1]) + 1]
        if not span:
            raise Refused(f"--rungs {quoted(part)} runs backwards. Write {last}-{first}.", "rungs")
        chosen.update(span)
    return [rung for rung in order if rung in chosen]


def _parse_sizes(name: str, values: Sequence[str], chosen: Sequence[str]) -> dict[str, Sizes]:
    """Returns a flag's sizes for each rung. A rung's own value wins over one that names no rung."""
    (examples, unnamed), flag = _SIZES[name], "--" + name.replace("_", "-")
    by_rung: dict[str, Sizes] = {}
    for value in sorted(values, key=lambda value: "=" in value):
        word, named, text = value.rpartition("=")
        rungs = _named(word) if named else unnamed
        if len(rungs) > 1 and named:
            raise Refused(f"rung {word.strip()} is three kernels. In {flag}, name one of {', '.join(rungs)}.", name)
        if rungs[0] not in examples:
            raise Refused(f"rung {rungs[0]} has no {flag}. Only rungs {', '.join(examples)} do.", name)
        if not set(rungs) & set(chosen):
            raise Refused(f"{flag} {quoted(value)} is for rung {', '.join(rungs)}, which this ladder leaves out.", name)
        parts = re.split(r"\s*[x,*\u00d7]\s*", text.strip().lower())
        sizes = tuple(int(part) if re.fullmatch(r"[0-9]{1,4}", part) else 0 for part in parts)
        square = rungs[0] == "2" and len(sizes) <= 3
        if not all(sizes) or not (square or len(sizes) == examples[rungs[0]].count("x") + 1):
            raise Refused(
                f"{flag} cannot be {quoted(value)}. Give whole numbers above 0, as in {flag} "
                f"{rungs[0]}={examples[rungs[0]]}; the part before = is the rung.",
                name,
            )
        by_rung |= dict.fromkeys(rungs, (*sizes, *sizes[-1:] * 2)[:3] if square else sizes)
    return by_rung


def _teaching(rung: str, arch: Arch, problem: Problem, given: Mapping[str, Sizes]) -> Rung:
    step = STEPS[rung]
    m, n, k, *_ = *given.get("tile", step.tile), 1
    kernel = Teaching(rung, step.name, step.dtype, (m, n, k), given.get("thread_tile", step.thread))
    if fault := next(kernel.faults(problem), None):
        raise Refused(f"for rung {rung}, {fault}", "tile")
    spec = GEMM.make_spec({"arch": arch.name, "dtype": step.dtype, "layout": "rrr"})
    recipe = Recipe(spec, Config(arch.name, "ladder", (m, n, k), 1, (1, 1), "cooperative"), Launch(), problem)
    supports: dict[str, list[Any]] = {"raster": [], "swizzle": [], "split_k": [1], "pdl": [False]}
    reads: tuple[float, float] = (_reads(m, n), _reads(*kernel.thread)) if kernel.smem_bytes else (_reads(1, 1), 0)
    return Rung(rung, recipe, kernel.source(arch.name), supports, kernel.thread, *reads, kernel.store_ways)


def _production(rung: str, arch: Arch, problem: Problem, given: Mapping[str, Sizes]) -> Rung:
    # Hopper's own target always means wgmma, so mma.sync reaches it as Ampere's PTX.
    target = AMPERE if rung == "6b" and arch == HOPPER else arch
    options = {"arch": target.name, "dtype": STEPS[rung].dtype, "layout": "rrr", "mainloop": "cute", **given}
    verdict = check({**options, "shape": [problem[size] for size in "mnk"]})
    if not verdict.recipe:
        asked = " ".join(f"--{name.replace('_', '-')} {rung}={show(sizes)}" for name, sizes in given.items())
        raise Refused(f"for rung {rung}, with {asked}, {verdict.problems[0].message}", "tile")
    recipe = verdict.recipe
    spec, config = recipe.spec, recipe.config
    (m, n, _), (down, across) = config.tile, config.cluster
    inner: Sizes
    if rung == "5":
        inner, splits = simt_fma.thread_tile(config), simt_fma.planned_splits(spec, config, problem)
    elif config.warp_tile:
        inner, splits = config.warp_tile[:2], mma_cost.planned_splits(spec, config, problem)
    else:
        tiles = cost.blocks_of(config, problem)
        inner, splits = (_WGMMA_ROWS, n), wgmma_cost.planned_splits(spec, tiles, problem["k"]) if config.swap else 1
    reads = _reads(m * down, n * across), _reads(*inner)  # a cluster fetches its operands once
    inner = inner[::-1] if config.swap else inner
    return Rung(rung, recipe, GEMM.source(recipe), GEMM.supports(recipe), inner, *reads, 1, splits)


def plan_rungs(
    arch: Arch, problem: Problem, rungs: str | None = None, sizes: Mapping[str, Sequence[str]] | None = None
) -> list[Rung]:
    """Returns the chosen rungs, with the `sizes` typed for tile, thread_tile and warp_tile. Only Hopper has 6c."""
    if not GEMM.flops(problem):
        raise Refused(f"{GEMM.describe(problem)} has no work to time. Give a --shape without a zero.", "shape")
    chosen = [rung for rung in parse_rungs("1-6" if rungs is None else rungs) if rung != "6c" or arch == HOPPER]
    if not chosen:
        raise Refused(f"rung 6c is wgmma, which {arch.name} lacks. Give --arch {HOPPER.name}.", "rungs")
    parsed = {name: _parse_sizes(name, values, chosen) for name, values in (sizes or {}).items()}
    return [
        (_teaching if STEPS[rung].tile else _production)(
            rung, arch, problem, {name: by_rung[rung] for name, by_rung in parsed.items() if rung in by_rung}
        )
        for rung in chosen
    ]
