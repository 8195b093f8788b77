"""An edited folder builds and exports, and a standalone project builds, links and runs on a mock driver."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cutgen
from cutgen.export.standalone.check_data import POOL_LENGTH
from cutgen.families.pipeline import Builder
from cutgen.gpu.workload_data import WorkloadData
from tests.editing import MAINLOOP, build_project, edit, follow_guide
from tests.exports import sh
from tests.manual import blocks

ENGINE_MAIN = """
#include <cstdio>
int main() {
  auto const at = [](uint64_t i) { return reinterpret_cast<void*>(uint64_t(1) << 56 | i << 32); };
  char const* error = begin_mlp(512, at(0), at(1), at(2), at(3), at(4), at(5), nullptr);
  return error && std::puts(error);
}
"""
SMALL = ("--arch", "sm_80", "--shape", "8x16x32", "--epilogue", "acc + bias")


@pytest.fixture(autouse=True)
def without_gpu(monkeypatch):
    monkeypatch.setattr(cutgen.Kernel, "why_not_runnable", lambda _: "There is no GPU.")


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_guide(cli, toolchain, recording_driver):
    _, first, second, _ = follow_guide(cli, "cutgen gen", "cutgen build")
    assert (first["edited"], second["edited"]) == (["kernel.cu"], ["kernel.cu", MAINLOOP])
    assert (second["name"], second["problem"]["m"], second["spec"]["epilogue"]) == ("mlp_up", 4096, "relu(acc + bias)")
    assert "relu(acc + bias)" in Path("mlp_up/mlp_up.h").read_text()

    Path("CMakeLists.txt").write_text(*blocks("editing", "cmake"))
    Path("engine.cpp").write_text(blocks("editing", "cpp")[0] + ENGINE_MAIN)
    for source in (".", "rms_norm"):
        tools = f"-DCUTLASS_DIR={toolchain.cutlass.path}", f"-DNVCC={toolchain.nvcc.path}"
        sh("cmake", "-S", source, "-B", f"{source}/a build", *tools, "-DCMAKE_CXX_FLAGS=-Wall -Werror")
        sh("cmake", "--build", f"{source}/a build", "-j", 2)
    launches = sh("a build/engine", LD_LIBRARY_PATH=recording_driver).splitlines()
    assert [line.split()[0] for line in launches] == ["cutgen_main"] * 2
    assert f"smem={second['smem_bytes']} " in launches[1]
    assert "are wrong" in sh("rms_norm/a build/main", status=1, LD_LIBRARY_PATH=recording_driver)

    status, exported = cli("export", "mlp_up", "-o", "library", "--json")
    assert (status, exported["edited"], "1 kernel, edited" in exported["summary"][0]) == (0, True, True)
    assert json.loads(Path("library/evidence.json").read_text())["kernels"]["mlp_up"]["edited"] == second["edited"]
    assert cutgen.load("library/src/kernels/mlp_up").artifact.files == cutgen.load("mlp_up").artifact.files

    line = edit(f"mlp_up/{MAINLOOP}", "int i = 0;\n#pragma", "int i = missing;\n#pragma")
    assert "`cutgen build ./mlp_up`" in cli("export", "mlp_up", "-o", "library")[1]
    status, text = cli("build", "mlp_up")
    assert (status, f"mlp_up/{MAINLOOP}({line}): error" in text) == (1, True), text


def test_main_passes_the_right_result_and_fails_one_wrong_element(cli, toolchain, recording_driver):
    assert cli("gen", "--standalone", *SMALL, "--name", "a-kernel", "-o", "a folder")[0] == 0
    main = build_project("a folder", toolchain)
    recipe = cutgen.check(arch="sm_80", shape="8x16x32", epilogue="acc + bias").accepted()
    read = WorkloadData(recipe.spec, recipe.problem, pool_length=POOL_LENGTH).read
    result = (read("a") @ read("b") + read("bias")).astype(ml_dtypes.bfloat16).ravel()

    def run(status, chips="90"):
        Path("result").write_bytes(result.tobytes())
        return sh(main, status=status, LD_LIBRARY_PATH=recording_driver, FAKE_RESULT="result", FAKE_CHIPS=chips)

    printed = run(0)
    assert ("cutgen_main ptx" in printed, "128 sampled elements" in printed, "us at 8x16x32" in printed) == (True,) * 3
    assert "has kernels for sm_80" in run(3, "75")
    for wrong in (result[77] * 1.03, -result[77], np.nan):
        result[77] = wrong
        assert "Element 77 of out is wrong" in run(1)


def test_an_edited_kernel_is_kept_and_kept_apart(cli, monkeypatch):
    status, generated = cli("build", *SMALL, "--name", "mine", "-o", "k", "--json")
    original, key = Path("k/kernel.cu").read_text(), cutgen.load("k").artifact.key
    assert (status, generated["edited"]) == (0, [])

    line = edit("k/kernel.cu", "acc + in_bias", "acc - bias")
    status, text = cli("build", "k")
    assert (status, f"k/kernel.cu({line}): error" in text) == (1, True), text
    edit("k/kernel.cu", "acc - bias", "acc - in_bias")
    status, built = cli("build", "k", "--json")
    assert (status, built["edited"]) == (0, ["kernel.cu"])
    assert [built[part] for part in ("name", "launch", "problem")] == [
        generated[part] for part in ("name", "launch", "problem")
    ]
    assert cutgen.load("k").artifact.key != key
    assert "mine (edited)" in cli("cache", "list")[1]

    assert [cli(command, *SMALL, "-o", "k")[0] for command in ("gen", "build")] == [2, 2]
    with pytest.raises(cutgen.Refused, match="was edited"):
        cutgen.build(arch="sm_80", shape="8x16x32", epilogue="acc + bias").save("k")
    assert "acc - in_bias" in Path("k/kernel.cu").read_text()

    Path("k/kernel.cu").write_text(original)
    status, restored = cli("build", "k", "--json")
    assert (restored["edited"], restored["cached"], cutgen.load("k").artifact.key) == ([], True, key)

    Path("k/include/cutgen/core").mkdir(parents=True)
    Path("k/include/cutgen/core/view.hpp").write_text("")
    with pytest.raises(cutgen.Refused, match=r"view\.hpp has changed"):
        cutgen.load("k")
    shutil.rmtree("k/include")

    def saving_meanwhile(*args, real=Builder.build_source):
        Path("k/kernel.cu").write_text(original[:500])
        return real(*args)

    monkeypatch.setattr(Builder, "build_source", saving_meanwhile)
    assert "changed while it was being compiled" in cli("build", "k")[1]
    assert Path("k/kernel.cu").read_text() == original[:500]
