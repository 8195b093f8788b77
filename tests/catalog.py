"""Kernels on both sides of the rules, as flags. The valid ones are also what the GPU tests verify."""

import shlex

from cutgen.core.options import OPTIONS
from cutgen.families.checking import check
from tests.quantised import BLOCKS, ROWS
from tests.quantised import KERNELS as QUANTISED

EVERY_INPUT = "--epilogue 'gelu(alpha * acc * row + bias) + beta * c + residual' --input row:m"
EVERY_FUNCTION = (
    "--epilogue 'where(acc > 0, log(1 + acc) + sqrt(acc) * rsqrt(2 + acc), exp(acc) - abs(tanh(acc))) / 3"
    " + clamp(silu(acc), -0.1, 1) + min(sigmoid(acc), max(leaky_relu(acc), relu(-acc) ** 2))"
    " + gelu_tanh(acc) + gelu(acc)'"
)

# Both coordinates, int32 inputs of every shape, a mask and the sinusoids.
COORDINATES = (
    "--epilogue 'where(col < length and row != skip, acc + sin(row * step) + cos(col) + grid / 1024, -inf)' "
    "--input length:m:int32 --input skip:scalar:int32 --input step:n:int32 --input grid:mn:int32"
)
GATED_COORDINATES = "--epilogue 'silu(gate) * up + row / 4 - col / 8'"

BUILDER = {
    "coordinates": f"--tile 64x64x64 --swap on --cluster 1x1 {COORDINATES}",
    "default": "--tile 128x256x64",
    "bias_gelu": "--tile 128x192x64 --schedule pingpong --cluster 2x1 --bias --activation gelu_tanh",
    "every_input": f"--tile 128x128x64 --schedule cooperative --cluster 1x2 {EVERY_INPUT}",
    "stream_k": "--tile 128x128x64 --schedule stream-k --cluster 2x1 --epilogue 'alpha * acc + beta * c'",
    "swapped": f"--tile 64x16x128 --swap on --cluster 1x1 {EVERY_INPUT}",
    "fp16_sums": "--dtype fp16 --accumulate fp16 --tile 128x64x64 --schedule stream-k --cluster 1x1 "
    "--layout crr --bias",
    "tf32": f"--dtype tf32 --layout crc --tile 64x64x32 --cluster 1x1 {EVERY_FUNCTION}",
    "rrr": "--layout rrr --dtype fp16 --tile 128x128x64 --schedule cooperative --cluster 2x2 --smem-swizzle 64",
    "ccr": "--layout ccr --out-dtype fp32 --tile 64x48x48 --cluster 1x2 --epilogue 'acc + r' --input r:mn:bf16",
    "rcc": "--layout rcc --tile 256x128x64 --cluster 1x2 --epilogue 'acc * col + residual' --input col:n",
    "rrc": "--layout rrc --tile 64x24x32 --cluster 1x1 --stages 2 --smem-swizzle none",
    "ccc": "--layout ccc --swap on --tile 128x64x64 --schedule pingpong --cluster 2x1 --smem-swizzle 32",
    "wide_cluster": "--tile 128x112x64 --cluster 4x1 --schedule pingpong",
    "shallow": "--dtype tf32 --tile 192x32x8 --schedule pingpong --cluster 1x8",
    "narrow": "--swap on --tile 64x8x128 --cluster 1x1",
    "narrow_tf32": "--dtype tf32 --tile 128x16x64 --schedule cooperative --cluster 4x2",
    "fp8_rows": f"--dtype e4m3 {ROWS} --tile 128x128x128 --schedule cooperative --cluster 2x1",
    "fp8_shallow": f"--dtype e5m2 --b-dtype e4m3 {ROWS} --swap on --tile 64x32x64 --cluster 1x1 --layout rcc "
    "--scale-out tensor --out-dtype e5m2 --store 'before=acc'",
    "fp8_fast": "--dtype e4m3 --accumulate fast --scale-a tensor --scale-b tensor --tile 128x128x256 --schedule "
    "pingpong --cluster 1x2 --bias --activation relu --scale-out tensor --amax --store 'before:fp32=acc + bias'",
    "fp8_stream_k": f"--dtype e4m3 {ROWS} --tile 128x64x128 --schedule stream-k --cluster 1x1 --amax",
    "fp8_plain": f"--dtype e4m3 --accumulate fast {ROWS} --swap on --tile 64x16x256 --schedule warp-specialised "
    "--cluster 2x1 --store 'before=acc'",
    "fp8_plain_promoted": "--dtype e4m3 --tile 64x64x128 --schedule warp-specialised --cluster 1x8 --smem-swizzle 64",
    "blocks": f"{BLOCKS} --tile 128x128x128 --schedule cooperative --cluster 1x2 --epilogue 'acc + residual'",
    "blocks_swapped": f"{BLOCKS} --swap on --tile 128x16x128 --schedule pingpong --cluster 1x1 --amax",
    "blocks_of_a": "--dtype e4m3 --scale-a 1x128 --scale-b col --tile 64x80x128 --schedule pingpong --cluster 2x1",
    "blocks_of_b": "--dtype e4m3 --scale-a row --scale-b 128x128 --swap on --tile 256x64x128 --schedule stream-k "
    "--cluster 1x1",
    "int8_sums": "--dtype int8 --tile 128x256x128 --schedule cooperative --cluster 2x1 --layout rrr",
    "int8_zeros": f"--dtype int8 {ROWS} --zero-a row --bias --scale-out tensor --out-dtype int8 --tile 64x64x256 "
    "--schedule warp-specialised --cluster 1x2 --epilogue 'acc + bias + residual'",
    "plain": f"--tile 64x128x64 --schedule warp-specialised --cluster 1x1 --stages 2 {EVERY_INPUT}",
}

