"""Plans and tunes with --ep, which gives each GPU whole experts."""

import json
from pathlib import Path

import pytest

from cutgen import models
from cutgen.export.library import collect
from cutgen.models.model import Model
from cutgen.models.step.random import patterns
from cutgen.store.dispatch import Dispatch
from tests.configs import FP8_BLOCKS, LLAMA, write_model

QWEN = LLAMA | {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 384}
QWEN_FP8 = QWEN | {"quantization_config": FP8_BLOCKS}


def layers_of(config, tmp_path, **degrees):
    return {layer.name: layer for layer in models.plan(write_model(config, tmp_path), **degrees).layers}


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_experts_stay_whole_while_tp_splits_the_rest(tmp_path, tp):
    layers = layers_of(QWEN_FP8, tmp_path, tp=tp, ep=8)
    up, down = layers["experts_gate_up_proj"], layers["experts_down_proj"]
    assert [(own.n, own.k, own.groups, own.all_experts) for own in (up, down)] == [
        (768, 2048, 4, 32),
        (2048, 384, 4, 32),
    ]
    assert (layers["router"].n, layers["o_proj"].k) == (32, 2048 // tp)
    assert (up.call.options["expert_map"], up.call.sizes, up.not_covered) == (True, {"experts": 4, "top_k": 8}, None)
    assert {case["top_k"] for case in up.call.cases(16)} == {1}  # an eighth of a token's choices fall on one GPU


def test_a_shared_expert_is_split_and_one_expert_is_still_a_layer(tmp_path):
    layers = layers_of(QWEN | {"model_type": "qwen2_moe", "num_experts": 8}, tmp_path, tp=8, ep=8)
    assert layers["shared_down_proj"].k == 5632 // 8
    call = layers["experts_gate_up_proj"].call
    assert (call.family, call.sizes["experts"], call.not_covered) == ("grouped", 1, None)


def test_an_expert_that_is_stored_differently_changes_only_its_gpu(tmp_path):
    settings = FP8_BLOCKS | {"ignored_layers": ["model.layers.1.mlp.experts.9"]}
    layers = layers_of(QWEN | {"quantization_config": settings}, tmp_path, tp=4, ep=4).values()
    downs = [(own.groups, own.count, bool(own.runs_in), own.note) for own in layers if "experts_down" in own.name]
    some = "In block 1. Only some GPUs run it."
    assert downs == [(8, 6, True, "Only some GPUs run it in block 1."), (7, 1, False, some), (1, 1, False, some)]


@pytest.mark.parametrize(
    ("config", "flags", "complaint"),
    [
        (QWEN_FP8, "--tp 8", "It can at 1. It can also at --tp 8 --ep 8, which gives each GPU whole experts."),
        (QWEN, "--ep 3", "its 32 experts do not divide by 3. It can at 1, 2, 4, 8, 16, 32."),
        (QWEN, "--tp 32 --ep 32", "It can with both at 1, 2, 4, 8, 16."),
        (QWEN, "--tp 8 --ep 4", "Give --ep 8, or a multiple of it."),
        (LLAMA, "--ep 2", "has none"),
    ],
)
def test_refusals(cli, config, flags, complaint):
    status, text = cli("plan", write_model(config), *flags.split())
    assert status == 2 and complaint in text


def test_a_step_needs_the_same_gpus_and_experts_stored_alike(cli):
    def why_no_step(config, *flags):
        return cli("plan", write_model(config), *flags, "--json")[1]["why_no_step"]

    assert why_no_step(QWEN_FP8, "--tp", 8, "--ep", 8) is None
    assert "Give --tp 8 too." in why_no_step(QWEN, "--ep", 8)
    one_gpus = FP8_BLOCKS | {"ignored_layers": [f"model.layers.1.mlp.experts.{expert}" for expert in range(4)]}
    assert "not all stored alike" in why_no_step(QWEN | {"quantization_config": one_gpus}, "--tp", 8, "--ep", 8)


def test_a_whole_step_is_tuned(cli, executor):
    config = QWEN | {"num_hidden_layers": 2}
    status, text = cli("tune", write_model(config), "--tp", 2, "--ep", 2, "--m", 1, "--top", 1, "-o", "out")
    assert status == 0, text
    step = collect("model", "out").step
    assert step.weights["expert_map"] == ("int32", (32,))
    assert dict(patterns(step))["expert_map"].tolist() == [*range(16), *[-1] * 16]


def test_a_plan_reads_back_as_a_list_which_takes_no_ep(cli):
    _, first = cli("plan", write_model(QWEN), "--tp", 4, "--ep", 4, "--json")
    Path("plan.json").write_text(json.dumps(first))
    assert (first["ep"], models.plan("plan.json").calls[3].options["expert_map"]) == (4, True)
    assert "--ep applies to a model" in cli("plan", "plan.json", "--ep", 4)[1]


def test_a_tune_records_the_degree_and_exports_the_whole_top_k(cli, executor):
    flags = "--tp", 8, "--ep", 8, "--layer", "experts", "--m", 16, "--top", 2
    status, text = cli("tune", write_model(QWEN_FP8), *flags)
    assert status == 0, text
    stored = dict(Dispatch.open(folder := Path("generated/model-tp8-ep8-experts")).model)
    (experts,) = collect("model", folder).operations
    assert (experts.tuned_sizes["experts"], experts.tuned_sizes["top_k"]) == (4, 8)
    assert "expert_map" in [argument.name for argument in experts.signature.arguments]
    assert stored.pop("ep") == 8
    assert Model.from_json(stored).ep == 1  # as in a file from before the flag
