"""Row steps without a GPU: the standalone kernel's own source on the host, and the planners."""

import pytest

from cutgen.core.errors import WrongResult
from cutgen.families import family
from cutgen.gpu.samples import Sample
from tests import catalog
from tests.host import HostKernel
from tests.row_steps import ALONE, FAULTS, TABLES, with_fault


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
