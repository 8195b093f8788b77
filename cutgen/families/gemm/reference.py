"""The float64 reference of each of a GEMM's outputs, with its error bound."""

from collections.abc import Iterator, Mapping

import numpy as np

from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import Array, Bounds, bound
from cutgen.epilogue.expected import Expected, OutputPart, Positions, Reader, picked_rows
from cutgen.epilogue.expr import Call
from cutgen.epilogue.quantise import sum_bounds
from cutgen.epilogue.steps import expected_of
from cutgen.families.gemm.accumulation import product
from cutgen.families.gemm.compute import COL, ROW, columns_of, functor, picks, signature
from cutgen.families.gemm.form import weight_format
from cutgen.families.gemm.formats.dense import block_scales_of_b, blocks_of
from cutgen.families.rows import rows_of
from cutgen.families.sampling import spaced, whole_groups

_ROWS_OF_A_NORM, _ROWS_OF_ROW_STEPS = 8, 24  # their samples have every column
_WEIGHTS_OF_A_REDUCTION = 1 << 24  # in a sample, since a vocabulary's would take gigabytes in float64


def _known(spec: Spec, values: Mapping[str, Array]) -> dict[str, Bounds]:
    """Returns the bounds of every value that the functor is given: the accumulators and the inputs."""
    a, b = values["a"], values["b"]
    lowered, n = functor(spec), b.shape[-1]
    a_scale, b_scale = (
        values[name] if in_blocks else None
        for name, in_blocks in zip(("a_scale", "b_scale"), weight_format(spec).block_scales, strict=True)
    )
    if b_scale is not None and b_scale.shape[-1] != n:
        b_scale = b_scale[..., blocks_of(block_scales_of_b(spec).cols, n, None)]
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


def _part(spec: Spec, problem: Problem, read: Reader, batches: Array, rows: Array, columns: Array) -> OutputPart:
    """Returns some of the expression's values, before any step."""
    lowered, weight, n = functor(spec), weight_format(spec), problem["n"]
    halves = [range(n)[columns_of(spec, half, n)] for half in lowered.accumulators]
    product_columns = np.sort(np.concatenate([half.start + half.step * columns for half in halves]))

    def along(extent: Extent | None) -> Positions:
        if extent is None or extent.size == "k":
            return np.arange(extent.of(problem) if extent else 1)
        if extent.size == "n" and extent.group > 1:
            return blocks_of(extent, n, product_columns)
        return rows if extent.size == "m" else columns if extent.divisor > 1 else product_columns

    def value_of(argument: Argument) -> Array:
        if ids := picks(spec).get(argument.name):
            count = problem[rows_of(argument.name)]
            return picked_rows(read, argument.name, count, batches, read(ids, batches, rows), columns)
        return read(argument.name, batches, along(argument.rows), along(argument.cols))

    read = weight.dense_reader(problem, read)
    wanted = {"a", *(own.name for own in weight.later_arguments()), *(item.name for item in spec.inputs)}
    dense_b = Argument("b", "weight", spec.b_dtype, Extent("k"), Extent("n"))
    arguments = [dense_b, *(own for own in signature(spec).arguments if own.name in wanted)]
    known = _known(spec, {own.name: value_of(own) for own in arguments}) | coordinates(rows, columns)
    out = bound(lowered.expr, known).broadcast_to((len(batches), len(rows), len(columns)))
    return OutputPart((batches, rows, columns), out, read, known, sizes=problem.to_json())


def expected(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    if not problem["m"] * problem["n"] * problem["batch"]:
        return
    lowered, width = functor(spec), problem["n"] // spec.halves
    most_rows, most_columns = limit, limit and 2 * limit
    if lowered.norm:
        most_rows, most_columns = limit and _ROWS_OF_A_NORM, None
    elif lowered.row_steps:
        most_rows = limit and _ROWS_OF_ROW_STEPS
        most_columns = (
            limit and _WEIGHTS_OF_A_REDUCTION // max(problem["k"], 1) if lowered.row_steps[-1].MERGES else None
        )
    batches, rows = spaced(problem["batch"], limit and 3), spaced(problem["m"], most_rows)
    part = _part(spec, problem, read, batches, rows, whole_groups(width, most_columns, lowered.columns))
    part.is_whole = limit is None
    if len(part.columns) < width:
        part.other_columns = lambda reader, columns: _part(spec, problem, reader, batches, rows, columns).out
    yield from expected_of(lowered.steps, part)
