"""What the GEMM and norm families share about row steps and tables: their sizes, cases and test data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import Options
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Signature
from cutgen.core.spec import Problem
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.rows.base import RowStep
from cutgen.families.base import Case

WILD = "indices out of range"  # a Case's flavour
SIZE_OPTIONS = {"kv_heads": "kv_heads", "page_size": "page"}  # each with the size that it sets
_TABLE_PREFIX = "rows_of_"
_TESTED_TABLE_ROWS = 97


def rows_of(table: str) -> str:
    """Returns the name of the size that counts a table's rows."""
    return _TABLE_PREFIX + table


def signature_with(
    steps: Sequence[RowStep], sizes: Iterable[str], arguments: Sequence[Argument], out: Argument
) -> Signature:
    """Returns a Signature that ends in the steps' inputs. One that is there already, such as eps, is shared."""
    later = [own for step in steps for own in step.last_arguments(out) if own not in arguments]
    tables = [own.rows.size for own in arguments if own.rows and own.rows.size.startswith(_TABLE_PREFIX)]
    keywords = {name: default for step in steps for name, default in step.keywords.items()}
    sizes = dict.fromkeys([*sizes, *tables, *(size for step in steps for size in step.SIZES)])
    return Signature(tuple(sizes), (*arguments, *later), keywords=tuple(keywords.items()))


def completed(signature: Signature, steps: Sequence[RowStep], problem: Problem, **given: int) -> Problem:
    """Returns a problem with the further sizes of the steps and of any tables."""
    sizes = {size: _TESTED_TABLE_ROWS for size in signature.sizes if size.startswith(_TABLE_PREFIX)} | problem.to_json()
    for step in steps:
        sizes |= step.sizes_for(sizes | given)
    return Problem.of(**sizes)


def fitted(signature: Signature, steps: Sequence[RowStep], problem: Problem, **given: int) -> Problem:
    """Returns the nearest problem that the steps take."""
    n = problem["n"]
    for step in steps:
        n = step.nearest_width(n)
    return completed(signature, steps, Problem.of(**problem.to_json() | {"n": n}), **given)


def asked_problem(signature: Signature, steps: Sequence[RowStep], problem: Problem, options: Options) -> Problem:
    """Returns the problem that --shape and the other sizes describe, or refuses one that the steps do not take."""
    problem = completed(signature, steps, problem, **{name: options[name] for name in SIZE_OPTIONS if name in options})
    if reason := next(filter(None, (step.why_not(problem.to_json()) for step in steps)), None):
        raise Refused(reason, "shape")
    return problem


def size_options(problem: Problem) -> dict[str, int]:
    sizes = problem.to_json()
    return {name: sizes[size] for name, size in SIZE_OPTIONS.items() if sizes.get(size)}


def cases(signature: Signature, steps: Sequence[RowStep], usual: Sequence[Case], k: int) -> list[Case]:
    """Returns a kernel's usual cases at widths that its steps take, and those that the steps add."""
    runs = [replace(case, problem=fitted(signature, steps, case.problem)) for case in usual]
    if any(argument.role == "index" for argument in signature.arguments) or steps:
        odd = {"page_size": 5, "col_offset": 70_001}
        for m, n, batch, placement in ((77, 1100, 1, "padded"), (19, 60, 3, "unaligned"), (33, 128, 2, "packed")):
            problem = fitted(signature, steps, Problem.gemm(m, n, k, batch), **odd)
            runs.append(Case(problem, placement=placement, shared_weight=batch == 2, flavour=WILD))
    if any(step.MERGES for step in steps):  # more spans than the merge's threads take at once, with ties between them
        runs.append(Case(fitted(signature, steps, Problem.gemm(2, 540_001, 1)), integers=True))
    if "kv_heads" in signature.sizes:  # a projection with no Q, as in cross-attention
        problem = fitted(signature, steps, Problem.gemm(9, 1, k))
        wide = Problem.gemm(9, problem["n"] // 3 * 4, k)
        runs.append(Case(completed(signature, steps, wide, kv_heads=2)))
    return runs


def draw(steps: Sequence[RowStep], name: str, shape: Shape, rng: Generator) -> ArrayLike | None:
    return next((drawn for step in steps if (drawn := step.draw(name, shape, rng)) is not None), None)


def arrange(steps: Sequence[RowStep], case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
    for step in steps:
        step.arrange(arrays, case.problem.to_json(), case.flavour == WILD, rng)


def bytes_moved(signature: Signature, problem: Problem) -> int | None:
    """Counts only the rows that a call touches of a table or a cache. Returns None if it has neither."""

    def is_indexed(argument: Argument) -> bool:
        return bool(argument.rows and argument.role != "weight" and argument.rows.size not in ("m", "n", "k"))

    def size_of(argument: Argument) -> int:
        stack, rows, *rest = signature.full_shape(argument, problem)
        lines = min(stack * rows, problem["m"] * problem["batch"]) if is_indexed(argument) else stack * rows
        return lines * math.prod(rest) * DTYPES[argument.dtype].size

    arrays = [argument for argument in signature.arguments if not argument.is_scalar]
    return sum(map(size_of, arrays)) if any(map(is_indexed, arrays)) else None
