"""The float64 reference of each of a GEMM's outputs, with its error bound."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cutgen.core.signature import Extent
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import Bounds, bound
from cutgen.epilogue.expr import Call
from cutgen.epilogue.norm import norm_bounds
from cutgen.epilogue.quantise import BLOCK, amax_bounds, over_groups, scale_bounds
from cutgen.families.base import Expected, Reader
from cutgen.families.gemm import int4_testing, outputs, scales
from cutgen.families.gemm.compute import columns_of, functor, signature
from cutgen.families.gemm.sums import product
from cutgen.families.sampling import spaced, whole_groups

_ROWS_OF_A_NORM = 8  # its sample has every column


def _sum_of(terms: Bounds, group: int | None, count: int) -> Bounds:
    """Of up to `count` terms that are not negative, added in fp32 in any order."""
    value, low, high = (over_groups(np.add, end, group) for end in (terms.value, terms.low, terms.high))
    slack = (count + 8) * 2.0**-24
    return Bounds(value, low * (1 - slack), high * (1 + slack))


def _known(spec: Spec, values: Mapping[str, Any]) -> dict[str, Bounds]:
    """All that the functor is handed."""
    a, b = values["a"], values["b"]
    lowered, n = functor(spec), b.shape[-1]
    a_scale, b_scale = (
        values[name] if in_blocks else None
        for name, in_blocks in zip(("a_scale", "b_scale"), scales.in_blocks(spec), strict=True)
    )
    if b_scale is not None and b_scale.shape[-1] != n:
        b_scale = b_scale[..., np.arange(n) // BLOCK]
    known = {}
    for half in lowered.sums:
        own = columns_of(spec, half, n)
        known[half] = product(
            spec, a, np.ascontiguousarray(b[..., own]), a_scale, None if b_scale is None else b_scale[..., own]
        )
    for read in lowered.reads:
        whole = values[read.input.name]
        known[read.name] = Bounds.exactly(whole[..., columns_of(spec, read.half, n)] if read.half else whole)
        if read.is_mean_square:
            total = _sum_of(known[read.name], None, whole.shape[-1])
            known[read.name] = bound(Call("div", ("total", float(max(a.shape[-1], 1)))), {"total": total})
    return known


def reference(spec: Spec, values: Mapping[str, Any]) -> Bounds:
    """The epilogue's bounds, from each argument as a float64 array of (batch, rows, columns)."""
    return bound(functor(spec).expr, _known(spec, values))


def sample(spec: Spec, problem: Problem, limit: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Which rows and which columns of each argument a check of about `limit` output rows needs."""
    m, n, is_norm = problem["m"], problem["n"], outputs.whole_norm(spec)
    halves = [range(n)[columns_of(spec, half, n)] for half in functor(spec).sums]
    rows = spaced(m, limit and (_ROWS_OF_A_NORM if is_norm else limit))
    picked = whole_groups(len(halves[0]), None if is_norm else limit and 2 * limit, outputs.shared_columns(spec))
    columns = np.sort(np.concatenate([half.start + half.step * picked for half in halves]))

    def along(extent: Extent | None, name: str) -> Any:
        if extent is None or extent.size == "k":
            return np.arange(extent.of(problem) if extent else 1)
        if extent.size == "m":
            return rows
        blocks = (picked if extent.divisor > 1 else columns) // extent.group
        return blocks if name == "b_scale" else np.unique(blocks)

    arguments = signature(spec).arguments
    return {a.name: along(a.rows, a.name) for a in arguments}, {a.name: along(a.cols, a.name) for a in arguments}


def _spread_over(bounds: Bounds, shape: tuple[int, ...]) -> Bounds:
    return Bounds(
        *(np.broadcast_to(part, shape) for part in (bounds.value, bounds.low, bounds.high, bounds.may_be_nan))
    )


def _running_amax(before: Any, out: Bounds, is_sampled: bool) -> Bounds:
    largest = amax_bounds(out, None)
    value, low, high = (np.maximum(before, end.max(initial=0)) for end in (largest.value, largest.low, largest.high))
    return Bounds(value, low, np.full_like(high, np.inf) if is_sampled else high)


def expected(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    if not problem["m"] * problem["n"] * problem["batch"]:
        return
    if spec.b_dtype == "int4":
        spec, read = int4_testing.as_plain(spec, problem, read)
    rows, cols = sample(spec, problem, limit)
    batches, lowered = spaced(problem["batch"], limit and 3), functor(spec)
    index = {name: (batches, rows[name], cols[name]) for name in rows}
    values = {
        a.name: read(a.name, *index[a.name]) for a in signature(spec).arguments if a.role != "output" or a.updated
    }
    known, shape = _known(spec, values), tuple(map(len, index["out"]))
    out = _spread_over(bound(lowered.expr, known), shape)
    for extra in lowered.extras:
        stored = _spread_over(bound(extra.expr, known), shape)
        yield Expected(extra.name, index["out"], stored)
        if extra is lowered.extras[0] and outputs.begins_norm(spec):
            squares = bound(Call("power", ("x", 2.0)), {"x": stored})
            yield Expected("squares", index["squares"], _sum_of(squares, outputs.SQUARES_BLOCK, outputs.SQUARES_BLOCK))
    if norm := outputs.whole_norm(spec):
        weights = values["norm_weight"], values.get("norm_bias") if spec.trait("norm_bias") else None
        out = norm_bounds(out, norm, values["eps"], *weights, bool(spec.trait("norm_offset")), corrected=False)
    if spec.trait("amax"):
        yield Expected("amax", (), _running_amax(values["amax"], out, limit is not None))
    if spec.trait("scale_out") == "1x128":
        yield Expected("out_scale", index["out_scale"], scale_bounds(out, spec.out_dtype, BLOCK))
    scales_of_out = batches, rows["out"], cols["out"] // BLOCK
    yield Expected(
        "out",
        index["out"],
        out,
        (lambda after: after("out_scale", *scales_of_out)) if spec.trait("scale_out") else None,
    )
