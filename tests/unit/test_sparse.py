"""Pruning, compression and the sparse family's rules and reference."""

import itertools
import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import cutgen
from cutgen import sparse
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Problem
from cutgen.families.base import Case
from cutgen.families.sparse import SPARSE
from cutgen.families.sparse.compute import with_format
from cutgen.gpu.samples import Sample
from cutgen.sparse.weight import GATINGS, TYPES
from tests import catalog
from tests.sparse import KERNELS

BF16 = ml_dtypes.bfloat16


def pruned(n, k, dtype="bf16"):
    return sparse.prune(np.random.default_rng(n).standard_normal((n, k)).astype(DTYPES[dtype].numpy))


def spec_of(**options):
    return cutgen.check(family="sparse", **options).accepted().spec


def test_prune_keeps_the_two_largest_of_each_four():
    weight = np.array([[1, -4, 3, 2, 5, 5, -5, 5, 1, 3, 2], [np.nan, 1, -np.inf, 2, 0, -0.0, 0, 1, 7, 0, 0]])
    before = weight.copy()
    wanted = [[0, -4, 3, 0, 5, 5, 0, 0, 0, 3, 2], [np.nan, 0, -np.inf, 0, 0, 0, 0, 1, 7, 0, 0]]
    assert np.array_equal(sparse.prune(weight), wanted, equal_nan=True)
    assert np.array_equal(weight, before, equal_nan=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_prune_agrees_with_a_sort(dtype):
    weight = np.random.default_rng(0).standard_normal((50, 64)).astype(DTYPES[dtype].numpy)
    groups = weight.astype(float).reshape(50, 16, 4)
    np.put_along_axis(groups, np.argsort(-np.abs(groups), kind="stable")[..., 2:], 0, -1)
    assert np.array_equal(sparse.prune(weight).astype(float), groups.reshape(50, 64))


@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
@pytest.mark.parametrize("shape", [(128, 512), (2, 1), (70, 301), (0, 8), (6, 0)], ids=str)
def test_compression_loses_nothing(shape, dtype, gating):
    weight = pruned(*shape, dtype)
    packed = sparse.SparseWeight.from_state_dict(sparse.compress(weight, gating).state_dict())
    assert (packed.n, packed.k, packed.dtype, packed.gating) == (*shape, dtype, gating)
    assert np.array_equal(packed.decompress().astype(float), weight.astype(float))


def test_every_pattern_of_up_to_two_non_zeros_and_negative_zeros():
    masks = np.array([mask for mask in itertools.product((0, 1), repeat=4) if sum(mask) <= 2])
    weight = (masks * [1, np.float32(2**-133), -3, 4]).astype(BF16) + BF16(0)
    signed = np.where(weight == 0, BF16(-0.0), weight)
    assert np.signbit(signed[weight == 0]).all()
    packed = sparse.SparseWeight.from_state_dict(sparse.compress(signed).state_dict())
    assert packed.decompress().tobytes() == weight.tobytes()


@pytest.mark.parametrize(
    ("dtype", "code", "place"), [("bf16", 0, 9 * 512 + 29 * 8 + 2), ("e4m3", 2, 4 * 1024 + 29 * 16 + 10)]
)
def test_format_1_is_as_documented(dtype, code, place):
    weight = np.zeros((64, 256), DTYPES[dtype].numpy)
    weight[29, 149] = 1  # the 75th value kept of its row
    state = sparse.compress(weight).state_dict()
    words = np.full(512, 0xEEEE_EEEE, np.uint32)  # positions 2 and 3
    words[2 * 128 + 32 + 5 * 4 + 1] = (
        0xEEDE_EEEE  # the third 64 of K, the second warp, its sixth row; positions 1 and 3
    )
    assert state["header"].tolist() == [1, 64, 256, code, 0]
    assert np.flatnonzero(state["values"].astype(float)).tolist() == [place]
    assert state["metadata"].tobytes() == words.tobytes()


@pytest.mark.parametrize("dtype", TYPES)
def test_torch_gives_the_same_bytes(dtype):
    torch = pytest.importorskip("torch")
    kind, plain = DTYPES[dtype].in_torch(torch), torch.randn(301, 70, generator=torch.manual_seed(0))
    for weight in (torch.nn.Parameter(plain.to(kind).T), plain.to(kind)[:0], plain.to(kind)[:2, :0]):
        ours = sparse.compress(sparse.prune(weight), "interleaved")
        theirs = sparse.compress(
            sparse.prune(weight.detach().float().numpy().astype(DTYPES[dtype].numpy)), "interleaved"
        )
        assert ours.values.is_contiguous()
        assert ours.metadata.is_contiguous()
        assert torch.equal(ours.values.float(), theirs.to("cpu").values.float())
        assert torch.equal(ours.metadata, theirs.to("cpu").metadata)
        loaded = sparse.SparseWeight.from_state_dict(ours.state_dict())
        assert torch.equal(loaded.decompress().float(), sparse.prune(weight).float())
    with pytest.raises(cutgen.Refused, match="row 0, columns 0 to 3 hold 1, 1, 1, 1"):
        sparse.compress(torch.ones(4, 8).to(kind))


def test_the_first_bad_group_is_named():
    weight = pruned(40, 70)
    weight[31, :3], weight[17, 8:12] = 1, [1, 0, np.nan, -2.5]
    with pytest.raises(cutgen.Refused, match=r"row 17, columns 8 to 11 hold 1, 0, nan, -2\.5\. .* first of 2 .*prune"):
        sparse.compress(weight)
    with pytest.raises(cutgen.Refused, match="Its transpose is 2:4"):
        sparse.compress(pruned(64, 64).T)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: sparse.compress([[0.0] * 4]), "is a list"),
        (lambda: sparse.compress(np.zeros((2, 4, 4), BF16)), "must be N x K"),
        (lambda: sparse.compress(np.zeros((4, 4), np.float32)), "float32.*Convert"),
        (lambda: sparse.compress(np.zeros((4, 4), ">f2")), "Convert"),
        (lambda: sparse.compress(np.zeros((3, 4), BF16), "halves"), "has 3 in all"),
        (lambda: sparse.compress(np.zeros((4, 4), BF16), True), "gating cannot be True"),
        (lambda: sparse.prune(np.zeros((4, 4), np.int8)), "int8"),
    ],
)
def test_bad_weights_are_refused(call, complaint):
    with pytest.raises(cutgen.Refused, match=complaint):
        call()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda state: state | {"header": np.array([2, 70, 300, 0, 9])}, "format 2.*Upgrade"),
        (lambda state: state | {"header": np.array([1, 70, 300, 0, 3])}, "damaged"),
        (lambda state: state | {"header": state["header"].astype(np.float16)}, "damaged"),
        (
            lambda state: state | {"header": np.array([1, 200, 300, 0, 0])},
            r"200 x 300 weight was packed as bfloat16 of shape \(1, 4, 2",
        ),
        (lambda state: state | {"values": state["values"].astype(np.float32)}, "float32"),
        (lambda state: state | {"values": state["values"].astype(ml_dtypes.float8_e4m3fn)}, "packed as bfloat16"),
        (lambda state: state | {"metadata": state["metadata"] & ~0xF0}, "damaged at row 0, column 4"),
        (lambda state: {"values": state["values"]}, "no array named header"),
    ],
)
def test_a_damaged_or_newer_weight_is_not_loaded(change, complaint):
    with pytest.raises(cutgen.Refused, match=complaint):
        sparse.SparseWeight.from_state_dict(change(sparse.compress(pruned(70, 300)).state_dict()))


