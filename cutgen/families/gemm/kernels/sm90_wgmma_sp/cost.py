"""A rough time for a sparse kernel, to order candidates."""

import math
from typing import NamedTuple

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.gemm.form import promotes, weight_format
from cutgen.families.gemm.kernels import cost
from cutgen.families.gemm.kernels.sm90 import wgmma
from cutgen.families.gemm.kernels.sm90.cost import planned_splits, usable_sms
from cutgen.families.gemm.kernels.sm90_wgmma_sp import shape


class Rates(NamedTuple):
    """Fitted to plain bf16 kernels on an H200, but for `instruction` and `promotion`, which are guesses."""

    # Bytes a cycle, for one SM.
    smem_bytes: float = 216
    dram_bytes: float = 21.8
    l2_bytes: float = 112
    # Cycles.
    latency: float = 998
    restart: float = 3910  # of the pipeline, in each wave of a kernel that does not stay resident
    step: float = 82.8
    launch: float = 2900
    hidden_launch: float = 1540
    cluster_launch: float = 840
    # Cycles for each output of a tile.
    store: float = 0.218
    split_store: float = 0.181
    split_sum: float = 0.33
    instruction: float = 0.01
    promotion: float = 0.012
    # Factors.
    hiding: float = 0.338  # of a step's own cycles, behind another warpgroup's work
    shared_weights: float = 1.32  # that several blocks fetch separately
    # The power of the mean that joins overlapping times.
    step_sharpness: float = 2.39
    card_sharpness: float = 4.17


FITTED = Rates()
_CYCLES_PER_SECOND = 1.7e9


def folded(problem: Problem) -> Problem:
    """A batch shares the weight, so the planner makes it one taller GEMM."""
    return Problem.gemm(problem["m"] * problem["batch"], problem["n"], problem["k"])


def estimate(spec: Spec, config: Config, problem: Problem, launch: Launch, rates: Rates = FITTED) -> float:
    """Seconds for one of a chain of launches."""
    problem = folded(problem)
    m, n, k, _ = cost.sizes_of(problem)
    (rows, tokens, depth), (down, across), size = config.tile, config.cluster, DTYPES[spec.dtype].size
    count, is_split = cost.blocks_of(config, problem), wgmma.is_split(config)
    splits = launch.split_k or (planned_splits(spec, count, k) if is_split else 1)
    blocks, sms = count * splits, usable_sms(down * across * splits)
    resident, turns = shape.blocks_per_sm(spec, config), math.ceil(blocks / sms)
    sharing, steps = min(resident, turns), math.ceil(math.ceil(k / depth) / splits)

    # Shared memory sets the pace, as every 64 rows of the weight read all of the tokens again.
    weights, inputs = weight_format(spec).value_bytes(rows, depth), tokens * depth * size
    step = cost.together(
        rates.step_sharpness,
        (2 * weights + (1 + rows // wgmma.MMA_ROWS) * inputs) / rates.smem_bytes,
        rates.latency / (config.stages - 1) / sharing,
    )
    overhead = rates.step + rates.promotion * promotes(spec) * rows * tokens
    step += overhead / (1 + rates.hiding * (sharing > 1 or rows > wgmma.MMA_ROWS))
    l2 = blocks * steps * (weights / across + inputs / down) / rates.l2_bytes / HOPPER.typical_sms
    fetched = weight_format(spec).value_bytes(n, k) * (rates.shared_weights if m > tokens * across else 1)
    dram = (fetched + m * k * size + 2 * m * n) / rates.dram_bytes / HOPPER.typical_sms

    each = rates.instruction * cost.epilogue_work(spec)[0] + (rates.split_store if is_split else rates.store)
    epilogue = rows * min(tokens, m) * (each / splits + rates.split_sum * (splits > 1)) / sharing
    busy = cost.together(
        rates.card_sharpness, turns * steps * step + (turns - 1) * (epilogue + rates.restart * is_split), l2, dram
    )
    # The next kernel's first loads overlap this one's end, if its blocks find room.
    room = min(max(sms * resident - blocks, 0) / blocks, 1) if spec.constant_b else 0
    fixed = rates.launch + rates.hidden_launch * (1 - room) + rates.cluster_launch * (down * across * splits > 1)
    return (busy + epilogue + fixed) / _CYCLES_PER_SECOND
