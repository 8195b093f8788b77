"""Runs the compilers on a Source, and reads what they say."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from cutgen.core.errors import CompileFailed, MachineLacks
from cutgen.jit import headers
from cutgen.jit.artifact import CUBIN, PLANNER, PTX, SOURCE, Report
from cutgen.jit.planner import Planner
from cutgen.jit.render import INCLUDE, Source
from cutgen.jit.toolchain import Toolchain, find_cuda_program, toolkit_root

MAIN_ENTRY = "cutgen_main"

# A planner shows only its C functions, and carries its own copy of whatever it needs.
_HIDDEN = ("-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")
_LINK = ("--exclude-libs=ALL", "--gc-sections", "--strip-all")
NVCC_PLANNER_FLAGS = ("-shared", f"-Xcompiler={','.join(_HIDDEN)}", f"-Xlinker={','.join(_LINK)}")
HOST_PLANNER_FLAGS = ("-std=c++17", "-O1")

_MACHINE_FAULTS = {
    "No space left on device|Disk quota exceeded": "The disk is full. Free some space, or move CUTGEN_CACHE.",
    r"signal 9|Killed|[Oo]ut of memory|bad_alloc": "It ran out of memory. Lower --jobs, or use --mainloop cute.",
    "Unsupported gpu architecture": "This nvcc is too old for the chip. Blackwell needs CUDA 12.8 or newer.",
    "unsupported (GNU|clang) version": "This nvcc rejects the host compiler. Choose an older one with --ccbin.",
}


def _commands(source: Source, toolchain: Toolchain, scratch: Path) -> list[list[str]]:
    # nvcc hands paths to a shell and splits them at commas, so it sees only these short relative names.
    root = toolkit_root(toolchain.nvcc)
    for name, target in (("cutgen-include", INCLUDE), ("cutlass-include", toolchain.cutlass.path), ("cuda", root)):
        (scratch / name).symlink_to(target)
    host, includes = str(toolchain.host.path), [f"-I{headers.FOLDER}", "-Icutgen-include"]
    nvcc = [str(toolchain.nvcc.path), "-ccbin", host, *source.flags, *includes, "-Icutlass-include"]
    nvcc += ["-Xptxas=-v", "--keep", SOURCE]
    if source.planner_needs_nvcc:
        return [[*nvcc, *NVCC_PLANNER_FLAGS, "-Lcuda/lib", "-o", PLANNER]]
    planner = [host, *HOST_PLANNER_FLAGS, "-shared", *_HIDDEN, f"-Wl,{','.join(_LINK)}", *includes]
    return [[*nvcc, "-cubin", "-o", CUBIN], [*planner, "-Icuda/include", "-x", "c++", SOURCE, "-o", PLANNER]]


def entry_points(cubin: bytes) -> list[str]:
    """Returns the names of a cubin's entry points, the main one first."""
    names = {name.decode() for name in re.findall(rb"\.text\.(cutgen_\w+)\0", cubin)}
    return [MAIN_ENTRY, *sorted(names - {MAIN_ENTRY})]


