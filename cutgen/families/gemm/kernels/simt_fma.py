"""True fp32, on the CUDA cores of every chip: its rules, its candidates, its cost and its template context."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cutgen.core.arch import ARCHS, HOPPER, MAX_THREADS_PER_BLOCK, Arch
from cutgen.core.options import Options, show
from cutgen.core.spec import Config, Launch, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Case, Supports
from cutgen.families.gemm.compute import LAYOUT_NAMES, functor
from cutgen.families.gemm.kernels import cost
from cutgen.families.gemm.kernels.base import TILE_ORDERS, GemmKernel
from cutgen.families.gemm.kernels.sm80_mma.shape import register_limit, warps
from cutgen.families.shared_memory import STAGES, SharedMemory

Tiles = tuple[tuple[int, ...], tuple[int, ...]]  # a block's, and the two sides of a warp's

# These repeat simt/fma.hpp.
PATCH_ROWS, PATCH_COLS, PADDING = 16, 32, 4
_MAX_SPLITS, _LEAST_DEPTH = 32, 64

_MAX_WARP_SIDE, _MAX_DEPTH = 128, 64
_WARPS_WANTED = 16  # on an SM; more would take registers from each and hide nothing further
_SPARE_REGISTERS = 12  # that ptxas can give up, by recomputing addresses, before it spills
_MEMORY_SHARE = 0.85  # of the data sheet's rate, that a kernel reaches

_LAUNCH_LIMITS = {
    "split_k": f"an fp32 kernel splits K at most {_MAX_SPLITS} ways, and never when batch-invariant",
    "pdl": "dependent launch needs sm_90a or newer",
    "raster": "tiles are walked along m or n",
    "swizzle": "bands are 1, 2, 4 or 8 tiles wide",
}

# Tiles and warp tiles that measured best on some shape, and a few for narrow outputs.
_PICKS = (
    *(((128, 256, 8), (64, 64)), ((128, 128, 8), (64, 64)), ((64, 256, 16), (64, 64)), ((64, 128, 16), (64, 64))),
    *(((128, 128, 16), (32, 64)), ((64, 128, 16), (32, 64)), ((128, 64, 16), (32, 64)), ((64, 64, 16), (32, 64))),
    *(((32, 256, 16), (32, 64)), ((64, 64, 16), (32, 32)), ((32, 128, 16), (32, 32)), ((128, 32, 16), (32, 32))),
    *(((32, 64, 32), (16, 32)), ((32, 32, 32), (16, 32)), ((16, 128, 32), (16, 32)), ((16, 64, 32), (16, 32))),
    *(((16, 256, 16), (16, 64)), ((16, 128, 16), (16, 64))),
)
_WARP_TILES = ((64, 64), (32, 128), (32, 64), (64, 32), (32, 32), (16, 64), (16, 32))


def thread_tile(config: Config) -> tuple[int, int]:
    """A warp's lanes stand 4 by 8."""
    assert config.warp_tile
    return config.warp_tile[0] // 4, config.warp_tile[1] // 8


def _shared_memory(spec: Spec, config: Config, stages: int) -> SharedMemory:
    (m, n, k), patches = config.tile, warps(config) * spec.halves
    memory = SharedMemory().add(STAGES, 4 * stages * k * (m + n + (1 + spec.halves) * PADDING))
    return memory.overlay("patches", 4 * patches * PATCH_ROWS * (PATCH_COLS + PADDING))


def _registers(spec: Spec, config: Config) -> int:
    """What a thread needs for full speed: its sums, and the more of what the mainloop and the epilogue hold."""
    (rows, cols), halves, lines_at_once = thread_tile(config), spec.halves, 4 * warps(config)
    pointers = math.ceil(config.tile[0] / lines_at_once) if spec.layout[0] == "r" else 2
    pointers += halves * (math.ceil(config.tile[1] / halves / lines_at_once) if spec.layout[1] == "c" else 2)
    along = ("mn", "m" if spec.layout[2] == "r" else "n")
    reads = functor(spec).reads
    varying = sum(read.input.shape in along for read in reads)
    run = 16 if varying + halves <= 2 else 8 if varying + halves <= 4 else 4 if varying <= 6 else 2
    return rows * cols + max(2 * (rows + cols) + 2 * pointers + 24, run * (varying + halves) + len(reads) + 24)


