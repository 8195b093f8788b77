"""Attention's options and rules, and its verifier against a model of the kernel with faults planted in it."""

import numpy as np
import pytest

import cutgen
from cutgen.core.errors import WrongResult
from cutgen.core.spec import Recipe
from cutgen.families.attention import ATTENTION
from cutgen.families.attention.form import Form
from cutgen.families.attention.testing import LONG_CONTEXT, ragged
from cutgen.gpu.samples import Sample

CAP = "50 * tanh(score / 50)"
ALIBI = "score - slope * (q_pos - k_pos)"
SCORES = {
    "score": lambda s, head, behind, values: s,
    CAP: lambda s, head, behind, values: 50 * np.tanh(s * np.float32(0.02)) * np.float32(1 + 2.0**-12),
    ALIBI: lambda s, head, behind, values: s - values["slope"].ravel()[head] * behind,
}
RICH = {"paged": True, "window": 40, "sinks": True, "lse": True, "kv_dtype": "e4m3"}
LATENT = {"mla": True, "head_dim": 576, "tile": "64x32x576"}
IN_BLOCKS = {"head_dim_v": 128, "scale_out": "1x128"}


def recipe_of(**options):
    return cutgen.check(**{"family": "attention", "head_dim": 64, "tile": "64x32x64", "stages": 2} | options).accepted()


def model(sample, fault=None):
    """The memory that an online softmax in fp32, with weights rounded to 16 bits, would leave."""
    spec, form, problem, after = sample.spec, Form.of(sample.spec), sample.case.problem, sample.memory.copy()
    with np.errstate(invalid="ignore"):
        given = {a.name: sample.view(a.name) for a in sample.signature.arguments if a.role != "output"}
        values = {name: x.astype(np.int64 if x.dtype.kind == "i" else np.float32) for name, x in given.items()}
    out, group = sample.view("out", after)[0], problem["heads"] // problem["kv_heads"]
    starts = values["q_offsets"].ravel().clip(0, problem["tokens"])
    scale = values["scale"].item() * (values["k_scale"].item() if form.fp8 else 1)
    for index in range(problem["batch"]):
        if form.paged:
            page = problem["page"]
            at = np.arange(values["lengths"].ravel()[index].clip(0, page * problem["max_pages"]))
            rows = values["table"][0, index, at // page].clip(0, problem["pages"] - 1), at % page
        else:
            rows = 0, np.arange(*values["k_offsets"].ravel()[index : index + 2].clip(0, problem["keys"]))
        tokens, k_pos = np.arange(starts[index], starts[index + 1]), np.arange(len(rows[1]))
        behind = (tokens - starts[index + 1] + len(k_pos))[:, None] - k_pos
        seen = (behind >= {"sees ahead": -1, "misses itself": 1}.get(fault, 0)) | (not form.causal)
        seen &= behind < (form.window or np.inf) - (fault == "short window")
        if fault == "drops a page":
            seen &= (k_pos // 16 != 20) | (len(k_pos) < 1000)
        for head in range(problem["heads"] * bool(len(tokens))):
            source = head % problem["kv_heads"] if fault == "wrong head" else head // group
            k, v = (values[name][(*rows, source)] for name in ("k", "k" if form.mla else "v"))
            v = v[:, -form.value_dim :] if fault == "last columns" else v[:, : form.value_dim]
            v = np.where(seen.any(0)[:, None] | (fault == "reads NaN"), v, 0)
            products = values["q"][0, tokens, head] @ k.T * np.float32(scale)
            scores = np.where(seen, SCORES[spec.epilogue](products, head, behind.astype(np.float32), values), -np.inf)
            sink = values["sinks"].ravel()[head] if form.sinks and fault != "no sink" else np.float32(-np.inf)
            top = scores.max(1, initial=-np.inf, keepdims=True)
            top = np.where(np.isinf(top), 0, top)
            weights = np.exp(scores - top)
            narrow = sample.view("k").dtype if fault == "coarse weights" else sample.view("q").dtype
            with np.errstate(all="ignore"):
                whole = np.logaddexp(top.astype(float) + np.log(weights.sum(1, keepdims=True)), sink)
                total = weights.sum(1, keepdims=True) + np.exp(sink - top)
                found = weights.astype(narrow).astype(np.float32) @ v / total
                found = np.where((total == 0) & (fault != "divides by zero"), 0, found)
                found = found * (values["k_scale" if form.mla else "v_scale"].item() if form.fp8 else 1)
                if form.scale_out == "1x128":  # these tests' heads are one block
                    scales = np.maximum(np.abs(found).max(1, keepdims=True), 1e-10) / 448
                    sample.view("out_scale", after)[0, tokens, head] = scales[:, 0] * (1 + (fault == "wrong scale"))
                elif form.scale_out:
                    scales = values["out_scale"].item() * (1 + (fault == "wrong scale"))
                out[tokens, head] = (found / scales).clip(-448, 448) if form.scale_out else found
                if form.lse:
                    sample.view("lse", after)[0, tokens, head] = whole[:, 0]
    return after


def small_samples(recipe):
    cases = ATTENTION.cases(recipe)
    return (
        Sample(recipe.spec, case, seed)
        for seed, case in enumerate(cases)
        if case.problem["n"] < LONG_CONTEXT and case.problem["batch"] < 20
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": "none", "dtype": "fp16", "lse": True},
        RICH,
        {"score": CAP, "paged": True},
        {"score": ALIBI, "input": "slope:n", "lse": True},
        {"head_dim_v": 40, "paged": True, "out_dtype": "e4m3"},
        IN_BLOCKS,
        LATENT | {"kv_dtype": "e4m3"},
    ],
    ids=str,
)
def test_the_bound_allows_a_correct_kernel(options):
    assert sum(sample.judge(model(sample)).elements for sample in small_samples(recipe_of(**options))) > 50_000


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("sees ahead", {}),
        ("misses itself", {"score": CAP}),
        ("wrong head", {}),
        ("divides by zero", {}),
        ("drops a page", {"paged": True}),
        ("drops a page", {"paged": True, "score": CAP}),
        ("short window", RICH | {"lse": False}),
        ("no sink", RICH | {"lse": False}),
        ("reads NaN", RICH),
        ("coarse weights", RICH),
        ("last columns", LATENT),
        ("wrong scale", IN_BLOCKS),
        ("wrong scale", {"out_dtype": "e4m3"}),
    ],
    ids=str,
)
def test_a_planted_fault_fails(fault, options):
    with pytest.raises(WrongResult):
        for sample in small_samples(recipe_of(**options)):
            sample.judge(model(sample, fault))


