"""Routings for tests and timing, and how a kernel reads one."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import Array
from cutgen.families.base import Case
from cutgen.families.grouped.compute import routing_of, rows_of
from cutgen.families.shared_memory import ceil_div

_INT32 = np.iinfo(np.int32)
_MOST_DRAWS = 1 << 22  # at once


def _popularity(problem: Problem, experts: int, rng: Generator) -> Array:
    """Returns each expert's probability. The expert of rank r has the weight 1 / r ** (skew / 100)."""
    weights = rng.permutation(np.arange(1.0, experts + 1) ** (-problem.to_json().get("skew", 0) / 100))
    return np.asarray(weights / weights.sum())


def choose_experts(problem: Problem, tokens: int, top_k: int, experts: int, rng: Generator) -> Array:
    """Returns each token's experts, which differ from one another while there are enough."""
    if not (tokens and top_k and experts):
        return np.zeros((tokens, top_k), np.int64)
    popularity = _popularity(problem, experts, rng)
    if top_k == 1:
        return rng.choice(experts, (tokens, 1), p=popularity)
    parts = np.array_split(np.arange(tokens), ceil_div(tokens * experts, _MOST_DRAWS))
    arrivals = (rng.standard_exponential((len(part), experts)) / popularity for part in parts)
    return np.concatenate([np.argsort(times)[:, np.arange(top_k) % experts] for times in arrivals])


@lru_cache(maxsize=256)
def typical_counts(problem: Problem) -> Array:
    """Returns the rows of each expert that has any, in a routing like those that are timed."""
    rng, experts = np.random.default_rng(0), min(problem["experts"], _MOST_DRAWS)
    counts = rng.multinomial(rows_of(problem), _popularity(problem, experts, rng)) if experts else np.zeros(0, int)
    return counts[counts > 0]


def ends_of(offsets: Array, rows: int) -> Array:
    """Returns each expert's last offset, clamped as the kernel does: between the one before it and `rows`."""
    return np.maximum.accumulate(np.clip(offsets, 0, rows))


def local_experts(ids: Array, expert_map: Array | None, experts: int) -> Array:
    """Returns each id's place among the weights, or -1."""
    if expert_map is not None:
        ids = np.append(expert_map, -1)[np.where((ids >= 0) & (ids < len(expert_map)), ids, -1)]
    return np.where((ids >= 0) & (ids < experts), ids, -1)


def _spoil(array: Array, beyond: int, rng: Generator) -> None:
    """Gives a quarter of the elements values that name nothing."""
    wild = [-1, beyond, beyond + 1, _INT32.max, _INT32.min]
    if array.dtype == np.int64:
        wild.append(1 << 32)
    array[...] = np.where(rng.random(array.shape) < 0.25, rng.choice(wild, array.shape), array)


def _flavoured(case: Case, ids: Array, experts: int) -> Array:
    if case.flavour == "one expert":
        return np.full_like(ids, experts - 1)
    if case.flavour == "empty experts":
        return np.asarray(ids // 3 * 3)
    if case.flavour == "every width":  # expert e has 8e + 1 to 8e + 8 rows, and the last takes what is left
        ends = np.cumsum([8 * expert + 1 + expert * 3 % 8 for expert in range(experts - 1)])
        return np.searchsorted(ends, np.arange(ids.size), "right").reshape(ids.shape[::-1]).T
    return ids


def _arrange_layer(case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
    problem, ids = case.problem, arrays["topk_ids"]
    known = problem["all_experts"] if "expert_map" in arrays else problem["experts"]
    ids[0] = _flavoured(case, choose_experts(problem, problem["m"], problem["top_k"], known, rng), known)
    if "expert_map" in arrays:
        places = rng.permutation(known)
        arrays["expert_map"][0, :, 0] = np.where(places < problem["experts"], places, -1)
    for name in ("topk_ids", "expert_map") if case.flavour == "wild routing" else ():
        if name in arrays:
            _spoil(arrays[name], known, rng)


def _arrange_rows(case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
    sizes = case.problem.to_json()
    rows, experts, top_k = sizes["m"], sizes["experts"], sizes.get("top_k", 1)
    ids = _flavoured(case, choose_experts(case.problem, sizes.get("tokens", rows), top_k, experts, rng), experts)
    order = np.argsort(ids.ravel()[:rows], kind="stable")
    kept = rows * 2 // 3 if case.flavour == "spare rows" else rows
    arrays["offsets"][0, :, 0] = np.searchsorted(ids.ravel()[order[:kept]], np.arange(experts), "right")
    if "token_ids" in arrays:
        arrays["token_ids"][0, :, 0] = order // top_k
    if "positions" in arrays:
        arrays["positions"][0] = np.append(np.argsort(order), np.full(ids.size - rows, -1)).reshape(ids.shape)
    if case.flavour == "wild routing":
        arrays["offsets"][0, 1:-1:3, 0] = rng.choice([-1, 1, _INT32.min], len(range(1, experts - 1, 3)))
        arrays["offsets"][0, -2, 0] = _INT32.max
        for name, beyond in (("token_ids", "tokens"), ("positions", "m")):
            if name in arrays:
                _spoil(arrays[name], sizes[beyond], rng)


def arrange(spec: Spec, case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
    (_arrange_layer if routing_of(spec) == "layer" else _arrange_rows)(case, arrays, rng)
    if case.flavour == "NaN":
        arrays["a"][0, ::7] = np.nan
        if arrays["b"].dtype != np.int32:  # packed values have no NaN
            arrays["b"][1] = np.nan
