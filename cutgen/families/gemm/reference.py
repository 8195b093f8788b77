"""The float64 reference of each of a GEMM's outputs, with its error bound."""

from collections.abc import Iterator, Mapping

import numpy as np

from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import Array, Bounds, bound
from cutgen.epilogue.expected import Expected, OutputPart, Positions, Reader
from cutgen.epilogue.expr import Call
from cutgen.epilogue.quantise import BLOCK, sum_bounds
from cutgen.epilogue.steps import expected_of
from cutgen.families.gemm.accumulation import product
from cutgen.families.gemm.compute import COL, ROW, columns_of, functor, signature
from cutgen.families.gemm.form import Form, weight_format
from cutgen.families.sampling import spaced, whole_groups

_ROWS_OF_A_NORM = 8  # its sample has every column


def _known(spec: Spec, values: Mapping[str, Array]) -> dict[str, Bounds]:
    """Returns the bounds of every value that the functor is given: the accumulators and the inputs."""
    a, b = values["a"], values["b"]
    lowered, n = functor(spec), b.shape[-1]
    a_scale, b_scale = (
        values[name] if in_blocks else None
        for name, in_blocks in zip(("a_scale", "b_scale"), Form.of(spec).block_scales, strict=True)
    )
    if b_scale is not None and b_scale.shape[-1] != n:
        b_scale = b_scale[..., np.arange(n) // BLOCK]
    known = {}
    for half in lowered.accumulators:
        own = columns_of(spec, half, n)
        known[half] = product(
            spec, a, np.ascontiguousarray(b[..., own]), a_scale, None if b_scale is None else b_scale[..., own]
        )
    for read in lowered.reads:
        whole = values[read.input.name]
        known[read.name] = Bounds.in_fp32(whole[..., columns_of(spec, read.half, n)] if read.half else whole)
        if read.is_mean_square:
            total = sum_bounds(known[read.name], None)
            known[read.name] = bound(Call("div", ("total", float(max(a.shape[-1], 1)))), {"total": total})
    return known


def coordinates(rows: Array, columns: Array) -> dict[str, Bounds]:
    return {ROW: Bounds.in_fp32(rows[:, None]), COL: Bounds.in_fp32(columns)}


def reference(spec: Spec, values: Mapping[str, Array]) -> Bounds:
    """Returns the epilogue's bounds, from each argument as a float64 array of (batch, rows, columns)."""
    places = coordinates(np.arange(values["a"].shape[-2]), np.arange(values["b"].shape[-1] // spec.halves))
    return bound(functor(spec).expr, _known(spec, values) | places)


def expected(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    if not problem["m"] * problem["n"] * problem["batch"]:
        return
    lowered, weight, n = functor(spec), weight_format(spec), problem["n"]
    halves = [range(n)[columns_of(spec, half, n)] for half in lowered.accumulators]
    batches = spaced(problem["batch"], limit and 3)
    rows = spaced(problem["m"], limit and (_ROWS_OF_A_NORM if lowered.norm else limit))
    out_columns = whole_groups(len(halves[0]), None if lowered.norm else limit and 2 * limit, lowered.columns)
    product_columns = np.sort(np.concatenate([half.start + half.step * out_columns for half in halves]))

    def along(extent: Extent | None) -> Positions:
        if extent is None or extent.size == "k":
            return np.arange(extent.of(problem) if extent else 1)
        return rows if extent.size == "m" else (out_columns if extent.divisor > 1 else product_columns) // extent.group

    read = weight.dense_reader(problem, read)
    dense_b, packed = Argument("b", "weight", spec.b_dtype, Extent("k"), Extent("n")), weight.arguments()
    arguments = [dense_b, *(a for a in signature(spec).arguments if a.role != "output" and a not in packed)]
    known = _known(spec, {a.name: read(a.name, batches, along(a.rows), along(a.cols)) for a in arguments})
    known |= coordinates(rows, out_columns)
    out = bound(lowered.expr, known).broadcast_to((len(batches), len(rows), len(out_columns)))
    yield from expected_of(lowered.steps, OutputPart((batches, rows, out_columns), out, read, known, limit is None))
