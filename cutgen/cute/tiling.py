"""Implements what CuTe builds on composition and complement: divides, products, and taking one tile."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutgen.core.errors import Refused
from cutgen.cute import tuples
from cutgen.cute.algebra import LayoutLike, Tiler, by_mode, coalesce, complement, composition
from cutgen.cute.layout import Layout, as_layout, as_plain, join
from cutgen.cute.tuples import Coord, IntTuple, int_tuple, leaves, show, wrap


def _each_mode(name: str, split: Callable[[Layout, Layout], Layout], given: LayoutLike, tiler: Tiler) -> Layout:
    def apply(layout: Layout, part: Tiler) -> Layout:
        if isinstance(part, tuple):
            return join(*by_mode(apply, layout, part))
        return layout if part is None else split(layout, as_plain(part, "a tiler"))

    layout = as_layout(given)
    try:
        return layout.with_modes(apply(layout.plain, tiler))
    except Refused as error:
        raise Refused(f"the {name} of {layout} by {show(tiler)} fails, because {error}") from None


def logical_divide(layout: LayoutLike, tiler: Tiler) -> Layout:
    """Splits each tiled mode into (place in the tile, which tile)."""

    def divide(mode: Layout, tile: Layout) -> Layout:
        return composition(mode, join(tile, complement(tile, coalesce(mode).shape)))

    return _each_mode("division", divide, layout, tiler)


def logical_product(block: LayoutLike, tiler: Tiler) -> Layout:
    """Repeats the block as the tiler says: each tiled mode becomes (place in the block, which block)."""

    def multiply(mode: Layout, copies: Layout) -> Layout:
        return join(mode, composition(complement(mode, mode.size * copies.cosize), copies))

    return _each_mode("product", multiply, block, tiler)


def _unzip(layout: Layout, tiler: Tiler) -> Layout:
    """Gathers the first halves of the split modes in mode 0, and all else in mode 1."""
    if not isinstance(tiler, tuple):
        if layout.rank != 2:
            raise Refused(f"a zipped tiler's _ needs a mode of rank 2, and {layout} is not one. Give an extent.")
        return layout
    modes = by_mode(_unzip, layout, tiler)
    pairs, others = modes[: len(tiler)], modes[len(tiler) :]
    return layout.with_modes(join(join(*(pair[0] for pair in pairs)), join(*(pair[1] for pair in pairs), *others)))


def _spread(mode: Layout) -> list[Layout]:
    """Returns a mode's own modes. As in CuTe, a mode of rank 1 stays in its brackets."""
    return list(mode) if mode.rank > 1 else [mode]


def _tiled(zipped: Layout) -> Layout:
    return zipped.with_modes(join(zipped[0], *_spread(zipped[1])))


def _flat(zipped: Layout) -> Layout:
    return zipped.with_modes(join(*_spread(zipped[0]), *_spread(zipped[1])))


def zipped_divide(layout: LayoutLike, tiler: Tiler) -> Layout:
    """Divides a layout into ((tile M, tile N), (rest M, rest N, ...))."""
    return _unzip(logical_divide(layout, tiler), tiler)


def tiled_divide(layout: LayoutLike, tiler: Tiler) -> Layout:
    """Divides a layout into ((tile M, tile N), rest M, rest N, ...)."""
    return _tiled(zipped_divide(layout, tiler))


def flat_divide(layout: LayoutLike, tiler: Tiler) -> Layout:
    """Divides a layout into (tile M, tile N, rest M, rest N, ...)."""
    return _flat(zipped_divide(layout, tiler))


def zipped_product(block: LayoutLike, tiler: Tiler) -> Layout:
    """Repeats a block as ((block M, block N), (copies M, copies N, ...))."""
    return _unzip(logical_product(block, tiler), tiler)


def tiled_product(block: LayoutLike, tiler: Tiler) -> Layout:
    """Repeats a block as ((block M, block N), copies M, copies N, ...)."""
    return _tiled(zipped_product(block, tiler))


