"""A kernel's shared memory as named regions, which both `check` and `cutgen layout` read, and the stages that fit."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from cutgen.core.arch import ARCHS, HOPPER
from cutgen.core.spec import Config
from cutgen.families.base import Assessment

MAX_STAGES = 32
STAGES = "stages"


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Region(NamedTuple):
    offset: int
    size: int


class SharedMemory(dict[str, Region]):
    """Regions by name, laid one after another in the order of the C++ kernel's own."""

    total = 0

    def add(self, name: str, size: int, alignment: int = 1) -> "SharedMemory":
        self[name] = Region(round_up(self.total, alignment), size)
        self.total = sum(self[name])
        return self

    def overlay(self, name: str, size: int) -> "SharedMemory":
        """Adds a region that takes the place of the others once the mainloop has ended."""
        self[name], self.total = Region(0, size), max(self.total, size)
        return self


def most_stages(smem_bytes: Callable[[int], int], budget: int = HOPPER.smem_per_block) -> int:
    return bisect.bisect_right(range(1, MAX_STAGES + 1), budget, key=smem_bytes)


def check_stages(found: Assessment, config: Config, smem_bytes: Callable[[int], int]) -> None:
    found.smem_bytes = smem_bytes(config.stages)
    budget = ARCHS[config.arch].smem_per_block
    most = most_stages(smem_bytes, budget)
    if found.require(config.stages >= 2, "stages", "a pipeline needs at least 2 stages.", "stages"):
        found.require(
            found.smem_bytes <= budget,
            "shared-memory",
            f"{config.stages} stages of this tile need {found.smem_bytes:,} bytes of shared memory, and "
            f"{budget:,} are available; "
            + (f"at most {most} stages fit." if most >= 2 else "a pipeline needs 2, so use a smaller tile."),
            *(["stages", "tile"] if most >= 2 else ["tile"]),
        )
    if not found.problems:
        found.require(config.stages <= MAX_STAGES, "stages", f"a pipeline has at most {MAX_STAGES} stages.", "stages")
