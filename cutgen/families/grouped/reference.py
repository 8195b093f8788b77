"""The float64 reference of a grouped kernel, with its error bound."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import FP32_ROUNDING, Array, Bounds, bound, rounded
from cutgen.epilogue.expected import Expected, OutputPart, Positions, Reader
from cutgen.epilogue.expr import Call
from cutgen.epilogue.quantise import BLOCK, scale_bounds
from cutgen.epilogue.steps import expected_of
from cutgen.families.gemm import accumulation
from cutgen.families.gemm.compute import columns_of, functor
from cutgen.families.gemm.formats.dense import blocks_of
from cutgen.families.gemm.reference import coordinates
from cutgen.families.grouped.compute import routing_of, steps_of
from cutgen.families.grouped.form import Form
from cutgen.families.grouped.routes import ends_of, local_experts
from cutgen.families.grouped.weights import Product, down_product, first_product, hidden_dtype
from cutgen.families.sampling import spaced, whole_groups
from cutgen.families.shared_memory import ceil_div

_LARGEST = LARGEST["e4m3"]
_SAMPLED_EXPERTS = 6
SAMPLED_WEIGHTS = 40_000_000  # elements, which a sample of a layer's tokens may read
_WEIGHTS_AT_ONCE = 1 << 21
_UNCERTAINTY_GROWTH = 1 + 2.0**-6  # the uncertain part is accumulated with an error of its own


def _each(change: Callable[..., Array], *parts: Bounds) -> Bounds:
    """Applies a function of arrays that keeps their order to every part of the bounds."""
    nans = change(*(np.broadcast_to(part.may_be_nan, part.value.shape) for part in parts))
    value, low, high = (change(*(vars(part)[end] for part in parts)) for end in ("value", "low", "high"))
    return Bounds(value, low, high, nans)


def _near(value: Array, middle: Array, radius: Array, may_be_nan: Array) -> Bounds:
    """Returns bounds around a sum. Where an earlier rounding overflowed, they allow any value."""
    around, lost = Bounds.around(middle, radius), np.isfinite(value) & ~np.isfinite(middle + radius)
    return Bounds(value, np.where(lost, -np.inf, around.low), np.where(lost, np.inf, around.high), may_be_nan | lost)


def _stored(values: Bounds, dtype: str) -> Bounds:
    low, high = (rounded(end, DTYPES[dtype].numpy) for end in (values.low, values.high))
    return Bounds(values.value, low, high, values.may_be_nan)


@dataclass(frozen=True)
class _Rows:
    """An operand: the bounds of its real values, and one way that a kernel may hold it."""

    real: Bounds
    stored: Array
    scales: Array | None = None

    @property
    def uncertainty(self) -> Any:
        """Returns how far the real values may be from the stored ones."""
        middle = self.stored if self.scales is None else self.stored * _by_column(self.scales, self.stored.shape[-1])
        return np.maximum(self.real.high - middle, middle - self.real.low)


def _by_column(scales: Array, width: int) -> Array:
    return scales[:, np.arange(width) // BLOCK]


def _for_each_block(scales: Array, depth: int) -> Array:
    return np.broadcast_to(scales, (len(scales), ceil_div(depth, BLOCK)))


def _operand(product: Product, read: Reader, values: Bounds) -> _Rows:
    """Returns rows as a kernel holds them. For FP8 products it quantises them; the epilogue undoes a static scale."""
    kind, depth = Form.of(product.of).scale_a, values.value.shape[-1]
    if not kind:
        return _Rows(values, (values.low + values.high) / 2)
    if kind == "tensor":
        known = {"x": values, "scale": Bounds.in_fp32(read(product.name("a_scale"))[0])}
        units = _stored(bound(Call("clamp", (Call("div", ("x", "scale")), -_LARGEST, _LARGEST)), known), "e4m3")
        return _Rows(units, (units.low + units.high) / 2)
    scales = scale_bounds(values, "e4m3", BLOCK if kind == "1x128" else None)
    scales = _each(lambda part: _for_each_block(part, depth), scales)
    own = _each(lambda part: _by_column(part, depth), scales)
    units = _stored(bound(Call("div", ("x", "scale")), {"x": values, "scale": own}), "e4m3")
    real = bound(Call("mul", ("x", "scale")), {"x": units, "scale": own})
    return _Rows(real, (units.low + units.high) / 2, (scales.low + scales.high) / 2)


def _accumulators(product: Product, sizes: Problem, read: Reader, expert: int, a: _Rows, cols: Array) -> Bounds:
    """Returns the bounds of the rows' product with some columns of one expert's weight."""
    depth, uncertainty, parts = a.stored.shape[-1], a.uncertainty, []
    read, n = product.weight.dense_reader(sizes, read), sizes["n"]
    unsure = np.any(np.broadcast_to(a.real.may_be_nan, a.stored.shape), -1, keepdims=True)
    for some in np.array_split(cols, max(len(cols) * depth // _WEIGHTS_AT_ONCE, 1)):
        b, scales = read("b", [expert], np.arange(depth), some)[0], None
        if product.weight.block_scales[1]:
            scales = read("b_scale", [expert], None, blocks_of(product.across(n), n, some))[0]
            scales = np.broadcast_to(scales, (ceil_div(depth, BLOCK), len(some)))
        accumulators = accumulation.product(product.spec, a.stored, b, a.scales, scales)
        if uncertainty.any():
            b = b if scales is None else b * scales[np.arange(depth) // BLOCK]
            radius = (accumulators.high - accumulators.low) / 2 + uncertainty @ np.abs(b) * _UNCERTAINTY_GROWTH
            accumulators = _near(a.real.value @ b, (accumulators.low + accumulators.high) / 2, radius, unsure)
        parts.append(accumulators)
    return _each(lambda *pieces: np.hstack(pieces), *parts)


def _tokens(spec: Spec, read: Reader, rows: Array, depth: int) -> _Rows:
    a = np.broadcast_to(read("a", None, rows, None)[0], (len(rows), depth))
    if spec.dtype != "e4m3":
        return _operand(first_product(spec), read, Bounds.exactly(a))
    if Form.of(spec).scale_a == "tensor":
        return _Rows(Bounds.exactly(a), a)
    scales = _for_each_block(read("a_scale", None, rows, None)[0], depth)
    return _Rows(Bounds.exactly(a * _by_column(scales, depth)), a, scales)


def _results(
    product: Product, problem: Problem, read: Reader, expert: int, a: _Rows, rows: Positions, cols: Array
) -> Bounds:
    """Returns the bounds of one expert's epilogue, at these rows and columns of its output."""
    lowered, sizes, read = functor(product.spec), product.sizes(problem), product.reader(read)
    wide = {
        half: np.arange(sizes["n"])[columns_of(product.spec, half, sizes["n"])][cols] for half in lowered.accumulators
    }
    known = {half: _accumulators(product, sizes, read, expert, a, wide[half]) for half in lowered.accumulators}
    for item in lowered.reads:
        known[item.name] = Bounds.in_fp32(read(item.input.name, [expert], rows, wide.get(item.half or "", cols))[0])
    return bound(lowered.expr, known | coordinates(np.asarray([] if rows is None else rows), cols))


