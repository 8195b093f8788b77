"""The layouts of the fp32 kernel on CUDA cores, as gemm/simt.hpp has them."""

from cutgen.core.arch import ARCHS
from cutgen.core.spec import Config, Spec
from cutgen.cute.atoms import WARP, ThreadMap
from cutgen.cute.elements import element
from cutgen.cute.kernel_parts import IN_PLACE_OF_STAGES, Buffer, KernelLayouts, Role, operand_buffer
from cutgen.cute.layout import Layout, join
from cutgen.families.gemm.stages import most_stages

_PAD = 4
_PATCH = 16, 32  # a warp's lanes stand 4 by 8 in it, with 4 x 4 sums each


def simt_kernel(spec: Spec, config: Config) -> KernelLayouts:
    """A stage is A as [k][row], then each half of B as [k][column], whatever their layouts in global memory."""
    assert config.warp_tile
    (m, n, k), (warp_m, warp_n, _), halves = config.tile, config.warp_tile, 2 if spec.gated else 1
    cols, down, across = n // halves, m // warp_m, n // warp_n
    stage = k * (m + _PAD + halves * (cols + _PAD))
    a = Layout((m, k, config.stages), (1, m + _PAD, stage))
    columns = Layout((cols, halves), (1, k * (cols + _PAD))) if spec.gated else Layout(cols)
    b = join(columns, Layout(k, cols + _PAD), Layout(config.stages, stage))

    (rows, width), count = _PATCH, down * across * halves
    patch = Layout((rows, width, count), (width + _PAD, 1, rows * (width + _PAD)))
    note = f"{IN_PLACE_OF_STAGES}, with neighbouring columns exchanged"
    patches = Buffer("patches", 0, 4 * count * rows * (width + _PAD), element("fp32"), patch, ("M", "N", "patch"), note)

    threads = Layout(((2, 8, 2), across, down), ((4, 4 * m, 8), warp_n // halves * m, warp_m))
    values = Layout(
        ((4, halves, warp_n // halves // width), (4, warp_m // rows)), ((m, cols * m, width * m), (1, rows))
    )
    limit = ARCHS[config.arch].smem_per_block
    return KernelLayouts(
        (operand_buffer(spec, "A", False, 0, a), operand_buffer(spec, "B", False, 4 * k * (m + _PAD), b), patches),
        max(4 * config.stages * stage, patches.bytes),
        limit,
        config.stages,
        4 * stage,
        most_stages(lambda stages: 4 * stages * stage, limit),
        "FFMA",
        (Role(0, WARP * down * across - 1, f"everything: {down}x{across} warps of {warp_m}x{warp_n}"),),
        ThreadMap("accumulators", ("M", "N"), (m, n), join(threads, values)),
    )
