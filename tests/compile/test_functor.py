"""The generated C++, compiled for the host, against numpy."""

import ctypes
import random
import subprocess

import numpy as np
import pytest
from scipy.special import ndtr

from cutgen.core.dtypes import DTYPES
from cutgen.epilogue.bounds import Bounds, bound
from cutgen.epilogue.expr import Call, to_cpp, to_text
from cutgen.jit.render import INCLUDE
from tests.expressions import NAMES, random_expression


def compile_functors(exprs, toolchain, folder):
    source = "#include <cutgen/epilogue/ops.hpp>\nnamespace op = cutgen::op;\n"
    for i, expr in enumerate(exprs):
        body = "\n".join(to_cpp(expr, dict(zip(NAMES, "xyz", strict=True))))
        source += f"static float f{i}(float x, float y, float z) {{ {body} }}\n"
        source += f'extern "C" void run{i}(float* v, int n) {{\n'
        source += f"  for (int j = 0; j < n; ++j) v[j] = f{i}(v[j], v[n + j], v[2 * n + j]); }}\n"
    (folder / "f.cpp").write_text(source)
    command = [toolchain.host.path, "-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", f"-I{INCLUDE}"]
    subprocess.run([*command, "f.cpp", "-o", "f.so"], cwd=folder, check=True)
    library = ctypes.CDLL(folder / "f.so")

    def run(i, values):
        with np.errstate(invalid="ignore"):
            values = np.array(values, np.float32, order="C")
        getattr(library, f"run{i}")(ctypes.c_void_p(values.ctypes.data), values.shape[1])
        return values[0]

    return run


def test_random_expressions(toolchain, tmp_path):
    rng, data = random.Random(0), np.random.default_rng(0)
    exprs = [random_expression(rng) for _ in range(400)]
    run = compile_functors(exprs, toolchain, tmp_path)
    values = (data.standard_normal((3, 600)) * data.choice([0.1, 1, 30], (3, 600))).astype(np.float32)
    values[:, :100] = data.choice([0, 1, -1, 2, np.inf, -np.inf, np.nan], (3, 100))
    tight = []
    for i, expr in enumerate(exprs):
        bounds = bound(expr, {name: Bounds.exactly(row) for name, row in zip(NAMES, values, strict=True)})
        assert bounds.allows(run(i, values), np.float32).all(), to_text(expr)
        with np.errstate(invalid="ignore"):
            tight.append(np.mean(np.isclose(bounds.low, bounds.high, rtol=1e-3, atol=1e-3, equal_nan=True)))
    assert np.mean(tight) > 0.9  # bounds that allowed anything would prove nothing


@pytest.mark.parametrize(("dtype", "half_a_step"), [("bf16", 2**-9), ("fp16", 2**-12)])
def test_fast_gelu_is_within_the_rounding_of_every_16_bit_input(toolchain, tmp_path, dtype, half_a_step):
    with np.errstate(invalid="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype].numpy).astype(np.float64)
    got = compile_functors([Call("gelu_16bit", ("acc",))], toolchain, tmp_path)(0, [x, x, x]).astype(np.float64)
    finite = np.isfinite(x)
    exact = x[finite] * ndtr(x[finite])
    underflow = 2.0**-126 if dtype == "bf16" else 2.0**-27
    assert (np.abs(got[finite] - exact) <= np.abs(exact) * half_a_step / 2 + underflow).all()
    np.testing.assert_array_equal(got[~finite], np.maximum(x[~finite], 0))
