"""Builds the parts of a transformer, each split for tensor parallelism as serving engines split it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cutgen.models.layer import Layer
from cutgen.models.quantisation import Storages
from cutgen.models.variants import Gemm, Indivisible, Module, layers_of

_VOCABULARY_PADDING = 64
_MULTIPLIES_GATE = "`activated` is the output of the gate's layer."


def with_bias(bias: bool) -> str:
    return "acc + bias" if bias else "acc"


def clamped_gate(limit: float, alpha: float) -> str:
    """Returns the epilogue of gpt-oss's gate."""
    return f"min(gate, {limit!r}) * sigmoid({alpha!r} * min(gate, {limit!r})) * (clamp(up, -{limit!r}, {limit!r}) + 1)"


@dataclass(frozen=True)
class Gate:
    """Describes a gated MLP's activation. `options` replace the usual epilogue, for weights that are stored merged."""

    activation: str
    bias: bool
    options: dict[str, object] = field(default_factory=dict)


@dataclass
class Parts:
    """Collects a model's layers. `where` is always the numbers of the blocks that have the part."""

    tp: int
    dtype: str
    hidden: int
    quantisation: Storages | None
    ep: int = 1
    prefix: str = "model.layers"
    layout: str = "rcr"
    layers: list[Layer] = field(default_factory=list)

    def share(self, size: int, what: str) -> int:
        if size % self.tp:
            raise Indivisible(f"its {what}, {size}, does not divide by {self.tp}")
        return size // self.tp

    def kv_share(self, kv_heads: int) -> int:
        """Returns a GPU's KV heads. Where there are fewer of them than GPUs, they are replicated."""
        if kv_heads % self.tp and self.tp % kv_heads:
            raise Indivisible(f"its {kv_heads} key-value heads can be neither divided nor replicated {self.tp} ways")
        return max(kv_heads // self.tp, 1)

    def vocabulary_share(self, vocabulary: int) -> tuple[int, str]:
        """Returns a GPU's rows of the head, and a note on any padding."""
        if not vocabulary % self.tp:
            return vocabulary // self.tp, ""
        step = math.lcm(_VOCABULARY_PADDING, self.tp)
        padded = -(-vocabulary // step) * step
        return padded // self.tp, f"The vocabulary is padded from {vocabulary} to {padded}."

    def for_experts(self, experts: int) -> "Parts":
        """Returns the parts that routed experts are added to. Experts that are spread over the GPUs stay whole."""
        if experts % self.ep:
            raise Indivisible(f"its {experts} experts do not divide by {self.ep}")
        return replace(self, tp=1) if self.ep > 1 else self

    def add(self, gemm: Gemm, where: Sequence[int] | None = None, **options: object) -> None:
        """Adds a GEMM's layers, with these kernel options. Without `where`, it lies outside the blocks."""
        owners = {0: ""} if where is None else {block: f"{self.prefix}.{block}." for block in where}
        self.add_under(gemm, owners, **options)

    def add_under(self, gemm: Gemm, owners: Mapping[int, str], **options: object) -> None:
        """Adds a GEMM's layers. `owners` has the number of each block that has it, and its modules' prefix."""
        gemm = replace(gemm, split=gemm.split if self.tp > 1 else "")
        self.layers += layers_of(
            gemm, owners, {"dtype": self.dtype, "layout": self.layout, **options}, self.quantisation
        )

    def outward(self, name: str, path: str, k: int, where: Sequence[int], bias: bool, residual: bool | str) -> None:
        """Adds a row-parallel layer. `residual` is whether one is added straight after, or what comes between."""
        epilogue, note = self.after_sum(bias, residual)
        self.add(Gemm(name, [Module(path, self.hidden)], k, split="k", note=note), where, epilogue=epilogue)

    def after_sum(self, bias: bool, residual: bool | str) -> tuple[str, str]:
        """Returns a row-parallel layer's epilogue, and a note on what that leaves out."""
        terms = [term for term, is_added in (("bias", bias), ("residual", residual is True)) if is_added]
        if self.tp > 1 and terms:
            return "acc", f"The {' and '.join(terms)} must be added after the all-reduce."
        return " + ".join(["acc", *terms]), residual if isinstance(residual, str) else ""

    def qkv(self, paths: Sequence[str], heads: int, kv_heads: int, head_dim: int, where: range, bias: bool) -> int:
        """Adds Q, K and V, from three modules or one, and returns Q's width on a GPU."""
        q = self.share(heads, "number of attention heads") * head_dim
        kv = self.kv_share(kv_heads) * head_dim
        sections = (heads * head_dim, q), *[(kv_heads * head_dim, kv)] * 2
        modules = [Module(paths[0], q + 2 * kv, sections=sections)]
        if len(paths) > 1:
            each = zip(paths, sections, "qkv", strict=True)
            modules = [Module(path, own[1], f"{name}_proj", sections=(own,)) for path, own, name in each]
        self.add(Gemm("qkv_proj", modules, self.hidden, split="n"), where, epilogue=with_bias(bias))
        return q

    def _shard_multiple(self, path: str, where: Sequence[int]) -> int:
        """Returns the multiple that the shards of a row-parallel module's K are padded to."""
        if self.tp == 1 or not self.quantisation:
            return 1
        stored = (self.quantisation.storage_of(f"{self.prefix}.{block}.{path.replace('*', '0')}") for block in where)
        return max((own.weights.shard_multiple for own in stored if own.weights), default=1)

    def gate_and_up(self, role: str, paths: Sequence[str], n: int, gate: Gate) -> list[Module]:
        """Returns a gate's two modules, each with the epilogue that it has if they cannot be merged."""
        acc = with_bias(gate.bias)
        first, second = Module(paths[0], n, f"{role}gate_proj"), Module(paths[1], n, f"{role}up_proj")
        if not gate.activation:
            return [replace(module, options={"epilogue": acc}) for module in (first, second)]
        times_gate = {"epilogue": f"({acc}) * activated", "input": [f"activated:mn:{self.dtype}"]}
        return [
            replace(first, options={"epilogue": f"{gate.activation}({acc})"}),
            replace(second, options=times_gate, note=_MULTIPLIES_GATE),
        ]

    def gated_mlp(
        self,
        role: str,
        width: int,
        paths: Sequence[str],
        where: Sequence[int],
        gate: Gate,
        residual: bool | str = False,
        experts: int = 1,
        top_k: int | None = None,
    ) -> None:
        """Adds an MLP whose layers' names start with `role`. `paths` are gate, up and down; or gate_up and down."""
        if not where:
            return
        own = self.share(width, f"{role.replace('_', ' ')}intermediate size")
        *first, down = paths
        own += -own % self._shard_multiple(down, where)
        padded_from = width if own * self.tp > width else 0
        padding = f"Each shard of the width is padded with zeros to {own}, to hold whole groups." if padded_from else ""
        modules = [Module(first[0], 2 * own, halves=2, sections=((width, own),) * 2)]
        if len(first) > 1:
            modules = [replace(module, sections=((width, own),)) for module in self.gate_and_up(role, first, own, gate)]
        inward = Gemm(f"{role}gate_up_proj", modules, self.hidden, split="n", note=padding, feeds=down)
        inward = replace(inward, is_gated=True, padded_from=padded_from)
        if experts > 1:
            inward = replace(inward, feeds="", experts=experts, top_k=top_k, runs_in=role.rstrip("_"), call=paths)
            inward = replace(inward, ep=self.ep)
        self.add(inward, where, **(gate.options or {"epilogue": f"{gate.activation}(gate) * up"}), bias=gate.bias)
        epilogue, note = self.after_sum(gate.bias, residual)
        outward = replace(inward, name=f"{role}down_proj", modules=[Module(down, self.hidden)], k=own)
        self.add(replace(outward, split="k", feeds="", is_gated=False, note=note), where, epilogue=epilogue)

    def head(self, vocabulary: int, epilogue: str = "acc", path: str = "lm_head") -> None:
        own, note = self.vocabulary_share(vocabulary)
        gemm = Gemm("lm_head", [Module(path, own, sections=((vocabulary, own),))], self.hidden, note=note)
        self.add(replace(gemm, padded_from=vocabulary if note else 0), epilogue=epilogue, layout="rcr")
