"""The mma.sync mainloop's rules for FP8 and for 4-bit weights."""

import random
import shlex

import pytest

import cutgen
from cutgen.families.gemm import GEMM
from tests import catalog

BLOCKS = "--arch sm_89 --dtype e4m3 --scale-a 1x128 --scale-b 128x128"
INT4 = "--arch sm_80 --b-dtype int4"


def verdict(flags):
    return cutgen.check(**catalog.options(flags))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--arch sm_89 --dtype e4m3 --scale-out 1x128", "cannot have an 8-bit output"),
        ("--arch sm_89 --norm rms", "cannot have a norm"),
        (f"{INT4} --amax", "cannot have --amax"),
        (f"{BLOCKS} --tile 64x64x192", "tile K is 192, and a block of scales"),
        (f"{BLOCKS} --tile 64x96x128 --warp-tile 32x48x128", "must divide 128"),
        ("--arch sm_89 --dtype e4m3 --tile 64x64x64 --batch-invariant", "promoted every 128"),
        (f"{INT4} --tile 64x64x32", "multiple of 64"),
        (f"{INT4} --tile 16x64x384 --warp-tile 16x32x192", "warp tile K is 192, and a span of scales, 128 deep,"),
        (f"{INT4} --zero-b --activation swiglu --tile 64x48x64", "zero points need a multiple of 32"),
        (f"{INT4} --tile 64x64x128 --smem-swizzle 128", "to be a multiple of 256"),
    ],
)
def test_refusals_name_the_cause(flags, complaint):
    with pytest.raises(cutgen.Refused, match=complaint):
        catalog.recipe(flags)
    assert verdict(shlex.join(verdict(flags).nearest_args)).ok


def test_promotion_takes_a_second_set_of_registers():
    flags = "--arch sm_89 --dtype e4m3 --tile 128x256x128 --warp-tile 64x64x128 --stages 2"
    assert verdict(flags).spills
    assert not verdict(f"{flags} --accumulate fast").spills


@pytest.mark.parametrize(
    "kind", [BLOCKS, "--arch sm_120a --dtype e5m2", INT4, "--arch sm_100a --b-dtype int4 --zero-b"]
)
def test_every_size_has_a_sound_kernel_and_a_space_that_holds_it(kind):
    rng = random.Random(kind)
    for m in (1, 40, 4096):
        more = rng.choice(["", "--activation swiglu", "--batch-invariant", "--epilogue 'acc + residual'"])
        found = verdict(f"{kind} {more} --shape {m}x4096x4096")
        recipe = found.accepted()
        assert not found.warnings
        space = GEMM.space(recipe.spec, recipe.problem, {"arch": [recipe.config.arch]})
        assert recipe.config in [other.config for other in space.recipes[:16]]
