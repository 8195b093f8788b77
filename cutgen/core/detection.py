"""Detects the chip to build for when --arch is left out."""

import ctypes
import subprocess
import sys
from functools import cache

from cutgen.core.arch import HOPPER, Arch, Capability, arch_for

# Another process asks, because one that has started the driver cannot fork children that use the GPU.
# Attributes 75 and 76 are the major and minor compute capability.
_PROBE = """
import ctypes
driver, count, device, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
for ordinal in range(count.value):
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    print(*(driver.cuDeviceGetAttribute(ctypes.byref(value), part, device) or value.value for part in (75, 76)))
"""
_PROBE_SECONDS = 60


@cache
def capabilities() -> list[Capability]:
    """Returns the compute capability of each GPU. A missing or broken driver shows none."""
    try:
        ctypes.CDLL("libcuda.so.1")
        command = [sys.executable, "-I", "-S", "-c", _PROBE]
        lines = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS, check=True).stdout
        return [(int(major), int(minor)) for major, minor in map(str.split, lines.splitlines())]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def default_arch() -> Arch:
    """Returns the chip of the first GPU that cutgen serves, or Hopper if the machine has one or has no GPU."""
    detected = [arch for capability in capabilities() if (arch := arch_for(capability))]
    return detected[0] if detected and HOPPER not in detected else HOPPER
