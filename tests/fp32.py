"""fp32 kernels that between them reach every path of the template, as flags."""

from tests.catalog import COORDINATES, EVERY_FUNCTION, EVERY_INPUT

# Small tiles, which the host can run too.
SMALL = {
    "every_input": f"--tile 32x64x16 --warp-tile 16x32x16 --stages 3 {EVERY_INPUT}",
    "ccc": f"--layout ccc --tile 48x96x8 --warp-tile 48x32x8 --stages 2 --out-dtype bf16 {EVERY_INPUT}",
    "coordinates": f"--layout rcc --tile 32x64x16 --warp-tile 16x32x16 --stages 2 {COORDINATES}",
    "gated": "--layout crr --activation swiglu --bias --tile 32x128x32 --warp-tile 32x64x32 --stages 2",
    "interleaved": "--layout rrc --activation geglu --interleaved --tile 16x192x24 --warp-tile 16x64x24 --stages 4",
}

LARGE = {
    "default": "",
    "rrr": "--layout rrr --tile 128x128x32 --epilogue 'alpha * acc + beta * c'",
    "crc": f"--layout crc --tile 128x128x16 --warp-tile 32x64x16 --out-dtype fp16 {EVERY_FUNCTION}",
    "swiglu": "--activation swiglu --tile 128x256x32 --batch-invariant",
    "busy": f"--tile 64x128x64 --warp-tile 32x64x64 {EVERY_INPUT}",
    "decode": "--shape 1x4096x4096 --bias --constant-b",
    "ampere": "--arch sm_80 --tile 128x128x32 --epilogue 'relu(acc + bias) + residual'",
    "ada": "--arch sm_89 --layout rcc --activation swiglu --interleaved",
}

KERNELS = {name: f"--dtype fp32 {flags}" for name, flags in (SMALL | LARGE).items()}

# Tiles that the ladder's threads cannot share evenly.
UNEVEN_RUNGS = {"tile": ["1=3x20", "2=12", "3=24x40x7", "4=48x80x8", "6a=1x64"], "thread_tile": ["3=3x5", "4=4x8"]}
