"""Puts random arguments of any size on the device, and checks the outputs by sampling."""

import math
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import numpy as np

from cutgen.core import shapes
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import WrongResult
from cutgen.core.signature import Argument, Tensor
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.expected import Expected
from cutgen.families import family
from cutgen.families.base import Case
from cutgen.families.comparison import Accuracy, poison_of, positions_of, readable, unwritten
from cutgen.gpu.device import Buffer, synchronize
from cutgen.gpu.kernel import LoadedKernel, Steps
from cutgen.gpu.samples import compare_part, random_values

# Each argument repeats a pool of random values, so the host knows any element without holding the whole.
# The length is prime, so that no two rows are alike. An index argument is its own pool.
_POOL = 1_000_003
_SCALAR = 0.75
_MAX_COPIES, _COPY_ALIGNMENT = 256, 1024
_DOWNLOAD_BYTES = 64 << 20
_GAP_BYTES = 32 << 10  # worth a second copy from the device
_REMEMBERED_BOUNDS = 512

# A sweep returns to the same Problems many times, and their references cost more than their timing.
_expected: dict[tuple[Spec, Problem, int], list[Expected]] = {}


@lru_cache(maxsize=32)
def _pool(seed: int, argument: Argument, spread: float) -> np.ndarray:
    return random_values(np.random.default_rng(seed), argument, _POOL, spread)


