"""What is shown of a built kernel: its shared memory, its stages and its threads."""

import math
from dataclasses import dataclass

from cutgen.core.spec import Spec
from cutgen.cute.atoms import ThreadMap
from cutgen.cute.elements import Element, element
from cutgen.cute.layout import Layout, join
from cutgen.cute.tiled import smem_atom
from cutgen.families.gemm.kernels.base import SWIZZLE_BYTES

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


# What differs between kernels: the buffers, the instruction, the threads' roles and who holds the accumulators.
Parts = tuple[list[Buffer], str, list[Role], ThreadMap | None]


def in_panels(rows: int, depth: int, k_major: bool, kind: Element, panel_bytes: int) -> Layout:
    """Returns one stage of an operand, as (rows, K). Its contiguous axis is cut into swizzled panels."""
    along, across = (depth, rows) if k_major else (rows, depth)
    width = panel_bytes * 8 // kind.bits
    lines = Layout((width, along // width), (1, across * width)) if along > width else Layout(width, 1)
    modes = [Layout(across, width), lines][:: 1 if k_major else -1]
    return smem_atom(k_major, panel_bytes, kind.bits).with_modes(join(*modes))


def swizzle_of(option: str, rows: int, depth: int, k_major: bool, kind: Element) -> int:
    """Returns the bytes of an operand's swizzle: the one asked for, or else the widest that divides its lines."""
    return SWIZZLE_BYTES.get(option) or math.gcd((depth if k_major else rows) * kind.bits // 8, 128)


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
