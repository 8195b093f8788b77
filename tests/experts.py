"""The grouped kernels that the tests build, and the same computations in plain numpy."""

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.epilogue.bounds import rounded

_WIDE, _LAYER = "--tile 256x144x64 --cluster 1x2", "--routing layer --activation swiglu"
KERNELS = {
    name: f"--family grouped {flags}"
    for name, flags in {
        "wide": _WIDE,
        "narrow": "--tile 64x16x128 --bias --activation gelu",
        "gather": "--routing gather --activation swiglu --bias --interleaved --tile 128x32x64 --dtype fp16",
        "combine": "--routing combine --dtype fp16 --out-dtype fp32 --layout rrr --tile 128x40x64 "
        "--epilogue 'gelu(acc + bias) * s + residual' --input s:m",
        "coordinates": "--tile 128x32x64 --epilogue 'where(col < 40, acc + row / 4, -inf)'",
        "transposed": "--layout crc --tile 256x24x64 --cluster 1x2 --epilogue 'alpha * acc + beta * c'",
        "borrowing": "--out-dtype fp32 --tile 256x96x64 --stages 5 --epilogue 'acc + residual'",
        "fp8": "--dtype e4m3 --routing gather --activation swiglu --tile 128x32x256",
        "quantised": "--activation swiglu --layout rrr --scale-out 1x128 --tile 256x32x64 --cluster 1x2",
        "layer_wide": f"{_LAYER} {_WIDE} --id-dtype int64",
        "layer_narrow": f"{_LAYER} --tile 128x16x128 --id-dtype int64",
        "layer_mapped": "--routing layer --activation relu --bias --expert-map --dtype fp16 --tile 64x32x64",
        "layer_fp8": f"{_LAYER} --dtype e4m3 --tile 256x128x128 --cluster 1x2",
        "layer_quantising": f"{_LAYER} --b-dtype e4m3 --tile 128x16x256",
        "int4": "--b-dtype int4 --zero-b --group-size 32 --tile 64x16x256 --bias",
        "int4_interleaved": "--b-dtype int4 --dtype fp16 --routing gather --activation swiglu --interleaved "
        "--tile 256x32x128",
        "mxfp4_wide": "--b-dtype mxfp4 --routing combine --tile 256x128x64",
        "layer_int4": f"{_LAYER} --b-dtype int4 --zero-b --tile 256x64x128",
        "layer_mxfp4": f"{_LAYER} --b-dtype mxfp4 --bias --tile 128x16x256",
        "layer_nvfp4": f"{_LAYER} --b-dtype nvfp4 --dtype fp16 --expert-map --tile 256x24x128",
        "fp8_weights": "--b-dtype e4m3 --scale-b tensor --routing gather --activation swiglu --tile 128x16x128",
        "layer_fp8_weights": f"{_LAYER} --b-dtype e4m3 --scale-a none --tile 256x32x64",
        "fp8_rows": "--dtype e4m3 --scale-a row --scale-b col --routing gather --activation swiglu --tile 128x32x256",
        "fp8_tensors": "--dtype e4m3 --scale-a tensor --scale-b tensor --tile 256x64x128",
        "fp8_apart": "--dtype e4m3 --activation swiglu --scales-apart --tile 256x32x128",
        "layer_rows": f"{_LAYER} --b-dtype e4m3 --scale-a row --scale-b col --bias --tile 128x16x256",
        "layer_static": f"{_LAYER} --b-dtype e4m3 --scale-a tensor --scale-b tensor --tile 256x64x128",
    }.items()
}


def _stored(values, dtype):
    return rounded(values, DTYPES[dtype].numpy)


def _requantised(row):
    blocks = np.split(row, range(128, len(row), 128))
    scales = [max(np.nanmax(np.abs(block), initial=0), 1e-10) / 448 for block in blocks]
    return np.concatenate([_stored(block / s, "e4m3") * s for block, s in zip(blocks, scales, strict=True)])


def swiglu_layer(spec, values):
    """One choice at a time, from a Sample's values."""

    def weight(name, expert):
        stored = values[name][expert]
        if spec.b_dtype != "e4m3":
            return stored
        return stored * values[f"{name}_scale"][expert][np.ix_(*(np.arange(size) // 128 for size in stored.shape))]

    a = values["a"][0]
    if spec.dtype == "e4m3":
        a = a * values["a_scale"][0][:, np.arange(a.shape[1]) // 128]
    operand = _requantised if spec.b_dtype == "e4m3" else lambda row: row
    out = np.zeros(a.shape)
    for expert in range(len(values["b"])):
        up_weight, down_weight = weight("b", expert), weight("b_down", expert)
        for token, choice in np.argwhere(values["topk_ids"][0] == expert):
            gate, up = np.split((a[token] if spec.dtype == "e4m3" else operand(a[token])) @ up_weight, 2)
            hidden = operand(_stored(gate / (1 + np.exp(-gate)) * up, "bf16"))
            out[token] += values["topk_weights"][0, token, choice] * _stored(hidden @ down_weight, spec.out_dtype)
    return out
