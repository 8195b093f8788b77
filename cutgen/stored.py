"""Versioned JSON files: read with a clear refusal, and replaced whole or not at all."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from cutgen.artifact import write_files
from cutgen.errors import Refused, writing_to

T = TypeVar("T")


def read_stored(path: Path, kind: str, newest: int, parse: Callable[[dict[str, Any]], T]) -> T:
    """`kind` is the file's own `kind` key, and names the command that writes it."""
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("kind") != kind:
            raise Refused(f"{path} is not a cutgen {kind} file.")
        if document["format"] != newest:
            raise Refused(f"{path} has format {document['format']}, from a newer cutgen. Upgrade cutgen.")
        return parse(document)
    except Refused:
        raise
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}. `cutgen sweep` and `cutgen tune` write it.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Refused(f"{path} is damaged ({error!r}). Delete it, and repeat the command that made it.") from None


def write_stored(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    text = json.dumps({"kind": kind, "format": version, **content}, indent=1) + "\n"
    with writing_to(path.parent, "Free some space, and run this again."):
        write_files(path.parent, {path.name: text.encode()})
