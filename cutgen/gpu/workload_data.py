"""Draws random arguments of any size, and bounds a sample of their outputs. It needs no GPU."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from cutgen.core import shapes
from cutgen.core.dtypes import DTYPES
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.expected import Expected
from cutgen.families import family
from cutgen.families.base import Case
from cutgen.families.comparison import positions_of, readable
from cutgen.gpu.samples import random_values

# Each argument repeats a pool of random values, so the host knows any element without holding the whole.
# The length is prime, so that no two rows are alike. An index argument is its own pool.
_POOL = 1_000_003
_SCALAR = 0.75
_MAX_COPIES, _COPY_ALIGNMENT = 256, 1024
_MOST_UNREAD = 8  # the copies take about this many times the bytes that they are read for, at most
_REMEMBERED_BOUNDS = 512

# A sweep returns to the same Problems many times, and their references cost more than their timing.
_expected: dict[tuple[Spec, Problem, int, int], list[Expected]] = {}


@lru_cache(maxsize=32)
def _pool(seed: int, argument: Argument, spread: float, length: int) -> np.ndarray:
    return random_values(np.random.default_rng(seed), argument, length, spread)


class WorkloadData:
    """Describes one Problem's packed arguments, with enough copies of the weights to read `weight_bytes`."""

    def __init__(self, spec: Spec, problem: Problem, weight_bytes: int = 0, pool_length: int = _POOL) -> None:
        self.spec, self.problem = spec, problem
        self._family, self._pool_length = family(spec.family), pool_length
        self.signature = self._family.signature(spec)
        self.arguments = {argument.name: argument for argument in self.signature.arguments}
        self.pools, self.copies = self._draw(pool_length), 1
        if weight_bytes and (weights := sum(self.pitch(a) for a in self.signature.arguments if a.role == "weight")):
            read = max(min(weights, self.bytes_moved), weights // _MOST_UNREAD, 1)  # few tokens leave experts unread
            self.copies = min(-(-weight_bytes // read), _MAX_COPIES)

    def expected(self, sample_rows: int) -> list[Expected]:
        if (key := (self.spec, self.problem, sample_rows, self._pool_length)) not in _expected:
            if len(_expected) >= _REMEMBERED_BOUNDS:
                del _expected[next(iter(_expected))]
            _expected[key] = list(self._family.expected(self.spec, self.problem, self.read, sample_rows))
        return _expected[key]

    def _draw(self, most: int) -> dict[str, np.ndarray]:
        pools, indices, case = {}, {}, Case(self.problem)
        for seed, argument in enumerate(self.signature.arguments):
            dtype, count = DTYPES[argument.dtype].numpy, math.prod(self.shape(argument))
            if argument.role == "index":
                pools[argument.name] = np.zeros(count, dtype)
                strides = [stride * dtype.itemsize for stride in self.strides(argument)]
                indices[argument.name] = np.ndarray(self.shape(argument), dtype, pools[argument.name], 0, strides)
            elif argument.role != "output" or argument.updated:
                length = most if argument.role == "weight" else min(max(count, 1), most)
                drawn = self._family.draw(self.spec, case, argument, (length,), np.random.default_rng(seed))
                if drawn is not None:
                    pools[argument.name] = np.broadcast_to(drawn, length).astype(dtype)
                elif argument.axes:
                    pools[argument.name] = _pool(seed, argument, self._family.spread(self.problem), most)
                else:
                    pools[argument.name] = np.full(1, _SCALAR, dtype)
        self._family.arrange(self.spec, case, indices, np.random.default_rng(0))
        return pools

    def shape(self, argument: Argument) -> tuple[int, ...]:
        """Returns an argument's full shape. The whole batch shares a vector along the columns, such as a bias."""
        stack, *rest = self.signature.full_shape(argument, self.problem)
        return stack if argument.rows or argument.stack else 1, *rest

    def strides(self, argument: Argument) -> tuple[int, ...]:
        """Returns the strides of an argument's batch, rows and columns, and then 1 for an inner axis."""
        stack, *rest = shapes.packed_strides(argument, self.shape(argument))
        return stack if argument.rows or argument.stack else 0, *rest

    def size_of(self, argument: Argument) -> int:
        return math.prod(self.shape(argument)) * DTYPES[argument.dtype].size

    def pitch(self, argument: Argument) -> int:
        return -(-self.size_of(argument) // _COPY_ALIGNMENT) * _COPY_ALIGNMENT

    def offsets(self, argument: Argument, index: tuple[Any, ...]) -> Any:
        axes = np.ix_(*positions_of(self.shape(argument), index))
        return sum(axis * stride for axis, stride in zip(axes, self.strides(argument), strict=True))

    def read(self, name: str, /, *index: Any) -> Any:
        """Returns part of what the kernel is given, as a `Reader` does."""
        argument, pool = self.arguments[name], self.pools[name]
        return readable(pool[self.offsets(argument, index) % max(pool.size, 1)], argument.role)

    @property
    def bytes_moved(self) -> int:
        """Returns the fewest bytes that a kernel must move."""
        each_once = sum(self.size_of(a) for a in self.signature.arguments if not a.is_scalar)
        return self._family.bytes_moved(self.spec, self.problem, self.read) or each_once
