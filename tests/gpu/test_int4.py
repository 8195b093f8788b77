"""4-bit weights on the GPU."""

import numpy as np
import pytest

import cutgen
from cutgen import int4
from cutgen.core.errors import Refused
from cutgen.families.gemm.form import Form
from cutgen.gpu.verify import verify
from tests.int4_kernels import KERNELS, build


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_are_right(worker, name):
    assert worker.call(verify, build(name).artifact, cutgen.Problem.gemm(40, 1024, 2048)).cases >= 20


@pytest.mark.parametrize(("name", "split_k"), [("decode", 8), ("shared rows", 3)])
def test_k_splits_any_way(worker, name, split_k):
    kernel = build(name).with_options(split_k=split_k)
    assert worker.call(verify, kernel.artifact, cutgen.Problem.gemm(16, 1024, 8192)).cases >= 20


@pytest.mark.parametrize("name", ["decode", "field case", "half"])
def test_every_weight_is_converted_exactly(name):
    """An identity for A shows the weight itself, over the whole range of scales."""
    kernel, rng = build(name), np.random.default_rng(0)
    spec, size = kernel.spec, Form.of(kernel.spec).group_size
    low, high = (-24, 11) if spec.dtype == "fp16" else (-90, 18)
    scales = rng.uniform(-1, 1, (400, 256 // size)) * 2.0 ** rng.integers(low, high + 1, (400, 256 // size))
    zeros = rng.integers(0, 16, scales.shape) if Form.of(spec).zero_b else None
    weight = int4.pack(rng.integers(0, 16, (400, 256)), scales, zeros, size, dtype=spec.dtype)
    real = weight.dequantise()
    assert np.array_equal(kernel(np.eye(256, dtype=real.dtype), weight), real.T)


def test_a_torch_layer(torch):
    kernel = build("decode")
    parts = [int4.quantise(torch.randn(n, 576, device="cuda", dtype=torch.bfloat16) / 24) for n in (576, 192, 192)]
    weight, x = int4.concatenate(parts), torch.randn(2, 5, 576, device="cuda", dtype=torch.bfloat16)
    got = kernel(x, weight)
    torch.testing.assert_close(got.float(), x.float() @ weight.dequantise().float().T, rtol=2**-8, atol=1e-4)
    assert torch.equal(got, kernel(x, **weight.arguments))
    with pytest.raises(Refused, match="group_size=128"):
        kernel(x, int4.quantise(weight.dequantise(), 64))
    with pytest.raises(Refused, match="b has shape"):
        kernel(x, weight.words.reshape(960, -1), b_scale=weight.scales)
