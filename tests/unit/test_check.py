import random
import shlex
import subprocess
import sys

import numpy as np
import pytest

import cutgen
from cutgen.core.options import OPTIONS, to_args
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.kernels.sm90 import wgmma
from cutgen.families.gemm.kernels.sm90.cost import describe
from tests import catalog


def verdict(flags):
    return cutgen.check(**catalog.options(flags))


@pytest.mark.parametrize("name", catalog.VALID)
def test_valid_kernels_pass_and_spell_themselves(name):
    recipe = catalog.recipe(catalog.VALID[name])
    assert catalog.recipe(shlex.join(to_args(GEMM.options_of(recipe)))) == recipe


@pytest.mark.parametrize("name", catalog.INVALID)
def test_invalid_kernels_name_their_rule(name):
    rule, flags = catalog.INVALID[name]
    assert rule in [problem.rule for problem in verdict(flags).problems]


@pytest.mark.parametrize("flags", ["--dtype tf32 --tile 192x8x8", "--tile 64x8x64 --stages 4"])
def test_builder_tiles_that_compile_but_lose_their_swizzle_are_refused(flags):
    assert [problem.rule for problem in verdict(f"--mainloop builder {flags}").problems] == ["tile-n"]


def test_pingpong_at_256_warns_and_suggests_cooperative():
    found = verdict("--tile 128x256x64 --schedule pingpong")
    assert found.spills
    assert "256 accumulator registers" in found.warnings[0].message
    assert found.nearest_args == ("--tile", "128x256x64", "--schedule", "cooperative")


def test_too_many_stages_gives_the_numbers():
    found = verdict("--dtype fp16 --tile 128x256x64 --stages 7")
    assert "need 361,472 bytes of shared memory, and 232,448 are available; at most 4" in found.problems[0].message
    assert found.nearest_args[-2:] == ("--stages", "4")


def test_a_bad_tile_is_one_sentence_and_the_nearest_tile():
    found = verdict("--tile 192x128x64 --schedule cooperative --mainloop builder")
    assert [problem.rule for problem in found.problems] == ["tile-m"]
    assert "256x128x64" in found.nearest_args


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--b-dtype int8", "mixed-type"),
        ("--accumulate fp16", "with --dtype fp16"),
        ("--arch sm_75", "Choose from sm_80"),
        ("--family gem", "Did you mean gemm"),
        ("--shape 8x8", "3 whole numbers"),
        ("--warp-tile 64x64x32", "no warp tile"),
        ("--schedule pingpang", "Did you mean pingpong"),
        ("--tile 128x256", "3 whole numbers"),
        ("--tile 128x0x64", "from 1"),
        ("--batch 2", "needs --shape"),
        ("--activation relu --epilogue acc", "only one"),
        ("--bias --epilogue acc", "never reads bias"),
        ("--input scale:n", "never reads --input scale"),
        ("--input out:n --epilogue 'acc * out'", "cannot be called out"),
        ("--input 'x;y:n'", "name:shape"),
        ("--epilogue bias", "either as acc"),
        ("--epilogue 'acc * gate'", "either as acc"),
        ("--epilogue 'gate * up + bias'", "already include the bias"),
        ("--interleaved", "gated weight"),
        ("--activation swiglu --mainloop builder", "cannot gate"),
        ("--activation swiglu --shape 8x7x8", "must be even"),
        ("--schedule stream-k --pdl on", "no dependent launch"),
        ("--schedule pingpong --split-k 2", "cannot run with --split-k 2"),
        ("--batch-invariant --split-k 2", "batch-invariant"),
        ("--norm-stage begin --swap on --cluster 2x1", "--split-k instead"),
    ],
)
def test_refusals_name_the_cause(flags, complaint):
    with pytest.raises(cutgen.Refused, match=complaint):
        catalog.recipe(flags)


