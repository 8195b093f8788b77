"""Plans from model configs."""

import json
from pathlib import Path

import pytest

from tests.configs import BLOCKS, BY_GROUP, BY_TOKEN, FP8, FP8_BLOCKS, INT8, LLAMA, tensors, write_model

EXPERTS = {"num_experts": 8, "moe_intermediate_size": 512}
DEEPSEEK = {
    **LLAMA,
    "model_type": "deepseek_v3",
    "q_lora_rank": 384,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 2,
}
GPT2 = {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "n_layer": 3, "vocab_size": 1001}
BERT = {**LLAMA, "model_type": "bert"}


@pytest.fixture
def plan(cli):
    def run(config, *flags, **sidecars):
        status, found = cli("plan", write_model(config, **sidecars), *flags, "--json")
        assert status == 0, found
        return {layer["name"]: layer for layer in found["layers"]} | {"notes": " ".join(found["notes"])}

    return run


def brief(layer):
    return layer["n"], layer["k"], layer["count"], layer["epilogue"]


def test_llama(plan):
    found = plan(LLAMA)
    assert {name: brief(layer) for name, layer in found.items() if name != "notes"} == {
        "qkv_proj": (3072, 2048, 6, "acc"),
        "o_proj": (2048, 2048, 6, "acc + residual"),
        "gate_up_proj": (10240, 2048, 6, "silu(gate) * up"),
        "down_proj": (2048, 5120, 6, "acc + residual"),
        "lm_head": (8000, 2048, 1, "acc"),
    }
    assert (found["o_proj"]["dtype"], found["o_proj"]["groups"], found["o_proj"]["covered"]) == ("bf16", 1, True)


@pytest.mark.parametrize(
    ("config", "tp", "name", "expected"),
    [
        (LLAMA, 2, "down_proj", (2048, 2560, 6, "acc")),  # the all-reduce comes before the residual
        (LLAMA | {"attention_bias": True}, 2, "o_proj", (2048, 1024, 6, "acc")),
        (LLAMA | {"attention_bias": True}, 1, "o_proj", (2048, 2048, 6, "acc + bias + residual")),
        (LLAMA, 8, "qkv_proj", (512, 2048, 6, "acc")),  # KV heads are replicated
        (LLAMA | {"num_key_value_heads": None}, 1, "qkv_proj", (6144, 2048, 6, "acc")),
        (LLAMA | {"model_type": "mistral", "head_dim": 64}, 1, "o_proj", (2048, 1024, 6, "acc + residual")),
        (LLAMA | {"model_type": "qwen2"}, 1, "qkv_proj", (3072, 2048, 6, "acc + bias")),
        (LLAMA | {"model_type": "qwen2"}, 1, "o_proj", (2048, 2048, 6, "acc + residual")),
        (LLAMA | {"model_type": "qwen3", "hidden_size": 1024}, 1, "o_proj", (1024, 2048, 6, "acc + residual")),
        (LLAMA | {"model_type": "phi3"}, 4, "gate_up_proj", (2560, 2048, 6, "silu(gate) * up")),
        (
            LLAMA | {"model_type": "gemma", "hidden_act": "gelu"},
            1,
            "gate_up_proj",
            (10240, 2048, 6, "gelu_tanh(gate) * up"),
        ),
        (LLAMA | {"model_type": "gemma"}, 1, "o_proj", (2048, 4096, 6, "acc + residual")),
        (LLAMA | {"model_type": "gemma2"}, 1, "down_proj", (2048, 5120, 6, "acc")),
        (LLAMA | {"model_type": "gemma2"}, 1, "lm_head", (8000, 2048, 1, "30 * tanh(acc / 30)")),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 640}}, 1, "lm_head", (262208, 640, 1, "acc")),
        (
            {"model_type": "llava", "text_config": {"model_type": "llama"}},
            1,
            "down_proj",
            (4096, 11008, 32, "acc + residual"),
        ),
        (GPT2, 1, "up_proj", (1024, 256, 3, "gelu_tanh(acc + bias)")),
        (GPT2, 1, "lm_head", (1001, 256, 1, "acc")),
        (GPT2, 2, "lm_head", (512, 256, 1, "acc")),
        (BERT, 1, "up_proj", (5120, 2048, 6, "gelu(acc + bias)")),
        (BERT, 1, "down_proj", (2048, 5120, 6, "acc + bias + residual")),
        (LLAMA | {"model_type": "mixtral", "num_local_experts": 8}, 2, "experts_down_proj", (2048, 2560, 6, "acc")),
        (LLAMA | EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}, 2, "router", (8, 2048, 5, "acc")),
        (
            LLAMA | EXPERTS | {"model_type": "qwen3_moe", "decoder_sparse_step": 3},
            1,
            "down_proj",
            (2048, 5120, 4, "acc + residual"),
        ),
        (LLAMA | EXPERTS | {"model_type": "qwen2_moe"}, 1, "shared_down_proj", (2048, 5632, 6, "acc")),
        (DEEPSEEK, 2, "qkv_a_proj", (544, 2048, 6, "acc")),
        (DEEPSEEK, 2, "q_b_proj", (768, 384, 6, "acc")),
        (DEEPSEEK, 2, "kv_b_proj", (896, 128, 6, "acc")),
        (DEEPSEEK, 1, "shared_gate_up_proj", (1024, 2048, 4, "silu(gate) * up")),
        (DEEPSEEK | {"q_lora_rank": None}, 1, "q_proj", (1536, 2048, 6, "acc")),
    ],
)
def test_architectures(plan, config, tp, name, expected):
    assert brief(plan(config, "--tp", tp)[name]) == expected


