"""What a sparse tile takes of shared memory and registers. Tile M counts rows of the weight, and tile N tokens."""

from cutgen.core.arch import HOPPER
from cutgen.core.spec import Config, Spec
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.form import promotes
from cutgen.families.gemm.kernels.sm90 import wgmma


def accumulators(spec: Spec, config: Config) -> int:
    """Of a thread. A promoted kernel also has the short sums of one block of 64 rows."""
    m, n, _ = config.tile
    return ((2 if m == 256 else 1) + promotes(spec)) * n // 2


def blocks_per_sm(spec: Spec, config: Config) -> int:
    """Two let the next kernel fetch its weights while this one finishes."""
    small = wgmma.is_split(config) and accumulators(spec, config) <= {64: 128, 128: 64}.get(config.tile[0], 0)
    return 2 if small and wgmma.shared_memory(spec, config, config.stages).total <= HOPPER.smem_for(2) else 1


def register_room(spec: Spec, config: Config) -> int:
    """The accumulators that fit beside the metadata, and what the epilogue holds of each input."""
    m, n, k = config.tile
    if wgmma.is_split(config):
        return {64: 208, 192: 96}.get(m, 128)  # of 255 registers a thread with 5 warps, 128 with 13, and 168 with 9
    held = {"scalar": 1, "n": 2 if spec.gated or m == 128 else 4, "m": -(-n // 32), "mn": 0}
    throughout = m // 128 * k // 64 + sum(held[read.input.shape] for read in functor(spec).reads)
    # These are live only after the mainloop, when the short sums are not.
    at_the_end = 24 * sum(item.shape == "mn" for item in spec.inputs) - promotes(spec) * n // 2
    return 202 - throughout - max(at_the_end, 0)
