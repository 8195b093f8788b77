"""Attention in float64, with a bound on what a correct kernel can return. docs/attention.md derives the bound."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import FP32_ROUNDING, Array, Bounds, are_small_integers, bound
from cutgen.epilogue.expected import Expected, Reader
from cutgen.epilogue.expr import Call
from cutgen.epilogue.quantise import BLOCK, scale_bounds
from cutgen.families.attention.compute import lowered_score
from cutgen.families.attention.form import Form
from cutgen.families.attention.problems import sequences
from cutgen.families.sampling import spaced
from cutgen.families.shared_memory import ceil_div

# Rounding a weight for the second product: the relative error, and the absolute one among the smallest weights.
_WEIGHT_ERRORS = {"bf16": (2.0**-8, 2.0**-126), "fp16": (2.0**-11, 2.0**-25)}
_WEIGHT_ERRORS["either"] = _WEIGHT_ERRORS["bf16"][0], _WEIGHT_ERRORS["fp16"][1]
_LEAST_OF_Q = 2.0**-39  # of a row's largest element: what a far smaller one can lose as bf16 is scaled into fp16
_EXACT_UP_TO = 64  # products of whole numbers this small accumulate without error
_SLACK = 8  # the kernel's reference point lags the greatest score by less than this
_SAMPLED_KEYS = 1 << 16  # a sample reads about this many keys, and at least two heads' worth
_SAMPLED_SCORES = 1 << 21  # and bounds about this many scores, so that a long context takes seconds


def _products(q: Array, k: Array, narrows_q: bool) -> Bounds:
    if are_small_integers(_EXACT_UP_TO, q, k):
        return Bounds.exactly(q @ k.T)
    errors = (q.shape[-1] + 32) * FP32_ROUNDING * np.abs(q) + narrows_q * _LEAST_OF_Q * np.abs(q).max(-1, keepdims=True)
    return Bounds.around(q @ k.T, errors @ np.abs(k).T)


def _log_sum_exp(scores: Array) -> Any:
    top = scores.max(-1, keepdims=True)
    top = np.where(np.isinf(top), 0, top)
    return (top + np.log(np.exp(scores - top).sum(-1, keepdims=True)))[..., 0]


def softmax_bounds(scores: Bounds, v: Array, v_scale: float, dtype: str, sink: Array) -> tuple[Bounds, Bounds]:
    """Returns the bounds of the output and the log-sum-exp. A hidden key's score is -inf, as is an absent sink."""
    count, size = len(v), np.abs(v)
    value, low, high = (np.concatenate([end, sink], -1) for end in scores.ends)
    seen = high > -np.inf
    # Whole values under weights of exactly 1 are summed without error.
    is_uniform = np.all(~seen[..., :count] | (np.maximum(-low, high)[..., :count] < 2.0**-20), -1, keepdims=True)
    inexact = ~(
        is_uniform
        & (is_uniform.any() and are_small_integers(_EXACT_UP_TO, v) and size.sum(0).max(initial=0) < 1 / FP32_ROUNDING)
    )

    best = value.argmax(-1)[..., None]
    top = np.take_along_axis(value, best, -1)
    top = np.where(top == -np.inf, 0, top)
    # The exponent's own arithmetic, and the exponential, count as a further error in each score.
    score_error = np.nan_to_num(8 * FP32_ROUNDING * (np.abs(value) + np.abs(top) + _SLACK), posinf=0)
    low, high = low - score_error, high + score_error

    # Weights are taken relative to the best key's, which is then exactly 1. `shift` is how far each other can move.
    weights = np.exp(value - top)
    least = np.where(seen, np.exp(low - np.take_along_axis(high, best, -1)), 0)
    most = np.where(seen, np.exp(high - np.take_along_axis(low, best, -1)), 0)
    for end in (least, most):
        np.put_along_axis(end, best, np.take_along_axis(weights, best, -1), -1)
    shift = np.maximum(most - weights, weights - least)
    total, least_total = (np.maximum(each.sum(-1, keepdims=True), 1) for each in (weights, least))
    out = weights[..., :count] @ v / total

    relative, absolute = _WEIGHT_ERRORS[dtype]
    summing = (seen.sum(-1, keepdims=True) + 32) * FP32_ROUNDING * inexact + 16 * FP32_ROUNDING
    errors = shift + most * (relative * inexact + 2 * summing) + seen * absolute * inexact
    radius = (errors[..., :count] @ size + shift.sum(-1, keepdims=True) * np.abs(out)) / least_total
    # However uncertain the weights, the result is an average of values.
    radius = np.fmin(radius, 2.1 * size.max(0, initial=0)) * abs(v_scale)

    may_be_nan = np.any(scores.may_be_nan | (scores.high == np.inf), -1)
    around, margin = Bounds.around(out * v_scale, radius), summing[..., 0] + 2.0**-18
    return (
        Bounds(around.value, around.low, around.high, may_be_nan[..., None]),
        Bounds(_log_sum_exp(value), _log_sum_exp(low) - margin, _log_sum_exp(high) + margin, may_be_nan),
    )