@pytest.mark.parametrize(
    "spelling",
    [
        *({"tile": tile} for tile in ("128X256X64", "128,256,64", "128 x 256 x 64", "(128, 256, 64)", [128, 256, 64])),
        *({"dtype": dtype} for dtype in ("BF16", "bfloat16", "torch.bfloat16")),
        *({"arch": arch} for arch in ("sm_90", "sm90", 90, "9.0", "SM_90A")),
        {"layout": "TN"},
        {"cluster": "1x1x1", "stages": "AUTO", "swap": False, "schedule": "Cooperative"},
        {"epilogue": " ( acc ) "},
    ],
    ids=str,
)
def test_spellings_give_the_same_kernel(spelling):
    assert cutgen.generate(**{"tile": "128x256x64"} | spelling) == cutgen.generate(tile="128x256x64")


def test_a_cluster_may_have_a_third_side_of_one():
    assert cutgen.check(tile="128x256x64", cluster="2x1x1").accepted().config.cluster == (2, 1)


def test_type_objects_are_read():
    assert {cutgen.check(dtype=dtype).recipe.spec.dtype for dtype in (np.float16, np.dtype("float16"))} == {"fp16"}


def test_shorthand_is_an_expression():
    assert cutgen.generate(bias=True, activation="gelu") == cutgen.generate(epilogue="gelu(acc+bias)")


def test_choices_left_out_suit_the_rest():
    def config(flags):
        return catalog.recipe(flags).config

    assert (config("").mainloop, config("").tile) == ("builder", (128, 256, 64))
    assert config("--activation swiglu").mainloop == "cute"
    assert config("--shape 4096x4096x4096").mainloop == "cute"
    assert config("--shape 4096x4096x4096 --schedule stream-k").mainloop == "builder"
    assert config("--shape 1x4096x4096").swap
    assert config("--tile 64x128x64").schedule == "pingpong"
    assert config("--split-k 4").schedule == "stream-k"
    assert config("--split-k 4 --mainloop cute").swap


CHOICES = {
    "tile": ["128x256x64", "192x128x64", "64x8x16", "100x100x100", "256x256x256", "512x16x64", "64x72x128"],
    "stages": [1, 2, 5, 40],
    "cluster": ["1x1", "2x1", "3x3", "4x4", "1x8"],
    "schedule": ["cooperative", "pingpong", "stream-k"],
    "mainloop": ["builder", "cute"],
    "smem_swizzle": ["none", "64", "128"],
    "swap": [True, False],
    "split_k": [1, 3, 20],
    "pdl": [True, False],
    "raster": ["m", "n"],
    "dtype": ["fp16", "tf32", "e4m3"],
    "layout": ["rrr", "ccc"],
    "activation": ["gelu", "swiglu"],
    "batch_invariant": [True],
    "shape": ["1x4096x4096", "0x0x0"],
}


def test_a_choice_is_honoured_or_refused_and_the_nearest_always_passes():
    rng = random.Random(0)
    for _ in range(200):
        given = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.35}
        found = cutgen.check(**given)
        nearest = verdict(shlex.join(found.nearest_args))
        assert (nearest.ok, nearest.spills) == (True, False), given
        if found.ok:
            chosen = GEMM.options_of(found.recipe)
            for name in given.keys() - {"activation"}:
                assert chosen[name] == OPTIONS[name].parse(given[name]), given


@pytest.mark.parametrize("name", ["resident", "resident_gate", "resident_residual", "side_by_side"])
def test_verification_reaches_every_width_of_a_tile_that_narrows(name):
    recipe = catalog.recipe(catalog.VALID[f"cute_{name}"])
    problems = [case.problem for case in GEMM.cases(recipe) if all(map(case.problem.__getitem__, "mn"))]
    reached = {describe(recipe.spec, recipe.config, problem, recipe.launch)[1].cols for problem in problems}
    assert len(reached) == wgmma.WIDTHS


def test_python_keywords_are_the_declared_options():
    assert set(cutgen.KernelOptions.__annotations__) == set(OPTIONS)
    assert "Did you mean tile" in cutgen.check(tiles="64x64x64").problems[0].message


def test_check_loads_nothing_slow_and_no_driver():
    script = "import sys, cutgen.cli; cutgen.check(activation='gelu'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "cutgen.families.checking" in loaded
    assert not {"torch", "cuda.bindings", "jinja2", "rich", "scipy"} & set(loaded)
