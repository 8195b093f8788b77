"""Fills in the choices that a request leaves out."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from cutgen.core.arch import BLACKWELL, HOPPER
from cutgen.core.errors import Refused
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.epilogue.quantise import BLOCK
from cutgen.families import search
from cutgen.families.base import Assessment
from cutgen.families.gemm import blackwell, compute, features, hopper, outputs, scales
from cutgen.families.gemm.mainloops import chosen, mainloop_of, serving
from cutgen.families.requests import has_shape, nearest_tiles
from cutgen.families.search import with_arch

LARGE = Problem.gemm(4096, 4096, 4096)
NARROW = Problem.gemm(16384, 1024, 1024)  # its rows fit in a cluster
SMALL = Problem.gemm(16, 4096, 4096)


def make_spec(options: Options) -> Spec:
    """Refuses a type that the chip has no kernel for."""
    if "int4" not in (options.get("dtype"), options.get("b_dtype")):
        serving(with_arch(options)["arch"], options.get("dtype", "bf16"))
    return compute.make_spec(options)


def supports(recipe: Recipe) -> dict[str, list[Any]]:
    return mainloop_of(recipe.spec, recipe.config).supports(recipe.spec, recipe.config)


def seconds(recipe: Recipe, problem: Problem) -> float:
    return mainloop_of(recipe.spec, recipe.config).estimate(recipe.spec, recipe.config, problem, recipe.launch)


def gemm_sizes(shape: tuple[int, ...], batch: int = 1) -> Problem:
    if len(shape) != 3:
        raise Refused("a GEMM's --shape is 3 whole numbers, MxNxK, such as 4096x4096x4096.", "shape")
    return Problem.gemm(shape[0], shape[1], shape[2], batch)


def check_halves(spec: Spec, n: int) -> None:
    if spec.gated and n % 2:
        raise Refused(f"N counts both gate and up, so it must be even, and {n} is not.", "shape")


def problem_of(options: Options, spec: Spec) -> Problem | None:
    if not has_shape(options, "batch"):
        return None
    problem = gemm_sizes(options["shape"], options.get("batch", 1))
    check_halves(spec, n := problem["n"])
    if spec.gated and scales.in_blocks(spec)[1] and n % (2 * BLOCK):
        raise Refused(f"gate and up must each be whole blocks of {BLOCK} scales wide, and N is {n}. Pad them.", "shape")
    return problem


def assess(options: Options, spec: Spec, config: Config, problem: Problem | None) -> tuple[Recipe, Assessment]:
    mainloop = mainloop_of(spec, config)
    recipe, found = search.assess(mainloop, options, spec, config, problem)
    features.check(found, mainloop, spec)
    return recipe, found


def recipes(options: Options) -> Iterator[tuple[Recipe, Assessment]]:
    options = with_arch(options)
    spec = make_spec(options)
    problem = problem_of(options, spec)
    preferred = "cute" if problem and options["arch"] == HOPPER.name else "builder"
    open_ = chosen(spec, options)
    names = ["cute"] if spec.gated and "cute" in open_ else sorted(open_, key=lambda name: name != preferred)
    if len(names) > 1 and options["arch"] == BLACKWELL.name and not blackwell.gives_way(spec, options):
        names = ["builder"]

    usual = NARROW if outputs.whole_norm(spec) else LARGE

    def rank(candidate: tuple[Recipe, Assessment]) -> tuple[float, ...]:
        config, found = candidate[0].config, candidate[1]
        if found.problems:  # the first is the one to explain, so keep the plainest reading of the request
            wrong_schedule = any(finding.rule == "tile-m" for finding in found.problems)
            return 1, config.swap, config.mainloop != preferred, wrong_schedule, len(found.problems)
        time = seconds(candidate[0], problem or (SMALL if config.swap else usual))
        return 0, found.spills, len(found.warnings), config.mainloop != preferred, config.stages < 3, time

    # A flawless kernel of the preferred mainloop beats any of the other's, which are then never looked at.
    flawed = []
    for name in names:
        configs = open_[name].candidates(spec, options, problem)
        for recipe, found in sorted((assess(options, spec, config, problem) for config in configs), key=rank):
            if found.problems or found.warnings:
                flawed.append((recipe, found))
            else:
                yield recipe, found
    yield from sorted(flawed, key=rank)


def alternatives(options: Options, name: str) -> Iterator[Any]:
    if name == "tile":
        m, n, k = options["tile"]
        fine = with_arch(options)["arch"] not in (HOPPER.name, BLACKWELL.name)  # mma.sync has 16 rows, not 64
        near = (
            sorted(range(step, hopper.MAX_EXTENT + 1, step), key=lambda value: abs(value - size))[:count]
            for size, step, count in ((m, 16 if fine else 64, 3), (n, 16 if fine else 8, 2), (k, 16, 1))
        )
        rows, cols, depths = near
        yield from nearest_tiles(options, itertools.product(rows, {*cols, 64, 128, 192, 256}, {*depths, 32, 64, 128}))
    elif name == "cluster":
        rows_, cols_ = options["cluster"]
        clusters = [(a, b) for a in (1, 2, 4, 8) for b in (1, 2, 4, 8) if a * b <= HOPPER.max_cluster]
        yield from sorted(clusters, key=lambda cluster: abs(cluster[0] - rows_) + abs(cluster[1] - cols_))
    elif name == "stages" and options["stages"] < 2:
        yield 2
    elif name == "split_k":
        yield min(options["split_k"], HOPPER.max_cluster)


def options_of(recipe: Recipe) -> dict[str, Any]:
    spec, problem = recipe.spec, recipe.problem
    options = {
        "dtype": spec.dtype,
        "b_dtype": None if spec.b_dtype == spec.dtype else spec.b_dtype,
        "out_dtype": spec.out_dtype,
        "accumulate": spec.accumulate,
        "layout": spec.layout,
        "epilogue": spec.epilogue,
        "bias": spec.gated and any(item.name == "bias" for item in spec.inputs),
        "input": tuple((item.name, item.shape, item.dtype) for item in compute.written_inputs(spec)),
        "interleaved": spec.gating == "interleaved",
        "constant_b": spec.constant_b,
        "batch_invariant": spec.batch_invariant,
        **dict(spec.traits),
        **asdict(recipe.config),
        **asdict(recipe.launch),
    }
    if problem:
        options |= {"shape": (problem["m"], problem["n"], problem["k"]), "batch": problem["batch"]}
    return {name: value for name, value in options.items() if value not in (None, "auto", ())}
