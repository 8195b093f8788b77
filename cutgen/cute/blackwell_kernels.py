"""The layouts of the builder's tcgen05 kernel. Its sums are in tensor memory, so no thread holds them."""

import math
from dataclasses import replace

from cutgen.core.arch import ARCHS
from cutgen.core.spec import Config, Spec
from cutgen.cute.elements import element
from cutgen.cute.kernel_parts import Buffer, KernelLayouts, Role, in_panels, operand_buffer, round_up
from cutgen.cute.layout import Layout, Swizzle, join
from cutgen.families.gemm.stages import most_stages

_ROLES = (
    Role(0, 31, "tcgen05.mma"),
    Role(32, 63, "the tile scheduler"),
    Role(64, 95, "TMA loads of the operands"),
    Role(96, 127, "TMA loads for the epilogue"),
    Role(128, 255, "the epilogue"),
)


def _epilogue(spec: Spec, config: Config, rows: int, pair: int) -> tuple[int, int, int]:
    """The bytes of its buffers and vectors, their alignment, and its count of barrier pairs."""
    n, source = config.tile[1], next((item.dtype for item in spec.inputs if item.shape == "mn"), None)
    sizes = [element(name).bits // 8 for name in (spec.out_dtype, source) if name]
    size = max(sizes)
    narrow = 16 if rows > 64 and n <= 128 else 32
    cols = min(n, 4096 // rows if not source else narrow if size == 4 else 32 if n <= 128 else 64)
    stores = min(n // cols, 2)
    loads = max(min(n // cols, 4), stores + 1 if source else 0)
    lengths = dict(zip("nm" if config.swap else "mn", (rows, n), strict=True))
    vectors = max(4 * sum(lengths.get(item.shape, 0) for item in spec.inputs), 16)
    if (spec.layout[2] == "r") != config.swap:  # a pair's 64-row halves share a line
        alignment = 8 * math.gcd(size * cols // (pair if rows == 64 else 1), 128)
    else:  # the swizzle of transposed 32-bit elements repeats after 4 lines, not 8
        alignment = 128 * (4 if min(sizes) == 4 else 8)
    return rows * cols * size * (loads if source else stores) + vectors, alignment, loads


def blackwell_kernel(spec: Spec, config: Config) -> KernelLayouts:
    """Of one block. Where two SMs share a tile, each has half of both operands."""
    (m, n, k), (down, across), kind = config.tile, config.cluster, element(spec.dtype)
    pair = 2 if down % 2 == 0 and m > 64 else 1
    epilogue, alignment, loads = _epilogue(spec, config, m // pair, pair)
    sum_stages, stage_bytes = min(128 * 512 * pair // (m * n), 4), (m + n) // pair * k * kind.bits // 8

    def barriers(stages: int) -> int:
        return 16 * (stages + loads + sum_stages + 9)

    def total(stages: int) -> int:
        return sum(round_up(part, alignment) for part in (barriers(stages), epilogue, stages * stage_bytes))

    start = round_up(barriers(config.stages), alignment)
    buffers = [
        Buffer("barriers", 0, barriers(config.stages)),
        Buffer("epilogue", start, epilogue, note="its buffers and vectors, whose layouts are not shown"),
    ]
    start += round_up(epilogue, alignment)
    operands = [("A", spec.layout[0] == "r"), ("B", spec.layout[1] == "c")][:: -1 if config.swap else 1]
    for (name, k_major), rows, sharers in zip(operands, (m // pair, n // pair), (across, down // pair), strict=True):
        tile = in_panels(rows, k, k_major, kind, math.gcd((k if k_major else rows) * kind.bits // 8, 128))
        if kind.bits == 32 and not k_major:  # tcgen05 transposes tf32 only with a swizzle of 32-byte pieces
            tile = replace(tile, swizzle=Swizzle(2, 5, 2))
        layout = tile.with_modes(join(*tile, Layout(config.stages, tile.size)))
        buffers.append(operand_buffer(spec, name, k_major, start, layout, sharers))
        start += buffers[-1].bytes
    limit = ARCHS[config.arch].smem_per_block
    budget = total(config.stages), limit, config.stages, stage_bytes, most_stages(total, limit)
    instruction = f"tcgen05.mma.cta_group::{pair} of {m}x{n}x{256 // kind.bits}"
    return KernelLayouts(tuple(buffers), *budget, instruction, _ROLES, None)
