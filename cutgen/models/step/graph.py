"""A step as plain data. An export writes it as tables, which runtime/step.hpp walks."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cutgen.core.dtypes import DTYPES
from cutgen.models.call import Call
from cutgen.models.layer import Layer
from cutgen.models.model import Model

# These three lists are in the order of runtime/step.hpp's enums, and of the C header's struct.
VARIABLES = (
    *("tokens", "sequences", "rows", "pages", "page_size", "max_pages"),
    *("table_stride", "page_stride", "token_stride", "head_stride"),
)
GIVEN = ("token_ids", "q_offsets", "lengths", "table", "row_ids", "temperature", "seed", "offset", "out")
HEADS = ("logits", "tokens", "hidden")
COLLECTIVES = ("all_reduce", "all_gather")  # the engine's own functions


class Size(NamedTuple):
    """Stands for `times` a variable of the call, or with no variable for that number itself."""

    times: int
    variable: str = ""

    def of(self, variables: Mapping[str, int]) -> int:
        return self.times * (variables[self.variable] if self.variable else 1)


class Place(NamedTuple):
    """Says where an argument is. Strides count elements.

    `source` is weight, buffer or given, each with a `name`; k_cache, v_cache or block_output, whose `name` is a block's
    number; or value, for a scalar.
    """

    source: str
    name: str | int = ""
    offset: int = 0  # in bytes
    row_stride: Size = Size(0)
    col_stride: Size = Size(0)
    batch_stride: Size = Size(0)
    value: float = 0.0


@dataclass(frozen=True)
class Node:
    """Calls one operation, with its Signature's sizes and arguments in order; or one of the COLLECTIVES."""

    operation: str
    sizes: Mapping[str, Size]
    places: Mapping[str, Place]
    block: int | None = None

    @property
    def is_optional(self) -> bool:
        """Returns whether the node only copies out a block's output, for a caller who asked for it."""
        return any(place.source == "block_output" for place in self.places.values())


@dataclass(frozen=True)
class Buffer:
    """Holds `width` values for each of the call's tokens, sequences or rows, in the step's workspace."""

    dtype: str
    width: int
    rows: str = "tokens"

    @property
    def bytes(self) -> Size:
        return Size(self.width * DTYPES[self.dtype].size, self.rows)


class Weight(NamedTuple):
    """Describes a contiguous array that `pack` writes, and that the step only reads."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].size


@dataclass(frozen=True)
class Linear:
    """Is one block's instance of a layer. `weights` names its weight, and any scales, zero, bias and input_scale."""

    layer: Layer
    owner: str  # the prefix of its modules in a checkpoint
    weights: Mapping[str, str]
    adds_once: bool = False  # only the first GPU has the bias, since an all-reduce follows


@dataclass(frozen=True)
class Absorbed:
    """Is one block's kv_b_proj as two 16-bit weights, each with an N x K matrix for each head.

    `for_queries` has the head's part for K, transposed, and then an identity that carries its rotary columns along.
    `for_values` has its part for V.
    """

    layer: Layer
    owner: str
    for_queries: str
    for_values: str


@dataclass(frozen=True)
class Copied:
    """Is a weight that is the first of these tensors that a checkpoint has, or failing that `default`."""

    weight: str
    tensors: tuple[str, ...]
    default: float | None = None
    is_sharded: bool = False  # it is a vector, of which each GPU has a part


@dataclass(frozen=True)
class Computed:
    """Is a weight that follows from the config."""

    weight: str
    values: tuple[float, ...]
    is_sharded: bool = False  # `values` has each GPU's in turn


@dataclass(frozen=True)
class Dimensions:
    """Has the sizes that a caller needs. Heads are one GPU's, and `logits` is the vocabulary with its padding."""

    dtype: str
    kv_dtype: str
    blocks: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    logits: int
    is_tied: bool  # the head's weight is the embedding
    long_after: int | None  # the length beyond which RoPE has other frequencies
    latent_dim: int = 0  # if not 0, there is no cache of V, which is this many of K's first columns


@dataclass
class Step:
    """A call runs one of the `trunks`, each keyed by the fewest tokens that it serves, and then one of the `heads`."""

    model: Model
    dimensions: Dimensions
    settings: str
    calls: dict[str, Call] = field(default_factory=dict)
    buffers: dict[str, Buffer] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    sources: list[Linear | Absorbed | Copied | Computed] = field(default_factory=list)  # of the weights, in their order
    last_rows: str = ""  # the buffer that stands in for `row_ids`, where a call gives none
    trunks: dict[int, list[Node]] = field(default_factory=dict)
    heads: dict[str, list[Node]] = field(default_factory=dict)

    def trunk(self, tokens: int) -> list[Node]:
        return self.trunks[max(first for first in self.trunks if first <= max(tokens, 1))]

    def nodes(self, tokens: int, head: str = "logits") -> list[Node]:
        return self.trunk(tokens) + self.heads[head]

    def launches_of_a_block(self) -> list[dict[str, str]]:
        """Returns what a block in the middle of the model runs for one token."""
        nodes = [node for node in self.nodes(1) if node.block == self.dimensions.blocks // 2 and not node.is_optional]
        names = [node.operation for node in nodes]
        return [{"name": name, "family": self.calls[name].family if name in self.calls else "engine"} for name in names]

    @property
    def layout(self) -> str:
        """Returns a hash of the settings and of the weights' names, types and shapes. A packed file must match it."""
        listed = ";".join(f"{name}:{own.dtype}:{list(own.shape)}" for name, own in self.weights.items())
        return hashlib.sha256(f"{self.model.tp};{self.settings};{listed}".encode()).hexdigest()[:16]
