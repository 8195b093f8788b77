"""Sweeps on a simulated GPU."""

import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import cutgen
from cutgen.core.errors import CompileFailed, KernelFailed, KernelHung, Refused, WrongResult
from cutgen.core.options import parse_lists
from cutgen.core.spec import Problem
from cutgen.families.gemm import GEMM
from cutgen.tune import sweep
from cutgen.tune.executors import Card, Gpu, most_common_model
from cutgen.tune.journal import Journal
from tests.simulation import opposed_seconds, true_seconds, unrelated_seconds

SHAPE = "256x4096x4096"
RUN = ("sweep", "--shape", SHAPE, "-o", "out")


def candidates(**options):
    return sweep.search_space({"shape": SHAPE, **options}).recipes


def fastest(recipes):
    return min(recipes, key=lambda recipe: true_seconds(recipe, recipe.problem))


def stages(executor):
    return Counter(stage for stage, _, _ in executor.log)


@pytest.mark.parametrize(
    ("name", "written", "values"),
    [
        ("tile", "128,256,64", [(128, 256, 64)]),
        ("tile", [128, 256, 64], [(128, 256, 64)]),
        ("tile", "128x256x64, 64 x 64 x 64", [(128, 256, 64), (64, 64, 64)]),
        ("tile", ("128,256,64", "64x64x64 128x256x64"), [(128, 256, 64), (64, 64, 64)]),
        ("tile", [[128, 256, 64], "64x64x64"], [(128, 256, 64), (64, 64, 64)]),
        ("cluster", "2,1", [(2, 1)]),
        ("cluster", "2x1;1x2", [(2, 1), (1, 2)]),
        ("stages", "3-5,auto", [3, 4, 5, None]),
        ("swap", "on,off", [True, False]),
    ],
)
def test_lists(name, written, values):
    assert parse_lists({name: written}) == {name: values}


@pytest.mark.parametrize("written", ["5-3", "3,x", ",", "", [], "0-2"])
def test_bad_lists(written):
    with pytest.raises(Refused, match="--stages cannot be"):
        parse_lists({"stages": written})


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "swiglu"}, {"layout": "rrr"}, {"dtype": "tf32"}, {"dtype": "fp16", "accumulate": "fp16"}],
)
@pytest.mark.parametrize("m", [1, 200, 3000])
def test_the_space_holds_only_what_check_accepts(options, m):
    space = GEMM.space(GEMM.make_spec(options), Problem.gemm(m, 4096, 4096), {})
    assert len(set(space.recipes)) == len(space.recipes) > 3
    for recipe in space.recipes[::17]:
        chosen = GEMM.options_of(recipe)
        verdict = cutgen.check(**chosen | {"input": None})
        assert (verdict.recipe, verdict.spills) == (recipe, False)


def test_batch_invariant_candidates_never_split_k():
    spec = GEMM.make_spec({"batch_invariant": True})
    recipes = GEMM.space(spec, Problem.gemm(16, 1024, 8192), {}).recipes
    assert {recipe.launch.split_k for recipe in recipes} == {None}
    assert "stream-k" not in {recipe.config.schedule for recipe in recipes}


def test_every_listed_combination_is_timed():
    tiles = [(128, n, 64) for n in range(64, 257, 32)]
    found = candidates(tile=tiles, swizzle="1,2,4", mainloop="cute", swap="off")
    assert {(r.config.tile, r.launch.swizzle) for r in found} == {(tile, n) for tile in tiles for n in (1, 2, 4)}


def test_dry_run_counts_and_writes_nothing(cli):
    status, found = cli(*RUN, "--exhaustive", "--dry-run", "--json")
    assert status == 0
    assert found["trials"] == found["valid"] > found["kernels"] >= 300
    assert found["pruned"]["spills"] > 0
    assert found["expected_seconds"] > cli(*RUN, "--top", "2", "--dry-run", "--json")[1]["expected_seconds"]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--tile", "128x256x64", "--stages", "7,8"], "at most 4 stages fit"),
        (["--warp-tile", "64x64x32,32x32x32"], "no warp tile"),
        (["--shape", "0x64x64"], "no work"),
        (["--budget", "soon"], "such as 90s"),
        (["--budget", "0s"], "such as 90s"),
        (["--top", "3", "--exhaustive"], "one of them"),
        (["--stages", "2-32", "--split-k", "1-128", "--swizzle", "1,2,4,8", "--raster", "m,n"], "Trim them"),
        (["--gpus", "x"], "whole numbers"),
    ],
)
def test_refusals(cli, flags, complaint):
    status, text = cli(*RUN, "--dry-run", *flags)
    assert status == 2
    assert complaint in text


def test_a_listed_value_that_never_works_is_named(cli):
    _, found = cli(*RUN, "--tile", "128x256x64", "--stages", "4,7", "--dry-run", "--json")
    assert [note[:29] for note in found["notes"]] == ["--stages 7 is in no candidate"]


