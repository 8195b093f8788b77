"""The grouped family's options and choices, and whether its bounds tell right from wrong."""

from dataclasses import replace

import numpy as np
import pytest

import cutgen
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import WrongResult
from cutgen.families.base import Case
from cutgen.families.grouped import GROUPED
from cutgen.families.grouped.compute import sized
from cutgen.families.grouped.routes import ends_of, local_experts
from cutgen.gpu.samples import Sample
from tests import catalog
from tests.experts import KERNELS, swiglu_layer


@pytest.mark.parametrize("name", KERNELS)
def test_a_recipes_options_give_it_back(name):
    recipe = catalog.recipe(f"{KERNELS[name]} --shape 64x512x256 --experts 5 --skew 100")
    options = GROUPED.options_of(recipe)
    options["input"] = [":".join(item) for item in options.get("input", ())]
    assert cutgen.check(**options).recipe == recipe


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--arch sm_80", "need Hopper"),
        ("--dtype int8", "bf16, fp16 or e4m3"),
        ("--b-dtype e4m3 --scale-a row", "only --routing layer"),
        ("--b-dtype mxfp4 --scale-b col", "only e4m3 experts"),
        ("--b-dtype nvfp4 --group-size 32", "its own groups"),
        ("--b-dtype int4 --cluster 1x2", "cluster is 1x1"),
        ("--b-dtype int4 --layout rrr", "K-major"),
        ("--dtype e4m3 --b-dtype int4", "bf16 or fp16"),
        ("--scale-a 1x128", "only e4m3 experts"),
        ("--dtype e4m3 --scale-a none", "need scales"),
        ("--dtype e4m3 --scale-b col --scales-apart", "128x128"),
        ("--dtype e4m3 --accumulate fast", "accumulates in fp32"),
        ("--dtype e4m3 --activation swiglu --shape 8x320x128", "--scales-apart"),
        ("--out-dtype e4m3", "with --scale-out 1x128"),
        ("--scale-out row", "only to e4m3"),
        ("--scale-out 1x128 --routing layer", "sorted and gather"),
        ("--expert-map", "--routing layer"),
        ("--routing layer --id-dtype fp32", "int32 or int64"),
        ("--routing layer --epilogue acc+residual", "cannot read residual"),
        ("--routing layer --shape 8x64x64 --experts 5000", "at most 4096"),
        ("--epilogue acc*offsets --input offsets:m", "an argument already"),
        ("--experts 8", "needs --shape"),
        ("--shape 8x64x64 --top-k 2", "no --top-k"),
        ("--shape 8x64x64 --batch 4", "--experts"),
        ("--shape 8x64", "MxNxK"),
        ("--tile 192x64x64", "64, 128, 256"),
        ("--tile 64x64x64 --activation swiglu", "when gated"),
        ("--tile 128x60x64", "multiple of 8"),
        ("--tile 128x64x64 --dtype e4m3", "multiple of 128"),
        ("--tile 256x144x64 --stages 5", "at most 4 stages"),
        ("--cluster 2x1", "1x2"),
        ("--schedule pingpong", "cooperative"),
        ("--split-k 2", "does not split K"),
        ("--warp-tile 64x64x32", "does not take"),
    ],
)
def test_refusals_name_the_cause_and_a_valid_request(cli, flags, words):
    status, verdict = cli("check", "--family", "grouped", *flags.split(), "--json")
    assert status == 2
    assert words in verdict["problems"][0]["message"]
    assert "grouped" in verdict["nearest_args"]
    assert cli("check", *verdict["nearest_args"], "--json")[0] == 0


def test_the_tile_follows_the_rows_of_each_expert():
    few, many = (catalog.recipe(f"--family grouped --shape {m}x1536x2048 --experts 128").config for m in (8, 32768))
    assert few.tile[1] <= 32
    assert many.tile[1] * many.cluster[1] > 256


def test_wrong_offsets_and_ids_are_clamped_or_skipped():
    assert ends_of(np.array([-5, 4, 2, 9, 99, 3]), 10).tolist() == [0, 4, 4, 9, 10, 10]
    ids = np.array([-1, 0, 1, 2, 3, 2**32])
    assert local_experts(ids, None, 2).tolist() == [-1, 0, 1, -1, -1, -1]
    assert local_experts(ids, np.array([-1, 7, 0]), 2).tolist() == [-1, -1, -1, 0, -1, -1]


