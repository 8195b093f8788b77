"""Row steps against the reference and against transformers, and as an engine calls them."""

from dataclasses import replace

import pytest

from cutgen.core.errors import Refused, WrongResult
from cutgen.families import family
from cutgen.families.pipeline import Builder
from cutgen.gpu.verify import verify
from tests import catalog
from tests.row_steps import ALONE, DECODE, DEEPSEEK, FAULTS, GEMMS, QKV, TABLES, with_fault

EVERY = {
    **{name: flags for name, (flags, _) in GEMMS.items()},
    **{f"alone_{name}": flags for name, flags in ALONE.items() if "sm_120a" not in flags},
    **{f"table_{name}": flags for name, flags in TABLES.items()},
}
KERNELS = {"split": DECODE, "persistent": "--tile 128x128x64", "alone": "--family norm --dtype fp32 --out-dtype bf16"}


@pytest.mark.parametrize("name", EVERY)
def test_verifies(built, worker, name):
    assert worker.call(verify, built(EVERY[name]).artifact).elements > 1000


@pytest.mark.unsanitized
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(worker, fault):
    _, name, *change = FAULTS[fault]
    recipe = catalog.recipe(GEMMS[name][0])
    kind = family(recipe.spec.family)
    source = replace(kind.source(recipe), text=with_fault(kind.source(recipe).text, *change))
    with pytest.raises(WrongResult):
        worker.call(verify, Builder().build_source(recipe, "faulty", source, kind.supports(recipe)).artifact)


@pytest.fixture(params=KERNELS)
def after_linear(request, built):
    """Runs some steps on x @ weight.T, within each GEMM or alone."""

    def run(flags, x, weight, **given):
        kernel = built(f"{flags} {KERNELS[request.param]}")
        return (
            kernel(x.float() @ weight.float().T, **given) if request.param == "alone" else kernel(x, weight.T, **given)
        )

    return run


def linear(torch, m, n, k=256):
    x, weight = torch.randn(m, k, device="cuda").bfloat16(), (torch.randn(n, k, device="cuda") / k**0.5).bfloat16()
    return x, weight, x.float() @ weight.float().T


def test_qkv_is_qwens_and_attention_reads_its_fp8_cache(torch, built, after_linear):
    qwen = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    x, weight, product = linear(torch, 70, 8 * 128)
    q, k, v = product.view(1, 70, 8, 128).transpose(1, 2).split([4, 2, 2], 1)
    q_norm, k_norm = (qwen.Qwen3RMSNorm(128, 1e-6).cuda().requires_grad_(False) for _ in "qk")
    weights = {
        name: norm.weight.copy_(torch.rand(128).bfloat16() + 0.5).bfloat16()
        for name, norm in (("q_norm_weight", q_norm), ("k_norm_weight", k_norm))
    }
    cos, sin = qwen.Qwen3RotaryEmbedding(qwen.Qwen3Config(head_dim=128)).cuda()(product, torch.arange(500).cuda()[None])
    positions = torch.arange(400, 470, dtype=torch.int32, device="cuda")
    q, k = qwen.apply_rotary_pos_emb(q_norm(q), k_norm(k), cos[:, positions], sin[:, positions])

    table = torch.randperm(9, dtype=torch.int32, device="cuda")[None, :5]
    slots = (table[0, :, None] * 16 + torch.arange(16, device="cuda")).flatten()[:70].int()
    k_cache, v_cache = torch.zeros(9, 2, 2, 16, 128, device="cuda").to(torch.float8_e4m3fn).transpose(2, 3).unbind(1)
    scales = {"k_scale": 0.02, "v_scale": 0.03}
    given = {"positions": positions, "cos_sin": torch.cat([cos[0, :, :64], sin[0, :, :64]], 1), "slots": slots}
    given |= {"k_cache": k_cache, "v_cache": v_cache, "eps": 1e-6, **scales, **weights}
    ours, *_ = after_linear(f"{QKV} --kv-dtype e4m3", x, weight, **given)
    torch.testing.assert_close(ours.float(), q[0].transpose(0, 1).flatten(1), rtol=2**-8, atol=1e-4)
    stored = k_cache.float().flatten(0, 1)[slots] * 0.02
    torch.testing.assert_close(stored, k[0].transpose(0, 1), rtol=2**-4, atol=1e-4)

    offsets, lengths = torch.tensor([0, 70]).int().cuda(), torch.tensor([70]).int().cuda()
    attend = built("--family attention --paged --kv-dtype e4m3")
    got = attend(ours.view(70, 4, 128), k_cache, v_cache, offsets, lengths, table, scale=128**-0.5, **scales)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0]
    assert (got.float() - wanted.transpose(0, 1)).norm() < 0.06 * wanted.norm()


def test_interleaved_rope_is_gptjs(torch, after_linear):
    gptj = pytest.importorskip("transformers.models.gptj.modeling_gptj")
    x, weight, product = linear(torch, 33, 6 * 64)
    sin, cos = gptj.create_sinusoidal_positions(100, 16).cuda().chunk(2, 1)
    positions, heads = torch.randint(100, (33,), device="cuda"), product.view(1, 33, 6, 64)
    heads[:, :, :4, :16] = gptj.apply_rotary_pos_emb(heads[:, :, :4, :16], sin[None, positions], cos[None, positions])
    flags = "--rope interleaved --head-dim 64 --rotary-dim 16 --id-dtype int64"
    got = after_linear(flags, x, weight, positions=positions, cos_sin=torch.cat([cos, sin], 1), kv_heads=2)
    torch.testing.assert_close(got.float(), product, rtol=2**-8, atol=1e-4)


