"""What the GEMM family asks of each of its kernels."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from cutgen.core.arch import ARCHS, Arch
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.epilogue.rows.form import STEP_OPTIONS
from cutgen.epilogue.steps import Step
from cutgen.families.base import Assessment, Case
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.form import FP8, weight_format
from cutgen.families.gemm.kernels.cost import blocks_of
from cutgen.families.search import KernelType
from cutgen.families.shared_memory import SharedMemory, check_stages, most_stages

TILE_ORDERS: dict[str, list[Any]] = {"raster": ["m", "n"], "swizzle": [1, 2, 4, 8]}
SWIZZLE_BYTES = {"128": 128, "64": 64, "32": 32, "none": 16}  # by --smem-swizzle, other than auto


def read_layouts(spec: Spec) -> str:
    """Returns the layouts in which wgmma or ldmatrix reads A and B. The planner transposes any that differs."""
    if DTYPES[spec.dtype].bits != 16:  # both instructions transpose only 16-bit elements
        return "rc"
    return spec.layout[0] + ("c" if spec.gating == "interleaved" else spec.layout[1])


class GemmKernel(KernelType):
    MAINLOOP: ClassVar[str] = "cute"  # two kernels with one --mainloop never serve the same Spec and chip
    TEMPLATE: ClassVar[str]
    FEED: ClassVar[str] = "shared memory"  # it takes every weight format with this FEED
    WIDEST_B: ClassVar[int] = 32  # the most bits in one of its values
    STEPS: ClassVar[tuple[type[Step], ...]] = ()  # the epilogue steps that it can run
    HAS_BLOCK_SCALES: ClassVar[bool] = False  # its mainloop applies them, and takes two FP8 types
    PLANNER_NEEDS_NVCC: ClassVar[bool] = False
    COMPILE_BYTES: ClassVar[int] = 1 << 29
    COMPILE_SECONDS: ClassVar[int] = 5

    @abstractmethod
    def serves(self, arch: Arch, dtype: str) -> bool:
        """Returns whether it runs on this chip with this type of A."""

    @abstractmethod
    def shared_memory(self, spec: Spec, config: Config, stages: int) -> SharedMemory: ...

    @abstractmethod
    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        """Returns what the kernel's template needs besides the names that gemm/source.py gives it."""

    def splits(self, spec: Spec, config: Config, problem: Problem) -> Sequence[int | None]:
        """Returns the values of split_k that a sweep tries. None leaves it to the planner."""
        return [None]

    def cases(self, recipe: Recipe) -> list[Case]:
        """Returns verification runs for the paths that the common ones in testing.py miss."""
        return []

    def most_stages(self, spec: Spec, config: Config, blocks_per_sm: int = 1) -> int:
        budget = ARCHS[config.arch].smem_for(blocks_per_sm)
        return most_stages(lambda stages: self.shared_memory(spec, config, stages).total, budget)

    def check_stages(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        check_stages(assessment, config, lambda stages: self.shared_memory(spec, config, stages).total)

    def launches(self, spec: Spec, config: Config, problem: Problem) -> Sequence[Sequence[Options]]:
        allowed, sms = self.supports(spec, config), ARCHS[config.arch].typical_sms
        tried: list[Sequence[Options]] = []
        if len(allowed["raster"]) > 1 and blocks_of(config, problem) > 2 * sms and problem["m"] > 4 * config.tile[0]:
            tried.append([{}, {"raster": "m", "swizzle": 8}, {"raster": "n", "swizzle": 8}])
        if len(allowed["split_k"]) > 1:
            tried.append([{"split_k": splits} for splits in self.splits(spec, config, problem)])
        return tried

    def runs(self, step: Step) -> bool:
        return isinstance(step, self.STEPS)

    def lacking(self, spec: Spec) -> dict[str, tuple[str, str]]:
        """Returns what the Spec needs and this kernel lacks: each rule, with its words and the option to blame."""
        needs = {}
        if not self.HAS_BLOCK_SCALES and any(weight_format(spec).block_scales):
            needs["block-scales"] = "1x128 or 128x128 scales", "scale_a"
        if not self.HAS_BLOCK_SCALES and spec.dtype in FP8 and spec.b_dtype != spec.dtype:
            needs["mixed-fp8"] = "two FP8 types in one product", "b_dtype"
        steps = (step for step in reversed(functor(spec).steps) if not self.runs(step))
        return needs | {step.RULE: (step.WHAT, step.OPTION) for step in steps}

    def check_needs(self, spec: Spec, assessment: Assessment) -> None:
        for rule, (what, option) in self.lacking(spec).items():
            message = f"this mainloop cannot have {what}. Use the cute one on sm_90a, with operands other than fp32."
            alone = " On any chip, --family norm runs that step alone." if option in STEP_OPTIONS else ""
            assessment.refuse(rule, message + alone, "mainloop", option)
