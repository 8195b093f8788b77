"""Exports of kernels that are not plain GEMMs, without a GPU."""

import ctypes
import math
import re
import struct

import pytest

import cutgen
from cutgen import export
from cutgen.core import shapes
from cutgen.core.errors import Refused
from cutgen.families import family
from cutgen.pytorch.patch import patchable
from tests.exports import UNUSUAL, build_example, import_from, named, sh


@pytest.mark.parametrize("name", UNUSUAL)
def test_the_example_runs_and_packed_strides_are_pythons(built, recording_driver, tmp_path, name):
    kernel = built(UNUSUAL[name])
    export.to_c(kernel, name, tmp_path, verify=False)
    assert cutgen.load(kernel.save(tmp_path / "saved")).artifact.recipe == kernel.artifact.recipe
    printed = sh(build_example(tmp_path), LD_LIBRARY_PATH=recording_driver)
    assert "cutgen_main cubin" in printed
    assert f"{name}_run ran at" in printed

    signature = family(kernel.spec.family).signature(kernel.spec)
    free = re.findall(r"int64_t (\w+)", re.search(r"_packed\((.*)\);", (tmp_path / f"include/{name}.h").read_text())[1])
    sizes = dict.fromkeys(signature.sizes, 1) | {size: 258 + 130 * index for index, size in enumerate(free)}
    layout = struct.Struct(f"{len(sizes)}q" + "Qqqqf4x" * len(signature.arguments))
    packed = ctypes.CDLL(tmp_path / f"lib/lib{name}.so")[f"{name}_run_packed"]
    packed.restype = type("Args", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_ubyte * layout.size)]})
    expected = list(sizes.values())
    for argument in signature.arguments:
        shape = tuple(extent.of(sizes) for extent in argument.axes)
        expected += [0, *shapes.tensor_strides(argument, (2,) * len(shape), shapes.packed_strides(argument, shape))]
        expected.append(argument.default or (math.nan if argument.is_scalar else 0))
    got = layout.unpack(packed(*(ctypes.c_int64(sizes[size]) for size in free)))
    assert list(map(float, got)) == pytest.approx(expected, rel=0, abs=0, nan_ok=True)


@pytest.mark.parametrize(("name", "scalar"), [("norm", "eps"), ("paged", "scale")])
def test_a_scalar_that_a_c_caller_leaves_unset_is_refused(built, recording_driver, tmp_path, name, scalar):
    export.to_c(built(UNUSUAL[name]), name, tmp_path, verify=False)
    source = tmp_path / "example/main.c"
    source.write_text(re.sub(rf".*args\.(in_)?{scalar}\.value.*", "", source.read_text()))
    printed = sh(build_example(tmp_path), LD_LIBRARY_PATH=recording_driver, status=1)
    assert f"{scalar} is not set" in printed
    assert "cutgen_main" not in printed


def test_one_package_holds_them_all(built, tmp_path):
    torch = pytest.importorskip("torch")
    kernels = [named(built(flags), name) for name, flags in UNUSUAL.items()]
    ops = import_from(export.to_torch(kernels, "unusual", tmp_path, verify=False).folder, "unusual")
    assert "cutgen" not in ops.shapes.infer_sizes.__module__
    x = torch.empty(2, 3, 200, dtype=torch.bfloat16, device="meta")
    results = ops.norm(x, residual=x, norm_weight=x[0, 0], eps=1e-5)
    assert [tuple(result.shape) for result in results] == [(2, 3, 200), (2, 3, 2), (2, 3, 200)]
    assert "out_scale: fp32, [..., ceil(N/128)]" in ops.norm.__doc__
    ids, cache = torch.empty(2, 3, dtype=torch.int32, device="meta"), x.new_empty(9, 16, 2, 64)
    given = {
        "q_norm_weight": cache[0, 0, 0],
        "k_norm_weight": cache[0, 0, 0],
        "eps": 1e-6,
        "positions": ids,
        "slots": ids,
    }
    q = ops.qkv(x, x.new_empty(512, 200), k_cache=cache, v_cache=cache, cos_sin=x.new_empty(7, 64).float(), **given)
    assert (q.shape, ops.embedding(x[0], ids.long()).shape) == ((2, 3, 256), (2, 3, 200))
    assert [tuple(result.shape) for result in ops.router(x, x.new_empty(24, 200))] == [(2, 3, 4)] * 2
    operators = dict.fromkeys(operator.operation for operator in ops._library.operators.values())
    assert f"Not used: {', '.join(UNUSUAL)}." in str(ops.patching.patch_with(torch.nn.Linear(4, 4), operators))


def test_a_patch_and_leetgpu_refuse_them(cli, built):
    built(UNUSUAL["norm"]).save("kernel")
    with pytest.raises(Refused, match="no kernel that a patch can use"):
        patchable("kernel")
    for given in (["kernel"], ["--family", "norm"]):
        status, text = cli("export", *given, "--to", "leetgpu")
        assert (status, "one fixed fp16" in text) == (2, True)
