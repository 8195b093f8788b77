"""One patched model is used as people use it, on real kernels, beside a stock one."""

import pytest

import cutgen

pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests import model_uses

pytestmark = pytest.mark.unsanitized

# Rounding to bf16 in other places moves a result by a few percent. A change that is missed moves it by over 25%.
TOLERANCE = 0.1


@pytest.fixture(scope="module")
def models(torch):
    stock, patched = (model_uses.llama_with_layer_norms(torch.bfloat16).cuda() for _ in range(2))
    patch = cutgen.patch(patched)
    assert patch.left_alone == {}
    with torch.no_grad():
        yield stock, patched, patch


def assert_alike(results, expected):
    for step, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.dtype == wanted.dtype, step
        assert (result.float() - wanted.float()).norm() <= TOLERANCE * wanted.float().norm(), step


@pytest.mark.parametrize("use", ["adapters", "new_weights", "autocast", "compiled", "gradients", "saving"])
def test_it_computes_what_the_stock_model_does(models, use):
    stock, patched, patch = models
    expected = list(getattr(model_uses, use)(stock))
    assert_alike(list(getattr(model_uses, use)(patched)), expected)
    assert_alike([model_uses.logits(patched)], [model_uses.logits(stock)])
    assert patch.fallen_back == {}


@pytest.mark.parametrize("compiles", [False, True])
def test_a_captured_graph_follows_updates_and_new_weights_can_be_captured(torch, models, compiles):
    def replays(model):
        torch.compiler.reset()
        block, weight = model.model.layers[0], model.model.layers[0].mlp.up_proj.weight
        x = model.model.embed_tokens(model_uses.tokens(model))
        angles = model.model.rotary_emb(x, torch.arange(12, device=x.device)[None])

        def step():
            return block(x, position_embeddings=angles) - x

        run, old = torch.compile(step, fullgraph=True) if compiles else step, weight.data
        for weight.data in (old, old.flip(0), old):
            run()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = run()
            for _ in range(2):
                weight.neg_()
                graph.replay()
                yield result.clone()

    stock, patched, patch = models
    assert_alike(list(replays(patched)), list(replays(stock)))
    assert patch.fallen_back == {}
