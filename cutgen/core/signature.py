"""The ordered arguments that a Spec implies: the one source of the C struct, argument checks and test data.

It imports nothing of cutgen's, so that an exported package can hold a copy.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Sizes(Protocol):
    def __getitem__(self, name: str, /) -> int: ...


@dataclass(frozen=True)
class Extent:
    """ceil(size / divisor / group) * times + plus, where the divisor leaves nothing over. A constant has no size."""

    size: str
    divisor: int = 1
    group: int = 1
    times: int = 1
    plus: int = 0

    @classmethod
    def fixed(cls, length: int) -> "Extent":
        return cls("", plus=length)

    def of(self, problem: Sizes) -> int:
        whole = problem[self.size] // self.divisor if self.size else 0
        return (whole + self.group - 1) // self.group * self.times + self.plus

    def __str__(self) -> str:
        if not self.size:
            return str(self.plus)
        text = self.size.upper() + f"/{self.divisor}" * (self.divisor > 1)
        text = f"ceil({text}/{self.group})" if self.group > 1 else text
        return text + f"*{self.times}" * (self.times > 1) + f"+{self.plus}" * bool(self.plus)


@dataclass(frozen=True)
class Argument:
    """An array of [stack, rows, cols, inner], any of which may be absent. The first three have strides of their own."""

    name: str
    role: str  # operand, weight, index (integers that steer the kernel), output, or input (of the epilogue)
    dtype: str
    rows: Extent | None
    cols: Extent | None
    row_major: bool = True
    unread_if_zero: str | None = None  # the scalar that makes this argument optional
    stack: Extent | None = None  # in a batched Signature, the batch takes its place
    inner: Extent | None = None
    updated: bool = False  # an output that is also read, so the caller must give it
    prefix: str = ""  # of its field, where it is no input and the user chose its name
    has_padding: bool = False  # an output whose rows outside the offsets are not written
    is_parameter: bool = False  # an input that --constant-b covers, as it does every weight

    @property
    def field(self) -> str:
        """Its name in C++. The prefix keeps a user's name from being a keyword or a macro."""
        return f"in_{self.name}" if self.role == "input" else self.prefix + self.name

    @property
    def axes(self) -> tuple[Extent, ...]:
        return tuple(extent for extent in (self.stack, self.rows, self.cols, self.inner) if extent)

    @property
    def is_scalar(self) -> bool:
        """Whether it is one number that may be passed by value."""
        return not self.axes and self.role != "output"

    @property
    def extents(self) -> str:
        return " x ".join(map(str, self.axes)) or "scalar"

    def shape(self, problem: Sizes) -> tuple[int, int]:
        return self.rows.of(problem) if self.rows else 1, self.cols.of(problem) if self.cols else 1


@dataclass(frozen=True)
class Signature:
    """`keywords` are the sizes that no array shows, which a call gives by name, each with its default."""

    sizes: tuple[str, ...]
    arguments: tuple[Argument, ...]
    batched: bool = True
    keywords: tuple[tuple[str, int | None], ...] = ()
    packed_by: str = ""  # the function that makes its packed weight, for a caller who passed a plain one

    @property
    def outputs(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if argument.role == "output")

    @property
    def constants(self) -> list[str]:
        """The names of the arguments that --constant-b covers."""
        return [argument.name for argument in self.arguments if argument.role == "weight" or argument.is_parameter]

    @property
    def output(self) -> Argument:
        return self.outputs[0]

    @property
    def positional(self) -> tuple[Argument, ...]:
        """Those that a Python call may give in order: all that come before the first output."""
        return self.arguments[: self.arguments.index(self.output)]

    def full_shape(self, argument: Argument, problem: Sizes) -> tuple[int, ...]:
        """Stack, rows and columns, with 1 for an absent axis; then the inner axis, if there is one."""
        stack = argument.stack.of(problem) if argument.stack else 1
        if self.batched and not argument.stack and argument.axes:
            stack = problem["batch"]
        return stack, *argument.shape(problem), *([argument.inner.of(problem)] if argument.inner else [])


class Tensor(NamedTuple):
    """Where an argument is, with strides in elements. A scalar with no address is `value`."""

    address: int = 0
    row_stride: int = 0
    col_stride: int = 0
    batch_stride: int = 0
    value: float = 0.0
