"""Choices, rules and runs for the chips other than Hopper."""

import itertools
import random
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cutgen
from cutgen.core.arch import ARCHS
from cutgen.core.errors import WrongResult
from cutgen.core.options import OPTIONS
from cutgen.core.spec import Problem, Recipe
from cutgen.cute.kernels import layouts_of
from cutgen.families.base import Case
from cutgen.families.gemm import GEMM
from cutgen.gpu.samples import Sample
from tests import catalog, configs, simulation
from tests.unit.test_check import verdict

OTHERS = [name for name in ARCHS if name != "sm_90a"]


@pytest.mark.parametrize(
    ("present", "arch"),
    [
        ([], "sm_90a"),
        ([(7, 5)], "sm_90a"),
        ([(7, 5), (8, 6)], "sm_86"),
        ([(8, 0), (9, 0)], "sm_90a"),
        ([(10, 0)], "sm_100a"),
        ([(12, 1)], "sm_89"),  # sm_120a's code would not load there
    ],
    ids=str,
)
def test_the_default_chip_is_the_one_present(gpus_present, present, arch):
    gpus_present += present
    assert cutgen.check().recipe.config.arch == arch


@pytest.mark.parametrize(
    ("arch", "codes"),
    [
        ("sm_80", ["cubin", "cubin", "PTX", "PTX", "PTX"]),
        ("sm_89", [None, "cubin", "PTX", "PTX", "PTX"]),
        ("sm_90a", [None, None, "cubin", None, None]),
        ("sm_120a", [None, None, None, None, "cubin"]),
    ],
)
def test_what_runs_where(arch, codes):
    assert [ARCHS[arch].code_for(gpu) for gpu in ((8, 0), (8, 9), (9, 0), (10, 0), (12, 0))] == codes


@pytest.mark.parametrize(("arch", "limit", "most"), [("80", "166,912", 5), ("86", "101,376", 3), ("120", "101,376", 3)])
def test_each_chip_has_its_own_shared_memory(arch, limit, most):
    message = verdict(f"--arch {arch} --tile 128x128x64 --stages 6").problems[0].message
    assert f"need 196,608 bytes of shared memory, and {limit} are available; at most {most} stages" in message


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--arch sm_80 --mainloop builder", "no builder mainloop for bf16 on sm_80"),
        ("--arch sm_86 --dtype e4m3", "no e4m3 kernels yet for sm_86.*--arch sm_89"),
        ("--arch sm_80 --cluster 2x1", "no clusters"),
        ("--arch sm_80 --schedule pingpong", "always cooperative"),
        ("--arch sm_80 --swap on", "flat tiles"),
        ("--arch sm_120a --pdl on", "no dependent launch"),
        ("--arch sm_80 --split-k 2 --batch-invariant", "never splits K"),
        ("--arch sm_80 --tile 16x64x128 --warp-tile 16x32x64 --batch-invariant", "the tile's K in the warp tile"),
        ("--arch sm_80 --dtype int8 --out-dtype int32 --bias", "with no epilogue"),
        ("--arch sm_80 --out-dtype int32", "accumulators of --dtype int8"),
        ("--arch sm_80 --dtype int8 --accumulate fp32", "Use int32"),
        ("--arch sm_100a --dtype e4m3 --activation swiglu", "cannot gate"),
        ("--arch sm_100a --tile 256x128x64 --cluster 1x1", "256 on two"),
        ("--arch sm_100a --dtype e4m3 --split-k 2", "does not split K"),
        ("--arch sm_100a --mainloop builder --tile 256x16x64", "multiple of 32"),
    ],
)
def test_refusals_name_the_cause(flags, complaint):
    with pytest.raises(cutgen.Refused, match=complaint):
        catalog.recipe(flags)


def test_the_nearest_tile_is_in_the_chips_own_steps():
    assert "32x64x64" in verdict("--arch sm_80 --tile 30x64x64").nearest_args


def test_choices_left_out_suit_the_rest():
    def config(flags):
        return catalog.recipe(flags).config

    assert config("--arch sm_80 --shape 1x4096x4096").tile[0] == 16
    assert config("--arch sm_80 --shape 4096x4096x4096").warp_tile[:2] == (64, 64)
    assert config("--arch sm_80 --warp-tile 32x48x32").tile[2] == 32
    assert config("--arch sm_100a --shape 4096x4096x4096").mainloop == "builder"
    assert config("--arch sm_100a --shape 8x4096x4096").swap
    assert config("--arch sm_100a --tile 256x128x64").cluster[0] == 2
    assert [warning.rule for warning in verdict("--arch sm_100a --activation swiglu").warnings] == ["mma-sync"]
    assert config("--arch sm_100a --split-k 4").mainloop == "cute"
    types = [catalog.recipe(f"--arch sm_80 --dtype int8 {more}").spec.out_dtype for more in ("", "--bias")]
    assert types == ["int32", "bf16"]


