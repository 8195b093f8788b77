"""Files as each format stored them. They must keep opening, so never edit one to make a test pass."""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import cutgen
from cutgen.core.spec import Input, Recipe
from cutgen.export import folder
from cutgen.jit.artifact import Artifact
from cutgen.store import runs
from cutgen.tune.journal import Journal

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


def write_artifact_1(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "manifest.json").write_text(json.dumps(MANIFEST_1))
    for name in MANIFEST_1["sha256"]:
        (folder / name).touch()


def test_artifact_format_1(tmp_path):
    write_artifact_1(tmp_path)
    kernel = cutgen.load(tmp_path)
    assert kernel.spec.inputs == (Input("bias", "n", "bf16"),)
    assert (kernel.config.tile, kernel.launch.split_k, kernel.problem["n"]) == ((64, 16, 128), 2, 28672)
    assert json.loads(json.dumps(kernel.artifact.manifest())) == MANIFEST_1


MANIFEST_2 = MANIFEST_1 | {
    "format": 2,
    "spec": MANIFEST_1["spec"]
    | {"out_dtype": "e4m3", "traits": {"amax": True, "scale_out": "tensor", "store": ["half:bf16=gate"]}},
}


def test_artifact_format_2(tmp_path):
    write_artifact_1(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(MANIFEST_2))
    kernel = cutgen.load(tmp_path)
    options = {"activation": "swiglu", "bias": True, "constant_b": True, "scale_out": "tensor", "amax": True}
    assert kernel.spec == cutgen.check(store="half=gate", **options).recipe.spec
    assert json.loads(json.dumps(kernel.artifact.manifest())) == MANIFEST_2


def row_1(first_m, split_k):
    launch = {"raster": None, "swizzle": None, "split_k": split_k, "pdl": True}
    passed = {"card": "NVIDIA H200", "cases": 18, "elements": 9, "largest_error": 0.01, "cosine": 1.0}
    return {"first_m": first_m, "kernel": "up", "launch": launch, "verification": passed}


DISPATCH_1 = {
    "kind": "dispatch",
    "format": 1,
    "card": "NVIDIA H200",
    "toolchain": MANIFEST_1["toolchain"],
    "layers": {"gate_up_proj": {"n": 28672, "k": 4096, "rows": [row_1(1, 4), row_1(17, None)]}},
    "not_tuned": {"experts": "there are no grouped kernels for experts yet."},
}


def test_dispatch_format_1(tmp_path):
    write_artifact_1(tmp_path / "kernels/up")
    (tmp_path / "dispatch.json").write_text(json.dumps(DISPATCH_1))
    tuned = cutgen.load(tmp_path)
    assert [tuned["gate_up_proj"].kernel_for(m).launch.split_k for m in (1, 16, 17, 10**6)] == [4, 4, None, None]
    assert tuned.not_tuned == DISPATCH_1["not_tuned"]


PLACE_1 = {"layer": "up", "m": 16, "n": 512, "k": 256, "batch": 1}
OPTIONS_1 = {
    "arch": "sm_90a",
    "mainloop": "cute",
    "tile": "64x16x128",
    "stages": "5",
    "cluster": "1x1",
    "schedule": "cooperative",
    "smem_swizzle": "auto",
    "swap": "on",
    "raster": "auto",
    "swizzle": "auto",
    "split_k": "2",
    "pdl": "on",
}
RESULTS_1 = {
    "kind": "results",
    "format": 1,
    "title": "small",
    "card": "NVIDIA H200",
    "driver": "13.0",
    "toolchain": MANIFEST_1["toolchain"],
    "ceilings": {"bytes_per_second": 4e12, "flops_16bit": 9e14},
    "seconds": 3.0,
    "kernels": 1,
    "layers": {"up": {"dtype": "bf16", "epilogue": "acc", "input": []}},
    "points": [
        {
            **PLACE_1,
            "count": 2,
            "dtype": "bf16",
            "epilogue": "acc",
            "kernel": "up",
            "options": OPTIONS_1,
            "seconds": 2e-6,
            "flops": 4194304,
            "bytes": 286720,
            "baseline": "cuBLAS",
            "baseline_seconds": 4e-6,
            "why_no_baseline": None,
            "fastest_seconds": 2e-6,
            "unconstrained_seconds": None,
        }
    ],
    "trials": [{**PLACE_1, "options": OPTIONS_1, "seconds": None, "failure": "KernelHung", "message": "no answer"}],
    "not_tuned": {},
    "notes": [],
}


def test_results_format_1(cli):
    Path("results.json").write_text(json.dumps(RESULTS_1))
    status, report = cli("report", ".", "--json")
    assert (status, report["points"][0]["ratio"], report["failures"]) == (0, 2.0, RESULTS_1["trials"])


JOURNAL_1 = """
    PRAGMA application_id = 1668641895;
    PRAGMA user_version = 1;
    CREATE TABLE results (setting, stage, subject, result, PRIMARY KEY (setting, stage, subject));
    INSERT INTO results VALUES ('{"name":"H200","sms":132}', 'ceilings', '{"entrants":[]}',
                                '{"bytes_per_second": 4e12, "flops_16bit": 9e14}');
"""


def test_journal_format_1(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database:
        database.executescript(JOURNAL_1)
    with Journal(tmp_path / "journal.sqlite", {"sms": 132, "name": "H200"}) as journal:
        assert journal.get("ceilings", {"entrants": []}) == {"bytes_per_second": 4e12, "flops_16bit": 9e14}


RUNS_1 = {
    "kind": "runs",
    "format": 1,
    "runs": [
        {
            "code": hashlib.sha256(b"cubinplanner").hexdigest()[:24],
            "launch": MANIFEST_1["launch"],
            "problem": {"batch": 1, "k": 512, "m": 16, "n": 256},
            "stage": "verification",
            "passed": True,
            "result": {"card": "H200", "cases": 18, "elements": 9, "largest_error": 0.01, "cosine": 1.0},
        }
    ],
}


def test_runs_format_1(tmp_path):
    (tmp_path / "runs.json").write_text(json.dumps(RUNS_1))
    files = {"kernel.cu": b"source", "kernel.cubin": b"cubin", "planner.so": b"planner"}
    artifact = Artifact(tmp_path, "up", Recipe.from_json(MANIFEST_1), {}, "", {}, None, files)
    assert runs.results_of(artifact, "verification") == [RUNS_1["runs"][0]["result"]]


EVIDENCE_1 = {
    "kind": "evidence",
    "format": 1,
    "name": "net",
    "to": "c",
    "files": {"old.so": hashlib.sha256(b"old").hexdigest()},
}


def test_evidence_format_1(tmp_path):
    (tmp_path / "evidence.json").write_text(json.dumps(EVIDENCE_1))
    (tmp_path / "old.so").write_bytes(b"old")
    folder.check(tmp_path, "net", "c")
    folder.write(tmp_path, "net", "c", {"new.so": b"new"}, {})
    assert {path.name for path in tmp_path.iterdir()} == {"evidence.json", "new.so"}
