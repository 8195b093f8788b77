"""The manual's Python runs as it is written, and computes what the page says."""

from types import SimpleNamespace

import pytest

import cutgen
from tests.manual import blocks


@pytest.fixture
def run(torch):
    """Runs some of a page's blocks, on the variables that they take for granted. Returns all the variables."""

    def execute(page, *indices, **given):
        names = {"cutgen": cutgen, **given}
        with torch.no_grad():
            for index in indices:
                exec(blocks(page, "python")[index], names)
        return SimpleNamespace(**names)

    return execute


@pytest.fixture
def randn(torch):
    return lambda *shape, scale=1.0: (torch.randn(shape, device="cuda") * scale).bfloat16()


def weight_of(randn, *shape):
    return randn(*shape, scale=shape[-1] ** -0.5)


def assert_close(got, wanted, share=0.01):
    assert got.shape == wanted.shape
    assert (got.float() - wanted.float()).norm() < share * wanted.float().norm()


def rms(x):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return gate * gate.sigmoid() * up


def test_the_first_examples(torch, run):
    first = run("python", 0)
    wanted = torch.nn.functional.gelu(first.linear(first.x))
    assert_close(first.y, wanted)
    assert_close(run("README", 0, x=first.x, linear=first.linear).y, wanted)


def test_attention(torch, run):
    def last_row(q, k, v):
        scores = torch.einsum("hd,nhd->hn", q.float(), k.float().repeat_interleave(4, 1)) * 128**-0.5
        return torch.einsum("hn,nhd->hd", scores.softmax(-1), v.float().repeat_interleave(4, 1))

    prefill = run("attention", 0)
    assert_close(prefill.out[-1], last_row(prefill.q[-1], prefill.k[200:], prefill.v[200:]))
    decode = run("attention", 0, 1)
    k, v = (cache[decode.table[1]].flatten(0, 1)[:6000] for cache in (decode.k, decode.v))
    assert_close(decode.out[-1], last_row(decode.q[4], k, v))
    latent = run("attention", 0, 1, 2)
    keys = latent.cache[latent.table[1]].flatten(0, 2)[:6000].float()
    assert_close(latent.out[-1], (latent.q[4].float() @ keys.T * 192**-0.5).softmax(-1) @ keys[:, :512])


