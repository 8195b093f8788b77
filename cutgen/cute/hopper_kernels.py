"""The layouts of the Hopper kernels, worked out as their C++ does. Tests hold these to the real types."""

from dataclasses import replace

from cutgen.core.spec import Config, Spec
from cutgen.cute.atoms import MMA, WARP, WARPGROUP, ThreadMap, find_atom
from cutgen.cute.elements import Element, element
from cutgen.cute.kernel_parts import IN_PLACE_OF_STAGES, Buffer, Parts, Role, in_panels, operand_buffer, swizzle_of
from cutgen.cute.layout import Layout, join
from cutgen.cute.tiled import make_tiled_mma, smem_atom
from cutgen.cute.tiling import tile_to_shape
from cutgen.families.gemm.compute import product_spec
from cutgen.families.gemm.form import weight_format
from cutgen.families.gemm.kernels import sm90_builder
from cutgen.families.gemm.kernels.sm90 import wgmma
from cutgen.families.gemm.kernels.sm90.wgmma import LINE_BYTES, stage_bytes
from cutgen.families.shared_memory import STAGES, SharedMemory


def _axes(config: Config) -> tuple[str, str]:
    """Returns the problem's axes that the tile's first two run along."""
    return ("N", "M") if config.swap else ("M", "N")


def _wgmma(spec: Spec, width: int) -> MMA:
    atom = find_atom(f"wgmma.m64n{width}k{256 // element(spec.dtype).bits}")
    assert isinstance(atom, MMA)
    return atom


