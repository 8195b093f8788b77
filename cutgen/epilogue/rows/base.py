"""What a row step adds to a Step: its sizes, the widths that it takes, and its test data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument
from cutgen.epilogue.bounds import Array, Bounds
from cutgen.epilogue.steps import Step

if TYPE_CHECKING:
    from torch import Tensor

WIDEST_WHOLE_ROW = 8192  # a block of the norm kernel has 1024 threads, each with 8 columns

_BEYOND = 1e300  # than any finite fp32


@dataclass(frozen=True)
class RowStep(Step):
    """A GEMM whose threads cannot see enough columns hands these to the norm kernel, in a second launch."""

    PLACE = 0
    SIZES: ClassVar[tuple[str, ...]] = ()  # that it adds to a Signature
    NEEDS_WHOLE_ROWS: ClassVar[bool] = False
    MERGES: ClassVar[bool] = False  # a further launch joins what each span leaves
    INSTRUCTIONS: ClassVar[int] = 4  # for each value; or as many as would take as long as its latency
    ROOM: ClassVar[int] = 0  # the inputs whose place it takes among a launch's parameters
    USUAL_WIDTH: ClassVar[int] = 4096

    @property
    def keywords(self) -> Mapping[str, int | None]:
        """Returns the sizes that a call gives by name, with their defaults."""
        return {}

    @property
    def sums(self) -> bool:
        """Returns whether it adds along the row, in an order that depends on the kernel."""
        return False

    def sizes_for(self, given: Mapping[str, int]) -> dict[str, int]:
        """Returns values of SIZES that suit a problem. `given` has its m, n and batch, and any options about them."""
        return {}

    def nearest_width(self, n: int) -> int:
        """Returns an N that the step takes and that tests it well, near a given one."""
        return n

    def why_not(self, sizes: Mapping[str, int]) -> str | None:
        """Returns why the planner would refuse these sizes."""
        return None

    def draw(self, name: str, shape: Shape, rng: Generator) -> ArrayLike | None:
        """Returns random values for one of its inputs, or None for the usual ones."""
        return None

    def arrange(self, arrays: Mapping[str, Array], sizes: Mapping[str, int], is_wild: bool, rng: Generator) -> None:
        """Fills its index arguments. If `is_wild`, some are out of range."""


def for_each_row(name: str, role: str, dtype: str, out: Argument) -> Argument:
    return Argument(name, role, dtype, out.rows, None, is_flat=True)


def scalar(name: str, default: float | None = None) -> Argument:
    return Argument(name, "input", "fp32", None, None, default=default)


def scatter_wild(indices: Array, count: int, rng: Generator) -> None:
    """Replaces about a third of the indices with ones outside `count`. Some wrap into it if cut to 32 bits."""
    limits = np.iinfo(indices.dtype)
    wild = [-1, -2, count, count + 1, limits.min, limits.max, *([2**32, 1 - 2**32] if limits.bits > 32 else [])]
    indices[...] = np.where(rng.random(indices.shape) < 1 / 3, rng.choice(wild, indices.shape), indices)


def rows_in_torch(table: "Tensor", ids: "Tensor") -> "Tensor":
    """Returns the rows that ids pick from a table, or from each of a batch of them. An id outside it picks zeros."""
    inside = ids.clamp(0, table.shape[-2] - 1)
    rows = table[inside] if table.dim() == 2 else table.take_along_dim(inside.long()[..., None], -2)
    return rows.where((inside == ids)[..., None], 0)


def ranks_of(values: Bounds) -> tuple[Array, Array, Array]:
    """Returns the value, the least and the most, as numbers in the order of key_of: NaN is above infinity."""
    value, low, high = (np.nan_to_num(end, nan=2 * _BEYOND, posinf=_BEYOND, neginf=-_BEYOND) for end in values.ends)
    return value, low, np.where(values.may_be_nan, 2 * _BEYOND, high)


def may_win(most: Array, column: Array, rivals: Array, columns: Array) -> Array:
    """Returns whether a value of up to `most` can beat every rival's least. A tie goes to the lowest column."""
    loses: Array = np.where(columns < column, rivals >= most, (rivals > most) & (columns != column))
    return np.asarray(~loses.any(-1, keepdims=True))


def log_sum_exp(values: Array) -> Array:
    with np.errstate(all="ignore"):
        most = values.max(-1, keepdims=True)
        shift = np.where(np.isfinite(most), most, 0)
        return np.asarray(shift + np.log(np.exp(values - shift).sum(-1, keepdims=True)))
