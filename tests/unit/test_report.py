"""Reports of simulated runs."""

import base64
import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import cutgen
from cutgen.store.results import Results, TrialRecord
from cutgen.tune.executors import Card
from cutgen.tune.record import speed_options
from cutgen.tune.report import page
from cutgen.tune.report.analysis import Analysis, describe
from tests.simulation import true_seconds

HOSTILE = "=1+<script>$x^$\x1b[2J"


@pytest.fixture
def run(cli, executor):
    Path("shapes.json").write_text(json.dumps({HOSTILE: [2048, 1024], "down": [1024, 4096]}))

    def tune(folder="out", m="1,64,512"):
        assert cli("tune", "shapes.json", "--m", m, "--top", "4", "-o", folder)[0] == 0
        return Path(folder)

    return tune


def test_the_table_and_the_three_files_agree_and_names_stay_text(cli, run):
    folder = run()
    status, text = cli("report", folder)
    assert (status, "down: keep cuBLAS at M = 64." in text, "\x1b" in text) == (0, True, False)

    points = json.loads((folder / "report.json").read_text())["points"]
    assert [(point["m"], point["advice"]) for point in points[:3]] == [
        (1, "use cutgen"),
        (64, "keep cuBLAS"),
        (512, "use cutgen"),
    ]
    rows = list(csv.DictReader((folder / "report.csv").read_text().splitlines()))
    assert [float(row["ratio"]) for row in rows] == [point["baseline_seconds"] / point["seconds"] for point in points]
    assert rows[0]["layer"] == "'" + HOSTILE.replace("\x1b", " ")

    html = (folder / "report.html").read_text()
    assert ("<script" in html, "&lt;script&gt;" in html, html.count(">keep cuBLAS<")) == (False, True, 2)
    sources = re.findall(r'(?:src|href)="([^"]*)"', html)
    assert len(sources) > 5
    pictures = [
        ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        for source in sources
    ]
    assert any("<script>$x^$" in "".join(picture.itertext()) for picture in pictures)


def test_without_matplotlib_the_page_has_tables(cli, run, monkeypatch):
    monkeypatch.setattr(page, "can_draw", lambda: False)
    assert "need matplotlib" in cli("report", run())[1]
    html = Path("out/report.html").read_text()
    assert ("<img" in html, "The effect of each parameter" in html) == (False, True)


def test_two_runs_are_compared(cli, run, executor):
    first = run("first")
    executor.card, executor.seconds = Card("Slower", 132, "13.0"), lambda *args: 2 * true_seconds(*args)
    _, found = cli("report", first, run("second"), "--json")
    assert {point["gain"] for point in found["points"]} == {2.0}
    assert any("another card, Slower" in line for line in found["summary"])
    assert "nothing to compare" in cli("report", first, run("third", "8"))[1]


def test_an_effect_is_the_best_with_a_value_against_the_best_of_all(run):
    stored = Results.open(run())
    options = stored.points[0].options
    times = {(1, "3"): (2.0, 4.0), (1, "4"): (1.0,), (2, "3"): (1.0,), (2, "4"): (1.25,)}
    trials = [
        TrialRecord("x", m, 8, 8, 1, options | {"stages": stages}, t, None, "")
        for (m, stages), ts in times.items()
        for t in ts
    ]
    effects = Analysis(Results(**vars(stored) | {"trials": trials})).effects
    assert [(effect.value, effect.speed**2, effect.wins) for effect in effects] == [
        ("4", pytest.approx(0.8), 1),
        ("3", pytest.approx(0.5), 1),
    ]


def test_refusals(cli, run):
    assert "`cutgen tune` write it" in cli("report", "nowhere")[1]
    folder = run()
    (folder / "report.html").write_text("mine")
    assert ("left alone" in cli("report", folder)[1], (folder / "report.html").read_text()) == (True, "mine")
    assert cli("report", folder, "-o", "elsewhere")[0] == 0
    stored = json.loads((folder / "results.json").read_text())
    for change, complaint in (({"format": 2}, "newer cutgen"), ({"points": [{}]}, "is damaged")):
        (folder / "results.json").write_text(json.dumps(stored | change))
        assert complaint in cli("report", folder)[1]


def test_a_swapped_kernel_names_its_schedule_unless_it_is_the_split_k_one():
    def words(schedule):
        recipe = cutgen.check(mainloop="cute", swap=True, tile="64x64x64", stages=4, schedule=schedule).accepted()
        return describe(speed_options(recipe))

    assert words("cooperative") == "64x64x64, swapped, 4 stages"
    assert words("pingpong") == "64x64x64, swapped, pingpong, 1x1, 4 stages"
