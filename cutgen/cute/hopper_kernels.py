"""The layouts of the Hopper kernels, worked out as their C++ does. Tests hold these to the real types."""

import math
from dataclasses import replace

from cutgen.core.arch import HOPPER
from cutgen.core.spec import Config, Spec
from cutgen.cute.atoms import MMA, WARP, WARPGROUP, ThreadMap, find_atom
from cutgen.cute.elements import Element, element
from cutgen.cute.kernel_parts import (
    IN_PLACE_OF_STAGES,
    Buffer,
    KernelLayouts,
    Role,
    in_panels,
    operand_buffer,
    round_up,
)
from cutgen.cute.layout import Layout, join
from cutgen.cute.tiled import make_tiled_mma, smem_atom
from cutgen.cute.tiling import tile_to_shape
from cutgen.families.gemm import builder, cute, hopper
from cutgen.families.gemm.compute import before_norm
from cutgen.families.gemm.stages import most_stages, stage_bytes

_LINE = 128  # bytes of the widest swizzle


def _axes(config: Config) -> tuple[str, str]:
    """The problem's axes that the tile's first two run along."""
    return ("N", "M") if config.swap else ("M", "N")


def _wgmma(spec: Spec, config: Config) -> MMA:
    atom = find_atom(f"wgmma.m64n{config.tile[1]}k{256 // element(spec.dtype).bits}")
    assert isinstance(atom, MMA)
    return atom


