"""Packs 4-bit weights for `--b-dtype int4`. Results keep the library and the device of the arrays given."""

from cutgen.int4.checkpoints import from_awq, from_gptq
from cutgen.int4.packing import concatenate, pack, quantise, stack
from cutgen.int4.weight import FORMAT, GROUP_SIZES, Weight

__all__ = ["FORMAT", "GROUP_SIZES", "Weight", "concatenate", "from_awq", "from_gptq", "pack", "quantise", "stack"]
