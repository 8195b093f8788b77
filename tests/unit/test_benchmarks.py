"""Runs each kernel benchmark once, on the simulated GPU."""

import json
import pickle
from pathlib import Path

import pytest
from click.testing import CliRunner

import cutgen
from benchmarks import __main__ as gemms
from benchmarks import attention, experts, int4, mlp, norms, sparse, suite, tuning, untuned
from cutgen.core.errors import CompileFailed, WrongResult
from cutgen.tune.record import speed_options
from cutgen.tune.report.analysis import describe
from tests.simulation import true_seconds

WITHOUT_PDL = 1.25  # times as long


@pytest.fixture
def run(executor, tmp_path, monkeypatch):
    """Returns a function that runs a benchmark, and gives its status, its tables, and its JSON.

    The family's baselines take twice as long as the kernel, and any others three times.
    """
    monkeypatch.chdir(tmp_path)

    def baselines(recipe, seconds, forms=None):
        if recipe.spec.family == "sparse":
            return {"cuSPARSELt": 2 * seconds, "dense cuBLAS": 4 * seconds}
        return {pickle.loads(pickle.dumps(forms)).__name__: 3 * seconds} if forms else {"vendor": 2 * seconds}

    executor.baselines = baselines
    executor.seconds = lambda recipe, problem: 1e-4 * (1 if recipe.launch.pdl else WITHOUT_PDL)

    def invoke(module, *args):
        outcome = CliRunner().invoke(module.main, args, catch_exceptions=False)
        tables = []
        for block in outcome.stdout.split("\n\n"):
            if lines := [line[2:-2].split(" | ") for line in block.splitlines() if line.startswith("|")]:
                tables.append([dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]])
        saved = json.loads(Path("out.json").read_text()) if Path("out.json").exists() else outcome.stdout
        return outcome.exit_code, tables, saved

    return invoke


def column(table, *headings):
    return [tuple(row[heading] for heading in headings) for row in table]


def test_every_standard_set_reports_each_of_its_shapes(run, executor):
    status, (shapes, sets, promise), saved = run(gemms, "--top", "1", "--json", "out.json")
    assert (status, executor.rounds, saved["card"]) == (0, {31}, "Pretend")
    wanted = [(name, list(shape)) for name, own in suite.SETS.items() for shape in own.shapes]
    assert [(row["set"], row["shape"]) for row in saved["results"]] == wanted
    assert len(shapes) == len(wanted)
    summary = {row["Set"]: (row["Ratio"], row["Without PDL"], row["Floor"], row["Reached"]) for row in sets}
    assert list(summary) == list(suite.SETS)
    assert summary["decode"] == ("2.000", "1.600", "1.08, none under 0.98", "goal")
    assert summary["gelu-erf"][0] == "3.000"
    assert all(("builder" in row["Winner"]) == row["Set"].startswith("builder") for row in shapes)
    assert list(promise[0].values()) == ["1.000", "at most 1.03", "floor"]


def test_a_published_winner_is_the_one_that_a_sweep_gives(run, cli, executor):
    executor.seconds = true_seconds
    (result,) = run(gemms, "odd", "--json", "out.json")[2]["results"]
    assert cli("sweep", "--shape", "1024x50257x768", "-o", "swept")[0] == 0
    recipe = cutgen.load("swept/1024x50257x768").artifact.recipe
    assert result["winner"] == describe(speed_options(recipe))
    assert result["seconds"] == true_seconds(recipe, recipe.problem) == min(t["seconds"] for t in result["trials"])
    assert len(result["trials"]) == 16


def test_a_kernel_that_fails_verification_is_never_published(run, executor):
    def fail_once(stage, recipe):
        if stage == "verification":
            executor.fail = lambda *_: None
            raise WrongResult("planted")

    first = run(gemms, "odd", "--json", "out.json")[2]["results"][0]
    executor.fail = fail_once
    second = run(gemms, "odd", "--json", "out.json")[2]["results"][0]
    assert second["winner"] != first["winner"]
    assert [trial["message"] for trial in second["trials"] if trial["failure"]] == ["planted"]


def test_one_slow_shape_misses_the_floor(run, executor):
    executor.baselines = lambda recipe, seconds, _: {"vendor": seconds * (0.9 if recipe.problem["m"] == 16 else 2)}
    status, (_, losses, sets), _ = run(gemms, "swiglu", "--top", "1")
    assert column(losses, "Shape", "The baseline's kernels") == [("16x28672x4096", "vendor's kernel")]
    assert (status, column(sets, "Ratio", "Lowest", "Reached")) == (1, [("1.533", "0.900", "NEITHER")])


def test_decode_must_be_nearly_as_fast_without_the_promise(run, executor):
    executor.seconds = lambda recipe, problem: 1e-4 if recipe.spec.constant_b else 1.04e-4
    status, (_, sets, promise), _ = run(gemms, "decode", "decode-unpromised", "--top", "1")
    assert (status, column(sets, "Reached")) == (1, [("goal",), ("goal",)])
    assert list(promise[0].values()) == ["1.040", "at most 1.03", "NEITHER"]


def test_a_missing_baseline_is_the_machines_lack(run, executor):
    executor.baselines = lambda *_: {}
    assert run(gemms, "odd", "--top", "1")[0] == cutgen.MachineLacks.exit_status


@pytest.mark.parametrize("module", [gemms, int4, sparse, experts, attention, norms, mlp])
def test_compile_only_times_nothing(run, executor, module):
    status, tables, _ = run(module, *(["odd"] if module is gemms else []), "--top", "1", "--compile-only")
    assert (status, tables, executor.log, bool(executor.built)) == (0, [], [], True)


