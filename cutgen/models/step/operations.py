"""Records the norms and GEMMs of a step, each with its activations in the form that its kernel takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cutgen.epilogue.quantise import BLOCK
from cutgen.epilogue.steps import SQUARES_BLOCK
from cutgen.families.rows import rows_of
from cutgen.families.shared_memory import ceil_div
from cutgen.models.call import Call
from cutgen.models.layer import Plan
from cutgen.models.step.graph import Computed, Copied, Linear, Step, Weight
from cutgen.models.step.linears import ARGUMENTS, Form, form_of
from cutgen.models.step.recorder import Binding, Recorder, Rows
from cutgen.models.step.traits import Traits


@dataclass(frozen=True)
class Value:
    """Holds activations, with their scales if they are quantised. With `squares`, a norm is still to be finished."""

    rows: Rows
    form: Form
    scale: Rows | str | None = None
    squares: Rows | None = None

    @property
    def outputs(self) -> dict[str, Binding]:
        return {"out": self.rows, "out_scale": self.scale} if self.scale else {"out": self.rows}

    @property
    def options(self) -> dict[str, Any]:
        """Returns the options of a kernel that writes this value."""
        return {"out_dtype": self.form.dtype, "scale_out": self.form.scale} if self.form.scale else {}

    @property
    def suffix(self) -> str:
        return f"_{self.form.dtype}_{self.form.scale}" if self.form.scale else ""


@dataclass(frozen=True)
class Fusion:
    """Is what a step adds to a layer's kernel. `suffix` goes after the layer's name."""

    suffix: str
    options: Mapping[str, Any]
    bindings: Mapping[str, Binding]
    sizes: Mapping[str, int | str]

    @property
    def timed_sizes(self) -> dict[str, int]:
        """Returns the size options that its kernel is timed with."""
        return {size: own for size, own in self.sizes.items() if size == "kv_heads" and isinstance(own, int)}

    def having(self, options: Mapping[str, Any], **bindings: Binding) -> "Fusion":
        return replace(self, options={**self.options, **options}, bindings={**self.bindings, **bindings})


class Operations(Recorder):
    def __init__(self, plan: Plan, traits: Traits, step: Step) -> None:
        super().__init__(step, plan.calls)
        self.traits, self.dtype = traits, step.dimensions.dtype
        self.plain = Form(self.dtype)
        self._offset = {"norm_offset": True} if traits.is_gemma else {}

    def declare(self, weight: Weight, source: Copied | Computed) -> str:
        """Adds a weight that belongs to no layer, unless it is there already, and returns its name."""
        if source.weight not in self.step.weights:
            self.step.weights[source.weight] = weight
            self.step.sources.append(source)
        return source.weight

    def vector(self, module: str, length: int) -> str:
        """Returns the weight of a norm, within the current block if there is one."""
        name, owner = ("", "model.") if self.block is None else (f"blocks.{self.block}.", f"model.layers.{self.block}.")
        source = Copied(f"{name}{module.rpartition('.')[2]}.weight", (f"{owner}{module}.weight",))
        return self.declare(Weight(self.dtype, (length,)), source)

    def form_for(self, readers: Sequence[Linear]) -> Form:
        """Returns the form that all these layers take, or failing that 16 bits."""
        forms = set(map(form_of, readers))
        return forms.pop() if len(forms) == 1 else self.plain

    def value(self, name: str, form: Form, width: int, count: str = "tokens") -> Value:
        scale: Rows | str | None = form.scale_weight
        if form.scale in ("row", "1x128"):
            groups = ceil_div(width, BLOCK) if form.scale == "1x128" else 1
            scale = self.buffer(f"{name} scales", "fp32", groups, count, by_columns=True)
        return Value(self.buffer(name, form.dtype, width, count), form, scale)

    def rows_kernel(
        self, name: str, options: Mapping[str, Any], width: int, sizes: Mapping[str, int | str], **bindings: Binding
    ) -> None:
        self.run(Call(name, {"family": "norm", "dtype": self.dtype, **options}, width, 1), sizes, bindings)

    def gather(self, table: Rows | str, length: int | str, ids: Rows, out: Rows, scale: float | None = None) -> None:
        scaled = {} if scale is None else {"a_scale": scale}
        name, options = ("scaled_gather", {"scale_a": "tensor"}) if scaled else ("gather", {})
        sizes = {"m": out.count, rows_of("x"): length}
        self.rows_kernel(name, {"gather": True, **options}, out.width, sizes, x=table, ids=ids, out=out, **scaled)

    def norm(self, x: Rows, weight: str, out: Value, *, added: Rows | None = None, ids: Rows | None = None) -> Value:
        """Normalises x, after adding `added` to it in place, or after picking its rows."""
        name, options = "norm", {"norm": "rms", **self._offset, **out.options}
        bindings: dict[str, Binding] = {"x": x, "norm_weight": weight, "eps": self.traits.eps, **out.outputs}
        if added:
            name, options["residual"] = "add_norm", True
            bindings |= {"x": added, "residual": x, "residual_out": x}
        if ids:
            name, options["gather"], bindings["ids"] = "gather_norm", True, ids
        self.rows_kernel(name + out.suffix, options, x.width, {"m": out.rows.count, rows_of("x"): x.count}, **bindings)
        return out

    def quantised(self, a: Value, form: Form) -> Value:
        """Returns activations in a layer's form, through a quantiser if they are not in it already."""
        if a.form == form:
            return a
        out = self.value("quantised", form, a.rows.width, a.rows.count)
        self.rows_kernel(
            f"quantise{out.suffix}", out.options, a.rows.width, {"m": a.rows.count}, x=a.rows, **out.outputs
        )
        return out

    def beginning_norm(self, x: Rows, weight: str, form: Form) -> tuple[Fusion, Value]:
        """Returns what makes a layer that adds to x begin the next norm too, and the value that it then leaves."""
        squares = self.buffer("squares", "fp32", ceil_div(x.width, SQUARES_BLOCK))
        out = replace(self.value("normed", form, x.width), squares=squares)
        bindings = {**out.outputs, "squares": squares, "residual": x, "residual_out": x, "norm_weight": weight}
        return Fusion("_begin_norm", {"norm_stage": "begin", **self._offset, **out.options}, bindings, {}), out

    def product(self, linear: Linear, a: Value, fusion: Fusion | None = None, **bindings: Binding) -> None:
        """Runs a layer. `bindings` are its outputs, and any inputs of its own epilogue."""
        a, layer, fusion = self.quantised(a, form_of(linear)), linear.layer, fusion or Fusion("", {}, {}, {})
        name, options = layer.name + fusion.suffix, {**layer.kernel_options, **fusion.options}
        bindings |= {ARGUMENTS[part]: weight for part, weight in linear.weights.items() if part in ARGUMENTS}
        bindings |= {"a": a.rows, **({"a_scale": a.scale} if a.scale else {}), **fusion.bindings}
        if linear.adds_once:
            name, options["epilogue"] = f"{name}_bias", "acc + bias"
        if a.squares:
            name, options["norm_stage"] = f"{name}_end_norm", "finish"
            bindings |= {"a_squares": a.squares, "eps": self.traits.eps}
        call = Call(name, options, layer.n, layer.k, fusion.timed_sizes)
        self.run(call, {"m": a.rows.count, **fusion.sizes}, bindings)
