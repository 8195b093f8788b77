import pytest

from cutgen.core.errors import MachineLacks
from cutgen.gpu.kernel import find_device_for
from cutgen.gpu.worker import Worker


@pytest.fixture(scope="session", autouse=True)
def device():
    try:
        return find_device_for("sm_90a")
    except MachineLacks as error:
        pytest.skip(f"needs a Hopper GPU: {error}")


@pytest.fixture(scope="session")
def worker():
    with Worker() as running:
        yield running


@pytest.fixture(scope="session")
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    module.manual_seed(0)
    return module