def flat_product(block: LayoutLike, tiler: Tiler) -> Layout:
    """Repeats a block as (block M, block N, copies M, copies N, ...)."""
    return _flat(zipped_product(block, tiler))


def with_rank(layout: Layout, rank: int) -> Layout:
    """Adds modes of extent 1 until the layout has this rank."""
    return layout if layout.rank == rank else layout.with_modes(join(*layout, *[Layout(1)] * (rank - layout.rank)))


def _interleave(given: LayoutLike, tiler: LayoutLike, order: int) -> Layout:
    block, copies = as_layout(given), as_plain(tiler, "a tiler")
    rank = max(block.rank, copies.rank)
    first, second = list(logical_product(with_rank(block, rank), with_rank(copies, rank)))[::order]
    if rank == 1 and not (first.depth and second.depth and first.rank == second.rank):
        return block.with_modes(join(join(first, second)))
    return block.with_modes(join(*map(join, first, second)))


def blocked_product(block: LayoutLike, tiler: LayoutLike) -> Layout:
    """Sets copies of a block side by side, as ((block M, copies M), (block N, copies N))."""
    return _interleave(block, tiler, 1)


def raked_product(block: LayoutLike, tiler: LayoutLike) -> Layout:
    """Interleaves copies of a block element by element, as ((copies M, block M), (copies N, block N))."""
    return _interleave(block, tiler, -1)


def make_ordered_layout(shape: IntTuple, order: IntTuple) -> Layout:
    """Returns a compact layout, whose modes take their strides in the order of their numbers in `order`."""
    shape, order = Layout(shape).shape, int_tuple(order, "an order")

    def parts(extents: IntTuple, places: IntTuple) -> list[IntTuple]:
        if not isinstance(places, tuple):
            return [extents]
        if not isinstance(extents, tuple) or len(extents) != len(places):
            raise Refused(f"the order {show(order)} does not have the modes of the shape {show(shape)}.")
        return [part for pair in zip(extents, places, strict=True) for part in parts(*pair)]

    modes = list(zip(parts(shape, order), leaves(order), strict=True))
    strides = (
        tuples.compact(mode, tuples.product(tuple(other for other, before in modes if before < place)))
        for mode, place in modes
    )
    return Layout(shape, tuples.nest_like(order, strides))


