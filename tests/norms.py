"""Norm kernels that between them have every option."""

KERNELS = {
    name: f"--family norm {flags}"
    for name, flags in {
        "rms": "--norm rms",
        "rms_row": "--norm rms --residual --scale-out row --stages 1 --constant-b",
        "gemma_groups": "--norm rms --norm-offset --residual --scale-out 1x128 --batch-invariant",
        "layer_fp32": "--norm layer --norm-bias --dtype fp32 --residual --stages 1",
        "layer_row": "--norm layer --norm-bias --dtype fp16 --scale-out row --out-dtype e5m2 --stages 3",
        "wide_residual": "--residual --input residual:mn:fp32 --input norm_weight:n:fp32 --out-dtype fp16",
        "static": "--norm rms --scale-out tensor --stages 4",
        "quantise_groups": "--scale-out 1x128 --dtype fp16",
        "quantise_int8": "--scale-out row --out-dtype int8 --residual",
        "scaled": "--scale-a tensor --norm rms --stages 1",
        "scaled_embedding": "--scale-a tensor --gather",
        "scaled_residual": "--scale-a tensor --residual --norm layer",
        "ampere": "--arch sm_80 --norm layer --residual --scale-out 1x128",
    }.items()
}
