"""How a norm kernel is verified: the problems to run, their data, and the float64 reference."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.dtypes import LARGEST
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.epilogue.bounds import Array, Bounds, bound
from cutgen.epilogue.expected import Expected, OutputPart, Reader, picked_rows
from cutgen.epilogue.expr import Call
from cutgen.epilogue.norm import as_stored
from cutgen.epilogue.quantise import BLOCK
from cutgen.epilogue.rows.base import scatter_wild
from cutgen.epilogue.steps import expected_of
from cutgen.families import rows as of_rows
from cutgen.families.base import Case
from cutgen.families.norm.compute import row_steps, rows_of, signature, steps_of, type_of
from cutgen.families.norm.form import Form
from cutgen.families.norm.kernels import CHUNK, widest_row
from cutgen.families.sampling import spaced

_SAMPLED_ELEMENTS = 1 << 20


def cases(recipe: Recipe) -> list[Case]:
    spec, lane, widest = recipe.spec, CHUNK * recipe.config.stages, widest_row(recipe.config)
    several_warps, wide = rows_of(5, 200 * lane + CHUNK), rows_of(2, widest + 1160)
    runs = [
        Case(rows_of(3, 4096)),
        Case(several_warps, placement="padded", scalars="pointers"),
        Case(rows_of(5, 70 * lane + 3), placement="unaligned"),
        Case(rows_of(3, 32 * lane), placement="unaligned"),
        Case(rows_of(1, widest)),
        Case(wide, placement="padded"),
        Case(rows_of(2, widest + 131), placement="unaligned"),
        # Rows that share a warp or a block, and overhang the last.
        Case(rows_of(7, 24, 3), placement="padded"),
        Case(rows_of(601, 136), integers=True),
        Case(rows_of(135, 33 * lane, 3), shared_weight=True),
        Case(rows_of(9, 37, 2), placement="unaligned", scalars="pointers"),
        Case(rows_of(1, 1)),
        Case(rows_of(0, 40)),
        Case(rows_of(3, 0)),
        *(Case(problem, flavour="offset") for problem in (several_warps, rows_of(5, 203), wide)),
        *(Case(rows_of(8, n), flavour="extremes") for n in (1032, 203)),
    ]
    x, out = signature(spec).arguments[0], signature(spec).output
    aliases = [("out", "x")] if (out.dtype, out.axes) == (x.dtype, x.axes) else []
    if Form.of(spec).residual:
        aliases.append(("residual_out", "residual"))
    in_place = (several_warps, rows_of(5, 203), wide) if aliases else ()
    runs += [Case(problem, aliases=tuple(aliases)) for problem in in_place]
    return of_rows.cases(signature(spec), row_steps(spec), runs, 1)


def draw(spec: Spec, case: Case, argument: Argument, shape: Shape, rng: Generator) -> ArrayLike | None:
    if argument.name == "eps":  # usually large enough that leaving it out would show
        return np.full(shape, 1e-6 if case.flavour else 0.0625)
    if argument.name == "out_scale":  # a few values saturate
        return np.full(shape, 3.3 / LARGEST[spec.out_dtype])
    return of_rows.draw(row_steps(spec), argument.name, shape, rng)


def arrange(spec: Spec, case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
    of_rows.arrange(row_steps(spec), case, arrays, rng)
    if Form.of(spec).gather:
        count = case.problem[of_rows.rows_of("x")]
        arrays["ids"][...] = rng.integers(0, 8 if case.flavour == "extremes" else count, arrays["ids"].shape)
        if case.flavour == of_rows.WILD:
            scatter_wild(arrays["ids"], count, rng)
    if case.flavour == "offset":  # each row's spread is a few of its type's last bits
        x = arrays["x"]
        mean = {"bf16": 2.0**7, "fp16": 2.0**10, "fp32": 2.0**20}[spec.dtype] * rng.uniform(0.6, 1.9, (*x.shape[:2], 1))
        x[...] = (mean + x.astype(np.float64)).astype(np.float32)
    elif case.flavour == "extremes":
        x = arrays["x"][0]
        for rows in (arrays[name][0] for name in ("x", "residual") if name in arrays):
            rows[0], rows[1], rows[2, :BLOCK] = 0, 3.1, 0
            rows[3] = rows[3].astype(np.float32) * np.float32(1e-4)
        x[4, 0], x[5, -1] = 3e4, -3e4  # as large as some models' first tokens
        x[6, 5], x[7, 130] = (
            np.nan,
            0 if Form.of(spec).scale_out and not Form.of(spec).norm else np.inf,
        )  # these must stay within their rows


def expected(spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
    n = problem["n"]
    batches = spaced(problem["batch"], limit and 4)
    rows = spaced(problem["m"], limit and max(min(limit, _SAMPLED_ELEMENTS // max(n * len(batches), 1)), 2))
    index = batches, rows, None
    if Form.of(spec).gather:
        values = Bounds.exactly(picked_rows(read, "x", problem[of_rows.rows_of("x")], batches, read("ids", *index)))
    else:
        values = Bounds.exactly(read("x", *index))
    if Form.of(spec).scale_a:
        values = bound(Call("mul", ("x", "scale")), {"x": values, "scale": Bounds.exactly(read("a_scale"))})
    if Form.of(spec).residual:
        terms = {"x": values, "residual": Bounds.exactly(read("residual", *index))}
        values = bound(Call("add", ("x", "residual")), terms)
        yield Expected("residual_out", index, values)
        values = as_stored(values, type_of(spec, "residual"))
    yield from expected_of(steps_of(spec), OutputPart(index, values, read, {}, sizes=problem.to_json()))
