"""Whole-model tuning on a simulated GPU."""

import itertools
import json
import math
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

import cutgen
from cutgen import models
from cutgen.core.errors import WrongResult
from cutgen.core.spec import Problem
from cutgen.export.library import collect
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.form import Form
from cutgen.store.dispatch import Dispatch
from cutgen.tune import grid, select
from tests.configs import LLAMA, SPARSITY, write_model
from tests.simulation import opposed_seconds, true_seconds, unrelated_seconds

RUN = ("tune", "model", "--m", "1,16,64,256,1024", "--top", "8", "-o", "out", "--json")


# It has no step, so that these tests see only its five layers. test_step.py tunes a step.
LAYERS_ONLY = LLAMA | {"rope_scaling": {"type": "dynamic"}}


@pytest.fixture
def tune(cli, executor):
    write_model(LAYERS_ONLY)

    def run(*flags):
        status, result = cli(*RUN, *flags)
        assert status == 0, result
        return result

    return run


def seconds_at(layer, m):
    return true_seconds(layer.kernel_for(m).artifact.recipe, Problem.gemm(m, layer.n, layer.k))


def test_every_m_gets_a_verified_kernel_near_the_best(tune, executor):
    result = tune()
    tuned = cutgen.load("out")
    assert list(tuned) == ["qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"]
    assert len(result["points"]) == 25
    verified = {(r.spec, r.config, r.launch) for stage, _, (r, *_) in executor.log if stage == "verification"}
    for layer in tuned.values():
        assert not layer.spec.constant_b
        for m in (0, 1, 3, 27, 100, 420, 900, 10**6):
            kernel = layer.kernel_for(m)
            assert (kernel.spec, kernel.config, kernel.launch) in verified
        for m in (3, 27, 100, 420, 900):
            problem = Problem.gemm(m, layer.n, layer.k)
            best = min(true_seconds(recipe, problem) for recipe in GEMM.space(layer.spec, problem, {}).recipes)
            assert seconds_at(layer, m) < 1.25 * best
    assert {path.name for path in Path("out/kernels").iterdir()} == Dispatch.open(Path("out")).kernels
    assert "qkv_proj: keep cuBLAS at M = 64." in result["summary"]


def test_crossovers_lie_between_neighbouring_measured_steps(tune, executor):
    tune()
    timed = {r.problem for _, _, recipes in executor.log for r in recipes}
    for route in Dispatch.open(Path("out")).layers.values():
        assert len(route.rows) > 2
        for row in route.rows[1:]:
            below, above = row.first_m - 1, next(grid.steps_between(row.first_m - 1, 10**6))
            assert {Problem.gemm(m, route.n, route.k) for m in (below, above)} <= timed


def test_a_call_goes_to_the_kernel_for_its_rows(tune, monkeypatch):
    tune()
    layer = cutgen.load("out")["o_proj"]
    monkeypatch.setattr(cutgen.Kernel, "__call__", lambda self, a, b, **given: (self, given["residual"]))
    assert layer(SimpleNamespace(shape=(4, 200, 64)), None, residual=7) == (layer.kernel_for(800), 7)
    assert layer.kernel_for(800) is not layer.kernel_for(4)
    with pytest.raises(KeyError, match="Did you mean o_proj"):
        cutgen.load("out")["oproj"]


def test_fewer_kernels_reuse_the_journal_and_replace_the_old_ones(tune, executor):
    exact = tune("--tolerance", "0%")["kernels"]
    timed = sum(stage == "first_pass" for stage, _, _ in executor.log)
    loose = tune("--tolerance", "10%")
    assert sum(stage == "first_pass" for stage, _, _ in executor.log) < 1.1 * timed
    assert all(point["seconds"] <= 1.1 * point["fastest_seconds"] for point in loose["points"])
    assert exact > loose["kernels"] > 4
    for limit in (4, 3):
        few = tune("--max-kernels", limit)
        assert few["kernels"] == len(list(Path("out/kernels").iterdir())) == limit
        assert any(line.startswith("Keeping fewer kernels costs") for line in few["summary"])
        assert len(cutgen.load("out")) == 5