def test_compile_only_fails_if_a_kernel_does(run, executor):
    def fail(stage, recipe):
        if executor.built:
            raise CompileFailed("planted")

    executor.fail = fail
    assert (run(gemms, "odd", "--compile-only")[0], bool(executor.built)) == (1, True)


def test_untuned_sets_time_only_what_shape_picks(run):
    status, (_, sets), saved = run(untuned, "middle", "fp8-middle", "--seed", "7", "--json", "out.json")
    assert (status, column(sets, "Set", "Ratio")) == (0, [("middle", "2.000"), ("fp8-middle", "3.000")])
    drawn = untuned.sets_of(7)
    assert [tuple(row["shape"]) for row in saved["results"]] == [*drawn["middle"].shapes, *drawn["fp8-middle"].shapes]
    for row in saved["results"]:
        picked = cutgen.check(shape=row["shape"], **drawn[row["set"]].options).accepted()
        assert (row["winner"], len(row["trials"])) == (describe(speed_options(picked)), 1)


def test_each_seed_draws_its_own_shapes_within_the_band():
    first, again, other = (untuned.sets_of(seed)["middle"].shapes for seed in (1, 1, 2))
    assert first == again != other
    assert len({shape[1:] for shape in first}) == 16
    assert all(33 <= m <= 512 for m, _, _ in first)


def test_int4(run, executor):
    status, (shapes, sets), saved = run(int4, "--top", "2", "--group-size", "64", "--zero-b", "--json", "out.json")
    assert (status, saved["results"][0]["spec"]["traits"]["group_size"]) == (0, 64)
    assert column(shapes, "Against int4pack") == [("3.00",)] * 12 + [("",)] * 4
    assert column(sets, "Set", "Ratio", "Floor", "Reached") == [
        ("decode", "2.000", "1.80", "floor"),
        ("middle", "2.000", "", ""),
        ("prefill", "2.000", "", ""),
    ]


def test_sparse(run):
    status, (shapes, sets), _ = run(sparse, "--top", "2")
    assert (status, column(shapes, "Against cusparselt", "Against dense")) == (0, [("2.00", "4.00")] * 12)
    assert column(sets, "Set", "Ratio", "Without PDL")[:2] == [
        ("large, against cuSPARSELt", "2.000", "1.600"),
        ("decode, against dense", "4.000", "3.200"),
    ]


def test_experts(run):
    status, (_, table), _ = run(experts, "--top", "2")
    assert (status, column(table, "Ratio", "Reached")) == (0, [("2.000", "goal")] * 4 + [("2.000", "")] * 4)
    (result,) = json.loads(run(experts, "layer-16", "--json")[2])["results"]
    assert (result["ratio"], result["floor_and_goal"], result["problem"]["top_k"]) == (2, [1.15, 1.5], 8)


def test_attention(run, executor):
    executor.baselines = lambda recipe, seconds, forms: {"tuned": 1.2 * seconds} if forms else {"vendor": 2 * seconds}
    status, (prefill, scores, decode, latent), saved = run(attention, "--top", "2", "--json", "out.json")
    assert column(prefill, "Ratio", "Reaches") == [
        ("2.00", "goal" if entry.targets else "") for entry in attention.SETS["prefill"]
    ]
    assert column(scores, "Fastest baseline", "Ratio", "Reaches") == [("tuned", "1.20", "floor")]
    many = saved["results"][-len(decode) - len(latent)]
    assert many["share_of_ceiling"] == pytest.approx(max(many["tflops"] / 800, many["bytes"] / 1e-4 / 3e12))
    assert (status, many["reaches"]) == (1, "NEITHER")  # the simulation moves one head's bytes


def test_norms(run):
    status, (works, sizes), _ = run(norms)
    assert (status, column(works, "Shape")) == (0, [("16x4096",), ("16384x4096",)] * len(norms.WORKS))
    assert column(sizes, "Set", "Ratio", "Floor") == [("decode", "2.000", "1.05"), ("prefill", "2.000", "0.98")]


def test_the_mlp_block_gets_three_tuned_kernels_at_each_m(run, monkeypatch):
    given = {}

    def time_blocks(kernels):  # the block itself runs in PyTorch, which cannot use the simulation
        given.update(kernels)
        return {m: {"cutgen": 1e-4, "without PDL": 2e-4, "block scales": 1.1e-4, "row scales": 1e-4} for m in kernels}

    monkeypatch.setattr(mlp, "time_blocks", time_blocks)
    status, (_, summary), _ = run(mlp, "--top", "2")
    assert (status, column(summary, "Ratio", "Reached")) == (0, [("1.100", "floor")])
    for m in mlp.TOKENS:
        assert [(kernel.spec.family, kernel.problem["m"], kernel.problem["n"]) for kernel in given[m]] == [
            ("norm", m, 4096),
            ("gemm", m, 28672),
            ("gemm", m, 4096),
        ]


def test_ranking_finds_a_perfect_cost_model_perfect(run, executor, monkeypatch):
    monkeypatch.setattr(tuning, "RANKED_SHAPES", ((16, 4096, 4096),))
    executor.seconds = lambda recipe, problem: cutgen.families.family("gemm").seconds(recipe, problem)
    status, (_, summary), _ = run(tuning, "ranking")
    assert (status, column(summary, "First 16", "Reached")) == (0, [("1.000", "goal")])
