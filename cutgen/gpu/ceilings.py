"""Measures the most that a card's memory and tensor cores can do."""

import statistics
import struct
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from cutgen.core.arch import BLACKWELL, HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.gpu.device import Buffer, Device, Stream, synchronize
from cutgen.gpu.kernel import Module, Steps, plain_run
from cutgen.jit.render import render

_THREADS, _LOADS, _REPEATS = 256, 8, 1500
_WARP_THREADS, _WARPGROUP_THREADS, _LOAD_BYTES = 32, 128, 16
_WGMMA_M, _WGMMA_N, _WGMMA_K, _WGMMAS_PER_TILE = 64, 256, 16, 4
_SMEM_BYTES = (_WGMMA_M + _WGMMA_N) * _WGMMA_K * _WGMMAS_PER_TILE * DTYPES["bf16"].size
_WARM_UP, _ROUNDS = 3, 15
_READ_BYTES, _OPERAND_BYTES = 1 << 30, 1 << 20
_BLOCKS_PER_SM = 2


class Instruction(NamedTuple):
    text: str
    accumulators: int  # registers
    products: int  # for a warp
    chains: int = 16  # independent ones in the loop
    target: str = "sm_80"  # the first chip that has it


_MMA = "mma.sync.aligned.m16n8k{}.row.col.{}"
# By the operands' type and the accumulators'. GeForce cards multiply at a different rate for each.
INSTRUCTIONS = {
    ("bf16", "fp32"): Instruction(_MMA.format(16, "f32.bf16.bf16.f32"), 4, 2048),
    ("fp16", "fp32"): Instruction(_MMA.format(16, "f32.f16.f16.f32"), 4, 2048),
    ("fp16", "fp16"): Instruction(_MMA.format(16, "f16.f16.f16.f16"), 2, 2048),
    ("tf32", "fp32"): Instruction(_MMA.format(8, "f32.tf32.tf32.f32"), 4, 1024),
    ("int8", "int32"): Instruction(_MMA.format(32, "s32.s8.s8.s32"), 4, 4096),
    **{
        (name, accumulate): Instruction(_MMA.format(32, f"f32.{name}.{name}.f32"), 4, 4096, target="sm_89")
        for name in ("e4m3", "e5m2")
        for accumulate in ("fp32", "fast")
    },
    ("fp32", "fp32"): Instruction("fma.rn.f32", 1, 32, 96),
}


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_16bit: float  # on random data, so at the clock that the power limit allows


def ptx(instruction: Instruction | None = None) -> str:
    """Returns the PTX of `read_memory`, and of a `multiply` made of this instruction or else of wgmma."""
    sizes = {"threads": _THREADS, "loads": _LOADS, "repeats": _REPEATS, "smem_bytes": _SMEM_BYTES}
    own = {"instruction": instruction.text, **instruction._asdict()} if instruction else {}
    return render("ceilings.ptx.j2", {**sizes, **own, "wgmma": not instruction})


def _seconds(device: Device, source: str, entry: str, blocks: int, dtype: str = "bf16", smem_bytes: int = 0) -> float:
    values = np.random.default_rng(0).standard_normal(1 << 18, np.float32) * (32 if dtype == "int8" else 1)
    size = _READ_BYTES if entry == "read_memory" else _OPERAND_BYTES
    with device.current(), Buffer(size) as data, Stream() as stream:
        data.repeat(values.astype(DTYPES[dtype].numpy))
        synchronize()
        step = plain_run(entry, blocks, _THREADS, smem_bytes, struct.pack("P", data.address))
        launch = Steps(Module(source.encode()), [step], 0, stream.handle).run
        return statistics.median(stream.time([launch] * (_WARM_UP + _ROUNDS))[_WARM_UP:])


@cache
def _wgmma_flops(device: Device) -> float:
    instructions = device.sm_count * (_THREADS // _WARPGROUP_THREADS) * _WGMMAS_PER_TILE * _REPEATS
    products = instructions * _WGMMA_M * _WGMMA_N * _WGMMA_K
    return 2 * products / _seconds(device, ptx(), "multiply", device.sm_count, smem_bytes=_SMEM_BYTES)


def is_rated(device: Device, dtype: str) -> bool:
    """Returns whether the peak is worked out from the clock, since no kernel here measures tcgen05."""
    return device.capability[0] == BLACKWELL.capability[0] and dtype != "fp32"


@cache
def peak_flops(device: Device, dtype: str, accumulate: str = "fp32") -> float:
    """Returns the FLOP/s of the card's fastest instruction for these types, whichever a kernel uses."""
    rate = 16 / DTYPES[dtype].bits
    if is_rated(device, dtype):
        return 2 * BLACKWELL.tensor_products * device.sm_count * device.top_clock * rate
    if device.capability == HOPPER.capability and dtype != "fp32":
        return _wgmma_flops(device) * rate
    instruction, blocks = INSTRUCTIONS[dtype, accumulate], _BLOCKS_PER_SM * device.sm_count
    products = blocks * (_THREADS // _WARP_THREADS) * _REPEATS * instruction.chains * instruction.products
    return 2 * products / _seconds(device, ptx(instruction), "multiply", blocks, dtype)


@cache
def measure_ceilings(device: Device) -> Ceilings:
    source, blocks = ptx(INSTRUCTIONS["bf16", "fp32"]), _READ_BYTES // (_LOAD_BYTES * _THREADS * _LOADS)
    return Ceilings(_READ_BYTES / _seconds(device, source, "read_memory", blocks), peak_flops(device, "bf16", "fp32"))
