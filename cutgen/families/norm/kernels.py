"""The norm kernel's one compile-time choice, `stages`: how many chunks of a row each thread loads at once."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

from cutgen.core.arch import ARCHS, MAX_THREADS_PER_BLOCK
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.base import Assessment, Supports
from cutgen.families.norm.compute import row_steps, type_of
from cutgen.families.norm.form import Form
from cutgen.families.search import KernelType, pdl_choices
from cutgen.families.shared_memory import round_up

CHUNK = 8  # the elements in one 16-byte load of a 16-bit type

_MOST_CHUNKS, _USUAL_CHUNKS = 4, 2
_LOAD_REGISTERS = 48  # of a thread's 64


def widest_row(config: Config) -> int:
    """Returns the most columns that one block keeps in registers."""
    return MAX_THREADS_PER_BLOCK * CHUNK * config.stages


def _read_size(spec: Spec) -> int:
    """Returns the bytes read for each element."""
    return DTYPES[spec.dtype].size + (DTYPES[type_of(spec, "residual")].size if Form.of(spec).residual else 0)


def _steps_need_whole_rows(spec: Spec) -> bool:
    return any(step.NEEDS_WHOLE_ROWS for step in row_steps(spec))


def alternatives(options: Options, name: str) -> Iterator[Any]:
    if name == "stages":
        yield from sorted(range(1, _MOST_CHUNKS + 1), key=lambda stages: abs(stages - options["stages"]))


class RowKernel(KernelType):
    LAUNCH_LIMITS: ClassVar = {"pdl": "dependent launch needs Hopper or a later chip"}

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        for stages in [given["stages"]] if "stages" in given else range(1, _MOST_CHUNKS + 1):
            tile = 1, MAX_THREADS_PER_BLOCK * CHUNK * stages, 1
            yield Config(given["arch"], "rows", tile, stages, (1, 1), "cooperative")

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        message = (
            f"a norm kernel's --stages, the chunks of {CHUNK} elements that a thread holds, is 1 to {_MOST_CHUNKS}."
        )
        assessment.require(config.stages <= _MOST_CHUNKS, "stages", message, "stages")
        if _steps_need_whole_rows(spec):
            whose = "a router's" if Form.of(spec).router else "a latent norm's"
            assessment.require(config.stages == 1, "stages", f"{whose} threads each hold one chunk.", "stages")
        elif spec.batch_invariant and Form.of(spec).norm:
            message = (
                f"--stages sets the order of a row's reduction, so every batch-invariant norm has {_USUAL_CHUNKS}."
            )
            assessment.require(config.stages == _USUAL_CHUNKS, "batch-invariant", message, "stages")
        assessment.accumulator_registers = CHUNK * config.stages
        if (loads := config.stages * CHUNK * _read_size(spec) // 4) > _LOAD_REGISTERS:
            assessment.warn(
                "spills", f"{loads} registers of loads a thread will spill, as {_LOAD_REGISTERS} fit.", "stages"
            )

    def supports(self, spec: Spec, config: Config) -> Supports:
        return {"raster": [], "swizzle": [], "split_k": [], "pdl": pdl_choices(config)}

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        """Returns one row's latency plus the time to move the bytes. The constants are fitted on an H200."""
        n, chunks = max(problem["n"], 1), config.stages
        whole_rows = Form.of(spec).norm or _steps_need_whole_rows(spec) or Form.of(spec).scale_out == "row"
        wanted = math.ceil(n / (CHUNK * chunks))
        lanes = min(round_up(wanted, 32), MAX_THREADS_PER_BLOCK if whole_rows else 256)
        if wanted < 32:
            lanes = max(1 << (wanted - 1).bit_length(), 16)
        crowding = (lanes / MAX_THREADS_PER_BLOCK) ** 2  # a large block waits for its slowest warp
        passes = 2 if whole_rows and n > widest_row(config) else 1
        latency = (1.1e-6 + 0.17e-6 * chunks + 0.6e-6 * crowding) * passes
        share = {1: 0.8 - 0.1 * crowding, 2: 0.84}.get(chunks, 0.82) * min(wanted / lanes, 1) ** 0.3 / passes**0.5
        each = 2 * _read_size(spec) - DTYPES[spec.dtype].size + DTYPES[spec.out_dtype].size  # a residual is stored too
        moved = problem["m"] * problem["batch"] * n * each
        return float(latency + moved / (share * ARCHS[config.arch].bytes_per_second))
