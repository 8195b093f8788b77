"""Stores compiled kernels as `kernels-v1/<source key>/<toolchain id>/`. The folder can move between machines."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from cutgen.core.errors import Refused, writing_to
from cutgen.core.files import Folder, digest
from cutgen.jit.artifact import Artifact

_OWN_CHIP = "passed-on-own-chip"
_FIX = "Free some space, or set CUTGEN_CACHE to a folder that you can write."


def default_root() -> Path:
    if chosen := os.environ.get("CUTGEN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "cutgen"


def _intact(folders: list[Path]) -> Iterator[Artifact]:
    """Yields the entries that open, so that a damaged one is a miss."""
    for folder in folders:
        with suppress(Refused):
            yield Artifact.open(folder)


@dataclass(frozen=True)
class Cache:
    root: Path

    @property
    def _kernels(self) -> Path:
        return self.root / "kernels-v1"

    def find(self, key: str, toolchain_id: str | None) -> Artifact | None:
        """Returns a source's entry for a toolchain, or for any toolchain if none is named."""
        return next(_intact(sorted(self._kernels.glob(f"{key}/{toolchain_id or '[0-9a-f]*'}"))), None)

    def entries(self, key: str = "*") -> list[Artifact]:
        return list(_intact(sorted(self._kernels.glob(f"{key}/[0-9a-f]*"))))

    @contextmanager
    def _locked(self, key: str) -> Iterator[Path]:
        """Locks a source's folder, and removes the debris of any killed build, whose lock the system has released."""
        from filelock import FileLock

        with writing_to(self.root, _FIX):
            self._kernels.mkdir(parents=True, exist_ok=True)
            with FileLock(self._kernels / f"{key}.lock"):
                folder = self._kernels / key
                for debris in folder.glob(".*"):
                    shutil.rmtree(debris, ignore_errors=True)
                folder.mkdir(exist_ok=True)
                yield folder

    def find_or_make(
        self, key: str, toolchain_id: str, make: Callable[[Path, Path], Artifact]
    ) -> tuple[Artifact, bool]:
        """Returns the entry and whether it was already there. `make` gets a scratch folder and a path for its log."""
        if entry := self.find(key, toolchain_id):
            return entry, True
        with self._locked(key) as folder:
            if entry := self.find(key, toolchain_id):  # another process built it while this one waited
                return entry, True
            with TemporaryDirectory(prefix=".build-", dir=folder, ignore_cleanup_errors=True) as scratch:
                made = make(Path(scratch), folder / f"failed-{toolchain_id}.log")
            shutil.rmtree(folder / toolchain_id, ignore_errors=True)
            Folder(folder / toolchain_id, fix=_FIX).write(made.stored_files())
            return replace(made, folder=folder / toolchain_id), False

    def _entry(self, artifact: Artifact) -> Path:
        return self._kernels / artifact.key / artifact.toolchain["id"]

    def _pass_mark(self, artifact: Artifact, card: str) -> Path:
        tried = digest(repr((card, artifact.recipe.launch, artifact.recipe.problem)).encode())[:16]
        return self._entry(artifact) / f"passed-{tried}"

    def has_passed(self, artifact: Artifact, card: str) -> bool:
        """Returns whether the entry has passed on this model of card, with the same launch choices and size."""
        return self._pass_mark(artifact, card).exists()

    def record_pass(self, artifact: Artifact, card: str) -> None:
        with suppress(OSError):  # a read-only cache only costs another verification
            self._pass_mark(artifact, card).touch()

    def own_chip_card(self, artifact: Artifact) -> str | None:
        """Returns the card on which the entry last passed, among those of the chip that it was built for."""
        with suppress(OSError):
            return (self._entry(artifact) / _OWN_CHIP).read_text(encoding="utf-8", errors="replace") or None
        return None

    def record_own_chip(self, artifact: Artifact, card: str) -> None:
        with suppress(OSError):
            (self._entry(artifact) / _OWN_CHIP).write_text(card, encoding="utf-8")

    def clear(self) -> int:
        """Removes cutgen's entries and nothing else, waiting for any that is being built. Returns how many."""
        count = len(self.entries())
        for folder in self._kernels.glob("*/"):
            if re.fullmatch(r"[0-9a-f]{24}", folder.name):
                with self._locked(folder.name):
                    shutil.rmtree(folder)
        return count
