"""What both Hopper mainloops share: wgmma's shapes, the layouts that it reads, and the shared-memory budget."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from cutgen.arch import HOPPER
from cutgen.dtypes import DTYPES
from cutgen.families.base import Assessment
from cutgen.spec import Config, Spec

MMA_ROWS = 64
MAX_EXTENT = 256  # of a wgmma's N, and of a TMA box
BARRIER_BYTES = 16  # a stage's full and empty barriers
MAX_STAGES = 32

# CuTe's other instruction widths are in a second, much larger header.
_COMMON_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Operand:
    """A or B, as one block sees it."""

    name: str
    axis: str  # of the tile
    rows: int
    k_major: bool
    sharers: int  # the blocks that each load a part of it


def read_layouts(spec: Spec) -> str:
    """The layouts in which A and B are read. Where they differ from the Spec's, the planner transposes."""
    if spec.dtype == "tf32":
        return "rc"
    return spec.layout[0] + ("c" if spec.gating == "interleaved" else spec.layout[1])


def operands(spec: Spec, config: Config) -> tuple[Operand, Operand]:
    """The operand on the tile's M axis, then the one on its N axis."""
    layouts = read_layouts(spec)
    first, second = [("A", layouts[0] == "r"), ("B", layouts[1] == "c")][:: -1 if config.swap else 1]
    return (
        Operand(first[0], "M", config.tile[0], first[1], config.cluster[1]),
        Operand(second[0], "N", config.tile[1], second[1], config.cluster[0]),
    )


def stage_bytes(spec: Spec, config: Config) -> int:
    m, n, k = config.tile
    return (m + n) * k * DTYPES[spec.dtype].size


def macros(config: Config) -> list[str]:
    return [] if config.tile[1] in _COMMON_WIDTHS else ["CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"]


def most_stages(smem_bytes: Callable[[int], int], budget: int = HOPPER.smem_per_block) -> int:
    return bisect.bisect_right(range(1, MAX_STAGES + 1), budget, key=smem_bytes)


def check_multiple(found: Assessment, axis: str, size: int, step: int, reason: str, *options: str) -> bool:
    return found.require(
        size % step == 0 and size <= MAX_EXTENT,
        f"tile-{axis.lower()}",
        f"tile {axis} is {size}, but must be a multiple of {step} up to {MAX_EXTENT} {reason}.",
        "tile",
        *options,
    )


def check_cluster(found: Assessment, config: Config) -> bool:
    rows, cols = config.cluster
    return found.require(
        rows * cols <= HOPPER.max_cluster and (rows * cols).bit_count() == 1,
        "cluster",
        f"a cluster's sides are powers of two, with {HOPPER.max_cluster} blocks at most, and {rows}x{cols} is not.",
        "cluster",
    )


def check_multicast(found: Assessment, operand: Operand, axis: str, size: int, step: int) -> None:
    """Each sharer's part, along this axis of the tile, must be a multiple of `step`."""
    found.require(
        size % (step * operand.sharers) == 0,
        "multicast",
        f"{operand.sharers} blocks share each tile of {operand.name}, so tile {axis}, which is {size}, "
        f"must be a multiple of {step * operand.sharers}.",
        "cluster",
        "tile",
    )


def check_stages(found: Assessment, config: Config, smem_bytes: Callable[[int], int]) -> None:
    found.smem_bytes = smem_bytes(config.stages)
    most = most_stages(smem_bytes)
    if found.require(config.stages >= 2, "stages", "a pipeline needs at least 2 stages.", "stages"):
        found.require(
            found.smem_bytes <= HOPPER.smem_per_block,
            "shared-memory",
            f"{config.stages} stages of this tile need {found.smem_bytes:,} bytes of shared memory, and "
            f"{HOPPER.smem_per_block:,} are available; "
            + (f"at most {most} stages fit." if most >= 2 else "a pipeline needs 2, so use a smaller tile."),
            *(["stages", "tile"] if most >= 2 else ["tile"]),
        )
    if not found.problems:
        found.require(config.stages <= MAX_STAGES, "stages", f"a pipeline has at most {MAX_STAGES} stages.", "stages")


def check_registers(found: Assessment, config: Config, accumulators: int, room: int) -> None:
    found.accumulator_registers = accumulators
    if accumulators > room:
        fix = "--schedule cooperative halves them" if config.schedule == "pingpong" else "use a smaller tile"
        found.warn(
            "spills",
            f"{accumulators} accumulator registers a thread will spill, as about {room} fit beside this epilogue; "
            f"{fix}.",
            "schedule",
            "tile",
        )


def check_transposes(found: Assessment, spec: Spec) -> None:
    reason = "wgmma reads tf32 only K-major" if spec.dtype == "tf32" else "TMA separates gate from up only when K-major"
    for name, given, read in zip("AB", spec.layout, read_layouts(spec), strict=False):
        if given != read:
            fix = f"--layout {read_layouts(spec)}{spec.layout[2]} avoids that"
            found.warn("transposed", f"{reason}, so each call first transposes {name} into the workspace; {fix}.")
