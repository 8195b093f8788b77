"""Packs weights for `--b-dtype mxfp4` and `nvfp4`. Results keep the library and the device of the arrays given."""

from cutgen.core.weights import concatenate, stack
from cutgen.fp4.checkpoints import from_mxfp4, from_nvfp4
from cutgen.fp4.packing import pack, quantise
from cutgen.fp4.weight import FORMAT, GROUP_SIZES, Weight

__all__ = ["FORMAT", "GROUP_SIZES", "Weight", "concatenate", "from_mxfp4", "from_nvfp4", "pack", "quantise", "stack"]