def _accumulators(spec: Spec, config: Config, groups: int, interleaved: bool) -> ThreadMap:
    """Returns who holds each accumulator. Warpgroups take blocks of 64 rows alternately or in runs, or half of each."""
    (m, n, _), across = config.tile, wgmma.column_groups(spec, config)
    halves = spec.halves if config.swap and not wgmma.is_split(config) else 1  # each has matching rows of gate and up
    groups //= across
    atom, share = _wgmma(spec, n // across), m // (groups * halves)
    in_runs = Layout((wgmma.MMA_ROWS, groups, halves, share // wgmma.MMA_ROWS), (1, share, m // halves, wgmma.MMA_ROWS))
    rows = m if interleaved else in_runs
    owners = make_tiled_mma(atom, (groups, across, 1), (rows, n)).c
    return replace(owners, name="accumulators", axes=_axes(config))


def _staged(rows: int, cols: int, stages: int, k_major: bool, kind: Element, swizzle: str = "auto") -> Layout:
    """Returns a buffer as CUTLASS fills it: with atoms of the widest swizzle that fits, unless one is given."""
    atom = smem_atom(k_major, swizzle_of(swizzle, rows, cols, k_major, kind), kind.bits)
    return tile_to_shape(atom, (rows, cols, stages), (1, 2, 3) if k_major else (2, 1, 3))


def _consumers(config: Config, first: int, groups: int) -> Role:
    share = "taking whole tiles in turn" if config.schedule == "pingpong" else "sharing each tile"
    who = f"{groups} warpgroups, {share}" if groups > 1 else "1 warpgroup"
    return Role(first, first + groups * WARPGROUP - 1, f"wgmma and the epilogue: {who}")


def builder_kernel(spec: Spec, config: Config, memory: SharedMemory) -> Parts:
    """Returns CUTLASS's SharedStorage: barriers, the epilogue's buffers and vectors, then each operand."""
    rows, cols = sm90_builder.epilogue_tile(spec, config)
    source = next((item for item in spec.inputs if item.shape == "mn"), None)

    def epilogue_buffer(region: str, name: str, dtype: str, note: str = "") -> Buffer:
        kind, (offset, size) = element(dtype), memory[region]
        stages = size * 8 // (rows * cols * kind.bits)
        layout = _staged(rows, cols, stages, sm90_builder.row_major_output(spec, config), kind)
        return Buffer(name, offset, size, kind, layout, (*_axes(config), "stage"), note)

    buffers, note = [Buffer("barriers", *memory["barriers"])], ""
    if source and memory["source"].size:
        buffers.append(epilogue_buffer("source", f"input {source.name}", source.dtype))
    elif source:
        note = f"{source.name} is loaded into the same buffers"
    buffers.append(epilogue_buffer("out", "out", spec.out_dtype, note))
    if any(item.shape in ("m", "n") for item in spec.inputs):
        buffers.append(Buffer("vectors", *memory["vectors"], note="the epilogue's rows and columns, as fp32"))
    if is_plain := config.schedule == wgmma.PLAIN:
        buffers[1:] = (
            replace(own, note="; ".join(filter(None, (own.note, IN_PLACE_OF_STAGES)))) for own in buffers[1:]
        )
    end, k = memory[STAGES].offset, config.tile[2]
    for operand in wgmma.operands(spec, config):
        layout = _staged(operand.rows, k, config.stages, operand.k_major, element(spec.dtype), config.smem_swizzle)
        buffers.append(operand_buffer(spec, operand.name, operand.k_major, end, layout, operand.sharers))
        end += buffers[-1].bytes
    if any(weight_format(spec).block_scales):
        buffers.append(Buffer("block scales", *memory["block scales"]))

    groups = wgmma.sharing_groups(config)
    # CUTLASS numbers the MMA's threads by threadIdx.x modulo their count, so the last warpgroup has the first rows.
    ids = sorted(range(WARPGROUP, (1 + groups) * WARPGROUP), key=lambda thread: thread % (groups * WARPGROUP))
    accumulators = replace(_accumulators(spec, config, groups, interleaved=True), thread_ids=tuple(ids))
    loads = "TMA loads: warp 0 has the operands" + (
        f", and warp {0 if is_plain else 2} has {source.name}" if source else ""
    )
    roles = [Role(0, WARPGROUP - 1, loads), _consumers(config, WARPGROUP, 1 if is_plain else 2)]
    return buffers, _wgmma(spec, config.tile[1]).name, roles, accumulators


def _operand_buffers(spec: Spec, config: Config) -> list[Buffer]:
    """Returns A's and B's buffers in the cute mainloop, which keeps each stage's two operands together."""
    kind, depth = element(spec.dtype), config.tile[2]
    stages = Layout(config.stages, stage_bytes(spec, config) * 8 // kind.bits)
    buffers, start = [], 0
    for operand in wgmma.operands(spec, config):
        tile = in_panels(operand.rows, depth, operand.k_major, kind, LINE_BYTES)
        layout = tile.with_modes(join(*tile, stages))
        buffers.append(operand_buffer(spec, operand.name, operand.k_major, start, layout, operand.sharers))
        start += tile.size * kind.bits // 8
    return buffers


def _store_buffers(spec: Spec, config: Config, start: int, size: int) -> Buffer:
    """Returns each consumer warp's buffers, of 16 rows by one line. Swapped, a warpgroup's hold 64 rows, transposed."""
    out = element(spec.out_dtype)
    cols = LINE_BYTES * 8 // out.bits
    owner, owners = ("warpgroup", 2) if config.swap else ("warp", 2 * WARPGROUP // WARP)
    if not config.swap:
        chunk = in_panels(16, cols, True, out, LINE_BYTES)
    elif cols == wgmma.MMA_ROWS:  # only lines of 128 bytes are swizzled
        chunk = in_panels(wgmma.MMA_ROWS, cols, False, out, LINE_BYTES)
    else:
        chunk = Layout((wgmma.MMA_ROWS, cols), (1, wgmma.MMA_ROWS))
    count = size * 8 // (owners * chunk.size * out.bits)
    layout = chunk.with_modes(join(*chunk, Layout(count, chunk.size), Layout(owners, count * chunk.size)))
    tail = config.tile[1] // (spec.halves * wgmma.column_groups(spec, config)) % cols
    note = f"a last chunk of {tail} columns is packed, with no swizzle" if tail and not config.swap else ""
    return Buffer("out", start, size, out, layout, (*_axes(config), "buffer", owner), note)


def cute_kernel(spec: Spec, config: Config, memory: SharedMemory) -> Parts:
    """Returns the layouts that gemm/sm90/persistent.hpp or gemm/sm90/split.hpp has."""
    m, n, _ = config.tile
    scales = memory["block scales"].size
    if wgmma.is_split(config):
        groups, partials = 2 if m == 256 else m // wgmma.MMA_ROWS, Layout((n, m), (m + wgmma.PARTIAL_PADDING, 1))
        name = "partial sums"
        results = Buffer(name, *memory[name], element("fp32"), partials, ("M", "N"), IN_PLACE_OF_STAGES)
        roles = [_consumers(config, 0, groups), Role(groups * WARPGROUP, groups * WARPGROUP + WARP - 1, "TMA loads")]
        if scales:
            roles.append(Role(roles[-1].last + 1, roles[-1].last + WARP, "loads of the block scales"))
    else:
        groups = wgmma.sharing_groups(config)
        stored = spec if wgmma.widest_in_one_launch(spec, config) else product_spec(spec)
        results = _store_buffers(stored, config, *memory["out"])
        roles = [_consumers(config, 0, 2), Role(2 * WARPGROUP, 3 * WARPGROUP - 1, "TMA loads, by one thread of warp 8")]
        if scales:
            roles[-1] = replace(roles[-1], job="TMA loads, by one thread of warp 8; warp 9 loads the block scales")
    last = (Buffer(name, *memory[name]) for name in ("the norm's mailboxes", "block scales", "barriers"))
    instruction = _wgmma(spec, wgmma.instruction_width(spec, config)).name
    owners = _accumulators(spec, config, groups, interleaved=False)
    return [*_operand_buffers(spec, config), results, *last], instruction, roles, owners
