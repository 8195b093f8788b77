"""Holds a ladder's results, and explains what they mean for the card's SMs."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cutgen.core.dtypes import DTYPES
from cutgen.core.options import show
from cutgen.core.spec import Problem
from cutgen.core.text import counted
from cutgen.families.gemm import GEMM
from cutgen.ladder.rungs import STEPS, Rung

FORMAT = 1
_BUSY_ENOUGH = 0.75


@dataclass
class Row:
    """Holds one rung's results. What the machine could not find out stays None."""

    rung: str
    idea: str
    dtype: str
    tile: tuple[int, ...]
    inner_tile: tuple[int, ...]
    split_k: int
    global_reads: float
    shared_reads: float
    store_ways: int | None
    blocks: int
    dir: Path
    registers: int | None = None
    spill_bytes: int | None = None
    smem_bytes: int | None = None
    verified: bool = False
    code: str | None = None
    seconds: float | None = None
    tflops: float | None = None
    ratio: float | None = None
    error: str | None = None

    @classmethod
    def of(cls, rung: Rung, folder: Path) -> "Row":
        step, reads = STEPS[rung.id], (rung.global_reads, rung.shared_reads)
        tiles = rung.tile, rung.inner_tile, rung.splits
        return cls(rung.id, step.idea, step.dtype, *tiles, *reads, rung.store_ways, rung.blocks, folder / rung.name)

    @property
    def intensity(self) -> float:
        """Returns the FLOPs for each byte asked of global memory, some of which the caches supply."""
        return 2 / (self.global_reads * DTYPES[self.dtype].size)


@dataclass(frozen=True)
class Baseline:
    """Holds the vendor library's time for one type, and the most that the card can do with that type."""

    baseline: str | None
    seconds: float | None
    tflops: float | None
    ceiling_tflops: float
    ceiling_tb_per_second: float


@dataclass
class Ladder:
    """Without a GPU, `card` is None and `sms` is that of a typical card of the chip."""

    problem: Problem
    arch: str
    sms: int
    rows: list[Row]
    card: str | None = None
    baselines: dict[str, Baseline] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    plot: Path | None = None
    status: int = 0

    def waves(self, row: Row) -> int:
        """Returns how many blocks the busiest SM gets."""
        return -(-row.blocks // self.sms)

    def busy(self, row: Row) -> float:
        """Returns the share of the SMs' time that has a block to run."""
        return row.blocks / (self.waves(row) * self.sms)

    def notes(self) -> list[str]:
        """Returns why SMs stand idle, rung by rung, and then the run's other remarks."""
        # Blocks of one output a thread are light, and run several to an SM, so they have no waves to speak of.
        uneven = (row for row in self.rows if row.blocks < self.sms or row.inner_tile != (1, 1))
        starved = [row for row in uneven if self.busy(row) < _BUSY_ENOUGH]
        notes = [self._starvation(row) for row in starved]
        if starved:
            notes.append(
                "A block runs on one SM. A larger tile reads less for each multiply-add but makes fewer blocks, so a "
                "small output is better served by a smaller tile, or by splitting K among several blocks."
            )
        notes += [
            f"Rung {row.rung} splits K {row.split_k} ways, to give {row.blocks:,} blocks."
            for row in self.rows
            if row.split_k > 1
        ]
        notes += [
            f"Rung {row.rung} spills {row.spill_bytes:,} bytes: its accumulators do not fit a thread's registers."
            for row in self.rows
            if row.spill_bytes
        ]
        return notes + self.remarks

    def _starvation(self, row: Row) -> str:
        output, idle = f"{self.problem['m']}x{self.problem['n']}", self.waves(row) * self.sms - row.blocks
        when = f" in the last of {self.waves(row)} waves" if self.waves(row) > 1 else ""
        return (
            f"Rung {row.rung}'s {show(row.tile[:2])} tile covers the {output} output with "
            f"{counted(row.blocks, 'block')}, which leaves {idle} of {self.sms} SMs idle{when}: it can use at most "
            f"{self.busy(row):.0%} of the card."
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self.status,
            "format": FORMAT,
            "problem": self.problem.to_json(),
            "flops": GEMM.flops(self.problem),
            "arch": self.arch,
            "card": self.card,
            "sms": self.sms,
            "rungs": [{**asdict(row), "waves": self.waves(row), "busy": self.busy(row)} for row in self.rows],
            "peers": {dtype: asdict(baseline) for dtype, baseline in self.baselines.items()},
            "notes": self.notes(),
            "plot": self.plot,
        }
