"""Times Llama-8B's MLP block in FP8, as one norm and two GEMMs, against torch._scaled_mm with compiled kernels."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import click

import cutgen
from benchmarks.autotuned import ROUNDS, open_sweeps
from benchmarks.command import benchmark, save, sweep_flags
from benchmarks.tables import Target, header, row
from cutgen.families.baselines import static_compiler
from cutgen.gpu.bench import alternate, replay_on
from cutgen.gpu.device import Stream
from cutgen.gpu.kernel import find_device_for

HIDDEN, INNER, EPS = 4096, 14336, 1e-5
TOKENS = (16, 4096)
TARGET = Target(1.08, 1.35)
COPIES = 3  # of the weights, which are 176 MB
E4M3_MAX, CHECKED_ROWS = 448, 16
LEAST_COSINE = 0.995  # with the block in fp32; FP8 activations cost the rest

_BLOCKS: dict[str, Any] = {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128", "constant_b": True}
SWEEPS = {
    "norm": {"family": "norm", "shape": [(m, HIDDEN) for m in TOKENS], "norm": "rms", "scale_out": "1x128"},
    "up": {"shape": [(m, 2 * INNER, HIDDEN) for m in TOKENS], "activation": "swiglu", "scale_out": "1x128", **_BLOCKS},
    "down": {"shape": [(m, HIDDEN, INNER) for m in TOKENS], "epilogue": "acc + residual", **_BLOCKS},
}

Block = Callable[[Any, dict[str, Any]], Any]


def _ours(kernels: Sequence[cutgen.Kernel], x: Any, w: dict[str, Any]) -> Any:
    norm, up, down = kernels
    normed, scales = norm(x, norm_weight=w["norm"], eps=EPS)
    inner, scales = up(normed, w["up"].T, a_scale=scales, b_scale=w["up_blocks"].T)
    return down(inner, w["down"].T, a_scale=scales, b_scale=w["down_blocks"].T, residual=x)


def _baseline(torch: ModuleType, kind: str) -> Block:
    """Returns the block in PyTorch, with the same block scales as ours or with scales for rows and columns."""

    def quantised(values: Any) -> tuple[Any, Any]:
        groups = values.unflatten(-1, (-1, 128 if kind == "blocks" else values.shape[-1]))
        scales = groups.abs().amax(-1).clamp(min=1e-10) / E4M3_MAX
        stored = (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
        return stored, scales.T.contiguous().T if kind == "blocks" else scales

    def normed(x: Any, weight: Any) -> tuple[Any, Any]:
        x = x.float()
        return quantised(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * weight)

    def gated(both: Any) -> tuple[Any, Any]:
        return quantised(torch.nn.functional.silu(both[:, :INNER].float()) * both[:, INNER:].float())

    first, second = map(static_compiler(torch), (normed, gated))

    def product(activations: tuple[Any, Any], w: dict[str, Any], name: str) -> Any:
        stored, scales = activations
        return torch._scaled_mm(stored, w[name].T, scales, w[f"{name}_{kind}"].T, out_dtype=torch.bfloat16)

    return lambda x, w: product(second(product(first(x, w["norm"]), w, "up")), w, "down").add_(x)


def _weights(torch: ModuleType) -> dict[str, Any]:
    """Returns weights whose scales are shared by 128 rows, so that both kinds of scale describe them."""
    weights = {"norm": (1 + torch.randn(HIDDEN, device="cuda") / 8).bfloat16()}
    for name, (n, k) in {"up": (2 * INNER, HIDDEN), "down": (HIDDEN, INNER)}.items():
        scales = (0.5 + torch.rand(n // 128, 1, device="cuda")) / 64 / k**0.5
        weights[name] = (64 * torch.randn(n, k, device="cuda")).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
        weights[f"{name}_blocks"] = scales.expand(-1, k // 128).contiguous()
        weights[f"{name}_rows"] = scales.repeat_interleave(128, 0)
    return weights


def _added_in_fp32(torch: ModuleType, x: Any, w: dict[str, Any]) -> Any:
    normed = torch.nn.functional.rms_norm(x.float(), (HIDDEN,), w["norm"].float(), EPS)
    gate, up = (normed @ (w["up"].float() * w["up_rows"]).T).chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up) @ (w["down"].float() * w["down_rows"]).T


def _time_block(
    torch: ModuleType, stream: Stream, m: int, best: Sequence[cutgen.Kernel], weights: Sequence[dict[str, Any]]
) -> dict[str, float]:
    x, passes = torch.randn(m, HIDDEN, device="cuda").bfloat16(), COPIES * (1 if m > 256 else 8)
    wanted = _added_in_fp32(torch, x[-CHECKED_ROWS:], weights[0]).flatten()

    def captured(block: Block) -> Callable[[], object]:
        added = block(x, weights[0])[-CHECKED_ROWS:].float() - x[-CHECKED_ROWS:]
        if not (cosine := float(torch.cosine_similarity(added.flatten(), wanted, 0))) >= LEAST_COSINE:
            raise cutgen.WrongResult(f"at M = {m}, a block's cosine similarity with fp32 is {cosine:.4f}.")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for i in range(passes):
                block(x, weights[i % COPIES])
        return partial(replay_on, torch, torch.cuda.ExternalStream(stream.handle), graph)

    blocks: dict[str, Block] = {
        "cutgen": partial(_ours, best),
        "without PDL": partial(_ours, [kernel.with_options(pdl=False) for kernel in best]),
        "block scales": _baseline(torch, "blocks"),
        "row scales": _baseline(torch, "rows"),
    }
    times = alternate(stream, {name: captured(block) for name, block in blocks.items()}, ROUNDS)
    return {name: seconds / passes for name, seconds in times.items()}


def time_blocks(kernels: Mapping[int, Sequence[cutgen.Kernel]]) -> dict[int, dict[str, float]]:
    """Returns the seconds of each form of the block at each M, given the norm, up and down kernels for that M."""
    device = find_device_for("sm_90a")
    import torch

    with device.current(), torch.cuda.device(device.ordinal), torch.no_grad(), Stream() as stream:
        torch.manual_seed(0)
        weights = [_weights(torch) for _ in range(COPIES)]
        return {m: _time_block(torch, stream, m, own, weights) for m, own in kernels.items()}


@benchmark
@sweep_flags
def main(top: int | None, compile_only: bool, json_path: Path | None) -> bool:
    """Time the block at decode and prefill sizes."""
    with open_sweeps({name: {"arch": "sm_90a", **own} for name, own in SWEEPS.items()}, top, compile_only) as sweeps:
        kernels = [[cutgen.Kernel(winner.artifact) for winner in sweeps.winners(name)] for name in SWEEPS]
    click.echo(sweeps.card)
    header("M", "cutgen, us", "Without PDL", "PyTorch, us", "With row scales", "Ratio")
    results, ratios = time_blocks({m: own for m, *own in zip(TOKENS, *kernels, strict=True)}), []
    for m, times in results.items():
        ratios.append(times["block scales"] / times["cutgen"])
        row(m, *(f"{time * 1e6:.1f}" for time in times.values()), f"{ratios[-1]:.3f}")
    save(json_path, card=sweeps.card, results=results)
    header("Ratio", "Floor", "Goal", "Reached")
    row(f"{statistics.geometric_mean(ratios):.3f}", *(cells := TARGET.cells(*ratios)))
    return "NEITHER" not in cells


if __name__ == "__main__":
    main()
