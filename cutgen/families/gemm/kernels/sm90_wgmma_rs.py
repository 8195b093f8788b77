"""Hopper's split-K kernel for weights that are decoded in registers, and so are wgmma's A. It is always swapped."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from cutgen.core.arch import HOPPER, MAX_REGISTERS_PER_THREAD, Arch
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Case, Supports
from cutgen.families.gemm.form import weight_format
from cutgen.families.gemm.kernels import cost
from cutgen.families.gemm.kernels.sm90 import wgmma
from cutgen.families.gemm.kernels.sm90.cost import planned_splits, second_launch
from cutgen.families.gemm.kernels.sm90_wgmma import Sm90Wgmma
from cutgen.families.requests import Tile
from cutgen.families.shared_memory import ceil_div

_LENT_REGISTERS = 232  # what setmaxnreg gives a consumer, when the producer gives up its own
_WORKING_REGISTERS = 64  # two chunks of converted weights, the packed ones, scales and addresses
_SECOND_BLOCK_REGISTERS = 32  # for a warp's second 16 rows


@dataclass(frozen=True)
class Warps:
    """A tile's warpgroups: `row_groups` of them divide its rows, and `ways` such sets divide each stage's K."""

    row_groups: int
    ways: int
    blocks: int  # of 64 rows, in each warpgroup
    accumulators: int

    @property
    def groups(self) -> int:
        return self.row_groups * self.ways

    @property
    def lends_registers(self) -> bool:
        return self.groups == 2 and self.room(1) < self.accumulators

    def room(self, blocks_per_sm: int, lent: bool = False) -> int:
        """Returns the accumulators that fit. Each quarter of an SM has 512 registers a lane for its warps."""
        per_scheduler = ceil_div((4 * self.groups + 1) * blocks_per_sm, 4)  # warps, with the producer
        registers = min(512 // per_scheduler, MAX_REGISTERS_PER_THREAD) // 8 * 8
        working = _WORKING_REGISTERS + _SECOND_BLOCK_REGISTERS * (self.blocks - 1)
        return (_LENT_REGISTERS if lent else registers) - working


def warps(spec: Spec, config: Config) -> Warps:
    """Returns how a tile is spread over warpgroups.

    With few tokens the conversion is the work, and it takes several warps on each scheduler to hide its latency.
    Sharing rows reorders the additions, so a batch-invariant kernel does not.
    """
    m, n, k = config.tile
    row_groups = 2 if m == 256 and n > 64 else m // wgmma.MMA_ROWS
    ways = 2 if m == 64 and n <= 64 and k >= 256 and not spec.batch_invariant else 1
    blocks = m // wgmma.MMA_ROWS // row_groups
    return Warps(row_groups, ways, blocks, blocks * n // 2)


# The cost model: a least-squares fit to an H200's times on the Llama-8B weights, with M from 1 to 4096.
_CYCLES_PER_SECOND = 1.75e9
_DRAM_BYTES, _L2_BYTES = 2500, 8300  # a cycle, for the whole card
_SM_BYTES = 23  # a cycle, which one SM can stream

# Cycles. A wgmma and the conversion of its weights take longer where a scheduler has few warps to choose from.
_WGMMA = {1: 56, 2: 25, 3: 25, 4: 22.5}
_TOKEN = 0.54  # of a wgmma alone
_K_TILE = 18
_LAUNCH = 3300
_COLD_START = 700  # of a block that fills an SM, and so cannot load while the kernel before it runs
_NEXT_TILE = 5600
_CLUSTER_REDUCTION = 1260
_OUTPUT = 0.22
_SHALLOW = 1.05  # a factor, for three stages or fewer


_DEPTHS = (64, 128, 256, 512)
_FIXED = {"swap": True, "cluster": (1, 1), "schedule": "cooperative"}
_TILES = (  # for 4 bits
    *((m, n, k) for n in (8, 16, 24, 32) for m, k in ((64, 256), (64, 512), (128, 256), (256, 256))),
    *((m, n, k) for n in (48, 64) for m, k in ((64, 256), (128, 128), (128, 256), (256, 128))),
    *((m, n, 128) for n in (96, 128) for m in (64, 128, 192, 256)),
    *((128, n, 64) for n in (160, 192, 224, 256)),
)


def tile_for(spec: Spec, tile: Tile) -> Tile:
    """Returns a tile for 4-bit weights, made shallower if the Spec's are wider."""
    rows, tokens, depth = tile
    return rows, tokens, max(depth * 4 // DTYPES[spec.b_dtype].bits, _DEPTHS[0])


def check_depth(assessment: Assessment, spec: Spec, depth: int) -> None:
    message = f"tile K is {depth}, but must be 64, 128, 256 or 512 for {spec.b_dtype}."
    assessment.require(depth in _DEPTHS, "tile-k", message, "tile")


class Sm90WgmmaRs(Sm90Wgmma):
    TEMPLATE = "gemm/sm90_wgmma_rs.cu.j2"
    FEED = "registers"
    HAS_BLOCK_SCALES = False
    LAUNCH_LIMITS: ClassVar = {
        "split_k": "a decoding kernel splits K up to 8 ways, and never when batch-invariant",
        **dict.fromkeys(("raster", "swizzle"), "a decoding kernel has one tile order"),
    }

    def serves(self, arch: Arch, dtype: str) -> bool:
        return arch == HOPPER and dtype in ("bf16", "fp16")

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        m, n, k, batch = cost.sizes_of(problem)
        (tile_m, tile_n, tile_k), tiles = config.tile, cost.blocks_of(config, problem)
        splits = launch.split_k or planned_splits(spec, tiles, k)
        sms = HOPPER.typical_sms if splits <= 2 else 120 if splits == 4 else 104  # a cluster stays within one GPC
        waves = ceil_div(tiles * splits, sms)  # of the busiest SM
        resident = self.blocks_per_sm(spec, config)
        sharing = min(waves, resident)
        k_tiles, tokens = ceil_div(k, tile_k * splits), min(m, tile_n)

        weight = weight_format(spec)
        fed = max(_WGMMA[min(warps(spec, config).groups * sharing, 4)], weight.value_bytes(64, 16) / _SM_BYTES)
        instruction = cost.together(3, fed, tile_n * _TOKEN)
        k_tile = tile_m * tile_k / (64 * 16) * instruction + _K_TILE
        mainloop = waves * k_tiles * k_tile * (_SHALLOW if config.stages <= 3 else 1)
        dram = (weight.value_bytes(n, k) + 2 * m * (n + k)) * batch / _DRAM_BYTES
        l2 = tiles * (weight.value_bytes(tile_m, k) + 2 * tokens * k) / _L2_BYTES
        output = _OUTPUT * tile_m * tokens + _CLUSTER_REDUCTION * (splits > 1)
        ends = _LAUNCH + _COLD_START * (resident == 1) + waves / sharing * (output + _NEXT_TILE) - _NEXT_TILE
        return (cost.together(4, mainloop, dram, l2) + ends) / _CYCLES_PER_SECOND + second_launch(spec, config, problem)

    def blocks_per_sm(self, spec: Spec, config: Config) -> int:
        if config.tile[0] not in (64, 128, 192, 256):  # such a tile is refused
            return 1
        own = warps(spec, config)
        fits = wgmma.shared_memory(spec, config, config.stages).total <= HOPPER.smem_for(2)
        return 2 if fits and own.groups <= 2 and own.accumulators <= own.room(2) else 1

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        return (configs[0] for configs in self._configs(spec, given))

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        return (config for configs in self._configs(spec, given) for config in configs)

    def supports(self, spec: Spec, config: Config) -> Supports:
        return super().supports(spec, replace(config, swap=True, cluster=(1, 1), schedule="cooperative"))

    def _configs(self, spec: Spec, given: Options) -> Iterator[list[Config]]:
        for tile in [given["tile"]] if "tile" in given else (tile_for(spec, own) for own in _TILES):
            config = Config.of(given, mainloop=self.MAINLOOP, tile=tile, stages=2, **_FIXED)
            counts = [config.stages] if "stages" in given else self.stage_counts(spec, config)
            yield [replace(config, stages=stages) for stages in counts]

    def suits(self, config: Config, problem: Problem) -> bool:
        """Returns whether the tile cuts the tokens into a few nearly full parts, or is wide enough for many."""
        m, tokens = problem["m"], config.tile[1]
        parts = ceil_div(m, tokens)
        return (parts <= (2 if m <= 64 else 4) or tokens >= 128) and parts * tokens < 1.25 * m + 16

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        m, n, k = config.tile
        for holds, option, message in (
            (config.swap, "swap", "takes its weights in registers, as wgmma's 64-row side, so it is always swapped"),
            (config.cluster == (1, 1), "cluster", "uses its cluster to split K; give --split-k instead of --cluster"),
            (config.schedule == "cooperative", "schedule", "is always cooperative"),
            (config.smem_swizzle == "auto", "smem_swizzle", "fits its swizzles to the tile; drop --smem-swizzle"),
            (spec.accumulate == "fp32", "accumulate", "accumulates only in fp32"),
        ):
            assessment.require(holds, option.replace("_", "-"), f"the {spec.b_dtype} kernel {message}.", option)
        wgmma.check_no_warp_tile(assessment, config)
        wgmma.check_multiple(
            assessment, "M", m, wgmma.MMA_ROWS, f"for {spec.b_dtype}, where it counts rows of the weight"
        )
        wgmma.check_multiple(assessment, "N", n, 8, f"for {spec.b_dtype}, where it counts tokens")
        check_depth(assessment, spec, k)
        wgmma.check_epilogue_columns(assessment, spec, replace(config, swap=True))
        if assessment.problems:
            return
        self.check_stages(spec, config, assessment)
        own = warps(spec, config)
        wgmma.check_registers(assessment, config, own.accumulators, own.room(1, own.lends_registers))
        if spec.layout[0] == "c":
            assessment.warn("transposed", "each call first transposes A into the workspace; a row-major A avoids that.")
        if spec.layout[2] == "c":
            message = f"the {spec.b_dtype} kernel stores a column-major output one element at a time, which is slower."
            assessment.warn("transposed", message)

    def cases(self, recipe: Recipe) -> list[Case]:
        """Returns cases with scales and zero points that TMA reads in place, and a K that ends inside a group."""
        (m, n, k), stages = recipe.config.tile, recipe.config.stages
        problem = Problem.gemm(n + 1, m + 32, (2 * stages + 1) * k + 32)
        cases = [Case(problem, integers=True), Case(problem)]
        if weight_format(recipe.spec).later_arguments():  # each split of K has more blocks than a warp has lanes
            cases.append(Case(Problem.gemm(9, 16, 70_000)))
        return cases

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        element = {"bf16": "BF16", "fp16": "F16"}[spec.dtype]
        return super().context(spec, config) | {
            "summary": f"A GEMM of {spec.dtype} by {spec.b_dtype} for {config.arch}, stored as {spec.out_dtype}:",
            "read_layouts": ["row_major", "col_major"],
            "kernel": "Decoding",
            "warps": warps(spec, config),
            "instruction": f"gmma::MMA_64x{config.tile[1]}x16_F32{element}{element}_RS<gmma::Major::K, gmma::Major::K>",
        }
