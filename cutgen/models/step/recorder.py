"""Records a step's nodes, binding arrays to each operation's Signature. It knows nothing of transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import parse_options
from cutgen.core.shapes import packed_strides
from cutgen.core.signature import Argument, Signature
from cutgen.core.spec import Spec
from cutgen.families import checking, family, family_for
from cutgen.models.call import Call
from cutgen.models.layer import Names
from cutgen.models.step.graph import Buffer, Node, Place, Size, Step, Weight


@dataclass(frozen=True)
class Rows:
    """Is a matrix that starts at `first` of the `pitch` columns of a buffer or of a given array."""

    source: str
    name: str | int
    dtype: str
    width: int
    count: str  # the variable that counts its rows
    pitch: int
    first: int = 0
    by_columns: bool = False

    def columns(self, first: int, width: int) -> "Rows":
        return replace(self, first=self.first + first, width=width)

    def place(self, argument: Argument) -> Place:
        assert self.dtype == argument.dtype, f"{argument.name} is {argument.dtype}, and {self.name} is {self.dtype}"
        row, col = Size(self.pitch), Size(argument.inner.plus if argument.inner else 1)
        if self.by_columns:
            row, col = Size(1), Size(1, self.count)
        strides = row if argument.rows else Size(0), col if argument.cols else Size(0)
        return Place(self.source, self.name, self.first * DTYPES[self.dtype].size, *strides)


Binding = Rows | Place | str | float  # a string names a weight


def spec_of(options: Mapping[str, Any]) -> Spec:
    parsed = parse_options({**options, "arch": HOPPER.name})
    return family_for(parsed).make_spec(parsed)


def signature_of(options: Mapping[str, Any]) -> Signature:
    spec = spec_of(options)
    return family(spec.family).signature(spec)


def stored_as(argument: Argument, sizes: Mapping[str, int]) -> Weight:
    """Returns an argument's contiguous array, whose last axis has a stride of 1."""
    shape = [extent.of(sizes) for extent in argument.axes]
    if argument.rows and argument.cols and not argument.row_major:
        shape[-2:] = shape[:-3:-1]
    return Weight(argument.dtype, tuple(shape))


class Recorder:
    """Adds nodes to `nodes`, and whatever they use to the step. `layers` are operations that have names already."""

    def __init__(self, step: Step, layers: list[Call]) -> None:
        self.step, self.nodes = step, list[Node]()
        self.block: int | None = None
        self._names = Names(layer.name for layer in layers)
        self._layers = {layer.name: layer for layer in layers}
        self._known: dict[str, tuple[str, Signature]] = {}

    def buffer(self, name: str, dtype: str, width: int, count: str = "tokens", by_columns: bool = False) -> Rows:
        """Returns the buffer of this name, type and size, which every block shares."""
        name = f"{name}:{dtype}:{count}x{width}"
        self.step.buffers.setdefault(name, Buffer(dtype, width, count))
        return Rows("buffer", name, dtype, width, count, width, by_columns=by_columns)

    def _operation(self, call: Call) -> tuple[str, Signature]:
        """Returns the name and Signature of the step's operation that computes this, which is added if it is new."""
        key = repr((call.name, sorted(call.options.items()), call.n, call.k, call.sizes))
        if key not in self._known:
            layer = self._layers.get(call.name)
            if layer and spec_of(layer.options) == spec_of(call.options):
                call = layer
            else:
                if self.step.model.batch_invariant and "batch_invariant" in family(call.family).TAKES:
                    call = replace(call, options={**call.options, "batch_invariant": True})
                call = replace(call, name=self._names.take(call.name), is_layer=False)
                if problems := checking.check({**call.options, **call.cases(1)[0], "arch": HOPPER.name}).problems:
                    raise Refused(f"no kernel runs its {call.name}: {problems[0].message}")
            self.step.calls[call.name] = call
            self._known[key] = call.name, signature_of(call.options)
        return self._known[key]

    def _place(self, argument: Argument, binding: Binding, sizes: Mapping[str, Size]) -> Place:
        if isinstance(binding, Place):
            return binding
        if isinstance(binding, Rows):
            return binding.place(argument)
        if not isinstance(binding, str):
            return Place("value", value=float(binding))
        fixed = {name: size.times for name, size in sizes.items() if not size.variable}
        assert self.step.weights[binding] == stored_as(argument, fixed), f"{binding} is not as {argument.name} must be"
        shape = tuple(extent.of(fixed) for extent in argument.axes)
        own = iter(packed_strides(argument, shape))
        stack, rows, cols = (Size(next(own) if axis else 0) for axis in (argument.stack, argument.rows, argument.cols))
        return Place("weight", binding, 0, rows, cols, stack)

    def run(self, call: Call, sizes: Mapping[str, int | str], bindings: Mapping[str, Binding]) -> None:
        """Adds a node. Each size is a number or a variable, and the call's own are implied."""
        name, signature = self._operation(call)
        given = {"n": call.n, "k": call.k, "batch": 1, **call.sizes, **sizes}
        known = {size: Size(1, own) if isinstance(own, str) else Size(own) for size, own in given.items()}
        places = {own.name: self._place(own, bindings[own.name], known) for own in signature.arguments}
        assert places.keys() == bindings.keys(), f"{name} does not take {bindings.keys() - places.keys()}"
        self.nodes.append(Node(name, {size: known[size] for size in signature.sizes}, places, self.block))

    def collective(self, name: str, source: Rows, target: Rows) -> None:
        """Adds a call of the engine's own function on all of `source`."""
        places = {"from": Place(source.source, source.name), "to": Place(target.source, target.name)}
        self.nodes.append(Node(name, {"count": Size(source.width, source.count)}, places, self.block))
