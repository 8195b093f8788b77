"""The problems on which a grouped kernel is verified and timed."""

import math
from typing import Any

import numpy as np

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.epilogue.expected import Reader
from cutgen.families.base import Case
from cutgen.families.grouped.compute import is_scaled, routing_of, rows_of, signature, sized
from cutgen.families.grouped.form import Form
from cutgen.families.grouped.reference import SAMPLED_WEIGHTS, layer_experts
from cutgen.families.grouped.routes import ends_of


def describe(problem: Problem) -> str:
    sizes = problem.to_json()
    extras = [f", {word} {sizes[name]}" for name, word in (("top_k", "top"), ("skew", "skew")) if sizes.get(name)]
    return f"{sizes['m']}x{sizes['n']}x{sizes['k']}, {sizes['experts']} experts{''.join(extras)}"


def flops(problem: Problem) -> int:
    return 2 * rows_of(problem) * (problem["n"] + problem.to_json().get("intermediate", 0)) * problem["k"]


def default_problem(recipe: Recipe) -> Problem:
    """Each expert's rows nearly fill a tile."""
    rows = 32 * recipe.config.tile[1] * recipe.config.cluster[1] * 7 // 8
    return sized(recipe.spec, rows // 4 if routing_of(recipe.spec) == "layer" else rows, 1536, 2048, 32, 4)


def _heeded(spec: Spec, problem: Problem, shape: Any) -> Any:
    """Which router weights are not zero. The reference can afford only one very large expert for each token."""
    top_k = problem["top_k"]
    if routing_of(spec) != "layer" or problem["n"] * problem["k"] * top_k <= SAMPLED_WEIGHTS:
        return True
    token, choice = np.divmod(np.arange(math.prod(shape)).reshape(shape), top_k)
    return choice == token % top_k


def draw(spec: Spec, case: Case, argument: Argument, shape: Any, rng: Any) -> Any:
    """FP8 weights are of ordinary size, and their scales bring the sums near 1."""
    is_scale = argument.name.endswith("_scale") and argument.role != "input"
    if case.integers:
        if argument.name == "b" and routing_of(spec) == "layer":  # mostly zeros, so that two products stay in range
            return rng.integers(-1, 2, shape) * (rng.random(shape) < 16 / max(case.problem["k"], 32))
        return rng.integers(1, 3, shape) if is_scale else None
    if is_scale:
        return rng.uniform(0.5, 1.5, shape) * (
            1 / math.sqrt(max(case.problem["k"], 1)) if argument.role == "weight" else 1
        )
    if argument.name == "topk_weights":
        return rng.uniform(0, 1, shape) * _heeded(spec, case.problem, shape)
    return rng.standard_normal(shape, np.float32) if argument.role == "weight" and is_scaled(spec) else None


def bytes_moved(spec: Spec, problem: Problem, read: Reader) -> int:
    """An expert with no rows costs nothing."""
    if routing_of(spec) == "layer":
        busy = len(set(layer_experts(spec, problem, read).ravel()) - {-1})
    else:
        busy = int(np.count_nonzero(np.diff(ends_of(read("offsets").ravel(), problem["m"]), prepend=0)))
    return sum(
        (busy if argument.stack else 1) * math.prod(argument.shape(problem)) * DTYPES[argument.dtype].size
        for argument in signature(spec).arguments
    )


def cases(recipe: Recipe) -> list[Case]:
    spec, config = recipe.spec, recipe.config
    halves, layer = spec.halves, routing_of(spec) == "layer"
    n, span, k = config.tile[0] // halves, config.tile[1] * config.cluster[1], config.tile[2]
    step = 64 if spec.gating == "halves" and is_scaled(spec) else 1

    def size(rows: int, width: int, depth: int, experts: int, top_k: int = 2, skew: int = 0) -> Problem:
        m = -(-rows // top_k) if layer else rows
        return sized(spec, m, -(-width // step) * step * halves, depth, experts, top_k, skew)

    # More steps than stages, experts of one tile and of several, and weights that a tile overhangs.
    ragged = size(3 * span + 8, n + 24, (config.stages + 1) * k + 16, 4, skew=150)
    odd = size(span + 9, n + 3, k + 7, 3, 3)
    small = size(75, 40, k + 16, 7, 3)
    # Several tiles for every block, so that the stages and the results' lines wrap from one tile to the next.
    many = size(6 * HOPPER.typical_sms, 8, k + 16, 4 * HOPPER.typical_sms + 5)
    tall = size((HOPPER.typical_sms // config.cluster[1] // 2 + 3) * span, 2 * n + 8, 16, 2, 1)
    kinds = span // 8 + 1
    found = [
        Case(size(span, n, k, 1, 1), integers=True),
        Case(ragged, integers=True, placement="padded"),
        Case(ragged, scalars="pointers"),
        Case(size(4 * kinds * kinds + 8, 16, k, kinds, 1), integers=True, flavour="every width"),
        Case(odd, integers=True, placement="unaligned"),
        Case(odd, placement="padded"),
        Case(size(1, 1, 1, 1, 1)),
        Case(size(24, 40, 4112, 2), integers=True),
        Case(size(90, 24, k, 70, 9), flavour="empty experts"),
        *(Case(small, flavour=word) for word in ("one expert", "wild routing", "NaN", *["spare rows"] * (not layer))),
        Case(size(span + 8, 40, 0, 5), flavour="empty experts"),
        Case(size(0, 40, k, 3)),
        Case(size(24, 0, k, 3)),
        Case(size(24, 40, k, 0)),
        Case(many, integers=True),
        Case(tall, integers=True),
    ]
    arguments, output = signature(spec).arguments, signature(spec).output
    if any((a.role, a.axes, a.dtype) == ("input", output.axes, output.dtype) for a in arguments):
        found += [Case(many, in_place=True), Case(odd, in_place=True)]
    if layer and (spec.dtype, spec.layout[0]) == (spec.out_dtype, spec.layout[2]):
        found.append(Case(small, aliases=(("out", "a"),)))
    if layer:  # a sort by several blocks, of more experts than they have threads
        found.append(Case(size(5000, 8, 16, 1100, 5, skew=200), flavour="wild routing"))
    if Form.of(spec).expert_map:
        found.append(Case(Problem.of(**small.to_json() | {"all_experts": 20})))
    if any(argument.unread_if_zero for argument in arguments):
        found.append(Case(small, scalars="zeros"))
    return found
