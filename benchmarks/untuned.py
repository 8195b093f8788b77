"""Times the kernel that `--shape` picks, with no sweep, on drawn shapes and against the fastest peer."""

from typing import Any

import click

from benchmarks.autotuned import UNSWEPT, summarise, time_sets
from benchmarks.baselines import deep_gemm, humming
from benchmarks.command import benchmark, compile_only_flag, json_flag
from benchmarks.drawn import BANDS, draw
from benchmarks.suite import BLOCK_SCALES, Set, shapes_of
from benchmarks.tables import Target

REPORTED_SEED = 100  # the cost model was fitted to the shapes of seeds below 20
_BEFORE_A_RESIDUAL = ("o_proj", "down_proj")
_QUANTISED = ("qkv_proj", "gate_up_proj", *_BEFORE_A_RESIDUAL)


def sets_of(seed: int) -> dict[str, Set]:
    residual, int4 = {"epilogue": "acc + residual"}, {"b_dtype": "int4", "group_size": 128, "constant_b": True}
    return {
        "decode": Set(draw(seed, BANDS["decode"]), Target(1.13, 1.25, 0.98), {"constant_b": True}),
        "decode-unpromised": Set(draw(seed, BANDS["decode"])),
        "middle": Set(draw(seed, BANDS["middle"]), Target(1.03, 1.12, 0.95)),
        "large": Set(draw(seed, BANDS["large"]), Target(1.00, 1.05, 0.96)),
        "residual": Set(draw(seed, (256, 8192), _BEFORE_A_RESIDUAL), Target(1.00, 1.05, 0.95), residual),
        "fp8-middle": Set(draw(seed, (128, 512), _QUANTISED), Target(1.03, 1.10, 0.95), BLOCK_SCALES, "", deep_gemm),
        "fp8-large": Set(draw(seed, (4096, 4096), _QUANTISED), Target(1.00, 1.05), BLOCK_SCALES, "", deep_gemm),
        "int4-decode": Set(shapes_of((1, 16)), Target(1.51, 1.70), int4, "", humming),
        "int4-middle": Set(shapes_of((128, 512)), Target(1.16, 1.30), int4, "", humming),
    }


@benchmark
@click.argument("sets", nargs=-1, type=click.Choice(list(sets_of(REPORTED_SEED))))
@click.option("--seed", type=int, default=REPORTED_SEED, show_default=True, help="Draws the shapes.")
@compile_only_flag
@json_flag
def main(sets: tuple[str, ...], seed: int, **flags: Any) -> bool:
    """Time untuned kernels on SETS, by default all. The fp8 sets need DeepGEMM, and the int4 sets need Humming."""
    drawn = sets_of(seed)
    chosen = {name: drawn[name] for name in sets or drawn}
    return summarise(chosen, time_sets(chosen, UNSWEPT, **flags))


if __name__ == "__main__":
    main()
