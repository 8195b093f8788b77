"""What is shown of a built kernel: its shared memory, its stages and its threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutgen.core.arch import ARCHS
from cutgen.core.spec import Config, Spec
from cutgen.cute.atoms import ThreadMap
from cutgen.cute.elements import Element, element
from cutgen.cute.layout import Layout, join
from cutgen.cute.tiled import smem_atom
from cutgen.families.gemm.kernels import kernel_of
from cutgen.families.gemm.kernels.base import SWIZZLE_BYTES
from cutgen.families.shared_memory import STAGES, SharedMemory

IN_PLACE_OF_STAGES = "in the stages' place after the last K tile"


@dataclass(frozen=True)
class Buffer:
    """A part of shared memory, `offset` bytes in. `bytes` is what it holds, over all its stages.

    `layout` gives offsets in elements from there, for the modes in `axes`. Its swizzle acts on the whole address.
    """

    name: str
    offset: int
    bytes: int
    element: Element | None = None
    layout: Layout | None = None
    axes: tuple[str, ...] = ()
    note: str = ""

    def address(self, *coord: int) -> int:
        assert self.layout and self.element
        address = self.offset + int(self.layout.plain(*coord)) * self.element.bits // 8
        return self.layout.swizzle(address) if self.layout.swizzle else address


@dataclass(frozen=True)
class Role:
    first: int
    last: int
    job: str


@dataclass(frozen=True)
class KernelLayouts:
    """A kernel's layouts. `stage_bytes` counts operands, and `most_stages` fit a block's `smem_limit`."""

    buffers: tuple[Buffer, ...]
    smem_bytes: int
    smem_limit: int
    stages: int
    stage_bytes: int
    most_stages: int
    instruction: str
    roles: tuple[Role, ...]
    accumulators: ThreadMap | None  # None if they are in tensor memory

    @property
    def threads(self) -> int:
        return max(role.last for role in self.roles) + 1

    def buffer(self, name: str) -> Buffer:
        return {buffer.name: buffer for buffer in self.buffers}[name]


def memory_of(spec: Spec, config: Config) -> SharedMemory:
    return kernel_of(spec, config).shared_memory(spec, config, config.stages)


def layouts_with(
    spec: Spec,
    config: Config,
    buffers: Sequence[Buffer],
    instruction: str,
    roles: Sequence[Role],
    accumulators: ThreadMap | None,
) -> KernelLayouts:
    """Returns a kernel's layouts, with the sizes that `check` predicts for it. Empty buffers are left out."""
    memory, limit = memory_of(spec, config), ARCHS[config.arch].smem_per_block
    stage_bytes, most_stages = memory[STAGES].size // config.stages, kernel_of(spec, config).most_stages(spec, config)
    shown = tuple(buffer for buffer in buffers if buffer.bytes)
    return KernelLayouts(
        shown, memory.total, limit, config.stages, stage_bytes, most_stages, instruction, tuple(roles), accumulators
    )


def in_panels(rows: int, depth: int, k_major: bool, kind: Element, panel_bytes: int) -> Layout:
    """Returns one stage of an operand, as (rows, K). Its contiguous axis is cut into swizzled panels."""
    along, across = (depth, rows) if k_major else (rows, depth)
    width = panel_bytes * 8 // kind.bits
    lines = Layout((width, along // width), (1, across * width)) if along > width else Layout(width, 1)
    modes = [Layout(across, width), lines][:: 1 if k_major else -1]
    return smem_atom(k_major, panel_bytes, kind.bits).with_modes(join(*modes))


def swizzle_of(config: Config, rows: int, depth: int, k_major: bool, kind: Element) -> int:
    """Returns the bytes of an operand's swizzle: the one asked for, or else the widest that divides its lines."""
    return SWIZZLE_BYTES.get(config.smem_swizzle) or math.gcd((depth if k_major else rows) * kind.bits // 8, 128)


def operand_buffer(spec: Spec, name: str, k_major: bool, offset: int, layout: Layout, sharers: int = 1) -> Buffer:
    kind, axis = element(spec.dtype), "M" if name == "A" else "N"
    notes = [f"{'K' if k_major else axis}-major"]
    if spec.gated and name == "B":
        notes.append("gate, then up")
    if layout.cosize > layout.size:
        notes.append("stages alternate with the other operand's")
    if sharers > 1:
        notes.append(f"multicast among {sharers} blocks")
    return Buffer(name, offset, layout.size * kind.bits // 8, kind, layout, (axis, "K", "stage"), ", ".join(notes))
