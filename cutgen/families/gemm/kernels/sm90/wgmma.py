"""What both Hopper mainloops share: wgmma's shapes, the layouts that it reads, and its rules."""

import math
from dataclasses import dataclass

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.spec import Config, Spec
from cutgen.epilogue.quantise import BLOCK
from cutgen.epilogue.rows.heads import OnHeads, Rope
from cutgen.families.base import Assessment
from cutgen.families.gemm.compute import functor, picks
from cutgen.families.gemm.form import Form, promotes, weight_format
from cutgen.families.gemm.formats.dense import WeightFormat
from cutgen.families.gemm.kernels.base import read_layouts
from cutgen.families.shared_memory import STAGES, SharedMemory, ceil_div, round_up
from cutgen.families.sources import EXTENDED_SHAPES

PLAIN = "warp-specialised"  # the builder's schedule with one warpgroup, and a block for each tile
MMA_ROWS = 64
MAX_EXTENT = 256  # of a wgmma's N, and of a TMA box
BARRIER_BYTES = 16  # a stage's full and empty barriers
LINE_BYTES = 128  # of the widest swizzle. TMA also writes whole lines of this size.
CONSUMER_WARPS = 8  # of the persistent kernel
PARTIAL_PADDING = 4  # floats that spread a token's partial accumulators over the banks
STORE_BUFFER_BYTES = CONSUMER_WARPS * 16 * LINE_BYTES  # 16 rows for each warp
MOST_ACCUMULATORS = 208  # of the 232 registers that setmaxnreg gives a consumer thread
MATRIX_INPUT_REGISTERS = 24  # that the epilogue takes for each M x N input
WIDTHS = 8  # that a planner may narrow a tile to. Each costs the kernel a copy of its K loop.
_MOST_STORE_BUFFERS = 4
_WARP_OF_QUADS = 128  # the columns that one warp of the split-K kernel's epilogue holds
_WIDEST_ROUTER = 128  # whose scores and keys fit in a thread's registers
_NARROWEST_HALF = 80  # a narrower wgmma would wait for shared memory
# Registers for accumulators and partial accumulators, of the split-K kernel's 168 and the persistent kernel's 232.
SPLIT_PROMOTED_ROOM, PROMOTED_ROOM = 144, 192

# CuTe's other instruction widths are in a second, much larger header.
_COMMON_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Operand:
    """A or B, as one block sees it."""

    name: str
    axis: str  # of the tile
    rows: int
    k_major: bool
    sharers: int  # the blocks of a cluster that each multicast a part of it


def operands(spec: Spec, config: Config) -> tuple[Operand, Operand]:
    """Returns the operand on the tile's M axis, then the one on its N axis."""
    layouts = read_layouts(spec)
    first, second = [("A", layouts[0] == "r"), ("B", layouts[1] == "c")][:: -1 if config.swap else 1]
    return (
        Operand(first[0], "M", config.tile[0], first[1], config.cluster[1]),
        Operand(second[0], "N", config.tile[1], second[1], config.cluster[0]),
    )


def is_split(config: Config) -> bool:
    """Returns whether this is the cute split-K kernel. With a cluster or pingpong, it is the persistent one."""
    return config.mainloop == "cute" and config.swap and config.cluster == (1, 1) and config.schedule != "pingpong"


def sharing_groups(config: Config) -> int:
    """Returns the warpgroups that share a tile, in any kernel but the cute split-K one."""
    return 1 if config.schedule in ("pingpong", PLAIN) else 2


