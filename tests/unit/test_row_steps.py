"""Row steps' options, arguments and references, with no compiler."""

import json
from dataclasses import replace

import numpy as np
import pytest

import cutgen
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, WrongResult
from cutgen.core.shapes import packed_strides
from cutgen.core.spec import Problem, Recipe
from cutgen.epilogue.rows.reduce import gumbel
from cutgen.families import family, rows
from cutgen.families.base import Case
from cutgen.families.gemm.kernels.sm90.wgmma import span
from cutgen.families.norm.baseline import in_torch
from cutgen.families.norm.compute import row_steps, rows_of
from cutgen.gpu.arrays import Form
from cutgen.gpu.calling import match
from cutgen.gpu.samples import Sample, compare_part
from tests import catalog
from tests.row_steps import ALONE, DEEPSEEK, GEMMS, LATENT, QKV, TABLES

EVERY = [*(flags for flags, _ in GEMMS.values()), *ALONE.values(), *TABLES.values()]


@pytest.mark.parametrize("flags", EVERY)
def test_a_recipe_survives_its_json_and_its_command(flags):
    recipe = catalog.recipe(flags)
    assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == recipe
    header = family(recipe.spec.family).source(recipe).text.partition("cutgen gen")[2].partition("// Compile")[0]
    assert catalog.recipe(header.replace("//", "")).spec == replace(recipe.spec, constant_b=False)  # a launch's choice


@pytest.mark.parametrize("name", GEMMS)
def test_which_tiles_run_the_steps_themselves(name):
    recipe = catalog.recipe(GEMMS[name][0])
    assert span(recipe.spec, recipe.config) == GEMMS[name][1]


@pytest.mark.parametrize(
    "flags",
    [
        f"{QKV} --shape 4096x6144x4096",
        f"{QKV} --b-dtype int4 --shape 16x6144x4096",
        "--reduce sample --shape 256x128256x4096",
    ],
)
def test_a_shape_picks_a_kernel_with_one_launch(flags):
    recipe = catalog.recipe(flags)
    assert span(recipe.spec, recipe.config)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--head-dim 64", "means nothing without --qk-norm or --rope or --kv-cache"),
        ("--rope neox --kv-dtype e4m3", "without --kv-cache"),
        ("--rope neox --head-dim 100", "multiple of 8 up to 256"),
        ("--rope neox --rotary-dim 130", "even and at most --head-dim"),
        ("--kv-cache --kv-dtype int8", "--kv-dtype is one of"),
        ("--kv-cache --out-dtype e4m3", "For an FP8 cache, give --kv-dtype"),
        ("--family norm --reduce argmax --scale-out row", "cannot have an e4m3 output"),
        ("--rope neox --shape 16x6100x64", "not a whole number of heads of 128"),
        ("--rope neox --shape 16x512x64 --kv-heads 3", "--kv-heads is at most 2"),
        ("--rope neox --kv-heads 3", "needs --shape"),
        ("--rope neox --activation swiglu", "cannot follow a gate"),
        ("--rope neox --norm rms", "though it can in --family norm"),
        ("--rope neox --layout rcc", "needs --layout rcr"),
        ("--rope neox --arch sm_80", "On any chip, --family norm"),
        ("--rope neox --reduce argmax", "--reduce cannot follow --rope"),
        ("--rope neox --epilogue acc*cos_sin --input cos_sin:m", "another argument called cos_sin"),
        ("--mla", "means nothing without --qk-norm or --rope or --kv-cache"),
        ("--mla --kv-cache --head-dim 576", "Drop --head-dim"),
        ("--mla --kv-cache --shape 16x512x64", "a multiple of 64 from 576, such as 576"),
        (f"{LATENT} --shape 16x8256x64", "up to 8192 with --qk-norm"),
        (f"--family norm {LATENT} --stages 2", "one chunk"),
        ("--router softmax", "needs --top-k"),
        ("--router softmax --top-k 2 --router-groups 4x8", "such as 8x4"),
        (f"{DEEPSEEK} --shape 1x100x64", "from 16 to 8192 experts, in 8 equal groups"),
        ("--family norm --router softmax --top-k 2 --stages 2", "one chunk"),
        ("--reduce argmax --id-dtype int8", "int32 or int64"),
        ("--family grouped --reduce argmax", "does not take --reduce"),
        ("--epilogue acc+table[ids+1]", "as in table[ids]"),
        ("--epilogue acc+t[i]+t[j]", "only as t[i]"),
        ("--epilogue acc+bias[ids]", "bias already means something"),
        ("--epilogue acc+t[i] --input i:m:fp32", "i:m:int32"),
        ("--family grouped --epilogue acc+t[i]", "cannot pick rows of t"),
    ],
)
def test_refusals(flags, message):
    verdict = cutgen.check(**catalog.options(flags))
    assert message in " ".join(problem.message for problem in verdict.problems)


def matched(flags, keywords=(), **shapes):
    spec = catalog.recipe(flags).spec
    signature = family(spec.family).signature(spec)
    forms = (
        (shape := shapes.get(own.name)) and Form(shape, packed_strides(own, shape), DTYPES[own.dtype].array_name, 0)
        for own in signature.arguments
    )
    return match(signature, tuple(forms), tuple((dict(signature.keywords) | dict(keywords)).items()))