def test_gpt2_stores_weights_k_by_n_but_not_its_head(plan):
    found = plan(GPT2)
    assert (found["qkv_proj"]["layout"], found["lm_head"]["layout"]) == ("rrr", "rcr")


def test_gpt_oss(plan):
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    config = LLAMA | {"model_type": "gpt_oss", "num_local_experts": 4, "swiglu_limit": 5.0}
    found = plan(config := config | {"quantization_config": settings})
    experts = found["experts_gate_up_proj"]
    assert experts["epilogue"] == "min(gate, 5) * sigmoid(1.702 * min(gate, 5)) * (clamp(up, -5, 5) + 1)"
    assert [experts[key] for key in ("groups", "bias", "interleaved", "b_dtype", "covered")] == [
        4,
        True,
        False,
        "mxfp4",
        True,
    ]
    assert plan(config, "--dtype", "bf16")["experts_gate_up_proj"]["interleaved"]
    assert (found["qkv_proj"]["b_dtype"], found["router"]["epilogue"]) == ("bf16", "acc + bias")


def test_types(plan):
    found = plan(LLAMA | {"torch_dtype": "float32"})
    assert (found["o_proj"]["dtype"], "says float32" in found["notes"]) == ("bf16", True)
    assert plan(LLAMA | {"dtype": "float16"})["o_proj"]["dtype"] == "fp16"
    quantised = LLAMA | {"quantization_config": {"quant_method": "unheard-of"}}
    assert plan(quantised, "--dtype", "torch.float16")["o_proj"]["dtype"] == "fp16"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ("e4m3", "e4m3", "128x128 blocks", True)),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, ("e4m3", "e4m3", "64x64 blocks", False)),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, ("bf16", "int4", "groups of 64", True)),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, ("bf16", "int8", "one for each column", False)),
        ({"quant_method": "gptq", "desc_act": True}, ("bf16", "int4", "groups of 128, in act-order", True)),
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
            ("bf16", "nf4", "groups of 64", False),
        ),
        ({"quant_algo": "NVFP4", "ignore": ["lm_head"]}, ("bf16", "nvfp4", "groups of 16", True)),
        ({"quant_algo": "NVFP4", "group_size": 32}, ("nvfp4", "nvfp4", "groups of 32", False)),
        (tensors(FP8, FP8 | BY_TOKEN), ("e4m3", "e4m3", "one for each column", True)),
        (tensors(BLOCKS), ("bf16", "e4m3", "128x128 blocks", True)),
        (tensors(BLOCKS, FP8 | BY_TOKEN), ("e4m3", "e4m3", "128x128 blocks", False)),
        (tensors(BLOCKS, BY_GROUP), ("e4m3", "e4m3", "128x128 blocks", True)),
        ({"quant_algo": "fp8_pb_wo"}, ("bf16", "e4m3", "128x128 blocks", True)),
        (FP8_BLOCKS | {"activation_scheme": "static"}, ("e4m3", "e4m3", "128x128 blocks", False)),
        (FP8_BLOCKS | {"scale_fmt": "ue8m0"}, ("e4m3", "e4m3", "128x128 blocks, as powers of two (ue8m0)", True)),
        ({"quant_method": "gptq", "desc_act": True, "group_size": -1}, ("bf16", "int4", "one for each column", True)),
        (tensors(FP8), ("bf16", "e4m3", "one for each column", True)),
        (tensors({"num_bits": 4, "type": "int", "group_size": 128}), ("bf16", "int4", "groups of 128", True)),
    ],
)
def test_quantisation(plan, settings, expected):
    found = plan(LLAMA | {"quantization_config": settings})
    assert tuple(found["down_proj"][key] for key in ("dtype", "b_dtype", "scales", "covered")) == expected
    assert (found["lm_head"]["covered"], found["lm_head"]["dtype"]) == (True, "bf16")


