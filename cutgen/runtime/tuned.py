"""Makes each layer of a tuned model one callable that dispatches on M."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cutgen.core.errors import Refused, quoted, suggest
from cutgen.core.spec import Spec
from cutgen.families import family
from cutgen.families.pipeline import open_artifact
from cutgen.jit.artifact import Artifact
from cutgen.runtime.kernel import Kernel
from cutgen.store.dispatch import KERNELS, Dispatch, Route, Row


class NoSuchLayer(Refused, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes


class TunedLayer:
    """Is called like a Kernel. It was tuned for `n`, `k` and `sizes`; other sizes are right, but may be slower."""

    def __init__(self, name: str, route: Route, artifacts: Mapping[str, Artifact], constant_b: bool) -> None:
        self.name, self.n, self.k, self.sizes, self._route = name, route.n, route.k, route.sizes, route
        self._artifacts, self._constant_b = artifacts, route.constant_b or constant_b
        self._kernels = list(map(self.kernel_of, route.rows))
        self._positional = [argument.name for argument in family(self.spec.family).signature(self.spec).positional]

    @property
    def spec(self) -> Spec:
        return self._kernels[0].spec

    def __repr__(self) -> str:
        return f"<cutgen.TunedLayer {self.name}: {self.n}x{self.k}, {self.spec.epilogue}>"

    def kernel_of(self, row: Row) -> Kernel:
        artifact = self._artifacts[row.kernel]
        kernel = Kernel(replace(artifact, recipe=replace(artifact.recipe, problem=None)))
        launch: dict[str, Any] = {key: "auto" if own is None else own for key, own in vars(row.launch).items()}
        return kernel.with_options(**launch).promising(self._constant_b)

    def kernel_for(self, m: int) -> Kernel:
        return self._kernels[self._route.index(m)]

    def _m_of(self, given: Mapping[str, Any]) -> int:
        def shape(name: str) -> tuple[int, ...]:
            return tuple(getattr(given.get(name), "shape", ()))

        if self.spec.family == "attention":
            return -(-math.prod(shape("q")[:1]) // max(math.prod(shape("q_offsets")) - 1, 1))
        rows = math.prod(shape("ids") if self._positional[1:] == ["ids"] else shape(self._positional[0])[:-1])
        return rows // self.sizes.get("batch", 1)  # a table that was tuned for a batch counts one matrix's rows

    def __call__(self, *operands: Any, out: Any = None, stream: Any = None, **inputs: Any) -> Any:
        """Launches the kernel for this M, which counts every row over the batch too; or each sequence's queries."""
        m = self._m_of(dict(zip(self._positional, operands, strict=False)) | inputs)
        return self.kernel_for(m)(*operands, out=out, stream=stream, **inputs)


class Tuned(Mapping[str, TunedLayer]):
    """Maps names to tuned layers. `not_tuned` names the model's other layers, with the reasons."""

    def __init__(self, table: Dispatch, artifacts: Mapping[str, Artifact], constant_b: bool = False) -> None:
        self.card, self.not_tuned = table.card, table.not_tuned
        self._layers = {name: TunedLayer(name, route, artifacts, constant_b) for name, route in table.layers.items()}

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, constant_b: bool = False) -> "Tuned":
        """Opens a tuned folder. `constant_b` promises that no kernel still in flight writes a weight."""
        table = Dispatch.open(Path(folder))
        return cls(table, {name: open_artifact(Path(folder, KERNELS, name)) for name in table.kernels}, constant_b)

    def __getitem__(self, name: str) -> TunedLayer:
        if name in self._layers:
            return self._layers[name]
        if name in self.not_tuned:
            raise NoSuchLayer(f"{name} was not tuned: {self.not_tuned[name]}")
        raise NoSuchLayer(f"there is no layer {quoted(name)}. {suggest(str(name), self._layers)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        return f"<cutgen.Tuned for {self.card}: {', '.join(self)}>"
