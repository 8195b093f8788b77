"""Compiles and runs the experiments, and sets what the GPU did beside what was predicted."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cutgen.core.errors import CompileFailed, MachineLacks, Refused, quoted, writing_to
from cutgen.cute import experiments
from cutgen.cute.banks import Conflicts
from cutgen.jit.compiler import first_error, run_together
from cutgen.jit.render import INCLUDE
from cutgen.jit.toolchain import Program, find_host_compiler, find_nvcc

METHODS = ("auto", "ncu", "timing")

# A count is exact. The clock is trusted to this many cycles an instruction, well short of one more wavefront.
_TIMING_TOLERANCE = 0.25


@dataclass(frozen=True)
class Reading:
    """`measured` and `expected` are for one instruction: wavefronts by ncu, or cycles if `timed`."""

    kernel: str
    predicted: Conflicts
    measured: float
    timed: bool

    @property
    def expected(self) -> float:
        return (self.predicted.cycles if self.timed else self.predicted.wavefronts) / self.predicted.instructions

    @property
    def agrees(self) -> bool:
        return abs(self.measured - self.expected) <= (_TIMING_TOLERANCE if self.timed else 0)

    @property
    def ways(self) -> float | None:
        """Returns the measured wavefronts for each phase, unless idle phases hide them from the clock."""
        if self.timed and self.predicted.cycles != self.predicted.wavefronts:
            return None
        return self.measured * self.predicted.instructions / self.predicted.phases


@dataclass(frozen=True)
class Measurement:
    card: str
    method: str
    why_not_ncu: str | None
    readings: list[Reading]
    source: str

    @property
    def agrees(self) -> bool:
        return all(reading.agrees for reading in self.readings)


def compile_cubin(source: str, capability: tuple[int, int], nvcc: Program, host: Program) -> bytes:
    with writing_to(Path("the temporary folder"), "Free some space, or set TMPDIR."), TemporaryDirectory() as name:
        # nvcc hands paths to a shell, so it sees only short relative names.
        scratch = Path(name)
        (scratch / "include").symlink_to(INCLUDE)
        (scratch / "conflicts.cu").write_text(source, encoding="utf-8")
        command = [str(nvcc.path), "-ccbin", str(host.path), "-std=c++17", "-cubin", "-Iinclude", "conflicts.cu"]
        command += [f"-arch=sm_{capability[0]}{capability[1]}"]
        log, succeeded = run_together([command], scratch)
        if not succeeded:
            raise CompileFailed(f"compiling failed: {first_error(log)}")
        return (scratch / "conflicts.cubin").read_bytes()


def measure(
    reads: Sequence[Conflicts] = (), method: str = "auto", nvcc: str | None = None, ccbin: str | None = None
) -> Measurement:
    """Runs the worst instruction of each read; or, given none, the standard transposes, products and wide loads.

    `auto` takes ncu's counters, and times the reads where there are none. Raises WrongResult if a kernel is wrong.
    """
    from cutgen.gpu import conflicts as gpu
    from cutgen.gpu.worker import Worker

    if method not in METHODS:
        raise Refused(f"the method is one of {', '.join(METHODS)}, and not {quoted(method)}.")
    chosen = [experiments.gather(read) for read in reads] or experiments.standard()
    device, compiler = gpu.find_device(), find_nvcc(nvcc)
    gpu.check_driver(compiler.version)
    source = experiments.source(chosen)
    cubin = compile_cubin(source, device.capability, compiler, find_host_compiler(ccbin))
    probes = []
    for index, each in enumerate(chosen):
        launch = experiments.entry_name(index, each), each.threads, each.predicted.tile.bytes
        probes.append(gpu.Probe(each.title, *launch, each.tile, each.extra, each.expected, each.predicted.instructions))
    gpu.check_fits(device, probes)
    counted, why_not_ncu = None, None
    with Worker() as worker:
        worker.call(gpu.check_results, cubin, probes)
        if method != "timing":
            try:
                counted = gpu.count_wavefronts(cubin, probes)
            except MachineLacks as error:
                if method == "ncu":
                    raise MachineLacks(f"{error} --method timing needs no counters.") from None
                why_not_ncu = str(error)
        measured = counted or worker.call(gpu.time_wavefronts, cubin, probes)
    readings = [
        Reading(each.kind, each.predicted, count, not counted) for each, count in zip(chosen, measured, strict=True)
    ]
    return Measurement(device.name, "ncu" if counted else "timing", why_not_ncu, readings, source)