def scheme(layer):
    keys = ("out_dtype", "scale_a", "scale_b", "scale_out", "group_size", "zero_a", "zero_b")
    assert layer["covered"], layer["not_covered"]
    return " ".join(key if layer[key] is True else str(layer[key]) for key in keys if layer[key])


@pytest.mark.parametrize(
    ("settings", "gate_up", "down"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "e4m3 1x128 128x128 1x128", "bf16 1x128 128x128"),
        ({"quant_algo": "FP8"}, "e4m3 tensor col tensor", "bf16 tensor tensor"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "e4m3 tensor col tensor", "bf16 tensor tensor"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "bf16 row col", "bf16 row tensor"),
        ({"quant_algo": "FP8", "ignore": ["mlp.gate"]}, "e4m3 tensor col tensor", "bf16 tensor tensor"),
        ({"quant_method": "gptq", "group_size": 1024}, "bf16 128", "bf16 128"),
        ({"quant_method": "gptq", "group_size": 96, "desc_act": True}, "bf16 32", "bf16 32"),
        ({"quant_algo": "W8A8_SQ_PER_CHANNEL"}, "int8 tensor col tensor", "bf16 tensor col"),
        (tensors(INT8, INT8 | BY_TOKEN | {"symmetric": False}), "bf16 row col row", "bf16 row col row"),
        (tensors(FP8, FP8 | {"strategy": "tensor", "dynamic": True}), "bf16 tensor col", "bf16 tensor col"),
        ({"quant_method": "gptq", "group_size": -1}, "bf16 128", "bf16 128"),
        ({"quant_method": "gptq", "group_size": 32, "sym": False}, "bf16 32 zero_b", "bf16 32 zero_b"),
        ({"quant_method": "awq"}, "bf16 128 zero_b", "bf16 128 zero_b"),
    ],
)
def test_a_gate_writes_what_the_next_layer_reads_where_the_scheme_allows(plan, settings, gate_up, down):
    found = plan(LLAMA | {"quantization_config": settings})
    assert (scheme(found["gate_up_proj"]), scheme(found["down_proj"])) == (gate_up, down)


@pytest.mark.parametrize(("name", "group"), [("mxfp4", 32), ("nvfp4", 16)])
def test_four_bit_floats_run_with_16_bit_activations_and_say_so(plan, name, group):
    floats = {"num_bits": 4, "type": "float", "group_size": group}
    for inputs in (None, floats):
        layer = plan(LLAMA | {"quantization_config": tensors(floats, inputs)})["o_proj"]
        assert (layer["dtype"], layer["b_dtype"], layer["covered"]) == ("bf16", name, True)
        assert ("stay in 16 bits" in layer["note"]) == bool(inputs)


