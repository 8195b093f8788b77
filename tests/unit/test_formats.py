"""Files as format 1 stored them. They must keep opening, so never edit one to make a test pass."""

import hashlib
import json

import cutgen
from cutgen.spec import Input

MANIFEST_1 = {
    "format": 1,
    "name": "up",
    "spec": {
        "family": "gemm",
        "dtype": "bf16",
        "b_dtype": "bf16",
        "out_dtype": "bf16",
        "accumulate": "fp32",
        "layout": "rcr",
        "epilogue": "silu(gate) * up",
        "inputs": [{"name": "bias", "shape": "n", "dtype": "bf16"}],
        "gating": "halves",
        "constant_b": True,
        "batch_invariant": False,
    },
    "config": {
        "arch": "sm_90a",
        "mainloop": "cute",
        "tile": [64, 16, 128],
        "stages": 5,
        "cluster": [1, 1],
        "schedule": "cooperative",
        "smem_swizzle": "auto",
        "swap": True,
    },
    "launch": {"raster": None, "swizzle": None, "split_k": 2, "pdl": True},
    "problem": {"batch": 1, "k": 4096, "m": 16, "n": 28672},
    "supports": {"raster": ["m"], "swizzle": [1], "split_k": [1, 2, 3, 4, 5, 6, 7, 8], "pdl": [False, True]},
    "key": "0" * 24,
    "toolchain": {"id": "0" * 12, "nvcc": "13.0.88", "host": "g++ 12.2.0", "cutlass": "4.2.0"},
    "report": {
        "registers": 56,
        "spill_bytes": 0,
        "smem_bytes": 102480,
        "stages": 5,
        "threads": 160,
        "tma": True,
        "wgmma": True,
        "ptxas_warnings": [],
        "compile_seconds": 4.0,
    },
    "sha256": dict.fromkeys(("kernel.cu", "kernel.cubin", "planner.so"), hashlib.sha256().hexdigest()),
}


def test_artifact_format_1(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps(MANIFEST_1))
    for name in MANIFEST_1["sha256"]:
        (tmp_path / name).touch()
    kernel = cutgen.load(tmp_path)
    assert kernel.spec.inputs == (Input("bias", "n", "bf16"),)
    assert (kernel.config.tile, kernel.launch.split_k, kernel.problem["n"]) == ((64, 16, 128), 2, 28672)
    assert json.loads(json.dumps(kernel.artifact.manifest())) == MANIFEST_1
