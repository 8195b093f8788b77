"""What follows from an mma.sync kernel's Config: its warps, shared memory, registers and blocks on an SM."""

import math

from cutgen.core.arch import ARCHS, MAX_REGISTERS_PER_THREAD, REGISTERS_PER_SM
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Config, Spec
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.gemm.form import promotes, weight_format
from cutgen.families.shared_memory import STAGES, SharedMemory, ceil_div, round_up

FRAGMENT_ROWS = 16  # of what one ldmatrix reads
K_BLOCK_BYTES = 64  # of K, for two instructions, which alternate between two sets of fragments
PATCH_PADDING = 8  # floats after each of the 16 rows in which a warp transposes its accumulators
_MOST_FRAGMENT_REGISTERS = 84  # for double-buffered A and B
_ADDRESS_REGISTERS = 40  # for the mainloop's pointers, predicates and counters
_EPILOGUE_REGISTERS = 48  # for its addresses and the values that it is storing, without any input
_MOST_BLOCKS = 4
_SCHEDULERS = 4  # an SM's, each with a quarter of the registers


def warp_tile(config: Config) -> tuple[int, int, int]:
    return config.warp_tile or config.tile


def warps(config: Config) -> int:
    return math.prod(whole // part for whole, part in zip(config.tile, warp_tile(config), strict=True))


def is_packed(spec: Spec) -> bool:
    return weight_format(spec).FEED == "registers"


def warp_k_multiple(spec: Spec) -> int:
    """Returns what a warp's K must be a multiple of. One ldmatrix of a packed B is four instructions deep."""
    return (2 if is_packed(spec) else 1) * K_BLOCK_BYTES // DTYPES[spec.dtype].size


def accumulator_type(spec: Spec) -> str:
    return "fp32" if spec.accumulate == "fast" else spec.accumulate


def operand_bytes(spec: Spec, rows: int, cols: int, depth: int) -> int:
    return rows * depth * DTYPES[spec.dtype].size + weight_format(spec).value_bytes(cols, depth)


def stage_bytes(spec: Spec, config: Config) -> int:
    """Returns the bytes of one stage: A, B, and their scales as sm80/scale_tiles.hpp lays them out."""
    (m, n, k), (of_a, of_b) = config.tile, weight_format(spec).block_scales
    each = 4 * (m * of_a + n // warp_tile(config)[1] * spec.halves * of_b)
    each += n * sum(weight_format(spec).span_entries)
    groups = ceil_div(k, weight_format(spec).span or k)
    return operand_bytes(spec, m, n, k) + round_up(groups * each, 128)


def shared_memory(spec: Spec, config: Config, stages: int) -> SharedMemory:
    patches = warps(config) * FRAGMENT_ROWS * (warp_tile(config)[1] + PATCH_PADDING) * 4
    return SharedMemory().add(STAGES, stages * stage_bytes(spec, config)).overlay("patches", patches)


def accumulators(spec: Spec, config: Config) -> int:
    m, n, _ = warp_tile(config)
    return m * n // 32 * DTYPES[accumulator_type(spec)].size // 4


def registers(spec: Spec, config: Config) -> int:
    """Returns about the fewest registers that do not spill: accumulators, plus the mainloop's or epilogue's."""
    m, n, k = warp_tile(config)
    run = 16 // DTYPES[spec.out_dtype].size
    per_input = {"scalar": 1, "m": 4, "n": run, "mn": 0}
    matrices = any(item.shape == "mn" for item in spec.inputs)
    epilogue = (
        _EPILOGUE_REGISTERS
        + sum(per_input[item.shape] for item in spec.inputs)
        + 4 * run * matrices
        + 2 * run * spec.gated
    )
    mainloop = min((m + n) // 2, _MOST_FRAGMENT_REGISTERS) + _ADDRESS_REGISTERS
    if is_packed(spec):  # a converter for each 8 columns
        mainloop += 8 + n // 8 * (3 if weight_format(spec).has_zero_points else 1)
    elif promotes(spec):  # the partial accumulators, and their scales
        mainloop += accumulators(spec, config) * min(k, BLOCK) // BLOCK
        if any(weight_format(spec).block_scales):
            mainloop += 24 + m // 8 * spec.halves
    return accumulators(spec, config) + max(mainloop, epilogue)


def register_limit(config: Config, blocks: int = 1) -> int:
    """Returns the registers that each thread can have while this many blocks share an SM."""
    per_scheduler = ceil_div(warps(config) * blocks, _SCHEDULERS)
    return min(REGISTERS_PER_SM // (_SCHEDULERS * per_scheduler * 32) // 8 * 8, MAX_REGISTERS_PER_THREAD)


def most_blocks(spec: Spec, config: Config) -> int:
    """Returns the most blocks on an SM, going by registers and threads alone."""
    room, needed = ARCHS[config.arch].threads_per_sm // (32 * warps(config)), registers(spec, config)
    return max((n for n in range(1, min(room, _MOST_BLOCKS) + 1) if register_limit(config, n) >= needed), default=1)


def blocks_per_sm(spec: Spec, config: Config) -> int:
    arch, needed = ARCHS[config.arch], shared_memory(spec, config, config.stages).total
    return max((n for n in range(1, most_blocks(spec, config) + 1) if needed <= arch.smem_for(n)), default=1)
