"""Describes MMA and copy instructions, and which thread holds which of their elements."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cutgen.core.errors import Refused
from cutgen.core.text import counted
from cutgen.cute.elements import ELEMENTS, Element
from cutgen.cute.layout import Ints, Layout, from_leaves, join
from cutgen.cute.tiling import recast

WARP, WARPGROUP = 32, 128
MAX_THREADS = 1024


@dataclass(frozen=True)
class ThreadMap:
    """Says which threads hold a tile. `layout` maps (thread, value) to an index, column-major unless `row_major`."""

    name: str
    axes: tuple[str, str]
    shape: tuple[int, int]
    layout: Layout
    row_major: bool = False
    thread_ids: tuple[int, ...] = ()  # each thread's threadIdx.x, where that is not its own number

    @property
    def threads(self) -> int:
        return self.layout[0].size

    @property
    def values(self) -> int:
        return self.layout[1].size

    @property
    def copies(self) -> int:
        """Returns how many threads hold each element."""
        return self.layout.size // (self.shape[0] * self.shape[1])

    @cached_property
    def _indices(self) -> Ints:
        return self.layout.indices()

    def elements(self, thread: int) -> list[tuple[int, int]]:
        """Returns the row and column of each of a thread's values."""
        ids = self.thread_ids or range(self.threads)
        if thread not in ids:
            raise Refused(f"the map of {self.name} has threads {min(ids)} to {max(ids)}, and not {thread}.")
        rows, cols = np.unravel_index(self._indices[ids.index(thread)], self.shape, "C" if self.row_major else "F")
        return list(zip(rows.tolist(), cols.tolist(), strict=True))

    @cached_property
    def _first_places(self) -> Ints:
        _, first = np.unique(self._indices, return_index=True)
        return first.reshape(self.shape, order="C" if self.row_major else "F")

    def owner(self, row: int, col: int) -> tuple[int, int]:
        """Returns the first thread that holds an element, and which of its values that is."""
        if not (0 <= row < self.shape[0] and 0 <= col < self.shape[1]):
            raise Refused(f"({row},{col}) is outside {self.name}, which is {self.shape[0]}x{self.shape[1]}.")
        thread, value = divmod(int(self._first_places[row, col]), self.values)
        return self.thread_ids[thread] if self.thread_ids else thread, value


@dataclass(frozen=True)
class MMA:
    """Describes an MMA atom, or a tiling of one. An operand that wgmma reads from shared memory has no map."""

    name: str
    shape: tuple[int, int, int]
    a: ThreadMap | None
    b: ThreadMap | None
    c: ThreadMap

    @property
    def threads(self) -> int:
        return self.c.threads

    @property
    def maps(self) -> list[ThreadMap]:
        return [operand for operand in (self.a, self.b, self.c) if operand]

    def __str__(self) -> str:
        return f"{self.name}: {'x'.join(map(str, self.shape))} by {counted(self.threads, 'thread')}"


@dataclass(frozen=True)
class Copy:
    """Describes a copy atom, or a tiling of one. `stores` says that the registers are on the source's side."""

    name: str
    element: Element
    src: ThreadMap
    dst: ThreadMap
    stores: bool = False

    @property
    def threads(self) -> int:
        return self.src.threads

    @property
    def maps(self) -> list[ThreadMap]:
        return [self.src, self.dst]

    def __str__(self) -> str:
        return f"{self.name}: {'x'.join(map(str, self.src.shape))} {self.element} by {counted(self.threads, 'thread')}"


# Each operand's axes, as places in (M, N, K).
OPERANDS = {"A": (0, 2), "B": (1, 2), "C": (0, 1)}


def mma_of(name: str, shape: tuple[int, int, int], layouts: dict[str, Layout]) -> MMA:
    maps = {
        operand: ThreadMap(operand, ("MNK"[down], "MNK"[across]), (shape[down], shape[across]), layouts[operand])
        for operand, (down, across) in OPERANDS.items()
        if operand in layouts
    }
    return MMA(name, shape, maps.get("A"), maps.get("B"), maps["C"])


