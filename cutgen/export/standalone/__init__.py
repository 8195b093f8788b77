"""Writes one kernel as a project that builds without cutgen. Needs neither nvcc nor a GPU."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from cutgen.core.documents import read_stored, write_stored
from cutgen.core.files import Folder, digest, sealed_json
from cutgen.core.spec import Recipe
from cutgen.core.version import __version__
from cutgen.export import c
from cutgen.export.names import function_name_from
from cutgen.families import family
from cutgen.families.edited import Remembered
from cutgen.jit import headers
from cutgen.jit.artifact import CUBIN, SOURCE, Artifact
from cutgen.jit.compiler import HOST_PLANNER_FLAGS, MAIN_ENTRY, NVCC_PLANNER_FLAGS, entry_points
from cutgen.jit.render import INCLUDE, Source, render

INDEX, SCRIPT, LAUNCH = "standalone.json", "build.sh", "launch.cpp"
FORMAT = 1
_KIND = "standalone"
# Makes nvcc build a planner as plain C++. g++ 12 mistakes `call.m < 0` for a template's bracket, and warns.
_ON_HOST = (
    *("-x=c++", *HOST_PLANNER_FLAGS, "--no-device-link", "-cudart=none", "-cudadevrt=none"),
    "-Xcompiler=-Wno-missing-template-keyword",
)
_QUIET = "-diag-suppress=177,186"  # constants that a kernel leaves unused, and comparisons with one that is zero
_ENTRY = re.compile(r"__global__\b[^;{]*?\b(cutgen_\w+)\(")


def _compilations(source: Source, function: str) -> dict[str, tuple[str, str]]:
    """Returns each file that launch.cpp embeds, by its kind, with the flags that make it as `cutgen build` does."""
    on_device = *source.flags, _QUIET
    flags = {
        "cubin": (*on_device, "-cubin"),
        **({"ptx": (*on_device, "-ptx")} if source.keeps_ptx else {}),
        "planner": (*(on_device if source.planner_needs_nvcc else _ON_HOST), *NVCC_PLANNER_FLAGS),
    }
    return {kind: (f"{function}_embedded.{kind}", shlex.join(own)) for kind, own in flags.items()}


@dataclass(frozen=True)
class Project:
    name: str
    recipe: Recipe
    entries: list[str]  # the kernel's entry points, the main one first

    @classmethod
    def of(cls, recipe: Recipe, name: str) -> "Project":
        names = set(_ENTRY.findall(family(recipe.spec.family).source(recipe).text))
        return cls(name, recipe, [MAIN_ENTRY, *sorted(names - {MAIN_ENTRY})])

    @property
    def function(self) -> str:
        return function_name_from(self.name)

    @property
    def header(self) -> str:
        return f"{self.function}.h"

    def host_files(self) -> dict[str, bytes]:
        """Returns the files that build, launch, check and time the kernel."""
        from cutgen.export.standalone.check_data import FORMAT as DATA_FORMAT
        from cutgen.export.standalone.check_data import check_data
        from cutgen.gpu.bench import ROUNDS, WARM_UP

        recipe, function, kind = self.recipe, self.function, family(self.recipe.spec.family)
        spec, problem = recipe.spec, recipe.problem or kind.default_problem(recipe)
        compilations = _compilations(kind.source(recipe), function)
        promises = c.promises(spec, spec.constant_b and recipe.launch.pdl, ", ".join(kind.signature(spec).constants))
        operation = c.call_context(spec, {}, problem.to_json()) | {
            "name": function,
            "symbol": function,
            "notes": [f"For {recipe.config.arch}.", *promises],
            "routes": [c.route_context(recipe.config.arch, {"Rows": [(1, 0, recipe.launch, spec.constant_b)]})],
        }
        embedded = {part: file for part, (file, _) in compilations.items()}
        # The toolkit is not known yet, so the driver alone judges whether it can load the cubin.
        kernel = {"index": 0, "name": function, "cuda_major": 0, "files": embedded, "entries": self.entries}
        context = {
            "name": function,
            "NAME": function.upper(),
            "version": __version__,
            "step": None,
            "operations": [operation],
            "kernels": [kernel],
            "compilations": compilations.values(),
            "data_format": DATA_FORMAT,
            "rounds": ROUNDS,
            "warm_up": WARM_UP,
        }
        templates = {self.header: "header.h"} | {name: name for name in (LAUNCH, "main.cpp", "CMakeLists.txt", SCRIPT)}
        files = {path: render(f"standalone/{own}.j2", context).encode() for path, own in templates.items()}
        return files | {"check.bin": check_data(spec, problem)}

    def describe(self, hashes: dict[str, str]) -> dict[str, Any]:
        return {"name": self.name, **self.recipe.to_json(), "entries": self.entries, "files": hashes}

    def files(self) -> dict[str, bytes]:
        """Returns every file of the project, by its path."""
        files = self.host_files()
        roots = {SOURCE: family(self.recipe.spec.family).source(self.recipe).text, LAUNCH: files[LAUNCH].decode()}
        reached = headers.walk(roots, lambda path: headers.installed(path, INCLUDE))
        files |= {path: text.encode() for path, text in sorted(reached)}
        hashes = {path: digest(content) for path, content in files.items()}
        return files | {INDEX: sealed_json({"kind": _KIND, "format": FORMAT, **self.describe(hashes)})}


def destination(folder: Path) -> Folder:
    return Folder(folder, INDEX)


def _stored(folder: Path) -> tuple[Project, dict[str, str]] | None:
    """Returns the project in a folder, and the hashes of its files as cutgen wrote them."""

    def parse(data: dict[str, Any]) -> tuple[Project, dict[str, str]]:
        name, entries = msgspec.convert(data["name"], str), msgspec.convert(data["entries"], list[str])
        return Project(name, Recipe.from_json(data), entries), msgspec.convert(data["files"], dict[str, str])

    return read_stored(folder / INDEX, _KIND, FORMAT, parse) if (folder / INDEX).is_file() else None


def remembered(folder: Path) -> Remembered | None:
    stored = _stored(folder)
    return Remembered(stored[0].name, stored[0].recipe) if stored else None


def refresh(artifact: Artifact) -> list[Path]:
    """Makes a project's host files suit the kernel that was built in it. Returns those that an edit holds back."""
    folder = artifact.folder
    if not (stored := _stored(folder)):
        return []
    (before, hashes), project = stored, Project(artifact.name, artifact.recipe, entry_points(artifact.files[CUBIN]))
    if project == before and all((folder / path).exists() for path in hashes):
        return []
    changed, held_back = {}, []
    for path, content in project.host_files().items():
        if not (folder / path).exists() or digest((folder / path).read_bytes()) == hashes.get(path):
            changed[path] = content
        elif digest(content) != hashes.get(path):
            held_back.append(folder / path)
    destination(folder).write(changed)
    hashes |= {path: digest(content) for path, content in changed.items()}
    write_stored(folder / INDEX, _KIND, FORMAT, project.describe(hashes))
    return held_back
