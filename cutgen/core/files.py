"""Writes files under one rule: replace only what cutgen wrote and nobody has edited.

A file shows that it is such by a checksum of its own, or by its hash in the index of its folder.
"""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from cutgen.core.errors import Refused, writing_to

CPP_COMMENT, XML_COMMENT = "// {}", "<!-- {} -->"
_SEAL = "Checksum of the text above: "


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(text: str, comment: str = CPP_COMMENT) -> str:
    """Ends the text with its checksum, so that a later run can tell it from an edited copy."""
    return f"{text}\n{comment.format(_SEAL + digest(text.encode())[:16])}\n"


def is_sealed(text: str) -> bool:
    body = text.removesuffix("\n").rpartition("\n")[0]
    return text in (seal(body, CPP_COMMENT), seal(body, XML_COMMENT))


def _checksum(document: Mapping[str, Any]) -> str:
    return digest(json.dumps({key: value for key, value in document.items() if key != "checksum"}).encode())[:16]


def sealed_json(document: Mapping[str, Any]) -> bytes:
    """Returns a document with a checksum of its values, which a change of layout leaves valid."""
    return (json.dumps({**document, "checksum": _checksum(document)}, indent=1) + "\n").encode()


def is_edited(document: Mapping[str, Any]) -> bool:
    """Returns whether a document differs from its checksum. The first release stored none."""
    return bool("checksum" in document and document["checksum"] != _checksum(document))


def _own_document(path: Path) -> dict[str, Any] | None:
    """Reads a JSON file if it is cutgen's and unedited. Its `kind` is its name, but a manifest has none."""
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(path.read_bytes()), dict) and not is_edited(document):
            is_manifest = path.stem == "manifest" and {"supports", "sha256"} <= document.keys()
            return document if is_manifest or document.get("kind") == path.stem else None
    return None


def _check(path: Path, new: bytes, listed_digest: str | None, marker: str, fix: str) -> None:
    """Refuses to replace a file unless nothing is lost: the new content begins with it, or it is cutgen's own."""
    if not path.exists():
        return
    if not path.is_file():
        raise Refused(f"{path} is not a plain file, so it is left alone. {fix}")
    if listed_digest and _file_digest(path) == listed_digest:
        return
    if new.startswith(old := path.read_bytes()):
        return
    text = old.decode(errors="replace").replace("\r\n", "\n")  # git on Windows changes line ends
    if not (_own_document(path) if path.suffix == ".json" else is_sealed(text) and marker in text):
        raise Refused(f"{path} was edited, or is not cutgen's, so it is left alone. Move it. {fix}")


def _replace(path: Path, content: bytes) -> None:
    """Renames a finished file into place, so a reader sees all of it, and a program that has the old one runs on."""
    target = path.resolve()  # a link stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.parent / f".draft-{uuid.uuid4().hex}"
    try:
        draft.write_bytes(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class File:
    """Writes one sealed file that the user named. `marker` is text that tells it from cutgen's other files."""

    path: Path
    marker: str
    flag: str = "-o"

    @property
    def _fix(self) -> str:
        return f"Choose another file with {self.flag}."

    def check(self, text: str = "") -> None:
        with writing_to(self.path, self._fix):
            _check(self.path, text.encode(), None, self.marker, self._fix)

    def write(self, text: str) -> None:
        self.check(text)
        with writing_to(self.path, self._fix):
            _replace(self.path, text.encode())


@dataclass(frozen=True)
class Folder:
    """Writes files into a folder. `index` names the JSON file there that lists their hashes."""

    path: Path
    index: str | None = None
    fix: str = "Choose another folder with -o."

    def _listed(self) -> dict[str, str]:
        """Returns the hashes in the index, of the files that lie inside the folder.

        A manifest also hashes a source that the user edited. That one gets an empty hash, so it is never replaced.
        """
        index, root = self.path / (self.index or ""), self.path.resolve()
        document = (_own_document(index) if index.is_file() else None) or {}
        hashes = document.get("files", document.get("sha256"))
        edited = document["edited"] if isinstance(document.get("edited"), list) else []
        listed = hashes if isinstance(hashes, dict) else {}
        inside = (name for name in listed if "\0" not in name and root in (root / name).resolve().parents)
        return {name: "" if name in edited else listed[name] for name in inside}

    def check(self, files: Iterable[str] | Mapping[str, bytes]) -> None:
        """Refuses unless these files may be written. Before the work that makes them, give only their names."""
        with writing_to(self.path, self.fix):
            if self.path.exists() and not self.path.is_dir():
                raise Refused(f"{self.path} is a file, and a folder is needed. {self.fix}")
            listed = self._listed()
            for name in files:
                new = files[name] if isinstance(files, Mapping) else b""
                _check(self.path / name, new, listed.get(name), "", self.fix)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Writes all the files, or refuses with none written. A new index also retires the files of the old one."""
        self.check(files)
        with writing_to(self.path, self.fix):
            if not self.path.exists() and self._create(files):
                return
            retired = {name: own for name, own in self._listed().items() if self.index in files and name not in files}
            for name in sorted(files, key=lambda name: name == self.index):
                if not (self.path / name).is_file() or (self.path / name).read_bytes() != files[name]:
                    _replace(self.path / name, files[name])
            self._delete(retired)

    @contextmanager
    def streaming(self, names: Sequence[str], document: Mapping[str, Any]) -> Iterator[list[BinaryIO]]:
        """Yields open files, for content too large for memory. They take their names once all are whole.

        The index is then `document` with their hashes. It is removed first, so that it never vouches for a mixture.
        """
        assert self.index
        self.check([*names, self.index])
        drafts, is_new = [self.path / f".draft-{uuid.uuid4().hex}" for _ in names], not self.path.exists()
        try:
            with writing_to(self.path, self.fix):
                self.path.mkdir(parents=True, exist_ok=True)
                with ExitStack() as stack:
                    yield [stack.enter_context(draft.open("wb")) for draft in drafts]
                hashes = dict(zip(names, map(_file_digest, drafts), strict=True))
                retired = {name: own for name, own in self._listed().items() if name not in names}
                (self.path / self.index).unlink(missing_ok=True)
                for name, draft in zip(names, drafts, strict=True):
                    draft.replace(self.path / name)
                _replace(self.path / self.index, sealed_json({**document, "files": hashes}))
                self._delete(retired)
        finally:
            with suppress(OSError):
                for draft in drafts:
                    draft.unlink(missing_ok=True)
                if is_new:
                    self.path.rmdir()  # which fails unless it is empty

    def remove(self) -> None:
        """Deletes the index and all that it lists, unless one of them was edited. Other files keep the folder there."""
        with suppress(Refused, OSError):
            if self.index and (listed := self._listed()):
                self.check(listed.keys())
                (self.path / self.index).unlink()
                self._delete(listed)

    def _create(self, files: Mapping[str, bytes]) -> bool:
        """Makes the folder appear with all its files at once. Returns False if another process made it first."""
        draft = self.path.parent / f".draft-{uuid.uuid4().hex}"
        try:
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
            with suppress(OSError):
                draft.rename(self.path)
            return not draft.exists()
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _delete(self, listed: Mapping[str, str]) -> None:
        for name, own in listed.items():
            if (path := self.path / name).is_file() and _file_digest(path) == own:
                path.unlink()
                with suppress(OSError):
                    path.parent.rmdir()