CUTE = {
    "default": "--tile 128x256x64 --cluster 2x1",
    "bias_gelu": "--tile 128x128x64 --schedule pingpong --cluster 2x1 --bias --activation gelu --constant-b",
    "every_input": f"--tile 128x136x64 --schedule cooperative --cluster 1x2 {EVERY_INPUT}",
    "residual": "--tile 256x128x64 --schedule cooperative --cluster 2x2 --epilogue 'acc + residual' --dtype fp16",
    "rrr": "--layout rrr --tile 128x192x128 --schedule cooperative --cluster 2x1 --out-dtype fp32",
    "ccc": "--layout ccc --tile 64x24x64 --cluster 1x2 --epilogue 'alpha * acc + beta * c'",
    "tf32": f"--dtype tf32 --layout crr --tile 64x72x32 --cluster 1x1 {EVERY_FUNCTION}",
    "swiglu": "--activation swiglu --tile 128x256x64 --cluster 2x1 --batch-invariant",
    "geglu_rrr": "--activation geglu --bias --layout rrr --tile 128x128x64 --schedule pingpong --cluster 4x1",
    "clamped_gate": "--interleaved --bias --tile 128x208x64 --schedule cooperative --cluster 1x1 --epilogue "
    "'min(gate, 7) * sigmoid(1.702 * min(gate, 7)) * (clamp(up, -7, 7) + 1)'",
    "turns": "--tile 128x72x64 --schedule cooperative --cluster 2x1 --constant-b",
    "gated_turns": "--activation swiglu --tile 128x48x64 --schedule pingpong --cluster 4x2",
    "decode": "--swap on --tile 64x16x128 --constant-b",
    "decode_every_input": f"--swap on --tile 128x8x64 {EVERY_INPUT}",
    "decode_swiglu": "--swap on --activation swiglu --tile 64x16x128 --batch-invariant",
    "decode_interleaved": "--swap on --activation swiglu --bias --interleaved --layout rrr --tile 192x32x64",
    "decode_crc": "--swap on --layout crc --dtype fp16 --tile 256x64x64 --out-dtype fp32 --epilogue 'acc + residual'",
    "wide_residual": "--swap on --tile 128x168x64 --epilogue 'acc + residual' --constant-b",
    "wide_every_input": f"--swap on --tile 256x104x64 {EVERY_INPUT}",
    "resident": "--swap on --tile 128x208x64 --cluster 2x1 --constant-b",
    "resident_vectors": "--swap on --tile 64x88x64 --schedule pingpong --cluster 1x2 --layout rrr --dtype fp16 "
    "--epilogue 'alpha * acc * row + bias' --input row:m",
    "resident_fp32": "--swap on --tile 256x80x64 --cluster 2x2 --out-dtype fp32 --layout rcc --bias",
    "resident_gate": "--swap on --activation swiglu --bias --tile 256x80x64 --cluster 2x1",
    "resident_residual": "--swap on --tile 128x96x64 --schedule pingpong --cluster 1x1 --epilogue 'acc + residual'",
    "resident_every_input": f"--swap on --tile 128x120x64 --cluster 1x2 {EVERY_INPUT}",
    "side_by_side": "--swap on --tile 192x256x64 --cluster 2x1 --epilogue 'acc + bias + residual'",
    "tall": "--swap off --tile 320x96x64 --schedule cooperative --cluster 1x2 --epilogue 'alpha * acc + beta * c'",
    "coordinates": f"--swap off --tile 128x64x64 --schedule cooperative --cluster 2x1 {COORDINATES}",
    "resident_coordinates": f"--swap on --tile 64x64x64 --schedule pingpong --cluster 1x1 {COORDINATES}",
    "gated_coordinates": f"--swap on --tile 256x80x64 --cluster 2x1 {GATED_COORDINATES} --amax",
    "decode_coordinates": f"--swap on --tile 64x16x128 {COORDINATES}",
    "decode_tf32": "--swap on --dtype tf32 --tile 128x256x32 --bias",
}

