"""Writes a Library as an installable package of PyTorch operators. The modules in shipped/ are copied into it."""

import sysconfig
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path

from cutgen.core.dtypes import DTYPES
from cutgen.core.version import __version__
from cutgen.export import c
from cutgen.export.library import Library, Operation
from cutgen.export.shipped import schema
from cutgen.export.shipped.convention import Convention, Parameter
from cutgen.export.shipped.decoder import Sizes
from cutgen.jit.render import render
from cutgen.jit.toolchain import Program
from cutgen.models.step import Step

# Found by path, since some need torch. Each of the last three takes the place of its stand-in in shipped/.
_ROOT = Path(__file__).parents[1]
_SHARED = (_ROOT / "core" / "shapes.py", _ROOT / "core" / "signature.py", _ROOT / "models" / "probes.py")
_SHIPPED = {path.name: path for path in (*sorted(_ROOT.glob("export/shipped/*.py")), *_SHARED)}


def schema_of(operation: Operation) -> schema.Operation:
    spec, arguments = operation.spec, operation.signature.arguments
    typed = tuple(replace(argument, dtype=DTYPES[argument.dtype].array_name) for argument in arguments)
    own = replace(operation.signature, arguments=typed)
    return schema.Operation(operation.name, spec.epilogue, spec.gating, operation.size, operation.is_plain, own)


def sizes_of(step: Step) -> Sizes:
    own = {name: value for name, value in vars(step.dimensions).items() if name in Sizes._fields}
    own |= {name: DTYPES[own[name]].array_name for name in ("dtype", "kv_dtype")}
    return Sizes(**own, tp=step.model.tp, weight_count=len(step.weights))


def _written(value: object) -> str:
    """Returns the Python expression for an Argument or an Extent, without the fields that have their defaults."""
    if not is_dataclass(value):
        return repr(value)
    changed = ((f, own) for f in fields(value) if (own := getattr(value, f.name)) != f.default)
    parts = (_written(own) if f.default is MISSING else f"{f.name}={_written(own)}" for f, own in changed)
    return f"_{type(value).__name__}({', '.join(parts)})"


def _described(own: Parameter) -> str:
    return f"{own.name}: {own.argument.dtype}, {own.extents}{', updated in place' if own.argument.updated else ''}."


def _declared(own: Parameter) -> str:
    """Returns a parameter of an operation's Python function, with its type and any default."""
    argument = own.argument
    if argument.unread_if_zero or (argument.role == "output" and not argument.updated):
        return f"{own.name}: _Tensor | None = None"
    default = "" if argument.default is None else f" = {argument.default}"
    return f"{own.name}: {'float | ' * argument.is_scalar}_Tensor{default}"


def _call(operation: Operation) -> dict[str, object]:
    """Returns the template's context for an operation's Python function."""
    convention, (*_, typed) = Convention(operation.signature), schema_of(operation)
    given, fresh, count = convention.given, convention.fresh, len(operation.signature.positional)
    sizes = {name: operation.tuned_sizes.get(name, default) for name, default in operation.signature.keywords}
    keywords = list(map(_declared, given[count:]))
    keywords += [f"{name}: int" + ("" if default is None else f" = {default}") for name, default in sizes.items()]
    names = {own.argument.name: own.name for own in given}
    x, weight = names.get("a", "a"), names.get("b", "b")
    constants = ", ".join(names[name] for name in operation.signature.constants)
    return {
        "parameters": [*map(_declared, given[:count]), "*", *keywords, *map(_declared, fresh)],
        "returns": "_Tensor" if len(fresh) == 1 else f"tuple[{', '.join(['_Tensor'] * len(fresh))}]",
        "outputs": [own.name for own in fresh],
        "arguments": [*names.values(), *sizes],
        "formula": operation.formula.replace("a @ b", f"{x} @ b" if weight == "b" else f"{x} @ {weight}.T"),
        "notes": [
            *c.notes_on(operation, constants),
            *map(_described, given),
            *(f"Returns {_described(own)}" for own in convention.fresh),
        ],
        "signature": list(map(_written, typed.arguments)),
    }


def files(library: Library, host: Program) -> dict[str, bytes]:
    name = library.name
    context = {
        "name": name,
        "version": __version__,
        "platform": sysconfig.get_platform().replace("-", "_"),
        "operations": list(map(schema_of, library.operations)),
        "step": library.step and sizes_of(library.step)._asdict(),
        "calls": list(map(_call, library.operations)),
    }
    return {
        **{f"{name}/{file}": path.read_bytes() for file, path in _SHIPPED.items()},
        f"{name}/__init__.py": render("export/init.py.j2", context).encode(),
        f"{name}/py.typed": b"",
        f"{name}/lib{name}.so": c.files(library, host)[f"lib/lib{name}.so"],
        "pyproject.toml": render("export/pyproject.toml.j2", context).encode(),
    }
