"""What is shown of a built kernel: its shared memory, its stages and its threads."""

from dataclasses import dataclass

from cutgen.core.spec import Spec
from cutgen.cute.atoms import ThreadMap
from cutgen.cute.elements import Element, element
from cutgen.cute.layout import Layout, join
from cutgen.cute.tiled import smem_atom

IN_PLACE_OF_STAGES = "in the stages' place after the last step"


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
        """An element's byte in shared memory."""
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
    """`stage_bytes` counts a stage's operands. `most_stages` fit in `smem_limit`, the most that a block can have."""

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


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def in_panels(rows: int, depth: int, k_major: bool, kind: Element, panel_bytes: int) -> Layout:
    """One stage of an operand, as (rows, K). Its contiguous axis is cut into swizzled panels, one after another."""
    along, across = (depth, rows) if k_major else (rows, depth)
    width = panel_bytes * 8 // kind.bits
    lines = Layout((width, along // width), (1, across * width)) if along > width else Layout(width, 1)
    modes = [Layout(across, width), lines][:: 1 if k_major else -1]
    return smem_atom(k_major, panel_bytes, kind.bits).with_modes(join(*modes))


def operand_buffer(spec: Spec, name: str, k_major: bool, offset: int, layout: Layout, sharers: int = 1) -> Buffer:
    kind, axis = element(spec.dtype), "M" if name == "A" else "N"
    notes = [f"{'K' if k_major else axis}-major"]
    notes += ["gate, then up"] * (spec.gated and name == "B")
    notes += ["stages alternate with the other operand's"] * (layout.cosize > layout.size)
    notes += [f"multicast among {sharers} blocks"] * (sharers > 1)
    return Buffer(name, offset, layout.size * kind.bits // 8, kind, layout, (axis, "K", "stage"), ", ".join(notes))
