"""The Hopper mainloop for 4-bit weights: its candidates, rules and template context. It is always swapped."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cutgen.core.arch import HOPPER, Arch
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Case
from cutgen.families.gemm import cute, hopper, hopper_choices, int4_cost, int4_shape
from cutgen.families.gemm.compute import LAYOUT_NAMES
from cutgen.families.gemm.stages import check_stages, most_stages

NAME = "cute"
TEMPLATE = "gemm/int4.cu.j2"
PLANNER_NEEDS_NVCC = False
COMPILE_BYTES = cute.COMPILE_BYTES
COMPILE_SECONDS = cute.COMPILE_SECONDS
FEATURES = ("quantised output", "amax", "store", "norm")
LAUNCH_LIMITS = {
    "split_k": "the int4 kernel splits K up to 8 ways, and never when batch-invariant",
    **dict.fromkeys(("raster", "swizzle"), "the int4 kernel has one tile order"),
}

estimate = int4_cost.estimate

_DEPTHS = (64, 128, 256, 512)
_FEWEST_STAGES = 3  # that leave a pipeline, as a stage is released only once the next has begun
_FIXED = {"swap": True, "cluster": (1, 1), "schedule": "cooperative"}
_TILES = (
    *((m, n, k) for n in (8, 16, 24, 32) for m, k in ((64, 256), (64, 512), (128, 256), (256, 256))),
    *((m, n, k) for n in (48, 64) for m, k in ((64, 256), (128, 128), (128, 256), (256, 128))),
    *((m, n, 128) for n in (96, 128) for m in (64, 128, 192, 256)),
    *((128, n, 64) for n in (160, 192, 224, 256)),
)


def serves(arch: Arch, dtype: str) -> bool:
    return arch == HOPPER and dtype == "int4"


def _is_a_tile(config: Config) -> bool:
    return config.tile[0] in (64, 128, 192, 256)


def _stage_counts(spec: Spec, config: Config) -> list[int]:
    """The most that fit two blocks on an SM, where that leaves a pipeline; then the most that fit one."""
    shared, alone = (
        most_stages(lambda stages: int4_shape.smem_bytes(spec, config, stages), HOPPER.smem_for(blocks))
        for blocks in (2, 1)
    )
    both = _is_a_tile(config) and int4_shape.blocks_per_sm(spec, replace(config, stages=shared)) == 2
    return [*[shared] * (both and shared >= _FEWEST_STAGES), max(alone, 2)]


def _configs(spec: Spec, given: Options) -> Iterator[list[Config]]:
    for tile in [given["tile"]] if "tile" in given else _TILES:
        config = Config.of(given, mainloop=NAME, tile=tile, stages=2, **_FIXED)
        yield [config] if "stages" in given else [replace(config, stages=n) for n in _stage_counts(spec, config)]


def candidates(spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
    return (configs[0] for configs in _configs(spec, given))


def searched(spec: Spec, given: Options) -> Iterator[Config]:
    return (config for configs in _configs(spec, given) for config in configs)


def suits(config: Config, problem: Problem) -> bool:
    """Whether the tile cuts the tokens into a few nearly full parts, or is wide enough for many."""
    m, tokens = problem["m"], config.tile[1]
    parts = -(-m // tokens)
    return (parts <= (2 if m <= 64 else 4) or tokens >= 128) and parts * tokens < 1.25 * m + 16


def splits(spec: Spec, config: Config, problem: Problem) -> list[int | None]:
    return [1, *hopper_choices.useful_splits(config, problem)]


def supports(spec: Spec, config: Config) -> dict[str, list[Any]]:
    return cute.supports(spec, replace(config, swap=True, cluster=(1, 1)))


def assess(spec: Spec, config: Config, found: Assessment) -> None:
    m, n, k = config.tile
    for holds, option, message in (
        (config.swap, "swap", "takes its weights in registers, as wgmma's 64-row side, so it is always swapped"),
        (config.cluster == (1, 1), "cluster", "uses its cluster to split K; give --split-k instead of --cluster"),
        (config.schedule == "cooperative", "schedule", "is always cooperative"),
        (config.smem_swizzle == "auto", "smem_swizzle", "fits its swizzles to the tile; drop --smem-swizzle"),
        (spec.accumulate == "fp32", "accumulate", "accumulates only in fp32"),
    ):
        found.require(holds, option.replace("_", "-"), f"the int4 kernel {message}.", option)
    hopper.check_no_warp_tile(found, config)
    hopper.check_multiple(found, "M", m, hopper.MMA_ROWS, "for int4, where it counts rows of the weight")
    hopper.check_multiple(found, "N", n, 8, "for int4, where it counts tokens")
    found.require(k in _DEPTHS, "tile-k", f"tile K is {k}, but must be 64, 128, 256 or 512 for int4.", "tile")
    cute.check_quantised(found, spec, replace(config, swap=True))
    if found.problems:
        return
    check_stages(found, config, lambda stages: int4_shape.smem_bytes(spec, config, stages))
    warps = int4_shape.warps(spec, config)
    hopper.check_registers(found, config, warps.accumulators, warps.room(1, warps.lends_registers))
    if spec.layout[0] == "c":
        found.warn("transposed", "each call first transposes A into the workspace; a row-major A avoids that.")
    if spec.layout[2] == "c":
        found.warn("transposed", "the int4 kernel stores a column-major output one element at a time, which is slower.")


def cases(recipe: Recipe) -> list[Case]:
    """Scales and zero points that TMA reads where they lie, with K ending inside a group."""
    (m, n, k), stages = recipe.config.tile, recipe.config.stages
    return [
        Case(Problem.gemm(n + 1, m + 32, (2 * stages + 1) * k + 32), integers=integers) for integers in (True, False)
    ]


def context(spec: Spec, config: Config) -> dict[str, Any]:
    warps, element = int4_shape.warps(spec, config), {"bf16": "BF16", "fp16": "F16"}[spec.dtype]
    return {
        "summary": f"A GEMM of {spec.dtype} by int4 for {config.arch}, summed in fp32 and stored as {spec.out_dtype}:",
        "read_layouts": [LAYOUT_NAMES[letter] for letter in "rc"],
        "macros": hopper.macros(config),
        "kernel": "Int4",
        "fused": False,
        "constants": [
            f"int kBlocksPerSm = {int4_shape.blocks_per_sm(spec, config)}",
            f"int kRowGroups = {warps.row_groups}, kWays = {warps.ways}",
            f"bool kLendsRegisters = {str(warps.lends_registers).lower()}",
        ],
        "instruction": f"MMA_64x{config.tile[1]}x16_F32{element}{element}_RS<gmma::Major::K, gmma::Major::K>",
    }