def scale_group(spec: Spec, config: Config) -> int:
    """Returns the rows of the weights that are sure to lie within one block of scales, wherever the tile starts."""
    return math.gcd(config.tile[not config.swap] // spec.halves, BLOCK)


def scale_bytes(spec: Spec, config: Config) -> int:
    """Returns the bytes of one stage's block scales, as sm90/scale_tile.hpp lays them out."""
    of_tokens, of_weights = weight_format(spec).block_scales
    groups = config.tile[not config.swap] // scale_group(spec, config) * of_weights
    return 4 * ceil_div(config.tile[2], BLOCK) * (config.tile[config.swap] * of_tokens + round_up(groups, 4))


def column_groups(spec: Spec, config: Config) -> int:
    """Returns 2 where the cute kernel's warpgroups work side by side, since they cannot halve the blocks of 64 rows."""
    is_shared = config.mainloop == "cute" and config.schedule == "cooperative" and not is_split(config)
    return 2 if is_shared and config.tile[0] % (2 * MMA_ROWS) and _can_work_side_by_side(spec, config) else 1


def _can_work_side_by_side(spec: Spec, config: Config) -> bool:
    is_simple = not (spec.gated or promotes(spec) or functor(spec).steps) and spec.dtype != "int8"
    return is_simple and weight_format(spec).FEED == "shared memory" and operands(spec, config)[1].k_major


def accumulators(config: Config) -> int:
    """Returns a consumer thread's accumulators in the cute kernels, without FP8's partial ones."""
    m, n, _ = config.tile
    if is_split(config):
        return n if m == 256 else n // 2
    return m * n // (128 * sharing_groups(config))


def promotion(spec: Spec, config: Config) -> tuple[int, int]:
    """Returns wgmma's N in a promoted kernel, and its sets of partial accumulators.

    With two sets, a warpgroup adds one while the other is multiplied. A wide tile takes two instructions, which
    halves each set.
    """
    (m, n, _), own = config.tile, accumulators(config)
    if config.mainloop == "builder":
        return n, 1
    room = SPLIT_PROMOTED_ROOM if is_split(config) else PROMOTED_ROOM
    if is_split(config):  # several warpgroups hide each other's adds, and a narrow tile is bound by memory
        if m == MMA_ROWS and 32 < n <= (80 if blocks_per_sm(spec, config) == 2 else 128):
            return n, 2
    elif own + n <= room:
        return n, 2
    elif own + n // 2 <= room and n % 16 == 0 and n >= 2 * _NARROWEST_HALF:
        return n // 2, 2
    return n // 2 if own + n // 2 > room and n % 16 == 0 else n, 1


def instruction_width(spec: Spec, config: Config) -> int:
    """Returns the N of a kernel's widest wgmma."""
    return promotion(spec, config)[0] if promotes(spec) else config.tile[1] // column_groups(spec, config)


def widths(spec: Spec, config: Config) -> range:
    """Returns the values of tile N that the planner chooses from. Most kernels have only the tile's own."""
    n, is_dense = config.tile[1], weight_format(spec).FEED == "shared memory"
    narrows = config.mainloop == "cute" and config.swap and not is_split(config) and read_layouts(spec)[0] == "r"
    if narrows and is_dense and spec.dtype != "int8" and not promotes(spec) and not functor(spec).steps:
        step = 8 * column_groups(spec, config)
        return range(max(n - (WIDTHS - 1) * step, step), n + 1, step)
    return range(n, n + 1)


def staged_input(spec: Spec, config: Config) -> int | None:
    """Returns the place among the epilogue's reads of the one that sm90/staged_input.hpp loads through the stages."""
    if config.mainloop != "cute" or is_split(config) or config.tile[config.swap] > MAX_EXTENT:
        return None
    panels = ceil_div(config.tile[not config.swap] // spec.halves, LINE_BYTES // 2)
    stages = ceil_div(panels, max(stage_bytes(spec, config) // (config.tile[config.swap] * LINE_BYTES), 1))
    inputs = [read.input for read in functor(spec).reads]
    matrices = (
        i
        for i, item in enumerate(inputs)
        if item.shape == "mn" and DTYPES[item.dtype].bits == 16 and item.name not in picks(spec)
    )
    return next(matrices, None) if stages <= config.stages - 2 * (config.schedule == "pingpong") else None


def direct_matrices(spec: Spec, config: Config) -> int:
    """Returns how many M x N inputs the epilogue loads from global memory into registers."""
    count = sum(read.input.shape == "mn" for read in functor(spec).reads)
    return count and count - (staged_input(spec, config) is not None)


def instruction(spec: Spec, config: Config, width: int | None = None) -> str:
    first, second = (
        name.upper().replace("FP16", "F16").replace("INT", "S")
        for name in (spec.dtype, spec.b_dtype)[:: -1 if config.swap else 1]
    )
    shape = f"64x{width or instruction_width(spec, config)}x{256 // DTYPES[spec.dtype].bits}"
    if spec.dtype == "int8":
        return f"gmma::MMA_{shape}_S32S8S8_SS_TN"
    majors = ", ".join(f"gmma::Major::{'K' if operand.k_major else 'MN'}" for operand in operands(spec, config))
    name = f"gmma::MMA_{shape}_F32{first}{second}_SS" + (f"<{majors}>" if DTYPES[spec.dtype].bits == 16 else "_TN<>")
    return f"cutgen::sm90::DoubleBuffered<{name}>" if promotes(spec) and promotion(spec, config)[1] == 2 else name


def normalised_width(spec: Spec, config: Config) -> int:
    """Returns the widest row that the cute kernel normalises itself. Wider ones take a second launch."""
    if not functor(spec).norm or config.swap:
        return 0
    columns = config.tile[1] // spec.halves
    return 0 if Form.of(spec).scale_out == "1x128" and columns % BLOCK else columns * config.cluster[1]


def span(spec: Spec, config: Config) -> int:
    """Returns the columns that the cute kernel's row steps see at once, or 0 if it leaves them to a second launch."""
    steps, splits = functor(spec).row_steps, is_split(config)
    if not steps or (config.swap and not splits) or (spec.batch_invariant and any(step.sums for step in steps)):
        return 0
    widest = math.gcd(config.tile[0], _WARP_OF_QUADS) if splits else config.tile[1]
    if isinstance(first := steps[0], OnHeads):
        if first.NEEDS_WHOLE_ROWS:
            return 0
        # The persistent kernel finds a column's partner in the same thread, which has two of every eight.
        apart = (step.rotary_dim // 2 for step in steps if isinstance(step, Rope) and not step.is_interleaved)
        return 0 if widest % first.head_dim or (not splits and next(apart, 0) % 8) else first.head_dim
    return 0 if first.NEEDS_WHOLE_ROWS and widest > _WIDEST_ROUTER else widest


def widest_in_one_launch(spec: Spec, config: Config) -> float:
    """Returns the widest row that does not go through the workspace to the norm kernel."""
    lowered, own = functor(spec), span(spec, config)
    if lowered.norm:
        return normalised_width(spec, config)
    return own if any(step.NEEDS_WHOLE_ROWS or not own for step in lowered.row_steps) else math.inf


def table_bytes(weight: WeightFormat, rows: int, depth: int, parts: int) -> int:
    """Returns the bytes of a stage's scales and zero points, as formats/decoded/tile.hpp lays them out."""
    entries = max(depth // (weight.span or depth), 1) * rows // parts
    return parts * sum(round_up(entries * size, LINE_BYTES) for size in weight.span_entries)


def stage_bytes(spec: Spec, config: Config) -> int:
    """Returns the bytes of one stage's operands, with the tables of a weight that is decoded in registers."""
    weight, depth = weight_format(spec), config.tile[2]
    rows, tokens = config.tile[not config.swap], config.tile[config.swap]
    tables = table_bytes(weight, rows, depth, 2 if spec.gating == "halves" else 1)
    return weight.value_bytes(rows, depth) + tables + tokens * depth * DTYPES[spec.dtype].size


def _mailbox_bytes(spec: Spec, config: Config) -> int:
    """Returns the bytes in which a cluster's blocks exchange their rows' means and variances, two tiles deep."""
    if not normalised_width(spec, config):
        return 0
    warp_rows = config.tile[0] // (4 if config.schedule == "pingpong" else CONSUMER_WARPS)
    return CONSUMER_WARPS * (BARRIER_BYTES + 16 * config.cluster[1] * warp_rows)


def shared_memory(spec: Spec, config: Config, stages: int) -> SharedMemory:
    """Returns the regions of gemm/sm90/split.hpp, or of persistent.hpp, whose store buffers take the spare room."""
    memory = SharedMemory().add(STAGES, stages * stage_bytes(spec, config))
    mailboxes = _mailbox_bytes(spec, config)
    scales, barriers = stages * scale_bytes(spec, config), stages * BARRIER_BYTES
    if is_split(config):
        memory.overlay("partial sums", 4 * config.tile[1] * (config.tile[0] + PARTIAL_PADDING))
    else:
        spare = HOPPER.smem_per_block - memory.total - mailboxes - scales - barriers
        memory.add("out", min(max(spare // STORE_BUFFER_BYTES, 1), _MOST_STORE_BUFFERS) * STORE_BUFFER_BYTES)
    return memory.add("the norm's mailboxes", mailboxes).add("block scales", scales).add("barriers", barriers)


def blocks_per_sm(spec: Spec, config: Config) -> int:
    small = is_split(config) and config.tile[0] * config.tile[1] <= 128 * 128 and config.tile[1] <= 128
    if small and promotes(spec):  # it also has partial accumulators
        small = config.tile[1] <= (64 if config.tile[0] > 64 else 96) // (2 if config.tile[0] > 128 else 1)
    return 2 if small and shared_memory(spec, config, config.stages).total <= HOPPER.smem_for(2) else 1


def macros(*wanted: int) -> list[str]:
    """Returns the macros that CuTe needs in order to declare wgmmas of these widths."""
    return [] if all(width in _COMMON_WIDTHS for width in wanted) else [EXTENDED_SHAPES]


def check_multiple(
    assessment: Assessment, axis: str, size: int, unit: int, reason: str, *options: str, most: int = MAX_EXTENT
) -> bool:
    message = f"tile {axis} is {size}, but must be a multiple of {unit} up to {most} {reason}."
    return assessment.require(size % unit == 0 and size <= most, f"tile-{axis.lower()}", message, "tile", *options)


def check_cluster(assessment: Assessment, config: Config) -> None:
    rows, cols = config.cluster
    if rows * cols > HOPPER.max_cluster or (rows * cols).bit_count() != 1:
        rule = f"a cluster's sides are powers of two, with {HOPPER.max_cluster} blocks at most"
        assessment.refuse("cluster", f"{rule}, and {rows}x{cols} is not.", "cluster")


def check_multicast(assessment: Assessment, operand: Operand, axis: str, size: int, unit: int) -> None:
    """Requires each block's part of a multicast tile, along this axis, to be a multiple of `unit`."""
    if size % (multiple := unit * operand.sharers):
        reason = f"{operand.sharers} blocks share each tile of {operand.name}"
        message = f"{reason}, so tile {axis}, which is {size}, must be a multiple of {multiple}."
        assessment.refuse("multicast", message, "cluster", "tile")


def check_registers(assessment: Assessment, config: Config, accumulators: int, room: int) -> None:
    assessment.accumulator_registers = accumulators
    if accumulators > room:
        fix = "--schedule cooperative halves them" if sharing_groups(config) == 1 else "use a smaller tile"
        message = f"{accumulators} accumulator registers a thread will spill, as about {room} fit beside this epilogue"
        assessment.warn("spills", f"{message}; {fix}.", "schedule", "tile")


def check_epilogue_columns(assessment: Assessment, spec: Spec, config: Config) -> None:
    """Applies the tile's rules for 8-bit operands, block scales, and steps that need several columns at once."""
    n = config.tile[1]
    axis, weights = ("M", config.tile[0]) if config.swap else ("N", n)
    gated = " when gated" if spec.gated else ""
    if spec.dtype == "int8" and n > 32:
        check_multiple(assessment, "N", n, 16, "for int8, beyond 32")
    if weight_format(spec).block_scales[1]:
        check_multiple(assessment, axis, weights, 32 * spec.halves, f"for 128x128 scales{gated}")
    if (columns := functor(spec).columns) > 1:
        what = "1x128 output scales" if columns == BLOCK else "partial sums of squares"
        check_multiple(assessment, axis, weights, columns * spec.halves, f"for {what}{gated}")
    elif spec.out_dtype in LARGEST and not config.swap:
        check_multiple(assessment, axis, weights, 16 * spec.halves, f"for an 8-bit output{gated}")


def check_no_warp_tile(assessment: Assessment, config: Config) -> None:
    message = "wgmma has no warp tile to choose: --tile and --schedule fix it. Drop --warp-tile."
    assessment.require(not config.warp_tile, "warp-tile", message, "warp_tile")


def check_transposes(assessment: Assessment, spec: Spec) -> None:
    is_16_bit = DTYPES[spec.dtype].bits == 16
    reason = "TMA separates gate from up only when K-major" if is_16_bit else f"wgmma reads {spec.dtype} only K-major"
    for name, given, read in zip("AB", spec.layout, read_layouts(spec), strict=False):
        if given != read:
            fix = f"--layout {read_layouts(spec)}{spec.layout[2]} avoids that"
            assessment.warn("transposed", f"{reason}, so each call first transposes {name} into the workspace; {fix}.")
