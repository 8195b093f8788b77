"""A kernel's shared memory as named regions, which both `check` and `cutgen layout` read, and the stages that fit."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from cutgen.core.arch import ARCHS, HOPPER
from cutgen.core.spec import Config
from cutgen.families.base import Assessment

MAX_STAGES = 32
STAGES = "stages"


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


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


def check_stages(assessment: Assessment, config: Config, smem_bytes: Callable[[int], int]) -> None:
    assessment.smem_bytes = smem_bytes(config.stages)
    budget = ARCHS[config.arch].smem_per_block
    most = most_stages(smem_bytes, budget)
    if config.stages < 2:
        assessment.refuse("stages", "a pipeline needs at least 2 stages.", "stages")
    elif assessment.smem_bytes > budget:
        need = f"{config.stages} stages of this tile need {assessment.smem_bytes:,} bytes of shared memory"
        need += f", and {budget:,} are available"
        if most >= 2:
            assessment.refuse("shared-memory", f"{need}; at most {most} stages fit.", "stages", "tile")
        else:
            assessment.refuse("shared-memory", f"{need}; a pipeline needs 2, so use a smaller tile.", "tile")
    elif config.stages > MAX_STAGES and not assessment.problems:
        assessment.refuse("stages", f"a pipeline has at most {MAX_STAGES} stages.", "stages")
