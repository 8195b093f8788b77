"""Makes the baselines that no family has. The GPU worker imports these functions, so they cannot live in a command."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from types import ModuleType
from typing import Any

import cutgen
from cutgen.core.spec import Problem, Spec
from cutgen.families import family
from cutgen.families.attention.baseline import flex
from cutgen.families.baselines import Baseline, Tensors, once_for_each
from cutgen.families.gemm.baseline import dense_weight
from cutgen.families.gemm.form import Form
from cutgen.families.grouped.baseline import matrices_of
from cutgen.families.grouped.weights import first_product
from cutgen.families.shared_memory import round_up
from cutgen.gpu.bench import Baselines, Timer
from cutgen.gpu.device import get_device, synchronize
from cutgen.int4.weight import MIDDLE, from_words

_AUTOTUNED = "max-autotune-no-cudagraphs"
_INT4PACK_TILES = 8
_HUMMING_SCHEMES: dict[str, dict[str, object]] = {
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "group_size": 16, "scale_2_type": "tensor"},
}
_HUMMING_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # so that any of its tiles fits
_DEEP_GEMM_SCALE_ROWS = 4  # it loads each column of A's scales by TMA, so in whole 16-byte vectors


def _peer(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise cutgen.MachineLacks(f"this peer is not installed (pip install {package}).") from None


def _approximate_tanh(torch: ModuleType) -> Any:
    """Returns an operator that Inductor lowers to tanh.approx, which PyTorch has no public way to ask for."""
    from torch._inductor import lowering, virtualized

    operator = torch.library.custom_op(
        "cutgen_benchmarks::tanh", lambda x: torch.tanh(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    operator.register_vmap(lambda _, axes, x: (operator(x), axes[0]))

    def instruction(x: Any) -> Any:
        return virtualized.ops.inline_asm_elementwise(x, asm="tanh.approx.f32 $0, $1;")

    overload = torch.ops.cutgen_benchmarks.tanh.default
    lowering.register_lowering(overload)(lambda x: lowering.make_pointwise(instruction)(x))
    return overload


def tuned_flex(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns FlexAttention at its best: autotuned, and with the same approximate tanh."""
    forms = {"tanh_approx": _approximate_tanh(torch)}
    return {"FlexAttention, autotuned, approximate tanh": flex(spec, torch, _AUTOTUNED, forms)}


