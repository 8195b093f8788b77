"""Times a model's step by operation, against the card's ceilings and against the baseline. It runs in a GPU worker."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import MachineLacks, WrongResult
from cutgen.export.shipped.decoder import Cache
from cutgen.families.pipeline import Builder
from cutgen.gpu import bench
from cutgen.gpu.ceilings import measure_ceilings
from cutgen.gpu.device import Stream, captured_nodes, get_device
from cutgen.gpu.worker import progress
from cutgen.models.layer import Plan
from cutgen.models.planning import plan_model
from cutgen.models.step import Step, step_of
from cutgen.models.step.graph import Node
from cutgen.models.step.random import patterns
from cutgen.models.step.traits import Traits, traits_of
from cutgen.pytorch import decoder

if TYPE_CHECKING:
    import torch
    from torch import Tensor

PAGE = 16
_SLOW_SECONDS = 3600  # loading weights, and compiling
_TRACED_REPLAYS = 5
_LEAST_COSINE = 0.99  # between the step's logits and the baseline's, where they compute the same


class Batch(NamedTuple):
    """Has `sequences` of `context` tokens, of which each one's last `new` are the step's."""

    sequences: int = 1
    new: int = 1
    context: int = 512

    def __str__(self) -> str:
        return f"{self.sequences} x {self.new} tokens, context {self.context}"


@dataclass(frozen=True)
class OperationTime:
    """`seconds` run from the end of the launch before each of its `calls` to the end of its own."""

    name: str
    calls: int
    seconds: float
    bytes: int
    flops: int
    share_of_ceiling: float


@dataclass(frozen=True)
class StepProfile:
    """`bytes` are the weights and the cache that the step must read. `cosine` is between its and the baseline's."""

    model: str
    card: str
    weights: str
    sequences: int
    new_tokens: int
    context: int
    seconds: float
    bytes: int
    share_of_ceiling: float
    operations: list[OperationTime]
    baseline_seconds: float | None = None
    ratio: float | None = None
    cosine: float | None = None
    why_no_baseline: str | None = None


def _doing(what: str) -> None:
    progress(what, extra_seconds=_SLOW_SECONDS)