def test_the_fp8_block(torch, run, randn):
    def layer(n, k):
        stored, scales = randn(n, k).to(torch.float8_e4m3fn), torch.rand(n // 128, k // 128, device="cuda") / k**0.5
        real = stored.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return SimpleNamespace(weight=stored, weight_scale_inv=scales, real=real)

    x, weight, up, down = randn(16, 4096, scale=0.01), randn(4096), layer(28672, 4096), layer(4096, 14336)
    got = run("quantisation", 0, x=x, weight=weight, gate_up=up, down_proj=down).x
    assert_close(got, x + swiglu(rms(x) * weight @ up.real.T) @ down.real.T, 0.07)


def test_int4(torch, run, randn):
    words, zeros = (torch.randint(-(2**31), 2**31, (rows, 32), dtype=torch.int32, device="cuda") for rows in (512, 4))
    layer = SimpleNamespace(qweight=words, qzeros=zeros, scales=randn(4, 256).abs().half() / 64)
    done = run("int4", 0, layer=layer, x=randn(16, 512).half())
    assert_close(done.y, done.x @ done.weight.dequantise().T)


def test_fp4(torch, run, randn):
    def octets(*shape, low=0, high=256):
        return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")

    scales, divisor = randn(256, 32).abs().to(torch.float8_e4m3fn), torch.tensor([64.0], device="cuda")
    layer = SimpleNamespace(weight_packed=octets(256, 256), weight_scale=scales, weight_global_scale=divisor)
    done = run("fp4", 0, layer=layer, x=randn(16, 512))
    assert_close(done.y, done.x @ done.weight.dequantise().T)

    given = {"x": randn(1, 128), "ids": torch.tensor([[2]], dtype=torch.int32, device="cuda")}
    for name, n, k in (("gate_up_proj", 128, 128), ("down_proj", 128, 64)):
        given |= {f"{name}_blocks": octets(3, n, k // 32, 16), f"{name}_bias": randn(3, n)}
        given[f"{name}_scales"] = octets(3, n, k // 32, low=121, high=124)
    layer = cutgen.build(family="grouped", routing="layer", activation="swiglu", bias=True, b_dtype="mxfp4")
    done = run("fp4", 1, torch=torch, fp4=cutgen.fp4, layer=layer, weights=torch.ones(1, 1, device="cuda"), **given)
    stored = cutgen.fp4.from_mxfp4(done.gate_up_proj_blocks[2], done.gate_up_proj_scales[2]).dequantise()
    hidden = swiglu((stored @ done.x[0] + done.gate_up_proj_bias[2]).view(-1, 2).T.flatten())
    assert_close(done.y[0], done.down.dequantise()[2] @ hidden + done.down_proj_bias[2], 0.02)


def test_the_norm_kernel(run, randn):
    x, residual, w = randn(16, 4096), randn(16, 4096), randn(4096)
    done = run("norms", 0, x=x, residual=residual.clone(), w=w)
    assert (done.residual == x + residual).all()
    assert_close(done.out.float() * done.out_scale, rms(x + residual) * w, 0.04)


def test_a_norm_that_ends_a_gemm(torch, run, randn):
    x, w, r, (b, gamma, beta) = randn(300, 3072), weight_of(randn, 768, 3072), randn(300, 768), randn(3, 768)
    got = run("norms", 1, x=x, w=w, b=b, r=r, gamma=gamma, beta=beta).y
    assert_close(got, torch.nn.functional.layer_norm(x @ w.T + b + r, (768,), gamma, beta))


def test_a_norm_between_two_gemms(run, randn):
    inner, x, weight = randn(40, 1024), randn(40, 512), randn(512)
    w_down, w_qkv = weight_of(randn, 512, 1024), weight_of(randn, 768, 512)
    done = run("norms", 2, inner=inner, w_down=w_down, x=x.clone(), weight=weight, w_qkv=w_qkv)
    assert_close(done.x, inner @ w_down.T + x)
    assert_close(done.y, rms(done.x) * weight @ w_qkv.float().T)


def test_experts(torch, run, randn):
    x, up, down = randn(16, 2048), weight_of(randn, 128, 1536, 2048), weight_of(randn, 128, 2048, 768)
    experts = SimpleNamespace(gate_up_proj=up, down_proj=down)
    done = run("experts", 0, torch=torch, scores=randn(16, 128), x=x, experts=experts)
    rows = torch.stack([down[expert] @ swiglu(up[expert] @ x[-1]) for expert in done.ids[-1]])
    assert_close(done.y[-1], done.weights[-1] @ rows.float(), 0.02)


def test_sparse(torch, run, randn):
    linear = torch.nn.Linear(512, 256, device="cuda", dtype=torch.bfloat16)
    done = run("sparse", 0, linear=linear, x=randn(16, 512))
    assert_close(done.y, done.x @ done.w.decompress().T + linear.bias)


def test_row_steps(torch, run, randn):
    positions, caches = torch.arange(5, dtype=torch.int32, device="cuda"), randn(2, 4, 16, 8, 128)
    given = {"x": randn(5, 4096), "w_qkv": weight_of(randn, 6144, 4096), "q_weight": randn(128), "k_weight": randn(128)}
    quarter_turn = torch.arange(128, device="cuda").expand(5, -1).ge(64).float().contiguous()
    qkv = run(
        "row-steps",
        0,
        **given,
        positions=positions,
        slots=positions + 16,
        cos_sin=quarter_turn,
        k_cache=caches[0],
        v_cache=caches[1],
    )
    heads = (qkv.x.float() @ qkv.w_qkv.float().T).view(5, 48, 128)
    first, second = (rms(heads[:, :32]) * qkv.q_weight).chunk(2, -1)
    assert_close(qkv.q, torch.cat([-second, first], -1).flatten(1))
    assert_close(caches[1, 1, :5], heads[:, 40:])

    route = run("row-steps", 1, x=randn(5, 7168), w_gate=weight_of(randn, 256, 7168), bias=randn(256).float())
    assert_close(route.topk_weights.sum(1), torch.full((5,), 2.5, device="cuda"))

    given = {"temperature": torch.zeros(5, device="cuda"), "seed": positions.long(), "offset": positions.long()}
    head = run("row-steps", 2, x=randn(5, 768), w_head=weight_of(randn, 50304, 768), **given)
    assert torch.equal(head.tokens.long(), (head.x.float() @ head.w_head[:50257].float().T).argmax(1))
