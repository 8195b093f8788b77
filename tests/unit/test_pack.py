"""`cutgen pack`: the files that it writes, and the checkpoints that it refuses. None of this needs PyTorch."""

import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from cutgen import models
from cutgen.models import packing
from cutgen.models.safetensors import entries_of
from cutgen.models.step import step_of
from tests.configs import FP8_BLOCKS, SMALL_LLAMA, llama_tensors, write_checkpoint, write_model
from tests.exports import sh

TENSORS = llama_tensors(SMALL_LLAMA)
UP = "model.layers.1.mlp.up_proj.weight"


def read(path):
    return {name: entry.read() for name, entry in entries_of(Path(path))[0].items()}


def files(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*")}


def test_layers_are_merged_and_sharded(cli):
    status, result = cli("pack", write_checkpoint(), "--tp", 2, "-o", "out", "--json")
    assert (status, result["files"], result["format"]) == (0, ["out/rank-0.safetensors", "out/rank-1.safetensors"], 1)
    second, block = read(result["files"][1]), {name[15:-7]: own for name, own in TENSORS.items() if ".2." in name}
    q, k, v = (block[f"self_attn.{name}_proj"] for name in "qkv")
    assert np.array_equal(second["blocks.2.qkv_proj.weight"], np.concatenate([q[128:], k[64:], v[64:]]))
    gate_up = np.concatenate([block["mlp.gate_proj"][256:], block["mlp.up_proj"][256:]])
    assert np.array_equal(second["blocks.2.gate_up_proj.weight"], gate_up)
    assert np.array_equal(second["blocks.2.down_proj.weight"], block["mlp.down_proj"][:, 256:])
    assert np.array_equal(second["lm_head.weight"], TENSORS["lm_head.weight"][160:])
    assert np.array_equal(second["embed_tokens.weight"], TENSORS["model.embed_tokens.weight"])
    metadata = {"cutgen_format": "1", "layout": result["layout"], "eos_token_ids": "7 9", "rank": "1"}
    assert entries_of(Path(result["files"][1]))[1] == metadata


@pytest.mark.parametrize("change", [{"rms_norm_eps": 1e-3}, {"model_type": "mistral", "sliding_window": 64}])
def test_the_layout_tells_models_of_one_shape_apart(cli, change):
    layouts = {step_of(models.plan(write_model(config))).layout for config in (SMALL_LLAMA, SMALL_LLAMA | change)}
    assert len(layouts) == 2


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ([], "d2ae7ae0ef06c18c"),
        (["--tp", 2], "7f27394003fd8ff0"),
        (["--quantise", "int4"], "49f1718f83c08ace"),
        (["--quantise", "fp8-block"], "7ded4fadd13ac7d0"),
    ],
)
def test_format_1_keeps_its_layouts(cli, flags, layout):
    """A change here makes stored files unreadable, and so needs a new format and a migration."""
    assert cli("pack", write_checkpoint(), *flags, "--json")[1]["layout"] == layout


def test_a_packed_folder_is_a_model_with_its_choices_made(cli):
    cli("pack", write_checkpoint(), "--quantise", "int4", "--tp", 2, "-o", "out")
    status, plan = cli("plan", "out", "--json")
    assert (status, plan["tp"], plan["layers"][0]["b_dtype"]) == (0, 2, "int4")
    for flags in (["--tp", 4], ["--quantise", "fp8"], ["--dtype", "fp16"]):
        assert f"was not packed with {flags[0]}" in cli("plan", "out", *flags)[1]
    assert "packed already" in cli("pack", "out", "-o", "again")[1]
    Path("out/packed.json").write_text(json.dumps(json.loads(Path("out/packed.json").read_text()) | {"format": 2}))
    assert "Upgrade cutgen" in cli("plan", "out")[1]


def test_a_tied_head_is_stored_once(cli):
    untied = {name: own for name, own in TENSORS.items() if name != "lm_head.weight"}
    cli("pack", write_checkpoint(SMALL_LLAMA | {"tie_word_embeddings": True}, untied), "-o", "out")
    assert "lm_head.weight" not in read("out/rank-0.safetensors")


