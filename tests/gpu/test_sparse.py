"""The 2:4 kernels against the reference, and called as a user would."""

import ml_dtypes
import numpy as np
import pytest

import cutgen
from cutgen import sparse
from cutgen.core.spec import Problem
from cutgen.families.sparse.compute import with_format
from cutgen.gpu.verify import verify
from tests.sparse import KERNELS

PLAIN = ["default", "decode"]


@pytest.fixture
def ints(torch):
    """Small whole numbers, whose products are exact."""
    return lambda *shape, dtype=torch.bfloat16: torch.randint(-2, 3, shape, device="cuda").to(dtype)


def linear(x, w):
    return x.double() @ w.double().T


@pytest.mark.parametrize("name", KERNELS)
def test_verifies(built, worker, name):
    result = worker.call(verify, built(KERNELS[name]).artifact, with_format(Problem.gemm(1800, 4400, 840)))
    assert result.cases > 15
    assert result.cosine > 0.9999


@pytest.mark.parametrize("name", PLAIN)
def test_called_like_a_linear_layer(built, torch, ints, name):
    kernel, x, w = built(KERNELS[name]), ints(3, 50, 330), sparse.prune(ints(200, 330))
    packed = sparse.compress(w)
    for tokens in (x, x[0], x[:, :1], x[:, 7:20], x[0, :0]):
        assert torch.equal(kernel(tokens, packed), linear(tokens, w).bfloat16())
    assert torch.equal(kernel(x, **packed.arguments), linear(x, w).bfloat16())


def test_numpy_and_the_gpu_pack_alike(built, torch):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in ((9, 300), (70, 300)))
    packed = sparse.compress(w := sparse.prune(w))
    assert np.array_equal(built(KERNELS["decode"])(x, packed), x.astype(float) @ w.astype(float).T)
    on_gpu = sparse.compress(torch.tensor(w.astype(np.float32), device="cuda").bfloat16())
    assert torch.equal(on_gpu.metadata, packed.to("cuda").metadata)
    assert torch.equal(on_gpu.values, packed.to("cuda").values)


@pytest.mark.parametrize("name", PLAIN)
def test_negative_zeros_are_zeros(built, torch, ints, name):
    x, w = ints(20, 256), sparse.prune(ints(64, 256))
    w = torch.where(w == 0, -0.0, w)
    assert w.signbit()[w == 0].all()
    assert torch.equal(built(KERNELS[name])(x, sparse.compress(w)), linear(x, w).bfloat16())


@pytest.mark.parametrize(("name", "gating"), [("swiglu", "halves"), ("decode_swiglu", "interleaved")])
def test_gated_layer(built, torch, ints, name, gating):
    x, w, bias = ints(70, 200), sparse.prune(ints(2 * 104, 200)), ints(2 * 104)
    extra = {"residual": ints(70, 104)} if gating == "interleaved" else {}
    product = linear(x, w) + bias
    gate, up = product.chunk(2, -1) if gating == "halves" else (product[:, ::2], product[:, 1::2])
    wanted = torch.nn.functional.silu(gate) * up + extra.get("residual", 0)
    got = built(KERNELS[name])(x, sparse.compress(w, gating), bias=bias, **extra)
    torch.testing.assert_close(got.double(), wanted, rtol=2**-7, atol=1e-3)


def test_fp8_sums_are_promoted_and_scales_keep_their_axes(built, torch):
    x, w = (torch.rand(128, 16384, device="cuda").add(0.5).to(torch.float8_e4m3fn) for _ in range(2))
    rows, cols = torch.rand(2, 128, device="cuda") + 0.5
    bias, w = torch.zeros(128, device="cuda", dtype=torch.bfloat16), sparse.prune(w)
    got = built(KERNELS["fp8"])(x, sparse.compress(w), a_scale=rows, b_scale=cols, bias=bias)
    torch.testing.assert_close(got.double(), linear(x, w) * rows[:, None] * cols, rtol=2**-8 + 2**-10, atol=0)


def test_a_chain_in_a_graph_follows_its_input(built, torch, ints):
    kernel, x, w = built(KERNELS["decode"]), ints(16, 2048), sparse.prune(ints(2048, 2048))
    packed, graph = sparse.compress(w), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        middle = kernel(x, packed)
        last = kernel(middle, packed)
    for _ in range(3):
        x.copy_(ints(16, 2048))
        graph.replay()
        assert torch.equal(last, linear(linear(x, w).bfloat16(), w).bfloat16())


def test_a_weight_that_does_not_suit_the_call_is_refused(built, torch, ints):
    kernel, x, w = built(KERNELS["decode"]), ints(4, 300), sparse.prune(ints(64, 300))
    packed = sparse.compress(w)
    with pytest.raises(cutgen.Refused, match=r"a has shape \(4, 296\)"):
        kernel(x[:, :296], packed)
    with pytest.raises(cutgen.Refused, match="b_format is 2"):
        kernel(x, **packed.arguments | {"b_format": 2})
    with pytest.raises(cutgen.Refused, match=r"cutgen\.sparse\.compress"):
        kernel(x, w.T)
    with pytest.raises(cutgen.Refused, match="b is not on a GPU"):
        kernel(x, packed.to("cpu"))
