"""What only some mainloops can do."""

from typing import NamedTuple

from cutgen.core.spec import Spec
from cutgen.families.base import Assessment
from cutgen.families.gemm import scales


class Feature(NamedTuple):
    what: str
    option: str


# A mainloop lists those that it has in its FEATURES.
FEATURES = {
    "block scales": Feature("1x128 or 128x128 scales", "scale_a"),
    "mixed fp8": Feature("two FP8 types in one product", "b_dtype"),
    "quantised output": Feature("an 8-bit output", "out_dtype"),
    "amax": Feature("--amax", "amax"),
    "store": Feature("--store", "store"),
    "norm": Feature("a norm", "norm"),
}


def needed_by(spec: Spec) -> list[str]:
    needs = {
        "block scales": any(scales.in_blocks(spec)),
        "mixed fp8": spec.dtype in scales.FP8 and spec.b_dtype != spec.dtype,
        "quantised output": spec.trait("scale_out"),
        **{name: spec.trait(name) for name in ("amax", "store", "norm")},
    }
    return [name for name, needed in needs.items() if needed]


def lacking(mainloop: object, spec: Spec) -> list[str]:
    return [name for name in needed_by(spec) if name not in getattr(mainloop, "FEATURES", ())]


def check(found: Assessment, mainloop: object, spec: Spec) -> None:
    for name in lacking(mainloop, spec):
        what, option = FEATURES[name]
        message = f"this mainloop cannot have {what}. Use the cute one on sm_90a, with operands other than fp32."
        found.require(False, name.replace(" ", "-"), message, "mainloop", option)
