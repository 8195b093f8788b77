"""Defines every error that cutgen raises, with the exit status that the command line gives it."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager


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
    """Returns a sentence that offers the likely spelling of `word`, or else all the known names."""
    names = list(known)
    close = difflib.get_close_matches(word[:80].lower(), names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."


def quoted(value: object) -> str:
    """Returns a user's value in a short, printable form."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}..."


@contextmanager
def os_errors(doing: str = "", fix: str = "", kind: type[CutgenError] = MachineLacks) -> Iterator[None]:
    """Turns an operating-system error into one that names the file, and that has an exit status.

    `doing` completes "cannot", as in "write to out/". Without it, the message names the file that the system does.
    """
    try:
        yield
    except OSError as error:
        if isinstance(error, BrokenPipeError):
            raise
        doing = doing or (f"use {error.filename}" if error.filename else "go on")
        if error.errno == errno.ENAMETOOLONG:
            kind, fix = Refused, "Use a shorter name."
        raise kind(f"cannot {doing}: {error.strerror or error}. {fix}".rstrip()) from error


def writing_to(path: object, fix: str) -> AbstractContextManager[None]:
    return os_errors(f"write to {path}", fix)


def reading(path: object, fix: str = "") -> AbstractContextManager[None]:
    return os_errors(f"read {path}", fix, Refused)
