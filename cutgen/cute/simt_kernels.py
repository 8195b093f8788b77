"""The layouts of the fp32 kernel on CUDA cores, as gemm/simt/fma.hpp has them."""

from cutgen.core.spec import Config, Spec
from cutgen.cute.atoms import WARP, ThreadMap
from cutgen.cute.elements import element
from cutgen.cute.kernel_parts import IN_PLACE_OF_STAGES, Buffer, Parts, Role, operand_buffer
from cutgen.cute.layout import Layout, join
from cutgen.families.gemm.kernels.simt_fma import PADDING, PATCH_COLS, PATCH_ROWS
from cutgen.families.shared_memory import STAGES, SharedMemory


def simt_kernel(spec: Spec, config: Config, memory: SharedMemory) -> Parts:
    """Returns the layouts. A stage is A as [k][row], then each half of B as [k][column], whatever --layout is."""
    assert config.warp_tile
    (m, n, k), (warp_m, warp_n, _), halves = config.tile, config.warp_tile, spec.halves
    cols, down, across = n // halves, m // warp_m, n // warp_n
    stage = memory[STAGES].size // (4 * config.stages)  # in elements
    a = Layout((m, k, config.stages), (1, m + PADDING, stage))
    columns = Layout((cols, halves), (1, k * (cols + PADDING))) if spec.gated else Layout(cols)
    b = join(columns, Layout(k, cols + PADDING), Layout(config.stages, stage))

    (rows, width), count = (PATCH_ROWS, PATCH_COLS), down * across * halves
    patch = Layout((rows, width, count), (width + PADDING, 1, rows * (width + PADDING)))
    note = f"{IN_PLACE_OF_STAGES}, with neighbouring columns exchanged"
    patches = Buffer("patches", *memory["patches"], element("fp32"), patch, ("M", "N", "patch"), note)

    threads = Layout(((2, 8, 2), across, down), ((4, 4 * m, 8), warp_n // halves * m, warp_m))
    values = Layout(
        ((4, halves, warp_n // halves // width), (4, warp_m // rows)), ((m, cols * m, width * m), (1, rows))
    )
    operands = operand_buffer(spec, "A", False, 0, a), operand_buffer(spec, "B", False, 4 * k * (m + PADDING), b)
    roles = [Role(0, WARP * down * across - 1, f"everything: {down}x{across} warps of {warp_m}x{warp_n}")]
    owners = ThreadMap("accumulators", ("M", "N"), (m, n), join(threads, values))
    return [*operands, patches], "FFMA", roles, owners
