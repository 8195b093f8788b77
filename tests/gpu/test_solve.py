"""The exported `solve`, compiled with the toolkit alone and called from plain C++."""

import random
import subprocess
from pathlib import Path

import pytest

from cutgen.core.errors import MachineLacks
from cutgen.export import leetgpu
from cutgen.jit.toolchain import find_toolchain, toolkit_root


def cases():
    """M, N, K, alpha, beta, and how many elements each matrix starts into its allocation."""
    found = [(0, 8, 8, 1, 1, 0), (8, 0, 8, 1, 1, 0), (1, 1, 1, 1, 0, 0), (2, 2, 3, 1, 0, 0), (1, 4099, 7, 1, 1, 0)]
    found += [(4099, 1, 9, 1, 1, 0), (24, 40, 8200, 0.125, 1, 0), (23, 41, 8201, 0.125, 1, 0)]
    # Each tile size: whole, ragged, odd and unaligned; with nothing to sum; and with NaN wherever a factor is zero.
    for m, n, k in ((128, 192, 512), (1280, 1536, 192), (1792, 2304, 320)):
        found += [(m, n, k, 1, 0, 0), (m + 3, n + 8, k + 8, 0.5, -2, 0), (m + 1, n + 3, 77, -1.5, 0.25, 0)]
        found += [(m, n, 40, 1, 0, 1), (m, n, 0, 3, 0.5, 0), (m, n + 1, 0, 3, 0, 0), (m, n, 16, 0, 2, 0)]
        found += [(m, n, depth, 1, 0, 0) for depth in (32, 64, 96, 128, 256)]  # each stage is the last in turn
    rng = random.Random(0)
    for _ in range(40):
        step = rng.choice([1, 8])
        m, n, k = rng.randint(1, 300), step * rng.randint(1, 300 // step), step * rng.randint(1, 300 // step)
        found.append((m, n, k, rng.choice([1, -0.5]), rng.choice([0, 1, 1.5]), rng.choice([0, 0, 0, 1, 4, 7])))
    return found


def build_harness(folder, target):
    try:
        toolchain = find_toolchain()
    except MachineLacks as error:
        pytest.skip(str(error))
    harness = Path(__file__).with_name("solve_harness.cpp")
    command = [toolchain.nvcc.path, "-ccbin", toolchain.host.path, "-O3", target, leetgpu.write(folder / "solve.cu")]
    subprocess.run([*command, harness, f"-L{toolkit_root(toolchain.nvcc)}/lib", "-o", folder / "harness"], check=True)
    return folder / "harness"


# The driver compiles Turing's PTX for this card, which runs the code that a Turing card would.
@pytest.mark.parametrize("target", ["-arch=native", "-gencode=arch=compute_75,code=compute_75"])
def test_solve_is_exact(tmp_path, target):
    lines = [" ".join(map(str, case)) for case in cases()]
    harness = build_harness(tmp_path, target)
    done = subprocess.run([harness], input="\n".join(lines), capture_output=True, text=True, check=True)
    assert list(zip(lines, done.stdout.splitlines(), strict=True)) == [(line, "ok") for line in lines]
