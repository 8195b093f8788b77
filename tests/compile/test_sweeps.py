"""Sweeps as real processes, with real kernels, on a stand-in driver whose times are simulated."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

import cutgen
from cutgen.jit.cache import default_root

ROOT = Path(__file__).parents[2]
SPLIT_K = ("--mainloop", "cute", "--swap", "on", "--cluster", "1x1", "--schedule", "cooperative")
KERNELS = (*SPLIT_K, "--tile", "64x16x128", "--stages", "4,5")
SWEEP = ("sweep", "--shape", "16x256x2048", *KERNELS, "--split-k", "1-8", "--no-baseline", "-o", "out", "--json")


class Machine:
    def __init__(self, folder, driver):
        self.folder, self._log = folder, folder / "log"
        (folder / "sitecustomize.py").write_text("import tests.simulation\ntests.simulation.install()\n")
        self._log.touch()
        self.environment = {
            "LD_LIBRARY_PATH": str(driver),
            "PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT))),
            "SIMULATION_LOG": str(self._log),
            "CUTGEN_CACHE": str(default_root()),
        }

    def start(self, *args, **settings):
        return subprocess.Popen(
            [sys.executable, "-m", "cutgen", *args],
            cwd=self.folder,
            env=os.environ | self.environment | settings,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def run(self, *args, **settings):
        return finish(self.start(*args, **settings))

    def first_passes(self):
        """The process that asked, the GPU and the recipe, for each candidate's first timing."""
        lines = [json.loads(line) for line in self._log.read_text().splitlines(keepends=True) if line.endswith("\n")]
        return [(parent, gpu, candidates[0]) for parent, gpu, rounds, candidates in lines if rounds == 1]

    def wait_for_first_passes(self, count, process):
        while len(self.first_passes()) < count:
            assert process.poll() is None
            time.sleep(0.02)


def finish(process):
    with process:
        output = process.communicate()[0]
    return process.returncode, json.loads(output or "null")


@pytest.fixture
def machine(tmp_path, fake_driver):
    return Machine(tmp_path, fake_driver)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_killed_sweep_resumes(machine, how, status):
    first = machine.start(*SWEEP, SIMULATION_DELAY="0.2")
    machine.wait_for_first_passes(4, first)
    os.killpg(first.pid, how)
    assert finish(first)[0] == status
    assert len(machine.first_passes()) < 16
    status, result = machine.run(*SWEEP)
    assert (status, result["trials"], result["failures"]) == (0, 16, [])
    assert len(machine.first_passes()) <= 17  # only the one in flight ran again
    assert cutgen.load(machine.folder / "out/16x256x2048").launch.split_k == int(
        result["points"][0]["options"]["split_k"]
    )


def test_compile_on_one_machine_and_time_on_another(machine, tmp_path):
    no_gpu = {"CUTGEN_CACHE": str(tmp_path / "there"), "LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    status, refused = machine.run(*SWEEP, **no_gpu)
    assert (status, "--compile-only" in refused["error"]) == (3, True)
    no_compiler = {"CUTGEN_CACHE": str(tmp_path / "here"), "PATH": str(tmp_path), "CUTGEN_NVCC": "", "CUTGEN_CCBIN": ""}
    status, refused = machine.run(*SWEEP, **no_compiler)
    assert (status, "none of the kernels is in the cache" in refused["error"]) == (3, True)

    assert machine.run(*SWEEP, "--compile-only", **no_gpu)[1]["compiled"] == 2
    shutil.move(tmp_path / "there", tmp_path / "here")
    status, result = machine.run(*SWEEP, **no_compiler)
    assert (status, result["trials"]) == (0, 16)
    status, result = machine.run(*SWEEP, "--stages", "6", **no_compiler)  # what is missing is left out
    assert (status, result["trials"], len(machine.first_passes())) == (0, 16, 16)


def test_several_gpus_share_the_trials(machine):
    assert machine.run(*SWEEP, "--gpus", "0,2", FAKE_GPUS="3", SIMULATION_DELAY="0.2")[0] == 0
    assert ({gpu for _, gpu, _ in machine.first_passes()}, len(machine.first_passes())) == ({0, 2}, 16)
    assert machine.run(*SWEEP, FAKE_NAME="NVIDIA Other")[1]["card"] == "NVIDIA Other"
    assert len(machine.first_passes()) == 32


@pytest.fixture
def cluster(machine, tmp_path):
    """A scheduler, and two workers that both see one GPU and that nothing restarts."""
    pytest.importorskip("distributed")
    environment = (
        os.environ | machine.environment | {"SIMULATION_DELAY": "0.2", "CUTGEN_CACHE": str(tmp_path / "theirs")}
    )
    file = tmp_path / "scheduler.json"
    common = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file)

    def start(*args):
        command = [sys.executable, "-m", "dask", *args, *common]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL)

    processes = [
        start("scheduler", "--port", "0"),
        *(start("worker", "--no-nanny", "--nthreads", "2") for _ in range(2)),
    ]
    try:
        with pytest.importorskip("distributed").Client(scheduler_file=str(file), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            yield client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


NO_LOCAL_HELP = {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": "", "PATH": ""}


def test_a_dask_worker_killed_while_timing(machine, cluster, tmp_path):
    client, workers = cluster
    flags = "--scheduler", client.scheduler.address
    process = machine.start(*SWEEP, *flags, CUTGEN_CACHE=str(tmp_path / "ours"), **NO_LOCAL_HELP)
    machine.wait_for_first_passes(4, process)
    os.kill(machine.first_passes()[-1][0], signal.SIGKILL)
    status, result = finish(process)
    assert (status, result["trials"], result["failures"]) == (0, 16, [])
    assert {parent for parent, _, _ in machine.first_passes()} == {worker.pid for worker in workers}
    assert sum(count - 1 for count in Counter(recipe for _, _, recipe in machine.first_passes()).values()) <= 1


def test_a_dask_worker_killed_while_compiling(machine, cluster, tmp_path):
    client, _ = cluster
    flags = "--scheduler", client.scheduler.address, "--compile-only"
    process = machine.start(*SWEEP, *flags, CUTGEN_CACHE=str(tmp_path / "ours"), **NO_LOCAL_HELP)
    while not (busy := [address for address, tasks in client.processing().items() if tasks]):
        assert process.poll() is None
        time.sleep(0.02)
    os.kill(client.run(os.getpid)[busy[0]], signal.SIGKILL)
    assert finish(process)[1]["compiled"] == 2
    assert len(list((tmp_path / "ours").glob("*/*/*/kernel.cubin"))) == 2
