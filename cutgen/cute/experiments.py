"""Defines the kernels that test the bank model on a GPU: their source, their data and their right results."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cutgen.core.arch import HOPPER
from cutgen.core.errors import Refused
from cutgen.core.files import seal
from cutgen.cute.atoms import WARP
from cutgen.cute.banks import Conflicts, conflicts, count_conflicts
from cutgen.cute.tile import Tile
from cutgen.jit.render import render

_WORDS = {8: "uint8_t", 16: "uint16_t", 32: "uint32_t", 64: "uint64_t", 128: "uint4"}


@dataclass(frozen=True)
class Experiment:
    """`predicted` covers exactly the reads that the kernel makes. `body` is the function of conflicts.cuh."""

    kind: str
    predicted: Conflicts
    body: str
    threads: int
    tile: bytes
    extra: bytes
    expected: bytes

    @property
    def title(self) -> str:
        return f"the {self.kind} of {self.predicted.tile}"


def _transpose(tile: Tile) -> Experiment:
    data = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    return Experiment("transpose", conflicts(tile), "transpose", 32 * WARP, data.tobytes(), b"", data.T.tobytes())


def _product(tile: Tile) -> Experiment:
    """Returns a product through ldmatrix, of small integers so that every sum is exact."""
    a, b = (np.random.default_rng(rows).integers(-9, 10, (rows, tile.cols)) for rows in (16, 8))
    data = (a.astype(np.float16).tobytes(), b.astype(np.float16).tobytes(), (a @ b.T).astype(np.float32).tobytes())
    return Experiment("product", conflicts(tile, "ldmatrix"), f"product<{tile.cols}>", WARP, *data)


def gather(read: Conflicts) -> Experiment:
    """Returns an experiment that runs the worst instruction of a read."""
    tile, at = read.tile, read.worst_instruction
    access = read.access.instructions(slice(at, at + 1))
    if access.stores or tile.element.bits not in _WORDS:
        raise Refused(f"--measure runs loads of whole bytes, and not {access.name} on {tile.element}.")
    if tile.bytes > HOPPER.smem_per_block:
        raise Refused(f"--measure needs a tile that fits in shared memory, and this one has {tile.bytes:,} bytes.")
    size, places = tile.element.bits // 8, np.stack([access.rows[0], access.cols[0]], axis=1)
    data = np.random.default_rng(0).integers(0, 256, (tile.rows, tile.cols * size), np.uint8)
    vectors = np.array([data[row, col * size :][: access.width] for row, col in places if row >= 0])
    expected, matrices = np.zeros((WARP, 16), np.uint8), len(vectors) // 8 if access.is_matrix else 0
    if matrices:  # word j of every lane is from the rows of lanes 8j to 8j + 7
        expected[:, : 4 * matrices] = vectors.reshape(matrices, WARP, 4).transpose(1, 0, 2).reshape(WARP, -1)
    else:
        expected[places[:, 0] >= 0, : access.width] = vectors
        expected[places[:, 0] < 0] = 0xFF  # as the output is filled beforehand
    body = f"gather<{_WORDS[tile.element.bits]}, {tile.rows}, {tile.cols}, {access.width}, {matrices}>"
    inputs = data.tobytes(), places.astype(np.int32).tobytes()
    return Experiment("read", count_conflicts(tile, access), body, WARP, *inputs, expected.tobytes())


def standard() -> list[Experiment]:
    """Returns transposes and products at every degree of conflict, then wide loads and broadcasts."""
    transposes: list[dict[str, Any]] = [{}, {"pad": 1}, {"pad": 2}, {"pad": 16}, {"xor": (5, 0, 5)}]
    transposes += [{"xor": (2, 0, 5)}, {"formula": "c ^ (r & 7)"}, {"formula": "(c - r) % 32"}]
    wide: list[dict[str, Any]] = [{}, {"pad": 8}, {"pad": 16}, {"xor": (3, 3, 3)}, {"xor": (1, 3, 3)}]
    wide += [{"zigzag": True}, {"zigzag": True, "xor": (1, 3, 3)}]
    narrow: list[dict[str, Any]] = [{}, {"xor": (1, 3, 3)}]
    plain = Tile(32, 32)
    reads = [
        conflicts(plain, "0, 0"),
        conflicts(plain, "t // 8, 0"),
        conflicts(Tile(32, 64, "fp16"), "row"),
        conflicts(plain, "row", 8),
        conflicts(plain, "column", 8),
        conflicts(plain, "column", 16),
        conflicts(Tile(32, 32, pad=4), "column", 16),
        conflicts(plain, "t // 16, t // 2 % 8 * 4", 16),
    ]
    return [
        *(_transpose(Tile(32, 32, "fp32", **storage)) for storage in transposes),
        *(_product(Tile(16, 64, "fp16", **storage)) for storage in wide),
        *(_product(Tile(16, 16, "fp16", **storage)) for storage in narrow),
        *map(gather, reads),
    ]


def entry_name(index: int, experiment: Experiment) -> str:
    return f"{experiment.kind}_{index}"


def source(experiments: list[Experiment]) -> str:
    kernels = [
        {
            "title": f"{experiment.predicted}.",
            "offset_cpp": experiment.predicted.tile.offset_cpp(),
            "entry": entry_name(index, experiment),
            "body": experiment.body,
        }
        for index, experiment in enumerate(experiments)
    ]
    return seal(render("conflicts.cu.j2", {"kernels": kernels}))
