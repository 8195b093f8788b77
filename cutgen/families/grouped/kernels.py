"""The grouped kernel's rules, its candidates and their cost."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.base import Assessment, Supports
from cutgen.families.gemm.kernels.cost import together
from cutgen.families.gemm.kernels.sm90 import wgmma
from cutgen.families.gemm.kernels.sm90_wgmma_rs import check_depth, tile_for
from cutgen.families.grouped.compute import routing_of
from cutgen.families.grouped.routes import typical_counts
from cutgen.families.grouped.weights import first_product, hidden_dtype, is_decoded, is_scaled
from cutgen.families.requests import Tile, nearest_tiles
from cutgen.families.search import KernelType
from cutgen.families.shared_memory import ceil_div, check_stages, most_stages

_WEIGHT_ROWS = (64, 128, 256)
_ROW_PADDING = 16  # bytes after each token's results, which spread them over the banks
_SHARED_SM_ACCUMULATORS = 48  # the most that leave registers for a second block on the SM
_REGISTER_ROOM, _SCALED_REGISTER_ROOM = 168, 192  # for accumulators and inputs; FP8's includes partial accumulators
_DECODED_REGISTER_ROOM = 144

# Weight rows, the most tokens, bytes of K, and the blocks that share the weights.
_NARROW = (64, 16, 256, 1), (128, 16, 256, 1), (128, 32, 256, 1), (128, 64, 128, 1), (256, 64, 128, 1)
_DECODING = (  # the same for 4-bit weights, with K itself
    *((rows, tokens, 256) for rows in (64, 128, 256) for tokens in (8, 16)),
    *(
        (128, 32, 256),
        (128, 64, 128),
        (256, 32, 128),
        (256, 64, 128),
        (256, 96, 128),
        (256, 128, 128),
        (256, 144, 128),
        (256, 144, 64),
    ),
)
_MOST_TOKENS = {2: 144, 1: 128}  # that leave 4 stages, and registers for FP8's partial accumulators; by operand size


def widths(spec: Spec, config: Config) -> list[int]:
    """Returns the wgmma widths to compile. A narrow tile waits on memory or on decoding, so it needs few."""
    most = config.tile[1]
    if is_decoded(spec):  # with more than three, ptxas runs out of registers
        return sorted({width for width in (most // 32 * 16, most - 16) if width >= 32} | {most})
    return [width for width in range(8, most + 1, 8) if width in (8, most) or width % 16 == 0 or width > 64]


def read_layout(spec: Spec) -> str:
    return "c" if is_scaled(spec) or spec.gating == "interleaved" else spec.layout[1]


def _accumulators(spec: Spec, config: Config) -> int:
    blocks = min(config.tile[0] // wgmma.MMA_ROWS, 2)  # of weight rows, in each warpgroup
    return (blocks + is_scaled(spec)) * config.tile[1] // 2


def _token_bytes(spec: Spec) -> int:
    return DTYPES[first_product(spec).spec.dtype].size


def _stage_bytes(spec: Spec, config: Config) -> int:
    rows, tokens, depth = config.tile
    return first_product(spec).weight.value_bytes(rows, depth) + tokens * depth * _token_bytes(spec)


def _pipeline_bytes(spec: Spec, config: Config, stages: int) -> int:
    (rows, tokens, depth), weight = config.tile, first_product(spec).weight
    scales = (
        depth // BLOCK * (tokens + 4) * 4 if is_scaled(spec) else wgmma.table_bytes(weight, rows, depth, spec.halves)
    )
    return stages * (_stage_bytes(spec, config) + scales) + (stages + 1) * wgmma.BARRIER_BYTES


def _result_row_bytes(spec: Spec, config: Config) -> list[int]:
    """Returns the bytes of one token's results in shared memory, for each product."""
    layer, rows = routing_of(spec) == "layer", config.tile[0]
    first = rows // spec.halves * DTYPES[hidden_dtype(spec) if layer else first_product(spec).spec.out_dtype].size
    sizes = [first, rows * DTYPES[spec.out_dtype].size] if layer else [first]
    return [size + _ROW_PADDING for size in sizes]


def _may_share_an_sm(spec: Spec, config: Config) -> bool:
    return config.tile[0] <= 128 and _accumulators(spec, config) <= _SHARED_SM_ACCUMULATORS


def blocks_per_sm(spec: Spec, config: Config) -> int:
    return 1 + (_may_share_an_sm(spec, config) and _pipeline_bytes(spec, config, config.stages) <= HOPPER.smem_for(2))


def smem_budget(spec: Spec, config: Config) -> int:
    return HOPPER.smem_for(2) if blocks_per_sm(spec, config) == 2 else HOPPER.smem_per_block


