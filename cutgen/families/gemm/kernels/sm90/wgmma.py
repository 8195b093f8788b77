"""What both Hopper mainloops share: wgmma's shapes, the layouts that it reads, and its rules."""

import math
from dataclasses import dataclass

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.spec import Config, Spec
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.base import Assessment
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.form import Form, promotes, weight_format
from cutgen.families.shared_memory import STAGES, SharedMemory, round_up

MMA_ROWS = 64
MAX_EXTENT = 256  # of a wgmma's N, and of a TMA box
BARRIER_BYTES = 16  # a stage's full and empty barriers
LINE_BYTES = 128  # of the widest swizzle. TMA also writes whole lines of this size.
CONSUMER_WARPS = 8  # of the persistent kernel
PARTIAL_PADDING = 4  # floats that spread a token's partial accumulators over the banks
STORE_BUFFER_BYTES = CONSUMER_WARPS * 16 * LINE_BYTES  # 16 rows for each warp
_MOST_STORE_BUFFERS = 4

# CuTe's other instruction widths are in a second, much larger header.
_COMMON_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Operand:
    """A or B, as one block sees it."""

    name: str
    axis: str  # of the tile
    rows: int
    k_major: bool
    sharers: int  # the blocks that each load a part of it


def read_layouts(spec: Spec) -> str:
    """The layouts in which A and B are read. Where they differ from the Spec's, the planner transposes."""
    if DTYPES[spec.dtype].bits != 16:
        return "rc"
    return spec.layout[0] + ("c" if spec.gating == "interleaved" else spec.layout[1])


def operands(spec: Spec, config: Config) -> tuple[Operand, Operand]:
    """The operand on the tile's M axis, then the one on its N axis."""
    layouts = read_layouts(spec)
    first, second = [("A", layouts[0] == "r"), ("B", layouts[1] == "c")][:: -1 if config.swap else 1]
    return (
        Operand(first[0], "M", config.tile[0], first[1], config.cluster[1]),
        Operand(second[0], "N", config.tile[1], second[1], config.cluster[0]),
    )


def is_split(config: Config) -> bool:
    """Whether it is the cute kernel that splits K. With a cluster given, --swap on swaps the persistent one."""
    return config.mainloop == "cute" and config.swap and config.cluster == (1, 1)