@pytest.mark.parametrize(("tp", "width"), [(1, 2880), (2, 1440), (4, 736), (8, 384)])
def test_gpt_oss_shards_are_padded_to_whole_groups(plan, tp, width):
    config = LLAMA | {"model_type": "gpt_oss", "num_local_experts": 4, "intermediate_size": 2880}
    found = plan(config | {"quantization_config": {"quant_method": "mxfp4"}}, "--tp", tp)
    up, down = found["experts_gate_up_proj"], found["experts_down_proj"]
    assert (up["n"], down["k"], up["covered"], down["covered"], "padded" in up["note"]) == (
        2 * width,
        width,
        True,
        True,
        tp > 2,
    )


def test_the_experts_two_gemms_are_one_call_unless_their_types_differ(plan):
    config = LLAMA | {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 256}
    names = "experts_gate_up_proj", "experts_down_proj"
    found = plan(config | {"num_experts_per_tok": 3})
    assert {(found[name]["runs_in"], found[name]["top_k"], found[name]["covered"]) for name in names} == {
        ("experts", 3, True)
    }
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["experts.down_proj"]}
    found = plan(config | {"quantization_config": settings})
    assert [(found[name]["runs_in"], found[name]["dtype"]) for name in names] == [(None, "e4m3"), (None, "bf16")]


def test_a_sidecar_and_its_exclusions(plan):
    excluded = ["lm_head", "model.layers.1.mlp*", "re:.*[02]\\.self_attn\\.o_proj"]
    found = plan(LLAMA, hf_quant_config={"quantization": {"quant_algo": "FP8", "exclude_modules": excluded}})
    names = "qkv_proj", "o_proj", "o_proj_bf16", "down_proj", "down_proj_bf16", "lm_head"
    assert [(found[name]["dtype"], found[name]["count"]) for name in names] == [
        *(("e4m3", 6), ("e4m3", 4), ("bf16", 2)),
        *(("e4m3", 5), ("bf16", 1), ("bf16", 1)),
    ]


@pytest.mark.parametrize(
    ("config", "tp", "complaint"),
    [
        (LLAMA | {"model_type": "novel"}, 1, "does not know model_type 'novel'"),
        (LLAMA | {"architectures": ["NovelForCausalLM"]}, 1, "NovelForCausalLM"),
        ({"model_type": "novel_vl", "text_config": {"model_type": "novel_text"}}, 1, "novel_text"),
        ({"hidden_size": 8}, 1, "has no model_type"),
        (LLAMA, 3, "attention heads, 16, does not divide by 3. It can at 1, 2, 4, 8, 16."),
        (LLAMA | {"num_attention_heads": 24, "num_key_value_heads": 6}, 4, "6 key-value heads"),
        (
            LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
            16,
            "cut its scales",
        ),
        (LLAMA | {"quantization_config": {"quant_method": "novel"}}, 1, "the method 'novel'"),
        (LLAMA | {"quantization_config": ["fp8"]}, 1, "quantization_config is ['fp8']"),
        (LLAMA | {"hidden_size": None}, 1, "has no hidden_size"),
        (LLAMA | {"hidden_size": "wide"}, 1, "hidden_size is 'wide'"),
        (LLAMA | {"hidden_size": 8}, 1, "head_dim"),
        (LLAMA | {"num_hidden_layers": 10**9}, 1, "from 1 to 4096"),
        (LLAMA | {"hidden_act": "xielu"}, 1, "hidden_act is 'xielu'"),
        (LLAMA | {"final_logit_softcapping": "1); evil("}, 1, "a positive number"),
        ([LLAMA], 1, "JSON object"),
    ],
)
def test_refusals(cli, config, tp, complaint):
    status, text = cli("plan", write_model(config), "--tp", tp)
    assert status == 2
    assert complaint in text


def test_a_config_by_any_name_and_encoding(cli):
    Path("small.json").write_text(json.dumps(LLAMA), encoding="utf-16")
    status, text = cli("plan", "small.json")
    assert (status, text.split()[:2], "silu(gate) * up" in text) == (0, ["small", "(llama)"], True)
    assert "does not exist" in cli("plan", "./missing")[1]
