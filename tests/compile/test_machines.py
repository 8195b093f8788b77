"""Built kernels on machines that cannot run them, played by a stand-in driver."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cutgen
from tests import catalog

TESTS = Path(__file__).parents[1]
FLAGS = shlex.split(catalog.VALID["cute_decode"])


@pytest.fixture
def on_machine(fake_driver, tmp_path):
    def run(*args, **settings):
        environment = os.environ | settings | {"LD_LIBRARY_PATH": str(fake_driver), "PYTHONPATH": str(TESTS.parent)}
        command = [sys.executable, "-m", "cutgen", *args, "--json"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        return done.returncode, json.loads(done.stdout)

    return run


@pytest.mark.parametrize(
    ("machine", "reason"),
    [({"FAKE_CAPABILITY": "80"}, "runs only on Hopper"), ({"FAKE_DRIVER": "11080"}, "older than the toolkit")],
)
def test_build_succeeds_and_says_why_it_did_not_run(on_machine, machine, reason):
    status, built = on_machine("build", *FLAGS, **machine)
    assert (status, built["verified"], built["tma"], built["spill_bytes"]) == (0, False, True, 0)
    assert built.keys() >= {"name", "dir", "source", "cubin", "cached", "seconds", "registers", "smem_bytes", "stages"}
    assert reason in built["not_run"]
    for command in ("verify", "profile", "doctor"):
        status, document = on_machine(command, built["dir"], **machine)
        assert status == 3
        assert reason in json.dumps(document)


def test_a_kernel_that_writes_nothing_fails_the_build(on_machine):
    status, built = on_machine("build", *FLAGS)
    assert (status, built["ok"], built["verified"]) == (1, False, False)
    assert "was never written" in built["error"]


def test_a_folder_moves_and_keeps_its_launch_choices(built, tmp_path):
    built("cute_decode").with_options(split_k=3, shape="2x64x64").save(tmp_path / "here")
    kernel = cutgen.load(shutil.move(tmp_path / "here", tmp_path / "there"))
    assert (kernel.launch.split_k, kernel.problem["m"], kernel.spec) == (3, 2, built("cute_decode").spec)
    assert kernel.with_options(split_k="auto").launch.split_k is None
    for options, complaint in (({"split_k": 9}, "It takes: 1, 2"), ({"tile": "64x64x64"}, "compiled in")):
        with pytest.raises(cutgen.Refused, match=complaint):
            kernel.with_options(**options)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("kernel.cubin", "", "kernel.cubin has changed"),
        ("manifest.json", "{", "cannot be read"),
        ("manifest.json", "[]", "cannot be read"),
        ("manifest.json", '{"format": 2}', "newer cutgen"),
    ],
)
def test_a_damaged_folder_is_refused(built, tmp_path, name, content, complaint):
    (built("cute_decode").save(tmp_path / "kernel") / name).write_text(content)
    with pytest.raises(cutgen.Refused, match=complaint):
        cutgen.load(tmp_path / "kernel")
