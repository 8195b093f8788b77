"""Builds a TiledMMA or a TiledCopy, which repeats an atom over threads and values."""

from dataclasses import replace

from cutgen.core.errors import Refused
from cutgen.cute.algebra import LayoutLike, Tiler, coalesce, composition, right_inverse
from cutgen.cute.atoms import MAX_THREADS, MMA, OPERANDS, Copy, ThreadMap, mma_of
from cutgen.cute.layout import MAX_LISTED, Layout, Swizzle, as_plain, join
from cutgen.cute.tiling import logical_divide, raked_product, sizes, tiled_product, with_rank, zipped_divide
from cutgen.cute.tuples import show


def _numbering(value: object, role: str, rank: int) -> Layout:
    layout = as_plain(value, role)
    if layout.rank > rank:
        raise Refused(f"{role} has {rank} modes at most, and {layout} has {layout.rank}.")
    if right_inverse(layout).size != layout.size:
        raise Refused(f"{role} must give each number from 0 to {layout.size - 1} once, and {layout} does not.")
    return layout


def _check_scale(threads: int, elements: int) -> None:
    if threads > MAX_THREADS:
        raise Refused(f"that takes {threads:,} threads, and a block has {MAX_THREADS:,} at most.")
    if elements > MAX_LISTED:
        raise Refused(f"that tile has {elements:,} elements, far more than a block's registers hold.")


def make_tiled_mma(atom: MMA, atoms: LayoutLike = (1, 1, 1), permutation: Tiler = None) -> MMA:
    """Repeats an atom. `atoms` numbers its copies over (M, N, K); `permutation` has each axis's extent or layout."""
    if not isinstance(atom, MMA):
        raise Refused(f"a TiledMMA is made of an MMA atom, such as m16n8k16, not of {show(atom)}.")
    grid = with_rank(_numbering(atoms, "the layout of atoms", 3), 3)
    given = () if permutation is None else permutation
    if not isinstance(given, tuple) or len(given) > 3:
        raise Refused(f"the permutation is a tile of M, N and K, such as (32,32,16), and {show(given)} is not.")
    counts, orders = sizes(grid), []
    for axis, extent, count, order in zip("MNK", atom.shape, counts, (*given, None, None, None), strict=False):
        orders.append(_numbering(extent * count if order is None else order, f"the permutation of {axis}", 32))
        if orders[-1].size % (extent * count):
            raise Refused(f"the atoms cover {extent * count} of {axis}, which does not divide {orders[-1].size}.")
    m, n, k = (order.size for order in orders)
    _check_scale(atom.threads * grid.size, grid.size * max(m * n, m * k, n * k))
    from_thread = right_inverse(tiled_product(atom.threads, grid))  # to (thread in the atom, M, N, K)

    def spread(tv: ThreadMap) -> Layout:
        axes = OPERANDS[tv.name]
        tile = logical_divide(tuple(orders[axis].size for axis in axes), tuple(orders[axis] for axis in axes))
        one, rest = zipped_divide(tile, tv.shape)
        lanes, values = composition(one, tv.layout)
        by_atom, by_value = zipped_divide(rest, tuple(counts[axis] for axis in axes))
        # Atoms along the axis that the operand lacks all hold the same elements.
        steps = [by_atom[axes.index(axis)] if axis in axes else Layout(counts[axis], 0) for axis in range(3)]
        return join(composition(join(lanes, *steps), from_thread), join(values, by_value))

    return mma_of(f"TiledMMA of {atom.name}", (m, n, k), {tv.name: spread(tv) for tv in atom.maps})


def _tiled_copy(atom: Copy, tv: ThreadMap) -> Copy:
    """Returns the tiling of a copy atom whose threads have `tv` in their registers."""
    if not isinstance(atom, Copy) or not atom.src.row_major:
        raise Refused(f"a TiledCopy is made of a copy atom, such as ldmatrix, not of {show(atom)}.")
    registers = atom.src if atom.stores else atom.dst
    for what, have, need in (("threads", tv.threads, atom.threads), ("values", tv.values, registers.values)):
        if have % need:
            raise Refused(f"{atom.name} takes {need} {what} at a time, which does not divide the tiling's {have}.")
    one, (more_threads, more_values) = zipped_divide(tv.layout, (atom.threads, registers.values))

    def spread(side: ThreadMap) -> ThreadMap:
        lanes, values = composition(one, composition(right_inverse(registers.layout), side.layout))
        layout = join(coalesce(join(lanes, more_threads)), join(coalesce(values), coalesce(more_values)))
        return replace(tv, name=side.name, layout=layout)

    return replace(atom, name=f"TiledCopy of {atom.name}", src=spread(atom.src), dst=spread(atom.dst))


def make_tiled_copy(atom: Copy, threads: LayoutLike, values: LayoutLike = 1) -> Copy:
    """Repeats a copy atom. `threads` numbers the threads over the tile, and `values` each thread's elements."""
    threads = with_rank(_numbering(threads, "the thread layout", 2), 2)
    values = with_rank(_numbering(values, "the value layout", 2), 2)
    _check_scale(threads.size, threads.size * values.size)
    tile = raked_product(threads, values)
    layout = composition(right_inverse(tile), Layout((threads.size, values.size)))
    return _tiled_copy(atom, ThreadMap("", ("row", "column"), (tile[0].size, tile[1].size), layout))


def operand_map(mma: MMA, operand: str) -> ThreadMap:
    if not isinstance(mma, MMA):
        raise Refused(f"an MMA is needed here, such as m16n8k16, not {show(mma)}.")
    if tv := next((own for own in mma.maps if own.name == operand), None):
        return tv
    raise Refused(f"{mma.name} reads {operand} from shared memory, so no thread holds it.")


def make_tiled_copy_A(atom: Copy, mma: MMA) -> Copy:
    """Returns the copy that fills, or empties, the registers of the MMA's operand."""
    return _tiled_copy(atom, operand_map(mma, "A"))


def make_tiled_copy_B(atom: Copy, mma: MMA) -> Copy:
    return _tiled_copy(atom, operand_map(mma, "B"))


def make_tiled_copy_C(atom: Copy, mma: MMA) -> Copy:
    return _tiled_copy(atom, operand_map(mma, "C"))


def smem_atom(k_major: bool, swizzle_bytes: int, bits: int) -> Layout:
    """Returns CuTe's GMMA::Layout_K_SW128_Atom or its like: 8 lines of `swizzle_bytes`, where 16 is no swizzle."""
    line = swizzle_bytes * 8 // bits
    shape, stride = ((8, line), (line, 1)) if k_major else ((line, 8), (1, line))
    return Layout(shape, stride, 0, Swizzle((swizzle_bytes // 16).bit_length() - 1, 4, 3), bits)
