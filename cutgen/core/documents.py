"""Reads versioned JSON files with a clear refusal, and writes them with a checksum."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from cutgen.core.errors import Refused, quoted, reading
from cutgen.core.files import Folder, sealed_json

T = TypeVar("T")


@contextmanager
def decoding(path: Path, fix: str = "Delete it, and repeat the command that made it.") -> Iterator[None]:
    """Blames a stored file for whatever goes wrong while its values are taken apart."""
    try:
        yield
    except Refused:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"nothing is known of {error}" if isinstance(error, KeyError) else str(error)
        raise Refused(f"{path} is damaged ({cause[:200]}). {fix}") from None


def check_format(path: Path, version: object, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise Refused(f"{path} has format {quoted(version)}, from a newer cutgen. Upgrade cutgen.")


def read_stored(path: Path, kind: str, newest: int, parse: Callable[[dict[str, Any]], T]) -> T:
    """Reads a file of any format up to `newest`. `kind` is the file's own `kind` key."""
    with reading(path, "`cutgen sweep` and `cutgen tune` write it."), decoding(path):
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("kind") != kind:
            raise Refused(f"{path} is not a cutgen {kind} file.")
        check_format(path, document["format"], newest)
        return parse(document)


def write_stored(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    Folder(path.parent).write({path.name: sealed_json({"kind": kind, "format": version, **content})})
