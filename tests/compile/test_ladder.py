"""The ladder and `solve`, as far as they go without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cutgen.export import leetgpu
from cutgen.jit.toolchain import find_cuda_program


def test_a_rung_that_is_wrong_is_not_timed(fake_driver, tmp_path):
    """The stand-in driver launches nothing, so every output is left unwritten."""
    environment = os.environ | {"LD_LIBRARY_PATH": str(fake_driver), "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "cutgen", "ladder", "--shape", "64x64x64", "--rungs", "1-4,6a", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    found = json.loads(done.stdout)
    assert (done.returncode, found["ok"], found["card"], found["plot"]) == (1, False, "NVIDIA Fake", None)
    assert [row["smem_bytes"] for row in found["rungs"]] == [0, 8192, 8192, 16640, 0]
    for row in found["rungs"]:
        assert (row["registers"] > 0, row["spill_bytes"], row["verified"], row["seconds"]) == (True, 0, False, None)
        assert "never written" in row["error"]


@pytest.mark.parametrize(("arch", "instruction"), [("sm_75", "HMMA.1688.F32"), ("sm_90", "HMMA.16816.F32")])
def test_solve_compiles_alone_to_tensor_core_code(toolchain, tmp_path, arch, instruction):
    command = [toolchain.nvcc.path, "-ccbin", toolchain.host.path, f"-arch={arch}", "-Werror=all-warnings", "-c"]
    source = leetgpu.write(tmp_path / "solve.cu")
    log = subprocess.run([*command, "-Xptxas=-v", source], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert log.stderr.count(" 0 bytes spill stores") == log.stderr.count("spill stores") == 5
    environment = os.environ | {"NVDISASM_PATH": str(find_cuda_program("nvdisasm").parent)}
    sass = subprocess.check_output([find_cuda_program("cuobjdump"), "-sass", tmp_path / "solve.o"], env=environment)
    assert all(instruction.encode() in function for function in sass.split(b"Function :")[1:])
    assert instruction.encode() in sass