def test_skew_crowds_a_few_experts_and_idle_ones_cost_no_bytes():
    spec = catalog.recipe(KERNELS["wide"]).spec
    even, skewed = (Sample(spec, Case(sized(spec, 256, 8, 64, 64, skew=skew))) for skew in (0, 200))
    counts = [np.diff(sample.read("offsets").ravel(), prepend=0) for sample in (even, skewed)]
    assert counts[0].sum() == counts[1].sum() == 256
    assert counts[0].max() < 16 < 100 < counts[1].max()
    moved = [GROUPED.bytes_moved(spec, sample.case.problem, sample.read) for sample in (even, skewed)]
    assert moved[0] - moved[1] == (np.count_nonzero(counts[0]) - np.count_nonzero(counts[1])) * 8 * 64 * 2


def judge(sample, out, rows=slice(None)):
    after = sample.memory.copy()
    sample.view("out", after)[0, rows] = out[rows]
    return sample.judge(after)


def test_a_row_in_the_wrong_expert_or_past_the_last_is_caught():
    spec = catalog.recipe(KERNELS["wide"]).spec
    sample = Sample(spec, Case(sized(spec, 60, 24, 32, 4), flavour="spare rows"))
    a, b, ends = sample.read("a")[0], sample.read("b"), sample.read("offsets").ravel()

    def product(ends):
        return np.einsum("mk,mkn->mn", a, b[np.searchsorted(ends[:-1], np.arange(60), "right")])

    assert judge(sample, product(ends), slice(40)).elements == 40 * 24
    with pytest.raises(WrongResult, match="outside the output"):
        judge(sample, product(ends), slice(41))
    with pytest.raises(WrongResult, match=f"row {ends[0]},"):
        judge(sample, product(ends + np.array([1, 0, 0, 0])), slice(40))


@pytest.mark.parametrize("name", ["layer_narrow", "layer_fp8", "layer_quantising"])
@pytest.mark.parametrize("case", [{}, {"integers": True}, {"flavour": "wild routing"}, {"flavour": "NaN"}], ids=str)
def test_a_layers_bounds_hold_a_plain_loop_and_not_a_wrong_one(name, case):
    spec = catalog.recipe(KERNELS[name]).spec
    sample = Sample(spec, replace(Case(sized(spec, 20, 384, 200, 5)), **case))
    values = dict(sample.values())
    with np.errstate(all="ignore"):
        assert judge(sample, swiglu_layer(spec, values)).elements == 20 * 200
        for changed in {"topk_weights", "b_down", *values.keys() & {"b_scale", "b_down_scale", "a_scale"}}:
            with pytest.raises(WrongResult):
                judge(sample, swiglu_layer(spec, values | {changed: values[changed][..., ::-1]}))


@pytest.mark.parametrize(
    ("flags", "n"),
    [
        *((KERNELS[f"layer_{name}"], 192) for name in ("int4", "mxfp4", "rows", "static", "fp8")),
        (KERNELS["layer_nvfp4"].replace("--expert-map", ""), 192),
        (KERNELS["layer_fp8_weights"], 320),
        (f"{KERNELS['layer_fp8']} --scales-apart", 384),
    ],
)
def test_each_formats_bounds_hold_a_plain_loop_and_not_another_experts_scales(flags, n):
    spec = catalog.recipe(flags).spec
    sample = Sample(spec, Case(sized(spec, 20, n, 200, 5)))
    values = dict(sample.values())
    plain = replace(spec, traits=(*spec.traits, ("scales_apart", True))) if n == 192 else spec  # 96 wide
    assert judge(sample, swiglu_layer(plain, values)).elements == 20 * 200
    for changed in (name for name in values if name.startswith("b_")):
        with pytest.raises(WrongResult):
            judge(sample, swiglu_layer(plain, values | {changed: np.roll(values[changed], 1, 0)}))


@pytest.mark.parametrize(
    "flags",
    [
        "--routing layer --activation swiglu --b-dtype mxfp4",
        "--b-dtype int4 --zero-b --group-size 32",
        "--b-dtype e4m3 --routing gather --activation swiglu",
        "--bias --activation gelu",
        "--routing gather --activation swiglu --bias",
        "--routing combine --epilogue acc+residual",
        "--routing layer --activation swiglu --bias --expert-map",
    ],
)
def test_the_baseline_computes_the_same(monkeypatch, flags):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    spec = catalog.recipe(f"--family grouped {flags}").spec
    sample, tensors = Sample(spec, Case(sized(spec, 40, 64, 32, 5))), {}
    for argument in sample.signature.arguments:
        values = torch.tensor(sample.read(argument.name)).to(DTYPES[argument.dtype].in_torch(torch))
        tensors[argument.name] = values.reshape([extent.of(sample.case.problem) for extent in argument.axes])
    (baseline,) = GROUPED.baselines(spec, torch).values()
    wanted = np.vstack([part.bounds.value for part in GROUPED.expected(spec, sample.case.problem, sample.read, None)])
    assert np.linalg.norm(baseline(tensors).float().numpy() - wanted) < 0.01 * np.linalg.norm(wanted)
