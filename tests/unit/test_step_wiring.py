"""The step's graph and its packed weights, run on the CPU from the kernels' references, against transformers."""

import copy
import json
from functools import partial

import numpy as np
import pytest

from cutgen import models
from cutgen.models.step.traits import traits_of
from tests import checkpoints, step_models
from tests.step_models import MODELS, batches, errors, small
from tests.step_on_host import packed_step

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture
def on_host(cli):
    return partial(packed_step, cli)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_then_decode_match_transformers(on_host, name, tp):
    (model := small(name)).save_pretrained("model", max_shard_size="1MB")
    step_models.check(errors(on_host("--tp", tp), model), model)


def test_gpus_that_outnumber_the_kv_heads_share_them(on_host):
    (model := small("qwen2")).save_pretrained("model")
    step_models.check(errors(on_host("--tp", 4), model), model)


@pytest.mark.parametrize(("name", "gpus"), [("qwen2_moe", 2), ("qwen3_moe", 2), ("mixtral", 4), ("gpt_oss", 2)])
def test_each_gpu_has_whole_experts(on_host, name, gpus):
    (model := small(name)).save_pretrained("model")
    step = on_host("--tp", gpus, "--ep", gpus)
    own = step.step.calls["experts"].sizes["experts"]
    assert step.ranks[-1].memory["weight", "expert_map"].view(np.int32).tolist() == [-1] * own * (gpus - 1) + [
        *range(own)
    ]
    step_models.check(errors(step, model), model)


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe"])
def test_fused_experts_are_read(on_host, name):
    (model := small(name)).save_pretrained("model", save_original_format=False)
    step_models.check(errors(on_host(), model), model)


@pytest.mark.parametrize(("head_dim", "page_size"), [(40, 1), (80, 5)])
def test_heads_and_pages_of_any_size(on_host, head_dim, page_size):
    (model := small("qwen3", head_dim=head_dim)).save_pretrained("model")
    step_models.check(errors(on_host(pages=90, page_size=page_size), model, pages=90), model)


def test_longrope_has_other_frequencies_for_a_long_sequence(on_host):
    (model := small("phi3", sliding_window=None)).save_pretrained("model")
    step_models.check(errors(on_host(), model, [(70, 60), (1, 1)]), model)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", [*checkpoints.WITHOUT_EXTRAS, *checkpoints.COMPRESSED])
def test_a_quantised_checkpoint_matches_its_dequantised_model(on_host, tmp_path, name, tp):
    if name in checkpoints.COMPRESSED:
        pytest.importorskip("compressed_tensors")
    model, most = checkpoints.write(name, tmp_path / "model", num_key_value_heads=4)
    assert np.median(errors(on_host("--tp", tp), model)) < most


@pytest.mark.parametrize(("scheme", "most"), [("fp8", 0.11), ("fp8-block", 0.11), ("int8", 0.04), ("int4", 0.015)])
def test_quantise_rounds_as_the_simulation_does(on_host, scheme, most):
    (model := small("qwen2")).save_pretrained("model")
    checkpoints.round_weights(model, scheme)
    assert np.median(errors(on_host("--quantise", scheme), model)) < most


def test_an_fp8_cache_takes_the_checkpoints_scales(on_host):
    model = small("qwen2")
    for layer in model.model.layers:  # V would saturate without its scale
        layer.self_attn.v_proj.weight.data *= 4096
        layer.self_attn.o_proj.weight.data /= 4096
        layer.self_attn.register_buffer("v_scale", torch.tensor(64.0))
    model.save_pretrained("model")
    assert np.median(errors(on_host(kv_dtype="e4m3"), model)) < 0.08


@pytest.mark.parametrize(("name", "tp"), [("llama", 1), ("llama_biases", 2), ("gemma2", 1)])
def test_each_head_and_each_blocks_output(on_host, name, tp):
    (model := small(name)).save_pretrained("model")
    step, ((arrays, _),), seen = on_host("--tp", tp), batches([(6,)]), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda *given: seen.append(given[2][0]))
    with torch.no_grad():
        wanted = model(torch.tensor(arrays["token_ids"][None]).long(), output_hidden_states=True)

    def is_close(got, exact):
        return np.linalg.norm(got.astype(np.float32) - exact.numpy()) < 0.02 * exact.norm()

    assert is_close(step("hidden", **arrays), wanted.hidden_states[-1][0])
    assert [is_close(step.block_output(block), exact) for block, exact in enumerate(seen)] == [True, True]
    assert is_close(logits := step(**arrays), wanted.logits[0, -1:])
    greedy = {"temperature": np.zeros(1, np.float32), "seed": np.zeros(1, np.int64), "offset": np.zeros(1, np.int64)}
    assert logits[0, step("tokens", **arrays, **greedy).item()] == logits.max()


_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_FACTORS = {"short_factor": [1.5] * 32, "long_factor": np.linspace(1, 30, 32).tolist()}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": _LLAMA3}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": _YARN}),
        ("qwen2", {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 16, "truncate": False}}),
        ("qwen3", {"rope_scaling": _YARN | {"attention_factor": 0.9}}),
        ("phi3", {"rope_scaling": {"type": "longrope", **_FACTORS}}),
        ("mixtral", {}),
    ],
)
def test_rope_from_transformers_4_keys_is_transformers_own(tmp_path, kind, keys):
    sizes = step_models.SIZES | {
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "pad_token_id": 0,
    }
    config = sizes | keys | {"model_type": kind, "max_position_embeddings": 163840, "num_local_experts": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = models.plan(str(tmp_path))
    (rope,) = traits_of(plan.architecture, plan.config).ropes
    rotary = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config))).rotary_emb
    assert rope.short == pytest.approx(rotary.inv_freq.tolist(), rel=1e-5)
    assert rope.magnitude == pytest.approx(rotary.attention_scaling)
