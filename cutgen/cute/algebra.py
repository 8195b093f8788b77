"""Implements the core of CuTe's algebra: coalesce, composition, complement and the inverses.

The results are those of C++ CuTe on static layouts. pycute's coalesce is used; its versions of the others differ from
C++, or return a wrong layout where none exists.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pycute

from cutgen.core.errors import Refused
from cutgen.cute import tuples
from cutgen.cute.layout import MAX_LISTED, Layout, Swizzle, as_layout, as_plain, from_leaves, join
from cutgen.cute.tuples import IntTuple, leaves, show

_MOST_CONFIRMED = 1 << 16  # coordinates at which a doubtful composition is compared
# A layout, an extent, None to leave a mode alone, or a tuple with one of these for each mode.
Tiler: TypeAlias = "Layout | int | tuple[Tiler, ...] | None"
LayoutLike: TypeAlias = "Layout | IntTuple"


def by_mode(operation: Callable[[Layout, Any], Layout], layout: Layout, parts: tuple[Any, ...]) -> list[Layout]:
    """Applies the operation to each mode that has a part, and leaves the other modes as they are."""
    if not 0 < len(parts) <= layout.rank:
        raise Refused(f"{show(parts)} has {len(parts)} modes, and {layout} has {layout.rank}.")
    modes = list(layout.plain)
    return [*map(operation, modes, parts), *modes[len(parts) :]]


def coalesce(layout: LayoutLike, profile: "IntTuple | None" = None) -> Layout:
    """Returns the fewest modes that give the same indices. A tuple `profile` keeps the modes that it names apart."""
    layout = as_layout(layout)
    if isinstance(profile, tuple):
        return layout.with_modes(join(*by_mode(coalesce, layout, profile)))
    merged = pycute.coalesce(pycute.Layout(layout.shape, layout.stride))
    return layout.with_modes(Layout(merged.shape, merged.stride))


def filter(layout: LayoutLike, profile: "IntTuple | None" = None) -> Layout:
    """Drops the modes of stride 0, and coalesces the rest."""
    layout = as_layout(layout)
    if isinstance(profile, tuple):
        return layout.with_modes(join(*by_mode(filter, layout, profile)))
    return layout.with_modes(coalesce(from_leaves([mode for mode in layout.leaves if mode[1]])))


def composition(outer: "LayoutLike | Swizzle", inner: "Tiler | Swizzle") -> Layout:
    """Returns R with R(c) = outer(inner(c)). A tuple composes mode by mode, and drops the modes beyond it."""
    if isinstance(outer, Swizzle):
        layout = as_layout(inner)
        if layout.swizzle:
            raise Refused(f"a layout has one swizzle at most, and {layout} has one already.")
        return replace(layout, swizzle=outer) if outer.bits else layout
    outer = as_layout(outer)
    if inner is None:
        return outer
    if isinstance(inner, tuple):
        return outer.with_modes(join(*by_mode(composition, outer, inner)[: len(inner)]))
    if isinstance(inner, Swizzle):
        return _after_swizzle(as_plain(outer, "a layout that follows a swizzle"), inner)
    inner = Layout(inner, 1) if isinstance(inner, int) else as_layout(inner)
    if (swizzle := inner.element_swizzle) and not inner.offset:
        return composition(composition(outer, swizzle), inner.plain)
    return outer.with_modes(_compose(outer.plain, as_plain(inner, "the second layout of a composition")))


def _after_swizzle(layout: Layout, swizzle: Swizzle) -> Layout:
    """Moves the swizzle to the other side, which works if the layout only moves the swizzle's bits."""
    if not swizzle.bits:
        return layout
    moved = Swizzle.between(*map(int, layout.at(np.array([swizzle.source, swizzle.target]))))
    positions = np.arange(min(layout.size, MAX_LISTED))
    if moved and np.array_equal(moved(layout.at(positions)), layout.at(swizzle(positions))):
        return replace(layout, swizzle=moved)
    raise Refused(f"{layout} after {swizzle} is no swizzled layout: it does not keep each group of bits together.")