def test_sizes_come_from_the_cache_and_a_batch_has_a_slot_for_each_token():
    shapes = {"a": (2, 5, 64), "b": (64, 1024), "k_cache": (9, 16, 2, 128), "v_cache": (9, 16, 2, 128), "slots": (2, 5)}
    call = matched("--kv-cache", **shapes)
    assert call.problem == Problem.of(m=5, n=1024, k=64, batch=2, kv_heads=2, pages=9, page=16)
    assert (call.fresh[0].shape, call.strides[-1]) == ((2, 5, 512), (1, 0, 5))
    with pytest.raises(Refused, match="k_cache has shape"):
        matched("--kv-cache", {"kv_heads": 1}, **shapes)
    with pytest.raises(Refused, match=r"k_cache has shape .* PAGES x PAGE x KV_HEADS x 128"):
        matched("--kv-cache", **shapes | {"k_cache": (144, 2, 128)})
    with pytest.raises(Refused, match="N is 256, KV_HEADS is 2"):
        matched("--kv-cache", **shapes | {"b": (64, 256)})


def test_a_latent_cache_has_one_head_and_leaves_the_columns_before_it():
    shapes = {"a": (5, 64), "b": (64, 704), "k_cache": (9, 1, 1, 576), "slots": (5,)}
    call = matched("--mla --kv-cache", **shapes)
    assert (call.problem, call.fresh[0].shape) == (Problem.of(m=5, n=704, k=64, batch=1, pages=9, page=1), (5, 128))
    with pytest.raises(Refused, match="N-576 columns, which is negative: N is 512"):
        matched("--mla --kv-cache", **shapes | {"b": (64, 512)})


def test_a_reduction_and_a_gather_have_the_shapes_of_their_rows():
    assert [form.shape for form in matched("--reduce argmax", a=(5, 64), b=(64, 99)).fresh] == [(5,), (5,)]
    assert matched("--family norm --gather", x=(1000, 64), ids=(2, 5)).fresh[0].shape == (2, 5, 64)


@pytest.mark.parametrize("flags", [f"{QKV} --kv-heads 2", "--router sigmoid --top-k 2"])
def test_a_sweep_runs_and_reports(cli, executor, flags):
    status, _ = cli("sweep", *flags.split(), "--shape", "16x1024x512", "--no-baseline", "-o", "swept")
    assert (status, cli("report", "swept")[0]) == (0, 0)


@pytest.mark.parametrize("name", ALONE)
def test_the_baseline_computes_the_same(name):
    torch, spec = pytest.importorskip("torch"), catalog.recipe(ALONE[name]).spec
    signature = family("norm").signature(spec)
    sample = Sample(spec, Case(rows.fitted(signature, row_steps(spec), rows_of(9, 700), col_offset=7)))
    tensors = {size: sample.case.problem[size] for size, _ in signature.keywords}
    for own in signature.arguments:
        values = torch.from_numpy(sample.read(own.name)).to(DTYPES[own.dtype].in_torch(torch))
        tensors[own.name] = values.reshape([extent.of(sample.case.problem) for extent in own.axes])
    after = sample.memory.copy()
    for output, got in zip(signature.outputs, in_torch(spec, torch)(tensors), strict=True):
        stored = sample.view(output.name, after)
        stored[...] = got.double().numpy().reshape(stored.shape).astype(stored.dtype)
    assert sample.judge(after).elements >= 9


def test_a_sample_of_a_vocabulary_still_checks_the_winner():
    spec, kind = catalog.recipe("--reduce argmax").spec, family("gemm")
    sample = Sample(spec, Case(Problem.of(m=1, n=4200, k=4096, batch=1, col_offset=0)))
    logits = (sample.read("a") @ sample.read("b")).ravel()

    def judge(column):
        sample.view("out")[...], sample.view("value")[...] = column, logits[column]
        parts = list(kind.expected(spec, sample.case.problem, sample.read, 4))
        return [
            compare_part(sample.signature, part, sample.view(part.name), [[0]] * 3, sample.read, "") for part in parts
        ]

    assert len(judge(logits.argmax())) == 2
    with pytest.raises(WrongResult):
        judge(logits.argsort()[-20])


def test_the_noise_is_gumbel_and_independent_across_columns_seeds_and_offsets():
    counts, columns = np.arange(500)[:, None], np.arange(2000)
    for noise in (gumbel(counts, 0 * counts, columns), gumbel(0 * counts, counts, columns)):
        uniform = np.exp(-np.exp(-noise))
        assert np.abs(np.sort(uniform, None) - np.linspace(0, 1, uniform.size)).max() < 2e-3
        for later, earlier in ((uniform[1:], uniform[:-1]), (uniform[:, 1:], uniform[:, :-1])):
            pairs = np.histogram2d(later.ravel(), earlier.ravel(), 32, [[0, 1]] * 2)[0]
            assert 850 < ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum() < 1200  # 1023 degrees of freedom