def test_tuning_one_layer_keeps_the_others(tune):
    tune()
    before = Dispatch.open(Path("out"))
    result = tune("--layer", "o_proj", "--constant-b")
    after = Dispatch.open(Path("out"))
    assert [name for name in before.layers if after.layers[name] != before.layers[name]] == ["o_proj"]
    assert [layer.spec.constant_b for layer in cutgen.load("out").values()] == [False, True, False, False, False]
    assert {path.name for path in Path("out/kernels").iterdir()} == after.kernels
    assert len(result["points"]) == 25


def test_another_models_folder_is_left_alone(tune, cli):
    tune("--layer", "o_proj")
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    write_model(LLAMA | {"hidden_size": 1024})
    status, result = cli(*RUN)
    assert (status, "another model's tune" in result["error"]) == (2, True)
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("abi", [1, 2])
def test_a_format_1_folder_reads_weights_early_only_with_the_promise(tune, executor, abi):
    executor.abi = abi  # the first has the promise compiled in, and so must give up dependent launch

    def launches(**promise):
        kernel = cutgen.load("out", **promise)["o_proj"].kernel_for(16)
        (operation,) = collect("net", "out", **promise).operations
        return kernel.launch.pdl, operation.reads_weights_early

    tune("--layer", "o_proj", "--constant-b")
    assert launches() == (True, True)
    table = json.loads(Path("out/dispatch.json").read_text())
    del table["checksum"], table["layers"]["o_proj"]["constant_b"]
    Path("out/dispatch.json").write_text(json.dumps(table | {"format": 1}))
    assert (launches(), launches(constant_b=True)) == ((abi > 1, False), (True, True))


def test_a_dry_run_gives_one_estimate(cli, executor):
    write_model(LLAMA)
    status, text = cli("tune", "model", "--m", "1", "--dry-run")
    assert (status, text.count("about ")) == (0, 1)


def test_a_second_run_repeats_nothing(tune, executor):
    tune()
    table, done = Path("out/dispatch.json").read_text(), len(executor.log)
    tune()
    assert (Path("out/dispatch.json").read_text(), len(executor.log)) == (table, done)


def test_a_kernel_that_fails_verification_is_replaced(tune, executor):
    tune("-o", "first")
    bad = cutgen.load("first")["down_proj"].kernel_for(16).config

    def fail(stage, recipe):
        if (stage, recipe.config) == ("verification", bad):
            raise WrongResult("planted")

    executor.fail = fail
    assert tune()["failures"]
    assert bad not in {layer.kernel_for(m).config for layer in cutgen.load("out").values() for m in range(1, 1100)}


def test_batch_invariance_is_kept_checked_and_priced(tune, executor):
    tune("--batch-invariant", "-o", "first")
    odd = cutgen.load("first")["down_proj"].kernel_for(1).config
    executor.bits = lambda recipe: "other" if recipe.config == odd else "same"
    result = tune("--batch-invariant")
    kernels = [cutgen.load("out")["down_proj"].kernel_for(m) for m in (1, 16, 64, 999)]
    assert all(k.spec.batch_invariant and k.launch.split_k in (None, 1) and k.config != odd for k in kernels)
    assert any(point["seconds"] > 1.02 * point["unconstrained_seconds"] for point in result["points"])
    assert any(line.startswith("Batch invariance costs") for line in result["summary"])


def test_a_spent_budget_still_covers_every_layer(tune, executor):
    result = tune("--budget", "0.000001s")
    assert (result["trials"], len(cutgen.load("out"))) == (25, 5)