def _compose(outer: Layout, inner: Layout) -> Layout:
    # The last mode runs on without end, so it matters even if its extent is 1.
    *first, (last_extent, last_step) = outer.leaves
    *modes, (_, last_step) = coalesce(from_leaves([*first, (max(last_extent, 2), last_step)])).leaves
    undefined = f"composition({outer}, {inner}) is undefined"
    reached, doubts, parts = [0] * len(modes), [], []
    for count, step in inner.leaves:
        if step < 0 and modes and count > 1:
            raise Refused(f"{undefined}: stride {step} leaves the first layout's domain.")
        pieces = []
        for position, (extent, stride) in enumerate(modes if step else []):
            fit = -(-extent // abs(step))
            if extent % step and step % extent:
                condition = (
                    f"stride divisibility fails, as neither of stride {step} and extent {extent} divides the other"
                )
                if step > extent:
                    raise Refused(f"{undefined}: {condition}.")
                if count > fit:
                    doubts.append(condition)
            if (taken := min(fit, count)) > 1:
                if count % taken:
                    raise Refused(
                        f"{undefined}: shape divisibility fails, as {count} elements are left to take, and the mode "
                        f"{extent}:{stride} has {taken}, which does not divide {count}."
                    )
                pieces.append((taken, step * stride))
                reached[position] += (taken - 1) * step
                count //= taken
            step = -(-abs(step) // extent) * (1 if step > 0 else -1)
        if count > 1 or not pieces:
            pieces.append((count, step * last_step))
        parts.append(from_leaves(pieces))
    doubts += [
        f"the second layout's modes overlap, and together overflow the mode {extent}:{stride}"
        for (extent, stride), most in zip(modes, reached, strict=True)
        if most >= extent
    ]
    shape = tuples.nest_like(inner.shape, (part.shape for part in parts))
    result = Layout(shape, tuples.nest_like(inner.shape, (part.stride for part in parts)))
    if doubts:
        _confirm(outer, inner, result, f"{undefined}: {doubts[0]}")
    return result


def _confirm(outer: Layout, inner: Layout, result: Layout, reason: str) -> None:
    """Refuses a result that is not the composition, which C++'s weak conditions can let through."""
    positions = np.arange(min(inner.size, _MOST_CONFIRMED))
    wanted, got = outer.at(inner.at(positions)), result.at(positions)
    if (wrong := np.flatnonzero(wanted != got)).size:
        at = wrong[0]
        raise Refused(f"{reason}. C++ CuTe compiles it to {result}, which maps {at} to {got[at]}, not {wanted[at]}.")
    if inner.size > positions.size:
        raise Refused(f"{reason}.")


def _ascending(layout: Layout, operation: str) -> list[tuple[int, int, int]]:
    """Returns each moving mode's stride, extent and coordinate step, by stride. Modes must not overlap."""
    steps = leaves(tuples.compact(layout.shape))
    modes = sorted(
        (stride, extent, step) for (extent, stride), step in zip(layout.leaves, steps, strict=True) if stride
    )
    if modes and modes[0][0] < 0:
        raise Refused(f"{operation} is undefined: stride {modes[0][0]} is negative.")
    for (stride, extent, _), (above, count, _) in itertools.pairwise(modes):
        if above < stride * extent:
            raise Refused(
                f"{operation} is undefined: the modes {extent}:{stride} and {count}:{above} overlap. The layout must "
                f"be injective, with each stride at least the extent times the stride below it."
            )
    return modes


def complement(layout: LayoutLike, within: "LayoutLike | None" = None) -> Layout:
    """Returns the ordered layout of where copies of `layout` start, until they cover the size or shape `within`."""
    layout = as_layout(layout)
    moving = filter(layout.plain)
    gaps, reach = [], 1
    for stride, extent, _ in _ascending(moving, f"complement({layout})"):
        gaps.append((stride // reach, reach))
        reach = stride * extent
    copies, covered = 1, reach
    for extent in leaves(as_layout(moving.cosize if within is None else within).shape):
        copies, covered = copies * -(-extent // covered), -(-covered // extent)
    return coalesce(from_leaves([*gaps, (copies, reach)]))


def _invert_swizzle(inverse: Layout, layout: Layout) -> Layout:
    if layout.offset:
        raise Refused(f"{layout} is at offset {layout.offset}, so its inverse is not a layout.")
    return _after_swizzle(inverse, swizzle) if (swizzle := layout.element_swizzle) else inverse


def right_inverse(layout: LayoutLike) -> Layout:
    """Returns the layout R with layout(R(i)) = i, for as long a run of i from 0 as the strides give."""
    layout = as_layout(layout)
    flat = coalesce(layout.plain)
    modes, reach = [], 1
    steps = leaves(tuples.compact(flat.shape))
    for (extent, stride), step in sorted(zip(flat.leaves, steps, strict=True), key=lambda mode: mode[0][1]):
        if stride == reach:
            modes.append((extent, step))
            reach *= extent
    return _invert_swizzle(coalesce(from_leaves(modes)), layout)


def left_inverse(layout: LayoutLike) -> Layout:
    """Returns the layout R with R(layout(c)) = c. Along a mode of stride 0, R gives coordinate 0."""
    layout = as_layout(layout)
    flat, operation = coalesce(layout.plain), f"left_inverse({layout})"
    modes, below, previous_step, last_extent = [], 1, 0, flat.size
    for stride, extent, step in _ascending(flat, operation):
        if stride % below:
            raise Refused(f"{operation} is undefined: divisibility fails, as stride {below} does not divide {stride}.")
        modes.append((stride // below, previous_step))
        below, previous_step, last_extent = stride, step, extent
    return _invert_swizzle(coalesce(from_leaves([*modes, (last_extent, previous_step)])), layout)
