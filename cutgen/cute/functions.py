"""Defines the names that an expression can use."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from cutgen.core.errors import Refused
from cutgen.cute import algebra, tiled, tiling, tuples
from cutgen.cute.atoms import MMA, Copy, find_atom, retyped, vector_copy
from cutgen.cute.elements import Element, find_element
from cutgen.cute.layout import Layout, Swizzle, as_layout, as_plain, join
from cutgen.cute.tuples import Coord, IntTuple, int_tuple, leaves, show


@dataclass(frozen=True)
class Word:
    """Holds a C++ name that stands only for itself, such as LayoutRight."""

    name: str

    def __str__(self) -> str:
        return self.name


def _integer(value: object) -> int:
    if not isinstance(value, int):
        raise Refused(f"an integer is needed here, not {show(value)}.")
    return value


def _type(value: object) -> Element:
    if not isinstance(value, Element) or not value.cpp:
        raise Refused(f"an element type is needed here, such as half_t, not {show(value)}.")
    return value


def _order(shape: IntTuple, order: object) -> Any:
    if order not in (Word("LayoutLeft"), Word("LayoutRight")):
        return order
    places = range(len(leaves(shape)))
    return tuples.nest_like(shape, iter(places) if order == Word("LayoutLeft") else reversed(places))


def make_layout(*parts: Any) -> Layout:
    """Makes a layout from a shape, from a shape and a stride, or from the layouts of its modes."""
    if parts and all(isinstance(part, Layout) for part in parts):
        return join(*(as_plain(part, "a mode") for part in parts))
    if len(parts) not in (1, 2):
        raise Refused("a layout is made of a shape, of a shape and a stride, or of layouts.")
    if isinstance(parts[-1], Word):
        shape = int_tuple(parts[0], "a shape")
        return tiling.make_ordered_layout(shape, _order(shape, parts[-1]))
    return Layout(parts[0], *(int_tuple(stride, "a stride") for stride in parts[1:]))


def size(layout: "Layout | IntTuple | MMA | Copy") -> int:
    """Returns a layout's count of coordinates, or an atom's count of threads."""
    return layout.threads if isinstance(layout, MMA | Copy) else as_layout(layout).size


def cosize(layout: algebra.LayoutLike) -> int:
    return as_layout(layout).cosize


def _composition(outer: Any, inner: Any, third: object = ...) -> Layout:
    if third is ...:
        return algebra.composition(outer, inner)
    if not isinstance(outer, Swizzle):
        raise Refused(f"a composition of three is a swizzle, an offset and a layout, and {show(outer)} is no swizzle.")
    layout = as_plain(third, "the layout under a swizzle")
    if isinstance(inner, Element):
        return replace(layout, swizzle=outer, pointer_bits=inner.bits)
    return algebra.composition(outer, replace(layout, offset=_integer(inner)))


def _pointer(bits: object) -> Element:
    if _integer(bits) < 1:
        raise Refused(f"a pointer's elements have at least one bit, not {bits}.")
    return Element(f"smem_ptr[{bits}b]", _integer(bits), "")


def _crd2idx(coord: Coord, layout: Any, stride: "IntTuple | None" = None) -> object:
    return (as_layout(layout) if stride is None else Layout(layout, stride))(coord)


def _idx2crd(index: int, shape: IntTuple) -> object:
    layout = Layout(shape)
    tuples.check_inside(_integer(index), layout.shape)
    return tuples.nest_like(layout.shape, (index // max(step, 1) % extent for extent, step in layout.leaves))


def _tile_to_shape(atom: algebra.LayoutLike, shape: IntTuple, order: object = None) -> Layout:
    return tiling.tile_to_shape(atom, shape, _order(tiling.sizes(Layout(shape)), order))


def _copy_atom(operation: object, element: object) -> Copy:
    if not isinstance(operation, Copy):
        raise Refused(f"Copy_Atom takes a copy instruction, such as ldmatrix, not {show(operation)}.")
    return retyped(operation, _type(element))


def _side(side: str, copy: object) -> Layout:
    if not isinstance(copy, Copy):
        raise Refused(f"a copy is needed here, such as ldmatrix, not {show(copy)}.")
    return copy.src.layout if side == "S" else copy.dst.layout


def _operand(operand: str, mma: MMA) -> Layout:
    return tiled.operand_map(mma, operand).layout


def _vector(name: str, word: Element, _: object = None) -> Copy:
    return vector_copy(f"{name}<{word}>", _type(word).bits, word)


def _smem_atom(k_major: bool, width: int, element: object) -> Layout:
    return tiled.smem_atom(k_major, width, _type(element).bits)


def _tuple(*parts: object) -> tuple[object, ...]:
    return parts


_VECTOR_COPIES = ("UniversalCopy", "SM80_CP_ASYNC_CACHEALWAYS", "SM80_CP_ASYNC_CACHEGLOBAL")
_SWIZZLES = {"INTER": 16, "SW32": 32, "SW64": 64, "SW128": 128}

# These take their arguments in <>, as in C++, or in ().
TYPES: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("Shape", "Stride", "Step", "Coord", "Tile", "tuple"), _tuple),
    **dict.fromkeys(("Swizzle", "Sw", "S"), Swizzle),
    **dict.fromkeys(("Int", "C"), _integer),
    "Layout": make_layout,
    "ComposedLayout": _composition,
    "smem_ptr_flag_bits": _pointer,
    "decltype": lambda value: value,
    "MMA_Atom": lambda operation: operation,
    "Copy_Atom": _copy_atom,
    "TiledMMA": tiled.make_tiled_mma,
    "TiledCopy": tiled.make_tiled_copy,
    **{name: partial(_vector, name) for name in _VECTOR_COPIES},
    **{
        f"Layout_{major}_{name}_Atom": partial(_smem_atom, major == "K", width)
        for major in ("K", "MN")
        for name, width in _SWIZZLES.items()
    },
}

# These can take a path of modes in <>, as in size<0,1>(layout).
QUERIES: dict[str, Callable[[Any], object]] = {
    "size": size,
    "cosize": cosize,
    "rank": lambda layout: as_layout(layout).rank,
    "depth": lambda layout: as_layout(layout).depth,
    "shape": lambda layout: as_layout(layout).shape,
    "stride": lambda layout: as_layout(layout).stride,
    "layout": as_layout,
    "get": lambda layout: layout,
}

# These take integers in <>, and then a layout.
TEMPLATES: dict[str, Callable[..., object]] = {
    "upcast": lambda layout, factor: tiling.recast(layout, 1, factor),
    "downcast": lambda layout, factor: tiling.recast(layout, factor, 1),
    "group": tiling.group,
    "select": lambda layout, mode, *more: layout.with_modes(join(*(layout[each] for each in (mode, *more)))),
}

FUNCTIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("make_shape", "make_stride", "make_coord", "make_tile", "make_step"), _tuple),
    "make_layout": make_layout,
    "composition": _composition,
    "crd2idx": _crd2idx,
    "idx2crd": _idx2crd,
    "tile_to_shape": _tile_to_shape,
    **{
        function.__name__: function
        for function in (
            *(algebra.coalesce, algebra.filter, algebra.complement, algebra.right_inverse, algebra.left_inverse),
            *(tiling.logical_divide, tiling.zipped_divide, tiling.tiled_divide, tiling.flat_divide),
            *(tiling.logical_product, tiling.zipped_product, tiling.tiled_product, tiling.flat_product),
            *(tiling.blocked_product, tiling.raked_product, tiling.local_tile, tiling.local_partition),
            *(tiling.make_ordered_layout, tiling.flatten, tiled.make_tiled_mma, tiled.make_tiled_copy),
            *(tiled.make_tiled_copy_A, tiled.make_tiled_copy_B, tiled.make_tiled_copy_C),
        )
    },
    **{f"get_layout{operand}_TV": partial(_operand, operand) for operand in "ABC"},
    **{f"get_layout{side}_TV": partial(_side, side) for side in "SD"},
}

NAMES = [*FUNCTIONS, *QUERIES, *TEMPLATES, *TYPES]

_WORDS = {
    **dict.fromkeys(("_", "X", "None", "Underscore")),
    **dict.fromkeys(("LayoutLeft", "GenColMajor"), Word("LayoutLeft")),
    **dict.fromkeys(("LayoutRight", "GenRowMajor"), Word("LayoutRight")),
    **{name: Word(name) for name in ("K", "MN", "One", "Neg")},  # wgmma's template arguments, which move no element
}


def constant(name: str) -> object:
    """Returns what a name stands for without arguments. Raises KeyError if nothing."""
    if numbers := re.fullmatch(r"SW_(\d{1,2})_(\d{1,2})_(\d{1,2})", name):
        return Swizzle(*map(int, numbers.groups()))
    return find_atom(name) or find_element(name) or _WORDS[name]


def _mode(value: Any, index: Any) -> Any:
    if isinstance(value, Layout):
        return value[index]
    if not 0 <= _integer(index) < len(tuples.wrap(value)):
        raise Refused(f"{show(value)} has no mode {index}.")
    return tuples.wrap(value)[index]


def call(name: str, template: tuple[Any, ...], arguments: tuple[Any, ...]) -> object:
    if name in QUERIES and len(arguments) == 1:
        return QUERIES[name](reduce(_mode, template, arguments[0]))
    if name in TEMPLATES and arguments:
        arguments = (as_layout(arguments[0]), *map(_integer, (*template, *arguments[1:])))
    elif template:
        raise Refused(f"{name} takes nothing in <>." if name in FUNCTIONS else f"{name} takes one layout in ().")
    function = {**TYPES, **QUERIES, **TEMPLATES, **FUNCTIONS}[name]
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments)
    except TypeError:
        names = [
            item.name if item.default is item.empty else f"[{item.name}]" for item in signature.parameters.values()
        ]
        raise Refused(f"{name} takes ({', '.join(names)}), and was given {len(arguments)}.") from None
    return function(*arguments)


def remark(name: str, arguments: tuple[Any, ...], result: object) -> str | None:
    """Returns what is surprising in a result that CuTe defines."""
    if not isinstance(result, Layout) or not arguments or not isinstance(arguments[0], Layout | tuple | int):
        return None
    if name.endswith("_divide") or name == "local_tile":
        if name == "local_tile" and len(arguments) > 3:
            return None
        total, tiles = size(arguments[0]), tiling.logical_divide(*arguments[:2]).size
        if tiles != total:
            effect = "the last ones overhang" if tiles > total else "some elements are in no tile"
            return f"the tiles have {tiles:,} elements and the layout has {total:,}, so {effect}."
    if name == "complement":
        both = join(algebra.filter(arguments[0]), result)
        if both.cosize != both.size:
            return "the strides do not divide one another, so the layout and its complement leave gaps."
    if name == "left_inverse" and algebra.filter(arguments[0]).size != size(arguments[0]):
        return "the layout is not injective, so this is CuTe's quasi-inverse: it gives 0 along modes of stride 0."
    return None
