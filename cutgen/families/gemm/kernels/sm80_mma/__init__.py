"""The cp.async and mma.sync mainloop, for the chips that have no wgmma: its choices, rules and template context."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from cutgen.core.arch import ARCHS, BLACKWELL, HOPPER, MAX_THREADS_PER_BLOCK, Arch
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options, show
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.base import Assessment, Case, Supports
from cutgen.families.gemm.compute import LAYOUT_NAMES, can_run_in_place
from cutgen.families.gemm.form import FP8, promotes, weight_format
from cutgen.families.gemm.kernels.base import SWIZZLE_BYTES, TILE_ORDERS, GemmKernel, read_layouts
from cutgen.families.gemm.kernels.cost import blocks_of
from cutgen.families.gemm.kernels.sm80_mma import cost, shape
from cutgen.families.gemm.kernels.sm80_mma.shape import FRAGMENT_ROWS
from cutgen.families.requests import Tile
from cutgen.families.search import split_choices

_MAX_TILE, _MAX_WARP_TILE, _MAX_SPLITS = 512, 128, 128
_DEEPEST = 6  # stages; more hide no further latency
_FP8_CHIPS = ("sm_89", "sm_120a")
_FIXED = {"mainloop": "cute", "cluster": (1, 1), "schedule": "cooperative"}


def _tiles(spec: Spec, given: Options) -> Iterator[Tile]:
    size = DTYPES[spec.dtype].size
    if "tile" in given:
        yield given["tile"]
    elif "warp_tile" in given:
        m, n, k = given["warp_tile"]
        yield from ((m * down, n * across, k) for down, across in ((2, 2), (2, 4), (4, 2), (1, 4), (4, 1), (1, 1)))
    else:
        sides = [(128, 128), (128, 256), (256, 128), (128, 192), (192, 128), (128, 96), (96, 128), (128, 64)]
        sides += [(64, 256), (64, 128), (64, 64)]
        is_packed = shape.is_packed(spec)
        depths = (128, 256) if is_packed else (BLOCK,) if any(weight_format(spec).block_scales) else (128, 64)
        yield from ((m, n, depth // size) for m, n in sides for depth in depths)
        if is_packed:  # a row of B is a quarter as long, so A's traffic counts for more
            flat = [*itertools.product((64, 48, 32, 16), (256, 128, 64))]
            yield from ((m, n, k) for m, n in flat for k in (128, 256, 512) if n * k <= 65536 and m * k <= 8192)
        else:
            flat = [(64, 32), *itertools.product((48, 32, 16), (128, 64, 32))]
            yield from ((m, n, depth // size) for m, n in flat for depth in (128, 256, 512) if n * depth <= 32768)


def _has_one_scale(spec: Spec, warp_n: int) -> bool:
    """Returns whether a warp's columns, or each half of them, always lie within one block of B's scales."""
    return not weight_format(spec).block_scales[1] or BLOCK % warp_n == 0


def _warp_tiles(spec: Spec, tile: Tile) -> list[Tile]:
    """Returns the squarest ways to share a tile among four warps and eight; or any number, for an odd tile."""
    m, n, k = tile
    multiple = shape.warp_k_multiple(spec)
    rows, cols = ([part for part in range(16, _MAX_WARP_TILE + 1, 16) if side % part == 0] for side in (m, n))
    cols = [part for part in cols if _has_one_scale(spec, part)] or cols
    # Slices add in another order, so they would not give the bits of a model's other batch-invariant kernels.
    slices = [count for count in (1, 2, 4) if count == 1 or (k % (count * multiple) == 0 and not spec.batch_invariant)]
    best: dict[int, Tile] = {}
    for part_m, part_n, count in sorted(
        itertools.product(rows, cols, slices), key=lambda way: (way[2], way[0] + way[1], -way[0])
    ):
        best.setdefault(m // part_m * (n // part_n) * count, (part_m, part_n, k // count))
    usual = [best[count] for count in (4, 8) if count in best]
    return usual + [best[count] for count in sorted(best) if count <= 16 and len(usual) < 2] or [(64, 64, k)]


def _check_sides(assessment: Assessment, spec: Spec, config: Config) -> None:
    units = FRAGMENT_ROWS, FRAGMENT_ROWS, shape.warp_k_multiple(spec)
    for axis, side, unit in zip("MNK", config.tile, units, strict=True):
        message = f"tile {axis} is {side}, but must be a multiple of {unit} up to {_MAX_TILE} for mma.sync."
        assessment.require(side % unit == 0 and side <= _MAX_TILE, f"tile-{axis.lower()}", message, "tile", "warp_tile")
    if assessment.problems:
        return
    limits = _MAX_WARP_TILE, _MAX_WARP_TILE, _MAX_TILE
    for axis, side, part, unit, limit in zip("MNK", config.tile, shape.warp_tile(config), units, limits, strict=True):
        if part % unit or part > limit or side % part:
            message = f"warp tile {axis} is {part}, but must divide {side} and be a multiple of {unit} up to {limit}."
            assessment.refuse("warp-tile", message, "warp_tile", "tile")
    if not assessment.problems and shape.warps(config) > (most := MAX_THREADS_PER_BLOCK // 32):
        message = f"a {show(config.tile)} tile takes {shape.warps(config)} warps of {show(config.warp_tile)}"
        assessment.refuse("threads", f"{message}, and a block has at most {most}.", "warp_tile", "tile")


def _check_scales(assessment: Assessment, spec: Spec, config: Config) -> None:
    (_, n, k), (_, warp_n, warp_k), depth = config.tile, shape.warp_tile(config), weight_format(spec).span
    owner = f"a span of scales, {depth} deep," if shape.is_packed(spec) else f"a block of scales, {depth} deep,"
    for name, side in (("tile", k), ("warp tile", warp_k)):
        if depth and side % depth and depth % side:
            message = f"{name} K is {side}, and {owner} must divide it or be a multiple of it."
            assessment.refuse("tile-k", message, "tile", "warp_tile")
            break
    if spec.batch_invariant and promotes(spec):
        message = (
            f"tile K is {k}, but batch-invariant FP8 accumulators are promoted every {BLOCK}, which must divide it."
        )
        assessment.require(k % BLOCK == 0, "batch-invariant", message, "tile", "warp_tile")
    message = f"warp tile N is {warp_n}, but with 128x128 scales it must divide {BLOCK}."
    assessment.require(_has_one_scale(spec, warp_n), "warp-tile", message, "warp_tile", "tile")
    if spec.gated and weight_format(spec).has_zero_points:
        message = f"tile N is {n}, but gate's and up's zero points need a multiple of 32."
        assessment.require(n % 32 == 0, "tile-n", message, "tile", "warp_tile")


def _warps_fit(spec: Spec, config: Config) -> bool:
    _check_sides(assessment := Assessment(), spec, config)
    return not assessment.problems


def _check_swizzle(assessment: Assessment, spec: Spec, config: Config) -> None:
    (m, n, k), reads = config.tile, read_layouts(spec)
    swizzle, halves = SWIZZLE_BYTES.get(config.smem_swizzle, 0), spec.halves
    packing = 4 if shape.is_packed(spec) else 1
    lines = [
        ("K", k, 1) if reads[0] == "r" else ("M", m, 1),
        ("K", k, packing) if reads[1] == "c" else ("N", n, halves),
    ]
    for axis, side, parts in dict.fromkeys(lines if swizzle else ()):
        multiple = swizzle // DTYPES[spec.dtype].size * parts
        message = f"a {swizzle}-byte swizzle needs tile {axis}, which is {side}, to be a multiple of {multiple}."
        assessment.require(side % multiple == 0, "smem-swizzle", message, "smem_swizzle", "tile")


def _warn(assessment: Assessment, spec: Spec, config: Config) -> None:
    count = assessment.accumulator_registers = shape.accumulators(spec, config)
    if (excess := shape.registers(spec, config) - shape.register_limit(config)) > 0:
        message = f"{count} accumulator registers a thread will spill, as about {max(count - excess, 0)} fit"
        assessment.warn("spills", f"{message} with these warps and this epilogue.", "warp_tile", "tile")
    reads = read_layouts(spec)
    reason = "cp.async separates gate from up" if DTYPES[spec.dtype].size == 2 else f"ldmatrix reads {spec.dtype}"
    for name in (name for name, given, read in zip("AB", spec.layout, reads, strict=False) if given != read):
        assessment.warn(
            "transposed",
            f"{reason} only when K-major, so each call first transposes {name} into the workspace; "
            f"--layout {reads}{spec.layout[2]} avoids that.",
        )
    if shape.is_packed(spec) and spec.gating == "interleaved":
        assessment.warn(
            "transposed", "each call first separates gate's scales from up's; a stacked weight avoids that."
        )
    if spec.layout[2] == "c":
        assessment.warn("transposed", "a column-major output is slower: each call transposes it from the workspace.")
    if config.arch == BLACKWELL.name and not shape.is_packed(spec):
        assessment.warn(
            "mma-sync", f"on {config.arch} the cute mainloop uses mma.sync, far slower than the builder's tcgen05."
        )


class Sm80Mma(GemmKernel):
    TEMPLATE = "gemm/sm80_mma.cu.j2"
    HAS_BLOCK_SCALES = True
    COMPILE_SECONDS = 4
    LAUNCH_LIMITS: ClassVar = {
        "split_k": "a batch-invariant kernel never splits K",
        "pdl": "the mma.sync mainloop has no dependent launch",
    }

    shared_memory = staticmethod(shape.shared_memory)
    estimate = staticmethod(cost.estimate)

    def serves(self, arch: Arch, dtype: str) -> bool:
        if dtype in FP8:
            return arch.name in _FP8_CHIPS
        return arch != HOPPER and dtype in ("bf16", "fp16", "tf32", "int8")

    def _stage_counts(self, spec: Spec, config: Config) -> list[int]:
        """Returns the most stages that fit, for each number of blocks on an SM that leaves a pipeline."""
        if not _warps_fit(spec, config):
            return [3]
        blocks = range(1, shape.most_blocks(spec, config) + 1)
        counts = [min(self.most_stages(spec, config, count), _DEEPEST) for count in blocks]
        return sorted({count for count in counts if count >= 3}) or [2]

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        for tile in _tiles(spec, given):
            for warp_tile in [given["warp_tile"]] if "warp_tile" in given else dict.fromkeys(_warp_tiles(spec, tile)):
                config = Config.of(given, tile=tile, warp_tile=warp_tile, stages=2, **_FIXED)
                if not given.keys() & {"tile", "warp_tile"} and shape.warps(config) < 4:
                    continue  # too few to issue a stream of copies
                for stages in [given["stages"]] if "stages" in given else self._stage_counts(spec, config):
                    yield replace(config, stages=stages)

    def suits(self, config: Config, problem: Problem) -> bool:
        """Returns whether the tile is neither mostly empty, nor so flat that the weights are read over and over."""
        m, rows = problem["m"], config.tile[0]
        return rows < 2 * max(m, FRAGMENT_ROWS) and (rows >= 64 or m <= 8 * rows)

    def splits(self, spec: Spec, config: Config, problem: Problem) -> list[int | None]:
        room = 4 * ARCHS[config.arch].typical_sms // blocks_of(config, problem)
        most = min(room, problem["k"] // (4 * config.tile[2]))
        return [1, *(count for count in (2, 3, 4, 6, 8, 12, 16) if count <= most)]

    def supports(self, spec: Spec, config: Config) -> Supports:
        return {**TILE_ORDERS, "split_k": split_choices(spec, _MAX_SPLITS), "pdl": [False]}

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        _check_sides(assessment, spec, config)
        sliced = not assessment.problems and shape.warp_tile(config)[2] != config.tile[2]
        for holds, rule, what, option in (
            (config.cluster == (1, 1), "cluster", "has no clusters. Drop --cluster", "cluster"),
            (config.schedule == "cooperative", "schedule", "is always cooperative; --split-k shares out K", "schedule"),
            (not config.swap, "swap", "never swaps; for small M it has flat tiles, such as 16x128x64", "swap"),
            (
                not (sliced and spec.batch_invariant),
                "batch-invariant",
                "needs the tile's K in the warp tile to be batch-invariant",
                "warp_tile",
            ),
        ):
            assessment.require(holds, rule, f"the mma.sync mainloop, which {config.arch} uses, {what}.", option)
        if assessment.problems:
            return
        _check_scales(assessment, spec, config)
        _check_swizzle(assessment, spec, config)
        self.check_stages(spec, config, assessment)
        _warn(assessment, spec, config)

    def cases(self, recipe: Recipe) -> list[Case]:
        """Returns cases whose K is long enough to split, and to reach the loop that loads without bounds checks."""
        spec, (m, n, k) = recipe.spec, recipe.config.tile
        halves = spec.halves
        long = max(2048, 4 * recipe.config.stages * k)
        runs = [
            Case(Problem.gemm(m + 8, n + 8 * halves, long + 16, 2)),
            Case(Problem.gemm(m + 3, n + 5 * halves, long + 3), integers=True, placement="padded"),
        ]
        if can_run_in_place(spec):
            runs.append(replace(runs[0], in_place=True))
        return runs

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        return {
            "read_layouts": [LAYOUT_NAMES[letter] for letter in read_layouts(spec)],
            "sum_type": shape.accumulator_type(spec),
            "blocks_per_sm": shape.blocks_per_sm(spec, config) if _warps_fit(spec, config) else 1,
            "swizzle_bytes": SWIZZLE_BYTES.get(config.smem_swizzle, 0),
            "smem_limit": ARCHS[config.arch].smem_per_block,
        }


class Sm80MmaDecoding(Sm80Mma):
    """The mma.sync kernel for a packed weight, which it decodes in registers."""

    FEED, WIDEST_B = "registers", 4
