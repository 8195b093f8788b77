"""The configurations that Hopper's GEMM kernels choose from, and the base class that offers them."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.base import Assessment
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.kernels.base import GemmKernel
from cutgen.families.gemm.kernels.cost import blocks_of
from cutgen.families.gemm.kernels.sm90 import cost, wgmma
from cutgen.families.shared_memory import ceil_div

SWAP_UP_TO_M = 1024
_LINES_IN_A_STAGE = 448  # of 128 bytes: four such stages just fit in shared memory
_DEEP_UP_TO_LINES = 192  # a persistent tile with no more rows and columns than this may also take two lines of K
_SWAP_UP_TO_OUTPUTS = 64 * 128 * 128  # too few tiles for the SMs, so splitting K may pay

_FEW_WEIGHTS = 512  # rows, as a router has. They leave most SMs idle unless the tokens are spread out too.
_NARROWED_BY = 8 * wgmma.WIDTHS  # a swapped tile that is this much wider than the tokens cannot narrow to fit them

_SHAPING = ("tile", "swap", "cluster", "schedule", "split_k")  # with one of these, no seed may be valid

Seed = tuple[bool, tuple[int, int, int], str, tuple[int, int]]  # swap, tile, schedule and cluster. K counts lines.

_PAIRS = ((2, 1), (1, 2))
# The persistent kernel's tiles that have won somewhere: the schedule, tile M, values of tile N, and clusters.
_UNSWAPPED = (
    ("cooperative", 128, range(32, 257, 16), (*_PAIRS, (1, 1))),
    ("cooperative", 256, (64, 96, 128, 192), (*_PAIRS, (1, 1))),
    ("pingpong", 64, range(32, 257, 16), (*_PAIRS, (1, 1))),
    ("pingpong", 128, range(32, 193, 16), (*_PAIRS, (1, 1))),
)
# The planner narrows these, so a few cover every width.
_SWAPPED = (
    ("cooperative", 128, (192, 256), _PAIRS),
    ("cooperative", 192, (256,), _PAIRS),
    ("cooperative", 256, (80, 160), _PAIRS),
    ("pingpong", 64, (64, 96, 128, 192, 256), ((1, 1), (1, 2), (4, 1))),
    ("pingpong", 128, (64, 96, 128, 160, 192), (*_PAIRS, (1, 1), (4, 1))),
    ("pingpong", 192, (64, 128), (*_PAIRS, (1, 1))),
)

_BUILDER_STEP = 64  # between its tile widths. The rates are the cute kernels', so they cannot judge finer steps.
# The builder takes fifteen times as long to compile, so it has few seeds.
_BUILDER: tuple[Seed, ...] = (
    (False, (128, 256, 1), "cooperative", (2, 1)),
    (False, (256, 128, 1), "cooperative", (1, 2)),
    (False, (128, 192, 1), "pingpong", (2, 1)),
    (False, (128, 192, 1), "pingpong", (1, 2)),
    (False, (128, 192, 1), "cooperative", (2, 1)),
    (False, (128, 160, 1), "cooperative", (2, 1)),
    (False, (128, 128, 1), "pingpong", (2, 1)),
    (False, (128, 128, 1), "cooperative", (2, 1)),
    (False, (64, 256, 1), "pingpong", (2, 1)),
    (False, (64, 128, 1), "pingpong", (2, 1)),
    (False, (64, 128, 1), "pingpong", (1, 1)),
    (False, (64, 64, 2), wgmma.PLAIN, (1, 1)),
    (False, (64, 32, 2), "pingpong", (1, 1)),
    (False, (128, 256, 1), "stream-k", (2, 1)),
    (False, (128, 128, 1), "stream-k", (1, 1)),
    (True, (64, 16, 4), "pingpong", (1, 1)),
    (True, (64, 16, 2), "pingpong", (1, 1)),
    (True, (64, 16, 2), wgmma.PLAIN, (1, 1)),
    (True, (128, 16, 1), "pingpong", (1, 1)),
    (True, (128, 16, 2), "cooperative", (1, 1)),
    (True, (128, 64, 2), "cooperative", (1, 1)),
)


def is_borrowed(spec: Spec, config: Config) -> bool:
    """Returns whether a builder's Config on Hopper is not one of its own seeds."""
    lines = config.tile[2] * DTYPES[spec.dtype].size // wgmma.LINE_BYTES
    seed = config.swap, (*config.tile[:2], lines), config.schedule, config.cluster
    return (config.mainloop, config.arch) == ("builder", HOPPER.name) and seed not in _BUILDER


