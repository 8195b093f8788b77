"""GEMMs whose weight is 2:4 sparse, on Hopper's sparse tensor cores, with the dense family's epilogues."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cutgen.core.options import Options, show
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.families.base import Case
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.kernels import kernel_of, kernels_for
from cutgen.families.gemm.source import source_with
from cutgen.families.interface import Family
from cutgen.families.requests import nearest_tiles
from cutgen.families.search import KernelType
from cutgen.families.shared_memory import round_up
from cutgen.families.sources import digest
from cutgen.families.sparse import baseline, compute
from cutgen.families.sparse.compute import with_format
from cutgen.jit.render import Source


class Sparse(Family):
    TAKES = compute.TAKES
    TENSOR_RATE = 2.0  # `flops` counts the zeros, as NVIDIA's figures do

    make_spec = staticmethod(compute.make_spec)
    signature = staticmethod(compute.signature)
    baselines = staticmethod(baseline.baselines)
    kernel_of = staticmethod(kernel_of)
    formula = staticmethod(GEMM.formula)
    draw = staticmethod(GEMM.draw)
    arrange = staticmethod(GEMM.arrange)
    bytes_moved = staticmethod(GEMM.bytes_moved)
    expected = staticmethod(GEMM.expected)

    def kernels_for(self, spec: Spec, given: Options) -> Sequence[KernelType]:
        compute.check_limits(given)
        return kernels_for(spec, given)

    def problem_of(self, options: Options, spec: Spec) -> Problem | None:
        problem = GEMM.problem_of(options, spec)
        return problem and with_format(problem)

    def typical(self, spec: Spec, config: Config) -> Problem:
        return Problem.gemm(4096, 4096, 4096)

    def default_problem(self, recipe: Recipe) -> Problem:
        is_split = recipe.config.cluster == (1, 1)
        return with_format(GEMM.default_problem(replace(recipe, config=replace(recipe.config, swap=is_split))))

    def options_of(self, recipe: Recipe) -> dict[str, Any]:
        taken = {name: value for name, value in GEMM.options_of(recipe).items() if name in {"arch", *self.TAKES}}
        return {"family": "sparse", **taken}

    def alternatives(self, options: Options, name: str) -> Iterator[Any]:
        if name != "tile":
            return GEMM.alternatives(options, name)
        tokens = {min(round_up(options["tile"][1], multiple), 256) for multiple in (8, 16)} | {96, 128, 192}
        return iter(nearest_tiles(options, itertools.product((64, 128, 192, 256), tokens, (64, 128, 256))))

    def default_name(self, recipe: Recipe) -> str:
        return f"sparse_{recipe.spec.dtype}_{show(recipe.config.tile)}_{digest(self.options_of(recipe))}"

    def source(self, recipe: Recipe) -> Source:
        return source_with(recipe, self.options_of(recipe), compute.signature(recipe.spec))

    def spread(self, problem: Problem) -> float:
        return math.sqrt(2) * super().spread(problem)

    def cases(self, recipe: Recipe) -> list[Case]:
        """Returns the dense kernel's cases. The weight's padding is random too, and must never reach a result."""
        cases = [replace(case, problem=with_format(case.problem)) for case in GEMM.cases(recipe)]
        # A long batch is there to give each block several tiles. Gaps keep the planner from folding it into a few.
        return [replace(case, placement="padded") if case.problem["batch"] > 3 else case for case in cases]


SPARSE = Sparse()