MMA = {
    "default": "--arch sm_80 --tile 128x256x64",
    "bias_gelu": "--arch sm_86 --tile 128x128x32 --warp-tile 64x64x32 --bias --activation gelu",
    "every_input": f"--arch sm_89 --tile 128x96x64 --warp-tile 32x48x64 --dtype fp16 {EVERY_INPUT}",
    "rrr": "--arch sm_80 --layout rrr --tile 256x128x32 --epilogue 'acc + r' --input r:mn:fp32 --smem-swizzle 64",
    "crc": "--arch sm_86 --layout crc --tile 96x80x32 --warp-tile 32x80x32 --stages 2 --out-dtype fp32 "
    "--epilogue 'alpha * acc + beta * c'",
    "fp16_sums": "--arch sm_89 --dtype fp16 --accumulate fp16 --layout ccr --tile 128x256x32 --warp-tile 64x128x32",
    "tf32": f"--arch sm_80 --dtype tf32 --layout crr --tile 64x128x32 {EVERY_FUNCTION}",
    "int8": "--arch sm_80 --dtype int8 --tile 128x128x128",
    "int8_scaled": "--arch sm_86 --dtype int8 --layout crr --tile 64x64x64 --smem-swizzle none "
    "--epilogue 'acc * row * col + bias' --input row:m --input col:n",
    "swiglu": "--arch sm_80 --activation swiglu --tile 128x128x64 --stages 3 --batch-invariant",
    "geglu_rrr": "--arch sm_89 --activation geglu --bias --layout rrr --tile 64x96x64 --warp-tile 32x48x64",
    "decode": "--arch sm_80 --tile 16x64x256 --warp-tile 16x32x64 --stages 2 --epilogue 'acc + residual'",
    "decode_interleaved": "--arch sm_86 --activation swiglu --bias --interleaved --tile 16x128x64",
    "sm_120": "--arch sm_120a --tile 128x128x64 --epilogue 'gelu_tanh(acc + bias) + residual'",
}

