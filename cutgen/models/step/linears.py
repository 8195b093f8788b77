"""Finds each block's layers in a plan, and lists the arrays that their weights are packed into."""

from collections.abc import Iterator
from typing import NamedTuple

from cutgen.core.errors import Refused
from cutgen.epilogue.quantise import BLOCK
from cutgen.models.layer import Layer, Origin, Plan
from cutgen.models.step.graph import Linear, Step, Weight
from cutgen.models.step.recorder import signature_of, stored_as

# A kernel's arguments, by the last part of the packed array's name.
ARGUMENTS = {"weight": "b", "scale": "b_scale", "zero": "b_zero", "global_scale": "b_global_scale", "bias": "bias"}

EXPERT_ARGUMENTS = ARGUMENTS | {"input_scale": "a_scale"}  # an expert layer quantises its own input


class Form(NamedTuple):
    """Says how a layer takes its input. A static scale is the weight that `scale_weight` names."""

    dtype: str
    scale: str | None = None
    scale_weight: str | None = None


def origin_of(layer: Layer) -> Origin:
    assert layer.origin
    return layer.origin


def form_of(linear: Linear) -> Form:
    options = linear.layer.kernel_options
    return Form(options["dtype"], options.get("scale_a"), linear.weights.get("input_scale"))


def _check(layer: Layer) -> None:
    weights, name = layer.quantised, layer.name
    if layer.not_covered:
        raise Refused(f"for its {name}, {layer.not_covered}")
    if layer.is_sparse:
        raise Refused(f"its {name} is 2:4 sparse, and the step takes dense weights.")
    if not weights:
        return
    if weights.is_act_order:
        raise Refused(f"its {name} is quantised in act-order (desc_act), whose input the step does not sort.")
    if weights.options.get("zero_a"):
        raise Refused(f"its {name} takes activations with zero points, which no kernel computes.")
    if weights.options.get("scale_a") == "tensor" and not weights.is_static:
        raise Refused(f"its {name} takes one dynamic scale for all the activations, which no kernel computes.")
    if weights.options.get("scale_a") == "row" and weights.is_static:
        raise Refused(f"its {name} takes a static scale for each token, which cannot be stored.")
    if weights.note:
        raise Refused(f"its {name} needs more than the step does. {weights.note}")
    *inner, _ = sections = origin_of(layer).sections
    if weights.block[0] > 1 and layer.fused.gating == "interleaved":
        raise Refused(f"its {name} interleaves gate and up, which the step cannot pack with blocks of scales.")
    if weights.block[0] > 1 and not layer.fused.gated and any(section.own_rows % BLOCK for section in inner):
        raise Refused(f"the parts of its {name} are {sections[0].own_rows} wide, which cuts their blocks of scales.")


def _arrays(layer: Layer, has_bias: bool) -> Iterator[tuple[str, Weight]]:
    """Yields a layer's arrays as its own kernel takes them. Each expert's are as a plain GEMM takes them."""
    options = {name: own for name, own in layer.gemm_options.items() if name != "scales_apart"}
    stack = (layer.groups,) if layer.is_grouped else ()
    arguments = {own.name: own for own in signature_of(options).arguments}
    for part, name in ARGUMENTS.items():
        if name in arguments and part != "bias":
            dtype, shape = stored_as(arguments[name], {"n": layer.n, "k": layer.k})
            yield part, Weight(dtype, stack + shape)
    if has_bias:
        yield "bias", Weight(layer.options["dtype"], (*stack, layer.n))
    if layer.quantised and layer.quantised.is_static:
        yield "input_scale", Weight("fp32", ())


class Linears:
    """Declares each layer's weights in the step when they are first asked for."""

    def __init__(self, plan: Plan, step: Step) -> None:
        self._step = step
        self._layers: dict[tuple[str, int], list[Layer]] = {}
        self._declared: dict[tuple[str, int], list[Linear]] = {}
        self._arrays: dict[str, list[tuple[str, Weight]]] = {}
        for layer in plan.layers:
            _check(layer)
            role = origin_of(layer).role
            for block in origin_of(layer).owners:
                if role.startswith("experts_") and (not layer.runs_in or self.layers(role, block)):
                    raise Refused(f"the experts of its {layer.name} are not all stored alike.")
                self._layers.setdefault((role, block), []).append(layer)

    def layers(self, role: str, block: int = 0) -> list[Layer]:
        """Returns a GEMM's one layer, or its modules' layers if they are not merged; or none if the block lacks it."""
        return self._layers.get((role, block), [])

    def declared(self, role: str, block: int | None, late_bias: bool = False) -> list[Linear]:
        """Returns the same as `layers`, with weights. `late_bias` is one that the plan leaves until the all-reduce."""
        key = role, block or 0
        if key not in self._declared:
            self._declared[key] = [self._declare(layer, block, late_bias) for layer in self.layers(*key)]
        return self._declared[key]

    def _declare(self, layer: Layer, block: int | None, late_bias: bool) -> Linear:
        origin = origin_of(layer)
        if layer.name not in self._arrays:
            has_bias = late_bias or any(item.name == "bias" for item in layer.fused.inputs)
            self._arrays[layer.name] = list(_arrays(layer, has_bias))
        names = {}
        for part, weight in self._arrays[layer.name]:
            names[part] = f"{layer.name}.{part}" if block is None else f"blocks.{block}.{layer.name}.{part}"
            self._step.weights[names[part]] = weight
        adds_once = late_bias and not layer.all_experts  # a whole expert is on one GPU only
        self._step.sources.append(linear := Linear(layer, origin.owners[block or 0], names, adds_once))
        return linear
