"""Plans of checkpoints whose settings differ from module to module."""

import json
from pathlib import Path

import pytest

from tests.configs import BLOCKS, BY_GROUP, BY_TOKEN, FP8, FP8_BLOCKS, INT8, LLAMA, SPARSITY, tensors, write_model

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MOE = {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 256}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}


@pytest.fixture
def plan(cli):
    """Plans twelve blocks, and returns the layers by name. Every plan must read back as itself."""

    def run(settings, *flags, **config):
        model = write_model(LLAMA | {"num_hidden_layers": 12, "quantization_config": settings, **config})
        status, document = cli("plan", model, *flags, "--json")
        assert status == 0, document
        Path("saved.json").write_text(json.dumps(document))
        again = cli("plan", "saved.json", "--json")[1]
        assert (again["layers"], again["notes"]) == ([layer | {"note": ""} for layer in document["layers"]], [])
        return {layer["name"]: layer for layer in document["layers"]}

    return run


def counts(layers, *stems):
    return ", ".join(
        f"{name} {own['b_dtype']} {own['count']}" for name, own in layers.items() if name.startswith(stems)
    )


def with_group(settings, targets, weights, activations=None):
    group = {"targets": targets, "weights": weights, "input_activations": activations}
    return settings | {"config_groups": settings["config_groups"] | {"more": group}}


def test_gptqmodels_dynamic_rules(plan):
    rules = {r"+:.*\.[01]\..*down": {"bits": 8}, r"-:.*\.[1-7]\.": {}, ".*down": {"group_size": 32}}
    layers = plan(GPTQ | {"dynamic": rules})
    assert counts(layers, "qkv", "down") == (
        "qkv_proj int4 5, qkv_proj_bf16 bf16 7, down_proj int4 4, down_proj_int8 int8 1, down_proj_bf16 bf16 7"
    )
    assert (layers["qkv_proj"]["group_size"], layers["down_proj"]["group_size"]) == (128, 32)
    assert (layers["qkv_proj"]["note"], layers["down_proj_int8"]["note"]) == ("In blocks 0, 8-11.", "In block 0.")


ONLY_1 = "o_proj {} 11, o_proj_bf16 bf16 1"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"]]}, "o_proj bf16 12"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.o_proj"]]}, "o_proj int4 12"),
        (GPTQ | {"block_name_to_quantize": "model.layers"}, "o_proj int4 12"),
        (GPTQ | {"block_name_to_quantize": "model.visual.blocks"}, "o_proj bf16 12"),
        (GPTQ | {"dynamic": {"-:self_attn": {}}}, "o_proj int4 12"),  # it matches from the start
        (GPTQ | {"quant_method": "auto-round", "extra_config": {r"\.1\.self": {"bits": 16}}}, ONLY_1.format("int4")),
        (
            GPTQ | {"quant_method": "auto-round", "extra_config": {"model.layers.1.self_attn.o_proj": {"bits": 8}}},
            "o_proj int4 11, o_proj_int8 int8 1",
        ),
        ({"quant_method": "awq", "modules_to_not_convert": ["attn"]}, "o_proj bf16 12"),
        ({"quant_method": "awq", "modules_to_not_convert": ["model.layers.1."]}, ONLY_1.format("int4")),
        (FP8_BLOCKS | {"modules_to_not_convert": ["attn"]}, "o_proj e4m3 12"),
        (FP8_BLOCKS | {"modules_to_not_convert": ["model.layers.1"]}, ONLY_1.format("e4m3")),
        (FP8_BLOCKS | {"modules_to_not_convert": [r"model\.layers\.(1|99)\.self_attn"]}, ONLY_1.format("e4m3")),
        (FP8_BLOCKS | {"ignored_layers": ["*.o_proj"]}, "o_proj bf16 12"),
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.1*"]}, "o_proj e4m3 9, o_proj_bf16 bf16 3"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.1.self_attn": {"quant_algo": "FP8"}}},
            "o_proj e4m3 1, o_proj_bf16 bf16 11",
        ),
        (tensors(INT4, ignore=["o_proj", "model.layers.1.self_attn"]), "o_proj int4 12"),  # names are exact
        (tensors(INT4, ignore=["model.layers.1.self_attn.o_proj"]), ONLY_1.format("int4")),
        (with_group(tensors(INT4), [r"re:.*\.1\."], INT8, INT8 | BY_TOKEN), "o_proj int4 11, o_proj_int8 int8 1"),
        (with_group(tensors(INT4), ["LlamaAttention"], None, FP8), "o_proj int4 12"),
        *(
            (FP8_BLOCKS | {"ignored_layers": [f"{root}.layers.1.self_attn"]}, ONLY_1.format("e4m3"))
            for root in ("model.language_model", "language_model.model", "thinker.model")
        ),
    ],
)
def test_each_format_matches_modules_by_its_own_rule(plan, settings, expected):
    assert counts(plan(settings), "o_proj") == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GPTQ, "bf16"),
        (GPTQ | {"lm_head": True}, "int4"),
        (GPTQ | {"lm_head": True, "dynamic": {"lm_head": {"bits": 8}}}, "int8"),
        (GPTQ | {"quant_method": "auto-round", "extra_config": {"lm_head": {"bits": 4}}}, "int4"),
        (tensors(INT4, ignore=[]), "int4"),
        (tensors(INT4, ignore=["language_model.lm_head"]), "bf16"),
        ({"quant_algo": "FP8"}, "bf16"),
        ({"quant_algo": "FP8", "exclude_modules": []}, "e4m3"),
    ],
)
def test_the_head(plan, settings, expected):
    assert plan(settings)["lm_head"]["b_dtype"] == expected


