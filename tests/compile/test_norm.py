"""The norm kernel without a GPU: its own source on the host, its planner's refusals, and its machine code."""

import re
import subprocess

import pytest

from cutgen.core.arch import ARCHS
from cutgen.core.errors import Refused
from cutgen.core.signature import Tensor
from cutgen.families.norm import NORM
from cutgen.families.norm.compute import rows_of
from cutgen.gpu.samples import Sample
from cutgen.jit.artifact import CUBIN, PLANNER
from cutgen.jit.planner import DeviceFacts, Planner
from cutgen.jit.toolchain import find_cuda_program
from tests import catalog
from tests.host import HostKernel
from tests.norms import KERNELS


@pytest.mark.parametrize("name", ["rms_row", "gemma_groups", "layer_fp32", "layer_row", "quantise_groups"])
def test_every_case_is_right_on_the_host(toolchain, tmp_path, name):
    recipe = catalog.recipe(KERNELS[name])
    kernel = HostKernel(recipe, toolchain, tmp_path)
    samples = [Sample(recipe.spec, case, seed) for seed, case in enumerate(NORM.cases(recipe))]
    assert sum(sample.judge(kernel.run(sample)).elements for sample in samples) > 200_000


@pytest.mark.parametrize("arch", ARCHS)
def test_builds_for_every_chip(built, arch):
    kernel = built(f"{KERNELS['gemma_groups']} --arch {arch}")
    assert kernel.artifact.report.spill_bytes == 0
    assert kernel.artifact.recipe.launch.pdl == (not arch.startswith("sm_8"))


def test_rows_move_16_bytes_at_a_time_and_the_next_kernel_starts_first(built, tmp_path):
    if not (dump := find_cuda_program("cuobjdump")):
        pytest.skip("needs cuobjdump")
    (tmp_path / CUBIN).write_bytes(built(KERNELS["rms"]).artifact.files[CUBIN])
    command, environment = [dump, "-sass", "-fun", "cutgen_main", tmp_path / CUBIN], {"PATH": str(dump.parent)}
    sass = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    found = re.findall(r"\b(PREEXIT|ACQBULK|BAR|(?:LDG|STG)\.E\.128|STG)\b", sass)
    early = ["LDG.E.128"] * 2  # the weight, in a launch with --constant-b
    assert found == ["PREEXIT", *early, "ACQBULK", *["LDG.E.128"] * 4, "BAR", *["STG.E.128"] * 2]


@pytest.fixture
def plan(built):
    kernel = built(KERNELS["rms_row"])
    signature, planner = NORM.signature(kernel.spec), Planner(kernel.artifact.files[PLANNER])

    def run(m=16, n=4096, batch=1, **changes):
        tensors = {a.name: Tensor((i + 1) << 44, n if a.cols else 1, 1) for i, a in enumerate(signature.arguments)}
        tensors["eps"] = Tensor(value=1e-5)
        changed = {name: change(tensors) for name, change in changes.items()}
        call = signature, rows_of(m, n, batch), list((tensors | changed).values()), kernel.artifact.recipe.launch
        return planner.plan(*call, DeviceFacts(132))

    return run


@pytest.mark.parametrize(
    ("m", "n", "entry", "grid", "block"),
    [
        (16, 4096, "cutgen_main", 16, (512, 1)),
        (100_000, 128, "cutgen_main", 6250, (16, 16)),
        (16, 4097, "cutgen_norm", 16, (544, 1)),
        (1, 1 << 20, "cutgen_norm", 1, (1024, 1)),
    ],
)
def test_any_size_is_one_launch_with_no_workspace(plan, m, n, entry, grid, block):
    found = plan(m, n, residual_out=lambda t: t["residual"])
    (step,) = found.steps
    assert (step.entry, step.grid[0], step.block[:2], step.pdl, found.workspace_bytes) == (entry, grid, block, True, 0)


def test_no_rows_is_no_launch(plan):
    assert plan(m=0).steps == ()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out": lambda t: t["x"]}, "out overlaps x"),
        ({"residual_out": lambda t: t["residual"]._replace(address=t["residual"].address + 8192)}, "overlaps residual"),
        ({"out_scale": lambda t: t["out"]._replace(row_stride=1)}, "out overlaps out_scale"),
        ({"out_scale": lambda t: t["out_scale"]._replace(row_stride=0)}, "out_scale's strides"),
        ({"x": lambda t: t["x"]._replace(row_stride=1, col_stride=16)}, "x has a stride of 16 along N"),
        ({"norm_weight": lambda t: Tensor()}, "norm_weight is a null pointer"),
        ({"eps": lambda t: Tensor(value=-1.0)}, "eps must not be negative"),
        ({"m": 1 << 20, "batch": 1 << 20}, "rows are too many"),
    ],
)
def test_refusals(plan, changes, message):
    with pytest.raises(Refused, match=message):
        plan(**changes)
