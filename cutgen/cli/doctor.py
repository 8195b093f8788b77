"""`cutgen doctor` examines the machine, and says how to mend what it lacks."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cutgen.core.detection import default_arch
from cutgen.core.errors import MachineLacks, writing_to
from cutgen.jit.artifact import Artifact
from cutgen.jit.cache import default_root
from cutgen.jit.compiler import first_error
from cutgen.jit.render import INCLUDE
from cutgen.jit.toolchain import find_cuda_program, find_cutlass, find_host_compiler, find_nvcc


@dataclass(frozen=True)
class Check:
    """A check is `needed_to` build, run or report. If it is not `ok`, its `detail` gives the cause and the fix."""

    name: str
    needed_to: str
    ok: bool
    detail: str


def _compilers_agree(nvcc: str | None, ccbin: str | None) -> str:
    compilers = [str(find_nvcc(nvcc).path), "-ccbin", str(find_host_compiler(ccbin).path)]
    command = [*compilers, default_arch().gencode, "-cubin", "t.cu"]
    with TemporaryDirectory() as scratch:
        (Path(scratch) / "t.cu").write_text("#include <cuda_bf16.h>\n__global__ void t() {}\n")
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise MachineLacks(f"{first_error(done.stdout + done.stderr)}. Try another host compiler with --ccbin.")
    return f"an empty kernel compiles for {default_arch().name}"


def _disassembler() -> str:
    if not (find_cuda_program("cuobjdump") and find_cuda_program("nvdisasm")):
        raise MachineLacks("Not found, so SASS is not checked. pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm")
    return str(find_cuda_program("cuobjdump"))


def _cache() -> str:
    root = default_root()
    with writing_to(root, "Set CUTGEN_CACHE to a folder that you can write."):
        root.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=root):
            return str(root)


def _driver() -> str:
    from cutgen.gpu.device import driver_version

    return "supports CUDA {}.{}".format(*driver_version())


def _gpu(nvcc_version: str, arch: str, smem_bytes: int = 0) -> str:
    from cutgen.gpu.kernel import check_runs_on, find_devices_for

    device = find_devices_for(arch, nvcc_version, smem_bytes)[0]
    how = " from PTX" if check_runs_on(device, arch, nvcc_version) == "PTX" else ""
    return f"GPU {device.ordinal}, {device.name}, {device.sm_count} SMs, runs {arch}{how}"


def examine(nvcc: str | None = None, ccbin: str | None = None, artifact: Artifact | None = None) -> list[Check]:
    checks: list[Check] = []

    def attempt(name: str, needed_to: str, probe: Callable[[], str]) -> bool:
        try:
            checks.append(Check(name, needed_to, True, probe()))
        except MachineLacks as error:
            checks.append(Check(name, needed_to, False, str(error)))
        return checks[-1].ok

    has_nvcc = attempt("nvcc", "build", lambda: str(find_nvcc(nvcc)))
    if attempt("host compiler", "build", lambda: str(find_host_compiler(ccbin))) and has_nvcc:
        attempt("compiling", "build", lambda: _compilers_agree(nvcc, ccbin))
    attempt("CUTLASS headers", "build", lambda: str(find_cutlass()))
    attempt("cutgen headers", "build", lambda: str(INCLUDE))
    attempt("cache", "build", _cache)
    attempt("disassembler", "report", _disassembler)
    if attempt("driver", "run", _driver):
        attempt("GPU", "run", lambda: _gpu(find_nvcc(nvcc).version if has_nvcc else "0", default_arch().name))
    if artifact:
        needs = artifact.toolchain["nvcc"], artifact.recipe.config.arch, artifact.report.smem_bytes
        attempt(artifact.name, "run", lambda: _gpu(*needs))
    return checks
