"""A folder is read as it stands, and a standalone project is written, with no compiler."""

from dataclasses import replace
from pathlib import Path

import pytest

import cutgen
from cutgen.export.names import function_name_from
from cutgen.families import family
from cutgen.families.edited import SourceFolder
from cutgen.store import runs
from tests import catalog
from tests.editing import MAINLOOP, edit
from tests.exports import UNUSUAL
from tests.simulation import SimulatedExecutor

FLAGS = ("--shape", "16x256x2048", "--bias")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("flags", UNUSUAL.values(), ids=UNUSUAL)
def test_a_fresh_project_is_the_generated_kernel(cli, flags):
    assert cli("gen", "--standalone", *flags.split(), "-o", "k")[0] == 0
    recipe, folder = catalog.recipe(flags), SourceFolder.read(Path("k"))
    assert (folder.recipe.spec, folder.recipe.config, folder.source.edited) == (recipe.spec, recipe.config, ())
    assert folder.source.key() == family(recipe.spec.family).source(recipe).key()
    assert folder.source.files().keys() == {"kernel.cu", *folder.source.headers}


def test_every_edit_that_the_compiler_sees_changes_the_key(cli):
    cli("gen", "--standalone", *FLAGS, "-o", "k")
    keys = []

    def read():
        keys.append((source := SourceFolder.read(Path("k")).source).key())
        return set(source.edited)

    edit("k/include/cutgen/runtime/library.hpp", "//", "// not the kernel's")
    assert read() == set()
    edit(f"k/{MAINLOOP}", "unroll 1", "unroll 2")
    assert read() == {MAINLOOP}
    Path("k/mine.cuh").write_text("// one")
    edit("k/kernel.cu", "namespace {", '  # include "mine.cuh"\nnamespace {')
    assert read() == {MAINLOOP, "kernel.cu", "mine.cuh"}
    Path("k/mine.cuh").write_text("// two")
    read()
    Path("k/include/cutlass").mkdir()
    Path("k/include/cutlass/array.h").write_text("// hides CUTLASS's")
    assert "include/cutlass/array.h" in read()
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("// Made by", "// By", "Restore the comment"),
        ("--dtype", "--dtipe", "Did you mean --dtype"),
        ("--dtype bf16", "--dtype 'bf16", "open quote"),
        ("--dtype bf16", "--dtype bf16 --dtype fp16", "given twice"),
        ("acc + bias'", "acc + bias + residual'", "in_residual"),
        ("cutgen_describe", "describe", "has no cutgen_describe"),
        ("namespace {", '#include "../outside.h"\nnamespace {', "outside its folder"),
    ],
)
def test_a_source_that_cannot_be_judged_is_refused(cli, old, new, complaint):
    Path("outside.h").touch()
    cli("gen", *FLAGS, "-o", "k")
    edit("k/kernel.cu", old, new)
    status, text = cli("build", "k", "--no-compile")
    assert (status, complaint in text, "k/kernel.cu" in text) == (2, True, True), text


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["k", "--tile", "64x16x128"], "Change the code"),
        (["k", "--split-k", "9"], "--split-k"),
        (["k", "-o", "other"], "built in place"),
        (["k/kernel.cu"], "Name its folder"),
        (["./absent"], "not a folder with a kernel.cu"),
    ],
)
def test_a_bad_request_is_refused_before_compiling(cli, args, complaint):
    cli("gen", *FLAGS, "-o", "k")
    status, text = cli("build", *args, "--no-compile")
    assert (status, complaint in text) == (2, True), text


def test_a_name_in_the_project_wins_over_a_folder(cli):
    cli("gen", *FLAGS, "-o", "k")
    edit("k/kernel.cu", "// Made by", "// By")
    Path("cutgen.toml").write_text("[kernels.k]\nstages = 99\n")
    assert "[kernels.k]" in cli("build", "k")[1]
    assert "Restore the comment" in cli("build", "./k")[1]


@pytest.mark.parametrize("name", ["kernel.cu", MAINLOOP, "main.cpp", "CMakeLists.txt"])
def test_an_edited_project_is_left_alone(cli, name):
    assert [cli("gen", "--standalone", *flags, "-o", "k")[0] for flags in (FLAGS[:2], FLAGS)] == [0, 0]
    Path("k", name).write_text(Path("k", name).read_text() + "\n")
    before = contents("k")
    for command in (["gen", "--standalone"], ["gen"], ["build"]):
        assert (cli(*command, *FLAGS, "-o", "k")[0], contents("k")) == (2, before)


def test_results_belong_to_an_edited_source_and_not_only_to_its_cubin(tmp_path):
    recipe = cutgen.check(shape="16x256x2048").accepted()
    generated = replace(SimulatedExecutor().build(recipe), folder=tmp_path)
    first, second = (
        replace(generated, files={**generated.files, "kernel.cu": text}, edited=("kernel.cu",)) for text in (b"1", b"2")
    )
    runs.record(first, recipe.problem, "verification", {"card": "Pretend"})
    assert [len(runs.results_of(own, "verification")) for own in (generated, first, second)] == [0, 1, 0]


def test_a_launch_function_has_a_name_that_c_allows():
    names = {"Mlp_Up": "Mlp_Up", "my-gemm.2": "my_gemm_2", "8b": "kernel_8b", "_": "kernel"}
    names |= {taken: f"{taken}_kernel" for taken in ("int", "main", "exp", "read", "all")}
    assert {name: function_name_from(name) for name in names} == names
    assert function_name_from("x" * 60 + "a") != function_name_from("x" * 60 + "b")
