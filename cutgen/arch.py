"""The chips, and their limits."""

from dataclasses import dataclass

ARCH_NAMES = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120a")


@dataclass(frozen=True)
class Arch:
    name: str
    chips: str
    capability: tuple[int, int]
    smem_per_block: int
    smem_per_sm: int
    smem_reserved_per_block: int
    max_cluster: int
    typical_sms: int  # for estimates made without a GPU

    @property
    def gencode(self) -> str:
        return f"-gencode=arch={self.name.replace('sm_', 'compute_')},code={self.name}"

    def smem_for(self, blocks_per_sm: int) -> int:
        """The most shared memory a block can have while this many share an SM."""
        return self.smem_per_sm // blocks_per_sm - self.smem_reserved_per_block


HOPPER = Arch("sm_90a", "Hopper (H100, H200)", (9, 0), 232_448, 233_472, 1024, 8, 132)

# The chips that cutgen has kernels for.
ARCHS = {HOPPER.name: HOPPER}
