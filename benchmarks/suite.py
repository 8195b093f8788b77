"""The standard shapes, the kernels that race on each, and the speed that each set must reach."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, int, int]
Options = dict[str, Any]

LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
LLAMA_70B_TP8 = ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584))
CUBES = ((4096, 4096, 4096), (8192, 8192, 8192))
GELU = ((4096, 3072, 768), (16384, 4096, 1024))
VOCABULARY = (1024, 50257, 768)

# At small M, where the winner varies most, a sweep's first candidates join those listed here.
SWEPT, SWEPT_UP_TO_M = 16, 256


def _rows(counts: Sequence[int], weights: Sequence[tuple[int, int]]) -> list[Shape]:
    return [(m, n, k) for m in counts for n, k in weights]


@dataclass(frozen=True)
class Set:
    """`floor` and `goal` are for the geometric mean of the ratios, and `least` is for each one."""

    shapes: Sequence[Shape]
    floor: float
    goal: float
    least: float = 0.0
    options: Options = field(default_factory=dict)
    baseline: Options | None = None  # what the baseline computes, if not the same
    mainloop: str = "cute"


_TANH = {"bias": True, "activation": "gelu_tanh"}
_WEIGHTS = {"constant_b": True}
_ROWS = {"dtype": "e4m3", "scale_a": "row", "scale_b": "col", **_WEIGHTS}
_BLOCKS = {**_ROWS, "scale_a": "1x128", "scale_b": "128x128"}
_FAST = {**_ROWS, "accumulate": "fast"}

SETS = {
    "large": Set([*CUBES, *_rows((1024, 4096), LLAMA_8B)], 0.99, 1.05),
    "middle": Set(_rows((64, 256), LLAMA_8B), 1.02, 1.15, 0.93, _WEIGHTS),
    "decode": Set(_rows((1, 16), LLAMA_8B + LLAMA_70B_TP8), 1.08, 1.25, 0.98, _WEIGHTS),
    "decode-unpromised": Set(_rows((1, 16), LLAMA_8B + LLAMA_70B_TP8), 1.08 / 1.03, 1.25, 0.98 / 1.03),
    "swiglu": Set(_rows((16, 256, 4096), LLAMA_8B[2:3]), 1.04, 1.15, 1.00, {"activation": "swiglu", **_WEIGHTS}),
    "gelu-tanh": Set(GELU, 1.15, 1.25, 1.08, _TANH),
    "gelu-erf": Set(GELU, 1.05, 1.25, options={"bias": True, "activation": "gelu"}, baseline=_TANH),
    "fp8-decode": Set(_rows((16,), LLAMA_8B), 1.08, 1.30, options=_ROWS),
    "fp8-fast-decode": Set(_rows((16,), LLAMA_8B), 1.08, 1.30, options=_FAST),
    "fp8": Set(_rows((4096,), LLAMA_8B), 0.98, 1.15, options=_ROWS),
    "fp8-fast": Set(_rows((4096,), LLAMA_8B), 0.98, 1.15, options=_FAST),
    "fp8-blocks": Set(_rows((4096,), LLAMA_8B), 0.98, 1.15, options=_BLOCKS),
    "int8": Set(_rows((64, 4096), LLAMA_8B), 1.10, 1.40, options={**_ROWS, "dtype": "int8"}),
    "odd": Set([VOCABULARY], 0.60, 1.00),
    "builder-large": Set(CUBES, 0.98, 1.02, 0.98, mainloop="builder"),
    "builder-gelu-small": Set(GELU[:1], 1.15, 1.25, options=_TANH, mainloop="builder"),
    "builder-gelu-large": Set(GELU[1:], 1.08, 1.25, options=_TANH, mainloop="builder"),
    "builder-odd": Set([VOCABULARY], 0.60, 1.00, mainloop="builder"),
    "mma-sync": Set(CUBES[:1], 0.45, 0.62, options={"arch": "sm_80"}),
}


def _tiled(*kernels: str) -> list[Options]:
    return [dict(zip(("tile", "schedule", "cluster"), kernel.split(), strict=True), swap=False) for kernel in kernels]


def _swapped(tiles: Sequence[str], splits: Sequence[int]) -> list[Options]:
    return [{"tile": tile, "swap": True, "split_k": split} for tile in tiles for split in splits]


def _orders(kernels: list[Options]) -> list[Options]:
    return kernels + [kernel | {"raster": raster, "swizzle": 8} for kernel in kernels for raster in "mn"]


def _for_bytes(chosen: Set, m: int) -> list[Options]:
    if m <= SWEPT_UP_TO_M:
        return _swapped([f"{rows}x{m}x{depth}" for rows in (64, 128) for depth in (128, 256)], (1, 2, 3, 4))
    wide = ["128x256x128 cooperative 2x1", "256x128x128 cooperative 1x2"]
    if chosen.options["dtype"] == "int8" or "accumulate" in chosen.options:
        return _orders(_tiled(wide[0], "128x128x128 pingpong 2x1", "128x176x128 pingpong 2x1"))
    return _orders(_tiled(*wide, "128x192x128 cooperative 2x1"))


def candidates(chosen: Set, shape: Shape) -> list[Options]:
    """Configurations to race. For the cute mainloop, the first is what `--shape` alone picks."""
    m, n, _ = shape
    if "arch" in chosen.options:
        tiles = ("128x256x32", 4), ("128x256x32", 6), ("256x128x32", 4), ("256x128x64", 3), ("128x128x64", 3)
        return [{}, *({"tile": tile, "warp_tile": f"64x64x{tile[-2:]}", "stages": stages} for tile, stages in tiles)]
    if "dtype" in chosen.options:
        return [{}, *_for_bytes(chosen, m)]
    fused = "bias" in chosen.options
    if chosen.mainloop == "builder":
        wide = _tiled("128x256x64 cooperative 2x1", "256x128x64 cooperative 1x2")
        if not fused:
            return _orders(wide)
        clusters = ("2x1", "1x2", "1x1")
        return _orders(_tiled(*(f"128x{width}x64 pingpong {cluster}" for width in (192, 128) for cluster in clusters)))
    splits = [split for split in (1, 2, 3, 4, 5, 6, 8) if split <= 2 or n // 64 * split <= 200]
    if m <= 16:
        tokens = max(m, 8)
        found = _swapped([f"{rows}x{tokens}x{depth}" for rows in (64, 128) for depth in (64, 128, 256)], splits)
    elif m <= 64:
        found = _swapped(("64x64x64", "64x64x128", "128x64x64", "128x64x128"), splits)
    elif m <= 256:
        found = _swapped(("128x128x64", "128x256x64", "64x128x64"), (1, 2, 3)) + _tiled(
            *(f"128x{width}x64 cooperative {cluster}" for width in (64, 96) for cluster in ("2x1", "1x2")),
            *("128x64x128 cooperative 2x1", "64x192x64 pingpong 2x1", "128x224x64 cooperative 2x1"),
            *("64x128x64 pingpong 2x1", "128x112x64 pingpong 2x1", "256x112x64 cooperative 1x2"),
        )
    elif fused:
        found = _orders(_tiled("128x128x64 pingpong 2x1", "128x192x64 pingpong 2x1"))
    else:
        found = _orders(_tiled("128x256x64 cooperative 2x1")) + _tiled(
            *("256x128x64 cooperative 1x2", "256x192x64 cooperative 1x2"),
            *("128x224x64 cooperative 2x1", "128x192x64 pingpong 2x1"),
        )
    return [{}, *found]
