"""Attention kernels that between them use every feature, as flags."""

_FLAGS = {
    "prefill": "",
    "cap": "--score '50 * tanh(score / 50)' --head-dim 256 --window 300",
    "full": "--mask none --head-dim 64 --dtype fp16 --lse",
    "alibi": "--score 'score - slope * abs(q_pos - k_pos) / heads + head * x' --input slope:n:bf16 --input x:scalar "
    "--head-dim 96 --lse",
    "decode": "--paged",
    "sinks": "--paged --head-dim 64 --window 128 --sinks --lse --batch-invariant",
    "chunks": "--paged --score 'score if k_pos > 2 else -inf' --tile 128x96x128 --dtype fp16 --sinks --lse",
    "short": "--paged --tile 16x96x96 --head-dim 96 --dtype fp16 --score '30 * tanh(score / 30)' --sinks --lse",
    "narrow": "--paged --kv-dtype e4m3 --head-dim 96 --sinks",
    "e4m3": "--paged --kv-dtype e4m3 --window 1000",
    "wide": "--paged --kv-dtype e4m3 --head-dim 256 --shape 2048x8192",
    "e5m2": "--paged --kv-dtype e5m2 --dtype fp16 --head-dim 96 --tile 128x64x96 --mask none",
    "tiny": "--head-dim 40 --paged --tile 16x64x40 --window 100",
    "odd": "--head-dim 72 --paged --tile 128x96x72 --lse",
    "one_warpgroup": "--paged --tile 16x64x128",
    "promised": "--paged --tile 16x64x64 --head-dim 64 --constant-b",
    "turned": "--head-dim 80 --head-dim-v 176 --mask none",
    "unequal": "--head-dim 192 --head-dim-v 128 --scale-out 1x128",
    "unequal_fp8": "--paged --kv-dtype e4m3 --head-dim 112 --head-dim-v 48 --tile 16x256x112 --out-dtype e5m2",
    "widened": "--paged --kv-dtype e4m3 --head-dim 80 --head-dim-v 32 --tile 64x48x80 --out-dtype e4m3",
    "scaled": "--paged --scale-out 1x128 --tile 16x64x128 --sinks",
    "widest": "--head-dim 512 --window 200 --sinks",
    "widest_fp8": "--head-dim 512 --paged --kv-dtype e4m3 --scale-out 1x128",
    "latent": "--mla --lse",
    "latent_fp8": "--mla --kv-dtype e4m3 --dtype fp16",
}
KERNELS = {name: f"--family attention {flags}" for name, flags in _FLAGS.items()}
