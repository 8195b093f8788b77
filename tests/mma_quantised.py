"""Quantised mma.sync kernels that between them reach every path. The tiles are small, because the host runs some."""

_BLOCKS = "--arch sm_89 --dtype e4m3 --scale-a 1x128 --scale-b 128x128"
_INT4 = "--arch sm_80 --b-dtype int4"

KERNELS = {
    "fp8_rows": "--arch sm_89 --dtype e4m3 --scale-a row --scale-b col --bias",
    "fp8_fast": "--arch sm_89 --dtype e5m2 --b-dtype e4m3 --accumulate fast --scale-a tensor --layout rrr "
    "--tile 64x64x64",
    "fp8_blocks": f"{_BLOCKS} --b-dtype e5m2 --tile 32x96x256 --warp-tile 32x32x256 --stages 2",
    "fp8_blocks_gated": f"{_BLOCKS} --activation swiglu --tile 16x64x128 --warp-tile 16x32x64 --stages 3",
    "fp8_blocks_of_a": "--arch sm_89 --dtype e4m3 --scale-a 1x128 --scale-b col --tile 64x48x64 --warp-tile 32x48x64",
    "int8_zeros": "--arch sm_80 --dtype int8 --scale-a row --scale-b col --zero-a row --activation geglu "
    "--tile 64x64x64",
    "int4": f"{_INT4} --epilogue 'acc + residual'",
    "int4_decode": f"{_INT4} --group-size 64 --tile 16x64x256 --warp-tile 16x32x128 --stages 3",
    "int4_gated": f"{_INT4} --dtype fp16 --group-size 32 --zero-b --activation swiglu --bias --tile 32x64x64 "
    "--warp-tile 16x32x64 --stages 2",
    "mxfp4": "--arch sm_80 --b-dtype mxfp4 --tile 16x64x256 --warp-tile 16x32x128 --stages 3",
    "mxfp4_half": "--arch sm_80 --b-dtype mxfp4 --dtype fp16 --tile 32x32x64 --warp-tile 16x32x64 --stages 2",
    "nvfp4_gated": "--arch sm_80 --b-dtype nvfp4 --activation swiglu --bias --tile 32x64x64 --warp-tile 16x32x64 "
    "--stages 2",
    "int4_interleaved": f"{_INT4} --zero-b --activation geglu --interleaved --layout ccr --tile 32x32x128 "
    "--warp-tile 32x32x64 --stages 4",
}
