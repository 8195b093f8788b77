"""Provides CuTe's layout algebra, thread maps and bank conflicts, with pictures. Only `measure` needs a GPU."""

from cutgen.cute.algebra import coalesce, complement, composition, filter, left_inverse, right_inverse
from cutgen.cute.atoms import MMA, Copy, ThreadMap
from cutgen.cute.banks import Conflicts, conflicts
from cutgen.cute.drawing import draw
from cutgen.cute.functions import cosize, make_layout, size
from cutgen.cute.kernel_parts import KernelLayouts
from cutgen.cute.kernels import kernel_layouts
from cutgen.cute.layout import Layout, Swizzle
from cutgen.cute.measuring import Measurement, measure
from cutgen.cute.notation import evaluate
from cutgen.cute.picture import Picture
from cutgen.cute.search import Choice, compare, suggest
from cutgen.cute.tile import Tile
from cutgen.cute.tiled import make_tiled_copy, make_tiled_copy_A, make_tiled_copy_B, make_tiled_copy_C, make_tiled_mma
from cutgen.cute.tiling import (
    blocked_product,
    flat_divide,
    flat_product,
    flatten,
    group,
    local_partition,
    local_tile,
    logical_divide,
    logical_product,
    make_ordered_layout,
    raked_product,
    recast,
    tile_to_shape,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)

__all__ = [
    "MMA",
    "Choice",
    "Conflicts",
    "Copy",
    "KernelLayouts",
    "Layout",
    "Measurement",
    "Picture",
    "Swizzle",
    "ThreadMap",
    "Tile",
    "blocked_product",
    "coalesce",
    "compare",
    "complement",
    "composition",
    "conflicts",
    "cosize",
    "draw",
    "evaluate",
    "filter",
    "flat_divide",
    "flat_product",
    "flatten",
    "group",
    "kernel_layouts",
    "left_inverse",
    "local_partition",
    "local_tile",
    "logical_divide",
    "logical_product",
    "make_layout",
    "make_ordered_layout",
    "make_tiled_copy",
    "make_tiled_copy_A",
    "make_tiled_copy_B",
    "make_tiled_copy_C",
    "make_tiled_mma",
    "measure",
    "raked_product",
    "recast",
    "right_inverse",
    "size",
    "suggest",
    "tile_to_shape",
    "tiled_divide",
    "tiled_product",
    "zipped_divide",
    "zipped_product",
]
