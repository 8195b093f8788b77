import subprocess
from pathlib import Path

import pytest

from cutgen.errors import MachineLacks
from cutgen.toolchain import find_toolchain


@pytest.fixture(scope="session", autouse=True)
def toolchain():
    try:
        return find_toolchain()
    except MachineLacks as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def fake_driver(toolchain, tmp_path_factory):
    """The folder of a stand-in libcuda.so.1."""
    folder = tmp_path_factory.mktemp("driver")
    command = [toolchain.host.path, "-x", "c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
    subprocess.run([*command, Path(__file__).parents[1] / "fake_driver.c", "-o", folder / "libcuda.so.1"], check=True)
    return folder
