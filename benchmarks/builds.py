"""Times cold builds, and the commands that must answer at once. Needs no GPU."""

import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory


def _run(folder: str, *args: str) -> tuple[float, int]:
    """Returns a whole command's seconds, and the peak bytes of its largest process."""
    environment = {
        **os.environ,
        "CUTGEN_CACHE": folder,
        "CUTGEN_NO_COMPILE": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-m", "cutgen", *args, "--tile", "128x256x64"]
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=quiet, stderr=quiet) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return time.perf_counter() - started, usage.ru_maxrss << 10


def time_builds() -> dict[str, tuple[float, int]]:
    with TemporaryDirectory() as folder:
        return {
            "check": _run(folder, "check"),
            "cold build, cute": _run(folder, "build", "--no-run", "--mainloop", "cute"),
            "cold build, builder": _run(folder, "build", "--no-run", "--mainloop", "builder"),
            "cache hit": _run(folder, "build", "--no-run", "--mainloop", "builder"),
        }
