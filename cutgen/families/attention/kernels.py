"""The attention kernel's candidates, rules and cost. A tile is rows of queries, by keys, by K's head size."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from cutgen.core.arch import HOPPER, REGISTERS_PER_SM
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.epilogue.rows.latent import KEY_DIM
from cutgen.families.attention.compute import HEAD_DIMS
from cutgen.families.attention.form import Form
from cutgen.families.attention.problems import key_bytes, least_bytes
from cutgen.families.base import Assessment, Supports
from cutgen.families.requests import nearest_tiles
from cutgen.families.search import KernelType, split_choices
from cutgen.families.shared_memory import ceil_div, check_stages, most_stages, round_up

ROWS = (16, 64, 128, 192)  # a tile of 16 runs on mma.sync, and the others on wgmma
_KEYS = (32, 64, 80, 96, 128, 160, 176)
_WIDEST_COLUMNS = 256  # of the output in one thread; a second warpgroup takes half of a wider head
_WIDEST_SIXTEENS = 128  # with more keys, each warp of the 16-row tile takes 32 and not 16
_MAX_KEYS, _MAX_SPLITS, _MAX_STAGES = 256, 128, 8
_BYTES_IN_FLIGHT = 96 << 10  # for each SM; more makes decode slower
_L2_BYTES_PER_SECOND = 7e12
# In decode, each piece of a split sequence starts and stores a whole tile, and waits for its first tile of keys.
_SECONDS_PER_EMPTY_ROW, _SECONDS_PER_FIRST_KEY = 5e-8, 1e-8
_JOINED_ROWS = 4  # that the 16-row tile's warps add up at a time
_CONTROL_BYTES = 1024  # the barriers and the queue of work
_LEAST_SMEM_BYTES = 114 << 10  # so that no two blocks share an SM

# The wgmma kernel's registers for a consumer thread and for a producer thread, by the warpgroups of each kind.
_REGISTERS = {
    (1, 1): (255, 255),
    (1, 2): (240, 120),
    (1, 3): (240, 88),
    (2, 1): (232, 40),
    (2, 2): (208, 48),
    (3, 1): (160, 32),
}
_GATHERING_REGISTERS = 224, 56  # in place of (232, 40) where they fit, since the loaders then gather small pages faster
_SPARE_REGISTERS = 30  # for addresses, counts and the softmax's state
_WIDE_STORE_REGISTERS = 16  # to store a head wider than 128
_SCORE_REGISTERS = 8  # for a --score's temporaries, besides two for each of its inputs


def uses_mma_sync(config: Config) -> bool:
    return config.tile[0] == ROWS[0]


def _column_parts(spec: Spec) -> int:
    return ceil_div(Form.of(spec).value_dim, _WIDEST_COLUMNS)


def _warp_keys(config: Config) -> int:
    return 32 if config.tile[1] > _WIDEST_SIXTEENS else 16


def _warpgroups(spec: Spec, config: Config) -> tuple[int, int]:
    """Returns the wgmma kernel's consumer and producer warpgroups, as in attention/kernel.hpp."""
    form, rows = Form.of(spec), config.tile[0]
    converters = 2 if rows == 64 and max(form.caches.values()) < 256 else 1  # they widen an FP8 cache
    return rows // 64 * _column_parts(spec), 1 + converters if form.fp8 else 1


