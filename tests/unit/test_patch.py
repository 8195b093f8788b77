"""Patching and checking real transformers classes, on the CPU, with PyTorch standing in for the kernels."""

import math

import pytest

from cutgen.core.errors import Refused, WrongResult
from cutgen.pytorch import fidelity, verify
from tests.tiny_models import pretend_gpu, save_with_tokenizer, tiny

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from cutgen.export.shipped import patching  # noqa: E402
from tests.stand_in_kernels import cpu_counts_as_a_gpu, patch  # noqa: E402, F401

functional = torch.nn.functional
TOKENS = torch.arange(3, 27).view(2, 12)


def logits(model):
    return model(TOKENS).logits


def epilogues(done, block="layers.1."):
    return {name.rpartition(block)[2]: text.split(", ")[1] for name, text in done.swapped.items() if block in name}


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("llama", {}, {"self_attn.o_proj": "acc + residual", "mlp.up_proj": "silu(gate) * up"}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"mlp.down_proj": "acc + bias + residual"}),
        ("mistral", {}, {"mlp.down_proj": "acc + residual"}),
        ("qwen2", {}, {"self_attn.k_proj": "acc + bias", "self_attn.o_proj": "acc + residual"}),
        ("qwen3", {}, {"self_attn.o_proj": "acc + residual"}),
        ("gemma", {}, {"mlp.gate_proj": "gelu_tanh(gate) * up", "mlp.down_proj": "acc + residual"}),
        ("gemma2", {}, {"self_attn.o_proj": "acc", "mlp.down_proj": "acc"}),
        ("phi3", {}, {"mlp.gate_up_proj": "silu(gate) * up", "self_attn.o_proj": "acc + residual"}),
        ("granite", {"residual_multiplier": 0.5}, {"self_attn.o_proj": "acc", "mlp.down_proj": "acc"}),
        ("arcee", {}, {"mlp.up_proj": "relu(acc) * relu(acc)", "mlp.down_proj": "acc + residual"}),
        ("gpt2", {}, {"mlp.c_fc": "gelu_tanh(acc + bias)", "attn.c_attn": "acc + bias"}),
        ("bert", {}, {"intermediate.dense": "gelu(acc + bias)"}),
    ],
)
def test_a_patched_model_computes_the_same(kind, changes, expected):
    model = tiny(kind, **changes)
    before, text = logits(model), model.generate(TOKENS, max_new_tokens=4, do_sample=False)
    done = patch(model)
    assert done.left_alone == {}
    assert epilogues(done, {"gpt2": "h.1.", "bert": "layer.1."}.get(kind, "layers.1.")).items() >= expected.items()
    torch.testing.assert_close(logits(model), before, atol=2e-5, rtol=1e-5)
    assert torch.equal(model.generate(TOKENS, max_new_tokens=4, do_sample=False), text)
    with torch.inference_mode():
        torch.testing.assert_close(logits(model), before, atol=2e-5, rtol=1e-5)
    assert done.fallen_back == {}


def test_weights_keep_their_names_and_are_held_once():
    def storages(tensors):
        return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}

    model = tiny("qwen2", tie_word_embeddings=True)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    size, kinds = sum(storages(model.parameters()).values()), [type(module) for module in model.modules()]
    done = patch(model)
    assert (
        len(storages(model.get_submodule(name).weight for name in done.swapped if "merged" in done.swapped[name])) == 4
    )
    assert sum(storages(model.parameters()).values()) == size
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(ValueError, match="already patched"):
        patching.gpus_of(model)
    done.undo()
    assert [type(module) for module in model.modules()] == kinds


def test_parts_called_alone_are_still_right():
    model, x = tiny(), torch.randn(1, 5, 128)
    block, angles = model.model.layers[0], model.model.rotary_emb(x, torch.arange(5)[None])

    def parts():
        attention = block.self_attn
        crossed = attention.q_proj(x), attention.k_proj(2 * x), attention.v_proj(x), attention.v_proj(x)
        whole = block(x, None, position_embeddings=angles)
        return block.mlp(x), attention(x, angles, None)[0], whole, crossed, attention.o_proj(input=x)

    before = parts()
    patch(model)
    torch.testing.assert_close(parts(), before)