CHOICES = {
    "tile": ["128x256x64", "256x128x128", "16x64x64", "100x100x100", "512x512x32", "64x80x96", "8x8x8"],
    "warp_tile": ["64x64x32", "16x16x64", "32x80x96", "7x7x7", "256x256x64"],
    "stages": [1, 2, 5, 40],
    "cluster": ["1x1", "2x1", "1x8", "3x3"],
    "schedule": ["cooperative", "stream-k"],
    "mainloop": ["builder", "cute"],
    "smem_swizzle": ["none", "128"],
    "swap": [True, False],
    "split_k": [1, 20],
    "pdl": [True, False],
    "dtype": ["fp16", "tf32", "int8", "e4m3"],
    "layout": ["rrr", "ccc"],
    "activation": ["gelu", "swiglu"],
    "batch_invariant": [True],
    "shape": ["1x4096x4096", "0x0x0"],
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_100a"])
def test_a_choice_is_honoured_or_refused_and_the_nearest_always_passes(arch):
    rng = random.Random(arch)
    for _ in range(60):
        given = {"arch": arch} | {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.25}
        found = cutgen.check(**given)
        nearest = verdict(shlex.join(found.nearest_args))
        assert (nearest.ok, nearest.spills, nearest.recipe.config.arch) == (True, False, arch), given
        if found.ok:
            chosen = GEMM.options_of(found.recipe)
            assert found.smem_bytes <= ARCHS[arch].smem_per_block
            assert Recipe.from_json(found.recipe.to_json()) == found.recipe
            for name in given.keys() - {"activation"}:
                assert chosen[name] == OPTIONS[name].parse(given[name]), given


def test_sm_120_has_the_code_of_sm_89():
    def code(arch):
        lines = cutgen.generate(arch=arch, tile="128x128x32", warp_tile="64x64x32", stages=3, bias=True).splitlines()
        return [line for line in lines if not line.startswith("//")]

    assert code("sm_120a") == code("sm_89")


@pytest.mark.parametrize(("fault", "complaint"), [(1, "is 268435457"), (None, "never written")])
def test_an_int32_sum_is_judged_exactly(fault, complaint):
    spec = catalog.recipe("--arch sm_80 --dtype int8").spec
    sample = Sample(spec, Case(Problem.gemm(2, 2, 16384)))
    sample.view("a")[0, 0] = sample.view("b")[0, :, 0] = -128  # a sum of 2^28, where fp32 steps by 32
    sample.view("a")[0, 1], sample.view("b")[0, 0, 1] = np.eye(1, 16384), -1  # and one of -1
    after = sample.memory.copy()
    out = sample.view("out", after)
    out[...] = sample.view("a").astype(np.int64) @ sample.view("b").astype(np.int64)
    assert (out[0, 1, 1], sample.judge(after).largest_error) == (-1, 0)
    out[0, 0, 0] = out[0, 0, 0] + fault if fault else sample.view("out")[0, 0, 0]
    with pytest.raises(WrongResult, match=complaint):
        sample.judge(after)


@pytest.mark.parametrize("arch", OTHERS)
@pytest.mark.parametrize("m", [1, 100, 4096])
def test_the_space_is_valid_and_holds_the_default(arch, m):
    default = cutgen.check(arch=arch, shape=(m, 4096, 4096)).recipe
    recipes = GEMM.space(default.spec, default.problem, {"arch": [arch]}).recipes
    assert default.config in [recipe.config for recipe in recipes[:16]]
    for recipe in recipes[:: len(recipes) // 5]:
        assert replace(cutgen.check(**GEMM.options_of(recipe)).accepted(), problem=default.problem) == recipe


def test_a_sweep_races_warp_tiles_and_says_what_ran(cli, executor, monkeypatch):
    ran = {"code": "sm_80 PTX, compiled by the driver for sm_90", "on_own_chip": False}
    monkeypatch.setattr(simulation, "VERIFICATION", simulation.VERIFICATION | ran)
    lists = "--tile", "128x128x64", "--warp-tile", "64x64x64,64x32x64,48x48x64"
    status, found = cli(
        "sweep", "--arch", "80", "--dtype", "int8", "--shape", "512x512x512", *lists, "-o", "run", "--json"
    )
    assert status == 0
    assert {effect["value"] for effect in found["effects"] if effect["parameter"] == "warp_tile"} == {
        "64x64x64",
        "64x32x64",
    }
    notes = Path("run/results.json").read_text()
    assert ran["code"] in notes
    assert "--warp-tile 48x48x64 is in no candidate" in notes
    assert "warp tile 64x" in cli("report", "run")[1]


def test_a_sweep_is_for_one_chip(cli):
    status, text = cli("sweep", "--arch", "80,86", "--shape", "8x8x8", "--dry-run")
    assert (status, "one --arch" in text) == (2, True)


@pytest.mark.parametrize("arch", ["sm_86", "sm_100a"])
def test_a_model_is_tuned_for_the_chip(cli, executor, arch):
    model = configs.write_model(configs.LLAMA)
    assert cli("tune", model, "--arch", arch, "--m", "1,64", "--top", "4", "-o", "tuned")[0] == 0
    tuned = cutgen.load("tuned")
    assert "gate_up_proj" in tuned
    assert {layer.kernel_for(m).config.arch for layer in tuned.values() for m in (1, 4096)} == {arch}


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_check_and_layout_agree_on_the_builders_shared_memory(arch):
    """`layout --kernel` is held to the C++ types."""
    tiles, inputs = ("64x16x64", "128x64x32", "128x128x64"), ("acc", "acc + bias", "acc + residual")
    compared = 0
    for tile, epilogue, layout, out, stages in itertools.product(
        tiles, inputs, ("rcr", "rcc"), ("bf16", "fp32"), (3, 11)
    ):
        options = {"tile": tile, "epilogue": epilogue, "layout": layout, "out_dtype": out, "stages": stages}
        if (verdict := cutgen.check(arch=arch, mainloop="builder", cluster="1x1", **options)).ok:
            assert verdict.smem_bytes == layouts_of(verdict.recipe).smem_bytes, options
            compared += 1
    assert compared > 30
