"""Reads what a decoder computes between its GEMMs: its norms, windows, soft caps, RoPE and routing."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace

from cutgen.core.errors import Refused
from cutgen.epilogue.rows.latent import KEY_DIM, LATENT_DIM, ROTARY_DIM
from cutgen.models.config import ModelConfig
from cutgen.models.step.rope import Rope, rope_of

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Routing:
    """Says how a router chooses. `groups` counts the groups of experts, and those that it keeps."""

    scores: str = "softmax"
    has_bias: bool = False
    groups: tuple[int, int] | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Latent:
    """Has latent attention's own sizes. A head's query is `plain_dim` columns, and then the rotary ones."""

    q_rank: int  # or 0, if the queries are not compressed
    plain_dim: int
    value_dim: int
    rope: str  # the value of --rope


@dataclass(frozen=True)
class _Kind:
    """Describes a model type. `defaults` are transformers', and `slides` says whether a block has the window."""

    defaults: Mapping[str, object] = field(default_factory=dict)
    slides: Callable[[ModelConfig, int], bool] = lambda config, block: False
    reads_layer_types: bool = False  # which, if the config has them, overrule `slides`
    qk_norm: bool = False
    is_gemma: bool = False  # its norms multiply by 1 + weight, and its embedding by sqrt(hidden)
    is_sandwich: bool = False  # a norm also follows attention and the MLP
    has_soft_cap: bool = False
    has_sinks: bool = False
    always_renormalises: bool = False
    is_latent: bool = False
    routing: Callable[[ModelConfig], Routing] = lambda config: Routing()


def _always(config: ModelConfig, block: int) -> bool:
    return True


def _every_other(config: ModelConfig, block: int) -> bool:
    return block % 2 == 0


def _qwen_slides(config: ModelConfig, block: int) -> bool:
    return block >= config.size("max_window_layers", least=0)


def _all_but_every_nth(config: ModelConfig, block: int) -> bool:
    return bool((block + 1) % config.size("sliding_window_pattern"))


def _grouped(config: ModelConfig, routing: Routing) -> Routing:
    groups = config.size("n_group")
    return replace(routing, groups=(groups, config.size("topk_group", most=groups)))


def _deepseek_v2_routing(config: ModelConfig) -> Routing:
    if config.flag("norm_topk_prob"):
        raise Refused("its config sets norm_topk_prob, which DeepSeek's code and transformers' compute differently.")
    routing = Routing(config.choice("scoring_func", "softmax"), scale=config.number("routed_scaling_factor") or 1.0)
    is_greedy = config.choice("topk_method", "greedy", "group_limited_greedy") == "greedy"
    return routing if is_greedy else _grouped(config, routing)


def _deepseek_v3_routing(config: ModelConfig) -> Routing:
    config.choice("topk_method", "noaux_tc")
    scores, scale = config.choice("scoring_func", "sigmoid"), config.number("routed_scaling_factor") or 1.0
    return _grouped(config, Routing(scores, has_bias=True, scale=scale))