def test_the_budget_goes_where_the_model_spends_its_time(cli):
    Path("two.csv").write_text("name,n,k,count\nrare,4096,2048,1\ncommon,2048,4096,40\n")
    order = grid.by_expected_gain(grid.make_grids(models.plan("two.csv").calls, (), 16, {}, {}))
    assert {recipe.problem["n"] for recipe in order[: 2 * 4 * len(grid.ANCHORS)]} == {2048, 4096}
    assert {recipe.problem["n"] for recipe in order[2 * 4 * len(grid.ANCHORS) :][:100]} == {2048}


def test_a_quantised_mlp_gets_kernels_that_feed_each_other(cli, executor):
    write_model(LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})
    assert cli(*RUN, "--layer", "gate_up_proj", "--layer", "down_proj", "--top", "2")[1]["not_tuned"] == {}
    first, second = (layer.spec for layer in cutgen.load("out").values())
    assert (first.out_dtype, Form.of(first).scale_out) == (second.dtype, Form.of(second).scale_a) == ("e4m3", "1x128")


def test_experts_get_the_kernel_that_is_best_over_both_routings(cli, executor):
    write_model(LLAMA | {"model_type": "mixtral", "num_local_experts": 8})
    ranks = {}

    def seconds(recipe, problem):
        """The first is best on even routing and the second on skewed, but the third loses least."""
        rank = ranks.setdefault((recipe.config, recipe.launch), len(ranks))
        return 1e-4 * {0: (1, 2), 1: (2, 1), 2: (1.2, 1.2)}.get(rank, (3, 3))[bool(problem["skew"])]

    executor.seconds = seconds
    status, result = cli(
        "tune", "model", "--layer", "experts_down_proj", "--m", "1", "--top", "4", "-o", "out", "--json"
    )
    assert status == 0, result
    assert [(point["sizes"]["skew"], point["seconds"]) for point in result["points"]] == [
        (0, pytest.approx(1.2e-4)),
        (100, pytest.approx(1.2e-4)),
    ]
    layer = cutgen.load("out")["experts"]
    assert (layer.n, layer.k, layer.sizes) == (10240, 2048, {"experts": 8, "top_k": 2})
    assert ranks[layer.kernel_for(1).config, layer.kernel_for(1).launch] == 2
    assert "experts, skew 100: N x K 10240x2048, experts 8" in cli("report", "out")[1]


@pytest.mark.parametrize("flags", [("--arch", "sm_80"), ("--mainloop", "builder")])
def test_experts_that_the_flags_rule_out_do_not_stop_the_other_layers(cli, executor, flags):
    write_model(LLAMA | {"model_type": "mixtral", "num_local_experts": 8})
    status, result = cli("tune", "model", "--m", "1", "--top", "1", *flags, "--json")
    assert (status, list(result.get("not_tuned", ()))) == (0, ["experts"]), result


def test_layers_with_no_kernels_are_left_out_until_dtype_overrides_them(cli, executor):
    write_model(LLAMA | {"quantization_config": {"quant_algo": "W4A8_AWQ", "ignore": ["lm_head"]}})
    assert list(cli(*RUN)[1]["not_tuned"]) == ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    with pytest.raises(cutgen.Refused, match="qkv_proj was not tuned: there are no kernels for int4 weights"):
        cutgen.load("out")["qkv_proj"]
    assert cli(*RUN, "--dtype", "fp16", "--layer", "o_proj", "-o", "fp16")[1]["not_tuned"] == {}
    assert [layer.spec.dtype for layer in cutgen.load("fp16").values()] == ["fp16"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--max-kernels", "2"], "Give 3 or more"),
        (["--tolerance", "2"], "such as 2%"),
        (["--tolerance", "nan%"], "such as 2%"),
        (["--m", "0"], "whole numbers from 1"),
        (["--layer", "qkv"], "Choose from qkv_proj"),
        (["--dtype", "int4"], "no layer of model can be tuned"),
        (["--mainloop", "builder"], "cannot gate"),
    ],
)
def test_refusals(cli, executor, flags, complaint):
    write_model(LLAMA)
    status, result = cli(*RUN, *flags)
    assert (status, executor.log) == (2, [])
    assert complaint in result["error"]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda table: table.update(format=3), "newer cutgen"),
        (lambda table: table["layers"]["o_proj"]["rows"].pop(0), "must start at M = 1"),
        (lambda table: table["layers"]["o_proj"]["rows"][0].update(kernel="../x"), "cannot be named"),
        (lambda table: table["layers"]["o_proj"]["rows"][0].update(kernel="gone"), "not a built kernel"),
        (lambda table: table["layers"]["o_proj"]["rows"][0]["launch"].update(split_k=99), "cannot run with"),
    ],
)
def test_a_damaged_table_is_refused(tune, damage, complaint):
    tune("--layer", "o_proj")
    table = json.loads(Path("out/dispatch.json").read_text())
    damage(table)
    Path("out/dispatch.json").write_text(json.dumps(table))
    with pytest.raises(cutgen.Refused, match=complaint):
        cutgen.load("out")


