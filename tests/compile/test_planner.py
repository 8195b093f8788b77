"""Real planners, run against an imagined GPU."""

import ctypes
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from cutgen.core import shapes
from cutgen.core.arch import ARCHS
from cutgen.core.errors import Refused
from cutgen.core.signature import Tensor
from cutgen.core.spec import Launch, Problem
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.kernels.sm80_mma.cost import planned_splits
from cutgen.families.gemm.kernels.sm90.cost import describe
from cutgen.jit.artifact import PLANNER
from cutgen.jit.planner import Clear, DeviceFacts, Planner
from cutgen.jit.render import INCLUDE
from cutgen.jit.toolchain import toolkit_root
from tests import catalog

GIB = 1 << 30
ACCEPTS, REJECTS = (ctypes.CFUNCTYPE(ctypes.c_int)(lambda status=status: status) for status in (0, 1))
WITH_TMA = ["builder_default", "cute_default", "blackwell_default"]


@pytest.fixture
def plan(built):
    """Plans a call on packed, separate tensors. A keyword replaces one, or some of its fields."""

    def run(name, m=256, n=512, k=128, batch=1, launch=None, encode=ACCEPTS, workspace=(256, 100 * GIB), **changes):
        kernel, problem = built(name), Problem.gemm(m, n, k, batch)
        signature, tensors = GEMM.signature(kernel.spec), []
        for i, argument in enumerate(signature.arguments):
            rows, cols = argument.shape(problem)
            strides = (cols, 1) if argument.row_major else (1, rows)
            tensor = Tensor(value=1) if argument.is_scalar else Tensor((i + 1) * 100 * GIB, *strides, rows * cols)
            tensors.append(tensor._replace(**changes.get(argument.name, {})))
        clusters = (0, *(132 // size for size in range(1, 9)))
        facts = DeviceFacts(132, clusters, ctypes.cast(encode, ctypes.c_void_p))
        planner = Planner(kernel.artifact.files[PLANNER])
        return planner.plan(signature, problem, tensors, launch or kernel.launch, facts, workspace)

    return run


def plan_packed(kernel, signature, problem, changes, apart=100 * GIB, launch=None):
    """Plans a call on packed tensors that lie `apart`. `changes` replaces some fields of the ones it names."""
    tensors = []
    for i, argument in enumerate(signature.arguments):
        stack, row, col = shapes.packed_strides(argument, signature.full_shape(argument, problem))[:3]
        tensors.append(Tensor((i + 1) * apart, row, col, stack)._replace(**changes.get(argument.name, {})))
    facts = DeviceFacts(132, (0, *(132 // size for size in range(1, 9))), ctypes.cast(ACCEPTS, ctypes.c_void_p))
    planner = Planner(kernel.artifact.files[PLANNER])
    return planner.plan(signature, problem, tensors, launch or kernel.launch, facts, (256, GIB))


def steps(plan):
    return ["clear" if isinstance(step, Clear) else step.entry.removeprefix("cutgen_") for step in plan.steps]


@pytest.mark.parametrize("name", [*WITH_TMA, "mma_default"])
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({}, ["main"]),
        ({"m": 0}, []),
        ({"batch": 0}, []),
        ({"k": 0}, ["clear", "clear", "main"]),
        ({"n": 50257}, ["main", "copy"]),
        ({"k": 127}, ["copy", "copy", "main"]),
        ({"a": {"address": GIB + 2}}, ["copy", "main"]),
        ({"m": 1, "a": {"row_stride": 3}}, ["main"]),
        ({"batch": 2, "a": {"batch_stride": 2**31 + 8}}, ["main"]),
        ({"a": {"address": GIB, "row_stride": 640}, "out": {"address": GIB + 256, "row_stride": 640}}, ["main"]),
    ],
    ids=str,
)
def test_steps(plan, name, call, expected):
    assert steps(plan(name, **call)) == expected


@pytest.mark.parametrize("name", WITH_TMA)
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ({"b": {"row_stride": 512, "col_stride": 1}}, "b is row-major .* build with --layout rrr"),
        ({"out": {"row_stride": 1, "col_stride": 256}}, "--layout rcc"),
        ({"a": {"row_stride": 256, "col_stride": 2}}, "one of them must be 1"),
        ({"a": {"address": GIB + 1}}, "a must be aligned to its 2-byte elements"),
        ({"b": {"address": 0}}, "b is a null pointer"),
        ({"a": {"row_stride": -128}}, "negative stride"),
        ({"out": {"row_stride": 8}}, "elements overlap"),
        ({"a": {"address": GIB, "row_stride": 640}, "out": {"address": GIB + 240, "row_stride": 640}}, "overlaps a"),
        ({"m": 2**31}, "sizes must be"),
        ({"k": -1}, "sizes must be"),
        ({"launch": Launch(split_k=2)}, "cannot split K"),
        ({"encode": REJECTS}, "refused a tensor map"),
        ({"workspace": (8, GIB)}, "aligned to 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(plan, name, call, complaint, capfd):
    with pytest.raises(Refused, match=complaint):
        plan(name, **call)
    assert capfd.readouterr().err == ""


def test_too_small_a_workspace_gives_its_size_and_no_steps(plan):
    found = plan("cute_default", n=57, workspace=(256, 100))
    assert (found.workspace_bytes, found.steps) == (256 * 64 * 2, ())


def test_no_dependent_launch_follows_a_clear(plan):
    assert [plan("cute_default", k=k).steps[-1].pdl for k in (0, 8)] == [False, True]


def test_a_batch_that_shares_its_weight_is_one_gemm(plan):
    assert plan("cute_default", m=1, batch=64, b={"batch_stride": 0}).tiles == plan("cute_default", m=64).tiles


@pytest.mark.parametrize("name", ["builder_every_input", "cute_every_input"])
def test_matrix_inputs(plan, name):
    assert steps(plan(name, c={"address": 0}, beta={"value": 0})) == ["main"]
    assert steps(plan(name, c={"address": 300 * GIB})) == ["main"]  # in place
    assert steps(plan(name, residual={"row_stride": 1, "col_stride": 256})) == ["copy", "main"]
    with pytest.raises(Refused, match="c is a null pointer"):
        plan(name, c={"address": 0})
    with pytest.raises(Refused, match="out overlaps c"):
        plan(name, c={"address": 300 * GIB + 16})


def test_split_k_is_a_cluster_chosen_to_fill_the_gpu(plan):
    assert plan("cute_decode", m=1, n=2048, k=8192).steps[0].cluster == (4, 1, 1)
    assert plan("cute_decode", m=1, launch=Launch(split_k=7)).steps[0].cluster == (7, 1, 1)
    assert plan("cute_decode_swiglu", m=1, n=2048, k=8192).steps[0].cluster == (1, 1, 1)  # batch-invariant


def test_mma_sync_splits_k_through_the_workspace(plan):
    found = plan("mma_decode", m=1, n=2048, k=8192)
    assert (steps(found), found.steps[0].grid) == (["main", "reduce"], (32, 8, 1))
    assert found.workspace_bytes == 8 * 2048 * 4
    assert plan("mma_decode", k=600, launch=Launch(split_k=100)).steps[0].grid[1] == 3  # one for each stage of K
    assert steps(plan("mma_swiglu", m=1, n=2048, k=8192)) == ["main"]  # batch-invariant


@pytest.mark.parametrize("shape", [(1, 2048, 8192), (40, 640, 3000), (300, 300, 700), (1, 64, 64)])
def test_the_cost_model_splits_as_the_planner_does(plan, built, monkeypatch, shape):
    monkeypatch.setitem(ARCHS, "sm_80", replace(ARCHS["sm_80"], typical_sms=132))
    for name in ("mma_decode", "mma_default"):
        kernel = built(name)
        main = next(step for step in plan(name, *shape).steps if step.entry == "cutgen_main")
        assert main.grid[1] == planned_splits(kernel.spec, kernel.config, Problem.gemm(*shape))


@pytest.mark.parametrize(("m", "n"), [(1, 128), (150, 4096), (333, 6144), (420, 9000), (1100, 3584), (3000, 28672)])
@pytest.mark.parametrize("name", ["cute_resident", "cute_side_by_side"])
def test_the_cost_model_narrows_a_tile_as_the_planner_does(plan, built, name, m, n):
    kernel = built(name)
    _, work = describe(kernel.spec, kernel.config, Problem.gemm(m, n, 128), kernel.launch)
    assert plan(name, m, n).tiles == round(work.whole_waves * work.wave_blocks) + work.last_blocks


@pytest.mark.parametrize(
    ("name", "call", "complaint"),
    [
        ("mma_int8", {"k": 131072}, "can overflow int32"),
        ("mma_default", {"launch": Launch(pdl=True)}, "cannot be launched with PDL"),
        ("blackwell_default", {"m": 8, "n": 8, "k": 8, "batch": 65536}, "batch is at most 65535"),
        ("blackwell_default", {"n": 1 << 25, "launch": Launch(raster="m")}, "the other --raster"),
    ],
)
def test_other_chips_limits(plan, name, call, complaint):
    with pytest.raises(Refused, match=complaint):
        plan(name, **call)


def test_two_sm_tiles_launch_in_pairs(plan):
    main = plan("blackwell_fp8", m=300, n=256, launch=Launch(raster="m")).steps[0]
    assert (main.grid, main.cluster[0]) == ((4, 2, 1), 2)


def test_planners_load_apart_and_keep_no_file_open(built):
    libraries = {name: built(name).artifact for name in ("cute_default", "cute_decode")}
    before = len(list(Path("/proc/self/fd").iterdir()))
    for padding in range(1, 4):  # different bytes, so that each is loaded anew
        for artifact in libraries.values():
            assert Planner(artifact.files[PLANNER] + bytes(padding)).smem_bytes == artifact.report.smem_bytes
    assert len(list(Path("/proc/self/fd").iterdir())) == before


@pytest.mark.parametrize(
    ("name", "n", "expected"),
    [
        ("cute_layer_norm", 512, ["main"]),
        ("cute_layer_norm", 520, ["wide", "norm"]),
        ("cute_decode_norm", 512, ["main", "norm"]),
    ],
)
def test_a_norm_takes_a_second_launch_only_beyond_its_cluster(plan, name, n, expected):
    assert steps(plan(name, n=n)) == expected


@pytest.mark.parametrize(
    ("name", "call", "complaint"),
    [
        ("cute_blocks_swiglu", {"out_scale": {"address": 300 * GIB}}, "out overlaps out_scale"),
        ("cute_blocks_swiglu", {"b_scale": {"address": 0}}, "b_scale is a null pointer"),
        ("cute_blocks_swapped", {"out_scale": {"value": 0}}, "out_scale must be positive"),
        ("cute_int8_sums", {"k": 131072}, "can overflow"),
        ("cute_stored", {"before": {"address": 100 * GIB}}, "before overlaps a"),
        ("cute_layer_norm", {"eps": {"value": -1}}, "eps must not be negative"),
        ("cute_layer_norm", {"n": 4096, "total": {"address": 300 * GIB}}, "out overlaps total"),
    ],
)
def test_refusals_of_scales_and_further_outputs(plan, name, call, complaint):
    with pytest.raises(Refused, match=complaint):
        plan(name, **call)


def _with_inputs(start, count):
    names = [f"v{i}" for i in range(count)]
    return f"--epilogue {'+'.join([start, 'residual', *names])} {' '.join(f'--input {name}:n' for name in names)}"


_BLOCKS = "--dtype e4m3 --scale-a 1x128 --scale-b 128x128"
_STORES = "--store x=gate --store y=up"


@pytest.mark.parametrize("kernel", ["--tile 128x256x128", "--swap on --tile 256x16x128"])
@pytest.mark.parametrize(
    "flags",
    [
        f"{_with_inputs('gate*up', 10)} --bias",
        f"{_with_inputs('gate*up', 11)} {_BLOCKS} --amax --scale-out 1x128",
        f"{_with_inputs('gate*up', 1)} {_BLOCKS} --amax --scale-out 1x128 --norm-stage begin {_STORES}",
        f"{_with_inputs('acc', 7)} {_BLOCKS} --qk-norm --rope neox --kv-cache",
        f"{_with_inputs('acc', 1)} {_BLOCKS} --qk-norm --rope neox --kv-cache --store x=acc --store y=acc",
        f"{_with_inputs('acc', 11)} {_BLOCKS} --reduce sample",
    ],
)
def test_the_fullest_epilogues_fit_a_launchs_parameters(toolchain, kernel, flags):
    text = GEMM.source(catalog.recipe(f"{flags} {kernel} --mainloop cute")).text
    includes = [f"-I{path}" for path in (INCLUDE, toolkit_root(toolchain.nvcc) / "include")]
    subprocess.run(
        [toolchain.host.path, "-std=c++17", "-fsyntax-only", *includes, "-xc++", "-"], input=text, text=True, check=True
    )