def _accumulators(spec: Spec, config: Config, groups: int, interleaved: bool) -> ThreadMap:
    """`groups` warpgroups share the tile's blocks of 64 rows: in turn, or each with an unbroken run of them."""
    m, n, _ = config.tile
    atom, share = _wgmma(spec, config), m // groups
    rows = (
        m if interleaved else Layout((hopper.MMA_ROWS, groups, share // hopper.MMA_ROWS), (1, share, hopper.MMA_ROWS))
    )
    held = make_tiled_mma(atom, (groups, 1, 1), (rows, n)).c
    return replace(held, name="accumulators", axes=_axes(config))


def _staged(rows: int, cols: int, stages: int, k_major: bool, kind: Element, swizzle: int | None = None) -> Layout:
    """As CUTLASS fills a buffer with atoms of the widest swizzle that fits, unless one is given."""
    swizzle = swizzle or math.gcd((cols if k_major else rows) * kind.bits // 8, _LINE)
    return tile_to_shape(
        smem_atom(k_major, swizzle, kind.bits), (rows, cols, stages), (1, 2, 3) if k_major else (2, 1, 3)
    )


def _consumers(config: Config, first: int, groups: int) -> Role:
    share = "taking whole tiles in turn" if config.schedule == "pingpong" else "sharing each tile"
    who = f"{groups} warpgroups, {share}" if groups > 1 else "1 warpgroup"
    return Role(first, first + groups * WARPGROUP - 1, f"wgmma and the epilogue: {who}")


def _whole(
    spec: Spec, config: Config, buffers: list[Buffer], total: int, roles: list[Role], accumulators: ThreadMap
) -> KernelLayouts:
    rules = builder if config.mainloop == "builder" else cute
    return KernelLayouts(
        tuple(buffers),
        total,
        HOPPER.smem_per_block,
        config.stages,
        stage_bytes(spec, config),
        most_stages(lambda stages: rules.smem_bytes(spec, config, stages), HOPPER.smem_per_block),
        _wgmma(spec, replace(config, tile=(config.tile[0], hopper.instruction_width(spec, config), 0))).name,
        tuple(roles),
        accumulators,
    )


def builder_kernel(spec: Spec, config: Config) -> KernelLayouts:
    """CUTLASS's SharedStorage: barriers, the epilogue's buffers and vectors, then all of one operand's stages."""
    (m, n, k), pingpong = config.tile, config.schedule == "pingpong"
    rows, cols = min(m, 64 if pingpong else 128), math.gcd(n, min(n, 32))
    subtiles, row_major = m // rows * (n // cols), (spec.layout[2] == "r") != config.swap
    out, source = element(spec.out_dtype), next((item for item in spec.inputs if item.shape == "mn"), None)
    out_stages, source_stages = min(subtiles, 2), min(subtiles, 4)
    parts = [("out", out, out_stages, "")]
    if source and element(source.dtype).bits == out.bits:
        source_stages = max(source_stages, out_stages + 1)
        parts = [("out", out, source_stages, f"{source.name} is loaded into the same buffers")]
    elif source:
        parts.insert(0, (f"input {source.name}", element(source.dtype), source_stages, ""))

    # Besides the stages': those that order the loads and pingpong's turns, and the scheduler's empty struct.
    barriers = hopper.BARRIER_BYTES * (config.stages + source_stages + 2 + 2 * pingpong)
    widest = max(kind.bits for _, kind, _, _ in parts) // 8
    alignment = 8 * math.gcd(widest * (cols if row_major else rows), _LINE)
    buffers, end = [Buffer("barriers", 0, barriers)], round_up(barriers, alignment)
    for name, kind, stages, note in parts:
        layout = _staged(rows, cols, stages, row_major, kind)
        buffers.append(Buffer(name, end, layout.size * kind.bits // 8, kind, layout, (*_axes(config), "stage"), note))
        end += buffers[-1].bytes
    lengths = dict(zip("nm" if config.swap else "mn", (m, n), strict=True))
    vectors = 4 * sum(lengths.get(item.shape, 0) for item in spec.inputs)
    buffers += [Buffer("vectors", end, vectors, note="the epilogue's rows and columns, as fp32")] * bool(vectors)
    end = round_up(end + max(vectors, 16), alignment)

    swizzle = {"auto": None, "none": 16}.get(config.smem_swizzle, config.smem_swizzle)
    for operand in hopper.operands(spec, config):
        layout = _staged(operand.rows, k, config.stages, operand.k_major, element(spec.dtype), int(swizzle or 0))
        buffers.append(operand_buffer(spec, operand.name, operand.k_major, end, layout, operand.sharers))
        end += buffers[-1].bytes

    groups = 1 if pingpong else 2
    # CUTLASS numbers the MMA's threads by threadIdx.x modulo their count, so the last warpgroup has the first rows.
    ids = sorted(range(WARPGROUP, (1 + groups) * WARPGROUP), key=lambda thread: thread % (groups * WARPGROUP))
    accumulators = replace(_accumulators(spec, config, groups, interleaved=True), thread_ids=tuple(ids))
    loads = "TMA loads: warp 0 has the operands" + (f", and warp 2 has {source.name}" if source else "")
    roles = [Role(0, WARPGROUP - 1, loads), _consumers(config, WARPGROUP, 2)]
    return _whole(spec, config, buffers, round_up(end, alignment), roles, accumulators)


def _ring(spec: Spec, config: Config) -> list[Buffer]:
    """The cute mainloop keeps each stage's two operands together."""
    kind, depth = element(spec.dtype), config.tile[2]
    ring = Layout(config.stages, stage_bytes(spec, config) * 8 // kind.bits)
    buffers, start = [], 0
    for operand in hopper.operands(spec, config):
        tile = in_panels(operand.rows, depth, operand.k_major, kind, _LINE)
        layout = tile.with_modes(join(*tile, ring))
        buffers.append(operand_buffer(spec, operand.name, operand.k_major, start, layout, operand.sharers))
        start += tile.size * kind.bits // 8
    return buffers


def _store_buffers(spec: Spec, config: Config, start: int, end: int) -> Buffer:
    """Each consumer warp has its own, of 16 rows by one swizzled line. A swapped kernel transposes them."""
    out, warps = element(spec.out_dtype), 2 * WARPGROUP // WARP
    cols = _LINE * 8 // out.bits
    chunk = Layout((16, cols), (1, 16)) if config.swap else in_panels(16, cols, True, out, _LINE)
    count = (end - start) // (warps * 16 * _LINE)
    layout = chunk.with_modes(join(*chunk, Layout(count, chunk.size), Layout(warps, count * chunk.size)))
    tail = config.tile[1] // (2 if spec.gated else 1) % chunk[1].size
    note = f"a last chunk of {tail} columns is packed, with no swizzle" * bool(tail and not config.swap)
    return Buffer("out", start, end - start, out, layout, (*_axes(config), "buffer", "warp"), note)


def cute_kernel(spec: Spec, config: Config) -> KernelLayouts:
    """As gemm/persistent.hpp lays it out; or gemm/split.hpp."""
    (m, n, _), total = config.tile, cute.smem_bytes(spec, config, config.stages)
    barriers, scales = config.stages * hopper.BARRIER_BYTES, config.stages * hopper.scale_bytes(spec, config)
    sizes = {"the norm's mailboxes": cute.mailbox_bytes(spec, config), "block scales": scales, "barriers": barriers}
    last, end = [], total
    for name, size in reversed(sizes.items()):
        end -= size
        last += [Buffer(name, end, size)] * bool(size)
    if hopper.is_split(config):
        groups, sums = 2 if m == 256 else m // hopper.MMA_ROWS, Layout((n, m), (m + 4, 1))
        results = Buffer("partial sums", 0, 4 * n * (m + 4), element("fp32"), sums, ("M", "N"), IN_PLACE_OF_STAGES)
        roles = [_consumers(config, 0, groups), Role(groups * WARPGROUP, groups * WARPGROUP + WARP - 1, "TMA loads")]
        roles += [Role(roles[-1].last + 1, roles[-1].last + WARP, "loads of the block scales")] * bool(scales)
    else:
        groups = 1 if config.schedule == "pingpong" else 2
        stored = spec if hopper.normalised_width(spec, config) else before_norm(spec)
        results = _store_buffers(stored, config, config.stages * stage_bytes(spec, config), end)
        roles = [_consumers(config, 0, 2), Role(2 * WARPGROUP, 3 * WARPGROUP - 1, "TMA loads, by one thread of warp 8")]
        if scales:
            roles[-1] = replace(roles[-1], job="TMA loads, by one thread of warp 8; warp 9 loads the block scales")
    buffers = [*_ring(spec, config), results, *reversed(last)]
    return _whole(spec, config, buffers, total, roles, _accumulators(spec, config, groups, interleaved=False))
