"""Writes one file with LeetGPU's fp16 `solve`, which needs only the CUDA toolkit."""

from pathlib import Path

from cutgen.core.files import File, seal
from cutgen.jit.render import TEMPLATES


def source() -> str:
    return seal((TEMPLATES / "export" / "solve.cu").read_text(encoding="utf-8"))


def write(path: Path) -> Path:
    File(path, 'extern "C" void solve(').write(source())
    return path