def test_lists_in_cutgen_toml(cli):
    Path("cutgen.toml").write_text(
        '[defaults]\nmainloop = "cute"\n[sweeps.up]\nshape = ["4096x4096x4096", "2048x4096x4096"]\n'
        'tile = ["128x256x64", "128x128x64"]\nstages = [3, 4]\n'
        'cluster = "2x1"\nschedule = "cooperative"\nraster = "m"\nswap = false\n'
    )
    _, found = cli("sweep", "--dry-run", "--json")
    assert (found["name"], found["trials"], found["kernels"]) == ("up", 8, 4)
    assert cli("sweep", "up", "--stages", "4", "--dry-run", "--json")[1]["kernels"] == 2
    assert "Did you mean up?" in cli("sweep", "upp")[1]


def test_the_fastest_wins_and_is_verified_and_timed_again(cli, executor):
    status, result = cli(*RUN, "--json")
    assert status == 0, result
    best = fastest(candidates())
    assert cutgen.load("out/" + SHAPE).artifact.recipe == best
    assert [stage for stage, _, recipes in executor.log if best in recipes][-2:] == ["verification", "retime"]
    assert (result["trials"], result["points"][0]["seconds"]) == (16, true_seconds(best, best.problem))


def test_a_lucky_first_pass_does_not_win(cli, executor):
    best = fastest(candidates())
    lucky = max(candidates(), key=lambda recipe: true_seconds(recipe, recipe.problem))
    executor.seconds = lambda recipe, problem: (
        true_seconds(best, problem) * 0.99
        if (recipe, executor.log[-1][0]) == (lucky, "first_pass")
        else true_seconds(recipe, problem)
    )
    assert cli(*RUN)[0] == 0
    assert cutgen.load("out/" + SHAPE).artifact.recipe == best


def test_launch_choices_share_a_kernel(cli, executor):
    fixed = ["--mainloop", "cute", "--tile", "128x128x64", "--cluster", "2x1", "--schedule", "pingpong"]
    assert cli(*RUN, *fixed, "--swap", "off", "--raster", "m,n", "--swizzle", "1,2,4,8", "--pdl", "on,off")[0] == 0
    assert (len(executor.built), stages(executor)["first_pass"]) == (1, 16)


@pytest.mark.parametrize(
    ("stage", "error"),
    [("compile", CompileFailed), ("first_pass", KernelHung), ("retime", KernelFailed), ("verification", WrongResult)],
)
def test_a_failure_costs_one_trial(cli, executor, stage, error):
    best = fastest(candidates())

    def fail(now, recipe):
        if (now, recipe.config) == (stage, best.config):
            raise error("planted")

    executor.fail = fail
    for _ in range(2):  # and the journal remembers it
        status, result = cli(*RUN, "--json")
        assert status == 0, result
        assert [(trial["failure"], trial["message"]) for trial in result["failures"]] == [(error.__name__, "planted")]
        others = [recipe for recipe in candidates() if recipe.config != best.config]
        assert cutgen.load("out/" + SHAPE).artifact.recipe == fastest(others)
        executor.fail = lambda *_: None


def test_no_winner_if_nothing_verifies(cli, executor):
    def fail(stage, recipe):
        if stage == "verification":
            raise WrongResult("planted")

    executor.fail = fail
    status, text = cli(*RUN)
    assert (status, "no kernel worked at 256x4096x4096" in text, "planted" in text) == (1, True, True)
    assert not Path("out", SHAPE).exists()


def test_an_interrupted_run_resumes_and_repeats_nothing(cli, executor):
    def interrupt(stage, recipe):
        if len(executor.log) == 7:
            executor.fail = lambda *_: None
            executor.log.pop()
            raise KeyboardInterrupt

    executor.fail = lambda stage, recipe: stage == "compile" or interrupt(stage, recipe)
    assert cli(*RUN)[0] == 130
    assert cli(*RUN)[0] == 0
    assert len(set(executor.log)) == len(executor.log) > 16
    before = len(executor.log)
    assert cli(*RUN)[0] == 0
    assert len(executor.log) == before


@pytest.mark.parametrize("change", ["card", "driver", "toolchain"])
def test_other_settings_are_never_mixed_in(cli, executor, change):
    cli(*RUN)
    if change == "toolchain":
        executor.toolchain = executor.toolchain | {"id": "second"}
    else:
        executor.card = Card("Other", 132, "13.0") if change == "card" else Card("Pretend", 132, "13.1")
    executor.seconds = lambda recipe, problem: 2 * true_seconds(recipe, problem)
    best = fastest(candidates())
    assert cli(*RUN, "--json")[1]["points"][0]["seconds"] == 2 * true_seconds(best, best.problem)
    assert stages(executor)["first_pass"] == 32


