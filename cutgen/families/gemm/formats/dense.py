"""A weight that is a plain matrix, which is also the base of every other format; and one with block scales."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from numpy.random import Generator

from cutgen.core.dtypes import DTYPES
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.expected import Reader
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
    DECODER: ClassVar[str] = ""  # Hopper's mainloop for a weight that goes through registers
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
    def group_size(self) -> int | None:
        """Returns the length of K that shares a scale, where scales change along K."""
        return None

    @property
    def group_entries(self) -> tuple[int, ...]:
        """Returns the bytes of a scale, and of any zero point, for a weight that is decoded in registers."""
        return ()

    @property
    def has_zero_points(self) -> bool:
        return len(self.group_entries) > 1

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
    def group_size(self) -> int:
        return BLOCK

    def later_arguments(self) -> list[Argument]:
        """Returns the scales, which may have any strides. These orders are the ones that PyTorch asks for."""
        depth = Extent("k", group=BLOCK)
        both = (
            Argument("a_scale", "operand", "fp32", Extent("m"), depth, row_major=False),
            Argument("b_scale", "weight", "fp32", depth, Extent("n", group=BLOCK), row_major=False),
        )
        return [argument for argument, is_used in zip(both, (self.of_a, self.of_b), strict=True) if is_used]