def swapped_depths(m: int, n: int) -> list[int]:
    """Returns the values of tile K, in 128-byte lines. A deeper tile must leave room for four stages."""
    return [lines for lines in (1, 2, 4) if lines == 1 or (m + n) * lines <= _LINES_IN_A_STAGE]


def _tiles(spec: Spec, swap: bool, problem: Problem | None, step: int) -> list[tuple[int, int, int]]:
    depth = 128 // DTYPES[spec.dtype].size
    if swap:
        tokens = {8, 16, 32, 64, 128, 256}
        if problem:  # and those that cut its M into a few even parts
            fitted = {ceil_div(max(problem["m"], 1), 8 * parts) * 8 for parts in (1, 2, 3, 4)}
            tokens = {n for n in tokens | fitted if min(fitted) <= n <= 256} or {256}
        if spec.dtype == "int8":
            tokens = {n if n <= 32 else n + n % 16 for n in tokens}
        sides = [(m, n) for m in (64, 128, 192) for n in sorted(tokens) if m < 192 or 64 < n <= 192]
        if spec.gated and functor(spec).columns > 64:
            sides = [(256, n) for n in sorted(tokens)]
        return [(m, n, depth * lines) for m, n in sides for lines in swapped_depths(m, n)]
    wide = [(128, n, depth) for n in range(256, 48, -step)]
    return [*wide, (256, 128, depth), (256, 192, depth), *((64, n, depth) for n in (256, 224, 128, 64))]


def _whole_rows(spec: Spec, swap: bool) -> list[tuple[int, int]]:
    """Returns the further clusters that can hold a wider row for a norm."""
    return [(1, 4), (1, 8)] if functor(spec).norm and not swap else []


def _cute_seeds(spec: Spec) -> Iterator[Seed]:
    for swap, table in ((False, _UNSWAPPED), (True, _SWAPPED)):
        for schedule, m, widths, clusters in table:
            for n, cluster in itertools.product(widths, (*clusters, *_whole_rows(spec, swap))):
                for lines in (1, 2) if m + n <= _DEEP_UP_TO_LINES else (1,):
                    yield swap, (m, n, lines), schedule, cluster
    for m, tokens in itertools.product((64, 128, 192, 256), range(8, 257, 8)):
        # A tall tile leaves few blocks to stream the weights, but a gated step may need all of its columns.
        if m <= 128 or tokens > 32 or functor(spec).columns > 1:
            yield from ((True, (m, tokens, lines), "cooperative", (1, 1)) for lines in swapped_depths(m, tokens))


def suits(config: Config, problem: Problem) -> bool:
    """Returns whether the tokens come near to filling a cluster's tiles. The cute persistent kernel may narrow them."""
    m, tokens, side_by_side = problem["m"], config.tile[config.swap], config.cluster[config.swap]
    if config.mainloop == "cute" and not wgmma.is_split(config):
        if config.swap:
            return (tokens - _NARROWED_BY) * side_by_side < m
        return tokens * side_by_side < 2 * max(m, wgmma.MMA_ROWS)
    if not config.swap:
        return True
    if m > SWAP_UP_TO_M:
        return wgmma.is_split(config) and tokens in (128, 256) and m * problem["n"] <= _SWAP_UP_TO_OUTPUTS
    parts = ceil_div(m, tokens)
    return parts <= (2 if m <= 64 and problem["n"] > _FEW_WEIGHTS else 8) and parts * (tokens - 16) < m


