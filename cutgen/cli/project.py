"""This module reads cutgen.toml, which holds default options, named kernels and sweeps, and the compilers to use."""

import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutgen.core.errors import Refused, quoted, reading, suggest
from cutgen.core.options import OPTIONS, parse_lists, parse_options
from cutgen.core.text import decode
from cutgen.families.pipeline import check_name

FILE_NAME = "cutgen.toml"
FORMAT = 1


@dataclass(frozen=True)
class Project:
    """A project keeps options as they were written, so that a later `auto` can undo a default."""

    path: Path | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, dict[str, Any]] = field(default_factory=dict)
    toolchain: dict[str, str] = field(default_factory=dict)
    sweeps: dict[str, dict[str, Any]] = field(default_factory=dict)

    def options(self, name: str | None, flags: Mapping[str, Any], section: str = "kernels") -> dict[str, Any]:
        """Merges a kernel's or a sweep's options. Flags override its table, which overrides the defaults."""
        tables, what = (self.sweeps, "sweep") if section == "sweeps" else (self.kernels, "kernel")
        if name is not None and name not in tables:
            where = f"{self.path} has no {what}" if self.path else f"no {FILE_NAME} here defines"
            fix = suggest(name, tables) if tables else f"Add a [{section}.{name}] table."
            raise Refused(f"{where} {quoted(name)}. {fix}")
        merged: dict[str, Any] = {}
        for layer in (self.defaults, tables[name] if name else {}, flags):
            if "epilogue" in layer or "activation" in layer:  # two ways to say one thing
                merged = {key: value for key, value in merged.items() if key not in ("epilogue", "activation")}
            merged |= layer
        return merged

    def names_kernel(self, target: str) -> bool:
        """Says whether a target names a kernel rather than a folder. A bare word that is neither is refused."""
        if self.kernels and target not in self.kernels and "/" not in target and not os.path.lexists(target):
            fix = suggest(target, self.kernels)
            raise Refused(f"{quoted(target)} is neither a folder nor a kernel in {self.path}. {fix}")
        return target in self.kernels

    def folder(self, name: str) -> Path:
        """Returns the output folder: beside cutgen.toml for its own entries, and else under the working folder."""
        root = self.path.parent if self.path and name in self.kernels | self.sweeps else Path()
        return root / "generated" / name


def find_project(chosen: Path | None = None) -> Project:
    """Reads the given file, or else the nearest cutgen.toml in the working folder or above it."""
    if chosen:
        return read_project(chosen)
    for depth, folder in enumerate((Path.cwd(), *Path.cwd().parents)):
        if (folder / FILE_NAME).is_file():
            return read_project(Path(*[".."] * depth, FILE_NAME))
    return Project()


def _table(path: Path, title: str, table: object, known: Collection[str] | None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise Refused(f"{path}: {title} must be a table, with its keys on the lines below it.")
    if known is None:
        return table
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in known:
            misplaced = key in OPTIONS and "kernels" in known
            fix = "Put it under [defaults] or [kernels.NAME]." if misplaced else suggest(key, known)
            raise Refused(f"{path}: {title} has an unknown key, {quoted(written)}. {fix}")
        if key in values:
            raise Refused(f"{path}: {title} sets {key} twice. Keep one.")
        values[key] = value
    return values


def _options(path: Path, title: str, table: object) -> dict[str, Any]:
    options = _table(path, title, table, OPTIONS)
    try:
        listed = [name for name in options if title.startswith("[sweeps") and OPTIONS[name].part != "spec"]
        parse_lists({name: options[name] for name in listed})
        parse_options({name: value for name, value in options.items() if name not in listed})
    except Refused as error:
        raise Refused(f"{path}: in {title}, {str(error).removeprefix('--')}") from None
    return options


def _named(path: Path, section: str, tables: object) -> dict[str, dict[str, Any]]:
    entries = {}
    for name, table in _table(path, f"[{section}]", tables, None).items():
        try:
            check_name(name)
        except Refused as error:
            raise Refused(f"{path}: {error}") from None
        entries[name] = _options(path, f"[{section}.{name}]", table)
    return entries


def read_project(path: Path) -> Project:
    with reading(path):
        text = decode(path.read_bytes())
    try:
        document = tomllib.loads(text)
        str(document)  # which fails, as parsing does for a decimal one, on a hexadecimal number of thousands of digits
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        fix = 'Text needs plain quotes, as in tile = "128x256x64".'
        raise Refused(f"{path} is not valid TOML: {error}. {fix}") from None
    except ValueError:
        raise Refused(f"{path} has a number with thousands of digits. Shorten it.") from None
    if (version := document.get("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise Refused(f"{path} has format {quoted(version)}, and this cutgen reads {FORMAT}. Upgrade cutgen.")
    document = _table(path, "the top level", document, ("format", "defaults", "kernels", "sweeps", "toolchain"))
    kernels, sweeps = (_named(path, section, document.get(section, {})) for section in ("kernels", "sweeps"))
    toolchain = {
        key: str(path.parent.absolute() / Path(str(value)).expanduser() if "/" in str(value) else value)
        for key, value in _table(path, "[toolchain]", document.get("toolchain", {}), ("nvcc", "ccbin")).items()
    }
    return Project(path, _options(path, "[defaults]", document.get("defaults", {})), kernels, toolchain, sweeps)
