"""Measures the most that a card's memory and tensor cores can do."""

import statistics
import struct
from dataclasses import dataclass
from functools import cache

import numpy as np

from cutgen.dtypes import DTYPES
from cutgen.gpu.device import Buffer, Device, Stream, synchronize
from cutgen.gpu.kernel import Module, Steps
from cutgen.planner import Run
from cutgen.render import render

_THREADS, _LOADS, _REPEATS = 256, 8, 1500
_SMEM_BYTES = (64 + 256) * 128
_READ_BYTES = 1 << 30


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_16bit: float  # on random data, so at the clock that the power limit allows


def ptx() -> str:
    return render(
        "ceilings.ptx.j2", {"threads": _THREADS, "loads": _LOADS, "repeats": _REPEATS, "smem_bytes": _SMEM_BYTES}
    )


@cache
def measure_ceilings(device: Device) -> Ceilings:
    with device.current(), Buffer(_READ_BYTES) as data, Stream() as stream:
        module = Module(ptx().encode())
        data.repeat(np.random.default_rng(0).standard_normal(1 << 18, np.float32).astype(DTYPES["bf16"].numpy))
        synchronize()

        def seconds(entry: str, blocks: int, smem_bytes: int) -> float:
            step = Run(
                entry, (blocks, 1, 1), (_THREADS, 1, 1), (1, 1, 1), smem_bytes, False, struct.pack("P", data.address)
            )
            return statistics.median(stream.time([Steps(module, [step], 0, stream.handle).run] * 18)[3:])

        products = device.sm_count * (_THREADS // 128) * 4 * _REPEATS
        return Ceilings(
            _READ_BYTES / seconds("read_memory", _READ_BYTES // (16 * _THREADS * _LOADS), 0),
            products * 2 * 64 * 256 * 16 / seconds("multiply", device.sm_count, _SMEM_BYTES),
        )
