"""Lists the element types. Layouts depend only on their width, so there are more here than kernels have."""

import re
from dataclasses import dataclass

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, quoted, suggest
from cutgen.core.spellings import word_of


@dataclass(frozen=True)
class Element:
    name: str
    bits: int
    cpp: str

    def __str__(self) -> str:
        return self.name


_CPP = {
    "bf16": "cute::bfloat16_t",
    "fp16": "cute::half_t",
    "tf32": "cute::tfloat32_t",
    "fp32": "float",
    "e4m3": "cute::float_e4m3_t",
    "e5m2": "cute::float_e5m2_t",
    "int4": "cute::int4b_t",
}
_INTEGERS = [Element(f"{sign}int{bits}", bits, f"{sign}int{bits}_t") for sign in ("", "u") for bits in (8, 16, 32, 64)]

ELEMENTS = {
    element.name: element
    for element in (
        *(Element(name, DTYPES[name].bits, cpp) for name, cpp in _CPP.items()),
        *_INTEGERS,
        Element("fp64", 64, "double"),
        Element("uint128", 128, "cute::uint128_t"),
    )
}
_SPELLINGS = {
    **{alias: ELEMENTS[name] for name in _CPP for alias in DTYPES[name].aliases},
    **{element.cpp.removeprefix("cute::"): element for element in ELEMENTS.values()},
    **dict.fromkeys(("float64", "f64"), ELEMENTS["fp64"]),
    "float4": ELEMENTS["uint128"],
    **ELEMENTS,
}


def find_element(name: object) -> Element | None:
    return _SPELLINGS.get(re.sub(r"^(torch\.|numpy\.|np\.|cupy\.|cute::|cutlass::)", "", word_of(name)))


def element(name: object) -> Element:
    if known := find_element(name):
        return known
    raise Refused(f"there is no element type {quoted(name)}. {suggest(str(name), ELEMENTS)}")
