"""Describes a model's GEMMs, as one GPU runs them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from cutgen.core.detection import default_arch
from cutgen.core.dtypes import LARGEST, default_out_dtype
from cutgen.core.errors import Refused
from cutgen.core.options import parse_options
from cutgen.core.spec import Spec
from cutgen.families import checking, family
from cutgen.models.call import Call
from cutgen.models.config import ModelConfig
from cutgen.models.model import Model
from cutgen.models.schemes import Weights

SCHEME_OPTIONS = ("scale_a", "scale_b", "scale_out", "group_size", "zero_a", "zero_b", "scales_apart")
EPILOGUE_OPTIONS = ("layout", "epilogue", "bias", "activation", "input", "interleaved")


@cache
def _first_problem(options: str) -> str | None:
    """Returns why no kernel has these options, which are JSON so that a long list's layers can share one check."""
    problems = checking.check(json.loads(options)).problems
    return problems[0].message if problems else None


class Section(NamedTuple):
    """Names `rows` rows of a checkpoint's module, from `first` on. Each GPU has `own_rows` of them."""

    path: str  # within a block, with `*` for an expert's number
    module_rows: int
    first: int
    rows: int
    own_rows: int


@dataclass(frozen=True)
class Origin:
    """Says where a layer is in its model. `role` is the merged GEMM's name, and `owners` each block's prefix."""

    role: str
    owners: Mapping[int, str]
    sections: tuple[Section, ...]  # stacked along N
    splits_k: bool
    padded_from: int = 0  # the checkpoint's size along the sharded axis, where the shards add up to more


@dataclass(frozen=True)
class Layer:
    """Describes `count` GEMMs with an N x K weight, each of `groups` experts. `options` are kernel options,
    unquantised.

    The two GEMMs of routed experts run in one call, which `runs_in` names. Each token goes to `top_k` of them. If
    they are spread over GPUs, `all_experts` counts them all, and the call takes a map to this GPU's `groups`.
    """

    name: str
    n: int
    k: int
    count: int
    options: dict[str, Any]
    groups: int = 1
    quantised: Weights | None = None
    m: tuple[int, ...] = ()  # the sizes that a list of shapes asks for
    note: str = ""
    top_k: int | None = None
    runs_in: str | None = None
    is_sparse: bool = False  # its weight is 2:4
    origin: Origin | None = None  # a list of shapes has none
    all_experts: int | None = None

    @property
    def is_grouped(self) -> bool:
        return self.groups > 1 or bool(self.all_experts)

    @cached_property
    def fused(self) -> Spec:
        """Returns the epilogue and the layout, in a Spec with the default types, since some types have no Spec."""
        plain = {name: value for name, value in self.options.items() if name in EPILOGUE_OPTIONS}
        return family("gemm").make_spec(parse_options(plain))

    @cached_property
    def kernel_options(self) -> dict[str, Any]:
        """Returns its kernels' options. An expert layer takes 16-bit states, as its router does, and quantises them."""
        options = self.gemm_options
        if not self.is_grouped:
            return options | {"family": "sparse"} if self.is_sparse else options
        options = options | {"family": "grouped", "routing": "layer" if self.runs_in else "sorted"}
        if self.quantised and "scale_b" in options:
            options.setdefault("scale_a", "none")  # a layer would otherwise quantise its input
        if self.all_experts:
            options["expert_map"] = True
        return options | {"dtype": options["out_dtype"]} if self.runs_in and self.quantised else options

    @cached_property
    def gemm_options(self) -> dict[str, Any]:
        """Returns the options of its GEMM, or of one expert's."""
        options, weights = self.options, self.quantised
        if not weights:
            return options
        served = options["dtype"]
        options = {"out_dtype": served} | options | {"dtype": weights.dtype or served, "b_dtype": weights.b_dtype}
        if "scale_out" in weights.options and any(item.name == "bias" for item in self.fused.inputs):
            inputs = options.get("input", [])  # a bias would otherwise take the output's type
            if not any(item.startswith("bias:") for item in inputs):
                options["input"] = [*inputs, f"bias:n:{served}"]
        return options | weights.options

    @property
    def sizes(self) -> dict[str, int]:
        """Returns the layer's size options, besides the shape."""
        return {"experts": self.groups, **({"top_k": self.top_k} if self.top_k else {})} if self.is_grouped else {}

    @cached_property
    def not_covered(self) -> str | None:
        """Returns why no kernel can run the layer, or None if one can."""
        weights = self.quantised
        if weights and not weights.options:
            scheme = (
                f"{weights.b_dtype} weights (scales: {weights.scales}) with {weights.dtype or '16-bit'} activations"
            )
            return f"there are no kernels for {scheme} yet; --dtype bf16 tunes it unquantised."
        starts = [own.first for own in self.origin.sections] if self.origin and self.fused.gating == "halves" else []
        if weights and any(start % weights.block[0] for start in starts):
            return "gate and up are one module and share a block of scales, and kernels take each one's blocks apart."
        if weights or self.is_grouped or self.is_sparse:  # only some chips, sizes and mainloops have these
            verdict = checking.check({**self.kernel_options, **self.sizes, "shape": (1, self.n, self.k)})
            return verdict.problems[0].message if verdict.problems else None
        if self.options["dtype"] in LARGEST or self.options.keys() & {"accumulate", "scale_out"}:  # not on every chip
            return _first_problem(json.dumps({"arch": default_arch().name} | self.options))
        try:
            family("gemm").make_spec(parse_options(self.options))
        except Refused as error:
            return str(error)
        return None

    @property
    def call(self) -> Call:
        """Returns what runs the layer. That of the first GEMM of an expert layer runs both."""
        name, sizes = self.runs_in or self.name, (self.n, self.k, self.sizes)
        call = Call(name, self.kernel_options, *sizes, self.count, self.m, self.not_covered)
        return replace(call, all_experts=self.all_experts)

    def to_json(self) -> dict[str, Any]:
        options, spec, dtype = self.gemm_options, self.fused, self.options["dtype"]
        usual_out_dtype = "int32" if (dtype, spec.epilogue) == ("int8", "acc") else default_out_dtype(dtype)
        return {
            **{name: getattr(self, name) for name in ("name", "n", "k", "count", "groups", "top_k", "runs_in")},
            "all_experts": self.all_experts,
            "dtype": options["dtype"],
            "b_dtype": options.get("b_dtype", options["dtype"]),
            "out_dtype": options.get("out_dtype", usual_out_dtype),
            "accumulate": options.get("accumulate"),
            "sparse": self.is_sparse,
            "scales": self.quantised and self.quantised.scales,
            **{name: options.get(name) for name in SCHEME_OPTIONS},
            "epilogue": spec.epilogue,
            "bias": any(item.name == "bias" for item in spec.inputs),
            "input": list(options.get("input", ())),
            "interleaved": spec.gating == "interleaved",
            "layout": spec.layout,
            "m": list(self.m),
            "covered": not self.not_covered,
            "not_covered": self.not_covered,
            "note": self.note,
        }