def test_the_call_checks_the_weight():
    packed = pickle.loads(pickle.dumps(sparse.compress(pruned(8, 8))))
    assert packed.__cutgen_arguments__(spec_of(), {}).keys() == {"b", "b_metadata", "n", "k", "b_format"}
    for weight, spec, complaint in [
        (replace(packed, format=2), spec_of(), "format 2"),
        (packed, spec_of(dtype="fp16"), "is bf16, but this kernel takes fp16"),
        (packed, spec_of(activation="swiglu"), "needs gating='halves'"),
        (packed, cutgen.check().accepted().spec, "--family sparse"),
    ]:
        with pytest.raises(cutgen.Refused, match=complaint):
            weight.__cutgen_arguments__(spec, {})


@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_the_reference_multiplies_what_was_compressed(dtype, gating):
    spec = spec_of(
        dtype=dtype, epilogue="acc" if gating == "none" else "gate - 2 * up", interleaved=gating == "interleaved"
    )
    sample = Sample(spec, Case(with_format(Problem.gemm(5, 140, 300)), integers=True))
    weight = sparse.prune(np.random.default_rng(0).integers(-2, 3, (140, 300)).astype(DTYPES[dtype].numpy))
    packed = sparse.compress(weight, gating)
    sample.view("b")[...], sample.view("b_metadata")[...] = packed.values, packed.metadata
    product = sample.read("a") @ weight.astype(float).T
    if spec.gated:
        gate, up = np.split(product, 2, -1) if gating == "halves" else (product[..., ::2], product[..., 1::2])
        product = gate - 2 * up
    after = sample.memory.copy()
    sample.view("out", after)[...] = product
    assert sample.judge(after).elements == product.size
    sample.view("out", after)[0, 4, 69] += 64
    with pytest.raises(cutgen.WrongResult):
        sample.judge(after)


