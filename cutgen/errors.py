"""Every error that cutgen raises, with the exit status that the command line gives it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class CutgenError(Exception):
    exit_status = 1


class KernelFailed(CutgenError):
    """A kernel did not compile, faulted, hung or gave a wrong result."""


class CompileFailed(KernelFailed):
    """The compiler rejected a kernel."""


class WrongResult(KernelFailed):
    """A kernel ran, and its output was wrong."""


class KernelHung(KernelFailed):
    """A kernel did not finish in time."""


class Refused(CutgenError, ValueError):
    """The request cannot be honoured. `option` names the kernel option at fault, where one is."""

    exit_status = 2

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class MachineLacks(CutgenError):
    """The request is sound, but this machine has no compiler, GPU, memory or disk for it."""

    exit_status = 3


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence offering the likely spelling of `word`, or else all the known ones."""
    names = list(known)
    close = difflib.get_close_matches(word[:80].lower(), names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."


def quoted(value: object) -> str:
    """A user's value, short and printable."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}..."


@contextmanager
def writing_to(folder: Path, fix: str) -> Iterator[None]:
    """Turns a full or read-only disk into an error that says where, and what to do."""
    try:
        yield
    except OSError as error:
        raise MachineLacks(f"cannot write to {folder}: {error.strerror or error}. {fix}") from error
