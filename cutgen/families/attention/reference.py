"""Attention in float64, with a bound on what a correct kernel can return. docs/attention.md derives the bound."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import Bounds, bound
from cutgen.epilogue.expected import Expected, Reader
from cutgen.epilogue.expr import Call
from cutgen.families.attention.compute import lowered_score
from cutgen.families.attention.form import Form
from cutgen.families.attention.problems import sequences
from cutgen.families.sampling import spaced

# Rounding a weight for the second product: the relative error, and the absolute one among the smallest weights.
_WEIGHT_ERRORS = {"bf16": (2.0**-8, 2.0**-126), "fp16": (2.0**-11, 2.0**-25)}
_FP32 = 2.0**-24
_SLACK = 8  # the kernel's reference point lags the greatest score by less than this
_SAMPLED_KEYS = 1 << 16  # a sample reads about this many keys, and at least two heads' worth
_SAMPLED_SCORES = 1 << 21  # and bounds about this many scores, so that a long context takes seconds


def _is_whole(values: Any) -> bool:
    return bool(np.all((values == np.round(values)) & (np.abs(values) <= 64)))


def _products(q: Any, k: Any) -> Bounds:
    if _is_whole(q) and _is_whole(k):
        return Bounds.exactly(q @ k.T)
    return Bounds.around(q @ k.T, (q.shape[-1] + 32) * _FP32 * (np.abs(q) @ np.abs(k).T))


def _log_sum_exp(scores: Any) -> Any:
    top = scores.max(-1, keepdims=True)
    top = np.where(np.isinf(top), 0, top)
    return (top + np.log(np.exp(scores - top).sum(-1, keepdims=True)))[..., 0]


def softmax_bounds(scores: Bounds, v: Any, v_scale: float, dtype: str, sink: Any) -> tuple[Bounds, Bounds]:
    """The output and the log-sum-exp of rows of scores, in which a hidden key is -inf. So is an absent sink."""
    count, size = len(v), np.abs(v)
    value, low, high = (np.concatenate([end, sink], -1) for end in (scores.value, scores.low, scores.high))
    seen = high > -np.inf
    # Whole values under weights of exactly 1 are summed without error.
    level = np.all(~seen[..., :count] | (np.maximum(-low, high)[..., :count] < 2.0**-20), -1, keepdims=True)
    inexact = ~(level & (level.any() and _is_whole(v) and size.sum(0).max(initial=0) < 1 / _FP32))

    best = value.argmax(-1)[..., None]
    top = np.take_along_axis(value, best, -1)
    top = np.where(top == -np.inf, 0, top)
    # The exponent's own arithmetic, and the exponential, count as a further error in each score.
    blur = np.nan_to_num(8 * _FP32 * (np.abs(value) + np.abs(top) + _SLACK), posinf=0)
    low, high = low - blur, high + blur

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
    summing = (seen.sum(-1, keepdims=True) + 32) * _FP32 * inexact + 16 * _FP32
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


def _cache(name: str, form: Form, problem: Problem, read: Reader, sequence: int, keys: range, head: int) -> Any:
    if not keys:
        return np.zeros((0, form.head_dim))
    if not form.paged:
        return read(name, None, np.arange(keys.start, keys.stop), [head])[0, :, 0]
    page = problem["page"]
    entries = read("table", None, [sequence], np.arange(keys.start // page, -(-keys.stop // page))).ravel()
    pages, places = np.unique(np.clip(entries, 0, problem["pages"] - 1), return_inverse=True)
    rows = read(name, pages, None, [head])[places].reshape(-1, form.head_dim)
    return rows[keys.start % page :][: len(keys)]


def _head_group(
    spec: Spec, problem: Problem, read: Reader, sequence: int, spans: tuple[range, range], rows: Any, kv_head: int
) -> Iterator[Expected]:
    """Some `rows` of one sequence's queries, in every head that shares a KV head. Arrays are [token, head, key]."""
    form, (queries, keys), group = Form.of(spec), spans, problem["heads"] // problem["kv_heads"]
    heads, tokens = kv_head * group + np.arange(group), queries.start + rows
    first = form.first_seen(len(keys) - len(queries))
    k, v = (_cache(name, form, problem, read, sequence, keys[first:], kv_head) for name in "kv")
    q_pos, k_pos = (len(keys) - len(queries) + rows)[:, None, None], np.arange(first, len(keys))
    visible = (k_pos <= q_pos) & (k_pos > q_pos - (form.window or np.inf)) if form.causal else np.array(True)

    def given(name: str) -> Any:
        return read(name, None, None, heads).reshape(-1, 1)

    scale = float(np.float32(given("scale").item() * (given("k_scale").item() if form.fp8 else 1)))
    products = _products(read("q", None, tokens, heads)[0], k)
    exact = {"head": heads[:, None], "heads": problem["heads"], "q_pos": q_pos, "k_pos": k_pos, "inf": np.inf}
    known = {name: Bounds.exactly(x) for name, x in (exact | {i.name: given(i.name) for i in spec.inputs}).items()}
    known["score"] = bound(Call("mul", ("product", scale)), {"product": products})
    scores = bound(lowered_score(spec), known)
    ends = (np.where(visible, end, -np.inf) for end in (scores.value, scores.low, scores.high))
    masked = Bounds(next(ends), next(ends), next(ends), scores.may_be_nan & visible)
    sink = np.broadcast_to(given("sinks") if form.sinks else -np.inf, (len(rows), group, 1))
    with np.errstate(all="ignore"):
        out, lse = softmax_bounds(masked, v, given("v_scale").item() if form.fp8 else 1, spec.dtype, sink)
    for name, found in [("out", out), *[("lse", lse)] * form.lse]:
        stacked = (np.asarray(part)[None] for part in (found.value, found.low, found.high, found.may_be_nan))
        yield Expected(name, (None, tokens, heads), Bounds(*stacked))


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
