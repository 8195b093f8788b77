"""The rules and choices of true fp32."""

import pytest

import cutgen
from cutgen.core.arch import ARCHS
from cutgen.core.errors import WrongResult
from cutgen.core.spec import Problem
from cutgen.families.checking import check
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.kernels import cost, simt_fma
from cutgen.gpu.samples import Sample
from tests import catalog


def verdict(flags):
    return check(catalog.options(f"--dtype fp32 {flags}"))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("flags", ["", "--shape 1x1x1", "--layout crc --activation swiglu", catalog.EVERY_INPUT])
def test_every_chip_has_a_flawless_kernel_on_its_cuda_cores(arch, flags):
    found = verdict(f"--arch {arch} {flags}")
    assert (found.ok, found.warnings, found.recipe.spec.out_dtype) == (True, (), "fp32")
    assert found.recipe.launch.pdl == (ARCHS[arch].capability >= (9, 0))
    assert "Simt<Spec, Config>" in GEMM.source(found.recipe).text


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--tile 100x128x16", "tile-m"),
        ("--tile 128x48x16", "tile-n"),
        ("--tile 128x96x16 --activation swiglu", "tile-n"),
        ("--tile 128x128x12", "tile-k"),
        ("--tile 64x64x128", "tile-k"),
        ("--tile 128x128x16 --warp-tile 48x64x16", "warp-tile"),
        ("--tile 128x128x16 --warp-tile 64x16x16", "warp-tile"),
        ("--tile 128x128x16 --warp-tile 64x64x8", "warp-tile"),
        ("--tile 256x256x16 --warp-tile 16x32x16", "threads"),
        ("--tile 128x256x64 --arch sm_86", "shared-memory"),
        ("--stages 1", "stages"),
        ("--cluster 2x1", "cluster"),
        ("--swap on", "swap"),
        ("--schedule pingpong", "schedule"),
        ("--smem-swizzle 128", "smem-swizzle"),
        ("--split-k 33", "split-k"),
        ("--split-k 2 --batch-invariant", "split-k"),
        ("--pdl on --arch sm_80", "pdl"),
        ("--mainloop builder", "option"),
        ("--accumulate fp16", "option"),
    ],
)
def test_a_refusal_leads_to_an_fp32_kernel(flags, rule):
    found = verdict(flags)
    assert found.problems[0].rule == rule
    nearest = catalog.recipe(" ".join(found.nearest_args))
    assert nearest.spec.dtype == "fp32"


def test_too_many_sums_are_warned_of():
    assert verdict("--tile 256x256x8 --warp-tile 64x128x8").spills


def test_a_warp_tile_alone_gets_a_tile_to_suit():
    config = verdict("--warp-tile 48x96x8").recipe.config
    assert [whole % part for whole, part in zip(config.tile, (48, 96, 8), strict=True)] == [0, 0, 0]


@pytest.mark.parametrize("shape", [(512, 512, 512), (1, 4096, 4096), (128, 128, 65536), (4096, 4096, 4096)])
def test_the_choice_for_a_shape_keeps_most_sms_busy(shape):
    recipe = cutgen.check(dtype="fp32", shape=shape).accepted()
    splits = simt_fma.planned_splits(recipe.spec, recipe.config, recipe.problem)
    assert cost.blocks_of(recipe.config, recipe.problem) * splits > 100


def test_a_sweep_varies_tiles_and_splits():
    recipes = GEMM.space(verdict("").recipe.spec, Problem.gemm(256, 1024, 4096), {}).recipes
    assert len({recipe.config.tile[:2] for recipe in recipes}) > 8
    assert len({recipe.launch.split_k for recipe in recipes}) > 2


def test_the_verifier_fails_a_kernel_that_rounds_to_tf32():
    recipe = verdict("--tile 32x32x16").recipe
    sample = Sample(recipe.spec, GEMM.cases(recipe)[-1])
    after = sample.memory.copy()
    a, b = sample.view("a"), sample.view("b")
    sample.view("out", after)[...] = a @ b
    sample.judge(after)
    a, b = (((factor.view("u4") + 0x1000) & 0xFFFFE000).view("f4") for factor in (a, b))
    sample.view("out", after)[...] = a @ b
    with pytest.raises(WrongResult):
        sample.judge(after)
