"""Puts an export's files in a folder, with evidence.json as their index."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cutgen.core.documents import read_stored
from cutgen.core.errors import Refused
from cutgen.core.files import Folder, digest, sealed_json
from cutgen.core.version import __version__

EVIDENCE = "evidence.json"
FORMAT = 1


def evidence_file(name: str, target: str, document: Mapping[str, Any]) -> bytes:
    heading = {"kind": "evidence", "format": FORMAT, "name": name, "to": target, "cutgen": __version__}
    return sealed_json({**heading, **document})


def check(folder: Path, name: str, target: str) -> None:
    """Refuses, before any work, a folder that holds something else."""
    Folder(folder).check([EVIDENCE])
    if (folder / EVIDENCE).exists():
        held = read_stored(folder / EVIDENCE, "evidence", FORMAT, lambda data: (data["name"], data["to"]))
        if held != (name, target):
            raise Refused(f"{folder} holds another export, {held[0]} for {held[1]}. Choose another folder with -o.")


def write(folder: Path, name: str, target: str, files: Mapping[str, bytes], document: Mapping[str, Any]) -> None:
    index = evidence_file(name, target, {**document, "files": {path: digest(own) for path, own in files.items()}})
    Folder(folder, EVIDENCE).write({**files, EVIDENCE: index})