def same_routes(torch, got, weights, ids):
    ours, theirs = got[0].long().sort(), ids.sort()
    assert torch.equal(ours.values, theirs.values)
    torch.testing.assert_close(got[1].gather(1, ours.indices), weights.gather(1, theirs.indices), rtol=1e-4, atol=0)


def test_the_router_is_qwens(torch, after_linear):
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    torch.manual_seed(0)
    x, weight, _ = linear(torch, 40, 128)
    router = qwen.Qwen3MoeTopKRouter(qwen.Qwen3MoeConfig(hidden_size=256, norm_topk_prob=True))
    router.weight = torch.nn.Parameter(weight.float(), requires_grad=False)
    same_routes(torch, after_linear("--router softmax --top-k 8 --renormalise", x, weight), *router(x.float())[1:])


def test_the_router_is_deepseeks(torch, after_linear):
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    torch.manual_seed(0)
    x, weight, _ = linear(torch, 40, 256)
    block = deepseek.DeepseekV3MoE(deepseek.DeepseekV3Config(hidden_size=256, moe_intermediate_size=8))
    block.gate.weight = torch.nn.Parameter(weight.float(), requires_grad=False)
    block.gate.e_score_correction_bias = bias = torch.randn(256, device="cuda") / 4
    routed = block.gate(x)
    weights, ids = routed[1:] if isinstance(routed, tuple) else block.route_tokens_to_experts(routed)[::-1]
    same_routes(torch, after_linear(DEEPSEEK, x, weight, router_bias=bias, routed_scale=2.5), weights, ids)


def draws(torch, seeds, offsets, temperature):
    seeds, offsets = (
        own.contiguous()
        for own in torch.broadcast_tensors(torch.as_tensor(seeds).cuda(), torch.as_tensor(offsets).cuda())
    )
    return {"seed": seeds, "offset": offsets, "temperature": torch.full(seeds.shape, temperature, device="cuda")}


@pytest.mark.parametrize("counts", ["seeds", "offsets"])
def test_samples_follow_the_softmax(torch, after_linear, counts):
    torch.manual_seed(0)
    x, weight, logits = linear(torch, 1, 300)
    rows = torch.arange(400_000)
    given = draws(torch, *((rows, 0) if counts == "seeds" else (7, rows)), 1.3)
    tokens, _ = after_linear("--reduce sample", x.expand(len(rows), -1).contiguous(), weight, **given)
    expected = (logits[0].double() / 1.3).softmax(0) * len(rows)
    chi_squared = ((tokens.bincount(minlength=300) - expected).square() / expected).sum()
    assert 200 < chi_squared < 400  # four deviations either side of 299
    repeats, likely = (tokens[1:] == tokens[:-1]).sum(), expected.square().sum() / len(rows)
    assert abs(repeats - likely) < 4 * likely.sqrt()


def test_a_draw_is_the_same_in_any_batch_and_from_shards(torch, after_linear):
    x, weight, logits = linear(torch, 50, 1001)
    given = draws(torch, torch.arange(50), 3, 0.8)
    tokens, values = after_linear("--reduce sample", x, weight, **given)
    alone = after_linear("--reduce sample", x[17:18], weight, **{name: own[17:18] for name, own in given.items()})
    assert alone[0].item() == tokens[17].item()
    parts = [
        after_linear("--reduce sample", x, weight[first:end], col_offset=first, **given)
        for first, end in ((0, 333), (333, 1001))
    ]
    (left, left_value), (right, right_value) = parts
    assert torch.equal(left.where(left_value >= right_value, right), tokens)
    torch.testing.assert_close(left_value.maximum(right_value), values)
    greedy, _ = after_linear("--reduce sample", x, weight, **draws(torch, torch.arange(50), 3, 0.0))
    assert torch.equal(greedy.long(), logits.argmax(1))
    assert not torch.equal(greedy, tokens)


def test_q_may_stay_in_a_batch_of_x(torch, built):
    x = torch.randn(2, 5, 6 * 128, device="cuda").bfloat16()
    before, caches = x.clone(), torch.zeros(2, 3, 4, 1, 128, device="cuda").bfloat16()
    slots = torch.arange(-1, 9, dtype=torch.int32, device="cuda").view(2, 5)
    kernel = built("--family norm --kv-cache")
    kernel(x, out=x[..., :512], k_cache=caches[0], v_cache=caches[1], slots=slots)
    assert torch.equal(x, before)
    assert torch.equal(caches.view(2, 12, 128)[:, :9], x.view(10, 6, 128)[1:, 4:].transpose(0, 1))
    assert not caches.view(2, 12, 128)[:, 9:].any()
    with pytest.raises(Refused, match="k_cache overlaps v_cache"):
        kernel(x, k_cache=caches[0], v_cache=caches[0], slots=slots)


@pytest.mark.unsanitized
@pytest.mark.parametrize("flags", [f"{QKV} --shape 5x768x64", "--reduce sample --family sparse --shape 5x768x128"])
def test_it_is_timed_beside_a_baseline(torch, built, flags):
    assert built(flags).profile().baseline
