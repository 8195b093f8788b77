"""Plans of models that cutgen has no entry for, read from transformers on the meta device."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from cutgen import models
from cutgen.export.library import collect
from cutgen.models import architectures
from tests.configs import BY_TOKEN, FP8, FP8_BLOCKS, LLAMA, tensors, write_model
from tests.tiny_models import tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from cutgen.export.shipped import patching  # noqa: E402
from cutgen.models import probes  # noqa: E402
from cutgen.models.inspected.matrices import read_experts  # noqa: E402
from tests.stand_in_kernels import cpu_counts_as_a_gpu  # noqa: E402, F401

SIZES = {key: value for key, value in LLAMA.items() if key != "model_type"} | {"head_dim": 128, "pad_token_id": 0}
GRANITE = SIZES | {"model_type": "granite", "residual_multiplier": 0.5}
ROUTED = {"num_experts_per_tok": 4, "moe_intermediate_size": 384}
GLM = SIZES | ROUTED | {"model_type": "glm4_moe", "n_routed_experts": 16, "moe_intermediate_size": 512}
MINIMAX = SIZES | {"model_type": "minimax_m2", "num_local_experts": 8, "num_experts_per_tok": 2}
NEMOTRON = SIZES | ROUTED | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*EM-", "n_routed_experts": 8}
LLAMA4 = {"model_type": "llama4", "text_config": SIZES | {"model_type": "llama4_text", "num_local_experts": 4}}
CLASSES = """AlbertForMaskedLM ApertusForCausalLM BambaForCausalLM BartForConditionalGeneration BloomForCausalLM
    Cohere2ForCausalLM DebertaV2Model DeepseekV32ForCausalLM DistilBertForSequenceClassification
    Ernie4_5_MoeForCausalLM Exaone4ForCausalLM FalconForCausalLM Gemma4ForCausalLM Glm4MoeForCausalLM
    GPTBigCodeForCausalLM GPTJForCausalLM GPTNeoXForCausalLM GraniteMoeForCausalLM GraniteMoeHybridForCausalLM
    JambaForCausalLM JetMoeForCausalLM Lfm2ForCausalLM Llama4ForCausalLM Mamba2ForCausalLM MambaForCausalLM
    MiniMaxM2ForCausalLM ModernBertForMaskedLM MptForCausalLM NemotronHForCausalLM OlmoeForCausalLM
    OpenAIGPTLMHeadModel OPTForCausalLM PhimoeForCausalLM Qwen3_5ForCausalLM Qwen3_5MoeForCausalLM Qwen3NextForCausalLM
    RobertaForMaskedLM Starcoder2ForCausalLM SwitchTransformersForConditionalGeneration T5ForConditionalGeneration
    WhisperForConditionalGeneration"""


@pytest.fixture
def plan(cli):
    def run(config, *flags):
        status, document = cli("plan", write_model(config), *flags, "--json")
        assert status == 0, document
        return document | {"layers": {layer["name"]: layer for layer in document["layers"]}}

    return run


def brief(layer):
    return layer["n"], layer["k"], layer["count"], layer["groups"], layer["epilogue"]


@pytest.mark.parametrize("name", CLASSES.split())
def test_the_weights_add_up_to_transformers_own(tmp_path, name):
    kind = getattr(transformers, name)
    (config := kind.config_class(architectures=[name])).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = kind(config)
    theirs = sum(
        parameter.numel()
        for module in model.modules()
        for own, parameter in module.named_parameters(recurse=False)
        if parameter.dim() > 1 and not own.endswith(("A_log", "bias"))
        if not isinstance(module, torch.nn.Embedding | torch.nn.Conv1d)
    )
    planned = models.plan(str(tmp_path))
    assert planned.source == "transformers"
    assert sum(layer.n * layer.k * layer.count * layer.groups for layer in planned.layers) == theirs
    assert len({layer.name for layer in planned.layers}) == len(planned.layers)


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, []),
        ({"vocab_size": 8001}, ["--tp", 8]),
        ({"model_type": "qwen2", "quantization_config": FP8_BLOCKS}, ["--tp", 2]),
        ({"model_type": "qwen3", "quantization_config": FP8_BLOCKS | {"ignored_layers": ["k_proj", "up_proj"]}}, []),
        ({"model_type": "qwen3_moe", "num_experts": 16, **ROUTED}, ["--tp", 4, "--ep", 4, "--quantise", "fp8-block"]),
        ({"model_type": "mixtral", "num_local_experts": 8}, []),
    ],
)
def test_an_entry_and_transformers_give_the_same_layers(plan, monkeypatch, changes, flags):
    config = LLAMA | {"head_dim": 128} | changes
    ours = plan(config, *flags)
    monkeypatch.delitem(architectures.ARCHITECTURES, config["model_type"])
    theirs = plan(config, *flags)
    assert (ours["source"], theirs["source"]) == ("cutgen", "transformers")
    for layer in (*ours["layers"].values(), *theirs["layers"].values()):
        del layer["note"]
    assert theirs["layers"] == ours["layers"]


@pytest.mark.parametrize("kind", ["granite", "olmo2", "smollm3", "arcee", "gpt_neox", "glm4", "phi"])
def test_the_plan_has_the_kernels_that_a_patch_needs(tmp_path, kind):
    (model := tiny(kind)).config.save_pretrained(tmp_path)
    planned = {(own.n, own.k, own.fused.layout, own.fused.epilogue) for own in models.plan(str(tmp_path)).layers}
    assert planned == {(own.n, own.k, own.layout, own.epilogue) for own in patching.needs_of(model, lambda _: True)}


def test_only_what_a_probe_proves_is_fused(plan):
    layers = plan(GRANITE)["layers"]  # it scales each sublayer's output before the residual add
    assert [layers[name]["epilogue"] for name in ("gate_up_proj", "down_proj")] == ["silu(gate) * up", "acc"]
    layers = plan(SIZES | {"model_type": "bitnet"})["layers"]  # a norm follows its gate
    assert [layers[name]["epilogue"] for name in ("gate_proj", "up_proj")] == ["acc", "acc"]


def test_cross_attention_is_not_merged(plan):
    layers = plan({"model_type": "bart", "d_model": 256, "encoder_layers": 2, "decoder_layers": 3})["layers"]
    assert {name: own["count"] for name, own in layers.items() if own["n"] == 768} == {
        "encoder_qkv_proj": 2,
        "decoder_qkv_proj": 3,
    }
    assert brief(layers["k_proj"]) == (256, 256, 3, 1, "acc + bias")


def test_layers_that_read_different_tensors_are_not_merged():
    class Attention(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale, (self.query, self.key, self.value) = scale, (torch.nn.Linear(8, 8) for _ in range(3))

        def forward(self, x, mask):
            return self.query(x), self.key(x * self.scale), self.value(x)

    assert [probes.shares_input(Attention(scale), ("query", "key", "value")) for scale in (1, 2)] == [True, False]


def test_a_hybrid_has_its_experts_and_says_what_it_leaves(cli, plan):
    document = plan(NEMOTRON)
    layers = document["layers"]
    assert brief(layers["experts_up_proj"]) == (384, 2048, 2, 8, "relu(acc) * relu(acc)")
    assert (layers["experts_down_proj"]["runs_in"], layers["experts_down_proj"]["top_k"]) == ("experts", 4)
    assert (brief(layers["router"]), layers["router"]["out_dtype"]) == ((8, 2048, 2, 1, "acc"), "fp32")
    assert [layers[name]["count"] for name in ("in_proj", "qkv_proj", "shared_up_proj", "up_proj")] == [2, 1, 2, 1]
    assert all(layer["covered"] for layer in layers.values())
    assert "the scan of NemotronHMamba2Mixer" in document["left_to_others"]
    assert "its type is nemotron_h" in document["why_no_step"]
    text = cli("plan", "model")[1]
    assert "read from NemotronHForCausalLM in transformers" in text and "Left to others: the scan of" in text


def test_the_text_model_of_a_multimodal_one(plan):
    document = plan(LLAMA4 | {"architectures": ["Llama4ForConditionalGeneration"]}, "--tp", 2)
    up, down = (document["layers"][f"experts_{name}_proj"] for name in ("gate_up", "down"))
    assert (brief(up), brief(down)) == ((5120, 2048, 6, 4, "silu(gate) * up"), (2048, 2560, 6, 4, "acc"))
    assert (up["layout"], up["runs_in"]) == ("rrr", None)  # it weights the experts' inputs, and not their outputs
    assert brief(document["layers"]["lm_head"]) == (4000, 2048, 1, 1, "acc")
    assert "encoders of images" in document["left_to_others"][0]


def test_a_text_model_that_exists_only_in_its_wrapper(plan):
    layers = plan({"model_type": "glm4v", "text_config": SIZES})["layers"]
    assert list(layers) == ["qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"]


def test_blocks_that_differ_in_shape(plan):
    kinds = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2, "global_head_dim": 256}
    layers = plan(SIZES | kinds | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0})["layers"]
    assert [(layers[name]["k"], layers[name]["note"]) for name in ("o_proj", "o_proj_2")] == [
        (2048, "In blocks 0-1, 3-4."),
        (4096, "In blocks 2, 5."),
    ]


def test_a_router_and_experts_with_biases(plan):
    layers = plan({"model_type": "openai_privacy_filter"})["layers"]
    up, down = layers["experts_gate_up_proj"], layers["experts_down_proj"]
    assert (layers["router"]["epilogue"], up["bias"], down["epilogue"]) == ("acc + bias", True, "acc + bias")
    assert "clamp(up" in up["epilogue"] and (up["runs_in"], up["covered"]) == ("experts", True)
    assert plan({"model_type": "falcon", "bias": True})["layers"]["query_key_value"]["epilogue"] == "acc + bias"


def test_experts_stored_along_one_matrixs_rows(plan):
    attention, experts = {"kv_n_heads": 2, "rope_theta": 1e4}, {"ffn_hidden_size": 384, "moe_num_experts": 4}
    config = {"model_type": "dbrx", "d_model": 256, "n_heads": 4, "n_layers": 2}
    layers = plan(config | {"attn_config": attention, "ffn_config": experts | {"hidden_size": 256}})["layers"]
    assert [(*brief(layers[f"experts_{name}"]), layers[f"experts_{name}"]["layout"]) for name in ("w1", "w2")] == [
        (384, 256, 2, 4, "acc", "rcr"),
        (256, 384, 2, 4, "acc", "rrr"),
    ]


def test_the_probe_of_experts_reads_their_forward():
    experts = tiny("gpt_oss", num_local_experts=4, swiglu_limit=5.0).model.layers[0].mlp.experts
    experts.config._experts_implementation = "eager"
    form = read_experts(experts, ["down_proj", "gate_up_proj"])
    assert (form.inward, form.layout, form.is_interleaved, form.combine) == ("gate_up_proj", "rrr", True, True)
    assert "clamp(up, -5.0, 5.0) + 1" in form.epilogue
    gate = experts._apply_gate
    experts._apply_gate = lambda accumulators: gate(accumulators) * 1.001
    assert read_experts(experts, ["down_proj", "gate_up_proj"]) is None


@pytest.mark.parametrize(
    ("config", "module"),
    [
        (GLM, "model.layers.2.mlp.experts.3.gate_proj"),
        (MINIMAX, "model.layers.2.block_sparse_moe.experts.3.w1"),
        (LLAMA4, "language_model.model.layers.2.feed_forward.experts.3.gate_proj"),
    ],
)
def test_settings_match_the_checkpoints_names(plan, config, module):
    layers = plan(config | {"quantization_config": FP8_BLOCKS | {"modules_to_not_convert": [module]}})["layers"]
    assert [(layers[name]["b_dtype"], layers[name]["count"]) for name in ("experts_gate_proj", "experts_up_proj")] == [
        ("bf16", 1),
        ("e4m3", 1),
    ]
    assert (layers["router"]["b_dtype"], layers["lm_head"]["b_dtype"]) == ("bf16", "bf16")


def test_a_renamed_prefix_and_a_head_of_another_name(plan):
    settings = tensors(FP8, FP8 | BY_TOKEN, ignore=["backbone.layers.0.mixer.in_proj", "lm_head"])
    assert plan(NEMOTRON | {"quantization_config": settings})["layers"]["in_proj_bf16"]["note"] == "In block 0."
    layers = plan(SIZES | {"model_type": "gpt_neox", "quantization_config": FP8_BLOCKS})["layers"]
    assert (layers["query_key_value"]["b_dtype"], layers["lm_head"]["b_dtype"]) == ("e4m3", "bf16")


def test_the_models_own_parallel_plan_says_what_is_split(plan):
    layers = plan(GLM, "--tp", 8, "--ep", 8)["layers"]
    assert brief(layers["qkv_proj"]) == (512, 2048, 6, 1, "acc")
    assert brief(layers["shared_gate_up_proj"]) == (128, 2048, 5, 1, "silu(gate) * up")
    assert brief(layers["experts_down_proj"]) == (2048, 512, 5, 2, "acc")
    layers = plan(NEMOTRON, "--tp", 2, "--ep", 2)["layers"]
    assert (layers["o_proj"]["k"], layers["in_proj"]["note"]) == (1024, "Every GPU runs all of it.")


@pytest.mark.parametrize(
    ("config", "flags", "complaint"),
    [
        ({"model_type": "roberta"}, ["--tp", 2], "transformers has no tensor-parallel plan for its layers"),
        (GRANITE, ["--tp", 32], "attention heads, 16, does not divide by 32. It can at 1, 2, 4, 8, 16."),
        (GLM, ["--tp", 2], "It can also at --tp 2 --ep 2"),
        (GRANITE, ["--ep", 2], "has none"),
        (GRANITE | {"hidden_size": "wide"}, [], "transformers cannot build this 'granite' model"),
        (GRANITE | {"num_hidden_layers": 10**9}, [], "num_hidden_layers is 1000000000"),
        (SIZES | {"model_type": "llava"}, [], "its hidden_size is 2048, but transformers reads 4096"),
        ({"model_type": "resnet"}, [], "has no linear layers"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, [], "never runs a model's remote code"),
    ],
)
def test_a_refusal_is_one_line(cli, config, flags, complaint):
    status, text = cli("plan", write_model(config), *flags)
    assert (status, text.strip().count("\n")) == (2, 0)
    assert complaint in text


def test_remote_code_is_never_run(plan):
    remote = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    write_model(GRANITE)
    Path("model/remote.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    document = plan(GRANITE | {"auto_map": remote, "trust_remote_code": True, "attn_implementation": "./model"})
    assert "remote code was not run" in " ".join(document["notes"])
    assert not Path("ran").exists()


def test_a_plan_reads_back_as_a_list(cli):
    _, first = cli("plan", write_model(GLM), "--tp", 2, "--ep", 2, "--json")
    Path("plan.json").write_text(json.dumps(first))
    _, second = cli("plan", "plan.json", "--json")
    assert (second["source"], second["notes"]) == ("list", [])
    assert second["layers"] == [layer | {"note": ""} for layer in first["layers"]]


def test_without_the_extra_a_tune_still_exports_and_a_plan_says_to_install_it(cli, executor, monkeypatch):
    assert cli("tune", write_model(GRANITE), "--layer", "o_proj", "--m", 16, "--top", 2, "-o", "out")[0] == 0
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "transformers" else find_spec(name))
    library = collect("granite", "out")
    assert [operation.title for operation in library.operations] == ["o_proj"]
    assert "its type is granite" in library.not_tuned["step"]
    status, text = cli("plan", "model")
    assert status == 2 and "pip install 'cutgen[transformers]'" in text


def test_a_model_with_an_entry_does_not_import_torch(tmp_path):
    script = "import sys; from cutgen import models; models.plan(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, write_model(LLAMA, tmp_path)], check=True)
