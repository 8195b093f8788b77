"""Scales, further outputs and norms in a GEMM: their options, their meaning, and what the verifier lets through."""

import numpy as np
import pytest

import cutgen
from cutgen.core.errors import WrongResult
from cutgen.core.options import parse_options
from cutgen.core.spec import Problem, Recipe
from cutgen.epilogue.bounds import rounded
from cutgen.families.base import Case
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.baseline import elementwise
from cutgen.families.gemm.reference import reference
from cutgen.gpu.arrays import Form
from cutgen.gpu.calling import match
from cutgen.gpu.samples import Sample
from cutgen.tune import sweep
from tests import catalog, quantised
from tests.quantised import BLOCKS, ROWS


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--scale-a row", "for 8-bit operands"),
        ("--dtype e4m3 --zero-a row", "FP8 has no zero point"),
        ("--dtype int8 --scale-a 1x128", "is for FP8"),
        ("--dtype e4m3 --b-dtype int8", "mixed-type"),
        ("--b-dtype mxfp4 --scale-b col", "Drop --scale-b"),
        ("--dtype nvfp4", "only B can be nvfp4"),
        ("--b-dtype e4m3 --scale-a row", "for 8-bit operands"),
        ("--b-dtype e4m3 --arch sm_89", "need --arch sm_90a"),
        ("--b-dtype e4m3 --family sparse", "no mixed-type sparse"),
        (f"{BLOCKS} --accumulate fast", "drop --accumulate fast"),
        (f"{BLOCKS} --activation swiglu --interleaved", "cannot go with --interleaved"),
        (f"{BLOCKS} --activation swiglu --scale-out 1x128 --tile 128x128x128 --swap off", "multiple of 256"),
        (f"--dtype int8 {ROWS} --out-dtype int32", "cannot be int32"),
        ("--scale-out 1x128 --out-dtype bf16", "for an 8-bit output"),
        ("--scale-out row", "--family norm"),
        ("--scale-out 1x128 --mainloop builder", "cannot have 1x128 output scales"),
        ("--amax --arch sm_80", "cannot have --amax"),
        ("--store acc", "NAME=EXPR"),
        ("--store 'x;y=acc'", "NAME=EXPR"),
        ("--store x:e4m3=acc", "only out is quantised"),
        ("--store x=akk", "in the store, akk is not defined"),
        ("--store out=acc", "cannot be called out"),
        ("--bias --store bias=acc", "another argument called bias"),
        ("--dtype e4m3 --scale-a row --input a_scale:m --epilogue 'acc * a_scale'", "another argument called a_scale"),
        (" ".join(f"--store x{i}=acc" for i in range(4)), "too large for one launch"),
        ("--norm layer --norm-stage begin", "only an RMSNorm splits"),
        ("--norm-offset", "Add --norm"),
        ("--norm-stage begin --norm-bias", "with --norm-stage begin"),
        ("--norm rms --layout rcc", "needs --layout rcr"),
        ("--residual", "use --family norm"),
    ],
)
def test_refusals_name_the_cause(flags, complaint):
    with pytest.raises(cutgen.Refused, match=complaint):
        catalog.recipe(flags)


@pytest.mark.parametrize("name", quantised.KERNELS)
def test_a_recipe_survives_its_options_and_its_json(name):
    recipe = catalog.recipe(quantised.KERNELS[name])
    assert next(GEMM.recipes(GEMM.options_of(recipe)))[0] == recipe == Recipe.from_json(recipe.to_json())


@pytest.mark.parametrize("spelling", ["1X128", "1 x 128", "1,128", "1\u00d7128"])
def test_a_block_is_spelt_like_a_tile(spelling):
    assert parse_options({"scale_a": spelling}) == {"scale_a": "1x128"}


def test_an_input_may_still_have_the_name_of_a_scale():
    spec = GEMM.make_spec(parse_options({"epilogue": "gate * up * b_scale", "input": "b_scale:n"}))
    assert GEMM.signature(spec).arguments[-1].extents == "N/2"


def test_int8_with_a_row_major_b_says_that_it_is_transposed():
    assert "only K-major" in cutgen.check(dtype="int8", layout="rrr").warnings[0].message


def test_a_scale_of_the_wrong_shape_is_refused():
    signature = GEMM.signature(catalog.recipe(f"--dtype e4m3 {ROWS}").spec)
    square = Form((8, 8), (8, 1), "float8_e4m3fn", 0)
    column, row = (Form(shape, (1, 1), "float32", 0) for shape in ((8, 1), (1, 8)))
    assert match(signature, (square, square, None, column, row)).strides[3:] == ((1, 0, 0), (0, 1, 0))
    with pytest.raises(cutgen.Refused, match=r"a_scale has shape \(1, 8\)"):
        match(signature, (square, square, None, row, column))


def cut(values, bit):
    return np.trunc(values / bit) * bit


def tensor_core(a, b, promoted):
    """FP8 sums as Hopper makes them: 32 products at a time, cut to 14 bits of the largest term."""
    total = short = np.zeros((a.shape[0], b.shape[1]))
    for k in range(0, a.shape[1], 32):
        terms = np.concatenate([short[:, None], a[:, k : k + 32, None] * b[k : k + 32]], 1)
        bit = 2.0 ** (np.frexp(np.abs(terms).max(1))[1] - 14)
        short = cut(terms, bit[:, None]).sum(1)
        short = cut(short, 2.0 ** (np.frexp(short)[1] - 14))
        if promoted and k % 128 == 96:
            total, short = total + short, 0 * short
    return total + short


