"""cutgen's own wgmma mainloop. Swapped and with no cluster it is the split-K kernel, and otherwise the persistent."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cutgen.core.arch import HOPPER, Arch
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.epilogue.steps import Step
from cutgen.families.base import Assessment, Case, Supports
from cutgen.families.gemm.compute import LAYOUT_NAMES, functor, product_spec
from cutgen.families.gemm.form import Form, promotes, weight_format
from cutgen.families.gemm.kernels.base import TILE_ORDERS, read_layouts
from cutgen.families.gemm.kernels.sm90 import choices, wgmma
from cutgen.families.gemm.kernels.sm90.wgmma import is_split
from cutgen.families.gemm.kernels.sm90_builder import Sm90Builder
from cutgen.families.search import split_choices

_CONSUMER_REGISTERS = 200  # of a consumer's 232, for the accumulators and the epilogue's values together
_TALLEST = 320  # tile, which takes two of TMA's boxes
FEWEST_STAGES = 3  # that leave a pipeline, as a stage is released only once the next has begun


def _partial_accumulators(spec: Spec, config: Config) -> int:
    """Returns the registers in which the tensor core accumulates each 128 of K, before promotion."""
    return math.prod(wgmma.promotion(spec, config)) // 2 if promotes(spec) else 0


def _accumulators(spec: Spec, config: Config) -> int:
    return wgmma.accumulators(config) + _partial_accumulators(spec, config)


def _register_room(spec: Spec, config: Config) -> int:
    """Returns the accumulators that fit beside what the epilogue holds of each input."""
    if is_split(config):  # of 128 registers a thread with 13 warps, and 168 with 9
        if config.tile[0] == wgmma.MMA_ROWS and wgmma.blocks_per_sm(spec, config) == 1:
            return wgmma.MOST_ACCUMULATORS
        return 96 if config.tile[0] == 192 else wgmma.SPLIT_PROMOTED_ROOM if promotes(spec) else 128
    along_rows, along_columns = "nm" if config.swap else "mn"
    reads = [read.input for read in functor(spec).reads]
    per_input = {
        "scalar": 1,
        along_rows: 4 if wgmma.column_groups(spec, config) == 1 else config.tile[0] // 32,
        along_columns: config.tile[1] // (32 if config.swap else 32 * spec.halves),
        "mn": 0,
    }
    throughout = sum(per_input[item.shape] for item in reads)
    # These are live only after the mainloop, when the partial accumulators are not.
    at_the_end = wgmma.MATRIX_INPUT_REGISTERS * wgmma.direct_matrices(spec, config)
    at_the_end += sum(
        step.REGISTERS for step in functor(spec if wgmma.span(spec, config) else product_spec(spec)).steps
    )
    in_epilogue = _CONSUMER_REGISTERS + _partial_accumulators(spec, config) - at_the_end
    return min(wgmma.MOST_ACCUMULATORS, in_epilogue) - throughout


def _check_operand(assessment: Assessment, spec: Spec, config: Config, operand: wgmma.Operand) -> None:
    halves = 2 if spec.gated and operand.name == "B" else 1
    most = _TALLEST if operand.axis == "M" else wgmma.MAX_EXTENT
    if not operand.k_major:
        reason = f"when {operand.name} is not K-major" + (" and is gated" if halves == 2 else "")
        wgmma.check_multiple(assessment, operand.axis, operand.rows, 64 * halves, reason, most=most)
    else:
        reason = "when gated" if halves == 2 else "for wgmma"
        wgmma.check_multiple(assessment, operand.axis, operand.rows, 8 * halves, reason, most=most)


def _needs_rows(spec: Spec) -> bool:
    """Returns whether the persistent kernel's epilogue must have its rows along M."""
    return bool(functor(spec).extras or Form.of(spec).norm_stage or functor(spec).columns > 1)


def _cases_of_widths(spec: Spec, config: Config) -> list[Case]:
    """Returns a case for each width beyond the narrowest. Its batch fills over half a wave, so the planner keeps it."""
    down, across = config.cluster
    batch, depth = HOPPER.typical_sms // (2 * down * across) + 1, config.tile[2] + 8
    sizes = (Problem.gemm(width * across, 8 * spec.halves, depth, batch) for width in wgmma.widths(spec, config)[1:])
    return [Case(problem, integers=True) for problem in sizes]


def _cases_of_norm(spec: Spec, config: Config) -> list[Case]:
    """Returns a norm's rows that just fill a cluster, that end in its last block, and that need two launches."""
    if not functor(spec).norm:
        return []
    (m, _, k), width = config.tile, wgmma.normalised_width(spec, config) or 256
    sizes = [Problem.gemm(m + 9, spec.halves * n, k) for n in (width, width - 5, width + 8)]
    return [Case(problem, flavour=flavour) for problem in sizes for flavour in ("", "far from zero")]


def _builder_serves(spec: Spec) -> bool:
    return not spec.gated and weight_format(spec).FEED == Sm90Builder.FEED and not Sm90Builder().lacking(spec)


