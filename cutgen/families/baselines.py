"""What the families' PyTorch baselines share."""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

Tensors = Mapping[str, Any]  # a call's tensors, and its keyword sizes
Baseline = Callable[[Tensors], Any]


def once_for_each(name: str, make: Baseline) -> Baseline:
    """Caches what `make` returns for each copy of one argument. Timing warms up on every copy, so it is untimed."""
    made: dict[int, Any] = {}

    def get(tensors: Tensors) -> Any:
        if (address := tensors[name].data_ptr()) not in made:
            made[address] = make(tensors)
        return made[address]

    return get


def static_compiler(torch: ModuleType) -> Callable[[Any], Any]:
    """Returns a torch.compile that gives each shape its own kernels, however many came before."""
    torch.compiler.reset()
    return partial(torch.compile, dynamic=False, fullgraph=True)
