"""Measures how long tuning takes, its speed between the sizes that it tried, and how well the cost model ranks."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

import cutgen
from benchmarks.autotuned import ROUNDS
from benchmarks.command import benchmark, save
from benchmarks.tables import Target, header, reached, row
from cutgen.core.options import show
from cutgen.core.spec import Problem
from cutgen.families.pipeline import core_count
from cutgen.gpu import trials
from cutgen.gpu.kernel import find_device_for
from cutgen.gpu.worker import Worker
from cutgen.store.results import Results
from cutgen.tune import setup, sweep
from cutgen.tune.autotuner import Autotuner
from cutgen.tune.record import point_of, results_of, speed_options
from cutgen.tune.report.analysis import describe
from cutgen.tune.runner import kernel_of

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "torch_dtype": "bfloat16",
}
# Each model's config, and the flags of its tune. Llama's tuned folder is what `benchmarks.exports` measures.
MODELS: dict[str, tuple[dict[str, object], list[str]]] = {
    "qwen2.5-7b": (QWEN_7B, []),
    "llama-3.1-8b": (LLAMA_8B, ["--constant-b"]),
}
# `benchmarks.step` tunes the step's other operations.
ONLY_LAYERS = [f"--layer={name}" for name in ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head")]
TUNE_SECONDS, HELD_OUT_TARGET = (150, 60), Target(1.08, 1.15, 0.97)  # each a floor and a goal
HELD_OUT = (3, 12, 27, 53, 100, 200, 420, 900, 2900, 7000)
RANKED_SHAPES = (
    *((1, 6144, 4096), (16, 4096, 14336), (64, 4096, 4096)),
    *((256, 6144, 4096), (1024, 4096, 14336), (4096, 4096, 4096)),
)
CACHES = ("CUTGEN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def time_tune(folder: Path, name: str) -> bool:
    """Times the whole command, with nothing in cutgen's cache or PyTorch's."""
    model, (config, flags) = folder / name, MODELS[name]
    if model.exists():
        raise cutgen.Refused(f"{model} exists, so the run would not be cold. Choose another -o.")
    model.mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(config))
    caches = {name: str(model.absolute() / name) for name in CACHES}
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "cutgen", "tune", model, *flags, *ONLY_LAYERS, "-o", folder / "tuned"],
        env=os.environ | caches | {"CUTGEN_NO_COMPILE": "0"},
        stdout=sys.stderr,
        check=True,
    )
    seconds, results = time.perf_counter() - started, Results.open(folder / "tuned")
    click.echo(results.card)
    header("Cores", "Seconds", "Trials", "Kernels kept", "Floor", "Goal", "Reached")
    verdict = reached(-seconds, *(-limit for limit in TUNE_SECONDS))
    row(core_count(), f"{seconds:.0f}", len(results.trials), results.kernels, *TUNE_SECONDS, verdict)
    return verdict != "NEITHER"


def try_held_out(folder: Path) -> bool:
    """Times the tuned folder's own choice at each M. cuBLAS adds a residual in place, where that is faster."""
    tried = {trial.m for trial in Results.open(folder / "tuned").trials}
    if seen := tried.intersection(HELD_OUT):
        raise cutgen.Refused(f"the tune tried M = {sorted(seen)}, so they are not held out.")
    device, ratios, records = find_device_for("sm_90a"), [], []
    click.echo(device.name)
    header("Layer", *map(str, HELD_OUT))
    with Worker() as worker:
        for name, layer in cutgen.Tuned.load(folder / "tuned").items():
            for m in HELD_OUT:
                artifact, problem = layer.kernel_for(m).artifact, Problem.gemm(m, layer.n, layer.k)
                timed = worker.call(trials.retime, device.ordinal, [artifact], problem, ROUNDS, True)
                if not timed["baselines"]:
                    raise cutgen.MachineLacks(timed["why_no_baseline"])
                ratios.append(min(timed["baselines"].values()) / timed["seconds"][0])
                records.append({"layer": name, "m": m, "options": speed_options(artifact.recipe), **timed})
            row(name, *(f"{ratio:.2f}" for ratio in ratios[-len(HELD_OUT) :]))
            save(folder / "held-out.json", results=records)
    header("Ratio", "Lowest", "Floor", "Goal", "Reached")
    row(f"{statistics.geometric_mean(ratios):.3f}", f"{min(ratios):.3f}", *(cells := HELD_OUT_TARGET.cells(*ratios)))
    return "NEITHER" not in cells


