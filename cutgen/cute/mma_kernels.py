"""The layouts of the mma.sync kernel, as gemm/sm80/mma.hpp and sm80/tile.hpp have them."""

from cutgen.core.spec import Config, Spec
from cutgen.cute.atoms import WARP, ThreadMap
from cutgen.cute.elements import element
from cutgen.cute.kernel_parts import IN_PLACE_OF_STAGES, Buffer, Parts, Role, in_panels, operand_buffer, swizzle_of
from cutgen.cute.layout import Layout, join
from cutgen.families.gemm.kernels.base import read_layouts
from cutgen.families.gemm.kernels.sm80_mma import shape
from cutgen.families.shared_memory import SharedMemory


def _operands(spec: Spec, config: Config) -> list[Buffer]:
    """Returns A's and B's buffers. A stage is A and then B, and a gated B is two tiles."""
    (m, n, k), kind, halves = config.tile, element(spec.dtype), spec.halves
    reads = read_layouts(spec)
    a_k_major, b_k_major = reads[0] == "r", reads[1] == "c"
    buffers = []
    for name, rows, parts, k_major, start in (("A", m, 1, a_k_major, 0), ("B", n // halves, halves, b_k_major, m * k)):
        tile = in_panels(rows, k, k_major, kind, swizzle_of(config.smem_swizzle, rows, k, k_major, kind))
        down = join(tile[0], Layout(parts, rows * k)) if parts > 1 else tile[0]
        layout = tile.with_modes(join(down, tile[1], Layout(config.stages, (m + n) * k)))
        buffers.append(operand_buffer(spec, name, k_major, start * kind.bits // 8, layout))
    return buffers


def mma_kernel(spec: Spec, config: Config, memory: SharedMemory) -> Parts:
    (m, n, k), halves, bits = config.tile, spec.halves, element(spec.dtype).bits
    warp_m, warp_n, warp_k = shape.warp_tile(config)
    down, across, slices = m // warp_m, n // warp_n, k // warp_k
    warps, pitch = down * across * slices, warp_n + shape.PATCH_PADDING
    patches = Buffer(
        "patches",
        *memory["patches"],
        element("int32" if spec.accumulate == "int32" else "fp32"),
        Layout((shape.FRAGMENT_ROWS, warp_n, warps), (pitch, 1, shape.FRAGMENT_ROWS * pitch)),
        ("M", "N", "warp"),
        IN_PLACE_OF_STAGES,
    )
    # A warp's products alternate between gate and up. Slices of K hold the same elements, and add them at the end.
    threads = Layout(((4, 8), down, across, slices), ((2 * m, 1), warp_m, warp_n // halves * m, 0))
    values = Layout(((2, 2), halves, warp_n // halves // 8, warp_m // 16), ((m, 8), n // halves * m, 8 * m, 16))
    job = f"cp.async, mma.sync and the epilogue: {down}x{across}x{slices} warps of {warp_m}x{warp_n}x{warp_k}"
    owners = ThreadMap("accumulators", ("M", "N"), (m, n), join(threads, values))
    return [*_operands(spec, config), patches], f"mma.m16n8k{256 // bits}", [Role(0, WARP * warps - 1, job)], owners
