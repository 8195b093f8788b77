"""Patched models on a GPU. CUTGEN_TEST_MODEL may name a folder of real weights, or another model, to use."""

import os
import sys

import pytest

import cutgen
from cutgen.models.rounding import SCHEMES
from cutgen.pytorch import verify
from tests.exports import EXAMPLES, build_engine, sh
from tests.tiny_models import fetch_or_skip, tiny

pytestmark = pytest.mark.unsanitized


@pytest.fixture(scope="module")
def real_model(torch):
    return fetch_or_skip(os.environ.get("CUTGEN_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture(autouse=True)
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_a_patch_keeps_the_results_and_the_memory(torch, kind):
    model, tokens = tiny(kind).cuda(), torch.arange(3, 303, device="cuda").view(2, 150)
    with torch.no_grad():
        exact = model(tokens).logits
        stock = model.bfloat16()(tokens).logits
        before = torch.cuda.memory_allocated()
        done = cutgen.patch(model)
        assert (done.left_alone, torch.cuda.memory_allocated() <= before) == ({}, True)
        for count in (1, 8, 100, 150):
            errors = [(got[:, :count] - exact[:, :count]).norm() for got in (model(tokens[:, :count]).logits, stock)]
            assert errors[0] < 1.5 * errors[1]


def test_every_layer_of_a_real_model_passes(cli, real_model):
    status, result = cli("verify", "--model", real_model, "--json")
    assert (status, result.get("left_alone"), result.get("warning")) == (0, {}, None), result
    assert all(layer["patched"] >= min(0.999, layer["stock"]) for layer in result["layers"] + result["step"])


def test_the_engine_draws_pythons_tokens_from_a_real_model(tmp_path, cli, transformers, real_model):
    tokeniser = transformers.AutoTokenizer.from_pretrained(real_model)
    prompt = tokeniser("The capital of France is")["input_ids"]
    (drawn,) = cutgen.Decoder(real_model).generate([prompt], max_new_tokens=48)
    assert "Paris" in tokeniser.decode(drawn)
    assert cli("pack", real_model, "-o", "weights")[0] == 0
    engine = build_engine(tmp_path, real_model, "--no-run")
    assert sh(engine, "weights/rank-0.safetensors", 48, *prompt).split() == list(map(str, drawn))


@pytest.mark.parametrize("dropped", [64, 256])
def test_a_planted_error_is_caught_and_its_layer_named(monkeypatch, real_model, dropped):
    def patch_and_plant(model, *rest):
        done = patch_model(model, *rest)
        model.model.layers[3].mlp.down_proj.weight.data[:, :dropped] = 0  # as a kernel that skips K tiles would
        return done

    patch_model = verify.patch_model
    monkeypatch.setattr(verify, "patch_model", patch_and_plant)
    fidelity = verify.run(real_model, None, verify.TEXT, "bf16", ())
    assert fidelity.warning.startswith("model.layers.3 is the first")
    if dropped > 64:  # one K tile of 24 leaves SmolLM2's layer at 0.9992
        with pytest.raises(cutgen.WrongResult, match=r"^model\.layers\.3 is the first"):
            fidelity.check()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_kernels_keep_to_the_simulation_on_a_real_model(cli, real_model, scheme):
    status, result = cli("verify", "--model", real_model, "--quantise", scheme, "--json")
    assert (status, result.get("left_alone")) == (0, {}), result
    for layer in result["layers"]:
        assert 1 - layer["patched"] == pytest.approx(1 - layer["simulated"], rel=0.5), layer


def test_the_transformers_example(real_model):
    printed = sh(sys.executable, EXAMPLES / "patch_transformers.py", real_model)
    assert "Left alone: 0 layers" in printed
    assert "Patched: 'The capital of France is" in printed
