"""Commands replace only what cutgen wrote, and a file that they cannot use gives one line and an exit status."""

import copy
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import cutgen
from cutgen.core.errors import Refused
from cutgen.core.files import Folder, digest, sealed_json
from tests.simulation import SimulatedExecutor

SWEEP = ("sweep", "--shape", "16x256x2048", "--top", "2", "-o", "out")
DAMAGE = (None, "x", -1, 1.5, [], [[]], {})


@pytest.mark.parametrize("name", ["kernel.cu", "kernel.cubin", "planner.so", "manifest.json"])
def test_a_build_leaves_someone_elses_file_alone(cli, name):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    status, text = cli("build", "-o", "out")
    assert (status, f"out/{name}" in text) == (2, True)
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [(name, "{}")]


def test_a_picture_replaces_only_an_unedited_picture(cli):
    assert [cli("layout", layout, "--svg", "logo.svg")[0] for layout in ("4:1", "8:1")] == [0, 0]
    for theirs in (Path("logo.svg").read_text().replace("<svg", "<svg id='mine'"), "<svg/>"):
        Path("logo.svg").write_text(theirs)
        assert (cli("layout", "4:1", "--svg", "logo.svg")[0], Path("logo.svg").read_text()) == (2, theirs)


@pytest.mark.parametrize("name", ["report.csv", "report.html"])
def test_an_edited_report_is_left_alone(cli, executor, name):
    assert [cli(*SWEEP)[0], cli("report", "out")[0], cli("report", "out")[0]] == [0, 0, 0]
    Path("out", name).write_text(edited := Path("out", name).read_text() + "my remark")
    assert (cli("report", "out")[0], Path("out", name).read_text()) == (2, edited)


def test_a_new_index_retires_only_unedited_files_inside_its_folder(tmp_path):
    def write(**files):
        hashes = {name: digest(content) for name, content in files.items()} | {"../outside": digest(b"x")}
        index = sealed_json({"kind": "index", "files": hashes})
        Folder(tmp_path / "out", "index.json").write({**files, "index.json": index})

    (tmp_path / "outside").write_bytes(b"x")
    write(old=b"1", edited=b"2")
    (tmp_path / "out/edited").write_bytes(b"mine")
    write(new=b"3")
    names = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert names == {"outside", "edited", "new", "index.json"}


@pytest.mark.parametrize("command", [("gen", "-o"), ("build", "-o"), ("verify",), ("report",), ("plan",), ("export",)])
def test_a_name_that_is_too_long(cli, command):
    status, text = cli(*command, "x" * 300)
    assert (status, text.count("\n")) == (2, 1)


@pytest.mark.parametrize("command", ["verify", "report", "plan", "export"])
def test_an_unreadable_folder(cli, monkeypatch, command):
    def refusing(real):
        def call(path, *args, **keywords):
            if "locked/" in str(path):
                raise PermissionError(13, "Permission denied", str(path))
            return real(path, *args, **keywords)

        return call

    Path("locked").mkdir()
    for owner, name in ((os, "stat"), (Path, "open")):  # permissions do not hold root back
        monkeypatch.setattr(owner, name, refusing(getattr(owner, name)))
    status, text = cli(command, "locked")
    assert status in (2, 3)
    assert ("locked" in text, "Permission denied" in text, text.count("\n")) == (True, True, 1)


def test_a_full_standard_output():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([sys.executable, "-m", "cutgen", "check"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n"), "standard output" in done.stderr) == (3, 1, True)


def test_a_number_of_5000_digits(cli):
    Path("cutgen.toml").write_text(f"[kernel.big]\nstages = {'9' * 5000}\n")
    status, text = cli("check")
    assert (status, text.count("\n"), "cutgen.toml" in text) == (2, 1, True)


def damaged(document):
    """Yields a copy of a JSON document for each value in it and each kind of damage."""
    keys = document if isinstance(document, dict) else range(len(document)) if isinstance(document, list) else ()
    for key in keys:
        for value in (*DAMAGE, *damaged(document[key])):
            changed = copy.copy(document)
            changed[key] = value
            yield changed


def test_a_damaged_manifest_is_refused_or_harmless(tmp_path):
    recipe = cutgen.check(shape="16x256x2048", bias=True).accepted()
    artifact = SimulatedExecutor().build(recipe)
    cutgen.Kernel(replace(artifact, name="kernel")).save(tmp_path)
    manifest, refusals = json.loads((tmp_path / "manifest.json").read_text()), 0
    del manifest["checksum"]  # as the first release wrote it
    for document in damaged(manifest):
        (tmp_path / "manifest.json").write_text(json.dumps(document))
        try:
            repr(cutgen.load(tmp_path))
        except Refused as error:
            assert str(tmp_path) in str(error)
            refusals += 1
    assert refusals > 200


def test_a_damaged_journal_row_is_refused_or_harmless(cli, executor):
    assert cli(*SWEEP)[0] == 0

    def run(*statement):
        with closing(sqlite3.connect("out/journal.sqlite", isolation_level=None)) as journal:
            return journal.execute(*statement).fetchall()

    statuses = set()
    for row, result in run("SELECT min(rowid), result FROM results GROUP BY stage"):
        for value in (*DAMAGE, *list(damaged(json.loads(result)))[::2], json.loads(result)):
            run("UPDATE results SET result = ? WHERE rowid = ?", (json.dumps(value), row))
            status, text = cli(*SWEEP)
            assert status == 0 or "journal.sqlite" in text
            statuses.add(status)
    assert statuses == {0, 2}


@pytest.mark.parametrize("command", ["export", "build", "check"])
def test_a_second_value_for_a_flag_is_refused(cli, command):
    status, text = cli(command, "--shape", "1x64x64", "--shape", "512x64x64")
    assert (status, "--shape is given twice" in text) == (2, True)


def test_a_wrong_input_type_gets_a_sentence(cli):
    status, text = cli("check", "--input", "idx:m:int32")
    assert (status, "('" in text) == (2, False)
