"""How a GEMM is verified: the problems to run, and their data."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.arch import ARCHS
from cutgen.core.dtypes import LARGEST
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.steps import SQUARES_BLOCK
from cutgen.families import rows
from cutgen.families.base import Case, weight_deviation
from cutgen.families.gemm.compute import can_run_in_place, functor, picks, signature, written_inputs
from cutgen.families.gemm.form import FP8, Form, weight_format
from cutgen.families.gemm.kernels import serving

_FAR_SHARE = 0.1
_INT8_DEVIATION = 74  # of uniformly random values


def default_problem(recipe: Recipe) -> Problem:
    steps = functor(recipe.spec).row_steps
    m, n = recipe.config.tile[1] if recipe.config.swap else 4096, steps[-1].USUAL_WIDTH if steps else 4096
    return rows.fitted(signature(recipe.spec), steps, Problem.gemm(m, n, 4096))


def cases(recipe: Recipe) -> list[Case]:
    spec, config = recipe.spec, recipe.config
    m, n = config.tile[1::-1] if config.swap else config.tile[:2]
    k = config.tile[2]
    n //= spec.halves

    def size(height: int, width: int, depth: int, batch: int = 1) -> Problem:
        return Problem.gemm(height, width * spec.halves, depth, batch)

    # More K tiles than stages, and tiles that a cluster overhangs.
    ragged = size(2 * m + 8, 2 * n + 24, (config.stages + 1) * k + 8)
    odd = size(m + 1, n + 3, k + 7)
    square = max(m, n) + 8  # where a vector on the wrong axis still fits
    # Several tiles for every block, so that the pipeline and the store buffers wrap from one tile to the next.
    many = size(8, 24, 3 * k + 8, 4 * ARCHS[config.arch].typical_sms + 5)
    runs = [
        Case(size(m, n, k), integers=True),
        Case(ragged, integers=True, placement="padded"),
        Case(ragged),
        Case(size(square, square, 2 * k), scalars="pointers"),
        Case(odd, integers=True, placement="unaligned"),
        Case(odd, placement="padded"),
        Case(size(1, 1, 1)),
        Case(size(1, 3 * n + 1, 2 * k)),
        Case(size(3 * m - 1, 1, 1)),
        Case(size(24, 40, 4104), integers=True),
        Case(size(m + 8, 40, 0)),
        Case(size(0, 40, k)),
        Case(size(24, 0, k)),
        Case(size(24, n + 8, k, 3), placement="padded", shared_weight=True),
        Case(size(24, 40, k, 3), shared_weight=True),
        Case(size(13, 21, 35, 2), placement="unaligned"),
        Case(many, integers=True),
    ]
    if can_run_in_place(spec):
        runs += [Case(many, in_place=True), Case(odd, in_place=True)]
    if any(argument.unread_if_zero for argument in signature(spec).arguments):
        runs.append(Case(many, scalars="zeros"))
    if spec.dtype in FP8:  # without promotion, most of such a sum would be lost
        runs.append(Case(size(8, 16, 16384), flavour="positive"))
    if spec.dtype == "int8":  # accumulators that fp32 could not hold
        runs.append(Case(size(8, 16, 8200), flavour="extreme"))
    matrices = {item.dtype: item.name for item in spec.inputs if item.shape == "mn" and item.name not in picks(spec)}
    for extra in functor(spec).extras:
        if extra.dtype in matrices:
            runs += [Case(problem, aliases=((extra.name, matrices[extra.dtype]),)) for problem in (many, odd)]
    mainloop = serving(spec, config.arch).get(config.mainloop)  # the ladder's kernels have none
    runs += mainloop.cases(recipe) if mainloop else []
    return rows.cases(signature(spec), functor(spec).row_steps, runs, k + 8)


def draw(spec: Spec, case: Case, argument: Argument, shape: Shape, rng: Generator) -> ArrayLike | None:
    """Draws values that fill their type's range, and scales that bring them near 1. Powers of two stay exact."""
    name, form, weight, deviation = argument.name, Form.of(spec), weight_format(spec), weight_deviation(case.problem)
    if argument in weight.arguments() and (drawn := weight.draw(case, name, shape, rng)) is not None:
        return drawn
    if name in ("a", "b") and argument.dtype in FP8 and not case.integers:
        is_scaled = name == "a" or form.scale_b
        values = rng.standard_normal(shape, np.float32) * (1 if is_scaled else deviation)
        return np.abs(values) if case.flavour == "positive" else values
    if name in ("a", "b") and case.flavour == "extreme":
        return rng.integers(-128, -120, shape)
    if (of_step := rows.draw(functor(spec).row_steps, name, shape, rng)) is not None:
        return of_step
    if name in {item.name for item in written_inputs(spec)}:
        if argument.dtype == "int32":  # mostly within its table, or else the columns, with which it may be compared
            most = next(
                (case.problem[rows.rows_of(t)] for t, ids in picks(spec).items() if ids == name), case.problem["n"]
            )
            anywhere = rng.integers(-(2**31), 2**31, shape)
            return np.where(rng.random(shape) < _FAR_SHARE, anywhere, rng.integers(0, most + 1, shape))
        is_shifted = case.flavour == "far from zero" and name in ("bias", "residual")
        return 300 + rng.standard_normal(shape) if is_shifted else None
    name = "b_scale" if name == weight.column_factor else name
    if {"a_scale": form.scale_a, "b_scale": form.scale_b or weight.column_factor, "out_scale": form.scale_out}.get(
        name
    ):
        if case.integers:
            return 2.0 ** rng.integers(-1, 2, shape)
        usual = {"a_scale": 1.0, "b_scale": deviation, "out_scale": 2.5 / LARGEST.get(spec.out_dtype, 1)}
        stored = _INT8_DEVIATION if spec.dtype == "int8" and name != "out_scale" else 1
        return rng.uniform(0.5, 1.5, shape) * usual[name] / stored
    draws: dict[str, Callable[[], Array]] = {
        "a_zero": lambda: rng.integers(-128, 128, shape),
        "b_sums": lambda: np.rint(rng.standard_normal(shape) * _INT8_DEVIATION / deviation),
        "a_squares": lambda: rng.uniform(0.1, 3, shape) * SQUARES_BLOCK,
        "eps": lambda: rng.uniform(0.01, 0.1, shape),
        "amax": lambda: rng.choice([0.0, 0.5], shape),
    }
    return draws[name]() if name in draws else None


def arrange(spec: Spec, case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
    rows.arrange(functor(spec).row_steps, case, arrays, rng)
