"""DeepSeek's and Kimi's step, on the CPU against transformers. test_step_wiring.py has their plain forms."""

import json
from pathlib import Path

import numpy as np
import pytest

from cutgen import models
from cutgen.models.packing import Packer
from cutgen.models.step import step_of
from cutgen.models.step.random import patterns
from cutgen.pytorch.decoder import checkpoint_of, plan_of_module
from tests import checkpoints, step_models
from tests.step_models import batches, errors, small
from tests.step_on_host import HostStep, packed_step

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SHORT = ((14, 2), (1, 1))


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}, ["--tp", 2]),
        ({"q_lora_rank": None, "qk_nope_head_dim": 96, "v_head_dim": 64, "n_shared_experts": 2}, []),
        ({"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}, ["--tp", 2, "--ep", 2]),
    ],
)
def test_other_settings(cli, changes, flags):
    (model := small("deepseek_v3", **changes)).save_pretrained("model")
    step_models.check(errors(packed_step(cli, *flags), model, SHORT), model)


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_a_transformers_model_is_packed_from_memory(name):
    plan = plan_of_module(model := small(name), 1, 1, models.choices_of("bf16", None, None))
    step = step_of(plan)
    step_models.check(errors(HostStep(step, Packer(plan, step, checkpoint_of(model))), model, SHORT), model)


def test_the_latent_norms_keep_their_own_epsilon(cli):
    (model := small("deepseek_v3", rms_norm_eps=0.05)).save_pretrained("model")
    step_models.check(errors(packed_step(cli), model, SHORT), model)


@pytest.mark.parametrize("name", checkpoints.LATENT)
def test_a_quantised_checkpoint_matches_its_dequantised_model(cli, name):
    pytest.importorskip("compressed_tensors")
    model, most = checkpoints.write(name, Path("model"))
    assert np.median(errors(packed_step(cli, "--tp", 2), model, SHORT)) < most


def test_kimi_k25_is_read_from_within_its_multimodal_checkpoint(cli):
    from safetensors.torch import load_file, save_file

    pytest.importorskip("compressed_tensors")
    model, most = checkpoints.write("latent_int4_experts", Path("model"), n_group=1, topk_group=1)
    text = json.loads(Path("model/config.json").read_text()) | {"model_type": "kimi_k2"}
    Path("model/config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    tensors = load_file("model/model.safetensors")
    save_file({f"language_model.{name}": own for name, own in tensors.items()}, "model/model.safetensors")
    step = packed_step(cli)
    assert step.step.calls["experts"].options["b_dtype"] == "int4"
    assert np.median(errors(step, model, SHORT)) < most


def test_an_fp8_cache_has_one_scale_and_pages_of_one_token(cli):
    model = small("deepseek_v3")
    for layer in model.model.layers:  # the latent values would saturate without their scale
        layer.self_attn.kv_a_layernorm.weight.data *= 1024
        layer.self_attn.kv_b_proj.weight.data /= 1024
        layer.self_attn.register_buffer("k_scale", torch.tensor(16.0))
    model.save_pretrained("model")
    step = packed_step(cli, kv_dtype="e4m3", pages=40, page_size=1)
    assert np.median(errors(step, model, SHORT, 40)) < 0.08


def test_random_weights_give_finite_logits(cli):
    small("deepseek_v3").save_pretrained("model")
    step = packed_step(cli).step
    weights = ((name, [np.resize(values, step.weights[name].shape)]) for name, values in patterns(step))
    assert np.isfinite(HostStep(step, weights)(**next(batches(SHORT))[0]).astype(np.float32)).all()
