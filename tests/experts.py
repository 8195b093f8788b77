"""The grouped kernels that the tests build, and the same computations in plain numpy."""

import numpy as np

from cutgen import fp4, int4
from cutgen.core.dtypes import DTYPES
from cutgen.epilogue.bounds import rounded
from cutgen.families.grouped.form import Form
from cutgen.families.grouped.weights import hidden_dtype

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


def _requantised(row, kind, static):
    if kind == "tensor":
        return _stored(row / static, "e4m3") * static
    blocks = np.split(row, range(128, len(row), 128) if kind == "1x128" else [])
    scales = [max(np.nanmax(np.abs(block), initial=0), 1e-10) / 448 for block in blocks]
    return np.concatenate([_stored(block / s, "e4m3") * s for block, s in zip(blocks, scales, strict=True)])


def _real_weight(spec, values, name, expert, k):
    """The K x N matrix that one expert's arrays stand for, by the packers' own definitions."""
    form, stored, scales = Form.of(spec), values[name][expert], values.get(f"{name}_scale")
    if spec.b_dtype == "int4":
        tables = scales[expert].astype(DTYPES[spec.dtype].numpy), values[f"{name}_zero"][expert].astype(np.int8)
        return int4.Weight(stored.astype(np.int32), *tables, k, form.group_size, 1).dequantise().astype(float).T
    if spec.b_dtype in fp4.GROUP_SIZES:
        factors = values.get(f"{name}_global_scale")
        ones = None if factors is None else np.ones(len(stored), np.float32)
        arrays = stored.astype(np.int32), scales[expert].astype(np.uint8), ones
        real = fp4.Weight(*arrays, k, spec.b_dtype, spec.dtype, 1).dequantise().astype(float).T
        return real if factors is None else real * factors[expert]
    if form.scale_b != "128x128":
        return stored if scales is None else stored * scales[expert]
    parts = 2 if name == "b" and (form.scales_apart or not form.scale_a) else 1
    pairs = zip(np.split(stored, parts, 1), np.split(scales[expert], parts, 1), strict=True)
    real = np.hstack([own * blocks[np.ix_(*(np.arange(size) // 128 for size in own.shape))] for own, blocks in pairs])
    return real if form.scale_a else _stored(real, spec.dtype)


def swiglu_layer(spec, values):
    """One choice at a time, from a Sample's values."""
    a, kind = values["a"][0], Form.of(spec).scale_a
    if spec.dtype == "e4m3":
        a = a * values["a_scale"][0][:, np.arange(a.shape[1]) // 128]

    def operand(row, scale):
        return _requantised(row, kind, values[scale].item() if kind == "tensor" else None) if kind else row

    def bias(name, expert):
        return values[name][expert, 0] if name in values else 0

    out = np.zeros(a.shape)
    for expert in range(len(values["b"])):
        up_weight = _real_weight(spec, values, "b", expert, a.shape[1])
        down_weight = _real_weight(spec, values, "b_down", expert, up_weight.shape[1] // 2)
        for token, choice in np.argwhere(values["topk_ids"][0] == expert):
            row = a[token] if spec.dtype == "e4m3" else operand(a[token], "a_scale")
            gate, up = np.split(row @ up_weight + bias("bias", expert), 2)
            hidden = operand(_stored(gate / (1 + np.exp(-gate)) * up, hidden_dtype(spec)), "hidden_scale")
            result = _stored(hidden @ down_weight + bias("down_bias", expert), spec.out_dtype)
            out[token] += values["topk_weights"][0, token, choice] * result
    return out