def _widest_instruction(spec: Spec, config: Config) -> int:
    """Returns the largest N. ptxas fits each wgmma to a thread's registers at launch, before setmaxnreg moves them."""
    return 2 * (REGISTERS_PER_SM // 128 // sum(_warpgroups(spec, config)) - _SPARE_REGISTERS) // 16 * 16


def values_width(spec: Spec, config: Config) -> int:
    """Returns the N of the wgmmas for P V."""
    columns = Form.of(spec).value_dim // _column_parts(spec)
    is_halved = _column_parts(spec) > 1 and columns > _widest_instruction(spec, config)
    return columns // 2 if is_halved else columns


def registers(spec: Spec, config: Config) -> tuple[int, int]:
    """Returns the registers of a consumer thread and of a producer thread."""
    if uses_mma_sync(config):
        return (255, 255) if config.tile[1] <= 64 else (168, 168)
    groups, needed = _warpgroups(spec, config), _accumulators(spec, config) + _extra_registers(spec, config)
    gathers = Form.of(spec).paged and groups == (2, 1) and needed <= _GATHERING_REGISTERS[0]
    return _GATHERING_REGISTERS if gathers else _REGISTERS[groups]


def _accumulators(spec: Spec, config: Config) -> int:
    """Returns the registers of the output and the scores, plus Q for mma.sync or the last tile's P for wgmma."""
    (_, keys, dim), values = config.tile, Form.of(spec).value_dim
    if uses_mma_sync(config):
        return values // 2 + dim // 4 + _warp_keys(config)
    return values // _column_parts(spec) // 2 + keys // 2 + keys // 4


def _extra_registers(spec: Spec, config: Config) -> int:
    storing = (
        _WIDE_STORE_REGISTERS
        if Form.of(spec).value_dim > 128 and _column_parts(spec) == 1 and not uses_mma_sync(config)
        else 0
    )
    scoring = _SCORE_REGISTERS + 2 * len(spec.inputs) if spec.epilogue != "score" else 0
    return _SPARE_REGISTERS + storing + scoring


def _register_room(spec: Spec, config: Config) -> int:
    return registers(spec, config)[0] - _extra_registers(spec, config)


def q_in_registers(spec: Spec, config: Config) -> bool:
    return uses_mma_sync(config) or _accumulators(spec, config) + ceil_div(config.tile[2], 16) * 4 <= _register_room(
        spec, config
    )


def smem_bytes(spec: Spec, config: Config, stages: int) -> int:
    """Returns the bytes of shared memory, as attention/kernel.hpp lays it out."""
    form, (rows, keys, dim) = Form.of(spec), config.tile
    lines = sum(2 * round_up(size, 64) for size in form.caches.values())  # 16-bit values fill whole swizzled lines
    if uses_mma_sync(config):
        joined = keys // _warp_keys(config) * _JOINED_ROWS * 4 * (round_up(form.value_dim, 16) + 8)
        cache = keys * stages * (lines // 2 if form.fp8 else lines) + joined
    else:
        cache = keys * (2 * lines + stages * key_bytes(spec) if form.fp8 else stages * lines)
    handed = rows * (2 * keys + 12) if _column_parts(spec) > 1 else 0
    return max(rows * 2 * round_up(dim, 64) + cache + handed + _CONTROL_BYTES, _LEAST_SMEM_BYTES)


def _tiles_of(rows: int, form: Form) -> list[tuple[int, int, int]]:
    wide = max(form.caches.values()) > _WIDEST_COLUMNS
    sizes = [*_KEYS, 16, 48] if wide else [*_KEYS]
    if rows == ROWS[0]:
        sizes = [keys for keys in sizes if keys <= _WIDEST_SIXTEENS] + [_MAX_KEYS] * form.fp8
    return [(rows, keys, form.head_dim) for keys in sizes]


def alternatives(options: Options, name: str) -> Iterator[Any]:
    if name == "tile":
        dim = options.get("head_dim", KEY_DIM if options.get("mla") else 128)
        yield from nearest_tiles(options, itertools.product(ROWS, (16, *_KEYS), [dim]))
    elif name in ("head_dim", "head_dim_v"):
        yield from (dim for dim in HEAD_DIMS if dim >= options[name])


def _tiles(form: Form, rows: int, problem: Problem) -> tuple[int, int]:
    """Returns the number of tiles and the tokens in one, with heads packed as attention/plan.hpp packs them."""
    group = problem["heads"] // problem["kv_heads"]
    pack = max(n for n in range(1, rows + 1) if group % n == 0) if form.paged else math.gcd(group, rows)
    tokens = rows // pack
    return problem["batch"] * problem["heads"] // pack * ceil_div(problem["m"], tokens), min(tokens, problem["m"])


def _key_tile_cycles(spec: Spec, config: Config) -> float:
    form, (rows, keys, _) = Form.of(spec), config.tile
    dim = (form.head_dim + form.value_dim) / 2
    if uses_mma_sync(config):
        return 900 + keys * dim * (0.04 if form.fp8 else 0.02)
    products = 2 * 64 * keys * dim / HOPPER.tensor_products
    softmax = keys * (6 if spec.epilogue == "score" else 9) + 350
    # The tensor cores, one warpgroup's own chain, or the other units that all share.
    bound = max(rows // 64 * (products + 80), 0.8 * products + softmax, rows // 64 * softmax * 0.62)
    return (
        (bound + 0.06 * keys * dim * form.fp8)
        * (1 if q_in_registers(spec, config) else 1.03)
        * (1.1 if keys > 128 else 1)
    )


class AttentionKernel(KernelType):
    """A sweep tries no splits of its own: the kernel chooses them, from lengths that the host never sees."""

    LAUNCH_LIMITS: ClassVar = {"split_k": "only a --paged kernel that is not --batch-invariant splits the keys"}

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        for tile in (tile for rows in ROWS for tile in _tiles_of(rows, Form.of(spec))):
            config = Config.of(given, mainloop="cute", tile=tile, stages=2, cluster=(1, 1), schedule="cooperative")
            enough = ceil_div(_BYTES_IN_FLIGHT, config.tile[1] * key_bytes(spec))
            stages = max(min(most_stages(partial(smem_bytes, spec, config)), enough, _MAX_STAGES), 2)
            schedule = "pingpong" if config.tile[0] > 64 else config.schedule
            yield replace(config, stages=given.get("stages", stages), schedule=schedule)

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        form, (rows, keys, dim) = Form.of(spec), config.tile
        assessment.require(config.arch == HOPPER.name, "arch", f"attention needs --arch {HOPPER.name}.", "arch")
        allowed = ROWS[1:2] if _column_parts(spec) > 1 else ROWS[:-1] if form.fp8 else ROWS
        multiple = _warp_keys(config) if uses_mma_sync(config) else 16
        for holds, rule, message in (
            (rows in allowed, "tile-m", f"M, its rows of queries, is one of {', '.join(map(str, allowed))}"),
            (
                keys % multiple == 0 and keys <= _MAX_KEYS,
                "tile-n",
                f"N, its keys, is a multiple of {multiple} up to {_MAX_KEYS}",
            ),
            (dim == form.head_dim, "tile-k", f"K is the head size, {form.head_dim}"),
        ):
            assessment.require(holds, rule, f"this tile's {message}.", "tile")
        if assessment.problems:
            return
        check_stages(assessment, config, partial(smem_bytes, spec, config))
        assessment.require(
            config.stages <= _MAX_STAGES, "stages", f"attention has at most {_MAX_STAGES} stages.", "stages"
        )
        assessment.accumulator_registers = needed = _accumulators(spec, config)
        if needed > (room := _register_room(spec, config)):
            message = f"this tile keeps {needed} registers of accumulators and weights in a thread"
            assessment.refuse("registers", f"{message}, which has room for {room}. Use fewer rows or keys.", "tile")
        if not uses_mma_sync(config):
            widest = _widest_instruction(spec, config)
            message = f"with this many warps, a tile's keys and head size are at most {widest}. Use fewer rows or keys."
            assessment.require(max(keys, values_width(spec, config)) <= widest, "registers", message, "tile")

    def supports(self, spec: Spec, config: Config) -> Supports:
        splits = split_choices(spec, _MAX_SPLITS if Form.of(spec).paged else 1)
        return {"raster": [], "swizzle": [], "split_k": splits, "pdl": [False, True]}

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        form, (rows, keys, _) = Form.of(spec), config.tile
        tiles, tokens = _tiles(form, rows, problem)
        seen = problem["pairs"] / max(problem["batch"] * problem["m"], 1)
        # Under a mask a tile's rows end at different keys, and its last key tile is half empty unless the two line up.
        small, large = sorted((tokens * form.causal, keys))
        lined_up = small and large % small == 0 and (problem["n"] - problem["m"]) % keys == 0
        key_tiles = (seen + (large + small * (not lined_up)) / 2 * (1 + bool(form.window))) / keys
        cycles = _key_tile_cycles(spec, config) * (1.05 if keys & (keys - 1) else 1)  # as measured
        busy = HOPPER.typical_sms if form.paged else min(max(tiles, 1), HOPPER.typical_sms)
        compute = tiles * (key_tiles * cycles + 500) / busy / HOPPER.clock
        memory = least_bytes(spec, problem, [(problem["m"], problem["n"])]) * problem["batch"] / HOPPER.bytes_per_second
        memory = max(memory, tiles * seen * key_bytes(spec) / _L2_BYTES_PER_SECOND)
        empty_rows = max(rows - problem["m"] * problem["heads"] // problem["kv_heads"], 0) if form.paged else 0
        start = 5e-6 + empty_rows * _SECONDS_PER_EMPTY_ROW + keys * _SECONDS_PER_FIRST_KEY * bool(empty_rows)
        return max(compute, memory) + 0.05 * min(compute, memory) + start
