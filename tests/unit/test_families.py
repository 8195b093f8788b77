"""What the frame promises any family, and asks of each."""

import pytest

import cutgen
from cutgen.core import shapes
from cutgen.core.options import OPTIONS
from cutgen.core.signature import Argument, Extent, Signature
from cutgen.core.spec import Recipe
from cutgen.families import FAMILIES

PAGES = Argument("k", "weight", "bf16", Extent("page"), Extent("heads"), stack=Extent("pages"), inner=Extent.fixed(64))
OFFSETS = Argument("offsets", "index", "int32", Extent("batch", plus=1), None)
SCALES = Argument("scales", "output", "fp32", Extent("batch"), Extent("pages", group=4), row_major=False)
SIGNATURE = Signature(("pages", "page", "heads", "batch"), (PAGES, OFFSETS, SCALES), batched=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_takes_shared_options_and_is_in_the_help(name):
    assert OPTIONS.keys() >= FAMILIES[name].TAKES
    assert name in OPTIONS["family"].help


@pytest.mark.parametrize("name", FAMILIES)
def test_its_default_kernel_survives_its_options_and_its_json(name):
    recipe = cutgen.check(family=name).accepted()
    again = cutgen.check(**FAMILIES[name].options_of(recipe)).accepted()
    assert again == recipe == Recipe.from_json(recipe.to_json())


@pytest.mark.parametrize("name", FAMILIES)
def test_another_familys_option_is_refused(name):
    for option in (option for other in FAMILIES.values() for option in other.OPTIONS if other is not FAMILIES[name]):
        if not option.metavar and option.name not in FAMILIES[name].TAKES:
            (problem,) = cutgen.check(family=name, **{option.name: True}).problems
            assert f"does not take {option.flag}" in problem.message


def test_sizes_come_from_the_arrays():
    sizes, is_batch = shapes.infer_sizes(SIGNATURE, {"k": (9, 16, 2, 64), "offsets": (4,)}, {})
    assert (sizes, is_batch) == ({"pages": 9, "page": 16, "heads": 2, "batch": 3}, False)
    assert shapes.accepted_shapes(SCALES, sizes, False) == [(3, 3)]
    assert shapes.packed_strides(SCALES, (3, 3)) == (1, 3)
    with pytest.raises(shapes.Mismatch, match="PAGES x PAGE x HEADS x 64"):
        shapes.check_shape(PAGES, (9, 16, 2, 128), sizes, False)


def test_three_axes_have_any_strides_and_the_fourth_is_contiguous():
    assert shapes.tensor_strides(PAGES, (9, 16, 2, 64), (2048, 64, 1024, 1)) == (64, 1024, 2048)
    with pytest.raises(shapes.Mismatch, match="last axis must be contiguous"):
        shapes.tensor_strides(PAGES, (9, 16, 2, 64), (2048, 1, 1024, 16))
