"""Keeps every finished measurement of a run in SQLite, so that a run that was stopped repeats nothing."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec

from cutgen.core.documents import decoding
from cutgen.core.errors import MachineLacks, Refused

FILE_NAME = "journal.sqlite"
FORMAT = 1
_APPLICATION = int.from_bytes(b"cutg")
_START_AFRESH = "Move it away to start afresh."

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_TIMING = {
    "seconds": Annotated[list[_Positive], msgspec.Meta(min_length=1)],
    "baselines": dict[str, _Positive],
    "why_no_baseline": str | None,
    "bytes": int,
}
# What a row must hold, by its stage. The stored names of the first pass and of re-timing are "heat" and "final".
_FIELDS: dict[str, dict[str, Any]] = {
    "heat": {"seconds": _Positive},
    "final": _TIMING,
    "comparison": _TIMING,
    "chain": {"seconds": _TIMING["seconds"]},
    "verification": {"card": str},
    "bits": {"bits": str},
    "ceilings": {"bytes_per_second": _Positive, "flops_16bit": _Positive},
    "failure": {"failure": str, "message": str},  # in any stage
}
_SCHEMAS = {stage: msgspec.defstruct(stage, fields.items()) for stage, fields in _FIELDS.items()}


class Journal(AbstractContextManager["Journal"]):
    """Stores results by stage and subject, under a `setting` that names the card and the toolchain."""

    def __init__(self, path: Path, setting: object) -> None:
        self._path, self._setting = path, _text(setting)
        with self._explained():
            self._database = sqlite3.connect(path, timeout=0, isolation_level=None)
        with ExitStack() as on_failure, self._explained():
            on_failure.push(self)
            self._prepare()
            on_failure.pop_all()

    def _prepare(self) -> None:
        run = self._database.execute
        # The lock keeps a second run out of the folder, and spares the log the shared memory that NFS lacks.
        run("PRAGMA locking_mode = EXCLUSIVE")
        run("BEGIN EXCLUSIVE")
        application, version = (run(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version"))
        if not run("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            run(f"PRAGMA application_id = {_APPLICATION}")
            run(f"PRAGMA user_version = {FORMAT}")
            run("CREATE TABLE results (setting, stage, subject, result, PRIMARY KEY (setting, stage, subject))")
        elif application != _APPLICATION:
            raise Refused(f"{self._path} is not cutgen's, so it is left alone. Choose another folder with -o.")
        elif version != FORMAT:
            raise Refused(f"{self._path} has format {version}, from a newer cutgen. Upgrade cutgen.")
        run("COMMIT")
        run("PRAGMA journal_mode = WAL")
        run("PRAGMA synchronous = NORMAL")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise Refused(f"another run is using {self._path}. Wait for it, or choose another -o.") from None
            if error.sqlite_errorname.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
                raise Refused(f"{self._path} is damaged ({error}). {_START_AFRESH}") from None
            raise MachineLacks(f"cannot write to {self._path}: {error}. Free some space, and run this again.") from None

    def get(self, stage: str, subject: object) -> dict[str, Any] | None:
        query = "SELECT result FROM results WHERE setting = ? AND stage = ? AND subject = ?"
        with self._explained():
            row = self._database.execute(query, (self._setting, stage, _text(subject))).fetchone()
        if not row:
            return None
        with decoding(self._path, _START_AFRESH):
            result: dict[str, Any] = json.loads(row[0])
            msgspec.convert(result, _SCHEMAS["failure" if "failure" in result else stage])
        return result

    def put(self, stage: str, subject: object, result: dict[str, Any]) -> None:
        with self._explained():
            row = self._setting, stage, _text(subject), json.dumps(result)
            self._database.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", row)

    def __exit__(self, *_: object) -> None:
        self._database.close()


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
