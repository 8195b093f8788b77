"""The families of kernel. Each package in this folder is one, and holds its `Family` under its name in capitals."""

import pkgutil
from importlib import import_module

from cutgen.core.errors import Refused, quoted, suggest
from cutgen.core.options import OPTIONS, Options, declare
from cutgen.families.interface import Family

FAMILIES: dict[str, Family] = {
    module.name: getattr(import_module(f"{__name__}.{module.name}"), module.name.upper())
    for module in pkgutil.iter_modules(__path__)
    if module.ispkg
}
for _kind in FAMILIES.values():
    declare(_kind.OPTIONS)


def family(name: str) -> Family:
    if name not in FAMILIES:
        raise Refused(f"--family cannot be {quoted(name)}. {suggest(name, FAMILIES)}", "family")
    return FAMILIES[name]


def _takes(kind: Family, name: str) -> bool:
    return name in ("family", "arch") or name in kind.TAKES or OPTIONS[name] in kind.OPTIONS


def family_for(options: Options, name: str | None = None) -> Family:
    """Returns the family that parsed options ask for, or the one named. Refuses an option that it would ignore."""
    name = name or options.get("family", "gemm")
    kind = family(name)
    for option, value in options.items():
        if not _takes(kind, option) and not (value is False and OPTIONS[option].metavar is None):
            others = " or ".join(other for other in FAMILIES if _takes(FAMILIES[other], option))
            fix = f"Drop it, or use --family {others}." if others else "Drop it."
            raise Refused(f"--family {name} does not take {OPTIONS[option].flag}. {fix}", option)
    return kind
