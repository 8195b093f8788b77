"""What the export tests share."""

import importlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from cutgen.store.dispatch import KERNELS, Dispatch, Route, Row
from tests.simulation import VERIFICATION

EXAMPLES = Path(__file__).parents[1] / "examples"

# One kernel for each kind of Signature.
UNUSUAL = {
    "norm": "--family norm --norm rms --residual --scale-out 1x128 --shape 16x512",
    "blocks": "--dtype e4m3 --scale-a 1x128 --scale-b 128x128 --activation swiglu --out-dtype e4m3 --scale-out 1x128 "
    "--amax --shape 18x512x576",
    "rows": "--dtype int8 --scale-a row --scale-b col --zero-a tensor --store before=acc --epilogue relu(acc) "
    "--shape 18x512x576",
    "experts": "--family grouped --routing layer --activation swiglu --dtype e4m3 --scale-a 1x128 --scale-b 128x128 "
    "--shape 18x512x384 --experts 8",
    "packed": "--b-dtype int4 --group-size 64 --zero-b --shape 18x200x576",
    "fp4_experts": "--family grouped --routing layer --activation swiglu --bias --b-dtype nvfp4 --shape 18x160x208",
    "sparse": "--family sparse --bias --shape 18x200x576",
    "paged": "--family attention --paged --lse --head-dim 64 --shape 1x512 --batch 2",
    "qkv": "--qk-norm --rope neox --kv-cache --head-dim 64 --shape 18x512x576 --kv-heads 2",
    "router": "--router softmax --top-k 4 --shape 18x24x576",
    "sample": "--reduce sample --epilogue acc+table[ids] --shape 18x1000x576",
    "embedding": "--family norm --gather --id-dtype int64",
    "positions": "--family positions",
}


def sh(*command, cwd=None, status=0, **environment):
    """What a command prints."""
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=800
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def write_tuned(folder, layers):
    """A tuned folder, from each layer's N, K and kernels by their first M."""
    routes = {}
    for name, (n, k, kernels) in layers.items():
        for kernel in kernels.values():
            kernel.save(folder / KERNELS / kernel.artifact.name)
        rows = (Row(m, kernel.artifact.name, kernel.launch, VERIFICATION) for m, kernel in kernels.items())
        routes[name] = Route(n, k, tuple(rows), constant_b=kernel.spec.constant_b)
    Dispatch("Pretend", kernel.artifact.toolchain, routes, {"experts": "no kernels yet."}).save(folder)
    return folder


def named(kernel, name):
    return type(kernel)(replace(kernel.artifact, name=name))


def import_from(folder, name):
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(folder))


def build_example(folder):
    """An export's example/main.c, by the command at its top."""
    (library,) = folder.glob("lib/*.a")
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Iinclude"
    sh("gcc", *flags, "example/main.c", library, "-ldl", "-lpthread", "-o", "main", cwd=folder)
    return folder / "main"


def build_engine(folder, model, *flags):
    """examples/engine, by the commands at the top of its CMakeLists.txt."""
    source = EXAMPLES / "engine"
    sh(sys.executable, "-m", "cutgen", "pack", model, "-o", folder / "weights")
    sh(sys.executable, "-m", "cutgen", "export", folder / "weights", "--name", "model", "-o", folder / "model", *flags)
    sh(
        "cmake",
        "-S",
        source,
        "-B",
        folder / "build",
        f"-DCMAKE_PREFIX_PATH={folder / 'model'}",
        "-DCMAKE_CXX_FLAGS=-Werror -Wall",
    )
    sh("cmake", "--build", folder / "build")
    return folder / "build" / "engine"
