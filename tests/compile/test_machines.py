"""Built kernels on machines that cannot run them, played by a stand-in driver."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cutgen
from cutgen.jit.artifact import PTX
from cutgen.jit.cache import Cache
from tests import catalog

TESTS = Path(__file__).parents[1]
FLAGS = ["--arch", "sm_90a", *shlex.split(catalog.VALID["cute_decode"])]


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


@pytest.mark.parametrize(
    ("capability", "arch"), [("80", "sm_80"), ("89", "sm_89"), ("120", "sm_120a"), ("75", "sm_90a")]
)
def test_the_default_chip_is_the_drivers(on_machine, capability, arch):
    assert on_machine("check", FAKE_CAPABILITY=capability)[1]["config"]["arch"] == arch


@pytest.mark.parametrize(
    ("name", "machine", "reason"),
    [
        ("mma_default", {"FAKE_CAPABILITY": "86"}, "147,456 bytes of shared memory.*101,376. Build with --arch sm_86"),
        ("mma_bias_gelu", {"FAKE_CAPABILITY": "80"}, "and later chips.*Build with --arch sm_80"),
        ("mma_default", {"FAKE_CAPABILITY": "75"}, "needs sm_80 or newer"),
        ("mma_sm_120", {}, "runs only on Blackwell"),
        ("blackwell_default", {}, "runs only on Blackwell"),
    ],
)
def test_a_kernel_for_another_chip_is_compiled_and_not_run(on_machine, name, machine, reason):
    status, built = on_machine("build", *shlex.split(catalog.VALID[name]), **machine)
    assert (status, built["verified"]) == (0, False)
    assert re.search(reason, built["not_run"])
    assert on_machine("verify", built["dir"], **machine)[0] == 3


PASSES = """
import sys
from tests import simulation
simulation.install()
import cutgen
from cutgen.gpu.verify import verify
print(verify(cutgen.load(sys.argv[1]).artifact, cutgen.Problem.gemm(8, 8, 8)).code)
"""


def test_only_a_pass_on_its_own_chip_counts_as_one(on_machine, fake_driver, built, tmp_path):
    artifact, cache = built("mma_decode").artifact, Cache(tmp_path / "cache")
    cache.find_or_make(artifact.key, artifact.toolchain["id"], lambda *_: artifact)
    settings = {"CUTGEN_CACHE": str(cache.root), "LD_LIBRARY_PATH": str(fake_driver), "PYTHONPATH": str(TESTS.parent)}
    for capability, code, support in (
        ("90", "sm_80 PTX, compiled by the driver for sm_90", "compiled, not run on this chip"),
        ("89", "sm_80 cubin", "compiled, not run on this chip"),
        ("80", "sm_80 cubin", "verified on NVIDIA Fake"),
    ):
        environment = os.environ | settings | {"FAKE_CAPABILITY": capability}
        assert (
            subprocess.check_output([sys.executable, "-c", PASSES, artifact.folder], env=environment, text=True)
            == f"{code}\n"
        )
        flags = shlex.split(catalog.VALID["mma_decode"])
        assert on_machine("build", "--no-run", *flags, **settings)[1]["support"] == support


def test_only_kernels_before_hopper_hold_ptx(built, tmp_path):
    folder = built("mma_default").save(tmp_path / "kernel")
    assert b".target sm_80" in cutgen.load(folder).artifact.files[PTX]
    built("mma_sm_120").save(folder)
    assert not (folder / PTX).exists()
    (built("mma_default").save(folder) / PTX).write_text("")
    with pytest.raises(cutgen.Refused, match=r"kernel\.ptx has changed"):
        cutgen.load(folder)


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
        ("manifest.json", "{", "is damaged"),
        ("manifest.json", "[]", "is damaged"),
        ("manifest.json", '{"format": 4}', "newer cutgen"),
    ],
)
def test_a_damaged_folder_is_refused(built, tmp_path, name, content, complaint):
    (built("cute_decode").save(tmp_path / "kernel") / name).write_text(content)
    with pytest.raises(cutgen.Refused, match=complaint):
        cutgen.load(tmp_path / "kernel")


TIMES = """
from cutgen.gpu.device import Stream, get_device
with get_device(0).current(), Stream() as stream:
    print(stream.time([lambda: None]))
"""


def test_a_driver_older_than_cuda_python_can_time(fake_driver):
    environment = os.environ | {"LD_LIBRARY_PATH": str(fake_driver), "FAKE_DRIVER": "12040"}
    assert "0.001" in subprocess.check_output([sys.executable, "-c", TIMES], env=environment, text=True)
