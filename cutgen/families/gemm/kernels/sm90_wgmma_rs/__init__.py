"""Hopper's split-K kernel for weights that are decoded in registers, and so are wgmma's A. It is always swapped."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cutgen.core.arch import HOPPER, Arch
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Case, Supports
from cutgen.families.gemm.compute import LAYOUT_NAMES, functor
from cutgen.families.gemm.form import FP8, Form, promotes, weight_format
from cutgen.families.gemm.kernels.base import TILE_ORDERS, GemmKernel
from cutgen.families.gemm.kernels.sm90 import choices, wgmma
from cutgen.families.gemm.kernels.sm90_wgmma import Sm90Wgmma
from cutgen.families.gemm.kernels.sm90_wgmma_rs import cost, shape
from cutgen.families.shared_memory import STAGES, SharedMemory, round_up

_LAUNCH_LIMITS = {
    "split_k": "the int4 kernel splits K up to 8 ways, and never when batch-invariant",
    **dict.fromkeys(("raster", "swizzle"), "the int4 kernel has one tile order"),
}
_DEPTHS = (64, 128, 256, 512)
_FIXED = {"swap": True, "cluster": (1, 1), "schedule": "cooperative"}
_TILES = (
    *((m, n, k) for n in (8, 16, 24, 32) for m, k in ((64, 256), (64, 512), (128, 256), (256, 256))),
    *((m, n, k) for n in (48, 64) for m, k in ((64, 256), (128, 128), (128, 256), (256, 128))),
    *((m, n, 128) for n in (96, 128) for m in (64, 128, 192, 256)),
    *((128, n, 64) for n in (160, 192, 224, 256)),
)


class Sm90WgmmaRs(Sm90Wgmma):
    TEMPLATE = "gemm/sm90_wgmma_rs.cu.j2"
    FEED = "registers"
    HAS_BLOCK_SCALES = False
    LAUNCH_LIMITS = _LAUNCH_LIMITS

    def serves(self, arch: Arch, dtype: str) -> bool:
        return arch == HOPPER and dtype in ("bf16", "fp16")

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        return cost.estimate(spec, config, problem, launch)

    def blocks_per_sm(self, spec: Spec, config: Config) -> int:
        return shape.blocks_per_sm(spec, config) if config.tile[0] in (64, 128, 192, 256) else 1

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        return (configs[0] for configs in self._configs(spec, given))

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        return (config for configs in self._configs(spec, given) for config in configs)

    def supports(self, spec: Spec, config: Config) -> Supports:
        return super().supports(spec, replace(config, swap=True, cluster=(1, 1)))

    def _configs(self, spec: Spec, given: Options) -> Iterator[list[Config]]:
        for tile in [given["tile"]] if "tile" in given else _TILES:
            config = Config.of(given, mainloop=self.MAINLOOP, tile=tile, stages=2, **_FIXED)
            yield (
                [config] if "stages" in given else [replace(config, stages=n) for n in self.stage_counts(spec, config)]
            )

    def suits(self, config: Config, problem: Problem) -> bool:
        """Whether the tile cuts the tokens into a few nearly full parts, or is wide enough for many."""
        m, tokens = problem["m"], config.tile[1]
        parts = -(-m // tokens)
        return (parts <= (2 if m <= 64 else 4) or tokens >= 128) and parts * tokens < 1.25 * m + 16

    def assess(self, spec: Spec, config: Config, found: Assessment) -> None:
        m, n, k = config.tile
        for holds, option, message in (
            (config.swap, "swap", "takes its weights in registers, as wgmma's 64-row side, so it is always swapped"),
            (config.cluster == (1, 1), "cluster", "uses its cluster to split K; give --split-k instead of --cluster"),
            (config.schedule == "cooperative", "schedule", "is always cooperative"),
            (config.smem_swizzle == "auto", "smem_swizzle", "fits its swizzles to the tile; drop --smem-swizzle"),
            (spec.accumulate == "fp32", "accumulate", "accumulates only in fp32"),
        ):
            found.require(holds, option.replace("_", "-"), f"the int4 kernel {message}.", option)
        wgmma.check_no_warp_tile(found, config)
        wgmma.check_multiple(found, "M", m, wgmma.MMA_ROWS, "for int4, where it counts rows of the weight")
        wgmma.check_multiple(found, "N", n, 8, "for int4, where it counts tokens")
        found.require(k in _DEPTHS, "tile-k", f"tile K is {k}, but must be 64, 128, 256 or 512 for int4.", "tile")
        wgmma.check_epilogue_columns(found, spec, replace(config, swap=True))
        if found.problems:
            return
        self.check_stages(spec, config, found)
        warps = shape.warps(spec, config)
        wgmma.check_registers(found, config, warps.accumulators, warps.room(1, warps.lends_registers))
        if spec.layout[0] == "c":
            found.warn("transposed", "each call first transposes A into the workspace; a row-major A avoids that.")
        if spec.layout[2] == "c":
            found.warn(
                "transposed", "the int4 kernel stores a column-major output one element at a time, which is slower."
            )

    def cases(self, recipe: Recipe) -> list[Case]:
        """Scales and zero points that TMA reads where they lie, with K ending inside a group."""
        (m, n, k), stages = recipe.config.tile, recipe.config.stages
        return [
            Case(Problem.gemm(n + 1, m + 32, (2 * stages + 1) * k + 32), integers=integers)
            for integers in (True, False)
        ]

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        element = {"bf16": "BF16", "fp16": "F16"}[spec.dtype]
        return super().context(spec, config) | {
            "summary": f"A GEMM of {spec.dtype} by {spec.b_dtype} for {config.arch}, stored as {spec.out_dtype}:",
            "read_layouts": [LAYOUT_NAMES[letter] for letter in "rc"],
            "kernel": "Decoding",
            "warps": shape.warps(spec, config),
            "instruction": f"MMA_64x{config.tile[1]}x16_F32{element}{element}_RS<gmma::Major::K, gmma::Major::K>",
        }