def random_weights(step: Step, device: "torch.device") -> dict[str, "Tensor"]:
    import torch

    weights = {}
    for name, pattern in patterns(step):
        own, octets = step.weights[name], torch.tensor(pattern.view("u1"), device=device)
        filled = octets.repeat(-(-own.bytes // len(octets)))[: own.bytes]
        weights[name] = filled.view(DTYPES[own.dtype].in_torch(torch)).view(own.shape)
    return weights


def _work(step: Step, node: Node, batch: Batch) -> tuple[int, int]:
    """Returns the bytes of weights or of the cache that a node must read, and its FLOP."""
    call, sizes = step.calls[node.operation], step.dimensions
    if call.family == "attention":
        window = call.options.get("window") or batch.context
        keys = batch.sequences * min(batch.context, window + batch.new - 1)
        pairs = batch.sequences * sum(min(own + 1, window) for own in range(batch.context - batch.new, batch.context))
        cached, of_v = (call.k, sizes.latent_dim) if sizes.latent_dim else (2 * call.k, call.k)
        return keys * sizes.kv_heads * cached * DTYPES[sizes.kv_dtype].size, 2 * pairs * sizes.heads * (call.k + of_v)
    if not call.is_product:
        return 0, 0
    rows = node.sizes["m"].of({"tokens": batch.sequences * batch.new, "rows": batch.sequences})
    stored = sum(step.weights[str(own.name)].bytes for own in node.places.values() if own.source == "weight")
    if call.family != "grouped":
        return stored, 2 * rows * call.n * call.k * call.sizes.get("batch", 1)
    used = 1 - (1 - call.sizes["top_k"] / call.sizes["experts"]) ** rows  # if tokens choose evenly
    return round(used * stored), 3 * rows * call.sizes["top_k"] * call.n * call.k


def _traced(replay: Callable[[], object], owners: Sequence[str]) -> dict[str, float]:
    """Returns each operation's share of a replay. Launches overlap, so each gets the time that it adds at its end."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(_TRACED_REPLAYS):
            replay()
        torch.cuda.synchronize()
    spans = [own.time_range for own in trace.events() if own.device_type == torch.autograd.DeviceType.CUDA]
    spans.sort(key=lambda span: span.end)
    if len(spans) != _TRACED_REPLAYS * len(owners):  # another profiler holds CUPTI
        return {}
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * _TRACED_REPLAYS)
    for index, span in enumerate(spans):
        turn, place = divmod(index, len(owners))
        times[owners[place]][turn] += span.end - (spans[index - 1].end if place else span.start)
    medians = {name: statistics.median(own) for name, own in times.items()}
    return {name: own / sum(medians.values()) for name, own in medians.items()}


def random_batch(runner: decoder.Runner, batch: Batch) -> tuple[list["Tensor"], Cache]:
    """Returns a step's arrays, and a cache of random values in which each sequence's pages lie in order."""
    import torch

    pages, own = math.ceil(batch.context / PAGE), {"dtype": torch.int32, "device": runner.device}
    cache = runner.new_cache(batch.sequences * pages, PAGE)
    for block in itertools.chain(*cache):
        block.copy_(torch.randn(block.shape, dtype=torch.bfloat16, device=runner.device))
    arrays = [
        torch.randint(runner.sizes.vocabulary, (batch.sequences * batch.new,), **own),
        torch.arange(batch.sequences + 1, **own) * batch.new,
        torch.full((batch.sequences,), batch.context, **own),
        torch.arange(batch.sequences * pages, **own).view(batch.sequences, pages),
    ]
    return arrays, cache


def captured(run: Callable[[], "Tensor"]) -> tuple["torch.cuda.CUDAGraph", "Tensor"]:
    import torch

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    graph.replay()
    return graph, out


class Profiler:
    """Holds a model's step and its weights, and profiles it on any batch."""

    def __init__(self, plan: Plan, source: str | None, tuned: str | None, builder: Builder) -> None:
        """`source` has the weights. Without one they are random."""
        import torch

        self.plan, self.step, self.device = plan, decoder.step_as_tuned(plan, tuned), decoder.current_gpu()
        decoder.check_chip(self.device)
        library = decoder.loaded(decoder.library_for(plan, self.step, tuned, builder, _doing), builder)
        _doing("loading the weights")
        torch.manual_seed(0)
        if source:
            shards, index, _ = decoder.weights_of(source, plan, self.step, 0)
            weights = decoder.uploaded(self.step, shards, index, self.device)
        else:
            weights = random_weights(self.step, self.device)
        self.runner, self._kind = decoder.Runner(library, weights), "the checkpoint's" if source else "random"
        self._is_quantised = any(layer.quantised for layer in plan.layers)
        self._plain_weights = None if self._is_quantised else weights

    def _baseline(self, tokens: "Tensor", cache: Cache, batch: Batch) -> tuple[Callable[[], "Tensor"], bool]:
        """Returns the baseline's step, and whether it computes the same as ours."""
        import torch

        from cutgen.pytorch.baseline import Baseline, is_exact

        sizes = self.step.dimensions
        model = replace(self.step.model, dtype=sizes.dtype, quantise=None, kv_dtype=None)
        plan = plan_model(model, Path(model.name))
        assert plan.config
        traits: Traits = traits_of(plan.architecture, plan.config)
        self._plain_weights = self._plain_weights or random_weights(step_of(plan), self.device)
        plain = Cache(*(own.to(DTYPES[sizes.dtype].in_torch(torch)) for own in cache))
        run = Baseline(plan, traits, self._plain_weights, plain, batch.new, batch.context).on(tokens)
        # A near tie can send a token to another expert.
        is_same = not self._is_quantised and sizes.kv_dtype == sizes.dtype and "experts" not in self.step.calls
        return run, is_same and is_exact(traits, batch.new, batch.context)

    def capture(self, arrays: Sequence["Tensor"], cache: Cache) -> tuple["torch.cuda.CUDAGraph", "Tensor", list[str]]:
        """Returns the step's graph, its logits, and the operation that each of its launches belongs to."""
        import torch

        marks: list[tuple[str, int]] = []

        def mark(name: str) -> None:
            marks.append((name, captured_nodes(torch.cuda.current_stream().cuda_stream)))

        def run() -> "Tensor":
            logits = self.runner(arrays[0], arrays[1], arrays[2], arrays[3], cache)
            mark("")
            return logits

        self.runner.on_operation = mark
        try:
            graph, logits = captured(run)
        finally:
            self.runner.on_operation = None
        return graph, logits, [name for (name, first), (_, end) in itertools.pairwise(marks) for _ in range(first, end)]

    def _operations(
        self, batch: Batch, seconds: float, shares: Mapping[str, float]
    ) -> tuple[list[OperationTime], int, float]:
        """Returns each operation's time, and the whole step's bytes and least seconds."""
        ceilings, operations, least = measure_ceilings(get_device(self.device.index)), [], 0.0
        nodes = [node for node in self.step.nodes(batch.sequences * batch.new) if not node.is_optional]
        total = 0
        for name, count in Counter(node.operation for node in nodes).items():
            work = [_work(self.step, node, batch) for node in nodes if node.operation == name]
            moved, flops = map(sum, zip(*work, strict=True))
            total += moved
            call = self.step.calls[name]
            rate = 2 if call.is_product and call.options.get("scale_a", "none") != "none" else 1  # with 8-bit inputs
            least += (own_least := max(moved / ceilings.bytes_per_second, flops / ceilings.flops_16bit / rate))
            if own := shares.get(name, 0) * seconds:
                operations.append(OperationTime(name, count, own, moved, flops, own_least / own))
        return operations, total, least

    def profile(self, batch: Batch, baseline: bool = True) -> StepProfile:
        import torch

        _doing(f"capturing {batch}")
        arrays, cache = random_batch(self.runner, batch)
        graph, logits, owners = self.capture(arrays, cache)
        if not logits.isfinite().all():
            raise WrongResult(f"at {batch}, the step's logits are not finite.")
        graphs, cosine, reason = {"step": graph}, None, None if baseline else "it was turned off."
        if baseline and self.step.dimensions.latent_dim:
            baseline, reason = False, "PyTorch has no kernel for latent attention."
        try:
            if baseline:
                _doing("preparing the baseline")
                with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64):
                    run, is_same = self._baseline(arrays[0], cache, batch)
                    run()
                    graphs["baseline"], theirs = captured(run)
                cosine = float(torch.cosine_similarity(logits.float(), theirs.float()).min()) if is_same else None
        except (RuntimeError, ImportError) as error:  # PyTorch's own failures must not cost the user our time
            reason = f"PyTorch failed: {str(error).strip().splitlines()[0]}"
        if cosine is not None and not cosine >= _LEAST_COSINE:
            raise WrongResult(f"at {batch}, the step's logits have a cosine similarity of {cosine} to the baseline's.")
        _doing("timing")
        torch.cuda.synchronize()
        with Stream() as stream:
            on_stream = partial(bench.replay_on, torch, torch.cuda.ExternalStream(stream.handle))
            times = bench.alternate(stream, {name: partial(on_stream, own) for name, own in graphs.items()})
        seconds, theirs_seconds = times["step"], times.get("baseline")
        operations, moved, least = self._operations(batch, seconds, _traced(graph.replay, owners))
        card, ratio = torch.cuda.get_device_name(self.device), theirs_seconds and theirs_seconds / seconds
        return StepProfile(
            self.plan.name, card, self._kind, batch.sequences, batch.new, batch.context,
            seconds, moved, least / seconds, operations, theirs_seconds, ratio, cosine, reason,
        )  # fmt: skip


def run(
    plan: Plan, source: str | None, tuned: str | None, batch: Batch, baseline: bool, compilers: tuple[Any, ...]
) -> StepProfile:
    _doing("loading PyTorch")
    import torch

    try:
        return Profiler(plan, source, tuned, Builder(*compilers)).profile(batch, baseline)
    except torch.OutOfMemoryError:
        raise MachineLacks(
            f"{plan.name} does not fit on the GPU at {batch}. Use a smaller --batch or --shape."
        ) from None