class Sm90Wgmma(choices.Sm90Kernel):
    TEMPLATE = "gemm/sm90_wgmma.cu.j2"
    STEPS = (Step,)
    HAS_BLOCK_SCALES = True

    shared_memory = staticmethod(wgmma.shared_memory)

    def serves(self, arch: Arch, dtype: str) -> bool:
        return arch == HOPPER and dtype in ("bf16", "fp16", "tf32", *LARGEST)

    def blocks_per_sm(self, spec: Spec, config: Config) -> int:
        """Returns the blocks on an SM. Two let the next kernel fetch its weights while this one finishes."""
        return wgmma.blocks_per_sm(spec, config)

    def stage_counts(self, spec: Spec, config: Config) -> list[int]:
        """Returns the most stages that fit two blocks on an SM, where that leaves a pipeline; then the most for one."""
        shared, alone = self.most_stages(spec, config, 2), max(self.most_stages(spec, config), 2)
        fits_twice = shared >= FEWEST_STAGES and self.blocks_per_sm(spec, replace(config, stages=shared)) == 2
        return [shared, alone] if fits_twice else [alone]

    def auto_stages(self, spec: Spec, config: Config) -> int:
        if is_split(config) and config.tile[1] <= 32 and (shared := self.most_stages(spec, config, 2)) >= 4:
            return shared
        return self.most_stages(spec, config)

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        """Yields the split-K kernel at two depths, since it trades stages against a second block on each SM."""
        for config in super().sweep_candidates(spec, given, problem):
            counts = self.stage_counts(spec, config) if is_split(config) and "stages" not in given else [config.stages]
            yield from (replace(config, stages=stages) for stages in counts)

    def splits(self, spec: Spec, config: Config, problem: Problem) -> Sequence[int | None]:
        return [1, *choices.useful_splits(config, problem)]

    def supports(self, spec: Spec, config: Config) -> Supports:
        if not is_split(config):
            return {**TILE_ORDERS, "split_k": [1], "pdl": [False, True]}
        splits = split_choices(spec, HOPPER.max_cluster)
        return {"raster": ["m"], "swizzle": [1], "split_k": splits, "pdl": [False, True]}

    def check_config(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        m, n, k = config.tile
        for holds, rule, what, option in (
            (spec.accumulate != "fp16", "accumulate", "accumulates only in fp32", "accumulate"),
            (config.schedule != "stream-k", "schedule", "has no stream-K (with --swap on it splits K)", "schedule"),
            (config.schedule != wgmma.PLAIN, "schedule", f"has no {wgmma.PLAIN} schedule", "schedule"),
            (config.smem_swizzle in ("auto", "128"), "smem-swizzle", "has only the 128-byte swizzle", "smem_swizzle"),
        ):
            if not holds:
                other = "; --mainloop builder does not have this limit" if _builder_serves(spec) else ""
                assessment.refuse(rule, f"the cute mainloop {what}{other}.", "mainloop", option)
        if config.swap and not is_split(config) and _needs_rows(spec):
            reason = "a swapped cute kernel with a further output or a norm's stage uses its cluster to split K"
            assessment.refuse("cluster", f"{reason}; give --split-k instead of --cluster.", "cluster", "swap")
        rows = wgmma.MMA_ROWS * (1 if is_split(config) or config.schedule == "pingpong" else 2)
        reason = f"for the {config.schedule} schedule"
        if spec.gated and config.swap and not is_split(config):
            rows, reason = 2 * rows, f"{reason}, when a gated kernel is swapped and has a cluster"
        if wgmma.column_groups(spec, config) == 2:
            wgmma.check_multiple(assessment, "M", m, wgmma.MMA_ROWS, "for wgmma", most=_TALLEST)
            wgmma.check_multiple(assessment, "N", n, 16, f"where two warpgroups share {m} rows", "schedule")
        else:
            wgmma.check_multiple(assessment, "M", m, rows, reason, "schedule")
        line = wgmma.LINE_BYTES // DTYPES[spec.dtype].size
        deepest = max(4 * line, wgmma.MAX_EXTENT)
        wgmma.check_multiple(assessment, "K", k, line, "for the cute mainloop", "mainloop", most=deepest)
        wgmma.check_cluster(assessment, config)
        wgmma.check_epilogue_columns(assessment, spec, config)
        for operand in wgmma.operands(spec, config):
            if not assessment.problems:
                _check_operand(assessment, spec, config, operand)
        if assessment.problems:
            return
        self.check_stages(spec, config, assessment)
        wgmma.check_registers(assessment, config, _accumulators(spec, config), _register_room(spec, config))
        if spec.layout[2] == "c":
            how = "stores it one element at a time" if is_split(config) else "transposes it from the workspace"
            assessment.warn("transposed", f"the cute mainloop is slower on a column-major output: it {how}.")

    def cases(self, recipe: Recipe) -> list[Case]:
        return _cases_of_widths(recipe.spec, recipe.config) + _cases_of_norm(recipe.spec, recipe.config)

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        buffers = self.shared_memory(spec, config, config.stages).get("out")
        widths, staged = wgmma.widths(spec, config), wgmma.staged_input(spec, config)
        narrower = [width // wgmma.column_groups(spec, config) for width in widths[:-1]]
        return {
            "read_layouts": [LAYOUT_NAMES[letter] for letter in read_layouts(spec)],
            "macros": wgmma.macros(*narrower, wgmma.instruction_width(spec, config)),
            "kernel": "Split" if is_split(config) else "Persistent",
            "blocks_per_sm": self.blocks_per_sm(spec, config),
            "store_buffers": buffers and buffers.size // wgmma.STORE_BUFFER_BYTES,
            "fused": bool(wgmma.normalised_width(spec, config)),
            "span": wgmma.span(spec, config),
            "instruction": wgmma.instruction(spec, config),
            "narrower": [wgmma.instruction(spec, config, width) for width in narrower],
            "narrowest": widths[0],
            "staged_input": -1 if staged is None else staged,
        }
