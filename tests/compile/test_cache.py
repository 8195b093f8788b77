import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import cutgen
from cutgen.families.gemm import GEMM
from cutgen.families.pipeline import Builder, MemoryBudget
from cutgen.jit import render
from cutgen.jit.artifact import CUBIN, Artifact
from cutgen.jit.cache import Cache
from cutgen.jit.compiler import compile_source
from cutgen.jit.toolchain import Program
from tests import catalog

FLAGS = "--mainloop cute --swap on --tile 64x8x64"
RECIPE = catalog.recipe(FLAGS)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.delenv("CUTGEN_NO_COMPILE", raising=False)
    monkeypatch.setenv("CUTGEN_CACHE", str(tmp_path / "my cache, $HOME's"))
    return tmp_path / "my cache, $HOME's"


def test_hit_rebuild_move_list_and_clear(root, cli, monkeypatch):
    first = Builder().build(RECIPE)
    assert (first.cached, Builder().build(RECIPE).cached) == (False, True)

    (first.artifact.folder / CUBIN).write_bytes(first.artifact.files[CUBIN][:100])
    assert not Builder().build(RECIPE).cached

    elsewhere = Cache(shutil.copytree(root, root.with_name("copied")))
    with monkeypatch.context() as patch:
        patch.setattr("cutgen.jit.toolchain._places", lambda _: [])  # a machine with no nvcc
        patch.delenv("CUTGEN_NVCC", raising=False)
        assert Builder(cache=elsewhere).build(RECIPE).artifact.toolchain == first.artifact.toolchain
        with pytest.raises(cutgen.MachineLacks, match=r"nvcc was not found.*pip install"):
            Builder(cache=elsewhere).build(catalog.recipe(""))
    with pytest.raises(cutgen.MachineLacks, match="not in the cache"):
        Builder(no_compile=True).build(catalog.recipe(""))

    (root / "notes.txt").touch()
    assert [entry["name"] for entry in cli("cache", "list", "--json")[1]["entries"]] == [first.artifact.name]
    assert cli("cache", "clear", "--json")[1]["removed"] == 1
    assert cli("cache", "list", "--json")[1]["entries"] == []
    assert (root / "notes.txt").exists()


def test_what_changes_the_key(toolchain, tmp_path, monkeypatch):
    source = GEMM.source(RECIPE)
    key = source.key()
    assert replace(source, flags=(*source.flags, "-G")).key() != key
    monkeypatch.setattr(render, "INCLUDE", shutil.copytree(render.INCLUDE, tmp_path / "moved"))
    (render.INCLUDE / "cutgen/gemm/sm90/builder.cuh").write_text("")  # which this kernel does not include
    assert source.key() == key
    (render.INCLUDE / "cutgen/core/view.hpp").write_text("")
    assert source.key() != key

    assert replace(toolchain, nvcc=Program(Path("/elsewhere"), toolchain.nvcc.version)).id == toolchain.id
    assert replace(toolchain, nvcc=Program(toolchain.nvcc.path, "99.0")).id != toolchain.id
    assert replace(toolchain, cutlass=Program(render.INCLUDE, toolchain.cutlass.version)).id != toolchain.id


def test_eight_builds_at_once_and_one_killed(root, tmp_path):
    def start():
        command = [sys.executable, "-m", "cutgen", "build", *FLAGS.split(), "--no-run", "-o", tmp_path / "out"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)

    victim = start()
    while not list(root.glob("*/*/.build-*/kernel.cu")):
        assert victim.poll() is None
        time.sleep(0.01)
    others = [start() for _ in range(7)]
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    outputs = [process.communicate()[0] for process in others]
    assert [process.returncode for process in others] == [0] * 7
    assert sum("from the cache" in output for output in outputs) == 6
    assert Artifact.open(tmp_path / "out").report.wgmma
    assert not list(tmp_path.rglob(".*-*"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(monkeypatch, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_text", fail)
    with pytest.raises(cutgen.MachineLacks, match=f"{os.strerror(code)}.*CUTGEN_CACHE"):
        Builder().build(RECIPE)


def test_a_failure_shows_the_first_error_and_the_log(toolchain, tmp_path):
    source = replace(GEMM.source(RECIPE), text='static_assert(false, "first");\nstatic_assert(false, "second");\n')
    with pytest.raises(cutgen.CompileFailed, match=r'kernel.cu\(1\): error: .*"first"\nThe whole log is .*the.log$'):
        compile_source(source, toolchain, tmp_path, tmp_path / "the.log")
    assert "second" in (tmp_path / "the.log").read_text()


def test_the_chosen_host_compiler_does_the_work(toolchain, tmp_path):
    wrapper = tmp_path / "logging-g++"
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\nexec "{toolchain.host.path}" "$@"\n')
    wrapper.chmod(0o755)
    Builder(ccbin=str(wrapper)).build(RECIPE)
    calls = (tmp_path / "calls").read_text()
    assert "__CUDA_ARCH__" in calls
    assert "planner.so" in calls


def test_builds_wait_for_memory():
    budget, started = MemoryBudget(10), threading.Event()

    def second():
        with budget.taking(20):
            started.set()

    with budget.taking(4), budget.taking(6):
        threading.Thread(target=second).start()
        assert not started.wait(0.1)
    assert started.wait(60)
