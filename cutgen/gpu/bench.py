"""Times kernels and their baselines side by side. docs/benchmarks.md explains the method."""

import os
import random
import statistics
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import MachineLacks
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Spec
from cutgen.families import family
from cutgen.families.baselines import Baseline
from cutgen.gpu.device import Device, Graph, Stream, synchronize
from cutgen.gpu.kernel import LoadedKernel
from cutgen.gpu.worker import progress
from cutgen.gpu.workload import Workload
from cutgen.gpu.workload_data import WorkloadData

if TYPE_CHECKING:
    import torch

K = TypeVar("K", bound=Hashable)
Replay = Callable[[], object]
Baselines = Callable[[Spec, ModuleType], Mapping[str, Baseline]]  # as a family's `baselines`; it gets torch

WEIGHT_BYTES = 400_000_000  # several times any L2, so that every launch reads its weights from memory
ROUNDS, WARM_UP = 15, 3
TUNED_SPEED_UP = 100  # over the slowest kernel that a worker's time limit allows for

_GRAPH_SECONDS = 1.5e-3  # long enough that starting a graph is noise
_MAX_LAUNCHES = 128
_USUAL_FLOPS, _USUAL_BANDWIDTH, _LAUNCH_SECONDS = 7e14, 4e12, 2e-6  # of an H200; they only size the graph
_TORCH_SECONDS = 600  # a cold import, or torch.compile


def _torch() -> Any:
    progress("loading PyTorch", extra_seconds=_TORCH_SECONDS)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # choosing a BLAS library prints a notice
    try:
        import torch
    except ImportError:
        raise MachineLacks("PyTorch is not installed (pip install torch).") from None
    if not torch.cuda.is_available():
        raise MachineLacks("the installed PyTorch cannot use this GPU.")
    return torch


def launches_in_graph(data: WorkloadData) -> int:
    """Returns how many launches a timed graph has. It uses each copy of the weights equally often."""
    flops = family(data.spec.family).flops(data.problem)
    guess = max(flops / _USUAL_FLOPS, data.bytes_moved / _USUAL_BANDWIDTH, _LAUNCH_SECONDS)
    wanted = min(int(_GRAPH_SECONDS / guess) + 1, _MAX_LAUNCHES)
    return -(-wanted // data.copies) * data.copies


class Timer(ExitStack):
    """Captures each kernel or baseline as a graph of launches on one Workload, and alternates their replays."""

    def __init__(
        self, device: Device, spec: Spec, problem: Problem, sample_rows: int = 64, stream: Stream | None = None
    ) -> None:
        """Timers that are given one `stream` can alternate each other's replays."""
        super().__init__()
        self._device = device
        self.flops = family(spec.family).flops(problem)
        self.workload = self.enter_context(Workload(spec, problem, WEIGHT_BYTES, sample_rows))
        self.stream = stream or self.enter_context(Stream())
        self.launches = launches_in_graph(self.workload)

    def kernel(self, kernel: LoadedKernel) -> Replay:
        """Captures a kernel in a graph that lasts as long as the Timer, and returns its replay."""
        return self.enter_context(self.capture(kernel)).replay

    def capture(self, kernel: LoadedKernel) -> Graph:
        """Checks a kernel's result, and then captures its launches."""
        self.workload.check(kernel)
        steps = [self.workload.steps(kernel, self.stream.handle, i) for i in range(self.workload.copies)]

        def record() -> None:
            for i in range(self.launches):
                steps[i % len(steps)].run()

        return Graph(self.stream, record)

    def baselines_or_reason(self, wanted: bool, forms: Baselines | None = None) -> tuple[dict[str, Replay], str | None]:
        if not wanted:
            return {}, "it was turned off."
        try:
            return self.baselines(forms), None
        except MachineLacks as error:
            return {}, str(error)
        except RuntimeError as error:  # PyTorch's own failures must not cost the user our time
            return {}, f"PyTorch failed: {str(error).strip().splitlines()[0]}"

    def baselines(self, forms: Baselines | None = None) -> dict[str, Replay]:
        """Captures the family's baselines, or those that `forms` gives in their place."""
        torch, spec = _torch(), self.workload.spec
        workload, arguments = self.workload, self.workload.signature.arguments
        replays: dict[str, Replay] = {}
        with torch.cuda.device(self._device.ordinal), torch.no_grad():
            stream = torch.cuda.ExternalStream(self.stream.handle)
            sizes = {name: workload.problem[name] for name, _ in workload.signature.keywords}
            copies = [
                {a.name: self._as_torch(torch, a, copy) for a in arguments} | sizes for copy in range(workload.copies)
            ]
            for name, baseline in (forms or family(spec.family).baselines)(spec, torch).items():
                self.callback(id, baseline)  # keeps it alive, with any packed weights that its graph reads
                progress(f"preparing {name}", self.flops, _TORCH_SECONDS)
                for tensors in copies:  # compiles, packs weights and allocates outside the capture
                    baseline(tensors)
                synchronize()
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    for i in range(self.launches):
                        baseline(copies[i % len(copies)])
                replays[name] = partial(replay_on, torch, stream, graph)
        return replays

    def _as_torch(self, torch: ModuleType, argument: Argument, copy: int) -> "torch.Tensor":
        tensor = self.workload.tensor(argument, copy)
        if argument.is_scalar:
            return torch.full((), tensor.value, device="cuda")
        buffer, dtype = self.workload.buffers[argument.name], DTYPES[argument.dtype]
        flat = torch.as_tensor(buffer, device="cuda").view(dtype.in_torch(torch))
        shape, strides = self.workload.shape(argument), self.workload.strides(argument)
        whole = flat.as_strided(shape, strides, (tensor.address - buffer.address) // dtype.size)
        if argument.is_flat:
            whole = whole[..., 0]
        elif argument.stack or argument.inner or argument.role == "index":  # these have only their own axes
            return whole[tuple(slice(None) if axis else 0 for axis in (argument.stack, argument.rows, argument.cols))]
        return whole if shape[0] > 1 else whole[0]

    def time(self, replays: Mapping[K, Replay], rounds: int = ROUNDS, warm_up: int = WARM_UP) -> dict[K, float]:
        """Returns each replay's median seconds for one launch."""
        progress("timing", self.flops * self.launches * (warm_up + rounds) * len(replays) // TUNED_SPEED_UP)
        times = alternate(self.stream, replays, rounds, warm_up)
        return {key: seconds / self.launches for key, seconds in times.items()}


def alternate(
    stream: Stream, replays: Mapping[K, Replay], rounds: int = ROUNDS, warm_up: int = WARM_UP
) -> dict[K, float]:
    """Returns each replay's median seconds.

    The card throttles with its recent load, so the order is shuffled every round. The first rounds only warm up.
    """
    shuffler = random.Random(0)
    order = [key for _ in range(warm_up + rounds) for key in shuffler.sample(list(replays), len(replays))]
    seconds = stream.time([replays[key] for key in order])
    timed = list(zip(order, seconds, strict=True))[warm_up * len(replays) :]
    return {key: statistics.median(s for k, s in timed if k == key) for key in replays}


def replay_on(torch: ModuleType, stream: "torch.cuda.Stream", graph: "torch.cuda.CUDAGraph") -> None:
    with torch.cuda.stream(stream):
        graph.replay()