def _spare_rows(spec: Spec, config: Config, row_bytes: int) -> int:
    """Returns how many tokens' results fit beside the stages, as grouped/product.hpp lays them out."""
    spare = smem_budget(spec, config) - _pipeline_bytes(spec, config, config.stages)
    return min(spare // row_bytes // 8 * 8, config.tile[1])


def _stage_counts(spec: Spec, config: Config) -> list[int]:
    alone, shared = (
        most_stages(lambda stages: _pipeline_bytes(spec, config, stages), budget)
        for budget in (HOPPER.smem_per_block, HOPPER.smem_for(2))
    )
    return [max(alone, 2), shared] if shared >= 3 and _may_share_an_sm(spec, config) else [max(alone, 2)]


def alternatives(options: Options, name: str) -> Iterator[Any]:
    if name == "tile":
        counts = {min(max(round(options["tile"][1] / 8), 1) * 8, wgmma.MAX_EXTENT), 16, 64, 96, 144}
        yield from nearest_tiles(options, ((m, n, k) for m in _WEIGHT_ROWS for n in counts for k in (64, 128)))
    elif name == "cluster":
        yield 1, 2


def _check_shape(spec: Spec, config: Config, assessment: Assessment) -> None:
    m, n, k = config.tile
    for holds, option, what in (
        (config.mainloop == "cute", "mainloop", "has only the cute mainloop"),
        (config.schedule == "cooperative", "schedule", "has only the cooperative schedule"),
        (config.swap, "swap", "always has the weights on its tile's first axis"),
        (config.cluster in ((1, 1), (1, 2)), "cluster", "has a cluster of 1x1, or 1x2 to share the weights"),
    ):
        assessment.require(holds, option, f"a grouped kernel {what}.", option)
    allowed = _WEIGHT_ROWS[spec.gated :]
    message = f"tile M counts rows of the weights, and must be one of {', '.join(map(str, allowed))}"
    assessment.require(m in allowed, "tile-m", f"{message}{' when gated' if spec.gated else ''}, not {m}.", "tile")
    wgmma.check_multiple(assessment, "N", n, 8, "as it counts tokens")
    if is_decoded(spec):
        check_depth(assessment, spec, k)
        message = f"{spec.b_dtype} weights are decoded by each block, so the cluster is 1x1."
        assessment.require(config.cluster == (1, 1), "cluster", message, "cluster")
    else:
        wgmma.check_multiple(assessment, "K", k, wgmma.LINE_BYTES // _token_bytes(spec), f"for {spec.b_dtype}")


# Fitted on an H200. The seconds that one SM spends on 32 KiB of weights: for any tile, and for each token, by type.
_WEIGHT_SECONDS, _TOKEN_SECONDS = 2.5e-7, {2: 4.7e-9, 1: 8.7e-9}
_TILE_SECONDS, _RESULT_SECONDS = 3e-7, 4e-11  # the same for a tile's start, and for each of its results
_MEMORY_RATE = {64: 4.22e12, 128: 4.25e12, 256: 4.38e12}  # by the weights' rows in a tile
_LAUNCH_SECONDS = 2e-6


# The same for decoded weights. A wgmma with its conversion takes an SM this long, by how many blocks of 64 rows a
# warpgroup has and how many warpgroups are at work. Its tokens, a K tile and a tile add theirs.
_DECODING_SECONDS = {(1, 1): 2.42e-8, (2, 1): 2.17e-8, (1, 2): 2.03e-8, (2, 2): 1.86e-8}
_DECODING_TOKEN_SECONDS, _K_TILE_SECONDS, _DECODING_TILE_SECONDS = 3.44e-10, 4.31e-8, 2.45e-7


def _decoding_seconds(spec: Spec, config: Config, counts: Array, n: int, k: int) -> float:
    (rows, most, depth), own = config.tile, np.array(widths(spec, config))
    down, across = -(-counts // most), ceil_div(n, rows)
    tokens = float(own[np.searchsorted(own, -(-counts // down))] @ down / down.sum())
    tiles = ceil_div(int(down.sum()) * across, HOPPER.typical_sms)  # of the busiest SM
    groups = min(max(rows // 128, min(blocks_per_sm(spec, config), tiles)), 2)
    instruction = together(2, _DECODING_SECONDS[min(rows // 64, 2), groups], tokens * _DECODING_TOKEN_SECONDS)
    tile = ceil_div(k, depth) * (rows * depth / 1024 * instruction + _K_TILE_SECONDS) + _DECODING_TILE_SECONDS
    memory = first_product(spec).weight.value_bytes(len(counts) * n, k) / _MEMORY_RATE[rows]
    return together(8, tiles * tile, memory) + _LAUNCH_SECONDS


def _product_seconds(spec: Spec, config: Config, counts: Array, n: int, k: int) -> float:
    if is_decoded(spec):
        return _decoding_seconds(spec, config, counts, n, k)
    (rows, most, _), sharers, size = config.tile, config.cluster[1], _token_bytes(spec)
    down, across = -(-counts // (most * sharers)), ceil_div(n, rows)
    tokens = -(-counts // (down * sharers * 8)) * 8
    # A lone warpgroup leaves gaps, and a lone block asks more of L2.
    each_token = _TOKEN_SECONDS[size] * (1.3 if rows < 256 else 1.07 if sharers == 1 else 1)
    tile = rows * k * size / 2**15 * (_WEIGHT_SECONDS + tokens * each_token)
    tile += _TILE_SECONDS + rows * tokens * _RESULT_SECONDS
    busy = float((tile * down).sum()) * across * sharers / HOPPER.typical_sms
    memory = (len(counts) * n + int(counts.sum())) * k * size / _MEMORY_RATE[rows]
    return float((busy**8 + memory**8) ** (1 / 8) + tile.max() / 2) + _LAUNCH_SECONDS


def _tiles(spec: Spec) -> list[tuple[Tile, int]]:
    """Returns the tiles to try, each with the blocks that share its weights."""
    if is_decoded(spec):
        return [(tile_for(spec, tile), 1) for tile in _DECODING]
    size = _token_bytes(spec)
    wide = [(256, tokens, 128, sharers) for tokens in (96, _MOST_TOKENS[size]) for sharers in (1, 2)]
    return [((rows, tokens, depth // size), sharers) for rows, tokens, depth, sharers in (*_NARROW, *wide)]


class GroupedKernel(KernelType):
    LAUNCH_LIMITS: ClassVar = {
        "raster": "it walks each expert's tiles along N",
        "swizzle": "a band is 1, 2, 4 or 8 tiles wide",
        "split_k": "it does not split K",
    }

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        for tile, sharers in _tiles(spec):
            config = Config.of(
                given, mainloop="cute", tile=tile, stages=0, cluster=(1, sharers), schedule="cooperative", swap=True
            )
            yield from (replace(config, stages=given.get("stages", stages)) for stages in _stage_counts(spec, config))

    def supports(self, spec: Spec, config: Config) -> Supports:
        return {"raster": ["n"], "swizzle": [1, 2, 4, 8], "split_k": [1], "pdl": [False, True]}

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        _check_shape(spec, config, assessment)
        if assessment.problems:
            return
        check_stages(assessment, config, lambda stages: _pipeline_bytes(spec, config, stages))
        if assessment.problems:
            return
        row_bytes = _result_row_bytes(spec, config)
        assessment.smem_bytes += _spare_rows(spec, config, row_bytes[0]) * row_bytes[0]
        room = min(
            _spare_rows(spec, config, n) + _stage_bytes(spec, config) // n // 8 * 8 * config.stages for n in row_bytes
        )
        message = f"only {room} tokens' results fit in shared memory; use a smaller tile N."
        assessment.require(room >= config.tile[1], "shared-memory", message, "tile", "stages")
        per_input = {"scalar": 1, "n": 4, "m": ceil_div(config.tile[1], 32), "mn": 16}
        registers = (
            _SCALED_REGISTER_ROOM if is_scaled(spec) else _DECODED_REGISTER_ROOM if is_decoded(spec) else _REGISTER_ROOM
        ) - sum(per_input[item.shape] for item in first_product(spec).spec.inputs)
        wgmma.check_registers(assessment, config, _accumulators(spec, config), registers)
        fix = f"--layout r{read_layout(spec)}r avoids that."
        for slow, what in (
            (spec.layout[0] == "c", "each call first transposes A into the workspace"),
            (
                spec.layout[1] != read_layout(spec),
                "each call first transposes every expert's weight into the workspace",
            ),
            (spec.layout[2] == "c", "a column-major output is stored one element at a time"),
        ):
            if slow:
                assessment.warn("transposed", f"{what}; {fix}")
        if spec.gating == "interleaved" and first_product(spec).weight.span_entries:
            message = "each call first copies every expert's scales apart; stack gate and up, and drop --interleaved."
            assessment.warn("transposed", message)

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        counts, sizes, routing = typical_counts(problem), problem.to_json(), routing_of(spec)
        if not len(counts):
            return _LAUNCH_SECONDS
        seconds = _product_seconds(spec, config, counts, sizes["n"], sizes["k"])
        if routing == "layer":
            seconds += _product_seconds(spec, config, counts, sizes["k"], sizes["intermediate"]) + _LAUNCH_SECONDS
        if routing in ("combine", "layer"):
            results = int(counts.sum()) * sizes["k" if routing == "layer" else "n"] * DTYPES[spec.out_dtype].size
            seconds += results / min(_MEMORY_RATE.values()) + _LAUNCH_SECONDS
        return seconds
