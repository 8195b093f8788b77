"""The attention kernel's candidates, rules and cost. A tile is rows of queries, by keys, by the head size."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from cutgen.core.arch import HOPPER, REGISTERS_PER_SM
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.attention.form import Form
from cutgen.families.attention.problems import least_bytes
from cutgen.families.base import Assessment, Supports
from cutgen.families.requests import nearest_tiles
from cutgen.families.search import KernelType
from cutgen.families.shared_memory import check_stages, most_stages

_LAUNCH_LIMITS = {"split_k": "only a --paged kernel that is not --batch-invariant splits the keys"}

ROWS = (16, 64, 128, 192)
_KEYS = (32, 64, 80, 96, 128, 160, 176)
_MAX_KEYS, _MAX_SPLITS, _MAX_STAGES = 256, 128, 8
_BYTES_IN_FLIGHT = 96 << 10  # for each SM; more makes decode slower
_L2_BYTES_PER_SECOND = 7e12
_CONTROL_BYTES = 1024  # the barriers and the queue of work

# A tall tile's registers for a thread that multiplies and for any other, by the warpgroups of each kind.
_REGISTERS = {
    (1, 1): (255, 255),
    (1, 2): (240, 120),
    (1, 3): (240, 88),
    (2, 1): (232, 40),
    (2, 2): (208, 48),
    (3, 1): (160, 32),
}
_SPARE_REGISTERS = 30  # for addresses, counts and the softmax's state


def is_short(config: Config) -> bool:
    return config.tile[0] == ROWS[0]


def _warpgroups(spec: Spec, config: Config) -> tuple[int, int]:
    """Those of a tall tile that multiply, and those that load or widen. As in kernel.hpp."""
    rows, _, dim = config.tile
    return rows // 64, 1 + Form.of(spec).fp8 * (2 if rows == 64 and dim < 256 else 1)


def registers(spec: Spec, config: Config) -> tuple[int, int]:
    """For a thread that multiplies, and for any other."""
    if is_short(config):
        return (255, 255) if config.tile[1] <= 64 else (168, 168)
    return _REGISTERS[_warpgroups(spec, config)]


def _accumulators(config: Config) -> int:
    """The sums of V and the scores; with Q in a short tile, and the previous step's weights in a tall one."""
    _, keys, dim = config.tile
    return dim // 2 + dim // 4 + 16 if is_short(config) else dim // 2 + keys // 2 + keys // 4


def _room(spec: Spec, config: Config) -> int:
    storing = 16 * (config.tile[2] > 128 and not is_short(config))
    scoring = (8 + 2 * len(spec.inputs)) * (spec.epilogue != "score")
    return registers(spec, config)[0] - _SPARE_REGISTERS - storing - scoring


def holds_q(spec: Spec, config: Config) -> bool:
    return is_short(config) or _accumulators(config) + config.tile[2] // 4 <= _room(spec, config)