_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "use_sliding_window": True}
_WINDOW = {"sliding_window": 4096}
_QWEN = {**_WINDOW, "use_sliding_window": False, "max_window_layers": 28}
_QWEN2_VL = _Kind({**_QWEN, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}, _qwen_slides, True)
_QWEN3_VL = _Kind({"rope_theta": 5e5}, qk_norm=True)
_GEMMA = {**_WINDOW, "tie_word_embeddings": True, "query_pre_attn_scalar": 256}
_GEMMA2 = {**_GEMMA, "attn_logit_softcapping": 50.0}
_GEMMA3 = {**_GEMMA, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "_local_rope": True}
_PHI3 = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, "max_position_embeddings": 4096}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_GPT_OSS = {"sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5, "_default_rope": _YARN}
_V3_ROUTER = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
_DEEPSEEK_V3 = _Kind(_V3_ROUTER, is_latent=True, routing=_deepseek_v3_routing)

_KINDS = {
    "llama": _Kind(),
    "mistral": _Kind(_WINDOW, _always, True),
    "ministral": _Kind(_WINDOW, _always, True),
    "mixtral": _Kind({"rms_norm_eps": 1e-5, "rope_theta": 1e6}, _always, always_renormalises=True),
    "phi3": _Kind({**_PHI3, "_phi_rope": True}, _always),
    "qwen2": _Kind(_QWEN, _qwen_slides, True),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": _Kind(_QWEN, lambda config, block: block % 2 == 0 and not _qwen_slides(config, block), True),
    "qwen3": _Kind(_QWEN, _qwen_slides, True, qk_norm=True),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_moe": _Kind(_QWEN, _always, qk_norm=True),
    "gemma": _Kind({"tie_word_embeddings": True}, is_gemma=True),
    "gemma2": _Kind(_GEMMA2, _every_other, True, is_gemma=True, is_sandwich=True, has_soft_cap=True),
    "gemma3": _Kind(_GEMMA3, _all_but_every_nth, True, qk_norm=True, is_gemma=True, is_sandwich=True),
    "gpt_oss": _Kind(_GPT_OSS, _every_other, True, has_sinks=True, always_renormalises=True),
    "deepseek_v2": _Kind(is_latent=True, routing=_deepseek_v2_routing),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
}


@dataclass(frozen=True)
class Traits:
    """Has a whole model's sizes. `windows` and `ropes` have an entry for each block, and a window of 0 is none."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    eps: float
    scale: float  # of attention's scores
    soft_cap: float | None
    windows: tuple[int, ...]
    ropes: tuple[Rope, ...]
    is_tied: bool
    renormalises: bool  # a router's weights
    qk_norm: bool
    is_gemma: bool
    is_sandwich: bool
    has_sinks: bool
    routing: Routing
    latent: Latent | None  # with it, a model has one KV head: the latent values and the rotary ones

    @property
    def settings(self) -> str:
        """Returns what a library has compiled in, and no weight's shape shows. It is part of the packed format."""
        ropes = [own for rope in self.ropes for own in (rope.magnitude, rope.long_after)]
        numbers = self.heads, self.eps, self.scale, self.soft_cap, self.renormalises, self.is_gemma, *self.windows
        of_latent = (self.latent.rope, *astuple(self.routing)) if self.latent else ()
        return ",".join([*(f"{float(number or 0):.6g}" for number in (*numbers, *ropes)), *map(str, of_latent)])


def _layer_types(kind: _Kind, config: ModelConfig) -> list[str]:
    blocks = config.size("num_hidden_layers")
    if not kind.reads_layer_types or not (types := config.names("layer_types")):
        has_window = config.values.get("sliding_window") and config.flag("use_sliding_window")
        return [_SLIDING if has_window and kind.slides(config, block) else _FULL for block in range(blocks)]
    if len(types) < blocks or not set(types) <= {_FULL, _SLIDING}:
        raise config.wrong("layer_types", f"{_FULL} or {_SLIDING} for each of {blocks} blocks")
    return types[:blocks]


def _latent(config: ModelConfig) -> Latent:
    for key, only in (("kv_lora_rank", LATENT_DIM), ("qk_rope_head_dim", ROTARY_DIM)):
        if (size := config.size(key)) != only:
            raise Refused(f"its {key} is {size}, and latent attention takes only {only}.")
    if (q_rank := config.size("q_lora_rank", 0, least=0)) % ROTARY_DIM:
        raise Refused(f"its q_lora_rank is {q_rank}, and the step takes a multiple of {ROTARY_DIM}.")
    if config.flag("mlp_bias"):
        raise Refused("its config sets mlp_bias, and the step has no bias for its shared experts.")
    rope = "interleaved" if config.flag("rope_interleave", True) else "neox"
    return Latent(q_rank, config.size("qk_nope_head_dim"), config.size("v_head_dim"), rope)


def traits_of(architecture: str | None, config: ModelConfig) -> Traits:
    if config.values.get("index_topk"):
        raise Refused("an indexer chooses the keys that its attention sees (index_topk), and the step has none.")
    if not (kind := _KINDS.get(architecture or "")):
        raise Refused(f"its type is {architecture}, and the step covers {', '.join(_KINDS)}.")
    config = ModelConfig(config.path, {**_DEFAULTS, **kind.defaults, **config.values})
    if config.flag("_task_head"):
        raise Refused("it ends in a task head, and the step ends in a language model's.")
    for key in ("use_bidirectional_attention", "dual_chunk_attention_config"):
        if config.values.get(key):
            raise Refused(f"its config sets {key}, and the step has only causal attention.")
    if config.values.get("is_causal") is False:
        raise Refused("its config turns is_causal off, and the step has only causal attention.")
    hidden, heads, types = config.size("hidden_size"), config.size("num_attention_heads"), _layer_types(kind, config)
    latent = _latent(config) if kind.is_latent else None
    head_dim = KEY_DIM if latent else config.size("head_dim", hidden // heads)
    ropes = {own: rope_of(config, ROTARY_DIM if latent else head_dim, own) for own in dict.fromkeys(types)}
    scale = ((kind.is_sandwich and config.number("query_pre_attn_scalar")) or head_dim) ** -0.5
    return Traits(
        hidden=hidden,
        heads=heads,
        kv_heads=1 if latent else config.size("num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary=config.size("vocab_size"),
        eps=config.number("rms_norm_eps") or _DEFAULTS["rms_norm_eps"],
        scale=ropes[_FULL].score_factor * (latent.plain_dim + ROTARY_DIM) ** -0.5 if latent else scale,
        soft_cap=config.number("attn_logit_softcapping") if kind.has_soft_cap else None,
        windows=tuple(config.size("sliding_window") if own == _SLIDING else 0 for own in types),
        ropes=tuple(ropes[own] for own in types),
        is_tied=config.flag("tie_word_embeddings"),
        renormalises=kind.always_renormalises or config.flag("norm_topk_prob"),
        qk_norm=kind.qk_norm,
        is_gemma=kind.is_gemma,
        is_sandwich=kind.is_sandwich,
        has_sinks=kind.has_sinks,
        routing=kind.routing(config),
        latent=latent,
    )
