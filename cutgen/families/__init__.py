"""The kinds of kernel. A family is a module with the functions of `base.Family`."""

from cutgen.errors import Refused
from cutgen.families import gemm
from cutgen.families.base import Family

FAMILIES: dict[str, Family] = {"gemm": gemm}


def family(name: str) -> Family:
    if name not in FAMILIES:
        raise Refused(f"cutgen has no {name} kernels yet. --family is one of: {', '.join(FAMILIES)}.", "family")
    return FAMILIES[name]
