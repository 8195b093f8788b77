"""Llama-8B's MLP block in FP8: one norm launch and two GEMMs, against torch._scaled_mm with compiled kernels."""

import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

import cutgen
from benchmarks.command import compile_only_flag, json_flag, save
from benchmarks.race import FINAL_ROUNDS
from benchmarks.tables import exit_on_error, header, reached, row
from cutgen.families.baselines import static_compiler
from cutgen.gpu.bench import alternate, replay_on
from cutgen.gpu.device import Stream
from cutgen.gpu.kernel import find_device_for

HIDDEN, INNER, EPS = 4096, 14336, 1e-5
TOKENS = (16, 4096)
FLOOR, GOAL = 1.08, 1.35
COPIES = 3  # of the weights, which are 176 MB
LEAST_COSINE = 0.995  # with the block in fp32; FP8 activations cost the rest

_BLOCKS: dict[str, Any] = {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128", "constant_b": True}
_UP = {"activation": "swiglu", "scale_out": "1x128", **_BLOCKS}
_DOWN = {"epilogue": "acc + residual", **_BLOCKS}

Block = Callable[[Any, dict[str, Any]], Any]


def _kernels(m: int, is_up: bool) -> list[cutgen.Kernel]:
    """The candidates for one GEMM, starting with the one that --shape picks."""
    tried: list[dict[str, Any]]
    if m > 256:
        tiles = [("128x256x128", "2x1"), *[("256x128x128", "1x2")] * (not is_up)]
        orders = [{}, {"raster": "m", "swizzle": 8}, {"raster": "n", "swizzle": 8}]
        tried = [{"tile": tile, "cluster": cluster, **order} for tile, cluster in tiles for order in orders]
    elif is_up:
        tried = [{"tile": f"256x{m}x128", "swap": True, "stages": stages} for stages in (3, 6)]
    else:
        tried = [{"tile": f"64x{m}x256", "swap": True, "split_k": split} for split in (2, 3, 4)]
    common = {"shape": (m, 2 * INNER, HIDDEN), **_UP} if is_up else {"shape": (m, HIDDEN, INNER), **_DOWN}
    return [cutgen.build(arch="sm_90a", verify=False, **common, **options) for options in [{}, *tried]]


def _ours(kernels: Sequence[cutgen.Kernel], x: Any, w: dict[str, Any]) -> Any:
    norm, up, down = kernels
    normed, scales = norm(x, norm_weight=w["norm"], eps=EPS)
    inner, scales = up(normed, w["up"].T, a_scale=scales, b_scale=w["up_blocks"].T)
    return down(inner, w["down"].T, a_scale=scales, b_scale=w["down_blocks"].T, residual=x)


def _baseline(torch: Any, kind: str) -> Block:
    """With the same block scales as ours, or with scales for rows and columns."""

    def quantised(values: Any) -> tuple[Any, Any]:
        groups = values.unflatten(-1, (-1, 128 if kind == "blocks" else values.shape[-1]))
        scales = groups.abs().amax(-1).clamp(min=1e-10) / 448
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


def _weights(torch: Any) -> dict[str, Any]:
    """Each 128 rows share a scale, so that both kinds of scale describe the same weights."""
    found = {"norm": (1 + torch.randn(HIDDEN, device="cuda") / 8).bfloat16()}
    for name, (n, k) in {"up": (2 * INNER, HIDDEN), "down": (HIDDEN, INNER)}.items():
        scales = (0.5 + torch.rand(n // 128, 1, device="cuda")) / 64 / k**0.5
        found[name] = (64 * torch.randn(n, k, device="cuda")).clamp(-448, 448).to(torch.float8_e4m3fn)
        found[f"{name}_blocks"] = scales.expand(-1, k // 128).contiguous()
        found[f"{name}_rows"] = scales.repeat_interleave(128, 0)
    return found


def _added_in_fp32(torch: Any, x: Any, w: dict[str, Any]) -> Any:
    normed = torch.nn.functional.rms_norm(x.float(), (HIDDEN,), w["norm"].float(), EPS)
    gate, up = (normed @ (w["up"].float() * w["up_rows"]).T).chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up) @ (w["down"].float() * w["down_rows"]).T


def _race(torch: Any, stream: Stream, m: int, weights: Sequence[dict[str, Any]]) -> dict[str, float]:
    x, passes = torch.randn(m, HIDDEN, device="cuda").bfloat16(), COPIES * (1 if m > 256 else 8)
    wanted = _added_in_fp32(torch, x[-16:], weights[0]).flatten()

    def captured(block: Block) -> Callable[[], object]:
        added = block(x, weights[0])[-16:].float() - x[-16:]
        if not (cosine := float(torch.cosine_similarity(added.flatten(), wanted, 0))) >= LEAST_COSINE:
            raise cutgen.WrongResult(f"at M = {m}, a block's cosine similarity with fp32 is {cosine:.4f}.")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for i in range(passes):
                block(x, weights[i % COPIES])
        return partial(replay_on, torch, torch.cuda.ExternalStream(stream.handle), graph)

    def fastest(choices: Sequence[Sequence[cutgen.Kernel]]) -> Sequence[cutgen.Kernel]:
        times = alternate(stream, {i: captured(partial(_ours, three)) for i, three in enumerate(choices)}, 9)
        return choices[min(times, key=times.__getitem__)]

    norm = cutgen.build(family="norm", arch="sm_90a", norm="rms", scale_out="1x128", shape=(m, HIDDEN), verify=False)
    ups, downs = _kernels(m, True), _kernels(m, False)
    up = fastest([(norm, up, downs[0]) for up in ups])[1]
    best = fastest([(norm, up, down) for down in downs])
    blocks: dict[str, Block] = {
        "cutgen": partial(_ours, best),
        "without PDL": partial(_ours, [kernel.with_options(pdl=False) for kernel in best]),
        "block scales": _baseline(torch, "blocks"),
        "row scales": _baseline(torch, "rows"),
    }
    times = alternate(stream, {name: captured(block) for name, block in blocks.items()}, FINAL_ROUNDS)
    return {name: seconds / passes for name, seconds in times.items()}


def _run(json_path: Path | None) -> bool:
    device = find_device_for("sm_90a")
    import torch

    click.echo(device.name)
    header("M", "cutgen, us", "Without PDL", "PyTorch, us", "With row scales", "Ratio")
    results = {}
    with device.current(), torch.cuda.device(device.ordinal), torch.no_grad(), Stream() as stream:
        torch.manual_seed(0)
        weights = [_weights(torch) for _ in range(COPIES)]
        for m in TOKENS:
            times = results[m] = _race(torch, stream, m, weights)
            row(m, *(f"{time * 1e6:.1f}" for time in times.values()), f"{times['block scales'] / times['cutgen']:.3f}")
    save(json_path, card=device.name, results=results)
    mean = statistics.geometric_mean(times["block scales"] / times["cutgen"] for times in results.values())
    header("Ratio", "Floor", "Goal", "Reached")
    row(f"{mean:.3f}", f"{FLOOR:.2f}", f"{GOAL:.2f}", reached(mean, FLOOR, GOAL))
    return mean >= FLOOR


@click.command()
@compile_only_flag
@json_flag
def main(compile_only: bool, json_path: Path | None) -> None:
    """Time the block at decode and prefill sizes. Exits with 1 if the floor is missed."""
    with exit_on_error():
        if not compile_only:
            sys.exit(not _run(json_path))
        for m in TOKENS:
            _kernels(m, True), _kernels(m, False)


if __name__ == "__main__":
    main()