def rank(folder: Path, compile_only: bool = False) -> bool:
    """Sets the winner of the first candidates, and the pick of `--shape` alone, beside the winner of all."""
    space = sweep.search_space({"shape": RANKED_SHAPES, "constant_b": True}, everything=True)
    settings = setup.Settings(folder / "exhaustive")
    defaults = [cutgen.check(shape=shape, constant_b=True).accepted() for shape in RANKED_SHAPES]
    if compile_only:
        setup.compile_only(settings, space.recipes + defaults)
        return True
    with setup.open_runner(settings, space.recipes) as runner:
        autotuner, winners = Autotuner(runner, baseline=False), []
        for count in (sweep.DEFAULT_TOP, None):
            autotuner.first_pass(recipe for own in space.candidates.values() for recipe in own[:count])
            autotuner.retime(space.candidates)
            winners.append([winner for task in space.candidates if (winner := autotuner.winner(task))])
        autotuner.first_pass(defaults)
        groups = list(zip(winners[1], winners[0], defaults, strict=True))
        passed = autotuner.verify(recipe for group in groups for recipe in group)
        if not passed or not (timed := autotuner.compare([*dict.fromkeys(group)] for group in groups)):
            raise cutgen.KernelFailed("a winner failed. Run this again, and the next takes its place.")
        click.echo(runner.gpus.card.name)
        header("Shape", "Kernels", "Trials", "Winner", "us", f"First {sweep.DEFAULT_TOP}", "`--shape` alone")
        shares, points, layers = [], [], {}
        for shape, (task, own), group in zip(RANKED_SHAPES, space.candidates.items(), groups, strict=True):
            distinct = tuple(dict.fromkeys(group))
            times = dict(zip(distinct, timed[distinct]["seconds"], strict=True))
            shares.append([min(times.values()) / times[recipe] for recipe in group[1:]])
            ran = [recipe for recipe in own if recipe in autotuner.trials]
            best = describe(speed_options(group[0])), f"{times[group[0]] * 1e6:.1f}"
            row(show(shape), len(set(map(kernel_of, ran))), len(ran), *best, *(f"{share:.3f}" for share in shares[-1]))
            layers[task] = show(shape[1:])
            points.append(point_of(layers[task], 1, group[0], timed[distinct]))
        failures = sum(bool(trial.failure) for trial in autotuner.trials.values())
        results_of("exhaustive", autotuner, settings, points, layers, len(points), {}, []).save(settings.folder)
    first, default = (statistics.geometric_mean(column) for column in zip(*shares, strict=True))
    header(f"First {sweep.DEFAULT_TOP}", "`--shape` alone", "Failed trials", "Floor", "Goal", "Reached")
    row(f"{first:.3f}", f"{default:.3f}", failures, "0.95", "0.99", verdict := reached(first, 0.95, 0.99))
    return verdict != "NEITHER"


@benchmark
@click.argument("parts", nargs=-1, type=click.Choice(["tune", "held-out", "ranking"]))
@click.option("-o", "folder", type=click.Path(path_type=Path), default="generated/benchmark", help="For the runs.")
@click.option("--model", type=click.Choice(list(MODELS)), default="qwen2.5-7b", show_default=True, help="For `tune`.")
@click.option("--compile-only", is_flag=True, help="Fill the cache for `ranking`, and stop; needs no GPU.")
def main(parts: tuple[str, ...], folder: Path, model: str, compile_only: bool) -> bool:
    """Run PARTS, by default all. `held-out` reads what `tune` wrote."""
    runs: dict[str, Callable[[Path], bool]] = {
        "tune": partial(time_tune, name=model),
        "held-out": try_held_out,
        "ranking": rank,
    }
    met = [rank(folder, compile_only)] if compile_only else [runs[part](folder) for part in parts or runs]
    return all(met)


if __name__ == "__main__":
    main()
