"""2:4 sparse weights, as values and their positions. cutgen.sparse packs them."""

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from cutgen.core.dtypes import DTYPES
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Problem
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.expected import Positions, Reader
from cutgen.families.base import Case
from cutgen.families.baselines import Tensors
from cutgen.families.gemm.formats.dense import WeightFormat
from cutgen.sparse import SparseWeight, form

if TYPE_CHECKING:
    from torch import Tensor

_NIBBLES = [first | second << 2 for first, second in itertools.combinations(range(4), 2)]
_METADATA_BYTES = np.array([low | high << 4 for low, high in itertools.product(_NIBBLES, repeat=2)], np.uint8)


@dataclass(frozen=True)
class Sparse(WeightFormat):
    HEADER, FEED, K_SPAN = "sparse.hpp", "2:4", 2

    @property
    def cpp(self) -> str:
        return "Sparse"

    def value_bytes(self, rows: int, depth: int) -> int:
        """Returns the bytes of half of the values, and of one bit of metadata for every element."""
        return rows * depth * (DTYPES[self.spec.b_dtype].bits // 2 + 1) // 8

    def arguments(self) -> list[Argument]:
        halves = self.spec.halves
        blocks, units = Extent("n", halves, form.UNIT_ROWS), Extent("k", group=form.UNIT_DEPTH)
        arrays = ("b", self.spec.b_dtype, form.UNIT_VALUES), ("b_metadata", "int32", form.UNIT_WORDS)
        return [
            Argument(name, "weight", dtype, blocks, units, stack=Extent.fixed(halves), inner=Extent.fixed(length))
            for name, dtype, length in arrays
        ]

    def draw(self, case: Case, name: str, shape: Shape, rng: Generator) -> Array | None:
        """Returns any ascending pairs of positions. With those, any values make a 2:4 weight."""
        if name != "b_metadata":
            return None
        return rng.choice(_METADATA_BYTES, 4 * math.prod(shape)).view(np.int32).reshape(shape)

    def _rows(self, problem: Problem, read: Reader, wanted: Array) -> Array:
        """Returns some rows of the weight, with their zeros. Only their own parts of each unit are read."""
        size, width = DTYPES[self.spec.b_dtype].size, max(problem["n"] // self.spec.halves, 1)
        rows, halves = np.divmod(wanted, 2) if self.spec.gating == "interleaved" else np.divmod(wanted, width)[::-1]
        blocks, lines = np.divmod(rows, form.UNIT_ROWS)
        value_places, byte_places = form.value_order(size).places(), form.metadata_order(size).places()
        dense = np.empty((len(wanted), problem["k"]))
        for half, line in set(zip(halves, lines, strict=True)):
            same = np.flatnonzero((halves == half) & (lines == line))
            kept = read("b", [half], blocks[same], None, value_places[line]).reshape(len(same), -1)
            words = read("b_metadata", [half], blocks[same], None, byte_places[line] // 4).astype(np.int64)
            metadata = (words >> 8 * (byte_places[line] % 4) & 255).reshape(len(same), -1)
            dense[same] = form.expand(kept, metadata)[:, : problem["k"]]
        return dense

    def dense_reader(self, problem: Problem, read: Reader) -> Reader:
        def read_dense(name: str, /, *index: Positions) -> Array:
            return self._rows(problem, read, index[2]).T[None] if name == "b" else read(name, *index)

        return read_dense

    def dense_tensor(self, tensors: Tensors) -> "Tensor":
        n, k = tensors["n"], tensors["a"].shape[-1]
        weight = SparseWeight(tensors["b"], tensors["b_metadata"], n, k, self.spec.b_dtype, self.spec.gating)
        return weight.decompress().T
