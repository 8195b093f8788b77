"""The norm family's options, and whether its bounds tell right from wrong."""

import numpy as np
import pytest

import cutgen
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import WrongResult
from cutgen.epilogue.bounds import Bounds
from cutgen.epilogue.norm import norm_bounds
from cutgen.families import family
from cutgen.families.base import Case
from cutgen.families.norm import NORM
from cutgen.families.norm.baseline import in_torch
from cutgen.families.norm.compute import rows_of
from cutgen.gpu.samples import Sample
from cutgen.tune.sweep import search_space
from tests import catalog
from tests.norms import KERNELS

F32 = np.float32


@pytest.mark.parametrize("name", KERNELS)
def test_a_recipes_options_give_it_back(name):
    recipe = catalog.recipe(f"{KERNELS[name]} --shape 16x4096")
    options = NORM.options_of(recipe)
    options["input"] = [":".join(item) for item in options.get("input", ())]
    assert cutgen.check(**options).recipe == recipe


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dtype e4m3", "give it as --out-dtype"),
        ("--out-dtype int8", "Add --scale-out"),
        ("--out-dtype int32", "not int32"),
        ("--scale-out row --out-dtype bf16", "8-bit --out-dtype"),
        ("--scale-out row --norm-offset", "Add --norm"),
        ("--input residual:mn:fp32", "it reads norm_weight:n"),
        ("--shape 16x4096x4096", "MxN"),
        ("--tile 128x128x64", "does not take --tile"),
        ("--stages 9", "is 1 to 4"),
        ("--stages 1 --batch-invariant", "has 2"),
        ("--arch sm_89 --pdl on", "needs Hopper"),
    ],
)
def test_refusals_name_the_cause_and_a_valid_request(cli, flags, words):
    status, verdict = cli("check", "--family", "norm", *flags.split(), "--json")
    assert status == 2
    assert words in verdict["problems"][0]["message"]
    assert verdict["nearest_args"][:2] == ["--family", "norm"]
    assert cli("check", *verdict["nearest_args"])[0] == 0


@pytest.mark.parametrize(("shape", "stages"), [("16x4096", 1), ("16x8192", 2), ("16384x7168", 2), ("4096x28672", 4)])
def test_the_shape_chooses_the_chunks(shape, stages):
    assert catalog.recipe(f"--family norm --shape {shape}").config.stages == stages


def test_a_sweep_races_every_count_of_chunks():
    field = search_space({"family": "norm", "residual": True, "shape": ["16x4096", "4096x7168"]})
    assert [sorted(r.config.stages for r in recipes) for recipes in field.candidates.values()] == [[1, 2, 3, 4]] * 2


def allows(bounds, got):
    return bounds.allows(got.astype(np.float64), F32).all()


def test_a_large_mean_excuses_no_error():
    x, ones = (1e6 + np.random.default_rng(0).standard_normal((8, 4096))).astype(F32), np.ones(4096)
    bounds = norm_bounds(Bounds.exactly(x), "layer", 1e-6, ones, additions=32)
    assert (bounds.high - bounds.low).max() < 1e-3

    def over_spread(centred):
        return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + F32(1e-6))

    once = x - x.mean(-1, keepdims=True)
    assert allows(bounds, over_spread(once - once.mean(-1, keepdims=True)))
    assert not allows(bounds, over_spread(once))
    assert allows(norm_bounds(Bounds.exactly(x), "layer", 1e-6, ones, corrected=False), over_spread(once))


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("width", [1, 2, 7, 500])
def test_the_bounds_hold_for_any_inputs_within_theirs(kind, width):
    rng = np.random.default_rng(width)
    x, weight, bias = rng.standard_normal((64, width)) + 2, *rng.standard_normal((2, width))
    radius = rng.uniform(0, 0.05, x.shape)
    bounds = norm_bounds(Bounds(x, x - radius, x + radius), kind, 1e-3, weight, bias, offset=True)
    for _ in range(20):
        moved = x + radius * rng.choice([-1, 1], x.shape)
        moved -= moved.mean(-1, keepdims=True) * (kind == "layer")
        got = moved / np.sqrt((moved**2).mean(-1, keepdims=True) + 1e-3) * (1 + weight) + bias
        assert allows(bounds, got.astype(F32))


def judge_torch(sample, change=lambda inputs: None):
    """Judges the baseline's function as if it were a kernel."""
    torch, after = pytest.importorskip("torch"), sample.memory.copy()
    inputs = {name: torch.from_numpy(values).float() for name, values in sample.values().items()}
    inputs |= {"ids": inputs["ids"][..., 0]} if "ids" in inputs else {}
    change(inputs)
    for output, got in zip(sample.signature.outputs, in_torch(sample.spec, torch)(inputs), strict=True):
        sample.view(output.name, after)[...] = got.float().numpy().astype(DTYPES[output.dtype].numpy)
    return sample.judge(after)


@pytest.mark.parametrize("name", KERNELS)
def test_the_baseline_computes_the_same(name):
    spec = catalog.recipe(KERNELS[name]).spec
    assert (
        judge_torch(Sample(spec, Case(family("norm").problem_of({"shape": (5, 300), "batch": 2}, spec)))).cosine > 0.99
    )


@pytest.mark.parametrize("name", ["rms", "rms_row", "gemma_groups", "layer_row"])
@pytest.mark.parametrize("mistake", [lambda t: t["eps"].zero_(), lambda t: t["x"][0, 4, -1].add_(2)])
def test_small_mistakes_are_caught(name, mistake):
    with pytest.raises(WrongResult):
        judge_torch(Sample(catalog.recipe(KERNELS[name]).spec, Case(rows_of(5, 300))), mistake)