class Workload(ExitStack):
    """Holds one Problem's packed arguments, with enough copies of the weights to fill `weight_bytes`."""

    def __init__(self, spec: Spec, problem: Problem, weight_bytes: int = 0, sample_rows: int = 64) -> None:
        super().__init__()
        self.spec, self.problem = spec, problem
        self._family = family(spec.family)
        self.signature = self._family.signature(spec)
        self._arguments = {argument.name: argument for argument in self.signature.arguments}
        weights = sum(self._pitch(a) for a in self.signature.arguments if a.role == "weight")
        self.copies = min(max(-(-weight_bytes // weights), 1), _MAX_COPIES) if weights else 1
        self.buffers: dict[str, Buffer] = {}
        self._workspace: Buffer | None = None
        self._pools = self._draw()
        with ExitStack() as allocated:
            for argument in self.signature.arguments:
                if not argument.is_scalar:
                    size = self._pitch(argument) * self.copies if argument.role == "weight" else self.size_of(argument)
                    self.buffers[argument.name] = allocated.enter_context(Buffer(size))
                    if argument.name in self._pools and size:
                        self.buffers[argument.name].repeat(self._pools[argument.name])
            if (key := (spec, problem, sample_rows)) not in _expected:
                if len(_expected) >= _REMEMBERED_BOUNDS:
                    del _expected[next(iter(_expected))]
                _expected[key] = list(self._family.expected(spec, problem, self.read, sample_rows))
            self._expected = _expected[key]
            self.enter_context(allocated.pop_all())

    def _draw(self) -> dict[str, np.ndarray]:
        pools, indices, case = {}, {}, Case(self.problem)
        for seed, argument in enumerate(self.signature.arguments):
            dtype, count = DTYPES[argument.dtype].numpy, math.prod(self.shape(argument))
            if argument.role == "index":
                pools[argument.name] = np.zeros(count, dtype)
                strides = [stride * dtype.itemsize for stride in self.strides(argument)]
                indices[argument.name] = np.ndarray(self.shape(argument), dtype, pools[argument.name], 0, strides)
            elif argument.role != "output" or argument.updated:
                length = _POOL if argument.role == "weight" else min(max(count, 1), _POOL)
                drawn = self._family.draw(self.spec, case, argument, (length,), np.random.default_rng(seed))
                if drawn is not None:
                    pools[argument.name] = np.broadcast_to(drawn, length).astype(dtype)
                elif argument.axes:
                    pools[argument.name] = _pool(seed, argument, self._family.spread(self.problem))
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

    def _pitch(self, argument: Argument) -> int:
        return -(-self.size_of(argument) // _COPY_ALIGNMENT) * _COPY_ALIGNMENT

    def _offsets(self, argument: Argument, index: tuple[Any, ...]) -> Any:
        axes = np.ix_(*positions_of(self.shape(argument), index))
        return sum(axis * stride for axis, stride in zip(axes, self.strides(argument), strict=True))

    def read(self, name: str, /, *index: Any) -> Any:
        """Returns part of what the kernel is given, as a `Reader` does."""
        argument, pool = self._arguments[name], self._pools[name]
        return readable(pool[self._offsets(argument, index) % max(pool.size, 1)], argument.role)

    def _fetch(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        """Returns part of an output, in one copy from the device for each run of nearby elements."""
        offsets, dtype = self._offsets(self._arguments[name], index), DTYPES[self._arguments[name].dtype].numpy
        wanted, places = np.unique(offsets, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) * dtype.itemsize > _GAP_BYTES) + 1)
        pieces = [np.empty(0, dtype)]
        for run in runs if wanted.size else ():
            line = self.buffers[name].download(int(run[0]) * dtype.itemsize, int(run[-1] - run[0] + 1) * dtype.itemsize)
            pieces.append(line.view(dtype)[run - run[0]])
        return np.concatenate(pieces)[places].reshape(offsets.shape)

    def _read_after(self, name: str, /, *index: Any) -> Any:
        is_output = self._arguments[name].role == "output"
        return readable(self._fetch(name, index), "output") if is_output else self.read(name, *index)

    @property
    def bytes_moved(self) -> int:
        """Returns the fewest bytes that a kernel must move."""
        each_once = sum(self.size_of(a) for a in self.signature.arguments if not a.is_scalar)
        return self._family.bytes_moved(self.spec, self.problem, self.read) or each_once

    def tensors(self, copy: int = 0) -> list[Tensor]:
        return [self.tensor(argument, copy) for argument in self.signature.arguments]

    def tensor(self, argument: Argument, copy: int) -> Tensor:
        if argument.is_scalar:
            return Tensor(value=float(self._pools[argument.name][0]))
        offset = copy % self.copies * self._pitch(argument) if argument.role == "weight" else 0
        batch, row, col = self.strides(argument)[:3]
        return Tensor(self.buffers[argument.name].address + offset, row, col, batch)

    def steps(self, kernel: LoadedKernel, stream: int, copy: int = 0) -> Steps:
        """Returns a kernel's steps. Kernels share one workspace, so only one stream may run them."""
        needed = kernel.plan(self.problem, self.tensors(copy)).workspace_bytes
        if self._workspace is None or self._workspace.size < needed:
            self._workspace = self.enter_context(Buffer(needed))
        workspace = self._workspace.address, self._workspace.size
        return kernel.bind(kernel.plan(self.problem, self.tensors(copy), workspace), workspace[0], stream)

    def check(self, kernel: LoadedKernel) -> Accuracy:
        """Runs the kernel, and compares a sample of its outputs with the reference."""
        for output in self.signature.outputs:
            if output.updated:
                self.buffers[output.name].repeat(self._pools[output.name])
            else:
                self.buffers[output.name].fill(poison_of(DTYPES[output.dtype].numpy)[0])
        self.steps(kernel, 0).run()
        synchronize()
        results, where = [], f"{self._family.describe(self.problem)}, sampled"
        for part in self._expected:
            positions = positions_of(self.shape(self._arguments[part.name]), part.index)
            values = self._fetch(part.name, part.index)
            results.append(compare_part(self.signature, part, values, positions, self._read_after, where))
        return Accuracy.worst_of(results)

    def check_all_written(self) -> None:
        """Looks through the whole of each output, after `check`, for an element that still holds poison."""
        for output in self.signature.outputs:
            buffer, dtype = self.buffers[output.name], DTYPES[output.dtype].numpy
            for offset in range(0, buffer.size, _DOWNLOAD_BYTES):
                missed = unwritten(buffer.download(offset, min(_DOWNLOAD_BYTES, buffer.size - offset)).view(dtype))
                if missed.any():
                    what = "output" if output.name == "out" else output.name
                    index = offset // dtype.itemsize + int(missed.argmax())
                    where = self._family.describe(self.problem)
                    raise WrongResult(f"{where}: {what} element {index:,} was never written.")
