"""The layouts of the builder's tcgen05 kernel. Its accumulators are in tensor memory, so no thread holds them."""

from dataclasses import replace

from cutgen.core.spec import Config, Spec
from cutgen.cute.elements import element
from cutgen.cute.kernel_parts import Buffer, Parts, Role, in_panels, operand_buffer, swizzle_of
from cutgen.cute.layout import Layout, Swizzle, join
from cutgen.families.gemm.kernels import sm100_tcgen05
from cutgen.families.shared_memory import STAGES, SharedMemory

_ROLES = (
    Role(0, 31, "tcgen05.mma"),
    Role(32, 63, "the tile scheduler"),
    Role(64, 95, "TMA loads of the operands"),
    Role(96, 127, "TMA loads for the epilogue"),
    Role(128, 255, "the epilogue"),
)


def blackwell_kernel(spec: Spec, config: Config, memory: SharedMemory) -> Parts:
    """Returns the layouts of one block. Where two SMs share a tile, each has half of both operands."""
    (m, n, k), kind = config.tile, element(spec.dtype)
    buffers = [
        Buffer("barriers", *memory["barriers"]),
        Buffer("epilogue", *memory["epilogue"], note="its buffers and vectors, whose layouts are not shown"),
    ]
    start = memory[STAGES].offset
    for operand in sm100_tcgen05.operands(spec, config):
        rows, k_major = operand.rows, operand.k_major
        tile = in_panels(rows, k, k_major, kind, swizzle_of(config.smem_swizzle, rows, k, k_major, kind))
        if kind.bits == 32 and not k_major:  # tcgen05 transposes tf32 only with a swizzle of 32-byte pieces
            tile = replace(tile, swizzle=Swizzle(2, 5, 2))
        layout = tile.with_modes(join(*tile, Layout(config.stages, tile.size)))
        buffers.append(operand_buffer(spec, operand.name, k_major, start, layout, operand.sharers))
        start += buffers[-1].bytes
    instruction = f"tcgen05.mma.cta_group::{sm100_tcgen05.sms_per_tile(config)} of {m}x{n}x{256 // kind.bits}"
    return buffers, instruction, list(_ROLES), None
