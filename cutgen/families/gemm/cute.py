"""cutgen's own mainloop: its rules and its template context. Swapped and with no cluster, it is the split-K kernel."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cutgen.core.arch import HOPPER, Arch
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Case
from cutgen.families.gemm import cost, features, hopper, hopper_choices, outputs, scales
from cutgen.families.gemm.compute import LAYOUT_NAMES, functor
from cutgen.families.gemm.stages import check_stages, most_stages, stage_bytes

NAME = "cute"
TEMPLATE = "gemm/cute.cu.j2"
PLANNER_NEEDS_NVCC = False
COMPILE_BYTES = 1 << 29
COMPILE_SECONDS = 5
LAUNCH_LIMITS = hopper_choices.LAUNCH_LIMITS

FEATURES = tuple(features.FEATURES)

is_split, suits, estimate = hopper.is_split, hopper_choices.suits, cost.estimate

_SWIZZLE_BYTES = 128
_STORE_BUFFER_BYTES = 8 * 16 * _SWIZZLE_BYTES  # 16 rows for each of 8 warps


def serves(arch: Arch, dtype: str) -> bool:
    return hopper.serves(arch, dtype) or (arch == HOPPER and dtype in LARGEST)


def _short_sums(spec: Spec, config: Config) -> int:
    """The registers in which the tensor core sums each 128 of K, before they are promoted."""
    return hopper.instruction_width(spec, config) // 2 if scales.promotes(spec) else 0


def _accumulators(spec: Spec, config: Config) -> int:
    m, n, _ = config.tile
    if is_split(config):
        return (n if m == 256 else n // 2) + _short_sums(spec, config)
    return m * n // (128 if config.schedule == "pingpong" else 256) + _short_sums(spec, config)


def _register_room(spec: Spec, config: Config) -> int:
    """The accumulators that fit beside what the epilogue holds of each input."""
    if is_split(config):  # of 128 registers a thread with 13 warps, and 168 with 9
        return 96 if config.tile[0] == 192 else 144 if scales.promotes(spec) else 128
    along_rows, along_columns = "nm" if config.swap else "mn"
    reads = [read.input for read in functor(spec).reads] if spec.traits else spec.inputs
    held = {
        "scalar": 1,
        along_rows: 4,
        along_columns: config.tile[1] // (64 if spec.traits and spec.gated else 32),
        "mn": 0,
    }
    throughout = sum(held[item.shape] for item in reads)
    # These are live only after the mainloop, when the short sums are not.
    at_the_end = 24 * sum(item.shape == "mn" for item in reads) + 16 * len(functor(spec).extras)
    return min(208, 200 + _short_sums(spec, config) - at_the_end) - throughout


def mailbox_bytes(spec: Spec, config: Config) -> int:
    """Where the blocks of a cluster exchange their rows' means and spreads."""
    warp_rows = config.tile[0] // (4 if config.schedule == "pingpong" else 8)
    return 8 * (16 + 16 * config.cluster[1] * warp_rows) if hopper.normalised_width(spec, config) else 0


def _fixed_bytes(spec: Spec, config: Config, stages: int) -> int:
    """All of the persistent kernel's but its store buffers."""
    stage = stage_bytes(spec, config) + hopper.scale_bytes(spec, config) + hopper.BARRIER_BYTES
    return stages * stage + mailbox_bytes(spec, config)


