"""Turns a Library's step into the tables that runtime/step.hpp walks."""

import re
from dataclasses import asdict

from cutgen.core.dtypes import DTYPES
from cutgen.export.library import Library
from cutgen.models.step.graph import GIVEN, HEADS, Node, Place, Size, Step

_COLLECTIVES = {"all_reduce": "kAllReduce", "all_gather": "kAllGather"}


def _constant(name: str) -> str:
    return "k" + "".join(word.title() for word in re.findall(r"[a-z0-9]+", name))


def _size(size: Size) -> str:
    return f"{{{size.times}, {_constant(size.variable)}}}" if size.variable else f"{{{size.times}}}"


class _Tables:
    """Collects the distinct lists of arguments. Blocks share one, since it counts weights from the node's first."""

    def __init__(self, library: Library, step: Step) -> None:
        self._operations = {operation.title: index for index, operation in enumerate(library.operations)}
        self._weights = {name: index for index, name in enumerate(step.weights)}
        self._buffers = {name: index for index, name in enumerate(step.buffers)}
        self.bindings: dict[tuple[str, str, tuple[tuple[str, str], ...]], int] = {}

    def _place(self, name: str, place: Place, first_weight: int, block: int) -> tuple[str, str]:
        """Returns a place in C++, and a comment on it."""
        if place.source == "value":
            return f"{{kValue, 0, 0, {{}}, {place.value!r}f}}", name
        if place.source == "weight":
            index = str(self._weights[str(place.name)] - first_weight)
        elif place.source == "buffer":
            index, name = str(self._buffers[str(place.name)]), f"{name}: {str(place.name).partition(':')[0]}"
        else:
            index = _constant(str(place.name)) if place.name in GIVEN else "0"
            assert place.name in (*GIVEN, block)
        strides = ", ".join(map(_size, (place.row_stride, place.col_stride, place.batch_stride)))
        return f"{{{_constant(place.source)}, {index}, {place.offset}, {{{strides}}}}}", name

    def node(self, node: Node) -> dict[str, object]:
        places = node.places.values()
        first_weight = min((self._weights[str(own.name)] for own in places if own.source == "weight"), default=0)
        block = next((own.name for own in places if isinstance(own.name, int)), 0)
        written = tuple(self._place(name, own, first_weight, block) for name, own in node.places.items())
        key = node.operation, ", ".join(map(_size, node.sizes.values())), written
        return {
            "operation": _COLLECTIVES.get(node.operation) or self._operations[node.operation],
            "binding": self.bindings.setdefault(key, len(self.bindings)),
            "first_weight": first_weight,
            "block": block,
            "comment": node.operation if node.block is None else f"block {node.block}: {node.operation}",
        }


def context_of(library: Library) -> dict[str, object] | None:
    """Returns what the templates need of the step, or None if the library has none."""
    if not (step := library.step):
        return None
    tables, sizes = _Tables(library, step), step.dimensions
    return {
        **asdict(sizes),
        "cache_bytes": sizes.kv_heads * sizes.head_dim * DTYPES[sizes.kv_dtype].size,
        "tp": step.model.tp,
        "layout": step.layout,
        "weights": step.weights,
        "buffers": {name: _size(buffer.bytes) for name, buffer in step.buffers.items()},
        "last_rows": list(step.buffers).index(step.last_rows),
        "trunks": {first: list(map(tables.node, nodes)) for first, nodes in step.trunks.items()},
        "heads": {head: list(map(tables.node, step.heads[head])) for head in HEADS},
        "bindings": list(tables.bindings),
    }
