"""Every finished measurement of a run, in SQLite, so that a run that was stopped repeats nothing."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from cutgen.errors import MachineLacks, Refused

FILE_NAME = "journal.sqlite"
FORMAT = 1
_APPLICATION = int.from_bytes(b"cutg")


class Journal:
    """A result is found only under the same `setting`, which names the card and the toolchain."""

    def __init__(self, path: Path, setting: object) -> None:
        self._path, self._setting = path, _text(setting)
        with self._explained():
            self._database = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            with self._explained():
                self._prepare()
        except BaseException:
            self._database.close()
            raise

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
                raise Refused(f"{self._path} is damaged ({error}). Move it away to start afresh.") from None
            raise MachineLacks(f"cannot write to {self._path}: {error}. Free some space, and run this again.") from None

    def get(self, stage: str, subject: object) -> dict[str, Any] | None:
        query = "SELECT result FROM results WHERE setting = ? AND stage = ? AND subject = ?"
        with self._explained():
            row = self._database.execute(query, (self._setting, stage, _text(subject))).fetchone()
        return json.loads(row[0]) if row else None

    def put(self, stage: str, subject: object, result: dict[str, Any]) -> None:
        with self._explained():
            row = self._setting, stage, _text(subject), json.dumps(result)
            self._database.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", row)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
