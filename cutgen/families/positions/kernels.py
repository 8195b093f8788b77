"""The positions kernel has one configuration."""

from collections.abc import Iterator
from typing import ClassVar

from cutgen.core.arch import ARCHS
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.base import Assessment, Supports
from cutgen.families.search import KernelType, pdl_choices

_LATENCY = 2e-6  # of its chain of dependent loads


class PositionsKernel(KernelType):
    LAUNCH_LIMITS: ClassVar = {"pdl": "dependent launch needs Hopper or a later chip"}

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        yield Config(given["arch"], "rows", (1, 1, 1), 1, (1, 1), "cooperative")

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        """Applies no rule: the kernel has no shared memory and no accumulators."""

    def supports(self, spec: Spec, config: Config) -> Supports:
        return {"raster": [], "swizzle": [], "split_k": [], "pdl": pdl_choices(config)}

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        return _LATENCY + 8 * problem["tokens"] * problem["angles"] / ARCHS[config.arch].bytes_per_second
