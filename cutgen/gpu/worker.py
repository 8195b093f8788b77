"""Runs GPU work in another process: a fault poisons a CUDA context for good, and a deadlock never returns."""

import os
import select
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import ParamSpec, TypeVar

from cutgen.core.errors import CutgenError, KernelFailed, KernelHung, Refused

P = ParamSpec("P")
T = TypeVar("T")

_DEFAULT_TIMEOUT = 30.0
_START_SECONDS = 120.0
_SLOWEST_FLOPS = 1e11

_parent: Connection | None = None


def progress(doing: str, flops: int = 0, extra_seconds: float = 0) -> None:
    """Tells a worker's parent what is starting, and restarts the clock with more time for more work."""
    if _parent:
        _parent.send(("progress", (doing, flops / _SLOWEST_FLOPS + extra_seconds)))


def _timeout() -> float:
    try:
        return float(os.environ.get("CUTGEN_TIMEOUT") or _DEFAULT_TIMEOUT)
    except ValueError:
        raise Refused("CUTGEN_TIMEOUT must be a number of seconds.") from None


def child_environment() -> dict[str, str]:
    """Returns an environment in which another Python imports the same modules as this one."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}


class Worker(AbstractContextManager["Worker"]):
    """Serves calls in one process until a kernel fails. The next call then starts a fresh process."""

    def __init__(self, on_progress: Callable[[str], object] | None = None, timeout: float | None = None) -> None:
        self._on_progress = on_progress
        self._timeout = timeout or _timeout()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        # Not multiprocessing's spawn, which would run the caller's script again.
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output may be one JSON document
                # Several workers may verify at once, and a BLAS thread for each core in each would only contend.
                env={"OPENBLAS_NUM_THREADS": "1", **child_environment()},
            )
        return process, ours

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        process, connection = self._running = self._running or self._start()
        doing, allowed = "starting", _START_SECONDS
        try:
            connection.send((function, args, kwargs))
            while connection.poll(self._timeout + allowed):
                kind, value = connection.recv()
                if kind == "result":
                    return value  # type: ignore[no-any-return]
                if kind == "error":
                    raise KernelFailed(f"while {doing}, {value}") if type(value) is KernelFailed else value
                doing, allowed = value
                if self._on_progress:
                    self._on_progress(doing)
            raise KernelHung(
                f"no answer in {self._timeout + allowed:.0f} s while {doing}, so the kernel was stopped. "
                "If the GPU is only busy, raise CUTGEN_TIMEOUT."
            )
        except (EOFError, ConnectionError):
            self.close()
            raise KernelFailed(f"the GPU process died with status {process.returncode} while {doing}.") from None
        except Refused:
            raise
        except BaseException:
            self.close()
            raise

    def kill(self) -> None:
        """Ends the process, from any thread. A call in flight then fails at once."""
        if running := self._running:
            running[0].kill()
            running[0].wait()

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            process.kill()
            process.wait()

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(descriptor: int) -> None:
    global _parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    _parent = connection = Connection(descriptor)
    threading.Thread(target=_exit_with_parent, args=(descriptor,), daemon=True).start()
    while True:
        reply: tuple[str, object]
        try:
            function, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            reply = "result", function(*args, **kwargs)
        except CutgenError as error:
            reply = "error", error
        except Exception:
            reply = "error", CutgenError(f"the GPU process failed:\n{traceback.format_exc()}")
        connection.send(reply)


def _exit_with_parent(descriptor: int) -> None:
    """Ends this process when the parent does, so that a hung kernel does not hold the GPU."""
    watcher = select.poll()
    watcher.register(descriptor, select.POLLHUP)
    watcher.poll()
    os._exit(1)
