"""Finds nvcc, the host compiler, the disassembler and CUTLASS's headers."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cutgen.core.errors import MachineLacks

OLDEST_NVCC = (12, 4)
INSTALL_NVCC = (
    'Install it with `pip install "cuda-toolkit[nvcc,cccl,cudart,nvvm,crt]==13.0.*"`, '
    "or point --nvcc, CUTGEN_NVCC or CUDA_HOME at a CUDA toolkit."
)


@dataclass(frozen=True)
class Program:
    path: Path
    version: str

    def __str__(self) -> str:
        return f"{self.version} at {self.path}"


@dataclass(frozen=True)
class Toolchain:
    nvcc: Program
    host: Program
    cutlass: Program  # its path is the include folder

    @property
    def id(self) -> str:
        """Returns a hash of whatever can change a compiled kernel. Where anything is installed does not count."""
        extra_flags = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
        parts = [self.nvcc.version, self.host.version, _hash_folder(self.cutlass.path), *extra_flags]
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]

    def to_json(self) -> dict[str, str]:
        return {"id": self.id, "nvcc": self.nvcc.version, "host": self.host.version, "cutlass": self.cutlass.version}


@cache
def _hash_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest.update(str(path.relative_to(folder)).encode() + path.read_bytes())
    return digest.hexdigest()


@cache
def _ask(*command: str | Path) -> str:
    """Returns what a program prints, or nothing if it cannot run."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout + done.stderr


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _places(name: str) -> Iterator[Path]:
    """Yields the paths where a CUDA program may be, best first."""
    homes = [Path(os.environ[variable]) for variable in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(variable)]
    yield from (home / "bin" / name for home in homes)
    if on_path := shutil.which(name):
        yield Path(on_path)
    for folder in _package_folders("nvidia"):
        yield from sorted(folder.glob(f"cu[0-9]*/bin/{name}"), reverse=True)
    yield Path("/usr/local/cuda/bin") / name


def find_cuda_program(name: str) -> Path | None:
    return next((path.absolute() for path in _places(name) if os.access(path, os.X_OK)), None)


def find_nvcc(chosen: str | None = None) -> Program:
    """Returns the chosen nvcc or refuses it. With none chosen, returns the first that is new enough."""
    chosen = chosen or os.environ.get("CUTGEN_NVCC")
    reason = f"{chosen} is not a working nvcc." if chosen else "nvcc was not found."
    for path in [Path(shutil.which(chosen) or chosen).expanduser()] if chosen else _places("nvcc"):
        if release := re.search(r"release .*V((\d+)\.(\d+)[.\d]*)", _ask(path.absolute(), "--version")):
            if (int(release[2]), int(release[3])) >= OLDEST_NVCC:
                return Program(path.absolute(), release[1])
            reason = f"{path} is CUDA {release[1]}, and cutgen needs {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} or newer."
    raise MachineLacks(f"{reason} {INSTALL_NVCC}")


def find_host_compiler(chosen: str | None = None) -> Program:
    chosen = chosen or os.environ.get("CUTGEN_CCBIN") or os.environ.get("NVCC_CCBIN")
    name = Path(chosen or "g++").expanduser()
    path = shutil.which(name / "g++" if chosen and name.is_dir() else name)  # nvcc's -ccbin takes a folder too
    if not path or not (version := _ask(Path(path).absolute(), "--version").strip()):
        raise MachineLacks(
            f"the host compiler {name} was not found. Install g++, or name another with --ccbin or CUTGEN_CCBIN."
        )
    return Program(Path(path).absolute(), version.splitlines()[0])


def find_cutlass() -> Program:
    """Locates CUTLASS's headers without importing their package, which is slow."""
    chosen = os.environ.get("CUTGEN_CUTLASS")
    roots = [Path(chosen)] if chosen else [folder / "source" for folder in _package_folders("cutlass_library")]
    for include in (folder for root in roots for folder in (root / "include", root)):
        if (header := include / "cutlass" / "version.h").is_file():
            numbers = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text(errors="replace"))
            return Program(include.absolute(), ".".join(numbers))
    where = (
        f"CUTGEN_CUTLASS is {chosen}, which has no CUTLASS headers" if chosen else "CUTLASS's headers were not found"
    )
    raise MachineLacks(f"{where}. `pip install nvidia-cutlass==4.2.0.0` provides them.")


def find_toolchain(nvcc: str | None = None, ccbin: str | None = None) -> Toolchain:
    return Toolchain(find_nvcc(nvcc), find_host_compiler(ccbin), find_cutlass())


def toolkit_root(nvcc: Program) -> Path:
    """Asks nvcc for its toolkit's folder, since the program on PATH may be a link or a wrapper script."""
    top = re.search(r"^#\$ TOP=(.+)$", _ask(nvcc.path, "--dryrun", "-E", "-x", "cu", os.devnull), re.MULTILINE)
    return Path(top[1]).resolve() if top else nvcc.path.resolve().parent.parent
