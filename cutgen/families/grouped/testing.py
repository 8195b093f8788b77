"""The problems on which a grouped kernel is verified and timed."""

import math

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.expected import Reader
from cutgen.families.base import Case, weight_deviation
from cutgen.families.grouped.compute import routing_of, rows_of, signature, sized
from cutgen.families.grouped.form import Form
from cutgen.families.grouped.reference import SAMPLED_WEIGHTS, layer_experts
from cutgen.families.grouped.routes import ends_of
from cutgen.families.grouped.weights import NAMES, is_decoded, products, takes_width
from cutgen.families.shared_memory import ceil_div, round_up


def describe(problem: Problem) -> str:
    sizes = problem.to_json()
    extras = [f", {word} {sizes[name]}" for name, word in (("top_k", "top"), ("skew", "skew")) if sizes.get(name)]
    return f"{sizes['m']}x{sizes['n']}x{sizes['k']}, {sizes['experts']} experts{''.join(extras)}"


def flops(problem: Problem) -> int:
    return 2 * rows_of(problem) * (problem["n"] + problem.to_json().get("intermediate", 0)) * problem["k"]


def default_problem(recipe: Recipe) -> Problem:
    """Returns a Problem in which each expert's rows nearly fill a tile."""
    rows = 32 * recipe.config.tile[1] * recipe.config.cluster[1] * 7 // 8
    return sized(recipe.spec, rows // 4 if routing_of(recipe.spec) == "layer" else rows, 1536, 2048, 32, 4)


def _nonzero_choices(spec: Spec, problem: Problem, shape: Shape) -> Array | bool:
    """Returns which router weights are not zero. The reference can afford one very large expert a token."""
    top_k = problem["top_k"]
    if routing_of(spec) != "layer" or problem["n"] * problem["k"] * top_k <= SAMPLED_WEIGHTS:
        return True
    token, choice = np.divmod(np.arange(math.prod(shape)).reshape(shape), top_k)
    return np.asarray(choice == token % top_k)


def draw(spec: Spec, case: Case, argument: Argument, shape: Shape, rng: Generator) -> ArrayLike | None:
    """Draws FP8 weights of ordinary size, with scales that bring the accumulators near 1."""
    for product in products(spec):
        name = next((own.name for own in product.weight.arguments() if product.name(own.name) == argument.name), None)
        if name and (drawn := product.weight.draw(case, name, shape, rng)) is not None:
            return drawn
    is_scale = argument.name.endswith("_scale") and argument.name in NAMES
    if case.integers:
        if argument.name == "b" and routing_of(spec) == "layer":  # mostly zeros, so that two products stay in range
            return rng.integers(-1, 2, shape) * (rng.random(shape) < 16 / max(case.problem["k"], 32))
        return rng.integers(1, 3, shape) if is_scale else None
    if is_scale:
        return rng.uniform(0.5, 1.5, shape) * (weight_deviation(case.problem) if argument.stack else 1)
    if argument.name == "topk_weights":
        return rng.uniform(0, 1, shape) * _nonzero_choices(spec, case.problem, shape)
    return rng.standard_normal(shape, np.float32) if (argument.role, argument.dtype) == ("weight", "e4m3") else None


def bytes_moved(spec: Spec, problem: Problem, read: Reader) -> int:
    """Returns the bytes of every argument, without those of the experts that have no rows."""
    if routing_of(spec) == "layer":
        busy = len(set(layer_experts(spec, problem, read).ravel()) - {-1})
    else:
        busy = int(np.count_nonzero(np.diff(ends_of(read("offsets").ravel(), problem["m"]), prepend=0)))
    arguments = signature(spec)
    return sum(
        (busy if own.stack else 1) * math.prod(arguments.full_shape(own, problem)[1:]) * DTYPES[own.dtype].size
        for own in arguments.arguments
    )


def cases(recipe: Recipe) -> list[Case]:
    spec, config = recipe.spec, recipe.config
    halves, layer = spec.halves, routing_of(spec) == "layer"
    n, span, k = config.tile[0] // halves, config.tile[1] * config.cluster[1], config.tile[2]

    def size(rows: int, width: int, depth: int, experts: int, top_k: int = 2, skew: int = 0) -> Problem:
        m = ceil_div(rows, top_k) if layer else rows
        width = width if takes_width(spec, width) else round_up(width, 64)
        return sized(spec, m, width * halves, depth, experts, top_k, skew)

    # More K tiles than stages, experts of one tile and of several, and weights that a tile overhangs.
    ragged = size(3 * span + 8, n + 24, (config.stages + 1) * k + 16, 4, skew=150)
    odd = size(span + 9, n + 3, k + 7, 3, 3)
    small = size(75, 40, k + 16, 7, 3)
    # Several tiles for every block, so that the stages and the result buffers wrap from one tile to the next.
    many = size(6 * HOPPER.typical_sms, 8, k + 16, 4 * HOPPER.typical_sms + 5)
    many_rows = size((HOPPER.typical_sms // config.cluster[1] // 2 + 3) * span, 2 * n + 8, 16, 2, 1)
    kinds = span // 8 + 1
    flavours = ["one expert", "wild routing", "NaN"]
    if not layer:
        flavours.append("spare rows")
    runs = [
        Case(size(span, n, k, 1, 1), integers=True),
        Case(ragged, integers=True, placement="padded"),
        Case(ragged, scalars="pointers"),
        Case(size(4 * kinds * kinds + 8, 16, k, kinds, 1), integers=True, flavour="every width"),
        Case(odd, integers=True, placement="unaligned"),
        Case(odd, placement="padded"),
        Case(size(1, 1, 1, 1, 1)),
        Case(size(24, 40, 4112, 2), integers=True),
        Case(size(90, 24, k, 70, 9), flavour="empty experts"),
        *(Case(small, flavour=word) for word in flavours),
        Case(size(span + 8, 40, 0, 5), flavour="empty experts"),
        Case(size(0, 40, k, 3)),
        Case(size(24, 0, k, 3)),
        Case(size(24, 40, k, 0)),
        Case(many, integers=True),
        Case(many_rows, integers=True),
    ]
    arguments, output = signature(spec).arguments, signature(spec).output
    if any((a.role, a.axes, a.dtype) == ("input", output.axes, output.dtype) for a in arguments):
        runs += [Case(many, in_place=True), Case(odd, in_place=True)]
    if layer and (spec.dtype, spec.layout[0]) == (spec.out_dtype, spec.layout[2]):
        runs.append(Case(small, aliases=(("out", "a"),)))
    if layer:  # a sort by several blocks, of more experts than they have threads
        runs.append(Case(size(5000, 8, 16, 1100, 5, skew=200), flavour="wild routing"))
    if is_decoded(spec):  # tables that TMA reads in place, and more blocks of K than a warp has lanes
        runs += [Case(size(span + 1, n + 32, (2 * config.stages + 1) * k + 32, 3)), Case(size(9, 24, 8352, 2))]
    if Form.of(spec).expert_map:
        runs.append(Case(Problem.of(**small.to_json() | {"all_experts": 20})))
    if any(argument.unread_if_zero for argument in arguments):
        runs.append(Case(small, scalars="zeros"))
    return runs
