"""Puts random arguments of any size on the device, and checks the outputs by sampling."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import WrongResult
from cutgen.core.signature import Argument, Tensor
from cutgen.core.spec import Problem, Spec
from cutgen.families.comparison import Accuracy, poison_of, positions_of, readable, unwritten
from cutgen.gpu.device import Buffer, synchronize
from cutgen.gpu.kernel import LoadedKernel, Steps
from cutgen.gpu.samples import compare_part
from cutgen.gpu.workload_data import WorkloadData

_DOWNLOAD_BYTES = 64 << 20
_GAP_BYTES = 32 << 10  # worth a second copy from the device


class Workload(WorkloadData, ExitStack):
    """Holds one Problem's packed arguments on the device."""

    def __init__(self, spec: Spec, problem: Problem, weight_bytes: int = 0, sample_rows: int = 64) -> None:
        ExitStack.__init__(self)
        WorkloadData.__init__(self, spec, problem, weight_bytes)
        self.buffers: dict[str, Buffer] = {}
        self._workspace: Buffer | None = None
        with ExitStack() as allocated:
            for argument in self.signature.arguments:
                if not argument.is_scalar:
                    size = self.pitch(argument) * self.copies if argument.role == "weight" else self.size_of(argument)
                    self.buffers[argument.name] = allocated.enter_context(Buffer(size))
                    if argument.name in self.pools and size:
                        self.buffers[argument.name].repeat(self.pools[argument.name])
            self._expected = self.expected(sample_rows)
            self.enter_context(allocated.pop_all())

    def _fetch(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        """Returns part of an output, in one copy from the device for each run of nearby elements."""
        offsets, dtype = self.offsets(self.arguments[name], index), DTYPES[self.arguments[name].dtype].numpy
        wanted, places = np.unique(offsets, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) * dtype.itemsize > _GAP_BYTES) + 1)
        pieces = [np.empty(0, dtype)]
        for run in runs if wanted.size else ():
            line = self.buffers[name].download(int(run[0]) * dtype.itemsize, int(run[-1] - run[0] + 1) * dtype.itemsize)
            pieces.append(line.view(dtype)[run - run[0]])
        return np.concatenate(pieces)[places].reshape(offsets.shape)

    def _read_after(self, name: str, /, *index: Any) -> Any:
        is_output = self.arguments[name].role == "output"
        return readable(self._fetch(name, index), "output") if is_output else self.read(name, *index)

    def tensors(self, copy: int = 0) -> list[Tensor]:
        return [self.tensor(argument, copy) for argument in self.signature.arguments]

    def tensor(self, argument: Argument, copy: int) -> Tensor:
        if argument.is_scalar:
            return Tensor(value=float(self.pools[argument.name][0]))
        offset = copy % self.copies * self.pitch(argument) if argument.role == "weight" else 0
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
                self.buffers[output.name].repeat(self.pools[output.name])
            else:
                self.buffers[output.name].fill(poison_of(DTYPES[output.dtype].numpy)[0])
        self.steps(kernel, 0).run()
        synchronize()
        results, where = [], f"{self._family.describe(self.problem)}, sampled"
        for part in self._expected:
            positions = positions_of(self.shape(self.arguments[part.name]), part.index)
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
