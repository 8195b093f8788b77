"""What a model's step launches, which models have none, and how a tune covers it."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import cutgen
from cutgen import models
from cutgen.export.c import call_context
from cutgen.export.library import collect
from cutgen.export.shipped.convention import Convention
from cutgen.families.pipeline import Builder, open_artifact
from cutgen.models.step import step_of
from cutgen.pytorch import decoder
from cutgen.pytorch.decoder import library_for
from cutgen.tune.executors import key_of
from tests.configs import FP8_BLOCKS, LATENT, LLAMA, SPARSITY, write_model
from tests.simulation import opposed_seconds

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 8}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
QUICK = ("tune", "model", "--m", "1,64", "--top", "2", "-o", "out", "--json")


def launches(cli, config, *flags):
    status, plan = cli("plan", write_model(LLAMA | config), *flags, "--json")
    assert (status, plan["why_no_step"]) == (0, None)
    return [(launch["name"], launch["family"]) for launch in plan["step"]]


def test_a_llama_block_is_five_launches_for_one_token(cli):
    gemms = "qkv_proj_rope_end_norm", "o_proj_begin_norm", "gate_up_proj_end_norm", "down_proj_begin_norm"
    assert launches(cli, {}) == [
        (gemms[0], "gemm"),
        ("attention", "attention"),
        *((name, "gemm") for name in gemms[1:]),
    ]
    assert "a block launches qkv_proj_rope_end_norm, attention, " in cli("plan", "model")[1]


@pytest.mark.parametrize(
    ("config", "flags", "names"),
    [
        ({}, ["--dtype", "fp16"], "norm qkv_proj_rope attention o_proj norm gate_up_proj down_proj"),
        (
            {},
            ["--tp", 2],
            "add_norm qkv_proj_rope attention o_proj all_reduce add_norm gate_up_proj down_proj all_reduce",
        ),
        (MIXTRAL, [], "add_norm qkv_proj_rope attention o_proj norm router_top_k experts"),
        (
            {"quantization_config": FP8_BLOCKS},
            ["--tp", 2],
            "add_norm_e4m3_1x128 qkv_proj_rope attention_e4m3_1x128 o_proj all_reduce "
            "add_norm_e4m3_1x128 gate_up_proj down_proj all_reduce",
        ),
        (
            LATENT,
            [],
            "add_norm qkv_a_proj_rope q_b_proj q_absorb latent_attention v_absorb o_proj "
            "norm router_top_k experts shared_gate_up_proj shared_down_proj_add",
        ),
        (GPT_OSS, [], "add_norm qkv_proj_rope attention o_proj norm router_top_k experts"),
    ],
)
def test_other_blocks(cli, config, flags, names):
    assert [name for name, _ in launches(cli, config, *flags)] == names.split()


def test_a_norm_has_a_launch_of_its_own_for_many_tokens(cli):
    step = step_of(models.plan(write_model(LLAMA)))
    assert [sum(node.operation == "norm" for node in step.nodes(tokens)) for tokens in (1, 4096)] == [1, 12]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "qwen3_vl_moe", "num_experts": 8, "moe_intermediate_size": 64}, "its type is qwen3_vl_moe"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE scaling is 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "factor is '2'"),
        (LATENT | {"index_topk": 2048}, "an indexer chooses"),
        (LATENT | {"kv_lora_rank": 256}, "kv_lora_rank is 256, and latent attention takes only 512"),
        (LATENT | {"q_lora_rank": 96}, "q_lora_rank is 96"),
        (LATENT | {"scoring_func": "softmax"}, "scoring_func"),
        (LATENT | {"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 512}, "--head-dim is a multiple of 8 up to 256"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 6}, "layer_types"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "task head"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, "act-order"),
        ({"quantization_config": GPTQ | {"checkpoint_format": "marlin"}}, "packed as marlin"),
        ({"quantization_config": {"quant_algo": "W8A8_SQ_PER_CHANNEL"}, **MIXTRAL}, "for its experts_gate_up_proj"),
        ({"quantization_config": FP8_BLOCKS | {"scale_fmt": "ue8m0"}}, "powers of two"),
        ({"quantization_config": {"quant_method": "fp8", "act_per_tensor": True}}, "one dynamic scale"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "sparsity_config": SPARSITY}}, "2:4"),
    ],
)
def test_what_the_step_cannot_compute_is_named_and_the_gemms_stay(cli, config, words):
    status, plan = cli("plan", write_model(LLAMA | config), "--json")
    assert (status, plan["step"], words in plan["why_no_step"], len(plan["layers"]) > 3) == (0, [], True, True), plan
    assert cli("pack", "model") == (2, f"error: {plan['why_no_step']}\n")
    with pytest.raises(cutgen.Refused, match="has no whole step"):
        cutgen.Decoder("model")


def test_quantise_needs_a_16_bit_model(cli):
    assert (
        "quantised already" in cli("plan", write_model(LLAMA | {"quantization_config": GPTQ}), "--quantise", "fp8")[1]
    )
    Path("shapes.csv").write_text("n,k\n64,64\n")
    assert "apply to a model" in cli("plan", "shapes.csv", "--quantise", "fp8")[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shape", "9x8"], "NEWxCONTEXT"),
        (["--tile", "64x8x64"], "--tile is for one kernel"),
        (["--ncu"], "--ncu is for one"),
    ],
)
def test_profile_refuses_what_is_not_a_step(cli, flags, words):
    status, text = cli("profile", "--model", write_model(LLAMA), *flags)
    assert (status, words in text) == (2, True), text


@pytest.fixture
def tuned(cli, executor):
    write_model(LLAMA)

    def run(*flags):
        status, result = cli(*QUICK, *flags)
        assert status == 0, result
        return result

    return run


def test_a_tune_races_the_steps_operations_and_exports_the_step(tuned, executor):
    points, step = tuned()["points"], step_of(models.plan("model"))
    library = collect("net", "out")
    assert (library.step.layout, library.not_tuned) == (step.layout, {})
    assert {point["layer"] for point in points} == {*step.calls, "qkv_proj"}
    raced = {recipe.spec.family for stage, _, recipes in executor.log if stage == "first_pass" for recipe in recipes}
    assert raced == {"gemm", "attention", "norm", "positions"}
    assert not any(operation.reads_weights_early for operation in library.operations)
    assert {point["layer"] for point in points if point["baseline"]} == {
        call.name for call in models.plan("model").calls
    }


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-weights", "int4"])
def test_a_tune_covers_a_step_with_quantised_experts(tuned, scheme):
    write_model(LLAMA | MIXTRAL | {"model_type": "gpt_oss"})
    tuned("--quantise", scheme, "--m", 1, "--top", 1)
    library = collect("net", "out")
    assert (library.step.layout, library.not_tuned) == (step_of(models.plan("model", quantise=scheme)).layout, {})
    # A PyTorch operator takes each weight as `pack` stores it.
    node = next(node for node in library.step.nodes(1) if node.operation == "experts")
    convention = Convention(next(own for own in library.operations if own.title == "experts").signature)
    shapes = {"a": (5, 2048), "topk_ids": (5, 4), "topk_weights": (5, 4)}
    shapes |= {
        name: library.step.weights[own.name].shape for name, own in node.places.items() if own.source == "weight"
    }
    sizes = convention.sizes([shapes[own.argument.name] for own in convention.given], ()).sizes
    assert [sizes[name] for name in ("n", "k", "experts")] == [2 * 5120, 2048, 8]


def test_a_tune_covers_latent_attention_and_dispatches_its_batches_by_tokens(tuned, monkeypatch):
    write_model(LLAMA | LATENT)
    points, library = tuned("--m", 1, "--top", 1)["points"], collect("net", "out")
    assert (library.step.layout, library.not_tuned) == (step_of(models.plan("model")).layout, {})
    assert {point["batch"] for point in points if point["layer"].endswith("_absorb")} == {16}
    batched = next(own for own in library.operations if own.title == "v_absorb")
    in_c = call_context(batched.spec, batched.tuned_sizes, {"m": 1, **batched.tuned_sizes})
    assert (in_c["fixed"]["batch"], in_c["factors_of_m"]) == (16, 1 << in_c["sizes"].index("m"))
    layer = cutgen.load("out")["v_absorb"]
    monkeypatch.setattr(type(layer), "kernel_for", lambda _, m: lambda *_, **__: m)
    assert layer(SimpleNamespace(shape=(16, 3, 512)), None) == 3


def kernels_at(rows, sizes):
    return [[(row.code, row.artifact.recipe.config, row.launch) for row in rows if row.first_m <= m][-1] for m in sizes]


def test_winners_inside_the_step_serve_only_the_step(tuned, executor):
    executor.seconds_in_step = opposed_seconds
    tuned("--m", "1,64,512", "--top", 6)
    routes = {operation.title: operation.routes[0] for operation in collect("net", "out").operations}
    assert not routes["attention"].step_rows
    assert not routes["lm_head"].step_rows
    changed = [route for route in routes.values() if route.step_rows]
    assert all(row.verification for route in changed for row in route.step_rows)
    route = next(route for route in changed if route.step_rows[-1].first_m > 64)
    sizes = 32, 33, 64, 65, 512
    alone, inside = (kernels_at(rows, sizes) for rows in (route.rows, route.step_rows))
    assert (inside[0], inside[3:], inside[1]) == (alone[0], alone[3:], inside[2])
    assert inside[2] != alone[2]
    assert not any(open_artifact(folder).recipe.spec.constant_b for folder in Path("out/kernels").iterdir())


def test_a_wrong_winner_inside_the_step_is_not_kept(tuned, executor):
    executor.seconds_in_step, wrong = opposed_seconds, []

    def fail(stage, recipe):
        if stage == "verification" and not wrong and any(own == "time_chain" for own, _, _ in executor.log):
            wrong.append(key_of(recipe))
            raise cutgen.WrongResult("it is planted.")

    executor.fail = fail
    tuned("--m", "16", "--top", 6)
    kept = {key_of(row.artifact.recipe) for row in collect("net", "out").rows}
    assert wrong[0] not in kept


def test_a_batch_invariant_tune_makes_the_whole_step_so(tuned):
    tuned("--batch-invariant")
    step = decoder.step_as_tuned(plan := models.plan("model"), "out")
    library = decoder.library_for(plan, step, "out", Builder(no_compile=True))
    assert (list(step.trunks), step.layout) == ([1], step_of(plan).layout)
    assert [own.name for own in library.operations if not own.spec.batch_invariant] == ["positions"]
    assert collect("net", "out").step.trunks == step.trunks


def test_attention_is_dispatched_by_each_sequences_new_tokens(tuned, monkeypatch):
    tuned("--m", "2048")
    layer = cutgen.load("out")["attention"]
    monkeypatch.setattr(cutgen.Kernel, "__call__", lambda self, *_, **__: self)

    def kernel_for(tokens, sequences):
        return layer(SimpleNamespace(shape=(tokens, 16, 128)), None, None, SimpleNamespace(shape=(sequences + 1,)))

    assert kernel_for(2048, 2048) is layer.kernel_for(1) is not layer.kernel_for(2048) is kernel_for(2048, 1)


def test_a_partial_tune_exports_its_layers_and_says_what_the_step_lacks(tuned):
    tuned("--layer", "o_proj", "--layer", "attention")
    library = collect("net", "out")
    assert (library.step, [own.name for own in library.operations]) == (None, ["o_proj", "attention"])
    assert "it also needs positions, " in library.not_tuned["step"]


def test_too_few_kernels_for_the_step_still_tune_the_layers(tuned):
    assert any("The step needs" in note for note in tuned("--max-kernels", 4)["summary"])
    assert len(cutgen.load("out")) == 5


def test_a_folder_from_before_the_step_serves_its_layers_to_one(tuned, executor, monkeypatch):
    from cutgen.export import untuned

    tuned("--max-kernels", 4)
    table = json.loads(Path("out/dispatch.json").read_text())
    del table["checksum"], table["model"]
    Path("out/dispatch.json").write_text(json.dumps(table | {"format": 1}))
    assert (collect("net", "out").step, collect("net", "out").not_tuned) == (None, {})
    monkeypatch.setattr(untuned, "build_in_order", lambda recipes, *_: list(map(executor.build, recipes)))
    plan = models.plan("model")
    operations = library_for(plan, step_of(plan), "out", None).operations
    verified = [own.title for own in operations if own.routes[0].rows[0].verification]
    assert (len(operations), verified) == (len(step_of(plan).calls), ["o_proj", "gate_up_proj", "down_proj", "lm_head"])
    other = models.plan("model", quantise="int4")
    with pytest.raises(cutgen.Refused, match="a tune of another model: its qkv_proj"):
        library_for(other, step_of(other), "out", None)