def _cache(name: str, form: Form, problem: Problem, read: Reader, sequence: int, keys: range, head: int) -> Array:
    if not keys:
        return np.zeros((0, form.caches[name]))
    if not form.paged:
        return read(name, None, np.arange(keys.start, keys.stop), [head])[0, :, 0]
    page = problem["page"]
    entries = read("table", None, [sequence], np.arange(keys.start // page, ceil_div(keys.stop, page))).ravel()
    pages, places = np.unique(np.clip(entries, 0, problem["pages"] - 1), return_inverse=True)
    rows = read(name, pages, None, [head])[places].reshape(-1, form.caches[name])
    return rows[keys.start % page :][: len(keys)]


def _stacked(bounds: Bounds) -> Bounds:
    return Bounds(*(np.asarray(part)[None] for part in (*bounds.ends, bounds.may_be_nan)))


def _outputs(form: Form, dtype: str, tokens: Array, heads: Array, out: Bounds) -> Iterator[Expected]:
    """Yields `out`, and the scales that it has if it is quantised. The heads are neighbours."""
    index, shape = (None, tokens, heads), out.value.shape
    if form.scale_out != "1x128":
        yield Expected("out", index, out, (lambda read: read("out_scale")[..., None]) if form.scale_out else None)
        return
    blocks = (heads[0] * form.value_dim + np.arange(len(heads) * form.value_dim)) // BLOCK
    rows = out.broadcast_to(shape).map(lambda part: part.reshape(*shape[:2], -1))
    yield Expected("out_scale", (None, tokens, blocks[::BLOCK]), scale_bounds(rows, dtype, BLOCK))
    yield Expected("out", index, out, lambda read: _scales_of(read, tokens, blocks, shape))


def _scales_of(read: Reader, tokens: Array, blocks: Array, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(read("out_scale", None, tokens, blocks), (*shape[:2], len(blocks))).reshape(shape)


def _head_group(
    spec: Spec, problem: Problem, read: Reader, sequence: int, spans: tuple[range, range], rows: Array, kv_head: int
) -> Iterator[Expected]:
    """Yields the bounds of some of a sequence's queries, in the heads of one KV head, as [token, head, key]."""
    form, (queries, keys), group = Form.of(spec), spans, problem["heads"] // problem["kv_heads"]
    heads, tokens = kv_head * group + np.arange(group), queries.start + rows
    first = form.first_seen(len(keys) - len(queries))
    cached = {name: _cache(name, form, problem, read, sequence, keys[first:], kv_head) for name in form.caches}
    k, v = cached["k"], cached[form.cache_of_values][:, : form.value_dim]
    q_pos, k_pos = (len(keys) - len(queries) + rows)[:, None, None], np.arange(first, len(keys))
    visible = (k_pos <= q_pos) & (k_pos > q_pos - (form.window or np.inf)) if form.causal else np.array(True)

    def given(name: str) -> Array:
        return read(name, None, None, heads).reshape(-1, 1)

    scale = float(np.float32(given("scale").item() * (given("k_scale").item() if form.fp8 else 1)))
    may_narrow = form.fp8 and spec.dtype == "bf16"  # the 16-row tile multiplies an FP8 cache in fp16
    products = _products(read("q", None, tokens, heads)[0], k, may_narrow)
    exact: dict[str, Array | float] = {"head": heads[:, None], "heads": problem["heads"]}
    exact |= {"q_pos": q_pos, "k_pos": k_pos, **{item.name: given(item.name) for item in spec.inputs}}
    known = {name: Bounds.in_fp32(x) for name, x in exact.items()}
    known["score"] = bound(Call("mul", ("product", scale)), {"product": products})
    scores = bound(lowered_score(spec), known)
    ends = (np.where(visible, end, -np.inf) for end in scores.ends)
    masked = Bounds(next(ends), next(ends), next(ends), scores.may_be_nan & visible)
    sink = np.broadcast_to(given("sinks") if form.sinks else -np.inf, (len(rows), group, 1))
    with np.errstate(all="ignore"):
        v_scale = given(f"{form.cache_of_values}_scale").item() if form.fp8 else 1
        out, lse = softmax_bounds(masked, v, v_scale, "either" if may_narrow else spec.dtype, sink)
    yield from _outputs(form, spec.out_dtype, tokens, heads, _stacked(out))
    if form.lse:
        yield Expected("lse", (None, tokens, heads), _stacked(lse))


def expected(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    spans = sequences(Form.of(spec), problem, read)
    asking, kv_heads = [index for index, (queries, _) in enumerate(spans) if queries], problem["kv_heads"]
    count = limit and min(max(_SAMPLED_KEYS // max(problem["n"], 1), 2), 8)
    affordable = _SAMPLED_SCORES // max(problem["n"], 1)
    tokens = limit and count and max(min(limit, affordable) * kv_heads // problem["heads"] // count, 2)
    for unit in spaced(len(asking) * kv_heads, count).tolist():
        sequence = asking[unit // kv_heads]
        rows = spaced(len(spans[sequence][0]), tokens)
        yield from _head_group(spec, problem, read, sequence, spans[sequence], rows, unit % kv_heads)