@pytest.mark.parametrize("seed", range(8))
def test_selection_equals_brute_force(seed):
    rng, kernels = random.Random(seed), range(7)
    costs = [{kernel: rng.uniform(1, 1.2) for kernel in kernels} | {rng.choice(kernels): 1.0} for _ in range(12)]
    weights = [rng.random() for _ in costs]
    subsets = [set(subset) for size in kernels for subset in itertools.combinations(kernels, size + 1)]

    def served(subset):
        return [min(cell[kernel] for kernel in subset) for cell in costs]

    def loss(subset):
        return sum(weight * math.log(cost) for weight, cost in zip(weights, served(subset), strict=True))

    chosen = select.within(costs, weights, 0.05)
    assert max(served(chosen)) <= 1.05
    assert len(chosen) == min(len(subset) for subset in subsets if max(served(subset)) <= 1.05)
    best = min(loss(subset) for subset in subsets if len(subset) <= 2)
    assert loss(select.at_most(costs, weights, 2)) == pytest.approx(best, rel=1e-3)


def test_a_sparse_checkpoint_is_tuned_with_the_sparse_family(tune):
    write_model(LLAMA | {"quantization_config": {"quant_method": "compressed-tensors", "sparsity_config": SPARSITY}})
    tune("--layer", "gate_up_proj", "--layer", "lm_head")
    assert [layer.spec.family for layer in cutgen.load("out").values()] == ["sparse", "gemm"]


@pytest.mark.parametrize("seconds", [opposed_seconds, unrelated_seconds])
@pytest.mark.parametrize("limit", [None, 2])
def test_a_wrong_cost_model_still_gives_verified_kernels_chosen_by_their_times(tune, executor, seconds, limit):
    executor.seconds = seconds
    result = tune("--layer", "o_proj", *(("--max-kernels", limit) if limit else ()))
    layer = cutgen.load("out")["o_proj"]
    verified = {(r.config, r.launch) for stage, _, (r, *_) in executor.log if stage == "verification"}
    assert {(k.config, k.launch) for k in map(layer.kernel_for, range(1100))} <= verified
    tried = {}
    for recipe in (recipes[0] for stage, _, recipes in executor.log if stage == "first_pass"):
        tried.setdefault(recipe.problem["m"], {})[recipe.config, recipe.launch] = seconds(recipe, recipe.problem)
    kept = {layer.kernel_for(m).config for m in tried}
    assert len(kept) == result["kernels"] <= (limit or math.inf)
    for m, times in tried.items():
        eligible = [time for (config, _), time in times.items() if not limit or config in kept]
        assert times[layer.kernel_for(m).config, layer.kernel_for(m).launch] <= 1.01 * min(eligible), m
    assert all(point["fastest_seconds"] == min(tried[point["m"]].values()) for point in result["points"])
