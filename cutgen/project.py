"""cutgen.toml: default options, named kernels, and the compilers to use."""

import codecs
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutgen.errors import Refused, quoted, suggest
from cutgen.options import OPTIONS, parse_options
from cutgen.pipeline import check_name

FILE_NAME = "cutgen.toml"
FORMAT = 1


@dataclass(frozen=True)
class Project:
    """Options are kept as they were written, so that a later `auto` can undo a default."""

    path: Path | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, dict[str, Any]] = field(default_factory=dict)
    toolchain: dict[str, str] = field(default_factory=dict)

    def options(self, name: str | None, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Flags win over the named kernel's table, which wins over the defaults."""
        if name is not None and name not in self.kernels:
            where = (
                f"{self.path} has no kernel {quoted(name)}"
                if self.path
                else f"no {FILE_NAME} here defines {quoted(name)}"
            )
            raise Refused(
                f"{where}. {suggest(name, self.kernels) if self.kernels else f'Add a [kernels.{name}] table.'}"
            )
        merged: dict[str, Any] = {}
        for layer in (self.defaults, self.kernels[name] if name else {}, flags):
            if "epilogue" in layer or "activation" in layer:  # two ways to say one thing
                merged = {key: value for key, value in merged.items() if key not in ("epilogue", "activation")}
            merged |= layer
        return merged

    def folder(self, name: str) -> Path:
        """A named kernel's folder is beside the file, and any other's is under the working folder."""
        root = self.path.parent if self.path and name in self.kernels else Path()
        return root / "generated" / name


def find_project(chosen: Path | None = None) -> Project:
    """The file given, or the nearest one in the working folder or above it."""
    if chosen:
        return read_project(chosen)
    for depth, folder in enumerate((Path.cwd(), *Path.cwd().parents)):
        if (folder / FILE_NAME).is_file():
            return read_project(Path(*[".."] * depth, FILE_NAME))
    return Project()


def _decode(content: bytes) -> str:
    """Reads what Windows editors save too. Keys and values are ASCII, so a legacy encoding shows only in comments."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def _table(path: Path, title: str, table: object, known: Collection[str] | None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise Refused(f"{path}: {title} must be a table, with its keys on the lines below it.")
    if known is None:
        return table
    found: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in known:
            misplaced = key in OPTIONS and "kernels" in known
            fix = "Put it under [defaults] or [kernels.NAME]." if misplaced else suggest(key, known)
            raise Refused(f"{path}: {title} has an unknown key, {quoted(written)}. {fix}")
        if key in found:
            raise Refused(f"{path}: {title} sets {key} twice. Keep one.")
        found[key] = value
    return found


def _options(path: Path, title: str, table: object) -> dict[str, Any]:
    options = _table(path, title, table, OPTIONS)
    try:
        parse_options(options)
    except Refused as error:
        raise Refused(f"{path}: in {title}, {str(error).removeprefix('--')}") from None
    return options


def read_project(path: Path) -> Project:
    try:
        document = tomllib.loads(_decode(path.read_bytes()))
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Refused(
            f'{path} is not valid TOML: {error}. Text needs plain quotes, as in tile = "128x256x64".'
        ) from None
    if (version := document.get("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise Refused(f"{path} has format {quoted(version)}, and this cutgen reads {FORMAT}. Upgrade cutgen.")
    document = _table(path, "the top level", document, ("format", "defaults", "kernels", "toolchain"))
    kernels = {}
    for name, table in _table(path, "[kernels]", document.get("kernels", {}), None).items():
        try:
            check_name(name)
        except Refused as error:
            raise Refused(f"{path}: {error}") from None
        kernels[name] = _options(path, f"[kernels.{name}]", table)
    toolchain = {
        key: str(path.parent.absolute() / Path(str(value)).expanduser() if "/" in str(value) else value)
        for key, value in _table(path, "[toolchain]", document.get("toolchain", {}), ("nvcc", "ccbin")).items()
    }
    return Project(path, _options(path, "[defaults]", document.get("defaults", {})), kernels, toolchain)