# No card has run these. The GPU tests verify them on one that can.
BLACKWELL = {
    "default": "",
    "every_input": f"--tile 128x128x64 --cluster 1x2 --dtype fp16 --layout rrc {EVERY_INPUT}",
    "fp8": "--dtype e4m3 --tile 256x128x128 --epilogue 'acc * row * col + bias' --input row:m --input col:n",
    "fp8_crr": "--dtype e5m2 --layout crr --tile 128x64x64 --cluster 1x1 --out-dtype fp32 --epilogue 'acc + residual'",
    "half_pair": "--tile 128x192x64 --cluster 2x2 --bias --activation gelu",
    "half_pair_c": "--tile 128x64x64 --cluster 2x1 --epilogue 'alpha * acc + beta * c'",
    "swapped": f"--swap on --tile 64x16x128 {EVERY_INPUT}",
    "tf32": f"--dtype tf32 --layout crr --tile 64x32x32 --cluster 4x1 {EVERY_FUNCTION}",
    "mixed_c": "--tile 256x32x64 --cluster 4x2 --epilogue 'acc + r' --input r:mn:fp32",
    "narrow": "--tile 128x16x32 --cluster 1x1 --epilogue 'acc + residual'",
}

VALID = {
    **{f"blackwell_{name}": f"--arch sm_100a --mainloop builder {flags}" for name, flags in BLACKWELL.items()},
    **{f"mma_{name}": flags for name, flags in MMA.items()},
    **{f"builder_{name}": f"--mainloop builder {flags}" for name, flags in BUILDER.items()},
    **{f"cute_{name}": f"--mainloop cute {flags}" for name, flags in CUTE.items()},
    **{f"cute_{name}": flags for name, flags in QUANTISED.items()},
}

# These compile, and `check` warns that they spill.
SPILLING = {
    "builder_pingpong_256": "--mainloop builder --tile 128x256x64 --schedule pingpong",
    "builder_256x256": "--mainloop builder --tile 256x256x64 --schedule cooperative --cluster 1x1",
    "builder_promoted_256": "--mainloop builder --dtype e4m3 --tile 128x256x128 --schedule cooperative --cluster 1x1",
    "cute_pingpong_256": "--mainloop cute --tile 128x256x64 --schedule pingpong",
    "cute_pingpong_208": "--mainloop cute --tile 128x208x64 --schedule pingpong",
    "cute_swapped_160": "--mainloop cute --swap on --tile 256x160x64",
    "cute_promoted_256": "--dtype e4m3 --tile 128x192x128 --schedule pingpong",
    "mma_wide_warps": "--arch sm_80 --tile 128x256x32 --warp-tile 64x128x32",
    "mma_many_warps": "--arch sm_80 --tile 256x256x32 --warp-tile 64x64x32",
    "cute_busy_epilogue": f"--mainloop cute --tile 128x192x64 --schedule pingpong {EVERY_INPUT}",
}

