"""Checks MXFP4 and NVFP4 packing against the documented bits, and against the code of each format's owner."""

import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from cutgen import Refused, fp4, int4
from cutgen.fp4.weight import from_words, real_values

E4M3 = ml_dtypes.float8_e4m3fn
BITS = [(15, 8, 7, 6), (11, 4, 3, 2), (5, 14, 13, 12), (9, 10, 1, 0)]  # sign, exponent, exponent, mantissa
FORMATS = pytest.mark.parametrize("b_dtype", fp4.GROUP_SIZES)


def drawn(b_dtype, *shape, seed=0):
    """Returns random codes, scales and a global scale."""
    rng = np.random.default_rng(seed)
    groups = (*shape[:-1], -(-shape[-1] // fp4.GROUP_SIZES[b_dtype]))
    codes = rng.integers(0, 16, shape, np.uint8)
    if b_dtype == "mxfp4":
        return codes, rng.integers(115, 135, groups, np.uint8), None
    return codes, rng.integers(1, 0x7F, groups, np.uint8).view(E4M3), rng.uniform(0.5, 2, shape[:-1]).astype("f")


def defined(codes, scales):
    """Returns each value times its scale, by ml_dtypes' definitions of the types."""
    is_e8m0 = scales.dtype == np.uint8
    factors = (scales.view(ml_dtypes.float8_e8m0fnu) if is_e8m0 else scales).astype("f")
    spread = factors.repeat(32 if is_e8m0 else 16, -1)[..., : codes.shape[-1]]
    return codes.view(ml_dtypes.float4_e2m1fn).astype("f") * spread


def pairs(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def same(first, second):
    assert first.options == second.options and first.arguments.keys() == second.arguments.keys()
    for name, array in first.arguments.items():
        np.testing.assert_array_equal(np.asarray(array), np.asarray(second.arguments[name]), strict=True)


def test_every_bit_lies_where_the_manual_says():
    codes, scales, _ = drawn("mxfp4", 5, 70)
    wanted = np.zeros((5, 3, 4), np.uint32)
    for k in range(70):
        p, t, e = k % 32 // 8, k % 8 // 2, k % 2
        for index, bit in enumerate(BITS[p]):
            half = 1 - e if (p, index) == (2, 0) else e
            wanted[:, k // 32, t] |= (codes[:, k].astype(np.uint32) >> (3 - index) & 1) << (bit + 16 * half)
    weight = fp4.pack(codes, scales, b_dtype="mxfp4")
    np.testing.assert_array_equal(weight.words, wanted.view(np.int32), strict=True)
    np.testing.assert_array_equal(weight.scales, [scales[:, :2], np.c_[scales[:, 2], np.zeros(5)]])
    assert weight.scales.flags.c_contiguous and weight.words.flags.c_contiguous


def test_every_nvfp4_scale_is_the_top_of_its_fp16_value():
    scales = np.array([*range(0x7F), 0x80], np.uint8).view(E4M3)[:, None]
    weight = fp4.pack(np.full((128, 16), 7), scales, 1.0, b_dtype="nvfp4")
    stored = (weight.scales[0, :, 0].astype(np.uint16) << 7).view(np.float16)
    np.testing.assert_array_equal(stored, scales[:, 0].astype(np.float16))
    assert not weight.scales[0, :, 1:].any() and not weight.words[[0, -1]].any() and weight.words[1].all()


@FORMATS
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("shape", [(3, 1), (7, 81), (2, 5, 160), (600, 1024)])
def test_packing_loses_nothing(b_dtype, dtype, shape):
    codes, scales, global_scale = drawn(b_dtype, *shape)
    weight = fp4.pack(codes, scales, global_scale, b_dtype=b_dtype, dtype=dtype)
    np.testing.assert_array_equal(from_words(weight.words, shape[-1]), codes)
    values = real_values(codes, weight.scales, b_dtype, dtype)
    np.testing.assert_array_equal(values.astype("f"), defined(codes, scales))
    whole = defined(codes, scales) * (1 if global_scale is None else global_scale[..., None])
    np.testing.assert_array_equal(weight.dequantise(), whole.astype(values.dtype), strict=True)
    same(fp4.pack(*weight.unpack(), **weight.options), weight)


@FORMATS
def test_torch_gives_the_same_bytes(b_dtype):
    torch = pytest.importorskip("torch")
    values = np.random.default_rng(0).normal(size=(2, 9, 100)).astype("f")
    values[0, 3] = 0
    ours, theirs = fp4.quantise(values, b_dtype), fp4.quantise(torch.from_numpy(values), b_dtype)
    same(ours, theirs)
    same(ours.to("cpu"), fp4.pack(*theirs.unpack(), **theirs.options))
    np.testing.assert_array_equal(ours.dequantise().astype("f"), theirs.dequantise().float())
    assert all(array.is_contiguous() for array in theirs.arguments.values())


def test_mxfp4_is_what_transformers_dequantises():
    torch, mxfp4 = pytest.importorskip("torch"), pytest.importorskip("transformers.integrations.mxfp4")
    codes, scales, _ = drawn("mxfp4", 3, 10, 96)
    blocks, scales = torch.from_numpy(pairs(codes).reshape(3, 10, 3, 16)), torch.from_numpy(scales)
    assert torch.equal(fp4.from_mxfp4(blocks, scales).dequantise(), mxfp4.convert_moe_packed_tensors(blocks, scales).mT)


def test_modelopt_multiplies_by_its_global_scale_and_compressed_tensors_divides():
    codes, scales, _ = drawn("nvfp4", 2, 6, 48)
    factors = np.array([0.25, 4], "f")
    weight = fp4.from_nvfp4(pairs(codes), scales, weight_scale_2=factors)
    np.testing.assert_array_equal(weight.dequantise().astype("f"), defined(codes, scales) * factors[:, None, None])
    same(weight, fp4.from_nvfp4(pairs(codes), scales, weight_global_scale=1 / factors))
    alone = [fp4.from_nvfp4(pairs(codes[e]), scales[e], weight_scale_2=np.array(factors[e])) for e in range(2)]
    same(weight, fp4.stack(alone))


@FORMATS
def test_joined_weights_keep_their_values(b_dtype):
    parts = [fp4.pack(*drawn(b_dtype, n, 96, seed=n), b_dtype=b_dtype) for n in (3, 5)]
    joined = fp4.concatenate(parts)
    np.testing.assert_array_equal(joined.dequantise(), np.concatenate([part.dequantise() for part in parts]))
    stacks = [fp4.stack([part, part]) for part in parts]
    same(fp4.concatenate(stacks), fp4.stack([joined, joined]))
    assert repr(stacks[0]) == f"<{b_dtype} weight, 2 x 3 x 96, bf16>" and (stacks[0].experts, joined.n) == (2, 8)
    with pytest.raises(Refused, match="same shape"):
        fp4.stack(parts)
    with pytest.raises(Refused, match="already"):
        fp4.stack(stacks[:1])
    with pytest.raises(Refused, match="only in N"):
        fp4.concatenate([parts[0], int4.quantise(np.ones((3, 96)))])


def test_int4_weights_stack():
    parts = [int4.quantise(values, 32, True) for values in np.random.default_rng(0).normal(size=(3, 4, 80))]
    np.testing.assert_array_equal(int4.stack(parts).dequantise(), [part.dequantise() for part in parts])
    with pytest.raises(Refused, match="act-orders"):
        int4.stack([parts[0], replace(parts[1], order=np.arange(80)[::-1])])


def test_a_scale_that_kernels_cannot_apply_is_refused_unless_its_group_is_zero():
    def packed(code, byte, dtype="bf16"):
        return fp4.pack(np.full((1, 64), code), np.array([[127, byte]], np.uint8), b_dtype="mxfp4", dtype=dtype)

    assert packed(7, 152).dequantise().max() == 6 * 2**25 and packed(2, 142, "fp16").dequantise().max() == 2**15
    assert not packed(8, 255, "fp16").dequantise().any()
    for code, byte, dtype, cause in [
        (1, 153, "bf16", r"2\^26"),
        (1, 255, "bf16", "NaN"),
        (4, 142, "fp16", "overflows fp16"),
        (1, 143, "fp16", "overflows fp16"),
    ]:
        with pytest.raises(Refused, match=cause):
            packed(code, byte, dtype)


BYTES, SCALES = np.zeros((4, 16), np.uint8), np.ones((4, 2), E4M3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fp4.from_nvfp4(BYTES, SCALES), "multiplies or divides"),
        (lambda: fp4.from_nvfp4(BYTES, SCALES, weight_scale_2=1, weight_global_scale=1), "multiplies or divides"),
        (lambda: fp4.from_nvfp4(BYTES, -SCALES, weight_scale_2=1), "negative or NaN"),
        (lambda: fp4.from_nvfp4(BYTES, np.full((4, 2), np.nan, E4M3), weight_scale_2=1), "negative or NaN"),
        (lambda: fp4.from_nvfp4(BYTES, SCALES, weight_global_scale=0), "is 0"),
        (lambda: fp4.from_nvfp4(BYTES, SCALES, weight_scale_2=np.inf), "infinite"),
        (lambda: fp4.from_nvfp4(BYTES, SCALES, weight_scale_2=np.ones(3)), r"shape \(3,\)"),
        (lambda: fp4.from_nvfp4(BYTES, SCALES.astype("f"), weight_scale_2=1), "must hold e4m3"),
        (lambda: fp4.from_mxfp4(BYTES, SCALES), "must hold e8m0"),
        (lambda: fp4.from_mxfp4(BYTES, BYTES[:, :2]), "each 32 of K = 32"),
        (lambda: fp4.from_mxfp4(BYTES.reshape(4, 2, 8), BYTES[:, :1]), "a group of 32"),
        (lambda: fp4.from_mxfp4([1], BYTES), "is a list"),
        (lambda: fp4.from_mxfp4(BYTES, BYTES[:, :1], dtype="fp32"), "bf16 or fp16"),
        (lambda: fp4.pack(BYTES + 16, SCALES[:, :1], 1, b_dtype="nvfp4"), "from 0 to 15"),
        (lambda: fp4.pack(BYTES, SCALES[:, :1], b_dtype="nvfp4"), "needs a global_scale"),
        (lambda: fp4.quantise(np.full((2, 2), np.nan), "mxfp4"), "NaN"),
        (lambda: fp4.quantise(np.ones((2, 2)), "fp4"), "mxfp4 or nvfp4"),
        (lambda: replace(pickle.loads(pickle.dumps(fp4.quantise(np.ones((2, 2)), "mxfp4"))), format=2), "Upgrade"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(Refused, match=cause):
        call()