def test_q_k_and_v_merge_only_where_they_are_alike(plan):
    layers = plan(tensors(BLOCKS, BY_GROUP, ignore=["re:.*[kv]_proj"]), "--tp", 2)
    assert counts(layers, "q", "k", "v") == "q_proj e4m3 12, k_proj bf16 12, v_proj bf16 12"
    assert [layers[name]["n"] for name in ("q_proj", "k_proj", "v_proj")] == [1024, 256, 256]
    layers = plan(FP8_BLOCKS | {"ignored_layers": ["layers.0.self_attn.v_proj", "layers.1.self_attn.qkv_proj"]})
    assert counts(layers, "q", "k", "v") == (
        "qkv_proj e4m3 10, qkv_proj_bf16 bf16 1, q_proj e4m3 1, k_proj e4m3 1, v_proj bf16 1"
    )


def test_two_modules_never_share_a_block_of_scales(plan, cli):
    layers = plan(FP8_BLOCKS, head_dim=64, num_key_value_heads=1)
    assert counts(layers, "q", "k", "v") == "q_proj e4m3 12, k_proj e4m3 12, v_proj e4m3 12"
    model = write_model(LLAMA | {"quantization_config": FP8_BLOCKS, "head_dim": 64})
    assert "shard, 64 wide, would cut its scales" in cli("plan", model, "--tp", 4)[1]


@pytest.mark.parametrize(("bias", "acc"), [(False, "acc"), (True, "acc + bias")])
def test_an_unmerged_up_multiplies_by_the_gates_output(plan, bias, acc):
    layers = plan(FP8_BLOCKS | {"ignored_layers": ["gate_proj"]}, mlp_bias=bias)
    gate, up = layers["gate_proj"], layers["up_proj"]
    assert [(own["n"], own["b_dtype"], own["out_dtype"], own["covered"]) for own in (gate, up)] == [
        (5120, "bf16", "bf16", True),
        (5120, "e4m3", "e4m3", True),
    ]
    assert (gate["epilogue"], up["epilogue"]) == (f"silu({acc})", f"({acc}) * activated" if bias else "acc * activated")
    assert up["input"] == ["activated:mn:bf16", *(["bias:n:bf16"] if bias else [])]


@pytest.mark.parametrize(
    "settings",
    [
        tensors(BLOCKS, BY_GROUP, ignore=["model.layers.1.mlp.down_proj"]),
        with_group(tensors(BLOCKS, BY_GROUP), ["model.layers.1.mlp.down_proj"], FP8, FP8 | BY_TOKEN),
        with_group(tensors(BLOCKS, BY_GROUP), ["model.layers.1.mlp.down_proj"], BLOCKS),
    ],
)
def test_an_output_is_quantised_only_for_a_consumer_that_takes_it(plan, settings):
    gates = [(own["out_dtype"], own["count"]) for name, own in plan(settings).items() if name.startswith("gate_up")]
    assert gates == [("e4m3", 11), ("bf16", 1)]


def experts(layers):
    keys = "b_dtype", "count", "groups", "runs_in"
    return {name[8:]: tuple(map(own.get, keys)) for name, own in layers.items() if name.startswith("experts_")}


def test_experts_are_matched_by_their_real_names(plan):
    plain = {"gate_up_proj": ("bf16", 12, 8, "experts"), "down_proj": ("bf16", 12, 8, "experts")}
    assert experts(plan(tensors(BLOCKS, BY_GROUP, ignore=[r"re:.*experts\.\d+\..*"]), **MOE)) == plain
    mixtral = {"model_type": "mixtral", "num_local_experts": 8}
    assert experts(plan(tensors(BLOCKS, BY_GROUP, ignore=[r"re:.*\.w[123]"]), **mixtral)) == plain
    layers = plan({"quant_method": "awq", "modules_to_not_convert": ["gate"]}, **mixtral)
    assert counts(layers, "router", "experts_gate") == "router bf16 12, experts_gate_up_proj int4 12"


