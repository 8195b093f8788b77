"""An Artifact is a relocatable folder with a kernel's source, cubin, launch planner and manifest."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from cutgen.core.documents import check_format, decoding
from cutgen.core.errors import Refused, reading
from cutgen.core.files import Folder, digest, is_edited, sealed_json
from cutgen.core.spec import Recipe

FORMAT = 1
FORMAT_WITH_TRAITS = 2  # which a release that knows only the first must refuse, and not misread
FORMAT_WITH_ABI = 3  # for any kernel whose planner is past its first interface
SOURCE, CUBIN, PLANNER, MANIFEST = "kernel.cu", "kernel.cubin", "planner.so", "manifest.json"
PTX = "kernel.ptx"  # only for chips before Hopper
_IMPLIED = (("mma", None), ("abi", 1))  # the values of a Report that a manifest leaves out
BUILD_AGAIN = "Move it away, and run `cutgen build` again."


@dataclass(frozen=True)
class Report:
    """Records what the compiler made of a kernel. `tma` and `wgmma` are None where no disassembler was found.

    `mma` is the tensor-core instruction in the SASS of a kernel without wgmma.
    """

    registers: int
    spill_bytes: int
    smem_bytes: int
    stages: int
    threads: int
    tma: bool | None
    wgmma: bool | None
    ptxas_warnings: list[str]
    compile_seconds: float
    mma: str | None = None
    abi: int = 1  # the version of the planner's interface

    @property
    def takes_promise(self) -> bool:
        """Returns whether --constant-b is chosen at each launch. In the first version it is compiled in."""
        return self.abi > 1


@dataclass(frozen=True)
class Artifact:
    folder: Path
    name: str
    recipe: Recipe
    supports: dict[str, list[Any]]  # the values that each Launch choice may take
    key: str
    toolchain: dict[str, str]
    report: Report
    files: Mapping[str, bytes] = field(repr=False)  # read once, so that what was checked is what runs

    @classmethod
    def open(cls, folder: Path) -> "Artifact":
        """Reads a folder, and refuses it unless every file is the one that was built."""
        with reading(folder), decoding(folder / MANIFEST, BUILD_AGAIN):
            manifest = json.loads(_read(folder, MANIFEST))
            check_format(folder, manifest["format"], FORMAT_WITH_ABI)
            names = [SOURCE, CUBIN, PLANNER, PTX] if PTX in manifest["sha256"] else [SOURCE, CUBIN, PLANNER]
            files = {name: _read(folder, name) for name in names}
            changed = [name for name, content in files.items() if digest(content) != manifest["sha256"][name]]
            if is_edited(manifest) or changed:
                name = MANIFEST if is_edited(manifest) else changed[0]
                raise Refused(f"{folder / name} has changed since it was built. {BUILD_AGAIN}")
            return cls(
                folder,
                msgspec.convert(manifest["name"], str),
                Recipe.from_json(manifest),
                msgspec.convert(manifest["supports"], dict[str, list[Any]]),
                msgspec.convert(manifest["key"], str),
                msgspec.convert(manifest["toolchain"], dict[str, str]),
                msgspec.convert(manifest["report"], Report),
                files,
            )

    def manifest(self) -> dict[str, Any]:
        is_plain = self.recipe.spec.family == "gemm" and not self.recipe.spec.traits
        return {
            "format": FORMAT_WITH_ABI if self.report.abi > 1 else FORMAT if is_plain else FORMAT_WITH_TRAITS,
            "name": self.name,
            **self.recipe.to_json(),
            "supports": self.supports,
            "key": self.key,
            "toolchain": self.toolchain,
            "report": {name: value for name, value in asdict(self.report).items() if (name, value) not in _IMPLIED},
            "sha256": {name: digest(content) for name, content in self.files.items()},
        }

    def stored_files(self) -> dict[str, bytes]:
        return {**self.files, MANIFEST: sealed_json(self.manifest())}

    def save(self, folder: Path) -> "Artifact":
        Folder(folder, MANIFEST).write(self.stored_files())
        return replace(self, folder=folder)


def _read(folder: Path, name: str) -> bytes:
    if not (folder / name).exists():
        raise Refused(f"{folder} is not a built kernel: it has no {name}. `cutgen build` makes one.")
    return (folder / name).read_bytes()


def check_destination(folder: Path) -> None:
    """Refuses, before anything is compiled, a folder in which writing a kernel would destroy someone's work."""
    Folder(folder, MANIFEST).check((SOURCE, MANIFEST, CUBIN, PLANNER))
