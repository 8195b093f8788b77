"""What a 4-bit B adds to a GEMM's Spec and Signature."""

from dataclasses import replace
from typing import Any

from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Spec

_TRAITS = ("group_size", "zero_b")
_DEFAULT_GROUP = 128


def traits(options: Options) -> dict[str, Any]:
    """Refuses what does not go with a 4-bit B, and what goes only with one."""
    dtype, layout = options.get("dtype", "bf16"), options.get("layout", "rcr")
    if dtype == "int4":
        raise Refused("only B can be int4. Give --b-dtype int4, with --dtype bf16 or fp16.", "dtype")
    if options.get("b_dtype") != "int4":
        for name in filter(options.get, _TRAITS):
            raise Refused(f"{OPTIONS[name].flag} describes a 4-bit weight. Add --b-dtype int4, or drop it.", name)
        return {}
    if dtype not in ("bf16", "fp16"):
        raise Refused(f"int4 weights go with --dtype bf16 or fp16, not {dtype}.", "dtype")
    if layout[1] != "c":
        raise Refused(f"a packed int4 B is K-major. Use --layout {layout[0]}c{layout[2]}.", "layout")
    if options.get("scale_b"):
        raise Refused("an int4 B has a scale for each --group-size of K. Drop --scale-b.", "scale_b")
    return {"group_size": options.get("group_size", _DEFAULT_GROUP), "zero_b": options.get("zero_b", False)}


def arguments(spec: Spec) -> list[Argument]:
    """Those of a packed B, or none. The words have three axes so that no checkpoint's own tensor passes for them."""
    if spec.b_dtype != "int4":
        return []
    n, groups = Extent("n"), Extent("k", group=spec.trait("group_size"))
    return [
        Argument("b", "weight", "int32", n, Extent("k", group=32), inner=Extent.fixed(4)),
        Argument("b_scale", "weight", spec.dtype, groups, n),
        *[Argument("b_zero", "weight", "int8", groups, n)] * spec.trait("zero_b", False),
    ]


def switches(spec: Spec) -> list[str]:
    """The members that it adds to the generated Spec."""
    found = [
        f"int kGroupSize = {spec.trait('group_size')}",
        f"bool kZeroB = {str(spec.trait('zero_b', False)).lower()}",
    ]
    return found if spec.b_dtype == "int4" else []


def formula(spec: Spec) -> str | None:
    return f"((b - {'b_zero' if spec.trait('zero_b') else 8}) * b_scale)" if spec.b_dtype == "int4" else None


def plain(spec: Spec) -> Spec:
    """The same GEMM on the dequantised weight."""
    return replace(spec, b_dtype=spec.dtype, traits=tuple(item for item in spec.traits if item[0] not in _TRAITS))
