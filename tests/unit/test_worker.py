import os
import time

import pytest

from cutgen.core.errors import KernelFailed, KernelHung, Refused
from cutgen.gpu.worker import Worker, progress


def hang():
    progress("spinning")
    time.sleep(600)


def refuse():
    raise Refused("no")


def test_a_hang_or_a_crash_costs_one_call():
    seen = []
    with Worker(seen.append, timeout=0.5) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(Refused):
            worker.call(refuse)
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(KernelHung, match="while spinning"):
            worker.call(hang)
        with pytest.raises(KernelFailed, match="died with status 7"):
            worker.call(os._exit, 7)
        assert worker.call(abs, -3) == 3
    assert seen == ["spinning"]
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)
