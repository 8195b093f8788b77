"""The ordered arguments that a Spec implies: the one source of the C struct, argument checks and test data."""

from dataclasses import dataclass
from typing import NamedTuple

from cutgen.spec import Problem


@dataclass(frozen=True)
class Extent:
    """A Problem's size, or a whole fraction of it."""

    size: str
    divisor: int = 1

    def of(self, problem: Problem) -> int:
        return problem[self.size] // self.divisor

    def __str__(self) -> str:
        return self.size.upper() + (f"/{self.divisor}" if self.divisor > 1 else "")


@dataclass(frozen=True)
class Argument:
    """A batch of matrices. A vector lacks one extent, and a scalar both."""

    name: str
    role: str  # operand, weight, output or input (of the epilogue)
    dtype: str
    rows: Extent | None
    cols: Extent | None
    row_major: bool = True
    unread_if_zero: str | None = None  # the scalar that makes this argument optional

    @property
    def field(self) -> str:
        """Its name in C++. The prefix keeps a user's name from being a keyword or a macro."""
        return f"in_{self.name}" if self.role == "input" else self.name

    @property
    def is_scalar(self) -> bool:
        return self.rows is None and self.cols is None

    @property
    def extents(self) -> str:
        return " x ".join(str(extent) for extent in (self.rows, self.cols) if extent) or "scalar"

    def shape(self, problem: Problem) -> tuple[int, int]:
        return self.rows.of(problem) if self.rows else 1, self.cols.of(problem) if self.cols else 1


@dataclass(frozen=True)
class Signature:
    sizes: tuple[str, ...]
    arguments: tuple[Argument, ...]

    @property
    def output(self) -> Argument:
        return next(argument for argument in self.arguments if argument.role == "output")


class Tensor(NamedTuple):
    """Where an argument is, with strides in elements. A scalar with no address is `value`."""

    address: int = 0
    row_stride: int = 0
    col_stride: int = 0
    batch_stride: int = 0
    value: float = 0.0
