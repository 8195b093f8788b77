"""Builds a kernel from its folder, with whatever the user has changed there. Needs no GPU."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cutgen.core.documents import check_format, decoding
from cutgen.core.errors import Refused, reading
from cutgen.core.files import Folder
from cutgen.core.spec import Recipe
from cutgen.families import checking, family
from cutgen.families.launching import relaunched
from cutgen.families.pipeline import Builder, Built, name_of
from cutgen.families.sources import options_in
from cutgen.jit import headers
from cutgen.jit.artifact import CUBIN, FORMAT_WITH_ABI, MANIFEST, PLANNER, SOURCE
from cutgen.jit.compiler import MAIN_ENTRY
from cutgen.jit.render import INCLUDE, Source

_REQUIRED = (MAIN_ENTRY, "cutgen_describe", "cutgen_make_plan")  # what cutgen calls in a kernel


@dataclass(frozen=True)
class Remembered:
    """What a folder's source does not say: the kernel's name, its launch choices and its size."""

    name: str
    recipe: Recipe

    @classmethod
    def in_manifest(cls, folder: Path) -> "Remembered | None":
        path = folder / MANIFEST
        if not path.is_file():
            return None
        with reading(path), decoding(path, "Delete it, and build again."):
            manifest = json.loads(path.read_bytes())
            check_format(folder, manifest["format"], FORMAT_WITH_ABI)
            return cls(str(manifest["name"]), Recipe.from_json(manifest))

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Returns a recipe with those of the remembered choices that still suit it."""
        kind, old = family(recipe.spec.family), self.recipe
        if old.spec.family != recipe.spec.family or kind.signature(old.spec) != kind.signature(recipe.spec):
            return recipe
        launch = old.launch if old.config == recipe.config else recipe.launch
        return Recipe(replace(recipe.spec, constant_b=old.spec.constant_b), recipe.config, launch, old.problem)


def _arguments(text: str) -> list[str]:
    """Returns the words of the struct through which a kernel gets its arguments."""
    struct = re.search(r"struct\s+cutgen_arguments\s*\{(.*?)\}", text, re.DOTALL)
    return re.findall(r"\w+", re.sub(r"//[^\n]*|/\*.*?\*/", "", struct[1], flags=re.DOTALL)) if struct else []


def _check_interface(path: Path, text: str, generated: str) -> None:
    """Refuses a source that cutgen could not call, or would call with the wrong arguments."""
    for name in _REQUIRED:
        if not re.search(rf"\b{name}\b", text):
            raise Refused(f"{path} has no {name}, which cutgen calls. Restore it; `cutgen gen` writes the original.")
    if _arguments(text) != _arguments(generated):
        fields = ", ".join(word for word in _arguments(generated) if word not in ("int64_t", "cutgen_tensor"))
        raise Refused(
            f"{path}: its `Made by` command describes a kernel whose cutgen_arguments has {fields}, and this one "
            "differs. Make them agree. To add an input, generate a kernel that has it, and edit that."
        )


@dataclass(frozen=True)
class SourceFolder:
    """Holds a folder's source and headers as they stood when it was read, and the recipe that judges them."""

    path: Path
    name: str
    recipe: Recipe
    source: Source

    @classmethod
    def read(cls, folder: Path, remembered: Remembered | None = None) -> "SourceFolder":
        """Reads a folder. The Spec and the Config are those of the `Made by` command at the top of its source."""
        path = folder / SOURCE
        if not path.is_file():
            fix = f"Name its folder, {folder.parent}." if folder.is_file() else "`cutgen gen -o FOLDER` writes one."
            raise Refused(f"{folder} is not a folder with a {SOURCE}. {fix}")
        text = headers.read_text(path)
        try:
            recipe = checking.check(options_in(text)).accepted()
        except Refused as error:
            raise Refused(f"{path}: its `Made by` command says what the kernel must compute, and {error}") from None
        if remembered := remembered or Remembered.in_manifest(folder):
            recipe = remembered.applied_to(recipe)
        generated = family(recipe.spec.family).source(recipe)
        _check_interface(path, text, generated.text)
        Folder(folder, MANIFEST, "Then build again.").check((MANIFEST, CUBIN, PLANNER))
        own = headers.in_folder(folder, SOURCE, text, INCLUDE)
        originals = {SOURCE: generated.text} | {name: headers.installed(name, INCLUDE) for name in own}
        texts = {SOURCE: text, **own}  # whose line ends git may have changed
        edited = tuple(name for name, content in texts.items() if content.replace("\r\n", "\n") != originals[name])
        source = replace(generated, text=text, headers=own, edited=edited, folder=folder)
        return cls(folder, name_of(recipe, remembered.name if remembered else None), recipe, source)

    def with_options(self, options: Mapping[str, object]) -> "SourceFolder":
        """Returns the same source with other launch choices, or another size to verify and time."""
        supports = family(self.recipe.spec.family).supports(self.recipe)
        fix = f"and a folder is built as it stands. Change the code in {self.path / SOURCE}, and its `Made by` command."
        return replace(self, recipe=relaunched(self.recipe, supports, options, True, fix))

    def build(self, builder: Builder) -> Built:
        """Compiles through the cache, and puts the result beside the source."""
        supports = family(self.recipe.spec.family).supports(self.recipe)
        built = builder.build_source(self.recipe, self.name, self.source, supports)
        self._check_unchanged({SOURCE: self.source.text, **self.source.headers})
        return replace(built, artifact=built.artifact.save(self.path))

    def _check_unchanged(self, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            with suppress(Refused):
                if headers.read_text(self.path / name) == text:
                    continue
            raise Refused(f"{self.path / name} changed while it was being compiled. Build again.")
