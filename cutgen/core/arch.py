"""Lists the chips and their limits."""

from dataclasses import dataclass

REGISTERS_PER_SM, MAX_REGISTERS_PER_THREAD, MAX_THREADS_PER_BLOCK = 65_536, 255, 1024

Capability = tuple[int, int]


@dataclass(frozen=True)
class Arch:
    name: str
    chips: str
    capability: Capability
    smem_per_block: int
    smem_per_sm: int
    smem_reserved_per_block: int
    max_cluster: int
    typical_sms: int  # for estimates made without a GPU
    threads_per_sm: int = 2048
    # Of the same typical card, from its data sheet. They only order candidates.
    clock: float = 1.7e9
    bytes_per_second: float = 4.8e12
    tensor_products: int = 2048  # 16-bit multiply-adds into fp32, for one SM in one cycle

    @property
    def gencode(self) -> str:
        return f"-gencode=arch={self.name.replace('sm_', 'compute_')},code={self.name}"

    @property
    def portable(self) -> bool:
        """Returns whether the chip's PTX runs on later chips. That of a target ending in `a` does not."""
        return not self.name.endswith("a")

    def smem_for(self, blocks_per_sm: int) -> int:
        """Returns the most shared memory a block can have while this many share an SM."""
        return self.smem_per_sm // blocks_per_sm - self.smem_reserved_per_block

    def code_for(self, capability: Capability) -> str | None:
        """Returns what a GPU would run of a kernel built for this chip: the cubin, the PTX or nothing."""
        if not self.portable or capability < self.capability:
            return "cubin" if capability == self.capability else None
        # Orin, 8.7, is outside the binary compatibility of the other 8.x chips.
        return "cubin" if capability[0] == self.capability[0] and capability != (8, 7) else "PTX"


AMPERE = Arch("sm_80", "Ampere (A100, A30)", (8, 0), 166_912, 167_936, 1024, 1, 108, 2048, 1.41e9, 2.0e12, 1024)
HOPPER = Arch("sm_90a", "Hopper (H100, H200)", (9, 0), 232_448, 233_472, 1024, 8, 132)
BLACKWELL = Arch(
    "sm_100a", "Blackwell (B200, GB200)", (10, 0), 232_448, 233_472, 1024, 8, 148, 2048, 1.85e9, 8.0e12, 4096
)
_SMALL_SM = 101_376, 102_400, 1024, 1  # these chips have 100 KiB of shared memory an SM, and no clusters

ARCHS = {
    arch.name: arch
    for arch in (
        AMPERE,
        Arch("sm_86", "Ampere (A10, A40, RTX 30)", (8, 6), *_SMALL_SM, 84, 1536, 1.74e9, 0.7e12, 512),
        Arch("sm_89", "Ada (L4, L40S, RTX 40)", (8, 9), *_SMALL_SM, 142, 1536, 2.52e9, 0.86e12, 512),
        HOPPER,
        BLACKWELL,
        Arch("sm_120a", "Blackwell (RTX 50, RTX PRO)", (12, 0), *_SMALL_SM, 188, 1536, 2.6e9, 1.8e12, 512),
    )
}


def smem_limit(capability: Capability) -> int | None:
    """Returns a block's shared memory on a GPU, going by the nearest chip of its generation."""
    earlier = [arch for arch in ARCHS.values() if (capability[0], 0) <= arch.capability <= capability]
    return earlier[-1].smem_per_block if earlier else None


def arch_for(capability: Capability) -> Arch | None:
    """Returns a GPU's own target or, if it has none, the newest that runs on it."""
    return next((arch for arch in reversed(ARCHS.values()) if arch.code_for(capability)), None)
