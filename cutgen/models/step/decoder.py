"""Lays out a decoder's step: the embedding, attention and an MLP in each block, and the heads."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.epilogue.rows.latent import LATENT_DIM
from cutgen.families.grouped.weights import products
from cutgen.models.layer import Plan
from cutgen.models.step.attention import Attention
from cutgen.models.step.graph import HEADS, Computed, Copied, Dimensions, Linear, Node, Place, Size, Step, Weight
from cutgen.models.step.latent import LatentAttention
from cutgen.models.step.linears import EXPERT_ARGUMENTS, Form, Linears
from cutgen.models.step.operations import Fusion, Operations, Value
from cutgen.models.step.recorder import Binding, Rows, spec_of
from cutgen.models.step.traits import Traits, traits_of

# Up to this many tokens, a norm is split between the GEMMs around it. With more, a launch of its own is faster.
SPLIT_NORM_TOKENS = 8
EMBEDDING = "embed_tokens.weight"

_MOST_SAMPLED_ROWS = 512  # that are tuned for
_SIXTEEN_BITS = ("bf16", "fp16")
_ONE = Size(1)


def _given(name: str, dtype: str, count: str, width: int = 1) -> Rows:
    return Rows("given", name, dtype, width, count, width)


class _Decoder(Operations):
    """Records a trunk or a head. Between sublayers the residual stream is `x`, plus any `_pending` output."""

    def __init__(self, plan: Plan, traits: Traits, step: Step) -> None:
        super().__init__(plan, traits, step)
        assert plan.config
        self._plan, self._sizes, self._linears = plan, step.dimensions, Linears(plan, step)
        # Without tensor parallelism the plan fuses these biases itself.
        self._late_bias = {name: plan.tp > 1 and plan.config.flag(f"{name}_bias") for name in ("attention", "mlp")}
        self.x = self.buffer("x", self.dtype, traits.hidden)
        self._attends = (LatentAttention if traits.latent else Attention)(
            self, self._linears, self._late_bias["attention"]
        )
        self._pending: Rows | None = None
        self._begun: Value | None = None
        self._splits_norms = False

    def recorded(self, record: Callable[[], None]) -> list[Node]:
        self.nodes, self.block = [], None
        record()
        return self.nodes

    def trunk(self, splits_norms: bool) -> None:
        self._splits_norms, traits = splits_norms, self.traits
        angles = {rope: self._attends.positions(rope, index) for index, rope in enumerate(dict.fromkeys(traits.ropes))}
        table = Weight(self.dtype, (traits.vocabulary, traits.hidden))
        embedding = self.declare(table, Copied(EMBEDDING, (f"model.{EMBEDDING}",)))
        # transformers rounds Gemma's factor to the model's type.
        scale = float(np.asarray(traits.hidden**0.5).astype(DTYPES[self.dtype].numpy)) if traits.is_gemma else None
        self.gather(embedding, traits.vocabulary, _given("token_ids", "int32", "tokens"), self.x, scale)
        for block in range(self._sizes.blocks):
            self.block = block
            self._attention(block, angles[traits.ropes[block]])
            (self._experts if self._linears.layers("router", block) else self._mlp)(block)
        self.block = None
        if self._pending:  # no kernel only adds, so this norm's own output goes unread
            self._normed("norm", self.plain)
        self._copy_out(self._sizes.blocks - 1)

    def _copy_out(self, block: int) -> None:
        """Copies x, once it is this block's whole output, for a caller who asked for that."""
        self.gather(self.x, "tokens", self._attends.every_row, replace(self.x, source="block_output", name=block))

    def _normed(self, module: str, form: Form) -> Value:
        """Returns a sublayer's input, and leaves x complete."""
        begun, pending, self._begun, self._pending = self._begun, self._pending, None, None
        weight = self.vector(module, self.x.width)
        return begun or self.norm(self.x, weight, self.value("normed", form, self.x.width), added=pending)

    def _next_norm(self, block: int, after_attention: bool) -> tuple[Fusion, Value] | None:
        """Returns what begins the next sublayer's norm, if that is a dense one whose GEMM can finish it."""
        block, role, module = (
            (block, "gate_up_proj", "post_attention_layernorm")
            if after_attention
            else (block + 1, "qkv_proj", "input_layernorm")
        )
        if not self._splits_norms or len(self._linears.layers(role, block)) != 1:
            return None
        current, self.block = self.block, block
        weight, form = self.vector(module, self.x.width), self.form_for(self._linears.declared(role, block))
        self.block = current
        # An output that is not yet normalised would overflow a static scale, and a row's scale needs the whole row.
        return self.beginning_norm(self.x, weight, form) if form.scale in (None, "1x128") else None

    def _add_to_stream(self, role: str, a: Value, block: int, after_attention: bool) -> None:
        """Runs a sublayer's last GEMM, and adds its output to x or leaves it pending."""
        (linear,) = self._linears.declared(role, block, self._late_bias["attention" if after_attention else "mlp"])
        if not any(item.name == "residual" for item in linear.layer.fused.inputs):
            self.product(linear, a, out=(out := self.buffer("sublayer", self.dtype, self.x.width)))
            self._leave_pending(out, "post_attention_layernorm" if after_attention else "post_feedforward_layernorm")
        elif following := self._next_norm(block, after_attention):
            self.product(linear, a, following[0])
            self._begun = following[1]
        else:
            self.product(linear, a, out=self.x, residual=self.x)

    def _leave_pending(self, out: Rows, sandwich_norm: str = "") -> None:
        if self._plan.tp > 1:
            self.collective("all_reduce", out, out)
        if self.traits.is_sandwich:
            self.norm(out, self.vector(sandwich_norm, out.width), Value(out, self.plain))
        self._pending = out

    def _attention(self, block: int, cos_sin: Rows) -> None:
        normed = self._normed("input_layernorm", self.form_for(self._attends.readers(block)))
        if block:
            self._copy_out(block - 1)
        self._add_to_stream("o_proj", self._attends.record(block, normed, cos_sin), block, after_attention=True)

    def _gated(self, linears: list[Linear], normed: Value, reader: Linear) -> Value:
        """Returns a gated MLP's hidden values, quantised for `reader` if the plan has their GEMM do that."""
        *gate, last = linears
        form = self.form_for([reader]) if "scale_out" in last.layer.kernel_options else self.plain
        hidden, bindings = self.value("hidden", form, reader.layer.k), dict[str, Binding]()
        if gate:
            bindings["activated"] = self.buffer("activated", self.dtype, reader.layer.k)
            self.product(gate[0], normed, out=bindings["activated"])
        self.product(last, normed, None, **hidden.outputs, **bindings)
        return hidden

    def _mlp(self, block: int) -> None:
        linears = self._linears.declared("gate_up_proj", block)
        module = "pre_feedforward_layernorm" if self.traits.is_sandwich else "post_attention_layernorm"
        normed = self._normed(module, self.form_for(linears))
        hidden = self._gated(linears, normed, *self._linears.declared("down_proj", block, self._late_bias["mlp"]))
        self._add_to_stream("down_proj", hidden, block, after_attention=False)

    def _expert_map(self, own: int) -> str:
        """Returns the weight that gives each expert's place among a GPU's `own`, or -1 if another GPU has it."""
        gpus, experts = range(self._plan.ep), range(own * self._plan.ep)
        places = tuple(expert % own if expert // own == gpu else -1 for gpu in gpus for expert in experts)
        return self.declare(Weight("int32", (len(experts),)), Computed("expert_map", places, is_sharded=True))

    def _routing(self, block: int, experts: int, top_k: int, choices: dict[str, Binding]) -> Fusion:
        routing = self.traits.routing
        options = {"router": routing.scores, "top_k": top_k, "renormalise": self.traits.renormalises}
        bindings = {**choices, "routed_scale": routing.scale}
        if routing.groups:
            options["router_groups"] = routing.groups
        if routing.has_bias:
            source = Copied(f"blocks.{block}.router_bias", (f"model.layers.{block}.mlp.gate.e_score_correction_bias",))
            options["router_bias"], bindings["router_bias"] = True, self.declare(Weight("fp32", (experts,)), source)
        return Fusion("_top_k", options, bindings, {})

    def _experts(self, block: int) -> None:
        declared = partial(self._linears.declared, block=block)
        (router,), (up,) = map(declared, ("router", "experts_gate_up_proj"))
        (down,) = declared("experts_down_proj", late_bias="bias" in up.weights)
        normed, top_k = self._normed("post_attention_layernorm", self.plain), up.layer.sizes["top_k"]
        out = self.buffer("sublayer", self.dtype, self.x.width)
        choices: dict[str, Binding] = {
            "topk_ids": self.buffer("choices", "int32", top_k),
            "topk_weights": self.buffer("choices", "fp32", top_k),
        }
        self.product(router, normed, self._routing(block, router.layer.n, top_k, choices))
        weights = {
            product.name(EXPERT_ARGUMENTS[part]): weight
            for product, linear in zip(products(spec_of(up.layer.kernel_options)), (up, down), strict=True)
            for part, weight in linear.weights.items()
        }
        sizes: dict[str, int | str] = {"m": "tokens"}
        if up.layer.all_experts:
            sizes["all_experts"], weights["expert_map"] = up.layer.all_experts, self._expert_map(up.layer.groups)
        self.run(up.layer.call, sizes, {"a": normed.rows, "out": out, **choices, **weights})
        if shared := declared("shared_gate_up_proj"):
            gates, (shared_down,) = declared("shared_expert_gate"), declared("shared_down_proj")
            fusion = Fusion("_add", {"epilogue": "acc + residual"}, {"residual": out, "out": out}, {})
            if gates:
                self.product(gates[0], normed, out=(share := self.buffer("share", self.dtype, 1)))
                options = {"epilogue": "share * acc + residual", "input": [f"share:m:{self.dtype}"]}
                fusion = fusion.having(options, share=share)
            self.product(shared_down, self._gated(shared, normed, shared_down), fusion)
        self._leave_pending(out)

    def _head_linear(self) -> Linear:
        (layer,) = self._linears.layers("lm_head")
        if self.traits.is_tied and self._plan.tp == 1 and not layer.quantised:
            return Linear(layer, "", {"weight": EMBEDDING})
        return self._linears.declared("lm_head", None)[0]

    def head(self, kind: str) -> None:
        sizes, tp, weight = self._sizes, self._plan.tp, self.vector("norm", self.x.width)
        if kind == "hidden":
            self.norm(self.x, weight, Value(_given("out", self.dtype, "tokens", self.x.width), self.plain))
            return
        linear, rows = self._head_linear(), _given("row_ids", "int32", "rows")
        normed = self.norm(
            self.x, weight, self.value("picked", self.form_for([linear]), self.x.width, "rows"), ids=rows
        )
        logits = _given("out", self.dtype, "rows", sizes.logits)
        sampling: dict[str, Binding] = {
            "out": _given("out", "int32", "rows"),
            "value": self.buffer("best", "fp32", 1, "rows"),
            "temperature": _given("temperature", "fp32", "rows"),
            **{name: _given(name, "int64", "rows") for name in ("seed", "offset")},
        }
        if tp == 1:
            fusion = Fusion("_sample", {"reduce": "sample"}, sampling, {"col_offset": 0})
            self.product(linear, normed, fusion if kind == "tokens" else Fusion("", {}, {"out": logits}, {}))
            return
        # The all-gather leaves the shards one after another, and a batched copy puts them side by side.
        shard = self.buffer("shard", self.dtype, linear.layer.n, "rows")
        shards = self.buffer("shards", self.dtype, sizes.logits, "rows")
        if kind == "tokens":
            logits = self.buffer("logits", self.dtype, sizes.logits, "rows")
        self.product(linear, normed, out=shard)
        self.collective("all_gather", shard, shards)
        x = Place("buffer", shards.name, 0, Size(shard.width), _ONE, Size(shard.width, "rows"))
        out = Place(logits.source, logits.name, 0, Size(logits.width), _ONE, Size(shard.width))
        self.rows_kernel(
            "copy", {"scale_a": "tensor"}, shard.width, {"m": "rows", "batch": tp}, x=x, out=out, a_scale=1
        )
        if kind == "tokens":
            own: dict[str, int | str] = {"m": "rows", "col_offset": 0}
            self.rows_kernel("sample", {"reduce": "sample"}, sizes.vocabulary, own, x=logits, **sampling)


def _dimensions(plan: Plan, traits: Traits) -> Dimensions:
    assert plan.model
    dtype = plan.layers[0].options["dtype"]
    if dtype not in _SIXTEEN_BITS:
        raise Refused(
            f"its type is {dtype}, and a step's is {' or '.join(_SIXTEEN_BITS)}. To round it, give --quantise."
        )
    return Dimensions(
        dtype=dtype,
        kv_dtype=plan.model.kv_dtype or dtype,
        blocks=len(traits.windows),
        hidden=traits.hidden,
        heads=traits.heads // plan.tp,
        kv_heads=max(traits.kv_heads // plan.tp, 1),
        head_dim=traits.head_dim,
        vocabulary=traits.vocabulary,
        logits=plan.layers[-1].n * plan.tp,
        is_tied=traits.is_tied,
        long_after=traits.ropes[0].long_after,
        latent_dim=LATENT_DIM if traits.latent else 0,
    )


def _count_calls(step: Step) -> None:
    """Notes how often each of the step's own operations runs, and the most tokens that it meets."""
    firsts = sorted(step.trunks)
    for first, end in zip(firsts, [*firsts[1:], None], strict=True):
        for head in HEADS:
            for name, count in Counter(
                node.operation for node in step.nodes(first, head) if not node.is_optional
            ).items():
                if (call := step.calls.get(name)) and not call.is_layer:
                    step.calls[name] = replace(call, count=max(count, call.count), most_m=end and end - 1)
    for node in step.heads["tokens"]:
        if (call := step.calls.get(node.operation)) and call.is_product and not call.is_layer:
            step.calls[call.name] = replace(call, most_m=_MOST_SAMPLED_ROWS)


def build(plan: Plan) -> Step:
    if not (plan.model and plan.config):
        raise Refused("it is a list of shapes. Give a config.json, a model's folder or a Hugging Face name.")
    traits = traits_of(plan.architecture, plan.config)
    if plan.ep not in (1, plan.tp):
        raise Refused(f"--ep {plan.ep} needs tokens sent between copies of the other layers. Give --tp {plan.ep} too.")
    step = Step(plan.model, _dimensions(plan, traits), traits.settings)
    decoder = _Decoder(plan, traits, step)
    whole = decoder.recorded(partial(decoder.trunk, False))
    # A value that is not yet normalised can overflow fp16, and a form that changes with M changes a row's bits.
    may_split = step.dimensions.dtype == "bf16" and not plan.model.batch_invariant
    split = decoder.recorded(partial(decoder.trunk, True)) if may_split else whole
    step.trunks = {1: whole} if split == whole else {1: split, SPLIT_NORM_TOKENS + 1: whole}
    step.heads = {kind: decoder.recorded(partial(decoder.head, kind)) for kind in HEADS}
    _count_calls(step)
    return step