def smem_bytes(spec: Spec, config: Config, stages: int) -> int:
    """As kernel.hpp lays it out."""
    rows, keys, dim = config.tile
    line = -(-dim // 64) * 128
    fp8 = Form.of(spec).fp8
    if is_short(config):
        cache = stages * (line // 2 if fp8 else line) + 2 * (dim + 8)
    else:
        cache = 2 * line + stages * dim if fp8 else stages * line
    return rows * line + 2 * keys * cache + _CONTROL_BYTES


def alternatives(options: Options, name: str) -> Iterator[Any]:
    if name == "tile":
        yield from nearest_tiles(options, itertools.product(ROWS, _KEYS, [options.get("head_dim", 128)]))
    elif name == "head_dim":
        yield from (dim for dim in (64, 96, 128, 256) if dim >= options["head_dim"])


def _tiles(form: Form, rows: int, problem: Problem) -> tuple[int, int]:
    """How many there are, and the tokens in one. As plan.hpp packs heads."""
    group = problem["heads"] // problem["kv_heads"]
    pack = max(n for n in range(1, rows + 1) if group % n == 0) if form.paged else math.gcd(group, rows)
    tokens = rows // pack
    return problem["batch"] * problem["heads"] // pack * -(-problem["m"] // tokens), min(tokens, problem["m"])


def _step_cycles(spec: Spec, config: Config) -> float:
    form, (rows, keys, dim) = Form.of(spec), config.tile
    if is_short(config):
        return 900 + keys * dim * (0.08 if form.fp8 else 0.02)
    products = 2 * 64 * keys * dim / HOPPER.tensor_products
    softmax = keys * (6 if spec.epilogue == "score" else 9) + 350
    # The tensor cores, one warpgroup's own chain, or the other units that all share.
    bound = max(rows // 64 * (products + 80), 0.8 * products + softmax, rows // 64 * softmax * 0.62)
    return (bound + 0.06 * keys * dim * form.fp8) * (1 if holds_q(spec, config) else 1.03) * (1.1 if keys > 128 else 1)


class AttentionKernel(KernelType):
    """A sweep tries no splits of its own: the kernel chooses them, from lengths that the host never sees."""

    LAUNCH_LIMITS = _LAUNCH_LIMITS

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        for rows, keys in itertools.product(ROWS, _KEYS):
            tile = rows, keys, Form.of(spec).head_dim
            config = Config.of(given, mainloop="cute", tile=tile, stages=2, cluster=(1, 1), schedule="cooperative")
            enough = -(-_BYTES_IN_FLIGHT // (2 * math.prod(config.tile[1:]) * DTYPES[spec.b_dtype].size))
            stages = max(min(most_stages(partial(smem_bytes, spec, config)), enough, _MAX_STAGES), 2)
            schedule = "pingpong" if config.tile[0] > 64 else config.schedule
            yield replace(config, stages=given.get("stages", stages), schedule=schedule)

    def assess(self, spec: Spec, config: Config, found: Assessment) -> None:
        form, (rows, keys, dim) = Form.of(spec), config.tile
        found.require(config.arch == HOPPER.name, "arch", f"attention needs --arch {HOPPER.name}.", "arch")
        allowed = ROWS[:-1] if form.fp8 else ROWS
        step, most = (16, 128) if is_short(config) else (32 if form.fp8 else 16, _MAX_KEYS)
        for holds, rule, message in (
            (rows in allowed, "tile-m", f"M, its rows of queries, is one of {', '.join(map(str, allowed))}"),
            (keys % step == 0 and keys <= most, "tile-n", f"N, its keys, is a multiple of {step} up to {most}"),
            (dim == form.head_dim, "tile-k", f"K is the head size, {form.head_dim}"),
        ):
            found.require(holds, rule, f"this tile's {message}.", "tile")
        if found.problems:
            return
        check_stages(found, config, partial(smem_bytes, spec, config))
        found.require(config.stages <= _MAX_STAGES, "stages", f"attention has at most {_MAX_STAGES} stages.", "stages")
        found.accumulator_registers = held = _accumulators(config)
        found.require(
            held <= _room(spec, config),
            "registers",
            f"this tile keeps {held} registers of sums and weights in a thread, which has room for "
            f"{_room(spec, config)}. Use fewer rows or keys.",
            "tile",
        )
        if not is_short(
            config
        ):  # ptxas fits each instruction to what a thread has at launch, before they are shared out
            widest = 2 * (REGISTERS_PER_SM // 128 // sum(_warpgroups(spec, config)) - _SPARE_REGISTERS) // 16 * 16
            found.require(
                max(keys, dim) <= widest,
                "registers",
                f"with this many warps, a tile's keys and head size are at most {widest}. Use fewer rows or keys.",
                "tile",
            )

    def supports(self, spec: Spec, config: Config) -> Supports:
        splits = _MAX_SPLITS if Form.of(spec).paged and not spec.batch_invariant else 1
        return {"raster": [], "swizzle": [], "split_k": list(range(1, splits + 1)), "pdl": [False, True]}

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        form, (rows, keys, dim) = Form.of(spec), config.tile
        tiles, tokens = _tiles(form, rows, problem)
        seen = problem["pairs"] / max(problem["batch"] * problem["m"], 1)
        # Under a mask a tile's rows end at different keys, and its last step is half empty unless the two line up.
        small, large = sorted((tokens * form.causal, keys))
        lined_up = small and large % small == 0 and (problem["n"] - problem["m"]) % keys == 0
        steps = (seen + (large + small * (not lined_up)) / 2 * (1 + bool(form.window))) / keys
        cycles = _step_cycles(spec, config) * (1.05 if keys & (keys - 1) else 1)  # as measured
        busy = HOPPER.typical_sms if form.paged else min(max(tiles, 1), HOPPER.typical_sms)
        compute = tiles * (steps * cycles + 500) / busy / HOPPER.clock
        memory = least_bytes(spec, problem, [(problem["m"], problem["n"])]) * problem["batch"] / HOPPER.bytes_per_second
        memory = max(memory, tiles * seen * 2 * dim * DTYPES[spec.b_dtype].size / _L2_BYTES_PER_SECOND)
        return max(compute, memory) + 0.05 * min(compute, memory) + 5e-6
