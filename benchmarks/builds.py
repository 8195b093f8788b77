"""Times cold builds, and the commands that must answer at once. Needs no GPU."""

import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from benchmarks.tables import header, row
from cutgen.gpu.worker import child_environment


def _run(title: str, folder: str, *args: str) -> None:
    """Prints a whole command's seconds, and the peak memory of its largest process."""
    environment = child_environment() | {"CUTGEN_CACHE": folder, "CUTGEN_NO_COMPILE": "0"}
    command = [sys.executable, "-m", "cutgen", *args, "--tile", "128x256x64"]
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=quiet, stderr=quiet) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    row(title, f"{time.perf_counter() - started:.2f}", f"{(usage.ru_maxrss << 10) / 1e6:.0f}")


def print_build_times() -> None:
    header("Command", "Seconds", "Largest process, MB")
    with TemporaryDirectory() as folder:
        _run("check", folder, "check")
        _run("cold build, cute", folder, "build", "--no-run", "--mainloop", "cute")
        _run("cold build, builder", folder, "build", "--no-run", "--mainloop", "builder")
        _run("cache hit", folder, "build", "--no-run", "--mainloop", "builder")
