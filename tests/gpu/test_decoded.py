"""FP4 weights, and FP8 weights with 16-bit activations, on the GPU."""

import numpy as np
import pytest

import cutgen
from cutgen import fp4
from cutgen.core.dtypes import DTYPES
from cutgen.gpu.verify import verify
from tests.decoded_kernels import KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_are_right(built, worker, name):
    assert worker.call(verify, built(KERNELS[name]).artifact, cutgen.Problem.gemm(40, 1024, 2048)).cases >= 19


@pytest.mark.parametrize("split_k", [1, 3])
def test_block_scales_follow_any_split_of_k(built, worker, split_k):
    kernel = built(KERNELS["fp8_blocks_half"]).with_options(split_k=split_k)
    assert worker.call(verify, kernel.artifact, cutgen.Problem.gemm(16, 1024, 14336)).cases >= 19


def test_every_mxfp4_weight_is_converted_exactly(built):
    """An identity for A shows the weight itself, over the whole range of scales."""
    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(0, 256, (400, 8, 16), np.uint8), rng.integers(30, 153, (400, 8), np.uint8)
    weight = fp4.from_mxfp4(blocks, scales)
    real = weight.dequantise()
    assert np.array_equal(built(KERNELS["mxfp4"])(np.eye(256, dtype=real.dtype), weight), real.T)


def test_every_nvfp4_weight_is_converted_exactly(built):
    rng = np.random.default_rng(0)
    scales = rng.integers(0, 127, (400, 16), np.uint8).view(DTYPES["e4m3"].numpy)
    weight = fp4.pack(rng.integers(0, 16, (400, 256), np.uint8), scales, 1.0, b_dtype="nvfp4", dtype="fp16")
    real = weight.dequantise()
    got = built(KERNELS["nvfp4_half"])(np.eye(256, dtype=real.dtype), weight, residual=np.zeros_like(real.T, order="C"))
    assert np.array_equal(got, real.T)


def test_every_fp8_weight_is_converted_exactly(built):
    weight = np.arange(256, dtype=np.uint8).view(DTYPES["e4m3"].numpy)[None]
    got = built(KERNELS["fp8"])(np.ones((1, 1), DTYPES["bf16"].numpy), weight)
    assert np.array_equal(got.astype(np.float32), weight.astype(np.float32), equal_nan=True)