def tile_to_shape(atom: LayoutLike, shape: IntTuple, order: "IntTuple | None" = None) -> Layout:
    """Repeats the atom until it fills the shape: down mode 0 first, unless an `order` says otherwise."""
    atom, target = as_layout(atom), Layout(shape)
    undefined = f"tile_to_shape({atom}, {show(shape)}) is undefined"
    if atom.rank > target.rank:
        raise Refused(f"{undefined}: the atom has more modes than the shape.")
    atom, counts = with_rank(atom, target.rank), []
    for have, want in zip(atom, target, strict=True):
        if want.size % have.size:
            raise Refused(f"{undefined}: the atom's extent {have.size} does not divide {want.size}.")
        counts.append(want.size // have.size)
    return blocked_product(atom, Layout(tuple(counts)) if order is None else make_ordered_layout(tuple(counts), order))


def _projected(values: object, step: "Coord") -> tuple[Any, ...]:
    if not isinstance(values, tuple) or not isinstance(step, tuple) or len(values) != len(step):
        raise Refused(f"the projection {show(step)} does not have the modes of {show(values)}.")
    return tuple(value for value, keep in zip(values, step, strict=True) if keep is not None)


def _wildcards(mode: Layout) -> Coord:
    return (None,) * mode.rank if mode.rank > 1 else None


def local_tile(layout: LayoutLike, tiler: Tiler, coord: Coord, step: Coord = None) -> Layout:
    """Returns the tile at `coord`, with its offset. A None in `step` drops that mode of `tiler` and `coord`."""
    if step is not None:
        tiler, coord = _projected(tiler, step), _projected(coord, step)
    tiles = zipped_divide(layout, tiler)
    if isinstance(coord, tuple):
        coord += (None,) * (tiles[1].rank - len(coord))
        coord = coord if tiles[1].depth or len(coord) > 1 else coord[0]
    tile: Layout = tiles(_wildcards(tiles[0]), coord)
    return tile


def local_partition(layout: LayoutLike, threads: LayoutLike, thread: int) -> Layout:
    """Returns one thread's elements, with their offset, when the layout `threads` is repeated over `layout`."""
    threads = as_plain(threads, "a thread layout")
    if not isinstance(thread, int):
        raise Refused(f"a thread is an integer, and {show(thread)} is not.")
    places = (threads.indices().ravel(order="F") == thread).nonzero()[0].tolist()
    if len(places) != 1:
        raise Refused(f"the thread layout {threads} must have thread {thread} once, and has it {len(places)} times.")
    tiles = zipped_divide(layout, tuple(mode.size for mode in threads))
    elements: Layout = tiles(places[0], _wildcards(tiles[1]))
    return elements


def recast(layout: LayoutLike, bits: int, new_bits: int) -> Layout:
    """Returns the same memory, counted in elements of another width. CuTe's `upcast<N>` is from 1 to N."""
    layout = as_layout(layout)
    if min(bits, new_bits) < 1 or max(bits, new_bits) % min(bits, new_bits):
        raise Refused(f"cannot recast from {bits} to {new_bits}: one must be a positive multiple of the other.")
    factor, wider = max(bits, new_bits) // min(bits, new_bits), new_bits > bits
    undefined = f"{'upcast' if wider else 'downcast'}<{factor}>({layout}) is undefined"
    if factor > 1 and not wider and not any(step == 1 for _, step in layout.leaves):
        raise Refused(f"{undefined}: it needs a mode of stride 1.")
    modes = []
    for extent, step in layout.leaves:
        if not wider:
            modes.append((extent * factor, step) if abs(step) == 1 else (extent, step * factor))
        elif step % factor == 0:
            modes.append((extent, step // factor))
        elif factor % step == 0:
            modes.append((-(-extent * abs(step) // factor), step // abs(step)))
        else:
            raise Refused(f"{undefined}: neither of stride {step} and {factor} divides the other.")
    swizzle = layout.swizzle
    if swizzle and not layout.pointer_bits:
        base = swizzle.base + bits.bit_length() - new_bits.bit_length()
        if base < 0 or factor.bit_count() != 1:
            raise Refused(f"{undefined}: the swizzle would split its elements.")
        swizzle = replace(swizzle, base=base)
    if layout.offset * bits % new_bits:
        raise Refused(f"{undefined}: its offset, {layout.offset}, is not a multiple of {factor}.")
    shape, stride = (tuples.nest_like(layout.shape, iter(part)) for part in zip(*modes, strict=True))
    return Layout(shape, stride, layout.offset * bits // new_bits, swizzle, layout.pointer_bits * new_bits // bits)


def group(layout: LayoutLike, first: int, end: int) -> Layout:
    """Brackets the modes from `first` up to `end` as one."""
    layout = as_layout(layout)
    if not 0 <= first < end <= layout.rank:
        raise Refused(f"{layout} has no modes from {first} up to {end}: its rank is {layout.rank}.")
    modes = list(layout)
    return layout.with_modes(join(*modes[:first], join(*modes[first:end]), *modes[end:]))


def flatten(layout: LayoutLike) -> Layout:
    layout = as_layout(layout)
    return layout.with_modes(Layout(leaves(layout.shape), leaves(layout.stride))) if layout.depth else layout


def sizes(layout: Layout) -> tuple[int, ...]:
    return tuple(map(tuples.product, wrap(layout.shape)))
