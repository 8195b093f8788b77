"""What the families' PyTorch baselines share."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

Tensors = Mapping[str, Any]
Baseline = Callable[[Tensors], Any]


def once_for_each(name: str, make: Baseline) -> Baseline:
    """Remembers what `make` gives for each copy of one argument. A race warms up on them all, so it is not timed."""
    made: dict[int, Any] = {}

    def get(tensors: Tensors) -> Any:
        if (address := tensors[name].data_ptr()) not in made:
            made[address] = make(tensors)
        return made[address]

    return get


def with_weight(label: str, baselines: Mapping[str, Baseline], unpack: Baseline) -> dict[str, Baseline]:
    """A plain GEMM's baselines, on the weight that `unpack` makes of a packed one. `label` begins their names."""
    weight = once_for_each("b", unpack)

    def adapted(run: Baseline) -> Baseline:
        return lambda tensors: run({**tensors, "b": weight(tensors)})

    return {f"{label} {name}": adapted(run) for name, run in baselines.items()}


def static_compiler(torch: Any) -> Callable[[Any], Any]:
    """A torch.compile that gives each shape its own kernels, however many came before."""
    torch.compiler.reset()
    return partial(torch.compile, dynamic=False, fullgraph=True)