def _fragment(rows: int, cols: int, run: int) -> Layout:
    """Returns the thread layout that all tensor-core operands share. Four lanes share a row, each with `run` adjacent
    columns, and a warp has 8 rows. A thread's further values are 8 rows down, then further right. Each warp of a
    warpgroup has 16 rows.
    """
    threads = [(4, run * rows), (8, 1), (max(rows // 16, 1), 16)]
    values = [(run, rows), (min(rows // 8, 2), 8), (cols // (4 * run), 4 * run * rows)]
    return join(*(from_leaves([mode for mode in modes if mode[0] > 1]) for modes in (threads, values)))


# The (M, K) of mma.sync for each width of operand, whose N is always 8.
_WARP_SHAPES = {
    64: [(8, 4)],
    32: [(16, 4), (16, 8)],
    16: [(16, 8), (16, 16)],
    8: [(8, 16), (16, 16), (16, 32)],
}
_TYPE_BITS = {"f64": 64, "tf32": 32, "bf16": 16, "f16": 16, "fp16": 16, "s8": 8, "u8": 8, "e4m3": 8, "e5m2": 8}


def _mma(name: str, m: int, n: int, k: int, words: str) -> MMA:
    """Returns an MMA atom. `words` ends its name, and may give the operands' type, or RS for A in registers."""
    named = min((bits for word, bits in _TYPE_BITS.items() if word in words), default=None)
    if re.search(r"[su][41](?!\d)", words):
        raise Refused(f"cutgen has no thread map for {name}: its operands are narrower than a byte.")
    if m == 64:
        if n % 8 or not 8 <= n <= 256 or k not in (8, 16, 32) or named not in (None, 256 // k):
            raise Refused(f"there is no {name}: wgmma's N is a multiple of 8 up to 256, and its K is 32 bytes.")
        layouts = {"A": _fragment(m, k, k // 8)} if "rs" in re.split(r"[._]", words) else {}
        return mma_of(name, (m, n, k), {**layouts, "C": _fragment(m, n, 2)})
    fitting = [bits for bits in (16, 32, 8, 64) if n == 8 and (m, k) in _WARP_SHAPES[bits] and named in (None, bits)]
    if not fitting:
        raise Refused(
            f"cutgen has no thread map for {name}. It has m16n8k8, m16n8k16, m16n8k4.tf32, m16n8k8.tf32, m8n8k16.s8, "
            "m16n8k16.s8, m16n8k32, m8n8k4.f64, and wgmma's m64nNk8, m64nNk16 and m64nNk32."
        )
    run = max(32 // fitting[0], 1)
    return mma_of(name, (m, n, k), {"A": _fragment(m, k, run), "B": _fragment(n, k, run), "C": _fragment(m, n, 2)})


def _copy(name: str, element: Element, rows: int, bits: int, src: Layout, dst: Layout, stores: bool = False) -> Copy:
    """Returns a copy atom from layouts that count bits, in `rows` rows of `bits` each."""
    maps = []
    for side, layout in (("source", src), ("destination", dst)):
        run = next(extent for extent, step in layout[1].leaves if step == 1)
        if run % element.bits:
            raise Refused(f"{name} moves pieces of {run} bits, which cannot hold {element}.")
        shape = (rows, bits // element.bits)
        maps.append(ThreadMap(side, ("row", "column"), shape, recast(layout, 1, element.bits), row_major=True))
    return Copy(name, element, maps[0], maps[1], stores)


def _matrix_copy(name: str, element: Element, count: int, transposed: bool, stores: bool) -> Copy:
    """Returns ldmatrix or stmatrix. Lane i addresses row i, of 16 bytes; 8 rows fill a register of every lane."""
    rows, row_bits, half_bits, word_bits = 8 * count, 128, 16, 32
    lanes = [(rows, row_bits), (WARP // rows, 0)] if rows < WARP else [(rows, row_bits)]
    memory = join(from_leaves(lanes), Layout(row_bits, 1))
    more = [(count, 8 * row_bits)] if count > 1 else []
    registers = join(Layout(WARP, word_bits), from_leaves([(word_bits, 1), *more]))
    if transposed:  # a register holds one column of two rows
        values = from_leaves([(half_bits, 1), (2, row_bits), *more])
        registers = join(Layout((4, 8), (2 * row_bits, half_bits)), values)
    return _copy(name, element, rows, row_bits, *((registers, memory) if stores else (memory, registers)), stores)


def vector_copy(name: str, bits: int, element: Element) -> Copy:
    """Returns the copy in which one thread moves `bits` adjacent bits."""
    layout = Layout((1, bits))
    return _copy(name, element, 1, bits, layout, layout)


def find_atom(name: str, element: Element = ELEMENTS["fp16"]) -> MMA | Copy | None:
    """Returns the atom with a name of PTX's or CuTe's, or None. `element` is what a copy moves."""
    word = name.lower()
    if word == "wgmma":
        return find_atom("wgmma.m64n16k16")
    if word == "universalfma":
        return mma_of(name, (1, 1, 1), dict.fromkeys(OPERANDS, Layout((1, 1))))
    ptx = r"(?:(?:mma|wgmma|mma_async|sync|aligned)\.)*m(\d{1,3})n(\d{1,3})k(\d{1,3})"
    types = r"(?:\.(?:row|col|ss|rs|[fsu]\d+|[tb]f\d+|fp16|e4m3|e5m2))*"
    cute = r"(?:sm(?:75|80|89|90)|mma)_(\d{1,3})x(\d{1,3})x(\d{1,3})(_(?:[fsu]\d+|[tb]f\d+|e4m3|e5m2){3,4}(?:_[a-z]+)+)"
    if parts := re.fullmatch(f"{ptx}({types})", word) or re.fullmatch(cute, word):
        return _mma(name, int(parts[1]), int(parts[2]), int(parts[3]), parts[4])
    matrix = r"(ld|st)matrix(?:\.sync|\.aligned|\.m8n8)*(?:\.x([124]))?(\.trans)?(?:\.shared|\.b16)*"
    if parts := re.fullmatch(matrix, word):
        direction, count, trans = parts[1], int(parts[2] or 4), parts[3] or ""
        return _matrix_copy(f"{direction}matrix.x{count}{trans}", element, count, bool(trans), direction == "st")
    if parts := re.fullmatch(r"sm(?:75|90)_(?:u32x([124])_(ld|st)sm_n|u16x([248])_(ld|st)sm_t)", word):
        count = int(parts[1]) if parts[1] else int(parts[3]) // 2
        return _matrix_copy(name, element, count, not parts[1], "st" in (parts[2], parts[4]))
    return vector_copy(name, 128, element) if word == "cp.async" else None


def retyped(copy: Copy, element: Element) -> Copy:
    """Returns a copy atom that moves another type of element."""
    if not copy.src.row_major:
        raise Refused(f"{copy.name} is tiled already. Give the element type to its atom.")
    src, dst = (recast(side.layout, copy.element.bits, 1) for side in copy.maps)
    rows, cols = copy.src.shape
    if copy.threads == 1:
        return vector_copy(copy.name, cols * copy.element.bits, element)
    return _copy(copy.name, element, rows, cols * copy.element.bits, src, dst, copy.stores)
