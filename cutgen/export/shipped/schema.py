"""Describes what a library's operations take."""

from typing import NamedTuple

from .signature import Signature


class Operation(NamedTuple):
    """Describes an operation. The types in `signature` have PyTorch's names."""

    name: str
    epilogue: str
    gating: str
    size: tuple[int, int] | None  # the N and K that it was tuned for
    is_plain: bool  # it is a plain GEMM, whose arguments are x, the weight, the output and then the inputs
    signature: Signature