def test_one_page_in_128k_tokens_is_missed():
    recipe = recipe_of(paged=True)
    sample = Sample(recipe.spec, ATTENTION.cases(recipe)[-1])
    assert sample.judge(model(sample)).elements == 2 * 64
    with pytest.raises(WrongResult):
        sample.judge(model(sample, "drops a page"))


def test_the_reference_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    spec = recipe_of(window=9).spec
    sample = Sample(spec, ragged(spec, [(20, 25)], (6, 2), spare=0))
    q, k, v = (torch.from_numpy(np.nan_to_num(sample.read(name))).transpose(1, 2) for name in "qkv")
    mask = torch.ones(20, 25, dtype=torch.bool).tril(5).triu(5 - 8)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, scale=sample.read("scale").item(), enable_gqa=True
    )
    found = [part.bounds.value for part in ATTENTION.expected(spec, sample.case.problem, sample.read, None)]
    np.testing.assert_allclose(np.concatenate(found, 2), wanted.transpose(1, 2), atol=1e-12)
    assert ATTENTION.flops(sample.case.problem) == 4 * int(mask.sum()) * 6 * 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mla --head-dim 128", "--head-dim is 576"),
        ("--mla --tile 16x64x576", "is one of 64"),
        ("--head-dim 576", "give --mla"),
        ("--head-dim 84", "multiple of 8 from 32 to 256, or 512"),
        ("--head-dim-v 264", "--head-dim-v is a multiple of 8"),
        ("--head-dim 72 --kv-dtype e4m3", "Pad each with 8 zeros, and give --head-dim 80"),
        ("--out-dtype fp32", "e4m3 or e5m2"),
        ("--out-dtype bf16 --scale-out tensor", "for an 8-bit output"),
        ("--scale-out row", "tensor or 1x128"),
        ("--scale-out 1x128 --head-dim 64", "whole blocks of 128"),
        ("--dtype e4m3", "--kv-dtype"),
        ("--kv-dtype fp16", "like Q"),
        ("--mask none --window 8", "needs --mask causal"),
        ("--score acc", "in the score, acc is not defined"),
        ("--score head", "never reads score"),
        ("--score score*x --input x:mn", "one value a head"),
        ("--score score*scale --input scale:scalar", "already means something"),
        ("--input x:n", "never reads --input x"),
        ("--arch sm_80", "needs --arch sm_90a"),
        ("--tile 96x128x128", "16, 64, 128, 192"),
        ("--tile 128x100x128", "multiple of 16"),
        ("--tile 128x128x64", "head size, 128"),
        ("--tile 192x128x128", "registers"),
        ("--tile 128x128x128 --stages 4", "at most 3 stages fit"),
        ("--kv-dtype e4m3 --head-dim 256 --tile 128x32x256", "at most 192"),
        ("--split-k 2", "only a --paged kernel"),
        ("--paged --batch-invariant --split-k 2", "only a --paged kernel"),
        ("--shape 1x64 --page-size 32", "Add --paged"),
        ("--shape 1x64 --kv-heads 5", "multiple of --kv-heads"),
        ("--shape 64x64x64", "QUERIESxKEYS"),
        ("--heads 8", "needs --shape"),
        ("--activation gelu", "does not take --activation"),
    ],
)
def test_a_refusal_explains_itself_and_offers_a_valid_kernel(cli, flags, message):
    status, report = cli("check", "--family", "attention", *flags.split(), "--json")
    assert status == 2
    assert message in report["problems"][0]["message"]
    assert "attention" in report["nearest_args"]
    assert cli("check", *report["nearest_args"])[0] == 0


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize(
    "options", [{}, RICH | {"score": ALIBI, "input": "slope:n:bf16", "shape": "4x999", "kv_heads": 4}]
)
def test_a_recipe_survives_its_options_and_json(head_dim, options):
    recipe = cutgen.check(family="attention", head_dim=head_dim, **options).accepted()
    again = ATTENTION.options_of(recipe)
    again["input"] = [":".join(item) for item in again.get("input", ())]
    assert cutgen.check(**again).accepted() == recipe == Recipe.from_json(recipe.to_json())


def test_decode_gets_a_short_tile_and_chunked_prefill_a_tall_one():
    def rows(shape):
        return cutgen.check(family="attention", paged=True, shape=shape, kv_heads=8).accepted().config.tile[0]

    assert (rows("1x8192"), rows("16x8192")) == (16, 64)
    assert rows("2048x8192") > 64
