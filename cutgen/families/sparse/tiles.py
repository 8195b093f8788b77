"""What a sparse tile takes of shared memory and registers. Tile M counts rows of the weight, and tile N tokens."""

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Config, Spec
from cutgen.families.gemm import hopper, scales
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.stages import most_stages

_STORE_BUFFER_BYTES = 8 * 16 * 128  # 16 rows for each of 8 warps


def weight_bytes(spec: Spec, rows: int, depth: int) -> int:
    """Half of the values, and a bit of metadata for every element."""
    return rows * depth * (DTYPES[spec.dtype].bits // 2 + 1) // 8


def stage_bytes(spec: Spec, config: Config) -> int:
    m, n, k = config.tile
    return weight_bytes(spec, m, k) + n * k * DTYPES[spec.dtype].size


def store_buffers(spec: Spec, config: Config, stages: int) -> int:
    spare = HOPPER.smem_per_block - stages * (stage_bytes(spec, config) + hopper.BARRIER_BYTES)
    return min(max(spare // _STORE_BUFFER_BYTES, 1), 4)


def smem_bytes(spec: Spec, config: Config, stages: int) -> int:
    """As gemm/persistent.hpp and gemm/split.hpp lay it out."""
    (m, n, _), ring = config.tile, stages * stage_bytes(spec, config)
    if hopper.is_split(config):
        return max(ring, n * (m + 4) * 4) + stages * hopper.BARRIER_BYTES
    return ring + store_buffers(spec, config, stages) * _STORE_BUFFER_BYTES + stages * hopper.BARRIER_BYTES


def stages_within(spec: Spec, config: Config, blocks: int) -> int:
    """The most that let this many blocks share an SM."""
    return most_stages(lambda stages: smem_bytes(spec, config, stages), HOPPER.smem_for(blocks))


def accumulators(spec: Spec, config: Config) -> int:
    """Of a thread. A promoted kernel also has the short sums of one block of 64 rows."""
    m, n, _ = config.tile
    return ((2 if m == 256 else 1) + scales.promotes(spec)) * n // 2


def blocks_per_sm(spec: Spec, config: Config) -> int:
    """Two let the next kernel fetch its weights while this one finishes."""
    small = hopper.is_split(config) and accumulators(spec, config) <= {64: 128, 128: 64}.get(config.tile[0], 0)
    return 2 if small and smem_bytes(spec, config, config.stages) <= HOPPER.smem_for(2) else 1


def register_room(spec: Spec, config: Config) -> int:
    """The accumulators that fit beside the metadata, and what the epilogue holds of each input."""
    m, n, k = config.tile
    if hopper.is_split(config):
        return {64: 208, 192: 96}.get(m, 128)  # of 255 registers a thread with 5 warps, 128 with 13, and 168 with 9
    held = {"scalar": 1, "n": 2 if spec.gated or m == 128 else 4, "m": -(-n // 32), "mn": 0}
    throughout = m // 128 * k // 64 + sum(held[read.input.shape] for read in functor(spec).reads)
    # These are live only after the mainloop, when the short sums are not.
    at_the_end = 24 * sum(item.shape == "mn" for item in spec.inputs) - scales.promotes(spec) * n // 2
    return 202 - throughout - max(at_the_end, 0)