def run_together(commands: list[list[str]], scratch: Path) -> tuple[str, bool]:
    """Returns everything that the commands printed, and whether all succeeded."""
    environment = {**os.environ, "TMPDIR": ".", "LC_ALL": "C"}
    running = [
        subprocess.Popen(command, cwd=scratch, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for command in commands
    ]
    try:
        outputs = [process.communicate()[0].decode(errors="replace") for process in running]
    finally:
        for process in running:
            process.kill()
    log = "".join(f"$ {shlex.join(command)}\n{output}" for command, output in zip(commands, outputs, strict=True))
    return log, all(process.returncode == 0 for process in running)


def first_error(log: str) -> str:
    """Returns the line of a compiler's log that names the cause, out of what can be thousands."""
    lines = [line.strip() for line in log.splitlines() if line.strip() and not line.startswith("$ ")]
    errors = (line for line in lines if re.search(r"\b(error|fatal)\b\s*(#[\w-]+)?\s*:|undefined reference", line))
    return next(errors, lines[-1] if lines else "it printed nothing")[:400]


def _in_users_files(log: str, folder: Path, names: Sequence[str], edited: Sequence[str]) -> tuple[str, str]:
    """Returns a log whose paths lead to the user's files, and its first error.

    An error in a file that the user did not edit is followed by the edited file's line that led to it.
    """

    def pattern(files: Sequence[str]) -> str:
        return rf"(?<![\w./-])({'|'.join(map(re.escape, files))})"

    def moved(text: str) -> str:
        return re.sub(rf"{pattern(names)}(?![\w.])", lambda match: str(folder / match[1]), text)

    error = first_error(log)
    cause = moved(error)
    if edited and not re.match(pattern(edited), error):
        use = re.search(rf"at line (\d+) of {pattern(edited)}", log[log.find(error) :])
        cause += f"\nIt comes from {folder / use[2]}({use[1]})." if use else ""
    return "".join(line if line.startswith("$ ") else moved(line) for line in log.splitlines(keepends=True)), cause


def _instructions(cubin: Path) -> tuple[bool | None, bool | None, str | None]:
    """Returns whether the SASS has TMA loads, whether it has wgmma, and its first other tensor-core instruction."""
    dump, disassembler = find_cuda_program("cuobjdump"), find_cuda_program("nvdisasm")
    if not dump or not disassembler:
        return None, None, None
    environment = {**os.environ, "NVDISASM_PATH": str(disassembler.parent)}
    done = subprocess.run(
        [dump, "-sass", "-fun", MAIN_ENTRY, cubin], capture_output=True, text=True, env=environment, check=False
    )
    if done.returncode:
        return None, None, None
    other = re.search(r"\b(?:UTC)?[HQI]MMA\b[.\w]*", done.stdout)
    return "UTMALDG" in done.stdout, bool(re.search(r"\b[HQI]GMMA\b", done.stdout)), other and other[0]


def compile_source(
    source: Source, toolchain: Toolchain, scratch: Path, log_path: Path
) -> tuple[dict[str, bytes], Report]:
    """Compiles in the empty folder `scratch`. A failure leaves the whole output in `log_path`."""
    started = time.perf_counter()
    texts = {SOURCE: source.text, **source.headers}
    for name, text in texts.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text(text, encoding="utf-8")
    log, succeeded = run_together(_commands(source, toolchain, scratch), scratch)
    if not succeeded:
        cause = first_error(log)
        if source.folder:
            log, cause = _in_users_files(log, source.folder, list(texts), source.edited)
        log_path.write_text(log, encoding="utf-8", errors="replace")
        cause += f"\nThe whole log is {log_path}"
        for pattern, advice in _MACHINE_FAULTS.items():
            if re.search(pattern, log):
                raise MachineLacks(f"compiling failed. {advice}\n{cause}")
        raise CompileFailed(f"compiling failed: {cause}")

    cubin = next(scratch.glob("kernel*.cubin"))
    files = {name: text.encode() for name, text in texts.items()}
    files |= {CUBIN: cubin.read_bytes(), PLANNER: (scratch / PLANNER).read_bytes()}
    if source.keeps_ptx:
        files[PTX] = next(scratch.glob("kernel*.ptx")).read_bytes()
    usage = re.search(
        rf"properties for {MAIN_ENTRY}\n.*?(\d+) bytes spill stores.*?Used (\d+) registers", log, re.DOTALL
    )
    if not usage:
        raise CompileFailed(f"ptxas did not report on {MAIN_ENTRY}:\n{log[-1000:]}")
    findings = re.findall(r"^ptxas (?:warning *: (.+)|info *: (\(C\d+\).+))$", log, re.MULTILINE)
    planner = Planner(files[PLANNER])
    tma, wgmma, mma = _instructions(cubin)
    return files, Report(
        registers=int(usage[2]),
        abi=planner.version,
        spill_bytes=int(usage[1]),
        smem_bytes=planner.smem_bytes,
        stages=planner.stages,
        threads=planner.threads,
        tma=tma,
        wgmma=wgmma,
        ptxas_warnings=list(dict.fromkeys(warning or info for warning, info in findings)),
        compile_seconds=round(time.perf_counter() - started, 2),
        mma=mma,
    )
