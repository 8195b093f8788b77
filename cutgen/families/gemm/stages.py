"""How many pipeline stages fit in a chip's shared memory."""

import bisect
from collections.abc import Callable

from cutgen.core.arch import ARCHS, HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Config, Spec
from cutgen.families.base import Assessment

MAX_STAGES = 32


def stage_bytes(spec: Spec, config: Config) -> int:
    m, n, k = config.tile
    return (m + n) * k * DTYPES[spec.dtype].size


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
