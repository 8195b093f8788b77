"""Times a step's first blocks with other kernels for one of their operations. It runs in a GPU worker."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import MachineLacks, Refused
from cutgen.core.signature import Tensor
from cutgen.core.spec import Problem
from cutgen.gpu import trials
from cutgen.gpu.bench import WEIGHT_BYTES, alternate
from cutgen.gpu.device import Buffer, Graph, Stream, get_device, synchronize
from cutgen.gpu.kernel import ANY_WORKSPACE, LoadedKernel, Steps
from cutgen.gpu.worker import progress
from cutgen.jit.artifact import Artifact
from cutgen.models.step.graph import COLLECTIVES, Node, Place, Step
from cutgen.models.step.random import pattern, patterns

_LEAST_BLOCKS, _MOST_BLOCKS = 2, 8
_CONTEXT, _PAGE = 512, 16
_REPEATS, _ROUNDS = 2, 7  # of the blocks in a replay, and of the replays


def first_blocks(step: Step) -> Step:
    """Returns the step without its heads, cut to enough blocks that their weights are several times the L2."""
    block_bytes = sum(weight.bytes for weight in step.weights.values()) // step.dimensions.blocks
    blocks = min(max(8 * WEIGHT_BYTES // block_bytes, _LEAST_BLOCKS), _MOST_BLOCKS)
    trunks = {
        first: [node for node in nodes if (node.block or 0) < blocks and not node.is_optional]
        for first, nodes in step.trunks.items()
    }
    return replace(step, trunks=trunks, heads={})


@dataclass(frozen=True)
class Chain:
    """Decodes one token of each of `tokens` sequences. `operations` says whose each of a job's kernels is."""

    step: Step
    tokens: int
    operations: tuple[str, ...]


class _Memory(ExitStack):
    """Holds all that a Chain reads and writes."""

    def __init__(self, step: Step, tokens: int) -> None:
        super().__init__()
        self._step, self._tokens = step, tokens
        sizes, pages = step.dimensions, _CONTEXT // _PAGE
        row = sizes.kv_heads * sizes.head_dim
        self.sizes = dict.fromkeys(("tokens", "sequences", "rows"), tokens) | {
            "pages": tokens * pages, "page_size": _PAGE, "max_pages": pages, "table_stride": pages,
            "page_stride": _PAGE * row, "token_stride": row, "head_stride": sizes.head_dim,
        }  # fmt: skip
        self._addresses: dict[tuple[str, str | int], int] = {}

    def fill(self) -> None:
        step, tokens, sizes = self._step, self._tokens, self._step.dimensions
        given = {
            "token_ids": np.random.default_rng(0).integers(sizes.vocabulary, size=tokens),
            "q_offsets": np.arange(tokens + 1),
            "lengths": np.full(tokens, _CONTEXT),
            "table": np.arange(self.sizes["pages"]),
        }
        weights = dict(patterns(step))
        cache_bytes = self.sizes["pages"] * self.sizes["page_stride"] * DTYPES[sizes.kv_dtype].size
        places = (place for node in step.trunk(tokens) for place in node.places.values() if place.source != "value")
        for source, key in dict.fromkeys((place.source, place.name) for place in places):
            if source == "weight":
                size, values = step.weights[str(key)].bytes, weights[str(key)]
            elif source == "given":
                size, values = 4 * len(given[str(key)]), given[str(key)].astype(np.int32)
            elif source == "buffer":
                size, values = step.buffers[str(key)].bytes.of(self.sizes), np.zeros(1 << 16, np.uint8)
            else:
                size, values = cache_bytes, pattern(source, sizes.kv_dtype)
            buffer = self.enter_context(Buffer(size))
            buffer.repeat(values)
            self._addresses[source, key] = buffer.address

    def tensor(self, place: Place) -> Tensor:
        if place.source == "value":
            return Tensor(value=place.value)
        strides = (own.of(self.sizes) for own in (place.row_stride, place.col_stride, place.batch_stride))
        return Tensor(self._addresses[place.source, place.name] + place.offset, *strides)

    def arguments(self, node: Node) -> tuple[Problem, list[Tensor]]:
        problem = Problem.of(**{name: size.of(self.sizes) for name, size in node.sizes.items()})
        return problem, list(map(self.tensor, node.places.values()))


def _launches(nodes: Sequence[Node]) -> Iterable[tuple[Node, bool]]:
    """Returns each kernel's node, and whether it follows another kernel. The engine's collectives are left out."""
    for before, node in zip([None, *nodes], nodes, strict=False):
        if node.operation not in COLLECTIVES:
            yield node, bool(before and before.operation not in COLLECTIVES)


def _time(chain: Chain, kernels: Sequence[LoadedKernel], held: ExitStack) -> list[float]:
    memory, stream = held.enter_context(_Memory(chain.step, chain.tokens)), held.enter_context(Stream())
    memory.fill()
    launches = list(_launches(chain.step.trunk(chain.tokens)))
    calls = {
        (place, index): (kernel, *memory.arguments(node), replace(launch, pdl=launch.pdl and follows))
        for index, (kernel, operation) in enumerate(zip(kernels, chain.operations, strict=True))
        for place, (node, follows) in enumerate(launches)
        if node.operation == operation and (launch := kernel.artifact.recipe.launch)
    }
    most = max(own[0].plan(own[1], own[2], ANY_WORKSPACE, own[3]).workspace_bytes for own in calls.values())
    workspace = held.enter_context(Buffer(most))
    steps: dict[tuple[int, int], Steps] = {}
    for key, (kernel, problem, tensors, launch) in calls.items():
        plan = kernel.plan(problem, tensors, (workspace.address, most), launch)
        steps[key] = kernel.bind(plan, workspace.address, stream.handle)

    def graph_with(candidate: int) -> Graph:
        chosen = {name: index for index, name in enumerate(chain.operations)} | {chain.operations[0]: candidate}

        def record() -> None:
            for place, (node, _) in [*enumerate(launches)] * _REPEATS:
                steps[place, chosen[node.operation]].run()

        return held.enter_context(Graph(stream, record))

    synchronize()
    replays = {index: graph_with(index).replay for index in range(chain.operations.count(chain.operations[0]))}
    return list(alternate(stream, replays, _ROUNDS, warm_up=2).values())


def time_chain(ordinal: int, artifacts: Sequence[Artifact], _: Problem, chain: Chain) -> dict[str, Any]:
    """Returns the chain's seconds with each of the first operation's kernels."""
    device = get_device(ordinal)
    trials.clear_timers()
    progress(f"timing {chain.operations[0]} inside the step")
    with device.current(), ExitStack() as held:
        kernels = [LoadedKernel(artifact, device) for artifact in artifacts]
        for kernel in kernels:
            kernel.constant_b = True
        try:
            return {"seconds": _time(chain, kernels, held)}
        except MachineLacks as error:  # the blocks do not fit on the GPU, which costs the tune only this stage
            raise Refused(str(error)) from None
