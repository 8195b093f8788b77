import pytest

from cutgen.errors import MachineLacks
from cutgen.toolchain import find_toolchain


@pytest.fixture(scope="session", autouse=True)
def toolchain():
    try:
        return find_toolchain()
    except MachineLacks as error:
        pytest.skip(str(error))