@pytest.mark.parametrize("root", ["model.language_model.", "language_model.model.", ""])
def test_a_text_model_is_found_under_any_prefix(cli, root):
    cli("pack", write_checkpoint(), "-o", "plain")
    head = root.removesuffix("model.") if root.startswith("language") else ""
    moved = {name.replace("model.", root, 1).replace("lm_head", f"{head}lm_head"): own for name, own in TENSORS.items()}
    assert cli("pack", write_checkpoint(tensors=moved), "-o", "out")[0] == 0
    assert files() == files("plain")


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        ({}, {UP: None}, f"has no tensor '{UP}'"),
        ({}, {"model.norm.weight": None}, "has no tensor 'model.norm.weight'"),
        ({}, {"lm_head.weight": None}, "has no tensor 'lm_head.weight'"),
        ({}, {UP: TENSORS[UP].T}, f"{UP} has shape (256, 512), and its config implies (512, 256)"),
        ({}, {UP: np.zeros((512, 256), np.int8)}, f"{UP} is int8"),
        (
            {},
            {UP.replace("weight", "bias"): np.ones(512, np.float32)},
            "up_proj.bias, and its config says that there is none",
        ),
        ({"attention_bias": True}, {}, "has no tensor 'model.layers.0.self_attn.q_proj.bias'"),
        ({"tie_word_embeddings": True}, {}, "lm_head.weight differs from the embedding"),
        ({"torch_dtype": "float16"}, {UP: np.full((512, 256), 1e6, np.float32)}, "too large for fp16"),
        ({"quantization_config": FP8_BLOCKS}, {}, "q_proj.weight is bfloat16, and its config says e4m3"),
        ({}, {"model.layers.0.self_attn.k_scale": np.zeros((), np.float32)}, "k_scale is 0.0"),
    ],
)
def test_a_wrong_tensor_is_named_and_the_earlier_files_stay(cli, config, changes, words):
    cli("pack", write_checkpoint(), "-o", "out")
    before, tensors = files(), {name: own for name, own in (TENSORS | changes).items() if own is not None}
    write_checkpoint(SMALL_LLAMA | config, tensors)
    for folder in ("out", "new"):
        status, text = cli("pack", "model", "-o", folder)
        assert (status, words in text) == (2, True), text
    assert (files(), Path("new").exists()) == (before, False)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: whole[:-5], "it ends before lm_head.weight does"),
        (lambda whole: whole[:40], "does not start with a safetensors header"),
        (lambda whole: b"", "is damaged"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda whole: whole.replace(b'"shape":[256]', b'"shape":[255]'), "is not that of its shape"),
    ],
)
def test_a_damaged_file_is_named(cli, damage, words):
    path = Path(write_checkpoint(), "model.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    status, text = cli("pack", "model")
    assert (status, str(path) in text, words in text) == (2, True, True), text


def test_a_folder_without_its_weights_or_a_shard_is_refused(cli):
    assert "has no safetensors files" in cli("pack", write_model(SMALL_LLAMA))[1]
    write_model(SMALL_LLAMA, **{"model.safetensors.index": {"weight_map": {UP: "model-2-of-2.safetensors"}}})
    assert "cannot read model/model-2-of-2.safetensors" in cli("pack", "model")[1]


def test_packing_again_replaces_only_its_own_files(cli):
    cli("pack", write_checkpoint(), "--tp", 2, "-o", "out")
    Path("out/notes.txt").write_text("mine")
    assert cli("pack", "model", "-o", "out")[0] == 0
    assert files().keys() == {"notes.txt", "packed.json", "rank-0.safetensors"}
    Path("out/rank-0.safetensors").write_text("edited")
    assert "was edited" in cli("pack", "model", "-o", "out")[1]
    assert "holds a model" in cli("pack", "model", "-o", "model")[1]


@pytest.mark.parametrize("quantise", [None, "int4", "fp8-block"])
def test_it_holds_about_one_layer_and_reports_progress(tmp_path, quantise):
    config = SMALL_LLAMA | {"num_hidden_layers": 24, "intermediate_size": 4096}
    folder, told = write_checkpoint(config, folder=tmp_path / "model"), []
    plan = models.plan(folder, quantise=quantise)
    step = step_of(plan)
    tracemalloc.start()
    packing.pack(folder, plan, step, tmp_path / "out", told.append)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * Path(folder, "model.safetensors").stat().st_size / 24
    assert told[-1].startswith("packed 100%")


def test_it_needs_no_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from cutgen.cli import main; main(sys.argv[1:])"
    printed = sh(
        sys.executable,
        "-c",
        script,
        "pack",
        write_checkpoint(folder=tmp_path / "model"),
        "--quantise",
        "fp8",
        cwd=tmp_path,
    )
    assert "rank-0.safetensors" in printed


def test_the_safetensors_package_reads_it(cli):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    cli("pack", write_checkpoint(), "--quantise", "fp8", "-o", "out")
    theirs, ours = load_file("out/rank-0.safetensors"), read("out/rank-0.safetensors")
    assert theirs["blocks.0.o_proj.weight"].dtype == torch.float8_e4m3fn
    assert all(np.array_equal(theirs[name].float().numpy(), own.astype(np.float32)) for name, own in ours.items())