@pytest.mark.parametrize("flavour", ["", "positive"])
@pytest.mark.parametrize("accumulate", ["fp32", "fast"])
def test_the_fp8_bound_holds_for_the_tensor_core(accumulate, flavour):
    spec = catalog.recipe(f"--dtype e4m3 --out-dtype fp32 --accumulate {accumulate}").spec
    sample = Sample(spec, Case(Problem.gemm(16, 32, 16384), flavour=flavour))
    values, after = sample.values(), sample.memory.copy()
    sample.view("out", after)[0] = tensor_core(values["a"][0], values["b"][0], accumulate == "fp32")
    assert sample.judge(after).elements == 16 * 32
    if (accumulate, flavour) == ("fp32", "positive"):
        sample.view("out", after)[0] = tensor_core(values["a"][0], values["b"][0], promoted=False)
        with pytest.raises(WrongResult, match="512 of 512"):
            sample.judge(after)


def swiglu_in_blocks(sample, fault):
    """Written out from the definitions, with no use of the family's lowering."""
    v, after = sample.values(), sample.memory.copy()
    n, k = v["b"].shape[:0:-1]
    b_scale = v["b_scale"][..., ::-1] if fault == "halves' scales" else v["b_scale"]
    a = v["a"] * v["a_scale"].repeat(128, -1)[..., :k]
    gate, up = np.split(a @ (v["b"] * b_scale.repeat(128, -2).repeat(128, -1)[:, :k, :n]), 2, -1)
    blocks = (gate / (1 + np.exp(-gate)) * up).reshape(1, -1, n // 256, 128)
    scales = np.abs(blocks).max(-1).astype(np.float32) / np.float32(440 if fault == "scale" else 448)
    stored = (blocks / scales[..., None]).reshape(1, -1, n // 2)
    if fault == "truncation":
        stored = cut(stored, 2.0 ** (np.frexp(stored)[1] - 4))
    sample.view("out_scale", after)[...] = scales
    sample.view("out", after)[...] = rounded(stored, sample.view("out").dtype)
    return after


@pytest.mark.parametrize("fault", [None, "halves' scales", "scale", "truncation"])
def test_the_verifier_on_swiglu_to_block_scales(fault):
    sample = Sample(catalog.recipe(quantised.KERNELS["blocks_swiglu"]).spec, Case(Problem.gemm(9, 512, 300)))
    if not fault:
        assert sample.judge(swiglu_in_blocks(sample, fault)).cosine > 0.999
        return
    with pytest.raises(WrongResult, match="elements are wrong"):
        sample.judge(swiglu_in_blocks(sample, fault))


def test_zero_points_are_taken_off_before_the_scales():
    spec = catalog.recipe(f"--dtype int8 {ROWS} --zero-a row").spec
    a, b = np.array([[[3.0, 5]]]), np.array([[[2.0], [7]]])
    values = {"a": a, "b": b, "a_zero": np.full((1, 1, 1), 4.0), "b_sums": b.sum(1, keepdims=True)}
    assert reference(spec, values | {"a_scale": np.array(0.5), "b_scale": np.array(3.0)}).value == 7.5


@pytest.mark.parametrize(
    "name", ["int8_zeros", "stored", "stages", "layer_norm", "gated_norm", "decode_int8_zeros", "decode_stages"]
)
def test_the_baseline_gives_every_output(name):
    torch = pytest.importorskip("torch")
    spec = catalog.recipe(quantised.KERNELS[name]).spec
    sample = Sample(spec, Case(Problem.gemm(5, 300, 70)))
    read = [a.name for a in sample.signature.arguments if a.role != "output" or a.updated]
    tensors, after = {name: torch.tensor(sample.read(name)).float() for name in read}, sample.memory.copy()
    results = elementwise(spec, torch)(tensors["a"] @ tensors["b"], tensors)
    for output, result in zip(
        sample.signature.outputs, results if isinstance(results, tuple) else [results], strict=True
    ):
        sample.view(output.name, after)[...] = result.float().numpy()
    assert sample.judge(after).cosine > 0.99


@pytest.mark.parametrize(
    "options",
    [{"dtype": "e4m3"}, {"dtype": "int8", "amax": True}, {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128"}],
)
def test_cute_is_the_default_and_a_sweep_races_the_builder_too(options):
    assert cutgen.check(arch="sm_90a", **options).accepted().config.mainloop == "cute"
    space = sweep.search_space({"arch": "sm_90a", "shape": "4096x4096x4096", **options}, 20)
    assert {recipe.config.mainloop for recipe in space.recipes} == {"cute", "builder"}


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--dtype e4m3 --tile 128x128x256", "tile-k"),
        ("--dtype e4m3 --tile 128x128x64 --schedule stream-k", "tile-k"),
        ("--dtype e4m3 --scale-a 1x128 --swap on --tile 128x48x128", "tile-n"),
    ],
)
def test_the_builder_refuses_fp8_tiles_that_its_promotion_cannot_take(flags, rule):
    verdict = cutgen.check(**catalog.options(f"--arch sm_90a --mainloop builder {flags}"))
    assert rule in [problem.rule for problem in verdict.problems]


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_gate_and_up_of_any_width_each_have_their_own_blocks(dtype):
    spec = catalog.recipe(f"--dtype {dtype} --b-dtype e4m3 --scale-b 128x128 --epilogue gate+up").spec
    sample = Sample(spec, Case(Problem.gemm(3, 2 * 192, 128), integers=True))
    a, b, scales = (sample.read(name)[0] for name in ("a", "b", "b_scale"))
    assert scales.shape == (1, 4)
    gate, up = np.split(a @ b * scales[0, [0] * 128 + [1] * 64 + [2] * 128 + [3] * 64], 2, 1)
    (expected,) = GEMM.expected(spec, sample.case.problem, sample.read, None)
    assert np.array_equal(expected.bounds.value[0], gate + up)
