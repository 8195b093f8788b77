"""Finds the headers that a source includes. Those in a kernel's own folder come before cutgen's."""

import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from cutgen.core.errors import Refused, reading

FOLDER = "include"  # in a kernel's folder, and first on its include path
_SUFFIXES = (".h", ".hpp", ".cuh", ".inl", ".inc")
_INCLUDE = re.compile(r'^[ \t\ufeff]*#[ \t]*include[ \t]*([<"])([^>"\n\0]+)[>"]', re.MULTILINE)


def is_inside(name: str) -> bool:
    """Returns whether a path, joined to a folder, stays in it."""
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def read_text(path: Path) -> str:
    """Returns text that encodes to the file's very bytes, line ends included."""
    with reading(path):
        try:
            return path.read_bytes().decode()
        except UnicodeDecodeError:
            raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def walk(texts: dict[str, str], read: Callable[[str], str | None]) -> Iterator[tuple[str, str]]:
    """Yields the given files and all that they include, by their paths in a kernel's folder.

    `read` returns the file at such a path, or None if there is none, as for a system header.
    """
    pending, seen = list(texts.items()), set(texts)
    while pending:
        name, text = pending.pop()
        yield name, text
        for mark, included in _INCLUDE.findall(text):
            places = [posixpath.dirname(name), FOLDER] if mark == '"' else [FOLDER]
            for path in (posixpath.normpath(posixpath.join(place, included)) for place in places):
                if path in seen:
                    break
                if (content := read(path)) is not None:
                    seen.add(path)
                    pending.append((path, content))
                    break


def installed(path: str, root: Path) -> str | None:
    """Returns cutgen's own form of the header at a path in a kernel's folder. `root` holds cutgen's headers."""
    header = root / path.removeprefix(f"{FOLDER}/")
    return read_text(header) if path.startswith(f"{FOLDER}/cutgen/") and header.is_file() else None


def in_folder(folder: Path, name: str, text: str, root: Path) -> dict[str, str]:
    """Returns the headers in a folder that compiling its source, `name`, may read.

    CUTLASS's includes are not followed, so every header in include/ counts, except cutgen's that nothing includes.
    """

    def read(path: str) -> str | None:
        if not (folder / path).is_file():
            return installed(path, root)
        if not is_inside(path):
            raise Refused(
                f"{folder / name} includes {path}, which is outside its folder. Copy it into {folder / FOLDER}."
            )
        return read_text(folder / path)

    with reading(folder):
        paths = (path.relative_to(folder) for path in sorted((folder / FOLDER).rglob("*")) if path.is_file())
        others = [str(path) for path in paths if path.suffix in _SUFFIXES and path.parts[1] != "cutgen"]
        reached = walk({name: text} | {path: read_text(folder / path) for path in others}, read)
        return {path: content for path, content in sorted(reached) if path != name and (folder / path).is_file()}