def int4pack(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns PyTorch's kernel. Its weight is (value - 8) * scale + offset, with the even k in the high nibble."""

    def pack(t: Tensors) -> tuple[Any, int, Any]:
        values, scales = from_words(t["b"], t["a"].shape[-1]), t["b_scale"]
        offsets = (MIDDLE - t["b_zero"]) * scales if "b_zero" in t else torch.zeros_like(scales)
        words = torch._convert_weight_to_int4pack((values[:, ::2] << 4 | values[:, 1::2]).contiguous(), _INT4PACK_TILES)
        return words, Form.of(spec).group_size, torch.stack([scales, offsets], -1)

    packed = once_for_each("b", pack)
    return {"int4pack": lambda t: torch._weight_int4pack_mm(t["a"], *packed(t))}


def tanh_gelu(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns the baselines of a bias and GELU's tanh form, which is the only form that cuBLASLt fuses."""
    return family(spec.family).baselines(cutgen.check(bias=True, activation="gelu_tanh").accepted().spec, torch)


def deep_gemm(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns DeepGEMM with dependent launch, and with the scales already in the layouts that it reads."""
    library = _peer("deep_gemm", "sgl-deep-gemm")
    library.set_pdl(True)

    def by_columns(t: Tensors) -> Any:
        rows, blocks = t["a_scale"].shape
        padded = torch.zeros(blocks, round_up(rows, _DEEP_GEMM_SCALE_ROWS), device="cuda")
        return padded.mT[:rows].copy_(t["a_scale"])

    a_scale, b_scale = once_for_each("a_scale", by_columns), once_for_each("b", lambda t: t["b_scale"].mT.contiguous())

    def product(compiled: str) -> Baseline:
        return lambda t: library.fp8_gemm_nt(
            (t["a"], a_scale(t)), (t["b"].mT, b_scale(t)), t["out"], compiled_dims=compiled
        )

    return {"DeepGEMM": product(""), "DeepGEMM, compiled for N and K": product("nk")}


def _humming_layers(spec: Spec, matrices: Baseline) -> Baseline:
    """Returns a layer for each copy of the weight. Humming quantises the same values again, and packs them its way."""
    layer_type = _peer("humming.layer", "humming-kernels").HummingLayer
    scheme = _HUMMING_SCHEMES.get(spec.b_dtype) or {"dtype": "int4", "group_size": Form.of(spec).group_size}
    first: list[Any] = []

    def pack(t: Tensors) -> Any:
        if not first:
            weight = matrices(t).mT.contiguous()
            *experts, n, k = weight.shape
            sizes = {"num_experts": experts[0] if experts else None, **_HUMMING_PADDING}
            first.append(layer_type(n, k, weight_config=dict(scheme), torch_dtype=weight.dtype, **sizes).cuda())
            first[0].load_from_unquantized(weight)
            first[0].transform()
        return copy.deepcopy(first[0])

    return once_for_each("b", pack)


def _humming_call(layers: Baseline, kind: str, routes: Callable[[Tensors, int], Tensors]) -> Baseline:
    """Returns the kernel that Humming's own rules pick. `routes` gives its indices, for a tile of so many rows."""
    pick = _peer("humming.tune", "humming-kernels").get_heuristics_config

    def prepare(t: Tensors) -> Tensors:
        tuning = pick(layers(t).humming_config, len(t["a"]), gemm_type=kind)
        own = routes(t, tuning["block_shape"][0])
        return {"tuning_config": tuning, "compute_config": {"gemm_type": kind}, **own}

    settings = once_for_each("a", prepare)
    return lambda t: layers(t)(t["a"], t["out"], **settings(t))


def humming(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    return {"Humming": _humming_call(_humming_layers(spec, partial(dense_weight, spec)), "dense", lambda *_: {})}


def humming_experts(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns both of Humming's forms of a sorted product. Their indices are made beforehand, and are not timed."""
    layers = _humming_layers(spec, partial(matrices_of, first_product(spec)))

    def grouped(t: Tensors, _: int) -> Tensors:
        return {"expert_layout": torch.nn.functional.pad(t["offsets"].long(), (1, 0))}

    def indexed(t: Tensors, tile: int) -> Tensors:
        """Returns each expert's rows, padded to whole tiles with an index past the end."""
        rows, ends = len(t["a"]), t["offsets"].tolist()
        tiles = [
            (expert, [row if row < end else rows for row in range(first, first + tile)])
            for expert, (begin, end) in enumerate(pairwise([0, *ends]))
            for first in range(begin, end, tile)
        ]
        experts, ids = (torch.tensor(part, dtype=torch.int32, device="cuda") for part in zip(*tiles, strict=True))
        return {"sorted_ids": ids.flatten(), "expert_ids": experts, "num_tokens_padded": ids.new_tensor(ids.numel())}

    return {
        "Humming, grouped": _humming_call(layers, "grouped_contiguous", grouped),
        "Humming, indexed": _humming_call(layers, "indexed", indexed),
    }


def kernel_names(ordinal: int, spec: Spec, problem: Problem, forms: Baselines | None, name: str) -> dict[str, Any]:
    """Returns the names of one baseline's kernels, without their template arguments."""
    import torch

    with (device := get_device(ordinal)).current(), Timer(device, spec, problem) as timer:
        replay = timer.baselines(forms)[name]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            replay()
            synchronize()
    kernels = (event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return {"names": sorted({kernel.partition("<")[0] for kernel in kernels})}