def scale_group(spec: Spec, config: Config) -> int:
    """The rows of the weights that are sure to lie within one block of scales, wherever the tile starts."""
    return math.gcd(config.tile[not config.swap] // spec.halves, BLOCK)


def scale_bytes(spec: Spec, config: Config) -> int:
    """The block scales of one stage, as scale_tile.hpp lays them out."""
    of_tokens, of_weights = Form.of(spec).block_scales
    groups = config.tile[not config.swap] // scale_group(spec, config) * of_weights
    return 4 * -(-config.tile[2] // BLOCK) * (config.tile[config.swap] * of_tokens + -(-groups // 4) * 4)


def instruction_width(spec: Spec, config: Config) -> int:
    """A wide promoted tile takes two instructions in turn, so that only half of its sums are held twice."""
    blocks = max(config.tile[0] // (MMA_ROWS if config.schedule == "pingpong" else 2 * MMA_ROWS), 1)
    n = config.tile[1]
    room = 144 if is_split(config) else 192
    return n // 2 if promotes(spec) and (blocks + 1) * n // 2 > room and n % 16 == 0 else n


def instruction(spec: Spec, config: Config) -> str:
    """Its name in CuTe."""
    first, second = (
        name.upper().replace("FP16", "F16").replace("INT", "S")
        for name in (spec.dtype, spec.b_dtype)[:: -1 if config.swap else 1]
    )
    shape = f"64x{instruction_width(spec, config)}x{256 // DTYPES[spec.dtype].bits}"
    if spec.dtype == "int8":
        return f"MMA_{shape}_S32S8S8_SS_TN"
    majors = ", ".join(f"gmma::Major::{'K' if operand.k_major else 'MN'}" for operand in operands(spec, config))
    return f"MMA_{shape}_F32{first}{second}_SS" + (f"<{majors}>" if DTYPES[spec.dtype].bits == 16 else "_TN<>")


def normalised_width(spec: Spec, config: Config) -> int:
    """The widest row that the cute kernel normalises itself. Wider ones take a second launch."""
    if not functor(spec).norm or config.swap:
        return 0
    columns = config.tile[1] // spec.halves
    return 0 if Form.of(spec).scale_out == "1x128" and columns % BLOCK else columns * config.cluster[1]


def stage_bytes(spec: Spec, config: Config) -> int:
    """Returns the bytes of one stage's operands, with the tables of a weight that is decoded in registers."""
    weight, rows, tokens, depth = (
        weight_format(spec),
        config.tile[not config.swap],
        config.tile[config.swap],
        config.tile[2],
    )
    parts = 2 if spec.gating == "halves" else 1
    entries = max(depth // (weight.group_size or depth), 1) * rows // parts
    tables = parts * sum(round_up(entries * size, LINE_BYTES) for size in weight.group_entries)
    return weight.value_bytes(rows, depth) + tables + tokens * depth * DTYPES[spec.dtype].size


def _mailbox_bytes(spec: Spec, config: Config) -> int:
    """Returns the bytes in which a cluster's blocks exchange their rows' means and variances, two tiles deep."""
    warp_rows = config.tile[0] // (4 if config.schedule == "pingpong" else CONSUMER_WARPS)
    return (
        CONSUMER_WARPS * (BARRIER_BYTES + 16 * config.cluster[1] * warp_rows) if normalised_width(spec, config) else 0
    )


def shared_memory(spec: Spec, config: Config, stages: int) -> SharedMemory:
    """Returns the regions of gemm/sm90/split.hpp, or of persistent.hpp, whose store buffers take the spare room."""
    memory = SharedMemory().add(STAGES, stages * stage_bytes(spec, config))
    mailboxes, scales, barriers = (
        _mailbox_bytes(spec, config),
        stages * scale_bytes(spec, config),
        stages * BARRIER_BYTES,
    )
    if is_split(config):
        memory.overlay("partial accumulators", 4 * config.tile[1] * (config.tile[0] + PARTIAL_PADDING))
    else:
        spare = HOPPER.smem_per_block - memory.total - mailboxes - scales - barriers
        memory.add("out", min(max(spare // STORE_BUFFER_BYTES, 1), _MOST_STORE_BUFFERS) * STORE_BUFFER_BYTES)
    return memory.add("the norm's mailboxes", mailboxes).add("block scales", scales).add("barriers", barriers)


def blocks_per_sm(spec: Spec, config: Config) -> int:
    """Of a cute kernel. Two blocks on an SM let the next kernel fetch its weights while this one finishes."""
    small = is_split(config) and config.tile[0] * config.tile[1] <= 128 * 128 and config.tile[1] <= 128
    if small and promotes(spec):  # its sums are held twice
        small = config.tile[1] <= (64 if config.tile[0] > 64 else 96) // (2 if config.tile[0] > 128 else 1)
    return 2 if small and shared_memory(spec, config, config.stages).total <= HOPPER.smem_for(2) else 1


def macros(config: Config, width: int | None = None) -> list[str]:
    return [] if (width or config.tile[1]) in _COMMON_WIDTHS else ["CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"]


def check_multiple(
    found: Assessment, axis: str, size: int, step: int, reason: str, *options: str, most: int = MAX_EXTENT
) -> bool:
    return found.require(
        size % step == 0 and size <= most,
        f"tile-{axis.lower()}",
        f"tile {axis} is {size}, but must be a multiple of {step} up to {most} {reason}.",
        "tile",
        *options,
    )


def check_cluster(found: Assessment, config: Config) -> bool:
    rows, cols = config.cluster
    return found.require(
        rows * cols <= HOPPER.max_cluster and (rows * cols).bit_count() == 1,
        "cluster",
        f"a cluster's sides are powers of two, with {HOPPER.max_cluster} blocks at most, and {rows}x{cols} is not.",
        "cluster",
    )


def check_multicast(found: Assessment, operand: Operand, axis: str, size: int, step: int) -> None:
    """Each sharer's part, along this axis of the tile, must be a multiple of `step`."""
    found.require(
        size % (step * operand.sharers) == 0,
        "multicast",
        f"{operand.sharers} blocks share each tile of {operand.name}, so tile {axis}, which is {size}, "
        f"must be a multiple of {step * operand.sharers}.",
        "cluster",
        "tile",
    )


def check_registers(found: Assessment, config: Config, accumulators: int, room: int) -> None:
    found.accumulator_registers = accumulators
    if accumulators > room:
        fix = "--schedule cooperative halves them" if config.schedule == "pingpong" else "use a smaller tile"
        found.warn(
            "spills",
            f"{accumulators} accumulator registers a thread will spill, as about {room} fit beside this epilogue; "
            f"{fix}.",
            "schedule",
            "tile",
        )


def check_epilogue_columns(found: Assessment, spec: Spec, config: Config) -> None:
    """Applies the tile's rules for 8-bit operands, block scales, and steps that need several columns at once."""
    n = config.tile[1]
    axis, weights = ("M", config.tile[0]) if config.swap else ("N", n)
    gated = " when gated" if spec.gated else ""
    if spec.dtype == "int8" and n > 32:
        check_multiple(found, "N", n, 16, "for int8, beyond 32")
    if Form.of(spec).block_scales[1]:
        check_multiple(found, axis, weights, 32 * spec.halves, f"for 128x128 scales{gated}")
    if (columns := functor(spec).columns) > 1:
        what = "1x128 output scales" if columns == BLOCK else "partial sums of squares"
        check_multiple(found, axis, weights, columns * spec.halves, f"for {what}{gated}")
    elif spec.out_dtype in LARGEST and not config.swap:
        check_multiple(found, axis, weights, 16 * spec.halves, f"for an 8-bit output{gated}")


def check_no_warp_tile(found: Assessment, config: Config) -> None:
    message = "wgmma has no warp tile to choose: --tile and --schedule fix it. Drop --warp-tile."
    found.require(not config.warp_tile, "warp-tile", message, "warp_tile")


def check_transposes(found: Assessment, spec: Spec) -> None:
    is_16_bit = DTYPES[spec.dtype].bits == 16
    reason = "TMA separates gate from up only when K-major" if is_16_bit else f"wgmma reads {spec.dtype} only K-major"
    for name, given, read in zip("AB", spec.layout, read_layouts(spec), strict=False):
        if given != read:
            fix = f"--layout {read_layouts(spec)}{spec.layout[2]} avoids that"
            found.warn("transposed", f"{reason}, so each call first transposes {name} into the workspace; {fix}.")
