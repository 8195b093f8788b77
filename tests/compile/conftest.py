import subprocess
from pathlib import Path

import pytest

from cutgen.core.errors import MachineLacks
from cutgen.jit.toolchain import find_toolchain


@pytest.fixture(scope="session", autouse=True)
def toolchain():
    try:
        return find_toolchain()
    except MachineLacks as error:
        pytest.skip(str(error))


def _driver(toolchain, tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("driver")
    command = [toolchain.host.path, "-x", "c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
    subprocess.run([*command, Path(__file__).parents[1] / source, "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture(scope="session")
def fake_driver(toolchain, tmp_path_factory):
    """The folder of a stand-in libcuda.so.1."""
    return _driver(toolchain, tmp_path_factory, "fake_driver.c")


@pytest.fixture(scope="session")
def recording_driver(toolchain, tmp_path_factory):
    """The folder of the one that exported libraries run on."""
    return _driver(toolchain, tmp_path_factory, "recording_driver.c")
