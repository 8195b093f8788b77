"""Lists the standard shapes, and the speed that each set of them must reach."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.baselines import tanh_gelu
from benchmarks.tables import Target
from cutgen.gpu.bench import Baselines

Shape = tuple[int, ...]

LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
LLAMA_70B_TP8 = ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584))
CUBES = ((4096, 4096, 4096), (8192, 8192, 8192))
GELU = ((4096, 3072, 768), (16384, 4096, 1024))
VOCABULARY = (1024, 50257, 768)
PROMISE_MARGIN = 1.03  # how much longer decode may take without --constant-b


def shapes_of(rows: Sequence[int], weights: Sequence[tuple[int, int]] = LLAMA_8B) -> list[Shape]:
    return [(m, n, k) for m in rows for n, k in weights]


@dataclass(frozen=True)
class Set:
    """Describes one sweep. Its target is against the baselines whose names begin with `against`."""

    shapes: Sequence[Shape]
    target: Target | None = None
    options: dict[str, Any] = field(default_factory=dict)
    against: str = ""
    baselines: Baselines | None = None  # in place of the family's own

    @property
    def request(self) -> dict[str, Any]:
        return {"arch": "sm_90a", "shape": list(self.shapes), **self.options}

    def with_defaults(self, **options: Any) -> "Set":
        return replace(self, options=options | self.options)


BLOCK_SCALES = {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128"}
_TANH = {"bias": True, "activation": "gelu_tanh"}
_WEIGHTS = {"constant_b": True}
_SWIGLU = {"activation": "swiglu", **_WEIGHTS}
_ROWS = {"dtype": "e4m3", "scale_a": "row", "scale_b": "col", **_WEIGHTS}
_FAST = {**_ROWS, "accumulate": "fast"}
_BUILDER = {"mainloop": "builder"}
_DECODE = shapes_of((1, 16), LLAMA_8B + LLAMA_70B_TP8)


SETS = {
    "large": Set(sorted({*CUBES, *shapes_of((1024, 4096))}), Target(0.99, 1.05)),
    "middle": Set(shapes_of((64, 256)), Target(1.02, 1.15, 0.93), _WEIGHTS),
    "decode": Set(_DECODE, Target(1.08, 1.25, 0.98), _WEIGHTS),
    "decode-unpromised": Set(_DECODE, Target(1.08 / PROMISE_MARGIN, 1.25, 0.98 / PROMISE_MARGIN)),
    "swiglu": Set(shapes_of((16, 256, 4096), LLAMA_8B[2:3]), Target(1.04, 1.15, 1.00), _SWIGLU),
    "gelu-tanh": Set(GELU, Target(1.15, 1.25, 1.08), _TANH),
    "gelu-erf": Set(GELU, Target(1.05, 1.25), {"bias": True, "activation": "gelu"}, baselines=tanh_gelu),
    "fp8-decode": Set(shapes_of((16,)), Target(1.08, 1.30), _ROWS),
    "fp8-fast-decode": Set(shapes_of((16,)), Target(1.08, 1.30), _FAST),
    "fp8": Set(shapes_of((4096,)), Target(0.98, 1.15), _ROWS),
    "fp8-fast": Set(shapes_of((4096,)), Target(0.98, 1.15), _FAST),
    "fp8-blocks": Set(shapes_of((4096,)), Target(0.98, 1.15), BLOCK_SCALES | _WEIGHTS),
    "int8": Set(shapes_of((64, 4096)), Target(1.10, 1.40), {**_ROWS, "dtype": "int8"}),
    "odd": Set([VOCABULARY], Target(0.60, 1.00)),
    "builder-large": Set(CUBES, Target(0.98, 1.02, 0.98), _BUILDER),
    "builder-gelu-small": Set(GELU[:1], Target(1.15, 1.25), _TANH | _BUILDER),
    "builder-gelu-large": Set(GELU[1:], Target(1.08, 1.25), _TANH | _BUILDER),
    "builder-fp8": Set(shapes_of((4096,)), Target(0.98, 1.05), _ROWS | _BUILDER),
    "builder-fp8-fast": Set(shapes_of((4096,)), Target(0.98, 1.05), _FAST | _BUILDER),
    "builder-int8": Set(shapes_of((4096,)), Target(1.5, 2.0), {**_ROWS, "dtype": "int8"} | _BUILDER),
    "builder-odd": Set([VOCABULARY], Target(0.60, 1.00), _BUILDER),
    "mma-sync": Set(CUBES[:1], Target(0.45, 0.62), {"arch": "sm_80"}),
}