def test_experts_are_one_call_only_in_blocks_where_all_are_alike(plan):
    excluded = ["model.layers.0.mlp", "model.layers.1.mlp.experts.2", "model.layers.1.mlp.experts.5"]
    assert experts(plan(FP8_BLOCKS | {"modules_to_not_convert": excluded}, **MOE)) == {
        f"{stem}{suffix}": expected
        for stem in ("gate_up_proj", "down_proj")
        for suffix, expected in {
            "": ("e4m3", 10, 8, "experts"),
            "_bf16": ("bf16", 1, 8, "experts_bf16"),
            "_e4m3": ("e4m3", 1, 6, None),
            "_bf16_2": ("bf16", 1, 2, None),
        }.items()
    }


def test_a_router_is_quantised_only_by_name(plan):
    settings = GPTQ | {"quant_method": "auto-round", "extra_config": {"model.layers.3.mlp.gate": {"bits": 8}}}
    assert counts(plan(settings, **MOE), "router") == "router int8 1, router_bf16 bf16 11"


def test_two_of_four_weights_take_the_sparse_family(plan):
    sparsity = SPARSITY | {"ignore": ["lm_head", r"re:.*\.0\.mlp\.down_proj"]}
    layers = plan({"quant_method": "compressed-tensors", "sparsity_config": sparsity})
    assert [name for name, own in layers.items() if not own["sparse"]] == ["down_proj_bf16", "lm_head"]
    assert all(own["covered"] for own in layers.values())
    gate = plan(tensors(FP8, FP8 | {"strategy": "tensor"}, sparsity_config=SPARSITY))["gate_up_proj"]
    assert (gate["sparse"], gate["b_dtype"], gate["out_dtype"], gate["covered"]) == (True, "e4m3", "bf16", True)
    dense = plan(tensors(INT4, sparsity_config=SPARSITY))["o_proj"]
    assert (dense["sparse"], dense["covered"], "planned dense" in dense["note"]) == (False, True, True)


@pytest.mark.parametrize(
    ("settings", "remark"),
    [
        (tensors(None, sparsity_config=SPARSITY), "bf16, 2:4"),
        (tensors(INT4, sparsity_config={"sparsity_structure": "unstructured"}), "'unstructured', and not 2:4"),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "apply to none of these layers"),
        (GPTQ | {"desc_act": True}, "o_proj, down_proj: The residual must be added after the all-reduce. Pack it"),
        (GPTQ | {"checkpoint_format": "marlin"}, "packed as marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "packed as gemv"),
        ({"quant_algo": "W4A16_AWQ", "pre_quant_scale": True}, "pre_quant_scale"),
    ],
)
def test_the_plan_says_what_its_kernels_do_not_show(cli, settings, remark):
    assert remark in cli("plan", write_model(LLAMA | {"quantization_config": settings}), "--tp", 2)[1]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        *((own | {"novel": False}, "'novel'") for own in (GPTQ, FP8_BLOCKS, tensors(INT4), {"quant_algo": "FP8"})),
        (GPTQ | {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "'adapter'"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "'(' is not a valid regular expression"),
        (GPTQ | {"dynamic": ["lm_head"]}, "dynamic is ['lm_head']"),
        (GPTQ | {"checkpoint_format": "novel"}, "checkpoint_format is 'novel'"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (GPTQ | {"quant_method": "auto-round", "act_bits": 8}, "act_bits is 8"),
        (FP8_BLOCKS | {"scale_fmt": "e4m3"}, "scale_fmt is 'e4m3'"),
        (FP8_BLOCKS | {"ignored_layers": [3]}, "ignored_layers is [3]"),
        (FP8_BLOCKS | {"weight_block_size": [128]}, "weight_block_size is [128]"),
        ({"quant_algo": "MIXED_PRECISION"}, "has no quantized_layers"),
        ({"quant_algo": "FP8", "quantized_layers": {"lm_head": {"quant_algo": "novel"}}}, "quant_algo is 'novel'"),
        ({"bits": 4}, "has no quant_method"),
        (tensors(INT4, transform_config={"config_groups": {"v": {}}}), "'transform_config'"),
        (tensors(INT4 | {"sub_block_structure": [2, 2]}), "'sub_block_structure'"),
        (tensors(None, FP8), "input_activations and no weights"),
        (tensors(INT4, config_groups={"g": {"weights": INT4, "output_activations": FP8}}), "'output_activations'"),
        (with_group(tensors(INT4), ["FusedMoE"], INT8), "the class 'FusedMoE'"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(cli, settings, complaint):
    status, text = cli("plan", write_model(LLAMA | {"quantization_config": settings}))
    assert (status, complaint in text, "--dtype bf16" in text) == (2, True, True), text


def test_settings_that_change_no_gemm_are_accepted(plan):
    more = {"damp_percent": 0.1, "meta": {"quantizer": ["tool:1"]}, "is_marlin_format": False, "rotation": None}
    assert plan(GPTQ | more) == plan(GPTQ)
