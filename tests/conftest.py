import functools
import json

import pytest

import cutgen
from cutgen.cli import main
from cutgen.core import detection
from tests import catalog


@pytest.fixture(autouse=True)
def gpus_present(monkeypatch):
    """What --arch defaults from. It starts empty, so tests in this process mean Hopper on any machine."""
    capabilities = []
    monkeypatch.setattr(detection, "capabilities", lambda: capabilities)
    return capabilities


@pytest.fixture(scope="session")
def built():
    """Builds a catalog kernel by name, or any other from its flags, through the user's own cache."""

    @functools.cache
    def build(name):
        return cutgen.build(verify=False, **catalog.options(catalog.VALID.get(name, name)))

    return build


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in an empty folder. Returns its status, and its output or, with --json, its document."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        with pytest.raises(SystemExit) as exit_:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return exit_.value.code, json.loads(out) if "--json" in args else out + err

    return run


@pytest.fixture
def executor(monkeypatch):
    """Sweeps and tunes in this process then run on a simulation."""
    from cutgen.tune import setup
    from tests.simulation import SimulatedExecutor

    pretend = SimulatedExecutor()
    monkeypatch.setattr(setup, "_compilers", lambda *_: pretend)
    monkeypatch.setattr(setup, "_gpus", lambda *_: pretend)
    return pretend
