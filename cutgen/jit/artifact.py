"""An Artifact is a relocatable folder with a kernel's source, cubin, launch planner and manifest."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from cutgen.core.documents import check_format, decoding
from cutgen.core.errors import Refused, reading, writing_to
from cutgen.core.files import Folder, digest, is_edited, sealed_json
from cutgen.core.spec import Recipe
from cutgen.jit import headers
from cutgen.jit.render import INCLUDE
from cutgen.jit.render import SOURCE as SOURCE

FORMAT = 1
FORMAT_WITH_TRAITS = 2  # which a release that knows only the first must refuse, and not misread
FORMAT_WITH_ABI = 3  # for any kernel whose planner is past its first interface
CUBIN, PLANNER, MANIFEST = "kernel.cubin", "planner.so", "manifest.json"
PTX = "kernel.ptx"  # only for chips before Hopper
COMPILED = CUBIN, PLANNER, PTX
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
    edited: tuple[str, ...] = ()  # those of its source and headers that are not as cutgen writes them

    @classmethod
    def open(cls, folder: Path) -> "Artifact":
        """Reads a folder, and refuses it unless every file is the one that was built."""
        with reading(folder), decoding(folder / MANIFEST, BUILD_AGAIN):
            manifest = json.loads(_read(folder, MANIFEST))
            check_format(folder, manifest["format"], FORMAT_WITH_ABI)
            names = [SOURCE, CUBIN, PLANNER, PTX] if PTX in manifest["sha256"] else [SOURCE, CUBIN, PLANNER]
            if is_edited(manifest):
                raise Refused(f"{folder / MANIFEST} has changed since it was built. {BUILD_AGAIN}")
            hashes = {name: manifest["sha256"][name] for name in names} | manifest.get("headers", {})
            if not all(map(headers.is_inside, hashes)):
                raise ValueError("it lists a header outside its folder")
            files = {name: _read(folder, name) for name in hashes}
            changed = [name for name, content in files.items() if digest(content) != hashes[name]]
            if not changed and manifest["format"] >= FORMAT_WITH_ABI and (folder / headers.FOLDER).is_dir():
                changed = sorted(headers.in_folder(folder, SOURCE, files[SOURCE].decode(), INCLUDE) - files.keys())
            if changed:
                fix = BUILD_AGAIN if changed[0] in COMPILED else _build_as_it_stands(folder)
                raise Refused(f"{folder / changed[0]} has changed since it was built. {fix}")
            return cls(
                folder,
                msgspec.convert(manifest["name"], str),
                Recipe.from_json(manifest),
                msgspec.convert(manifest["supports"], dict[str, list[Any]]),
                msgspec.convert(manifest["key"], str),
                msgspec.convert(manifest["toolchain"], dict[str, str]),
                msgspec.convert(manifest["report"], Report),
                files,
                msgspec.convert(manifest.get("edited", ()), tuple[str, ...]),
            )

    def manifest(self) -> dict[str, Any]:
        is_plain = self.recipe.spec.family == "gemm" and not self.recipe.spec.traits
        hashes = {name: digest(content) for name, content in self.files.items()}
        # A writer may retire what `sha256` lists, so the user's headers are kept out of it.
        own = {name: hashes.pop(name) for name in self.files if name not in (SOURCE, *COMPILED)}
        return {
            "format": FORMAT_WITH_ABI if self.report.abi > 1 else FORMAT if is_plain else FORMAT_WITH_TRAITS,
            "name": self.name,
            **self.recipe.to_json(),
            "supports": self.supports,
            "key": self.key,
            "toolchain": self.toolchain,
            "report": {name: value for name, value in asdict(self.report).items() if (name, value) not in _IMPLIED},
            "sha256": hashes,
            **({"headers": own} if own else {}),
            **({"edited": list(self.edited)} if self.edited else {}),
        }

    def stored_files(self) -> dict[str, bytes]:
        return {**self.files, MANIFEST: sealed_json(self.manifest())}

    def save(self, folder: Path) -> "Artifact":
        Folder(folder, MANIFEST).write(self.stored_files())
        return replace(self, folder=folder)


def _build_as_it_stands(folder: Path) -> str:
    path = str(folder) if folder.parent != Path() else f"./{folder}"  # a bare word may be a name in cutgen.toml
    return f"`cutgen build {shlex.quote(path)}` compiles the folder as it stands."


def _read(folder: Path, name: str) -> bytes:
    if not (folder / name).exists():
        fix = _build_as_it_stands(folder) if (folder / SOURCE).exists() else "`cutgen build` makes one."
        raise Refused(f"{folder} is not a built kernel: it has no {name}. {fix}")
    return (folder / name).read_bytes()


def check_destination(folder: Path, names: Sequence[str] = (SOURCE, MANIFEST, CUBIN, PLANNER)) -> None:
    """Refuses, before anything is compiled, a folder in which writing a kernel would destroy someone's work."""
    with writing_to(folder, "Choose another folder with -o."):
        has_source = (folder / SOURCE).is_file()
        if has_source and (folder / headers.FOLDER / "cutgen").is_dir():
            raise Refused(
                f"{folder} has its own headers, so it is left alone. {_build_as_it_stands(folder)} "
                "For a new kernel, choose another folder with -o."
            )
    fix = "Choose another folder with -o." + (f" {_build_as_it_stands(folder)}" if has_source else "")
    Folder(folder, MANIFEST, fix).check(names)
