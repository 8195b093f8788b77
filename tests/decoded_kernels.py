"""Hopper's kernels for FP4 weights, and for FP8 weights with 16-bit activations, that between them take every path."""

KERNELS = {
    "mxfp4": "--b-dtype mxfp4 --tile 64x16x512 --constant-b",
    "mxfp4_half": "--b-dtype mxfp4 --dtype fp16 --tile 256x128x64 --activation geglu --interleaved --bias",
    "nvfp4": "--b-dtype nvfp4 --tile 128x16x256 --activation swiglu --bias --constant-b",
    "nvfp4_half": "--b-dtype nvfp4 --dtype fp16 --tile 192x24x128 --epilogue 'acc + residual'",
    "fp8": "--b-dtype e4m3 --tile 64x8x256",
    "fp8_columns": "--b-dtype e4m3 --dtype fp16 --scale-b col --tile 256x128x64 --activation swiglu --interleaved",
    "fp8_blocks": "--b-dtype e4m3 --scale-b 128x128 --tile 64x16x256 --activation swiglu --constant-b",
    "fp8_blocks_half": "--b-dtype e4m3 --dtype fp16 --scale-b 128x128 --tile 192x32x64",
}
