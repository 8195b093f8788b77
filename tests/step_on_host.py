"""Runs a model's step on the CPU: each node is its kernel's reference, on the very bytes and strides that C gets."""

from pathlib import Path

import numpy as np

from cutgen import models
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Problem
from cutgen.epilogue.bounds import rounded
from cutgen.families import family
from cutgen.families.comparison import POISON, positions_of, readable
from cutgen.models.packing import as_bytes, unpacked
from cutgen.models.step import step_of
from cutgen.models.step.graph import COLLECTIVES
from cutgen.models.step.recorder import spec_of


def poison(size):
    return np.full(size, POISON, np.uint8)


class Rank:
    """One GPU's weights and cache."""

    def __init__(self, step, weights, pages, page_size):
        sizes = step.dimensions
        self.step, self.pages, self.page_size = step, pages, page_size
        self.memory = {("weight", name): as_bytes(array) for name, array in weights.items()}
        cache = pages * page_size * sizes.kv_heads * sizes.head_dim * DTYPES[sizes.kv_dtype].size
        self.memory |= {
            (side, block): poison(cache) for side in ("k_cache", "v_cache") for block in range(sizes.blocks)
        }

    def begin(self, given, out_bytes):
        sizes, sequences = self.step.dimensions, len(given["lengths"])
        token = sizes.kv_heads * sizes.head_dim
        self.variables = {
            "tokens": len(given["token_ids"]),
            "sequences": sequences,
            "rows": len(given["row_ids"]) if "row_ids" in given else sequences,
            "pages": self.pages,
            "page_size": self.page_size,
            **dict.fromkeys(("max_pages", "table_stride"), given["table"].shape[1]),
            "page_stride": self.page_size * token,
            "token_stride": token,
            "head_stride": sizes.head_dim,
        }
        memory = self.memory
        memory |= {("buffer", name): poison(own.bytes.of(self.variables)) for name, own in self.step.buffers.items()}
        memory |= {
            ("block_output", block): poison(2 * self.variables["tokens"] * sizes.hidden)
            for block in range(sizes.blocks)
        }
        memory["given", "row_ids"] = memory["buffer", self.step.last_rows]
        memory |= {("given", name): as_bytes(array) for name, array in given.items()}
        memory["given", "out"] = poison(out_bytes)

    def run(self, node):
        spec = spec_of(self.step.calls[node.operation].options)
        kind, sizes = family(spec.family), {name: size.of(self.variables) for name, size in node.sizes.items()}
        signature, problem = kind.signature(spec), Problem.of(**{"n": 1, "batch": 1, **sizes})
        if spec.family == "grouped":
            problem = kind.problem_of({"shape": (sizes["m"], sizes["n"], sizes["k"]), **sizes}, spec)
            problem = Problem.of(**problem.to_json() | sizes)  # a map may name more experts than the GPU has
        arguments, views = {own.name: own for own in signature.arguments}, {}
        for name, place in node.places.items():
            shape, dtype = signature.full_shape(arguments[name], problem), DTYPES[arguments[name].dtype].numpy
            if place.source == "value":
                views[name] = np.full(shape, place.value, np.float32)
                continue
            strides = [size.of(self.variables) for size in (place.batch_stride, place.row_stride, place.col_stride)]
            strides = [stride * dtype.itemsize for stride in [*strides, 1][: len(shape)]]
            views[name] = np.ndarray(shape, dtype, self.memory[place.source, place.name], place.offset, strides)
        before = {name: view.copy() if arguments[name].role != "weight" else view for name, view in views.items()}

        def reader(arrays):
            def read(name, *index):
                return readable(arrays[name][np.ix_(*positions_of(arrays[name].shape, index))], arguments[name].role)

            return read

        parts, after = list(kind.expected(spec, problem, reader(before), None)), reader(views)
        for part in sorted(parts, key=lambda part: part.scales is not None):  # a scale comes before what it divides
            view, value = views[part.name], (part.bounds(after) if callable(part.bounds) else part.bounds).value
            value = value / part.scales(after) if part.scales else value
            stored = value if view.dtype in (np.int32, np.int64) else rounded(value, view.dtype)
            view[np.ix_(*positions_of(view.shape, part.index))] = stored

    def part(self, node, name, dtype, times=1):
        place = node.places[name]
        return self.memory[place.source, place.name].view(dtype)[: times * node.sizes["count"].of(self.variables)]


class HostStep:
    """Runs every GPU's shard in turn, node by node, and plays the engine's collectives between them."""

    def __init__(self, step, shards, pages=16, page_size=16):
        shards = dict(shards)
        self.step, self.dtype = step, DTYPES[step.dimensions.dtype].numpy
        self.ranks = [
            Rank(step, {name: own[rank] for name, own in shards.items()}, pages, page_size)
            for rank in range(step.model.tp)
        ]

    def __call__(self, head="logits", **given):
        sizes, tokens = self.step.dimensions, len(given["token_ids"])
        rows = tokens if head == "hidden" else len(given.get("row_ids", given["lengths"]))
        dtype, width = {"logits": (self.dtype, sizes.logits), "hidden": (self.dtype, sizes.hidden)}.get(
            head, (np.dtype(np.int32), 1)
        )
        for rank in self.ranks:
            rank.begin(given, rows * width * dtype.itemsize)
        for node in self.step.nodes(tokens, head):
            if node.operation not in COLLECTIVES:
                for rank in self.ranks:
                    rank.run(node)
                continue
            parts = [rank.part(node, "from", self.dtype).astype(np.float32) for rank in self.ranks]
            result = sum(parts) if node.operation == "all_reduce" else np.concatenate(parts)
            for rank in self.ranks:
                rank.part(node, "to", self.dtype, len(result) // len(parts[0]))[...] = result
        first, *others = (rank.memory["given", "out"] for rank in self.ranks)
        assert all(np.array_equal(first, other) for other in others)
        return first.view(dtype).reshape(rows, width)[:, : sizes.vocabulary if head == "logits" else None]

    def block_output(self, block):
        return self.ranks[0].memory["block_output", block].view(self.dtype).reshape(-1, self.step.dimensions.hidden)


def packed_step(cli, *flags, kv_dtype=None, **paging):
    """Packs the checkpoint in `model`, and opens the packed folder as an export does."""
    status, text = cli("pack", "model", "-o", "packed", *flags)
    assert status == 0, text
    step = step_of(models.plan("packed", kv_dtype=kv_dtype))
    return HostStep(step, unpacked(Path("packed"), step, range(step.model.tp)), **paging)
