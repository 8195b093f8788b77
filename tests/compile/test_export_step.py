"""An exported step, on a stand-in driver that prints what is queued."""

import functools
import itertools
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from cutgen import models
from cutgen.models.step import step_of
from tests.configs import SMALL_LLAMA, write_checkpoint, write_model
from tests.exports import build_engine, import_from, sh

STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
HEADS = ("logits", "tokens", "hidden")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its heads of 128 give each attention kernel its own size of shared memory."""
    return write_checkpoint(SMALL_LLAMA | {"num_attention_heads": 2}, folder=tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def call(model, recording_driver, tmp_path_factory):
    @functools.cache
    def program(tp):
        folder = tmp_path_factory.mktemp("net")
        flags = "--name", "net", "--arch", "sm_90a", "--tp", tp, "--no-run"
        sh(sys.executable, "-m", "cutgen", "export", model, "-o", folder, *flags)
        sh("gcc", "-std=c99", *STRICT, "-fsyntax-only", "-xc", folder / "include/net.h")
        source, sanitized = Path(__file__).with_name("step_caller.cpp"), "-fsanitize=address,undefined"
        own = "-std=c++17", sanitized, "-fno-sanitize-recover=all", "-I../include", "-Iinclude", source, "net.cpp"
        sh("g++", *own, "-ldl", "-pthread", "-o", folder / "caller", cwd=folder / "src")
        return folder / "caller"

    def run(tokens, sequences=1, head=0, fault="none", tp=1, status=0):
        given = {"LD_LIBRARY_PATH": recording_driver, "ASAN_OPTIONS": "detect_leaks=0"}
        return sh(program(tp), tokens, sequences, head, fault, status=status, **given)

    return run


@pytest.mark.parametrize("head", range(3))
@pytest.mark.parametrize(("tokens", "tp"), [(1, 1), (300, 1), (5, 2)])
def test_it_walks_the_graph_as_one_chain_of_dependent_launches(call, model, tokens, tp, head):
    printed = call(tokens, head=head, tp=tp)
    nodes = [node for node in step_of(models.plan(model, tp)).nodes(tokens, HEADS[head]) if not node.is_optional]
    assert re.findall(r"^> (.+)", printed, re.MULTILINE) == [node.operation for node in nodes]
    queued = ["the engine", *(line for line in printed.splitlines() if not line.startswith(">"))]
    for before, line in itertools.pairwise(queued):
        assert line.startswith("the engine") or line.endswith("pdl=0" if before.startswith("the engine") else "pdl=1")
    gathers = [f"the engine gathers {320 // 2}"] * (head < 2)
    collectives = [f"the engine reduces {tokens * 256}"] * 6 + gathers if tp > 1 else []
    assert [line for line in queued[1:] if line.startswith("the engine")] == collectives


def test_attention_picks_its_kernel_by_each_sequences_tokens(call):
    def smem(*sizes):
        return re.search(r"> attention\n(?:.*\n)*?cutgen_main .* smem=(\d+)", call(*sizes))[1]

    assert smem(1, 1) == smem(4096, 4096) != smem(4096, 1)


@pytest.mark.parametrize(
    ("fault", "tp", "status", "words"),
    [
        ("weight", 1, 1, "lm_head.weight is a null pointer"),
        ("table", 1, 1, "table is a null pointer"),
        ("host", 1, 1, "k_cache is not memory that the GPU can reach"),
        ("page", 1, 1, "page_size and max_pages must be above 0"),
        ("workspace", 1, 2, r"needs a workspace of \d+ bytes"),
        ("no_reduce", 2, 1, "all_reduce is a null pointer"),
    ],
)
def test_a_refusal_queues_nothing(call, fault, tp, status, words):
    (line,) = call(3, fault=fault, tp=tp, status=status).splitlines()
    assert re.search(words, line)


def test_a_collective_that_fails_ends_the_step(call):
    assert call(3, fault="collective", tp=2, status=5).endswith("reduces 768\nnet_step: all_reduce returned 7.\n")


@pytest.mark.parametrize("tp", [1, 2])
def test_one_workspace_serves_every_smaller_call(call, tp):
    assert call(200, 40, fault="sizes", tp=tp) == ""


def test_the_evidence_says_that_nothing_was_verified(cli, model):
    status, result = cli("export", model, "--name", "net", "--no-run", "--json")
    evidence = json.loads(Path(result["evidence"]).read_text())
    assert (status, result["operations"][0], result["operations"][-1]) == (0, "qkv_proj", "step")
    assert (evidence["verified"], evidence["step"]["verified"]) == (False, False)
    assert "No kernel in flight" not in Path(result["dir"], "include/net.h").read_text()


def test_a_model_with_no_step_still_exports_its_gemms(cli):
    status, result = cli(
        "export", write_model(SMALL_LLAMA | {"rope_scaling": {"type": "dynamic"}}), "--constant-b", "--no-run", "--json"
    )
    assert (status, len(result["operations"]), "'dynamic'" in result["not_tuned"]["step"]) == (0, 5, True)
    assert "--tile describes one kernel" in cli("export", "model", "--tile", "64x8x64")[1]


def test_a_name_in_cutgen_toml_wins_over_a_models_folder(cli):
    write_model(SMALL_LLAMA)
    Path("cutgen.toml").write_text('[kernels.model]\nfamily = "positions"\n')
    assert cli("export", "model", "--no-run", "--json")[1]["operations"] == ["run"]


def test_a_package_has_the_decoder_and_checks_its_weights(cli, model, tmp_path):
    pytest.importorskip("torch")
    from safetensors.torch import load_file

    cli("pack", model, "-o", "weights")
    assert cli("export", "weights", "--to", "torch", "--name", "stepped", "-o", "package", "--no-run")[0] == 0
    package, weights = import_from(tmp_path / "package", "stepped"), load_file("weights/rank-0.safetensors")
    with pytest.raises(ValueError, match="are on cpu"):
        package.Decoder(weights)
    with pytest.raises(ValueError, match=r"lack norm\.weight, of 512"):
        package.Decoder(weights | {"norm.weight": weights["norm.weight"].float()})


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_the_engine_example_builds_and_runs_a_step_for_each_token(cli, model, tmp_path, recording_driver):
    engine = build_engine(tmp_path, model, "--arch", "sm_90a", "--no-run")

    def run(*words, **more):
        return sh(engine, *words, LD_LIBRARY_PATH=recording_driver, **more)

    printed = run("weights/rank-0.safetensors", 3, 5, 6)
    assert (printed.count("pdl=0"), printed.splitlines()[-1]) == (3, "0 0 0")
    assert "sm_80" in run("weights/rank-0.safetensors", 3, 5, status=2, FAKE_CHIPS="80")
    assert "below 320" in run("weights/rank-0.safetensors", 3, 320, status=2)
    cli("pack", model, "--quantise", "int4", "-o", "other")
    assert "packed for another model" in run("other/rank-0.safetensors", 3, 5, status=2)
