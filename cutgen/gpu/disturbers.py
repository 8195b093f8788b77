"""Runs kernels beside or before the one under test, so that its races show as wrong results."""

import struct
from contextlib import ExitStack
from functools import cache

from cutgen.core.arch import HOPPER, smem_limit
from cutgen.gpu.device import Buffer, Device, Stream, synchronize
from cutgen.gpu.kernel import Module, Steps, plain_run
from cutgen.jit.planner import Run
from cutgen.jit.render import render

_NEIGHBOUR_THREADS = 256
_LINE_BYTES, _MOST_LINES = 128, 32  # a line for each lane makes a 32-way bank conflict
_WRITER_BLOCKS, _WRITER_THREADS = 8, 512  # which leaves most SMs free for the successor
_WRITER_DELAY_NS = 300_000  # far longer than the host takes to queue the successor


def ptx(has_pdl: bool) -> str:
    sizes = {"writer_blocks": _WRITER_BLOCKS, "writer_threads": _WRITER_THREADS}
    return render("disturbers.ptx.j2", {"has_pdl": has_pdl, **sizes})


@cache
def _module(device: Device) -> Module:
    module = Module(ptx(device.capability >= HOPPER.capability).encode())
    # An SM changes its split between L1 and shared memory only when idle, which would keep the tested kernel off it.
    module.function("busy_neighbour", _LINE_BYTES * _MOST_LINES, prefers_smem=True)
    return module


class Disturbers(ExitStack):
    """Disturbs what is queued on `stream`. `smem_bytes` is what a block of the tested kernel takes."""

    def __init__(self, device: Device, smem_bytes: int) -> None:
        super().__init__()
        self._device, self._module = device, _module(device)
        self.stream, self._side_stream = (self.enter_context(Stream()).handle for _ in range(2))
        spare = (smem_limit(device.capability) or 0) - smem_bytes - HOPPER.smem_reserved_per_block
        self._lines = 1 << min(max(spare // _LINE_BYTES, 1), _MOST_LINES).bit_length() - 1

    def beside_busy_neighbour(self, steps: Steps, seconds: float) -> None:
        """Runs the steps to their end while another stream's kernel keeps each SM's shared memory busy."""
        params, smem_bytes = struct.pack("II", self._lines - 1, int(seconds * 1e9)), self._lines * _LINE_BYTES
        neighbour = plain_run("busy_neighbour", self._device.sm_count, _NEIGHBOUR_THREADS, smem_bytes, params)
        self._run_after(neighbour, self._side_stream, steps)

    def after_late_writer(self, steps: Steps, target: Buffer, source: Buffer, delay_ns: int = _WRITER_DELAY_NS) -> None:
        """Runs the steps to their end after a kernel that lets them start long before it fills `target`."""
        params = struct.pack("4Q", target.address, source.address, source.size, delay_ns)
        self._run_after(plain_run("late_writer", _WRITER_BLOCKS, _WRITER_THREADS, 0, params), self.stream, steps)

    def _run_after(self, disturber: Run, stream: int, steps: Steps) -> None:
        bound = Steps(self._module, [disturber], 0, stream)
        synchronize()  # these streams do not wait for the default one's uploads
        bound.run()
        steps.run()
        synchronize()