def _weighted_sum(rows: Mapping[tuple[int, int], Bounds], weights: Array, width: int) -> Bounds:
    """Returns the bounds of each token's weighted sum. `rows` is by token and choice, and may lack some."""
    value, middle, radius, size = np.zeros((4, len(weights), width))
    may_be_nan = np.zeros(value.shape, bool)
    for (token, choice), row in rows.items():
        weight = weights[token, choice]
        value[token] += weight * row.value
        middle[token] += weight * (row.low + row.high) / 2
        radius[token] += abs(weight) * (row.high - row.low) / 2
        size[token] += abs(weight) * np.maximum(np.abs(row.low), np.abs(row.high))
        may_be_nan[token] |= row.may_be_nan
    return _near(value, middle, radius + weights.shape[1] * FP32_ROUNDING * size, may_be_nan)


def _by_choice(results: Bounds, tokens: Array, choices: Array) -> dict[tuple[int, int], Bounds]:
    pairs = enumerate(zip(tokens, choices, strict=True))
    return {pair: _each(lambda part, i=i: part[i], results) for i, pair in pairs}


def _grouped(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    ends = ends_of(read("offsets").ravel(), problem["m"])
    counts, steps = np.diff(ends, prepend=0), steps_of(spec)
    group = max((step.columns for step in steps), default=1)
    cols = whole_groups(problem["n"] // spec.halves, limit and 2 * limit, group)
    busy = np.flatnonzero(counts)
    for expert in busy[spaced(len(busy), limit and _SAMPLED_EXPERTS)]:
        sources = rows = ends[expert] - counts[expert] + spaced(counts[expert], limit and max(limit // 4, 2))
        if routing_of(spec) == "gather":
            sources = np.clip(read("token_ids", None, rows).ravel(), 0, problem["tokens"] - 1)
        a = _tokens(spec, read, sources, problem["k"])
        results = _results(first_product(spec), problem, read, expert, a, rows, cols)
        results = _stored(results, hidden_dtype(spec)) if steps else results
        yield from expected_of(steps, OutputPart((None, rows, cols), results, read, {}))


def _combined(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    tokens = spaced(problem["tokens"], limit and max(limit // 4 // problem["top_k"], 2))
    cols, positions = spaced(problem["n"] // spec.halves, limit and 2 * limit), read("positions", None, tokens)[0]
    ends = ends_of(read("offsets").ravel(), problem["m"])
    experts = np.where(positions < 0, len(ends), np.searchsorted(ends, positions, "right"))
    rows: dict[tuple[int, int], Bounds] = {}
    for expert in np.unique(experts[experts < len(ends)]):
        where = np.nonzero(experts == expert)
        a = _tokens(spec, read, positions[where], problem["k"])
        results = _results(first_product(spec), problem, read, expert, a, positions[where], cols)
        rows |= _by_choice(_stored(results, spec.out_dtype), *where)
    yield Expected("out", (None, tokens, cols), _weighted_sum(rows, read("topk_weights", None, tokens)[0], len(cols)))


def layer_experts(spec: Spec, problem: Problem, read: Reader) -> Array:
    expert_map = read("expert_map").ravel() if Form.of(spec).expert_map else None
    return local_experts(read("topk_ids")[0], expert_map, problem["experts"])


def _affordable(experts: Array, problem: Problem, limit: int) -> Array:
    """Returns the last token, and as many more as cost little. Each needs the whole of its experts' weights."""
    most = SAMPLED_WEIGHTS // max(problem["n"] * problem["k"], 1)
    chosen = set(experts[-1])
    for token in spaced(len(experts), limit):
        if len(wider := chosen | set(experts[token])) <= most:
            chosen = wider
    free = np.flatnonzero(np.isin(experts, [-1, *chosen]).all(1))
    return free[spaced(len(free), max(limit // 4, 2))]


def _layer(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    experts = layer_experts(spec, problem, read)
    experts = np.where(read("topk_weights")[0] == 0, -1, experts) if limit else experts
    tokens = _affordable(experts, problem, limit) if limit else np.arange(problem["m"])
    experts, cols = experts[tokens], spaced(problem["k"], limit and 2 * limit)
    rows: dict[tuple[int, int], Bounds] = {}
    for expert in np.unique(experts[experts >= 0]):
        where = np.nonzero(experts == expert)
        a, inner = _tokens(spec, read, tokens[where[0]], problem["k"]), np.arange(problem["n"] // spec.halves)
        hidden = _stored(_results(first_product(spec), problem, read, expert, a, None, inner), hidden_dtype(spec))
        down = down_product(spec)
        results = _results(down, problem, read, expert, _operand(down, read, hidden), None, cols)
        rows |= _by_choice(_stored(results, spec.out_dtype), *where)
    yield Expected("out", (None, tokens, cols), _weighted_sum(rows, read("topk_weights", None, tokens)[0], len(cols)))


def expected(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    routing = routing_of(spec)
    if not (problem["m"] * problem["k"] if routing == "layer" else problem["n"]):
        return iter(())
    with np.errstate(all="ignore"):  # some cases have NaNs
        return iter([*{"layer": _layer, "combine": _combined}.get(routing, _grouped)(spec, problem, read, limit)])
