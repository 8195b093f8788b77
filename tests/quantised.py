"""Quantised GEMMs, and GEMMs with further outputs or a norm, that between them reach every path."""

ROWS = "--scale-a row --scale-b col"
BLOCKS = "--dtype e4m3 --scale-a 1x128 --scale-b 128x128"
SUM = "--epilogue 'acc + bias + residual'"

KERNELS = {
    "rows": f"--dtype e4m3 {ROWS} --tile 128x256x128 --cluster 2x1",
    "fast": f"--dtype e4m3 --b-dtype e5m2 --accumulate fast {ROWS} --bias --tile 128x128x128 --schedule pingpong",
    "blocks": f"{BLOCKS} --tile 128x192x128 --cluster 1x2 --epilogue 'acc + residual'",
    "blocks_swiglu": f"{BLOCKS} --activation swiglu --scale-out 1x128 --tile 128x256x128 --cluster 2x1 --constant-b",
    "blocks_swapped": f"{BLOCKS} --swap on --tile 128x80x256 --cluster 2x1 --scale-out tensor --amax",
    "blocks_twice": f"{BLOCKS} --swap off --tile 64x96x128 --schedule pingpong --cluster 1x1",
    "blocks_halved": f"{BLOCKS} --swap off --tile 128x192x128 --schedule cooperative --cluster 2x1",
    "int8_sums": "--dtype int8 --tile 128x128x128 --layout rrr --cluster 1x1 --schedule cooperative",
    "int8_zeros": f"--dtype int8 {ROWS} --zero-a row --activation geglu --bias --scale-out tensor --tile 128x96x128",
    "stored": "--bias --activation relu --store 'before:fp32=acc + bias' --amax --tile 128x136x64 --cluster 1x2",
    "stages": f"{SUM} --norm-stage both --norm-offset --scale-out 1x128 --out-dtype e5m2 --tile 128x128x64",
    "layer_norm": f"{SUM} --norm layer --norm-bias --store 'total=acc + bias + residual' "
    "--tile 128x128x64 --cluster 1x4",
    "rms_norm": f"{BLOCKS} {SUM} --norm rms --norm-offset --scale-out 1x128 --tile 64x128x128 --cluster 2x2",
    "gated_norm": "--activation swiglu --norm layer --scale-out tensor --tile 128x128x64 --cluster 1x1",
    "decode_norm": f"{SUM} --norm layer --swap on --tile 64x16x128 --dtype fp16",
    "decode_rows": f"--dtype e5m2 --b-dtype e4m3 {ROWS} --swap on --tile 64x16x512 --constant-b",
    "decode_blocks": f"{BLOCKS} --swap on --tile 128x24x256 --epilogue 'acc + residual' --constant-b",
    "decode_blocks_swiglu": f"{BLOCKS} --swap on --tile 256x16x128 --activation swiglu --scale-out 1x128",
    "decode_int8": "--dtype int8 --swap on --tile 128x64x128",
    "decode_int8_zeros": "--dtype int8 --scale-a tensor --scale-b tensor --zero-a tensor --swap on --tile 64x8x128 "
    "--scale-out tensor --amax --layout rcc",
    "decode_stages": f"{SUM} --norm-stage both --store 'product=acc' --swap on --tile 192x32x64",
}
