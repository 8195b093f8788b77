"""Row steps without a GPU: the standalone kernel's own source on the host, and the planners."""

import pytest

from cutgen.core.errors import Refused, WrongResult
from cutgen.core.spec import Problem
from cutgen.families import family
from cutgen.gpu.samples import Sample
from tests import catalog
from tests.compile.test_planner import GIB, plan_packed, steps
from tests.host import HostKernel
from tests.row_steps import ALONE, FAULTS, GEMMS, TABLES, with_fault


def _judge(recipe, kernel):
    cases = family(recipe.spec.family).cases(recipe)
    samples = (Sample(recipe.spec, case, seed) for seed, case in enumerate(cases))
    return sum(sample.judge(kernel.run(sample)).elements for sample in samples)


@pytest.mark.parametrize("flags", [*ALONE.values(), TABLES["ampere"]], ids=[*ALONE, "table"])
def test_every_case_is_right_on_the_host(toolchain, tmp_path, flags):
    recipe = catalog.recipe(flags)
    assert _judge(recipe, HostKernel(recipe, toolchain, tmp_path)) > 1000


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(toolchain, tmp_path, fault):
    name, _, *change = FAULTS[fault]
    recipe = catalog.recipe(ALONE[name])
    text = with_fault(family("norm").source(recipe).text, *change)
    with pytest.raises(WrongResult):
        _judge(recipe, HostKernel(recipe, toolchain, tmp_path, text))


@pytest.fixture
def plan(built):
    """Plans a call of a GEMM. A keyword changes a size, or some fields of a tensor."""

    def run(flags, **changes):
        kernel = built(flags)
        signature = family(kernel.spec.family).signature(kernel.spec)
        sizes = {name: value for name, value in changes.items() if isinstance(value, int)}
        scalars = {own.name: {"address": 0, "value": 1} for own in signature.arguments if own.is_scalar}
        return plan_packed(kernel, signature, Problem.of(**kernel.problem.to_json() | sizes), scalars | changes)

    return run


@pytest.mark.parametrize(
    ("name", "sizes", "launches"),
    [
        ("qkv", {}, ["main"]),
        ("qkv_int4", {}, ["main"]),
        ("qkv_sparse_persistent", {}, ["main", "norm"]),
        ("latent", {"n": 576}, ["main", "norm"]),
        ("latent_cache", {}, ["main"]),
        ("router", {"n": 128}, ["main"]),
        ("router", {"n": 132}, ["main", "norm"]),
        ("argmax", {"n": 64}, ["main"]),
        ("sample", {}, ["main", "merge"]),
    ],
)
def test_launches(built, plan, name, sizes, launches):
    assert steps(plan(GEMMS[name][0], **sizes)) == launches
    assert built(GEMMS[name][0]).artifact.report.spill_bytes <= 16


@pytest.mark.parametrize(("name", "launches"), [("persistent", ["main"]), ("swapped", ["copy", "main"])])
def test_a_table_is_gathered_only_where_the_kernel_cannot_pick_its_rows(plan, name, launches):
    assert steps(plan(TABLES[name])) == launches


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qkv", {"n": 4000}, "not a whole number of heads of 128"),
        ("qkv", {"kv_heads": 17}, "only 32 heads"),
        ("qkv", {"pages": 1 << 30}, "a cache holds at most"),
        ("qkv", {"k_cache": {"address": 300 * GIB}}, "k_cache overlaps out"),
        ("qkv", {"k_cache": {"col_stride": 64}}, "k_cache's strides make its elements overlap"),
        ("qkv", {"v_cache": {"row_stride": 1028}}, "v_cache's rows must be contiguous and aligned to 16 bytes"),
        ("qkv", {"slots": {"address": 400 * GIB}}, "k_cache overlaps slots"),
        ("qkv", {"positions": {"address": 0}}, "positions is a null pointer"),
        ("qkv", {"eps": {"address": 0, "value": -1}}, "eps must not be negative"),
        ("latent", {"n": 600}, "a latent row is a multiple of 64 columns, and at least 576"),
        ("latent", {"n": 8256}, "at most 8192 columns"),
        ("router", {"n": 7}, "from 8 to 8192 experts"),
        ("argmax", {"n": 0}, "at least one column"),
        ("argmax", {"col_offset": 2**31 - 100}, "col_offset must be from 0"),
    ],
)
def test_refusals(plan, name, changes, message):
    with pytest.raises(Refused, match=message):
        plan(GEMMS[name][0], **changes)