class Gated(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up_proj, self.gate_proj, self.down_proj = (torch.nn.Linear(8, 8, bias=False) for _ in range(3))
        self.between = between

    def forward(self, x):
        return self.down_proj(self.between(self.gate_proj(x), self.up_proj(x)))


@pytest.mark.parametrize(
    ("between", "epilogue"),
    [
        (lambda gate, up: up * functional.gelu(gate), "gelu(gate) * up"),
        (lambda gate, up: functional.silu(up) * gate, "silu(gate) * up"),
        (lambda gate, up: functional.silu(gate.clamp(max=100)) * up, "acc"),
        (lambda gate, up: functional.silu(gate) * up * 1.001, "acc"),
        (lambda gate, up: gate * torch.sigmoid(1.702 * gate) * up, "acc"),
    ],
)
def test_an_mlp_is_known_by_what_it_computes(between, epilogue):
    model, x = Gated(between).double(), 300 * torch.randn(7, 8).double()
    before = model(x)
    assert patch(model).swapped["gate_proj"].split(", ")[1] == epilogue
    torch.testing.assert_close(model(x), before)


def test_it_says_what_it_left_alone_and_why():
    class Adapted(torch.nn.Linear):
        pass

    model, seen = tiny(num_hidden_layers=3), []
    blocks = model.model.layers
    blocks[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1))
    blocks[1].self_attn.k_proj.__class__ = Adapted
    before, done = logits(model), patch(model, lambda need: need.n != 320)
    assert done.left_alone == {
        "model.layers.0.mlp.up_proj": "it has hooks, which a fused kernel would skip.",
        "model.layers.1.self_attn.k_proj": "it is not a plain Linear, but Adapted.",
        "lm_head": "there is no kernel for 320x128 float32, acc.",
    }
    assert "  model.layers.*.self_attn.o_proj (3): 128x128 float32, acc + residual\n" in str(done)
    torch.testing.assert_close(logits(model), before)
    assert len(seen) == 2


def test_experts_are_left_alone():
    model = tiny("mixtral", num_local_experts=2)
    before, done = logits(model), patch(model)
    assert {name.rpartition(".")[2] for name in done.left_alone} == {"gate", "experts"}
    torch.testing.assert_close(logits(model), before)


@pytest.fixture
def check(monkeypatch, tmp_path):
    """`plant` may damage the patched model."""
    folder = save_with_tokenizer(tiny(num_hidden_layers=4, initializer_range=0.02), tmp_path)
    pretend_gpu(monkeypatch)

    def run(plant=len, text=verify.TEXT[:200], source=folder):
        monkeypatch.setattr(verify, "patch_model", lambda model, *_: (patch(model), plant(model.model.layers))[0])
        return verify.run(str(source), None, text, "bf16", ())

    return run


def test_a_sound_patch_passes_the_check(check):
    found = check()
    found.check()
    names = [*(f"model.layers.{index}" for index in range(4)), "logits"]
    assert [(own.layer, own.stage) for own in found.layers] == [(n, s) for n in names for s in ("prefill", "decode")]
    assert all(0.999 < own.stock < 1 and own.stock != own.patched for own in found.layers)
    assert min(found.top_token.values()) > 0.9


@pytest.mark.parametrize(
    ("stage", "damage"),
    [
        ("prefill", lambda hidden: hidden.roll(1, -1)),
        ("decode", lambda hidden: hidden * (hidden.shape[1] > 1)),
        ("prefill", lambda hidden: hidden * math.nan),
    ],
)
def test_a_planted_error_is_caught_in_its_layer(check, stage, damage):
    def plant(blocks):
        product, damaged = blocks[2].mlp._fusion.product, blocks[2].mlp.gate_proj.weight.data_ptr()
        operator = product.operator
        product.operator = lambda x, weight: (
            damage(operator(x, weight)) if weight.data_ptr() == damaged else operator(x, weight)
        )

    with pytest.raises(WrongResult, match=rf"model\.layers\.2 is the first layer .* in {stage}"):
        check(plant).check()


def test_an_error_too_small_to_fail_gets_a_warning(check):
    found = check(lambda blocks: blocks[1].mlp.down_proj.weight.mul_(1.2))
    assert (found.first_failure, found.warning.split()[0], check().warning) == (None, "model.layers.1", None)


def test_no_worse_than_stock_is_enough():
    verdicts = [fidelity.LayerFidelity("", "", *pair).ok for pair in ((0.99, 0.99), (0.99, 0.9899), (0.9999, 0.999))]
    assert verdicts == [True, False, True]


def test_too_little_text_or_no_model_is_refused(check, tmp_path):
    with pytest.raises(Refused, match="at least 4"):
        check(text="a")
    (tmp_path / "empty").mkdir()
    with pytest.raises(Refused, match="cannot load"):
        check(source=tmp_path / "empty")
