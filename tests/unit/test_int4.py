"""Packing 4-bit weights, and the rules of their kernels. Checkpoints are written here one nibble at a time."""

import pickle
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import cutgen
from cutgen import int4
from cutgen.core.errors import Refused, WrongResult
from cutgen.core.spec import Problem, Recipe
from cutgen.families.base import Case
from cutgen.families.gemm import GEMM
from cutgen.gpu.calling import Caller
from cutgen.gpu.samples import Sample

INT4 = {"arch": "sm_90a", "b_dtype": "int4"}
from_v1 = partial(int4.from_gptq, checkpoint_format="gptq")


def layer(n=24, k=256, group=64):
    """Values, scales and zeros, and the weight that they stand for."""
    rng, groups = np.random.default_rng(0), -(-k // group)
    values, zeros = rng.integers(0, 16, (n, k)), rng.integers(0, 16, (n, groups))
    scales = rng.uniform(-0.1, 0.1, (n, groups)).astype(np.float16)
    own = np.arange(k) // group
    return values, scales, zeros, ((values - zeros[:, own]) * scales[:, own].astype(np.float64)).astype(np.float16)


def words_of(matrix, order=range(8)):
    """Each 8 columns in one int32, with column order[i] in nibble i."""
    return sum(matrix[:, column::8] << 4 * i for i, column in enumerate(order)).astype(np.uint32).view(np.int32)


def gptq(values, scales, zeros, less=1):
    return words_of(values).T, scales.T, words_of(zeros.T) - np.int32(0x11111111 * less)


def test_format_1_never_changes():
    values, scales, zeros, _ = layer(k=64)
    weight = int4.pack(values, scales, zeros, 64)
    assert (weight.format, weight.words.dtype, weight.words.shape) == (1, np.int32, (24, 2, 4))
    for k in range(64):
        chunk, pair, word, second = k // 32, k % 32 // 8, k % 8 // 2, k % 2
        assert np.array_equal(weight.words[:, chunk, word] >> 4 * pair + 16 * second & 15, values[:, k])
    assert np.array_equal(weight.scales, scales.T) and np.array_equal(weight.zeros, zeros.T)
    assert all(array.flags.c_contiguous for array in weight.arguments.values())


@pytest.mark.parametrize(("n", "k", "group"), [(1, 1, 32), (3, 45, 32), (24, 576, 128), (8, 192, 96), (8, 512, 256)])
def test_packing_loses_nothing(n, k, group):
    values, scales, zeros, real = layer(n, k, group)
    weight = int4.pack(values, scales, zeros, group)
    assert np.array_equal(weight.unpack()[0], values) and np.array_equal(weight.dequantise(), real)
    assert np.array_equal(int4.pack(values - 8, scales, zeros - 8, group, signed=True).words, weight.words)
    assert not replace(weight, k=k + -k % 32).dequantise()[:, k:].any()


def test_one_group_may_span_k():
    values, scales, zeros, real = layer(8, 200, 200)
    assert np.array_equal(int4.pack(values, scales, zeros, -1).dequantise(), real)


@pytest.mark.parametrize(("name", "less"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq(name, less):
    values, scales, zeros, real = layer()
    assert {0, 15} <= set(zeros.flat)
    weight = int4.from_gptq(*gptq(values, scales, zeros, less), np.arange(256) // 64, 64, checkpoint_format=name)
    assert np.array_equal(weight.dequantise(), real) and weight.order is None


def test_symmetric_gptq_needs_no_zero_points():
    values, scales, zeros, _ = layer()
    eights = np.full_like(zeros, 8)
    tensors = gptq(values, scales, eights)
    assert (tensors[2] == 0x77777777).all()
    dropped, kept = (int4.from_gptq(*tensors, None, 64, desc_act=False, keep_zeros=keep) for keep in (False, True))
    assert dropped.zeros is None and kept.options["zero_b"] and np.array_equal(dropped.dequantise(), kept.dequantise())
    with pytest.raises(Refused, match="checkpoint_format='gptq'"):
        int4.from_gptq(*tensors, None, 64, desc_act=False, checkpoint_format="gptq_v2")
    with pytest.raises(Refused, match="checkpoint_format='gptq_v2'"):
        int4.from_gptq(*gptq(values, scales, eights, 0), None, 64, desc_act=False, checkpoint_format="gptq")


@pytest.mark.parametrize("less", [0, 1])
def test_gptqs_format_is_required_unless_the_layer_is_symmetric(less):
    values, scales, zeros, _ = layer()
    g_idx = np.arange(256) // 64
    weight = int4.from_gptq(*gptq(values, scales, np.full_like(zeros, 8), less), g_idx)
    assert np.array_equal(weight.dequantise(), int4.pack(values, scales, None, 64).dequantise())
    with pytest.raises(Refused, match="Pass checkpoint_format"):
        int4.from_gptq(*gptq(values, scales, zeros, less), g_idx)


def test_g_idx_is_required_unless_k_is_known_to_be_in_order():
    *plain, real = layer()
    for desc_act in (None, True):
        with pytest.raises(Refused, match="Pass the layer's g_idx"):
            from_v1(*gptq(*plain), desc_act=desc_act)
    assert np.array_equal(from_v1(*gptq(*plain), desc_act=False).dequantise(), real)
    *plain, real = layer(group=256)
    assert np.array_equal(from_v1(*gptq(*plain)).dequantise(), real)


def test_a_group_size_is_required_unless_the_tensors_tell_it():
    *plain, real = layer(k=192, group=96)  # groups of 128 would have as many scales
    with pytest.raises(Refused, match="Pass group_size"):
        int4.from_awq(*awq(*plain))
    assert np.array_equal(from_v1(*gptq(*plain), np.arange(192) // 96).dequantise(), real)
    *plain, real = layer(k=1024, group=128)
    assert np.array_equal(int4.from_awq(*awq(*plain)).dequantise(), real)


def test_act_order_is_sorted_only_when_asked():
    values, scales, zeros, real = layer()
    shuffle = np.random.default_rng(1).permutation(256)
    tensors, g_idx = gptq(values[:, shuffle], scales, zeros), shuffle // 64
    with pytest.raises(Refused, match=r"act-order.*sort_k=True"):
        from_v1(*tensors, g_idx, 64)
    weight = from_v1(*tensors, g_idx, 64, sort_k=True)
    assert np.array_equal(weight.presorted.dequantise(), real[:, shuffle][:, weight.order])
    caller = Caller(SimpleNamespace(recipe=cutgen.check(**weight.options).accepted()))
    for use in (weight.dequantise, lambda: weight.arguments, lambda: caller({"a": real, "b": weight}, None)):
        with pytest.raises(Refused, match=r"x\[:, weight.order\] by weight.presorted"):
            use()
    with pytest.raises(Refused, match="sharded"):
        from_v1(*tensors, g_idx // 2, 64, sort_k=True)
    with pytest.raises(Refused, match="different act-orders"):
        int4.concatenate([weight, from_v1(*tensors, desc_act=False)])


def awq(values, scales, zeros):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return words_of(values.T, order), scales.T, words_of(zeros.T, order)


def test_awq():
    *plain, real = layer()
    assert np.array_equal(int4.from_awq(*awq(*plain), 64).dequantise(), real)
    with pytest.raises(Refused, match="4-bit GPTQ layer"):
        int4.from_gptq(*awq(*plain), None, 64)
    with pytest.raises(Refused, match="AWQ"):
        int4.from_awq(*gptq(*plain), 64)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_quantising_is_within_half_a_step(zero_point, dtype):
    real = np.random.default_rng(0).standard_normal((16, 200)).astype(np.float32)
    real[0], real[1], real[2] = 0, np.abs(real[1]), 3
    weight = int4.quantise(real, 32, zero_point, dtype=dtype)
    assert weight.options == {"dtype": dtype, "b_dtype": "int4", "group_size": 32, "zero_b": zero_point}
    step = weight.scales.T.astype(np.float32)[:, np.arange(200) // 32]
    error = np.abs(weight.dequantise().astype(np.float32) - real)
    assert (error <= step / 2 + 2.0**-7 * (np.abs(real) + 8 * step)).all()  # the scale and the product are rounded
    assert step.max() <= np.abs(real).max() / 7.4 and not error[0].any()


def test_concatenated_weights_keep_their_rows():
    *plain, real = layer()
    parts = [int4.pack(*(array[rows] for array in plain), 64) for rows in (slice(5), slice(5, None))]
    assert np.array_equal(int4.concatenate(parts).dequantise(), real)
    with pytest.raises(Refused, match="only in N"):
        int4.concatenate([parts[0], int4.pack(*plain[:2], None, 64)])


def test_torch_gives_the_same_bits():
    torch = pytest.importorskip("torch")
    *plain, real = layer()
    for make in (
        lambda to: int4.pack(*map(to, plain), 64, dtype=torch.bfloat16),
        lambda to: from_v1(*map(to, gptq(*plain)), to(np.arange(256) % 4), 64, sort_k=True),
        lambda to: int4.from_awq(*map(to, awq(*plain)), 64),
        lambda to: int4.concatenate([int4.quantise(to(real[:, :201]), 32, True, dtype="bf16")] * 2),
    ):
        ours, theirs = make(np.asarray).presorted, make(torch.tensor).presorted
        assert all(torch.equal(array, theirs.arguments[name]) for name, array in ours.to("cpu").arguments.items())
        assert all(array.is_contiguous() for array in theirs.arguments.values())
        assert np.array_equal(ours.dequantise().astype(np.float32), theirs.dequantise().float().numpy())
    assert int4.quantise(torch.nn.Linear(64, 8).weight, 32).dtype == "bf16"
    with pytest.raises(Refused, match="same library"):
        int4.pack(torch.tensor(plain[0]), plain[1], None, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v, s, z: int4.pack(v - 8, s, None, 64), "signed=True"),
        (lambda v, s, z: int4.pack(v, s, z + 1, 64), "zeros run from 1 to 16"),
        (lambda v, s, z: int4.pack(v, s.T, z, 64), r"must have \(24, 4\)"),
        (lambda v, s, z: int4.pack(v, s, z), "group_size=128"),
        (lambda v, s, z: int4.pack(v, s, z, 16), "multiple of 32"),
        (lambda v, s, z: int4.pack(v, s, z / 2, 64), "must hold integers"),
        (lambda v, s, z: int4.pack(v.tolist(), s, z, 64), "is a list"),
        (lambda v, s, z: int4.pack(v, s * np.nan, z, 64), "finite"),
        (lambda v, s, z: int4.pack(v, s.astype(np.float32) * 1e8, z, 64), "below 524288"),
        (lambda v, s, z: int4.pack(v, s, z, 64, dtype="fp32"), "bf16 or fp16"),
        (lambda v, s, z: int4.quantise(s * np.inf, 32), "infinity"),
        (lambda v, s, z: int4.quantise(s[:0]), "empty"),
        (lambda v, s, z: int4.quantise(s, 48), "32, 64 or 128"),
        (lambda v, s, z: int4.from_gptq(*gptq(v, s, z), desc_act=False, checkpoint_format="marlin"), "'marlin'"),
        (lambda v, s, z: replace(int4.pack(v, s, z, 64), format=2), "format 2"),
        (lambda v, s, z: replace(int4.pack(v, s, z, 64), k=128), "words has shape"),
    ],
)
def test_bad_arrays_are_refused(call, message):
    with pytest.raises(Refused, match=message):
        call(*layer()[:3])


def test_a_weight_is_checked_against_the_kernel():
    weight = int4.pack(*layer()[:3], 64)
    spec = GEMM.make_spec(weight.options)
    assert list(weight.__cutgen_arguments__(spec, weight.options)) == [
        a.name for a in GEMM.signature(spec).arguments[1:4]
    ]
    for name, value in (("group_size", 32), ("zero_b", False), ("dtype", "bf16")):
        with pytest.raises(Refused, match=f"{name}={value}"):
            weight.__cutgen_arguments__(GEMM.make_spec(other := weight.options | {name: value}), other)
    with pytest.raises(Refused, match="b_dtype=fp16"):
        weight.__cutgen_arguments__(GEMM.make_spec({"dtype": "fp16"}), {})
    vars(weight)["format"] = 2
    with pytest.raises(Refused, match="format 2"):
        pickle.loads(pickle.dumps(weight)).__cutgen_arguments__(spec, weight.options)


def findings(**options):
    try:
        return " ".join(problem.message for problem in cutgen.check(**options).problems)
    except Refused as error:
        return str(error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b_dtype": "fp4"}, "mxfp4 or nvfp4"),
        ({"b_dtype": "NVFP4", "zero_b": True}, "its own groups"),
        ({"b_dtype": None, "dtype": "int4"}, "only B can be int4"),
        ({"b_dtype": None, "group_size": 64}, "Add --b-dtype int4"),
        ({"b_dtype": None, "zero_b": True}, "Add --b-dtype int4"),
        ({"dtype": "e4m3"}, "bf16 or fp16"),
        ({"group_size": 16}, "32, 64, 128"),
        ({"layout": "rrr"}, "--layout rcr"),
        ({"scale_b": "col"}, "Drop --scale-b"),
        ({"epilogue": "acc * b_scale", "input": "b_scale:n"}, "b_scale"),
        ({"mainloop": "builder"}, "no builder mainloop for int4"),
        ({"swap": False}, "always swapped"),
        ({"cluster": "2x1"}, "--split-k"),
        ({"tile": "128x16x96"}, "tile K is 96"),
        ({"tile": "32x16x128"}, "tile M is 32"),
        ({"tile": "128x16x256", "stages": 12}, "at most 9 stages"),
        ({"split_k": 2, "batch_invariant": True}, "batch-invariant"),
        ({"dtype": "fp16", "accumulate": "fp16"}, "only in fp32"),
    ],
)
def test_bad_options_are_refused(options, message):
    assert message in findings(**INT4 | options)


def test_a_group_need_not_match_tile_k():
    for group, tile in ((32, "128x128x64"), (128, "128x128x64"), (32, "64x8x512")):
        assert not findings(**INT4, group_size=group, tile=tile)


@pytest.mark.parametrize("m", [1, 16, 100, 4096])
def test_choices_fit_the_tokens_and_survive_storage(m):
    recipe = cutgen.check(**INT4, zero_b=True, shape=(m, 4096, 4096), activation="swiglu").accepted()
    assert min(m, 64) <= recipe.config.tile[1] < 2 * m + 8
    assert Recipe.from_json(recipe.to_json()) == recipe == cutgen.check(**GEMM.options_of(recipe)).accepted()
    assert GEMM.space(recipe.spec, recipe.problem, {"arch": ["sm_90a"]}).recipes


def test_the_verifier_knows_what_the_packers_mean():
    sample = Sample(GEMM.make_spec(INT4 | {"group_size": 32, "zero_b": True}), Case(Problem.gemm(5, 24, 100)))
    weight = int4.Weight(*(sample.view(name)[0] for name in ("b", "b_scale", "b_zero")), 100, 32, 1)

    def judge(weight):
        after, product = sample.memory.copy(), sample.read("a")[0] @ weight.dequantise().astype(np.float64).T
        sample.view("out", after)[0] = product.astype(ml_dtypes.bfloat16)
        return sample.judge(after)

    assert judge(weight).elements == 5 * 24
    with pytest.raises(WrongResult):
        judge(replace(weight, zeros=None))