# `check` refuses each by the rule named, and the compiler must too.
INVALID = {
    "builder_192_cooperative": ("tile-m", "--mainloop builder --tile 192x128x64 --schedule cooperative"),
    "builder_64_cooperative": ("tile-m", "--mainloop builder --tile 64x128x64 --schedule cooperative"),
    "builder_96_pingpong": ("tile-m", "--mainloop builder --tile 96x128x64 --schedule pingpong"),
    "builder_n_100": ("tile-n", "--mainloop builder --tile 128x100x64 --cluster 1x1"),
    "builder_k_24": ("tile-k", "--mainloop builder --tile 128x128x24"),
    "builder_tf32_k_12": ("tile-k", "--mainloop builder --dtype tf32 --tile 128x128x12"),
    "builder_no_two_stages": ("shared-memory", "--mainloop builder --tile 256x256x128"),
    "builder_5_stages": ("shared-memory", "--mainloop builder --dtype fp16 --tile 128x256x64 --stages 5"),
    "builder_7_stages": ("shared-memory", "--mainloop builder --tile 128x128x64 --stages 7 --schedule pingpong"),
    "builder_1_stage": ("stages", "--mainloop builder --tile 128x128x64 --stages 1"),
    "builder_fp8_k_48": ("tile-k", "--mainloop builder --dtype e4m3 --accumulate fast --tile 128x128x48"),
    "builder_int8_k_16": ("tile-k", "--mainloop builder --dtype int8 --tile 128x128x16"),
    "builder_blocks_k_256": ("tile-k", f"--mainloop builder {BLOCKS} --tile 128x128x256"),
    "builder_blocks_k_64": ("tile-k", f"--mainloop builder {BLOCKS} --tile 128x128x64"),
    "builder_blocks_n_96": ("tile-n", f"--mainloop builder {BLOCKS} --tile 128x96x128"),
    "builder_blocks_plain": ("schedule", f"--mainloop builder {BLOCKS} --tile 64x128x128 --schedule warp-specialised"),
    "builder_bytes_n_24": ("tile-n", "--mainloop builder --scale-out tensor --tile 64x24x128 --cluster 1x1"),
    "builder_plain_96": ("tile-m", "--mainloop builder --tile 96x64x64 --schedule warp-specialised"),
    "builder_plain_8_stages": (
        "shared-memory",
        "--mainloop builder --dtype int8 --tile 128x128x128 --schedule warp-specialised --stages 8",
    ),
    "builder_cluster_3": ("cluster", "--mainloop builder --tile 128x192x64 --cluster 3x1"),
    "builder_cluster_16": ("cluster", "--mainloop builder --tile 128x128x64 --cluster 4x4"),
    "builder_n_40": ("tile-n", "--mainloop builder --tile 64x40x64 --cluster 1x1"),
    "builder_tf32_n_48": ("tile-n", "--mainloop builder --dtype tf32 --tile 64x48x32 --cluster 1x1"),
    "builder_n_8_odd_stages": ("tile-n", "--mainloop builder --tile 64x8x64 --cluster 1x1 --stages 5"),
    "builder_swizzle": ("smem-swizzle", "--mainloop builder --tile 128x128x32 --smem-swizzle 128"),
    "builder_swizzle_n": ("smem-swizzle", "--mainloop builder --layout rrr --tile 128x48x64 --smem-swizzle 64"),
    "blackwell_one_sm_256": ("tile-m", "--arch sm_100a --mainloop builder --tile 256x128x64 --cluster 1x1"),
    "blackwell_n_80": ("tile-n", "--arch sm_100a --mainloop builder --tile 128x80x64 --cluster 1x1"),
    "blackwell_7_stages": ("shared-memory", "--arch sm_100a --mainloop builder --tile 256x256x64 --stages 7"),
    "cute_int8_n_40": ("tile-n", "--mainloop cute --dtype int8 --swap on --tile 64x40x128"),
    "cute_scales_n_144": ("tile-n", "--dtype e4m3 --scale-b 128x128 --tile 128x144x128 --swap off"),
    "mma_m_24": ("tile-m", "--arch sm_80 --tile 24x64x64 --warp-tile 24x32x64"),
    "mma_k_16": ("tile-k", "--arch sm_80 --tile 64x64x16"),
    "mma_warp_48": ("warp-tile", "--arch sm_80 --tile 128x128x32 --warp-tile 48x64x32"),
    "mma_64_warps": ("threads", "--arch sm_80 --tile 128x128x32 --warp-tile 16x16x32"),
    "mma_sm_86_memory": ("shared-memory", "--arch sm_86 --tile 128x256x64 --stages 3"),
    "mma_swizzle": ("smem-swizzle", "--arch sm_80 --tile 128x128x32 --smem-swizzle 128"),
    "cute_k_32": ("tile-k", "--mainloop cute --tile 128x128x32"),
    "cute_n_100": ("tile-n", "--mainloop cute --tile 128x100x64"),
    "cute_n_major_96": ("tile-n", "--mainloop cute --layout rrr --tile 128x96x64"),
    "cute_gated_72": ("tile-n", "--activation swiglu --tile 128x72x64"),
}


def options(flags):
    """Flags as keywords."""
    words, found = shlex.split(flags), {}
    while words:
        name = words.pop(0).removeprefix("--").replace("-", "_")
        value = words.pop(0) if OPTIONS[name].metavar else True
        found[name] = [*found.get(name, []), value] if OPTIONS[name].repeats else value
    return found


def recipe(flags):
    return check(options(flags)).accepted()