def blocks_per_sm(spec: Spec, config: Config) -> int:
    arch, smem, registers = (
        ARCHS[config.arch],
        _shared_memory(spec, config, config.stages).total,
        _registers(spec, config),
    )
    counts = range(2, _WARPS_WANTED // warps(config) + 1)
    return max((n for n in counts if smem <= arch.smem_for(n) and registers <= register_limit(config, n)), default=1)


def _step(tile: tuple[int, ...], sides: tuple[int, ...]) -> int:
    """A warp's multiply-adds between two barriers."""
    return tile[2] * math.prod(sides)


def _warp_tiles(spec: Spec, tile: tuple[int, ...]) -> list[tuple[int, int]]:
    """Those that divide the tile among 2 to 16 warps; or else any that divide it; or else the least, to be refused."""
    least = PATCH_ROWS, PATCH_COLS * spec.halves

    def dividing(sides: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(m, n) for m, n in sides if not (tile[0] % m or tile[1] % n or n % least[1])]

    usual = [warp for warp in dividing(_WARP_TILES) if 2 <= math.prod(tile[:2]) // math.prod(warp) <= _WARPS_WANTED]
    return usual or dividing((m, n) for m in (64, 48, 32, 16) for n in (96, 64, 32)) or [least]


def _check_tiles(spec: Spec, config: Config, found: Assessment) -> None:
    assert config.warp_tile
    (m, n, k), (warp_m, warp_n, warp_k) = config.tile, config.warp_tile
    cols = PATCH_COLS * spec.halves
    for axis, size, step in (("M", m, PATCH_ROWS), ("N", n, cols), ("K", k, 8)):
        reason = "for a gated fp32 kernel" if axis == "N" and spec.gated else "for an fp32 kernel"
        message = f"tile {axis} is {size}, but must be a multiple of {step} {reason}."
        found.require(size % step == 0, f"tile-{axis.lower()}", message, "tile", "warp_tile")
    found.require(k <= _MAX_DEPTH, "tile-k", f"tile K is {k}, and an fp32 kernel's is at most {_MAX_DEPTH}.", "tile")
    if found.problems:
        return
    for holds, fault in (
        (
            warp_m % PATCH_ROWS == warp_n % cols == 0 and max(warp_m, warp_n) <= _MAX_WARP_SIDE,
            f"must be a multiple of {PATCH_ROWS}x{cols}, with sides up to {_MAX_WARP_SIDE}",
        ),
        (m % warp_m == n % warp_n == 0, f"must divide the tile, {show(config.tile)}"),
        (warp_k == k, f"must be as deep as the tile, which is {k}"),
    ):
        found.require(holds, "warp-tile", f"the warp tile, {show(config.warp_tile)}, {fault}.", "warp_tile", "tile")
    if not found.problems:
        message = f"this tile needs {warps(config)} warps, and a block has at most {MAX_THREADS_PER_BLOCK // 32}."
        found.require(32 * warps(config) <= MAX_THREADS_PER_BLOCK, "threads", message, "warp_tile", "tile")


def planned_splits(spec: Spec, config: Config, problem: Problem, asked: int | None = None) -> int:
    """What simt/fma.hpp does on a typical card."""
    k, step = cost.sizes_of(problem)[2], config.tile[2]
    room = ARCHS[config.arch].typical_sms * blocks_per_sm(spec, config) // cost.blocks_of(config, problem)
    asked = asked or (1 if spec.batch_invariant else max(min(room, k // _LEAST_DEPTH, _MAX_SPLITS), 1))
    return math.ceil(k / (math.ceil(k / asked / step) * step))


class Rates(NamedTuple):
    """Fitted to timings on an H200. They trade off against each other, so none is a fact about the hardware."""

    # Issue slots, for one of a warp's multiply-adds, reads of four factors, copies or outputs.
    multiply: float = 1.05
    read: float = 0.816
    copy: float = 0.799
    fetch: float = 0.981  # for each 128 bytes
    output: float = 7.43
    # Cycles that the same take a warp that has its scheduler to itself, and so nothing to hide its waits.
    lone_multiply: float = 1.34
    lone_read: float = 2.07
    lone_copy: float = 3.27
    lone_step: float = 48.9
    # Cycles of the SM's path to shared memory, for one instruction.
    smem_read: float = 1.9
    smem_element: float = 6.41
    smem_vector: float = 7.07
    # Cycles.
    latency: float = 900
    tile: float = 3840
    launch: float = 1010
    split_launch: float = 5030
    partial_bytes: float = 27.3  # a cycle, for one SM
    sharpness: float = 24  # of the mean that joins overlapping times


FITTED = Rates()


def estimate(spec: Spec, config: Config, problem: Problem, launch: Launch, rates: Rates = FITTED) -> float:
    arch, (m, n, k, batch), (rows, cols) = ARCHS[config.arch], cost.sizes_of(problem), thread_tile(config)
    parts, depth, crew = planned_splits(spec, config, problem, launch.split_k), config.tile[2], warps(config)
    turns = math.ceil(cost.blocks_of(config, problem) * parts / arch.typical_sms)  # of the busiest SM

    # A block's copy instructions in one step. K-major operands move one element a lane, and others four.
    k_major = config.tile[0] * (spec.layout[0] == "r") + config.tile[1] * (spec.layout[1] == "c")
    elements, vectors = k_major * depth / 32, (sum(config.tile[:2]) - k_major) * depth / 128
    reads = depth * (rows + cols) / 4
    lanes = 2 if arch.capability == (8, 0) else 1  # an A100 has half as many fp32 lanes as the other chips
    multiplies, copies, fetched = (
        depth * rows * cols * lanes,
        (elements + vectors) / crew,
        (elements + 4 * vectors) / crew,
    )
    slots = multiplies * rates.multiply + reads * rates.read + copies * rates.copy + fetched * rates.fetch
    alone = multiplies * rates.lone_multiply + reads * rates.lone_read + copies * rates.lone_copy + rates.lone_step
    smem = crew * reads * rates.smem_read + elements * rates.smem_element + vectors * rates.smem_vector
    epilogue = rows * cols * (rates.output + cost.epilogue_work(spec)[0] / spec.halves)

    def wave(blocks: int) -> float:
        crowd = math.ceil(blocks * crew / 4)  # warps on a scheduler
        step = cost.together(rates.sharpness, slots * crowd, alone, smem * blocks, rates.latency / (config.stages - 1))
        return math.ceil(k / depth / parts) * step + epilogue * crowd + rates.tile

    resident = blocks_per_sm(spec, config)
    busy = turns // resident * wave(resident) + (wave(turns % resident) if turns % resident else 0)
    memory = 4 * batch * (m * k + n * k + m * n) / (_MEMORY_SHARE * arch.bytes_per_second) * arch.clock
    summing = rates.split_launch + 8 * m * n * batch * parts / rates.partial_bytes / arch.typical_sms
    return (cost.together(rates.sharpness, busy, memory) + rates.launch + summing * (parts > 1)) / arch.clock


class SimtFma(GemmKernel):
    TEMPLATE = "gemm/simt_fma.cu.j2"
    COMPILE_SECONDS = 4
    LAUNCH_LIMITS = _LAUNCH_LIMITS

    shared_memory = staticmethod(_shared_memory)
    estimate = staticmethod(estimate)

    def serves(self, arch: Arch, dtype: str) -> bool:
        return dtype == "fp32"

    def _configs(self, spec: Spec, given: Options, unasked: Iterable[Tiles]) -> Iterator[Config]:
        tile, warp = given.get("tile"), given.get("warp_tile")
        pairs: Iterable[Tiles]
        if tile:
            pairs = [(tile, sides) for sides in ([warp[:2]] if warp else _warp_tiles(spec, tile))]
        elif warp:
            pairs = [
                ((down * warp[0], across * warp[1], warp[2]), warp[:2]) for down in (2, 4, 1) for across in (4, 2, 1)
            ]
        else:
            pairs = [(whole, sides) for whole, sides in unasked if sides[1] % (PATCH_COLS * spec.halves) == 0]
        for whole, sides in pairs:
            picked = {
                "mainloop": self.MAINLOOP,
                "cluster": (1, 1),
                "schedule": "cooperative",
                "warp_tile": (*sides, whole[2]),
            }
            config = Config.of(given, tile=whole, stages=2, **picked)
            # A short step is over before a load returns, so more of them must be in flight.
            wanted = 4 if whole[2] == 8 or (whole[2] < 32 and _step(whole, sides) <= 1 << 14) else 3
            fitting = self.most_stages(spec, config)
            yield replace(config, stages=given.get("stages", max(min(wanted, fitting), 2)))

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        """Tiles of a few rows are for small M. Elsewhere they at best tie, so they are not worth the model's error."""
        rows = problem["m"] if problem else 0
        return self._configs(spec, given, [pick for pick in _PICKS if pick[0][0] >= min(rows / 16, 64)])

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        """How ptxas orders the multiply-adds changes the speed by a few percent, and only a race can tell which way."""
        tiles = [(m, n, k) for m, n in {tile[:2] for tile, _ in _PICKS} | {(256, 128)} for k in (8, 16, 32)]
        pairs = [(tile, sides) for tile in sorted(tiles) for sides in _warp_tiles(spec, tile)]
        for config in self._configs(spec, given, [pair for pair in pairs if 1 << 13 <= _step(*pair) <= 1 << 16]):
            yield config
            if "stages" not in given and config.stages > 2:
                yield replace(config, stages=config.stages - 1)

    def assess(self, spec: Spec, config: Config, found: Assessment) -> None:
        for holds, option, what in (
            (config.cluster == (1, 1), "cluster", "has no clusters"),
            (not config.swap, "swap", "does not swap its operands; for small M it has tiles of 16 rows"),
            (config.schedule == "cooperative", "schedule", "is always cooperative; --split-k spreads a few tiles"),
            (config.smem_swizzle in ("auto", "none"), "smem_swizzle", "pads its shared memory, and has no swizzle"),
        ):
            found.require(holds, option.replace("_", "-"), f"an fp32 kernel {what}.", option)
        _check_tiles(spec, config, found)
        if found.problems:
            return
        self.check_stages(spec, config, found)
        found.accumulator_registers = math.prod(thread_tile(config))
        if (needed := _registers(spec, config) - _SPARE_REGISTERS) > (limit := register_limit(config)):
            message = f"a thread needs about {needed} registers, and each of {warps(config)} warps has {limit}"
            found.warn("spills", f"{message}, so it will spill; use a smaller tile.", "tile", "warp_tile")
        if spec.gating == "interleaved" and spec.layout[1] == "r":
            fix = f"--layout {spec.layout[0]}c{spec.layout[2]} avoids that"
            found.warn("transposed", f"each call first copies gate and up apart, into the workspace; {fix}.")

    def supports(self, spec: Spec, config: Config) -> Supports:
        return {
            **TILE_ORDERS,
            "split_k": list(range(1, 2 if spec.batch_invariant else _MAX_SPLITS + 1)),
            "pdl": [False, True] if ARCHS[config.arch].capability >= HOPPER.capability else [False],
        }

    def suits(self, config: Config, problem: Problem) -> bool:
        """Whether the tile is at least half full along both axes, or could be no smaller."""
        m, n, _, _ = cost.sizes_of(problem)
        return config.tile[0] < max(2 * m, 2 * PATCH_ROWS) and config.tile[1] <= max(2 * n, 2 * PATCH_COLS)

    def splits(self, spec: Spec, config: Config, problem: Problem) -> list[int | None]:
        planned = planned_splits(spec, config, problem)
        few_tiles = cost.blocks_of(config, problem) < 4 * ARCHS[config.arch].typical_sms
        others = {
            planned_splits(spec, config, problem, n) for n in (1, planned // 2 or 1, min(2 * planned, _MAX_SPLITS))
        }
        return [None, *sorted(others - {planned} if few_tiles else ())]

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        layouts = [LAYOUT_NAMES[letter] for letter in spec.layout[:2]]
        return {"blocks_per_sm": blocks_per_sm(spec, config), "read_layouts": layouts}

    def cases(self, recipe: Recipe) -> list[Case]:
        """K split with a ragged last part, over a batch and in place; and sums short enough to show tf32's rounding."""
        spec, (m, n, k) = recipe.spec, recipe.config.tile
        split = Problem.gemm(m + 3, n + 10, 3 * max(k, _LEAST_DEPTH) + 5, 2)
        in_place = any(item.shape == "mn" and item.dtype == spec.out_dtype for item in spec.inputs)
        return [Case(split, placement="padded", in_place=in_place), Case(Problem.gemm(m, n, 4))]
