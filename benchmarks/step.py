"""Tunes each model, and times its whole step against an engine-style baseline and the card's ceiling."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click

from benchmarks.command import benchmark, compile_only_flag, json_flag, save
from benchmarks.tables import header, reached, row
from benchmarks.tuning import LLAMA_8B
from cutgen import models
from cutgen.families.pipeline import Builder
from cutgen.gpu.worker import Worker
from cutgen.pytorch.profile import Batch, Profiler, StepProfile

LLAMA_1B = LLAMA_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
QWEN_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "torch_dtype": "bfloat16",
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "swiglu_limit": 7.0,
    "vocab_size": 201088,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}  # `--quantise int4` adds zero points
EXPORT_SECONDS, EXPORT_CORES = (240, 60), 2  # a floor and a goal


class Case(NamedTuple):
    """`figure` is the field of a StepProfile that the floor and the goal are for."""

    batch: Batch
    floor: float
    goal: float
    figure: str = "ratio"

    def verdict(self, timed: StepProfile) -> str:
        sign = -1 if self.figure == "seconds" else 1
        return reached(sign * (getattr(timed, self.figure) or 0), sign * self.floor, sign * self.goal)


class Part(NamedTuple):
    config: dict[str, object]
    cases: list[Case]
    quantise: str | None = None


PARTS = {
    "decode": Part(
        LLAMA_8B,
        [Case(Batch(1, 1, 512), 1.12, 1.22), Case(Batch(16, 1, 512), 1.12, 1.22), Case(Batch(64, 1, 1024), 1.1, 1.17)],
    ),
    "prefill": Part(LLAMA_8B, [Case(Batch(1, 2048, 2048), 1.06, 1.12)]),
    "fp8": Part(LLAMA_8B, [Case(Batch(), 1.75, 2.1)], "fp8-block"),
    "int4": Part(LLAMA_8B | {"quantization_config": GPTQ}, [Case(Batch(), 2.5, 3.1)]),
    "int4-zeros": Part(LLAMA_8B, [Case(Batch(), 2.5, 3.1)], "int4"),
    "llama-1b": Part(LLAMA_1B | {"tie_word_embeddings": True}, [Case(Batch(1, 1, 128), 900e-6, 740e-6, "seconds")]),
    "qwen3-30b": Part(QWEN_30B, [Case(Batch(), 0.45, 0.7, "share_of_ceiling")]),
    "gpt-oss-20b": Part(GPT_OSS_20B, [Case(Batch(), 0.4, 0.65, "share_of_ceiling")]),
}


def _cutgen(*words: object, **environment: str) -> None:
    command = [sys.executable, "-m", "cutgen", *map(str, words)]
    subprocess.run(command, env=os.environ | environment, stdout=sys.stderr, check=True)


def _write_config(folder: Path, config: dict[str, object]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _tune(folder: Path, part: Part, *flags: str) -> None:
    sizes = ",".join(str(case.batch.sequences * case.batch.new) for case in part.cases)
    own = ["--quantise", part.quantise] if part.quantise else []
    _cutgen("tune", folder, "--m", sizes, "--arch", "sm_90a", "--no-baseline", *own, *flags, "-o", folder / "tuned")


def profile(folder: Path, quantise: str | None, is_tuned: bool, cases: Sequence[Case]) -> list[StepProfile]:
    """Runs in a GPU worker. The baseline is timed only where the figure is a ratio."""
    tuned = str(folder / "tuned") if is_tuned else None
    profiler = Profiler(models.plan(str(folder), quantise=quantise), None, tuned, Builder())
    return [profiler.profile(case.batch, baseline=case.figure == "ratio") for case in cases]


def _print(name: str, case: Case, timed: StepProfile) -> None:
    times = (f"{seconds * 1e6:.0f}" if seconds else "" for seconds in (timed.seconds, timed.baseline_seconds))
    ratio = f"{timed.ratio:.3f}" if timed.ratio else ""
    targets = (f"{own * 1e6:.0f} us" if case.figure == "seconds" else own for own in (case.floor, case.goal))
    row(name, case.batch, *times, ratio, f"{timed.share_of_ceiling:.3f}", *targets, case.verdict(timed))


def time_export() -> bool:
    """Times `cutgen export` of Llama-3.1-8B with an empty cache, and with no GPU to verify on."""
    cores = os.sched_getaffinity(0)
    with TemporaryDirectory() as scratch:
        model = _write_config(Path(scratch, "llama"), LLAMA_8B)
        os.sched_setaffinity(0, sorted(cores)[:EXPORT_CORES])
        started, cold = time.perf_counter(), {"CUTGEN_CACHE": f"{scratch}/cache", "CUDA_VISIBLE_DEVICES": ""}
        _cutgen("export", model, "--to", "c", "-o", f"{scratch}/out", **cold)
        seconds = time.perf_counter() - started
        os.sched_setaffinity(0, cores)
    header("Cold export, seconds", "Floor", "Goal", "Reached")
    row(f"{seconds:.0f}", *EXPORT_SECONDS, verdict := reached(-seconds, *(-limit for limit in EXPORT_SECONDS)))
    return verdict != "NEITHER"


@benchmark
@click.argument("parts", nargs=-1, type=click.Choice([*PARTS, "export"]))
@click.option("-o", "folder", type=click.Path(path_type=Path), default="generated/benchmark/step", help="For tunes.")
@click.option("--untuned", is_flag=True, help="Time the cost model's picks.")
@compile_only_flag
@json_flag
def main(parts: tuple[str, ...], folder: Path, untuned: bool, compile_only: bool, json_path: Path | None) -> bool:
    """Run PARTS, by default all. A tune that is already in the folder is resumed."""
    chosen, is_met, records = {name: PARTS[name] for name in parts or PARTS if name in PARTS}, True, []
    for name, part in chosen.items():
        _write_config(folder / name, part.config)
        if not untuned:
            _tune(folder / name, part, *["--compile-only"] * compile_only)
    if compile_only:
        return True
    if chosen:
        header("Part", "Batch", "us", "Baseline, us", "Ratio", "Share of the ceiling", "Floor", "Goal", "Reached")
    with Worker() as worker:
        for name, part in chosen.items():
            profiles = worker.call(profile, folder / name, part.quantise, not untuned, part.cases)
            for case, timed in zip(part.cases, profiles, strict=True):
                _print(name, case, timed)
                is_met &= case.verdict(timed) != "NEITHER"
                records.append({"part": name, **asdict(timed)})
            save(json_path, results=records)
    click.echo("".join(f"\n{card}" for card in {record["card"] for record in records}))
    return (time_export() if "export" in (parts or ["export"]) else True) and is_met


if __name__ == "__main__":
    from benchmarks.step import main as importable  # a worker finds its job by the module's name

    importable()