def test_a_spent_budget_still_gives_a_verified_winner_and_the_next_run_goes_on(cli, executor):
    status, result = cli(*RUN, "--budget", "0.000001s", "--top", "9", "--json")
    assert (status, stages(executor)["first_pass"], stages(executor)["verification"]) == (0, 1, 1)
    assert "left 8 candidates untried" in result["summary"][-1]
    cli(*RUN, "--budget", "1h", "--top", "9")
    assert stages(executor)["first_pass"] == 9


def test_timing_overlaps_compiling_and_gpus_work_side_by_side(cli, executor):
    executor.count, last = 2, candidates()[-1].config
    together, met = threading.Barrier(2), threading.Event()

    def rendezvous(stage, recipe):
        if stage == "compile" and recipe.config == last:
            assert met.wait(20)
        if stage == "first_pass" and not met.is_set():
            together.wait(20)
            met.set()
            time.sleep(0.01)

    executor.fail = rendezvous
    assert cli(*RUN)[0] == 0
    assert {slot for _, slot, _ in executor.log} == {0, 1}


def test_only_one_model_of_card_is_used():
    cards, notices = [Card(name, 132, "13.0") for name in ("H100", "H200", "H200")], []
    chosen = most_common_model([Gpu(index, str(index), card) for index, card in enumerate(cards)], notices.append)
    assert ([gpu.ordinal for gpu in chosen], notices[0][:4]) == ([1, 2], "H100")


def test_a_folder_in_use_or_not_ours_is_refused(cli, executor):
    Path("out").mkdir()
    with Journal(Path("out/journal.sqlite"), {}):
        assert "another run is using" in cli(*RUN)[1]
    with closing(sqlite3.connect("out/journal.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    assert "newer cutgen" in cli(*RUN)[1]
    Path("out/journal.sqlite").write_text("not a database, but long enough to have a header")
    assert "is damaged" in cli(*RUN)[1]
    Path("out/results.json").write_text('{"mine": 1}')
    assert "left alone" in cli(*RUN)[1]
    assert (Path("out/results.json").read_text(), executor.log) == ('{"mine": 1}', [])


def test_a_failed_verification_bars_a_kernel_from_later_runs_with_other_launches(cli, executor):
    def fail(stage, recipe):
        if (stage, recipe.config.stages) == ("verification", 4):
            raise WrongResult("planted")

    executor.fail = fail
    executor.seconds = lambda recipe, problem: recipe.config.stages / (recipe.launch.swizzle * 1e5)
    fixed = (*RUN, "--mainloop", "cute", "--tile", "128x128x64", "--cluster", "2x1", "--schedule", "pingpong")
    assert cli(*fixed, "--stages", "4,5", "--swizzle", "1")[0] == 0
    executor.fail = lambda *_: None
    assert cli(*fixed, "--stages", "4,5", "--swizzle", "1,2")[0] == 0
    assert cutgen.load("out/" + SHAPE).config.stages == 5


def test_a_familys_own_sizes_multiply_and_stay_in_the_results(cli, executor):
    sizes = "--shape", "512x512,1024x1024", "--heads", "8,16", "--kv-heads", "4", "--top", "2"
    status, result = cli("sweep", "--family", "attention", *sizes, "-o", "out", "--json")
    assert status == 0, result
    assert (
        sorted((p["sizes"]["heads"], p["sizes"]["kv_heads"]) for p in result["points"]) == [(8, 4)] * 2 + [(16, 4)] * 2
    )
    assert len({cutgen.load(path.parent).problem for path in Path("out").glob("*/manifest.json")}) == 4
    assert cli("report", "out", "out", "--json")[1]["points"][0]["gain"] == 1
    assert "N x K 512x128, heads 16, kv_heads 4, bf16, score\n" in cli("report", "out")[1]
    assert "kv_heads" in Path("out/report.csv").read_text().splitlines()[0]
    status, text = cli("sweep", "--shape", "16x512x512", "--heads", "8,16")
    assert (status, "does not take --heads" in text) == (2, True)


@pytest.mark.parametrize("seconds", [opposed_seconds, unrelated_seconds])
def test_a_wrong_cost_model_costs_only_the_candidates_that_were_not_tried(cli, executor, seconds):
    executor.seconds, winners = seconds, []
    for flags, limits in ((), {}), (("--top", "64"), {"top": 64}), (("--exhaustive",), {"everything": True}):
        status, result = cli(*RUN, *flags, "--json")
        tried = sweep.search_space({"shape": SHAPE}, **limits).recipes
        assert (status, result["trials"]) == (0, len(tried))
        winner = cutgen.load("out/" + SHAPE).artifact.recipe
        assert ("verification", (winner,)) in [(stage, recipes) for stage, _, recipes in executor.log]
        winners.append(seconds(winner, winner.problem))
        assert winners[-1] == result["points"][0]["seconds"] == min(seconds(r, r.problem) for r in tried)
    assert winners[0] >= winners[1] > winners[2]
