"""A part of the survey: all of the quick cute and mma.sync kernels, and a few of the builder's."""

import subprocess

import pytest

from cutgen.gpu import disturbers
from cutgen.gpu.ceilings import INSTRUCTIONS, ptx
from tests import survey


def test_check_and_the_compiler_agree():
    names = ["builder_default", "builder_every_input", "builder_192_cooperative", "builder_5_stages"]
    names += ["builder_blocks_swapped", "builder_int8_zeros"]
    names += ["blackwell_default", "blackwell_every_input", "blackwell_fp8"]
    names += [name for name in survey.FLAGS if name.startswith(("cute", "mma"))]
    assert dict(survey.disagreements(names)) == dict.fromkeys(names)


def test_the_ceiling_kernels_assemble_at_full_rate(toolchain, tmp_path):
    (tmp_path / "ceilings.ptx").write_text(ptx())
    command = [toolchain.nvcc.path, "-cubin", "-arch=sm_90a", "-Xptxas=-v", "ceilings.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert log.count(" 0 bytes spill stores") == 2
    assert "serialized" not in log


@pytest.mark.parametrize("types", INSTRUCTIONS, ids="-".join)
def test_the_other_chips_ceiling_kernels_assemble(toolchain, tmp_path, types):
    (tmp_path / "ceilings.ptx").write_text(ptx(INSTRUCTIONS[types]))
    command = [toolchain.nvcc.path, "-cubin", f"-arch={INSTRUCTIONS[types].target}", "-Xptxas=-v", "ceilings.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert log.count(" 0 bytes spill stores") == 2


@pytest.mark.parametrize(("arch", "has_pdl"), [("sm_80", False), ("sm_90", True)])
def test_the_disturbers_assemble(toolchain, tmp_path, arch, has_pdl):
    (tmp_path / "disturbers.ptx").write_text(disturbers.ptx(has_pdl))
    command = [toolchain.nvcc.path, "-cubin", f"-arch={arch}", "-Xptxas=-v", "disturbers.ptx"]
    assert "busy_neighbour" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize("scale", ["1x128", "tensor"])
def test_the_default_kernel_with_a_scaled_output_does_not_spill(built, scale):
    assert built(f"--scale-out {scale}").artifact.report.spill_bytes == 0
