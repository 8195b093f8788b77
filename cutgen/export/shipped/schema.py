"""Describes what a library's operations take."""

from typing import NamedTuple

from .signature import Signature


class Argument(NamedTuple):
    """Describes a plain GEMM's argument. `axes` is such as mk for a matrix, n for a vector, or empty for a scalar."""

    name: str
    dtype: str
    axes: str
    halved: bool  # N counts gate and up, and this argument is as wide as one of them
    row_major: bool
    unread_if_zero: str | None


class Operation(NamedTuple):
    """Describes an operation. `size` is the N and K that it was tuned for. The types in `signature` have PyTorch's
    names.

    `arguments` are what a patch goes by: x, the weight, the output, and then the inputs. Only a plain GEMM has them.
    """

    name: str
    epilogue: str
    gating: str
    size: tuple[int, int] | None
    arguments: tuple[Argument, ...]
    signature: Signature | None = None