def _store_buffers(spec: Spec, config: Config, stages: int) -> int:
    spare = HOPPER.smem_per_block - _fixed_bytes(spec, config, stages)
    return min(max(spare // _STORE_BUFFER_BYTES, 1), 4)


def smem_bytes(spec: Spec, config: Config, stages: int) -> int:
    """As persistent.hpp and split.hpp lay it out."""
    if is_split(config):
        return hopper.split_smem_bytes(spec, config, stages)
    return _fixed_bytes(spec, config, stages) + _store_buffers(spec, config, stages) * _STORE_BUFFER_BYTES


def _most_stages(spec: Spec, config: Config, budget: int = HOPPER.smem_per_block) -> int:
    return most_stages(lambda stages: smem_bytes(spec, config, stages), budget)


def auto_stages(spec: Spec, config: Config) -> int:
    shared = _most_stages(spec, config, HOPPER.smem_for(2))
    return shared if is_split(config) and config.tile[1] <= 32 and shared >= 4 else _most_stages(spec, config)


def stage_counts(spec: Spec, config: Config) -> set[int]:
    """The most that fit one block on an SM, and two where that leaves a pipeline."""
    shared = replace(config, stages=_most_stages(spec, config, HOPPER.smem_for(2)))
    both = shared.stages >= 3 and hopper.blocks_per_sm(spec, shared) == 2
    return {max(2, _most_stages(spec, config)), *[shared.stages] * both}


def candidates(spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
    return hopper_choices.candidates(NAME, auto_stages, spec, given, problem)


def searched(spec: Spec, given: Options) -> Iterator[Config]:
    """The split-K kernel trades depth against a second block on each SM."""
    for config in hopper_choices.searched(NAME, auto_stages, spec, given):
        counts = stage_counts(spec, config) if is_split(config) and "stages" not in given else {config.stages}
        yield from (replace(config, stages=stages) for stages in sorted(counts))


def splits(spec: Spec, config: Config, problem: Problem) -> list[int | None]:
    return [1, *hopper_choices.useful_splits(config, problem)]


def supports(spec: Spec, config: Config) -> dict[str, list[Any]]:
    if not is_split(config):
        return {"raster": ["m", "n"], "swizzle": [1, 2, 4, 8], "split_k": [1], "pdl": [False, True]}
    splits = list(range(1, 2 if spec.batch_invariant else HOPPER.max_cluster + 1))
    return {"raster": ["m"], "swizzle": [1], "split_k": splits, "pdl": [False, True]}


def _check_operand(found: Assessment, spec: Spec, config: Config, operand: hopper.Operand) -> None:
    halves = 2 if spec.gated and operand.name == "B" else 1
    if not operand.k_major:
        reason = f"when {operand.name} is not K-major" + (" and is gated" if halves == 2 else "")
        hopper.check_multiple(found, operand.axis, operand.rows, 64 * halves, reason)
    else:
        reason = "when gated" if halves == 2 else "for wgmma"
        hopper.check_multiple(found, operand.axis, operand.rows, 8 * halves, reason)


def _needs_rows(spec: Spec) -> bool:
    """Whether the persistent kernel's epilogue must have its rows along M."""
    has_matrices = any(item.shape == "mn" for item in spec.inputs) or functor(spec).extras
    return bool(spec.gated or has_matrices or spec.trait("norm_stage") or outputs.shared_columns(spec) > 1)


def check_quantised(found: Assessment, spec: Spec, config: Config) -> None:
    """The tile's rules for 8-bit operands, block scales, and outputs that need several columns at once."""
    n, halves = config.tile[1], 2 if spec.gated else 1
    axis, weights = ("M", config.tile[0]) if config.swap else ("N", n)
    gated = " when gated" * spec.gated
    if spec.dtype == "int8" and n > 32:
        hopper.check_multiple(found, "N", n, 16, "for int8, beyond 32")
    if scales.in_blocks(spec)[1]:
        hopper.check_multiple(found, axis, weights, 32 * halves, f"for 128x128 scales{gated}")
    if (shared := outputs.shared_columns(spec)) > 1:
        what = "1x128 output scales" if shared == 128 else "partial sums of squares"
        hopper.check_multiple(found, axis, weights, shared * halves, f"for {what}{gated}")
    elif spec.out_dtype in LARGEST and not config.swap:
        hopper.check_multiple(found, axis, weights, 16 * halves, f"for an 8-bit output{gated}")


def _check(spec: Spec, config: Config, found: Assessment) -> None:
    m, _, k = config.tile
    for holds, rule, what, option in (
        (spec.accumulate != "fp16", "accumulate", "accumulates only in fp32", "accumulate"),
        (config.schedule != "stream-k", "schedule", "has no stream-K (with --swap on it splits K)", "schedule"),
        (config.smem_swizzle in ("auto", "128"), "smem-swizzle", "has only the 128-byte swizzle", "smem_swizzle"),
    ):
        other = (
            ""
            if spec.gated or spec.traits or spec.dtype in LARGEST
            else "; --mainloop builder does not have this limit"
        )
        found.require(holds, rule, f"the cute mainloop {what}{other}.", "mainloop", option)
    if is_split(config):
        found.require(
            config.schedule != "pingpong",
            "schedule",
            "a swapped cute kernel with no cluster is always cooperative.",
            "schedule",
            "swap",
        )
    elif config.swap:
        found.require(
            not _needs_rows(spec),
            "cluster",
            "a swapped cute kernel with a gate, an mn input or a further output uses its cluster to split K; "
            "give --split-k instead of --cluster.",
            "cluster",
            "swap",
        )
    rows = hopper.MMA_ROWS * (1 if is_split(config) or config.schedule == "pingpong" else 2)
    hopper.check_multiple(found, "M", m, rows, f"for the {config.schedule} schedule", "schedule")
    line = _SWIZZLE_BYTES // DTYPES[spec.dtype].size
    hopper.check_multiple(
        found, "K", k, line, "for the cute mainloop", "mainloop", most=max(4 * line, hopper.MAX_EXTENT)
    )
    hopper.check_cluster(found, config)
    check_quantised(found, spec, config)
    for operand in hopper.operands(spec, config):
        if not found.problems:
            _check_operand(found, spec, config, operand)
    if found.problems:
        return
    check_stages(found, config, lambda stages: smem_bytes(spec, config, stages))
    hopper.check_registers(found, config, _accumulators(spec, config), _register_room(spec, config))
    if spec.layout[2] == "c":
        how = "stores it one element at a time" if is_split(config) else "transposes it from the workspace"
        found.warn("transposed", f"the cute mainloop is slower on a column-major output: it {how}.")


def assess(spec: Spec, config: Config, found: Assessment) -> None:
    _check(spec, config, found)
    hopper.check_no_warp_tile(found, config)
    hopper.check_transposes(found, spec)


def cases(recipe: Recipe) -> list[Case]:
    """Rows that just fill a cluster, that end in its last block, and that need the second launch."""
    spec, (m, _, k) = recipe.spec, recipe.config.tile
    if not outputs.whole_norm(spec):
        return []
    width, halves = hopper.normalised_width(spec, recipe.config) or 256, 2 if spec.gated else 1
    sizes = [Problem.gemm(m + 9, halves * n, k) for n in (width, width - 5, width + 8)]
    return [Case(problem, flavour=flavour) for problem in sizes for flavour in ("", "far from zero")]


def context(spec: Spec, config: Config) -> dict[str, Any]:
    if is_split(config):
        constants = [f"int kBlocksPerSm = {hopper.blocks_per_sm(spec, config)}"]
    else:
        constants = [
            f"int kClusterM = {config.cluster[0]}, kClusterN = {config.cluster[1]}",
            f"int kStoreBuffers = {_store_buffers(spec, config, config.stages)}",
            f"bool kPingpong = {str(config.schedule == 'pingpong').lower()}, kSwap = {str(config.swap).lower()}",
        ]
    return {
        "read_layouts": [LAYOUT_NAMES[letter] for letter in hopper.read_layouts(spec)],
        "macros": hopper.macros(config, hopper.instruction_width(spec, config)),
        "kernel": "Split" if is_split(config) else "Persistent",
        "constants": constants,
        "fused": bool(hopper.normalised_width(spec, config)),
        "instruction": hopper.instruction(spec, config),
    }
