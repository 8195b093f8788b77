"""A weight that is a plain matrix, which is also the base of every other format; and one with block scales."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.random import Generator

from cutgen.core.dtypes import DTYPES
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.expected import Positions, Reader
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.base import Case
from cutgen.families.baselines import Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class WeightFormat:
    """How B is stored, for the kernel that `spec` describes. The defaults are those of a dense matrix."""

    HEADER: ClassVar[str] = "dense.hpp"
    # How the tensor core gets it: as it lies in shared memory, through registers where it is decoded, or as 2:4.
    FEED: ClassVar[str] = "shared memory"
    DECODER: ClassVar[str] = ""  # the header that decodes a weight that goes through registers
    K_SPAN: ClassVar[int] = 1  # how many times more of K one instruction spans, where it skips zeros
    spec: Spec

    @property
    def cpp(self) -> str:
        """Returns the format's type in the namespace cutgen::format."""
        return "Dense"

    @property
    def formula(self) -> str:
        return "b"

    @property
    def span(self) -> int | None:
        """Returns the length of K whose scales a kernel loads together, where scales change along K."""
        return None

    @property
    def span_entries(self) -> tuple[int, ...]:
        """Returns the bytes of a span's scales in one row, and of any zero point, where they travel in the stages."""
        return ()

    @property
    def block_scales(self) -> tuple[bool, bool]:
        """Returns whether partial accumulators are scaled for blocks of A, and whether they are for blocks of B."""
        return False, False

    @property
    def column_factor(self) -> str | None:
        """Returns the name of a vector along N that belongs to the weight, by which the epilogue multiplies."""
        return None

    @property
    def has_zero_points(self) -> bool:
        return len(self.span_entries) > 1

    def value_bytes(self, rows: int, depth: int) -> int:
        """Returns the bytes of a tile, without its scales."""
        return rows * depth * DTYPES[self.spec.b_dtype].bits // 8

    def arguments(self) -> list[Argument]:
        """Returns `b`, and the other arrays that come before the output."""
        return [Argument("b", "weight", self.spec.b_dtype, Extent("k"), Extent("n"), self.spec.layout[1] == "r")]

    def later_arguments(self) -> list[Argument]:
        """Returns the format's arrays that come after the outputs, which a call gives by name."""
        return []

    def draw(self, case: Case, name: str, shape: Shape, rng: Generator) -> Array | None:
        """Returns test data for one of the format's own arguments, or None for the usual values."""
        return None

    def dense_reader(self, problem: Problem, read: Reader) -> Reader:
        """Returns a Reader whose `b` is the K x N matrix that the tensor core multiplies."""
        return read

    def dense_tensor(self, tensors: Tensors) -> "Tensor":
        """Returns the K x N matrix that the tensor core multiplies, as a tensor for a baseline."""
        return tensors["b"]


def block_scales_of_b(spec: Spec) -> Argument:
    """Returns the scales of B's 128 x 128 blocks. Stacked gate and up each have their own, whatever their width."""
    parts = 2 if spec.gating == "halves" else 1
    across = Extent("n", parts, BLOCK, parts)
    return Argument("b_scale", "weight", "fp32", Extent("k", group=BLOCK), across, row_major=False)


def blocks_of(across: Extent | None, n: int, columns: Positions) -> Array:
    """Returns the block of each of B's `n` columns, along an axis of scales that has this extent."""
    width = n // (across.times if across else 1)
    part, within = np.divmod(np.arange(n) if columns is None else columns, max(width, 1))
    return np.asarray(part * -(-width // BLOCK) + within // BLOCK)


@dataclass(frozen=True)
class BlockScaled(WeightFormat):
    """An FP8 format with a scale for each 128 of K: in A's rows, in 128 x 128 blocks of B, or in both."""

    HEADER = "block_scaled.hpp"
    of_a: bool
    of_b: bool

    @property
    def cpp(self) -> str:
        return f"BlockScaled</*OfA=*/{str(self.of_a).lower()}, /*OfB=*/{str(self.of_b).lower()}>"

    @property
    def span(self) -> int:
        return BLOCK

    @property
    def block_scales(self) -> tuple[bool, bool]:
        return self.of_a, self.of_b

    def later_arguments(self) -> list[Argument]:
        """Returns the scales, which may have any strides. These orders are the ones that PyTorch asks for."""
        both = (
            Argument("a_scale", "operand", "fp32", Extent("m"), Extent("k", group=BLOCK), row_major=False),
            block_scales_of_b(self.spec),
        )
        return [argument for argument, is_used in zip(both, (self.of_a, self.of_b), strict=True) if is_used]
