"""How the Hopper kernel for 4-bit weights spreads a tile over warps, registers and shared memory."""

from dataclasses import dataclass

from cutgen.core.arch import HOPPER
from cutgen.core.spec import Config, Spec
from cutgen.families.gemm.kernels.sm90 import wgmma

_LENT_REGISTERS = 232
_WORKING_REGISTERS = 64  # two chunks of converted weights, the packed ones, scales and addresses
_SECOND_BLOCK_REGISTERS = 32  # for a warp's second 16 rows


@dataclass(frozen=True)
class Warps:
    """`row_groups` warpgroups divide the tile's rows, and `ways` of those sets divide each stage's K."""

    row_groups: int
    ways: int
    blocks: int  # of 64 rows, in each warpgroup
    accumulators: int

    @property
    def groups(self) -> int:
        return self.row_groups * self.ways

    @property
    def lends_registers(self) -> bool:
        return self.groups == 2 and self.room(1) < self.accumulators

    def room(self, blocks_per_sm: int, lent: bool = False) -> int:
        """The accumulators that fit. Each quarter of an SM has 512 registers a lane for its warps."""
        registers = min(512 // -(-(4 * self.groups + 1) * blocks_per_sm // 4), 255) // 8 * 8
        working = _WORKING_REGISTERS + _SECOND_BLOCK_REGISTERS * (self.blocks - 1)
        return (_LENT_REGISTERS if lent else registers) - working


def warps(spec: Spec, config: Config) -> Warps:
    """With few tokens the conversion is the work, and it takes several warps on each scheduler to hide its latency.

    Sharing rows reorders a sum, and batch-invariant kernels must agree with each other.
    """
    m, n, k = config.tile
    row_groups = 2 if m == 256 and n > 64 else m // wgmma.MMA_ROWS
    ways = 2 if m == 64 and n <= 64 and k >= 256 and not spec.batch_invariant else 1
    blocks = m // wgmma.MMA_ROWS // row_groups
    return Warps(row_groups, ways, blocks, blocks * n // 2)


def blocks_per_sm(spec: Spec, config: Config) -> int:
    """Two blocks on an SM let the next kernel fetch its weights while this one finishes."""
    own = warps(spec, config)
    fits = wgmma.shared_memory(spec, config, config.stages).total <= HOPPER.smem_for(2)
    return 2 if fits and own.groups <= 2 and own.accumulators <= own.room(2) else 1
