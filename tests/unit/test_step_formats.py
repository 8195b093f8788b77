"""Each weight format's checkpoint, packed and run through the step on the CPU, in dense layers and in experts."""

import json
from pathlib import Path

import numpy as np
import pytest

from cutgen import fp4, models
from cutgen.fp4.weight import from_words, real_values
from cutgen.models import packed
from cutgen.models.rounding import SCHEMES
from cutgen.models.step import step_of
from cutgen.models.step.random import patterns
from tests import checkpoints, step_models
from tests.configs import FP8_BLOCKS, LLAMA, write_model
from tests.step_models import batches, errors, small
from tests.step_on_host import HostStep, packed_step

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SHORT = ((14, 2), (1, 1))


@pytest.fixture
def written(cli):
    def write(name, **changes):
        if name in checkpoints.COMPRESSED_FORMATS:
            pytest.importorskip("compressed_tensors")
        return checkpoints.write(name, Path("model"), **changes)

    return write


@pytest.mark.parametrize("name", [*checkpoints.FORMATS, *checkpoints.COMPRESSED_FORMATS])
def test_a_checkpoint_matches_its_dequantised_model(cli, written, name):
    model, most = written(name, num_key_value_heads=4)
    for tp in (1, 2):
        assert np.median(errors(packed_step(cli, "--tp", tp), model, SHORT)) < most


@pytest.mark.parametrize(
    ("name", "sizes", "tp", "padded"),
    [
        ("gpt_oss", {"intermediate_size": 160}, 2, 96),
        ("gpt_oss", {"intermediate_size": 64}, 4, 32),  # which leaves two GPUs only zeros
        ("modelopt_nvfp4", {"intermediate_size": 144, "moe_intermediate_size": 80}, 2, 48),
    ],
)
def test_shards_of_4_bit_floats_are_padded_to_whole_groups(cli, written, name, sizes, tp, padded):
    model, most = written(name, **sizes)
    step = packed_step(cli, "--tp", tp)
    assert step.step.calls["experts"].n == 2 * padded
    assert np.median(errors(step, model, SHORT)) < most


@pytest.mark.parametrize("name", ["gpt_oss", "modelopt_nvfp4", "fp8_by_block"])
def test_quantised_experts_are_spread_whole(cli, written, name):
    model, most = written(name, num_key_value_heads=4)
    assert np.median(errors(packed_step(cli, "--tp", 2, "--ep", 2), model, SHORT)) < most


@pytest.mark.parametrize("name", ["fp8_by_block", "fp8_weights_by_block", "fp8_by_row"])
def test_fp8_gates_take_any_width(cli, written, name):
    model, most = written(name, intermediate_size=208, moe_intermediate_size=96)
    step = packed_step(cli)
    assert "blocks.0.gate_up_proj.weight" in step.step.weights
    assert np.median(errors(step, model, SHORT)) < most


def test_a_gate_and_an_up_that_share_a_block_of_scales_are_refused(cli):
    from safetensors.torch import load_file, save_file

    merged = LLAMA | {"model_type": "phi3", "intermediate_size": 208, "quantization_config": FP8_BLOCKS}
    assert "share a block of scales" in cli("pack", write_model(merged))[1]
    small("mixtral", intermediate_size=96).save_pretrained("model", save_original_format=False)
    tensors = load_file("model/model.safetensors")
    for name in [name for name in tensors if "experts" in name]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.ones(4, *(-(-size // 128) for size in tensors[name].shape[1:]))
    save_file(tensors, "model/model.safetensors")
    settings = FP8_BLOCKS | {"modules_to_not_convert": ["self_attn"]}
    write_model(json.loads(Path("model/config.json").read_text()) | {"quantization_config": settings})
    assert "at 96 rows each they share a block of scales" in cli("pack", "model")[1]


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8-weights", "int4"])
def test_quantise_rounds_gpt_oss_as_the_simulation_does(cli, scheme):
    (model := small("gpt_oss")).save_pretrained("model")
    checkpoints.round_weights(model, scheme)
    assert np.median(errors(packed_step(cli, "--quantise", scheme), model, SHORT)) < checkpoints.WEIGHTS_ONLY


@pytest.mark.parametrize("b_dtype", fp4.GROUP_SIZES)
def test_quantise_and_the_simulation_round_as_compressed_tensors_does(written, b_dtype):
    from cutgen.pytorch import products, simulation

    weight = small("qwen3_moe").model.layers[0].mlp.down_proj.weight.data
    theirs = written(b_dtype)[0].model.layers[0].mlp.down_proj.weight.data
    ours, simulated = fp4.quantise(weight, b_dtype), simulation.quantise(weight, b_dtype, SCHEMES[b_dtype].weight_block)
    assert (~torch.isclose(ours.dequantise().float(), theirs, rtol=2**-6)).float().mean() < 0.02  # it divides in bf16
    given = products.packed(simulated, b_dtype, torch.bfloat16)
    values = real_values(from_words(given["b"], ours.k), given["b_scale"], b_dtype, "bf16").float()
    torch.testing.assert_close(values * given.get("b_global_scale", torch.ones(1))[:, None], simulated.real())
    assert (ours.dequantise() != simulated.real().bfloat16()).float().mean() < 1e-3


def test_gpt_oss_has_yarn_unless_its_config_says_otherwise(cli):
    (model := small("gpt_oss")).save_pretrained("model")
    config, wanted = json.loads(Path("model/config.json").read_text()), step_of(models.plan("model"))
    del config["rope_parameters"], config["layer_types"], config["rms_norm_eps"]
    Path("model/config.json").write_text(json.dumps(config))
    assert step_of(models.plan("model")).layout == wanted.layout
    step_models.check(errors(packed_step(cli), model, SHORT), model)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8-weights", "fp8", "int4"])
def test_random_weights_keep_each_blocks_output_near_one(cli, scheme):
    small("gpt_oss").config.save_pretrained("model")
    step = step_of(models.plan("model", quantise=scheme))
    host = HostStep(step, ((name, [np.resize(own, step.weights[name].shape)]) for name, own in patterns(step)))
    assert np.isfinite(host(**next(batches([(3,)]))[0]).astype(np.float32)).all()
    assert 0.5 < host.block_output(1).astype(np.float32).std() < 3


@pytest.mark.parametrize(
    ("name", "tensor", "value", "words"),
    [
        ("gpt_oss", "1.mlp.experts.down_proj_scales", 255, r"experts.down_proj.0 cannot be packed: an MXFP4 scale"),
        ("gpt_oss", "1.mlp.experts.gate_up_proj_bias", None, "has no tensor"),
        ("gpt_oss", "0.self_attn.sinks", None, "has no tensor"),
        ("modelopt_nvfp4", "0.mlp.up_proj.weight_scale_2", -1, "weight_scale_2 is negative"),
        ("modelopt_nvfp4", "0.mlp.up_proj.weight_scale_2", None, "has no tensor"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(cli, written, name, tensor, value, words):
    from safetensors.torch import load_file, save_file

    written(name)
    tensors = load_file("model/model.safetensors")
    damaged = tensors.pop(key := f"model.layers.{tensor}")
    save_file(tensors if value is None else tensors | {key: torch.full_like(damaged, value)}, "model/model.safetensors")
    status, text = cli("pack", "model", "-o", "packed")
    assert (status, words in text, Path("packed", packed.FILE_NAME).exists()) == (2, True, False), text
