"""What follows from an mma.sync kernel's Config: its warps, shared memory, registers and blocks on an SM."""

import math

from cutgen.core.arch import ARCHS, MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Config, Spec
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.gemm.form import Form, promotes, weight_format
from cutgen.families.shared_memory import STAGES, SharedMemory

FRAGMENT_ROWS = 16  # of what one ldmatrix reads
STEP_BYTES = 64  # of K, for two instructions, which alternate between two sets of fragments
PATCH_PADDING = 8  # floats after each of the 16 rows in which a warp turns its accumulators round
_MOST_BLOCKS = 4
_SCHEDULERS = 4  # an SM's, each with a quarter of the registers


def warp_tile(config: Config) -> tuple[int, int, int]:
    return config.warp_tile or config.tile


def warps(config: Config) -> int:
    return math.prod(whole // part for whole, part in zip(config.tile, warp_tile(config), strict=True))


def is_packed(spec: Spec) -> bool:
    return weight_format(spec).FEED == "registers"


def depth_step(spec: Spec) -> int:
    """What a warp's K is a multiple of. One ldmatrix of a packed B is four instructions deep."""
    return (2 if is_packed(spec) else 1) * STEP_BYTES // DTYPES[spec.dtype].size


def sum_type(spec: Spec) -> str:
    return "fp32" if spec.accumulate == "fast" else spec.accumulate


def read_layouts(spec: Spec) -> str:
    """The layouts in which A and B are read. Where they differ from the Spec's, the planner transposes."""
    if DTYPES[spec.dtype].size != 2:
        return "rc"
    return spec.layout[0] + ("c" if spec.gating == "interleaved" else spec.layout[1])


def operand_bytes(spec: Spec, rows: int, cols: int, depth: int) -> int:
    return rows * depth * DTYPES[spec.dtype].size + weight_format(spec).value_bytes(cols, depth)


def stage_bytes(spec: Spec, config: Config) -> int:
    """A, B, and their scales as sm80/scale_tiles.hpp lays them out."""
    (m, n, k), (of_a, of_b) = config.tile, Form.of(spec).block_scales
    each = 4 * (m * of_a + n // warp_tile(config)[1] * spec.halves * of_b)
    each += n * sum(weight_format(spec).group_entries)
    return (
        operand_bytes(spec, m, n, k)
        + math.ceil(math.ceil(k / (weight_format(spec).group_size or k)) * each / 128) * 128
    )


def shared_memory(spec: Spec, config: Config, stages: int) -> SharedMemory:
    patches = warps(config) * FRAGMENT_ROWS * (warp_tile(config)[1] + PATCH_PADDING) * 4
    return SharedMemory().add(STAGES, stages * stage_bytes(spec, config)).overlay("patches", patches)


def accumulators(spec: Spec, config: Config) -> int:
    m, n, _ = warp_tile(config)
    return m * n // 32 * DTYPES[sum_type(spec)].size // 4


def registers(spec: Spec, config: Config) -> int:
    """About the fewest that do not spill: the sums, and beside them the mainloop's needs or the epilogue's."""
    m, n, k = warp_tile(config)
    run = 16 // DTYPES[spec.out_dtype].size
    held = {"scalar": 1, "m": 4, "n": run, "mn": 0}
    matrices = any(item.shape == "mn" for item in spec.inputs)
    epilogue = 48 + sum(held[item.shape] for item in spec.inputs) + 4 * run * matrices + 2 * run * spec.gated
    mainloop = min((m + n) // 2, 84) + 40
    if is_packed(spec):  # a converter for each 8 columns
        mainloop += 8 + n // 8 * (3 if weight_format(spec).has_zero_points else 1)
    elif promotes(spec):  # the sums since the last promotion, and their scales
        mainloop += accumulators(spec, config) * min(k, BLOCK) // BLOCK
        mainloop += (24 + m // 8 * spec.halves) * any(Form.of(spec).block_scales)
    return accumulators(spec, config) + max(mainloop, epilogue)


def register_limit(config: Config, blocks: int = 1) -> int:
    """What each thread can have while this many blocks share an SM."""
    crowd = -(-warps(config) * blocks // _SCHEDULERS)
    return min(REGISTERS_PER_SM // (_SCHEDULERS * crowd * 32) // 8 * 8, MAX_REGISTERS_PER_THREAD)


def most_blocks(spec: Spec, config: Config) -> int:
    """On an SM, by registers and threads alone."""
    room, needed = ARCHS[config.arch].threads_per_sm // (32 * warps(config)), registers(spec, config)
    return max((n for n in range(1, min(room, _MOST_BLOCKS) + 1) if register_limit(config, n) >= needed), default=1)


def blocks_per_sm(spec: Spec, config: Config) -> int:
    arch, needed = ARCHS[config.arch], shared_memory(spec, config, config.stages).total
    return max((n for n in range(1, most_blocks(spec, config) + 1) if needed <= arch.smem_for(n)), default=1)