class Names:
    """Makes layers' names distinct, by numbering those that repeat."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._last_numbers = dict.fromkeys(taken, 1)

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._last_numbers:
            self._last_numbers[wanted] += 1
            name = f"{wanted}_{self._last_numbers[wanted]}"
        self._last_numbers[name] = 1
        return name


@dataclass(frozen=True)
class Plan:
    """Lists a model's layers. `config` is its text model's, with defaults. A list of shapes has no `model`.

    `source` says who described the layers: cutgen, transformers or a list. Only transformers says what is
    `left_to_others`.
    """

    name: str
    architecture: str | None
    tp: int
    layers: list[Layer]
    notes: list[str] = field(default_factory=list)
    model: Model | None = None
    config: ModelConfig | None = None
    source: str = "list"
    left_to_others: list[str] | None = None

    @property
    def ep(self) -> int:
        return self.model.ep if self.model else 1

    @property
    def title(self) -> str:
        degrees = [f"{name} {degree}" for name, degree in (("TP", self.tp), ("EP", self.ep)) if degree > 1]
        return ", ".join([self.name, *degrees])

    @property
    def calls(self) -> list[Call]:
        """Returns the layers to tune. GEMMs that share a call are listed once, as the first, under the call's name."""
        calls: dict[str, Call] = {}
        for layer in self.layers:
            calls.setdefault(layer.runs_in or layer.name, layer.call)
        return list(calls.values())

    def to_json(self) -> dict[str, Any]:
        layers = [layer.to_json() for layer in self.layers]
        return {
            "name": self.name,
            "architecture": self.architecture,
            "source": self.source,
            "tp": self.tp,
            "ep": self.ep,
            "layers": layers,
            "notes": self.notes,
            "left_to_others": self.left_to_others,
        }
