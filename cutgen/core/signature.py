"""Describes the ordered arguments of a Spec, from which its C struct, argument checks and test data all come.

It imports nothing of cutgen's, so that an exported package can hold a copy.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Sizes(Protocol):
    def __getitem__(self, name: str, /) -> int: ...


@dataclass(frozen=True)
class Extent:
    """An axis has ceil(size / divisor / group) * times + plus elements. A constant has no size.

    With `less`, it is shorter by another size times a number.
    """

    size: str
    divisor: int = 1  # leaves no remainder
    group: int = 1
    times: int = 1
    plus: int = 0
    less: tuple[str, int] | None = None

    @classmethod
    def fixed(cls, length: int) -> "Extent":
        return cls("", plus=length)

    def of(self, problem: Sizes) -> int:
        quotient = problem[self.size] // self.divisor if self.size else 0
        length = (quotient + self.group - 1) // self.group * self.times + self.plus
        return length - problem[self.less[0]] * self.less[1] if self.less else length

    def __str__(self) -> str:
        if not self.size:
            return str(self.plus)
        text = f"{self.size.upper()}/{self.divisor}" if self.divisor > 1 else self.size.upper()
        text = f"ceil({text}/{self.group})" if self.group > 1 else text
        text = f"{text}*{self.times}" if self.times > 1 else text
        text = f"({text}-{self.less[0].upper()}*{self.less[1]})" if self.less else text
        return f"{text}{self.plus:+}" if self.plus else text


@dataclass(frozen=True)
class Argument:
    """Describes an array of [stack, rows, cols, inner]. Any axis may be absent; the first three have strides."""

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
    is_state: bool = False  # a weight that --constant-b does not cover, as a KV cache is
    is_flat: bool = False  # one value for each row, whose shape has no axis for the columns, even in a batch
    is_aligned: bool = False  # the planner refuses it unless its rows, or its inner axis, start on whole vectors
    default: float | None = None  # of a scalar that may be left out

    @property
    def field(self) -> str:
        """Returns the argument's name in C++. The prefix keeps a user's name from being a keyword or a macro."""
        return f"in_{self.name}" if self.role == "input" else self.prefix + self.name

    @property
    def axes(self) -> tuple[Extent, ...]:
        return tuple(extent for extent in (self.stack, self.rows, self.cols, self.inner) if extent)

    @property
    def is_scalar(self) -> bool:
        """Returns whether the argument is one number that may be passed by value."""
        return not self.axes and self.role != "output"

    @property
    def extents(self) -> str:
        return " x ".join(map(str, self.axes)) or "scalar"

    def shape(self, problem: Sizes) -> tuple[int, int]:
        return self.rows.of(problem) if self.rows else 1, self.cols.of(problem) if self.cols else 1


@dataclass(frozen=True)
class Signature:
    """`keywords` are the sizes that no array shows, which a call gives by name, each with its default.

    A keyword that an array does show has a default of 0, which stands for that array's length.
    """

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
        """Returns the names of the arguments that --constant-b covers."""
        return [own.name for own in self.arguments if (own.role == "weight" and not own.is_state) or own.is_parameter]

    @property
    def output(self) -> Argument:
        return self.outputs[0]

    @property
    def positional(self) -> tuple[Argument, ...]:
        """Returns the arguments that a Python call may give in order: those before the first output."""
        return self.arguments[: self.arguments.index(self.output)]

    def only_adds_sizes(self, argument: Argument) -> bool:
        """Returns whether an argument is held to the sizes that the operands show, and decides only any others."""
        return argument.role in ("input", "output") or (argument.is_flat and argument not in self.positional)

    def full_shape(self, argument: Argument, problem: Sizes) -> tuple[int, ...]:
        """Returns the stack, rows and columns, with 1 for an absent axis, and then any inner axis."""
        stack = argument.stack.of(problem) if argument.stack else 1
        if self.batched and not argument.stack and argument.axes:
            stack = problem["batch"]
        return stack, *argument.shape(problem), *([argument.inner.of(problem)] if argument.inner else [])


class Tensor(NamedTuple):
    """Says where an argument is, with strides in elements. A scalar with no address is `value`."""

    address: int = 0
    row_stride: int = 0
    col_stride: int = 0
    batch_stride: int = 0
    value: float = 0.0
