"""Grouped kernels against the reference, against transformers' expert blocks, and in a captured graph."""

import pytest

from cutgen.families.grouped.compute import sized
from cutgen.gpu.verify import verify
from tests.experts import KERNELS

LAYERS = ["layer_wide", "layer_narrow"]
QUANTISING = ["quantised", "layer_fp8", "layer_quantising", "layer_rows", "layer_static"]


@pytest.mark.parametrize("name", KERNELS)
def test_verifies(built, worker, name):
    kernel = built(KERNELS[name])
    result = worker.call(verify, kernel.artifact, sized(kernel.spec, 3000, 768, 520, 40, 4, skew=100))
    assert result.cases > 15
    assert result.cosine > (0.99 if name in QUANTISING else 0.9999)


def relative_error(got, wanted):
    return ((got.float() - wanted).norm() / wanted.norm()).item()


def expert_block(torch, model):
    """In fp32, with weights that bf16 holds exactly."""
    transformers = pytest.importorskip("transformers")
    if model == "mixtral":
        from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock as Block

        config = transformers.MixtralConfig(hidden_size=512, intermediate_size=1792)
    else:
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock as Block

        config = transformers.Qwen3MoeConfig(hidden_size=512, moe_intermediate_size=192, norm_topk_prob=True)
    config._experts_implementation = "eager"
    block = Block(config).cuda().eval().requires_grad_(False)
    for weight in block.parameters():
        weight.copy_((torch.randn_like(weight) / weight.shape[-1] ** 0.5).bfloat16())
    return block


@pytest.mark.parametrize("model", ["mixtral", "qwen3_moe"])
def test_a_layer_matches_transformers(built, torch, model):
    block = expert_block(torch, model)
    up, down = block.experts.gate_up_proj.bfloat16().mT, block.experts.down_proj.bfloat16().mT
    for tokens in (1, 16, 1500):
        x = torch.randn(tokens, 512, device="cuda").bfloat16()
        _, weights, ids = block.gate(x.float())
        wanted = block(x.float()[None])[0]
        for name in LAYERS:
            assert relative_error(built(KERNELS[name])(x, up, down, ids, weights), wanted) < 0.005


@pytest.fixture
def layer(torch):
    """Hidden states and weights, for 300 tokens and 16 experts."""
    x, up, down = (torch.randn(*shape, device="cuda") for shape in ((300, 256), (16, 384, 256), (16, 256, 192)))
    return x.bfloat16(), (up / 16).bfloat16().mT, (down / 16).bfloat16().mT


def routed(torch, favour=0.0):
    scores = torch.randn(300, 16, device="cuda") + favour * torch.randn(16, device="cuda")
    weights, ids = scores.softmax(-1).topk(4)
    return ids, weights


def in_torch(torch, x, up, down, ids, weights):
    gate, rest = (x.float() @ up.float()).chunk(2, -1)
    rows = (torch.nn.functional.silu(gate) * rest) @ down.float()
    shares = (ids == torch.arange(len(up), device="cuda")[:, None, None]) * weights
    return (shares.sum(-1, keepdim=True) * rows).sum(0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_captured_layer_follows_the_routing(built, torch, layer, name):
    kernel, (ids, weights), graph = built(KERNELS[name]), routed(torch), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = kernel(*layer, ids, weights)
        second = kernel(first, *layer[1:], ids, weights)
    for favour in (0, 3, 100, 0):
        for old, new in zip((ids, weights), routed(torch, favour), strict=True):
            old.copy_(new)
        graph.replay()
        assert relative_error(first, in_torch(torch, *layer, ids, weights)) < 0.005
        assert relative_error(second, in_torch(torch, first, *layer[1:], ids, weights)) < 0.005


def test_a_captured_product_follows_the_offsets(built, torch, layer):
    x, up, _ = layer
    kernel, offsets, graph = built(KERNELS["wide"]), torch.zeros(16, dtype=torch.int32).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(x, up, offsets)
    for ends in ([*range(0, 300, 20), 300], [0] * 15 + [300], [1] * 8 + [299] * 7 + [300]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        pieces = zip(x.float().tensor_split(ends[:-1]), up.float(), strict=True)
        assert relative_error(out, torch.cat([rows @ weight for rows, weight in pieces])) < 0.003


def test_rows_past_the_last_offset_are_zeros(built, torch, layer):
    x, up, _ = layer
    offsets = torch.arange(1, 17, dtype=torch.int32, device="cuda")
    x.new_full((300, 384), torch.nan)  # the allocator hands its memory to the output
    out = built(KERNELS["wide"])(x, up, offsets)
    assert out[:16].isfinite().all() and not out[16:].any()


def test_the_experts_of_two_gpus_add_up_to_the_layer(built, torch, layer):
    (x, up, down), (ids, weights), kernel = layer, routed(torch), built(KERNELS["layer_narrow"])
    parts = [kernel(x, up[first : first + 8], down[first : first + 8], ids - first, weights) for first in (0, 8)]
    assert relative_error(parts[0].float() + parts[1], in_torch(torch, *layer, ids, weights)) < 0.005


def test_a_tokens_bits_depend_neither_on_the_batch_nor_on_the_tile(built, torch, layer):
    (x, *experts), (ids, weights) = layer, routed(torch, 1)
    whole = built(KERNELS["layer_wide"])(x, *experts, ids, weights)
    for name in LAYERS:
        for part in (slice(7, 8), slice(100, 140), slice(None)):
            assert torch.equal(built(KERNELS[name])(x[part], *experts, ids[part], weights[part]), whole[part])
