"""Checks and renders the rungs below the production kernels."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from cutgen.core.arch import ARCHS, MAX_THREADS_PER_BLOCK, REGISTERS_PER_SM
from cutgen.core.files import seal
from cutgen.core.options import show
from cutgen.core.spec import Problem
from cutgen.jit.render import Source, render

Sizes = tuple[int, ...]

_STATIC_SMEM_BYTES = 48 * 1024
_MOST_ACCUMULATORS, _MOST_DEPTH = 256, 64  # the loops over these are unrolled
_WARP, _BANKS, _GRID_ROWS = 32, 32, 65_535
_FLOAT_BYTES, _VECTOR = 4, 4  # a float4 has four floats
_SPARE_REGISTERS = 64  # what a thread needs besides its accumulators
_COMPILE_BYTES, _COMPILE_SECONDS = 1 << 29, 2


@dataclass(frozen=True)
class Teaching:
    """`template` is naive, shared, registers or vectors. A naive tile is 1 deep, and the first two have 1x1 threads."""

    rung: str
    template: str
    dtype: str
    tile: Sizes
    thread: Sizes

    @property
    def _has_thread_tile(self) -> bool:
        return self.template in ("registers", "vectors")

    @property
    def block(self) -> Sizes:
        """Returns the count of threads along x and along y."""
        down, across = self.tile[0] // self.thread[0], self.tile[1] // self.thread[1]
        return (across * down, 1) if self._has_thread_tile else (across, down)

    @property
    def _pitch_of_a(self) -> int:
        return self.tile[0] + _VECTOR if self.template == "vectors" else self.tile[0]

    @property
    def smem_bytes(self) -> int:
        return 0 if self.template == "naive" else _FLOAT_BYTES * self.tile[2] * (self._pitch_of_a + self.tile[1])

    @property
    def store_ways(self) -> int | None:
        """Returns the most lanes that meet in one bank when the first warp stores its part of A."""
        m, _, k = self.tile
        if self.template == "naive":
            return None
        lanes = range(min(_WARP, math.prod(self.block), m * k // (_VECTOR if self.template == "vectors" else 1)))
        if self.template == "shared":
            words = list(lanes)
        elif self.template == "registers":
            words = [i % k * self._pitch_of_a + i // k for i in lanes]
        else:  # two lanes fetch 8 of K in one row, a float4 each
            words = [(i // (2 * m) * 2 + i % 2) * _VECTOR * self._pitch_of_a + i // 2 % m for i in lanes]
        return max(Counter(word % _BANKS for word in words).values())

    def faults(self, problem: Problem) -> Iterator[str]:
        """Yields each rule that these sizes break, the most basic first."""
        (m, n, k), (rows, cols) = self.tile, self.thread
        tile = f"--tile {self.rung}={show(self.tile[:2] if self.template == 'naive' else self.tile)}"
        thread, threads = f"--thread-tile {self.rung}={show(self.thread)}", math.prod(self.block)
        if self.template == "shared" and not m == n == k:
            yield f"{tile} is not square. Give one side, as in --tile 2=16."
        if m % rows or n % cols:
            yield f"{tile} is not a whole number of thread tiles of {show(self.thread)}."
        if self.template == "vectors" and (rows % _VECTOR or cols % _VECTOR):
            yield f"{thread} must be multiples of 4, because threads read four floats at a time."
        if self.template == "vectors" and (m % 16 or k % 8):
            yield f"in {tile}, M must be a multiple of 16 and K of 8, because a warp fetches 16 x 8 of A at a time."
        if threads > MAX_THREADS_PER_BLOCK:
            fewer = "a smaller tile or a larger thread tile" if self._has_thread_tile else "a smaller tile"
            yield f"{tile} needs {threads:,} threads, and a block has at most {MAX_THREADS_PER_BLOCK:,}. Use {fewer}."
        if rows * cols > _MOST_ACCUMULATORS:
            yield f"{thread} is {rows * cols:,} accumulators a thread. Use at most {_MOST_ACCUMULATORS}."
        if self.smem_bytes > _STATIC_SMEM_BYTES:
            needs = f"{tile} needs {self.smem_bytes:,} bytes of shared memory"
            yield f"{needs}, and {_STATIC_SMEM_BYTES:,} can be declared. Use a smaller tile."
        if k > _MOST_DEPTH:
            yield f"{tile} is too deep to unroll. Use a K of at most {_MOST_DEPTH}."
        if problem["m"] > m * _GRID_ROWS:
            yield f"M is at most {m * _GRID_ROWS:,}, as a grid is {_GRID_ROWS:,} blocks tall. Use a taller --tile."

    def source(self, arch: str) -> Source:
        tile = {"naive": self.tile[:2], "shared": self.tile[:1]}.get(self.template, self.tile)
        command = f"cutgen ladder --rungs {self.rung} --tile {self.rung}={show(tile)}"
        if self._has_thread_tile:
            command += f" --thread-tile {self.rung}={show(self.thread)}"
        # A second block computes while the first waits for its loads, if the registers of both fit.
        two_fit = 2 * math.prod(self.block) * (math.prod(self.thread) + _SPARE_REGISTERS) <= REGISTERS_PER_SM
        derived = {name: getattr(self, name) for name in ("block", "smem_bytes", "store_ways")}
        context = {**vars(self), **derived, "command": command, "blocks_per_sm": 2 if two_fit else 1}
        text = seal(render(f"ladder/{self.template}.cu.j2", context))
        flags = ("-std=c++17", "-O3", ARCHS[arch].gencode)
        return Source(text, flags, False, _COMPILE_BYTES, _COMPILE_SECONDS, keeps_ptx=ARCHS[arch].portable)