def useful_splits(config: Config, problem: Problem) -> list[int]:
    blocks, k_tiles = blocks_of(config, problem), ceil_div(problem["k"], config.tile[2])
    return [n for n in range(2, HOPPER.max_cluster + 1) if 2 * n <= k_tiles and blocks * n <= 4 * HOPPER.typical_sms]


class Sm90Kernel(GemmKernel):
    """What the cute and builder mainloops share on Hopper."""

    LAUNCH_LIMITS: ClassVar = {
        "split_k": "K is split by --schedule stream-k, or up to 8 ways by --mainloop cute --swap on --cluster 1x1 "
        "--schedule cooperative, and never when batch-invariant",
        "pdl": "CUTLASS's stream-K scheduler has no dependent launch",
        **dict.fromkeys(("raster", "swizzle"), "only persistent kernels have a choice of tile order"),
    }

    def suits(self, config: Config, problem: Problem) -> bool:
        return suits(config, problem)

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        return cost.estimate(spec, config, problem, launch)

    @abstractmethod
    def check_config(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        """Applies the mainloop's own rules."""

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        self.check_config(spec, config, assessment)
        wgmma.check_no_warp_tile(assessment, config)
        wgmma.check_transposes(assessment, spec)

    def auto_stages(self, spec: Spec, config: Config) -> int:
        return self.most_stages(spec, config)

    def _config(self, given: Options, **picked: object) -> Config:
        return Config.of(given, mainloop=self.MAINLOOP, stages=2, **picked)

    def _with_stages(self, spec: Spec, given: Options, config: Config) -> Config:
        return config if "stages" in given else replace(config, stages=max(2, self.auto_stages(spec, config)))

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        if problem and self.MAINLOOP == "cute" and given.keys().isdisjoint(_SHAPING):
            yield from self.sweep_candidates(spec, given, problem)
            return

        def either(name: str, *values: Any) -> tuple[Any, ...]:
            return (given[name],) if name in given else values

        splits_k, is_cute = given.get("split_k", 1) > 1, self.MAINLOOP == "cute"
        small = problem and (problem["m"] <= SWAP_UP_TO_M or problem["m"] * problem["n"] <= _SWAP_UP_TO_OUTPUTS)
        for swap in either("swap", False, True):
            if swap and not ("swap" in given or small or (splits_k and is_cute)):
                continue
            own_split = swap and is_cute and given.get("cluster", (1, 1)) == (1, 1)
            schedules = ["cooperative"] if own_split else ["cooperative", "pingpong"]
            for tile, schedule, cluster in itertools.product(
                either("tile", *_tiles(spec, swap, problem, 16 if is_cute else _BUILDER_STEP)),
                either("schedule", *(["stream-k"] if splits_k and not is_cute else schedules)),
                either("cluster", *([(1, 1)] if own_split else [(2, 1), (1, 2), (1, 1), *_whole_rows(spec, swap)])),
            ):
                config = self._config(given, swap=swap, tile=tile, schedule=schedule, cluster=cluster)
                yield self._with_stages(spec, given, config)

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        """Yields the seeds that suit the problem, if there is one, with given values in place of their own.

        In a sweep, a named mainloop also gets the other's seeds.
        """
        line = wgmma.LINE_BYTES // DTYPES[spec.dtype].size
        seeds = {"cute": list(_cute_seeds(spec)), "builder": list(_BUILDER)}
        configs = []
        for swap, (m, n, lines), schedule, cluster in (
            itertools.chain(*seeds.values()) if "mainloop" in given and not problem else seeds[self.MAINLOOP]
        ):
            if given.get("swap", swap) == swap:
                tile = m, n, lines * line
                configs.append(self._config(given, swap=swap, tile=tile, schedule=schedule, cluster=cluster))
        suited = (config for config in dict.fromkeys(configs) if not problem or self.suits(config, problem))
        return (self._with_stages(spec, given, config) for config in suited)