@pytest.mark.parametrize(
    ("flags", "rule", "words"),
    [
        ("--arch sm_80", "option", "Hopper"),
        ("--dtype tf32", "option", "--dtype bf16, fp16, e4m3, e5m2"),
        ("--layout rrr", "option", "Linear"),
        ("--dtype e4m3 --scale-a 1x128", "option", "no block scales"),
        ("--epilogue acc*k --input k:m", "option", "cannot be called k"),
        ("--schedule pingpong", "option", "does not take --schedule"),
        ("--tile 128x100x64", "tile-n", "multiple of 8"),
        ("--tile 64x16x64", "tile-k", "one of 128, 256"),
        ("--dtype e4m3 --tile 128x128x64", "tile-k", "one of 128, 256"),
        ("--tile 64x16x128 --activation swiglu", "tile-m", "is gated"),
        ("--tile 128x128x64 --cluster 2x1 --activation swiglu", "tile-m", "is gated and has a cluster"),
        ("--tile 256x192x64 --cluster 2x1 --stages 6", "shared-memory", "at most 5 stages"),
        ("--cluster 3x1", "cluster", "powers of two"),
        ("--cluster 2x1 --split-k 2", "split-k", "--cluster 1x1"),
        ("--batch-invariant --split-k 2", "split-k", "batch-invariant"),
    ],
)
def test_a_refusal_says_why_and_offers_a_kernel(cli, flags, rule, words):
    status, verdict = cli("check", "--family", "sparse", *flags.split(), "--json")
    assert (status, verdict["problems"][0]["rule"]) == (2, rule)
    assert words in verdict["problems"][0]["message"]
    assert "sparse" in verdict["nearest_args"]
    assert cli("check", *verdict["nearest_args"])[0] == 0


def test_promotion_counts_towards_spills():
    options = {"family": "sparse", "dtype": "e4m3", "tile": "256x192x128", "cluster": "2x1"}
    assert cutgen.check(**options).spills
    assert not cutgen.check(**options, accumulate="fast").spills


@pytest.mark.parametrize("name", KERNELS)
def test_a_recipes_options_give_it_back(name):
    recipe = cutgen.check(**catalog.options(KERNELS[name]), shape="100x512x512").accepted()
    assert next(SPARSE.recipes(SPARSE.options_of(recipe)))[0] == recipe


@pytest.mark.parametrize("m", [0, 1, 16, 100, 700, 8192])
@pytest.mark.parametrize("options", [{}, {"dtype": "e4m3", "activation": "swiglu"}, {"epilogue": "acc + residual"}])
def test_every_size_has_a_sound_choice(m, options):
    verdict = cutgen.check(family="sparse", shape=(m, 4096, 4096), **options)
    assert verdict.ok
    assert not verdict.warnings
    if m <= 16 or m == 8192:
        assert (verdict.recipe.config.cluster == (1, 1)) == (m <= 16)


def test_a_narrow_tile_means_the_kernel_for_small_m():
    assert cutgen.check(family="sparse", tile="128x16x128").recipe.config.cluster == (1, 1)


def test_a_batch_is_chosen_for_as_its_rows():
    batched, tall = (cutgen.check(family="sparse", shape=(m, 4096, 4096), batch=2048 // m) for m in (1, 2048))
    assert batched.recipe.config == tall.recipe.config


def test_a_sweep_writes_a_sparse_kernel(cli, executor, tmp_path):
    executor.seconds = SPARSE.seconds
    status, _ = cli("sweep", "--family", "sparse", "--shape", "16x4096x4096", "-o", "run")
    assert status == 0
    assert len({recipe.config.tile for recipe in executor.built}) > 2
    assert cutgen.load(tmp_path / "run" / "16x4096x4096").spec.family == "sparse"
