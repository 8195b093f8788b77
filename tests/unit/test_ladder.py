"""The ladder without a compiler or a GPU."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from cutgen.core.arch import HOPPER
from cutgen.core.spec import Problem
from cutgen.ladder.results import Baseline, Ladder, Row
from cutgen.ladder.rungs import parse_rungs, plan_rungs


@pytest.fixture
def ladder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTGEN_CACHE", str(tmp_path / "cache"))
    return lambda *args: cli("ladder", "--no-compile", "--arch", "sm_90a", *args)


def column(document, name):
    return {row["rung"]: row[name] for row in document["rungs"]}


def test_the_computed_columns(ladder):
    status, found = ladder("--shape", "4096x4096x4096", "--json")
    assert (status, found["ok"], found["card"], found["plot"]) == (0, True, None, None)
    assert list(column(found, "rung")) == ["1", "2", "3", "4", "5", "6a", "6b", "6c"]
    figures = [(row["global_reads"], row["shared_reads"], row["store_ways"], row["blocks"]) for row in found["rungs"]]
    assert figures[:4] == [(2, 0, None, 65536), (1 / 16, 2, 1, 16384), (1 / 32, 0.5, 16, 4096), (1 / 64, 0.25, 1, 1024)]
    assert set(column(found, "registers").values()) == set(column(found, "seconds").values()) == {None}
    assert not any("idle" in note for note in found["notes"])
    sources = {rung: Path(folder, "kernel.cu").read_text() for rung, folder in column(found, "dir").items()}
    assert [word in sources[rung] for rung, word in (("5", "Simt<"), ("6b", "Mma<"), ("6c", "GMMA"))] == [True] * 3


def test_a_small_shape_explains_its_idle_sms(ladder):
    status, text = ladder("--shape", "512x512x512")
    assert status == 0
    explained = "Rung 4's 128x128 tile covers the 512x512 output with 16 blocks, which leaves 116 of 132 SMs idle"
    assert explained in " ".join(text.split())
    assert "Rung 2's" not in text


def test_a_poor_last_wave_is_explained(ladder):
    notes = ladder("--shape", "1536x1536x64", "--rungs", "4", "--json")[1]["notes"]
    assert "144 blocks, which leaves 120 of 132 SMs idle in the last of 2 waves" in notes[0]
    assert "idle" not in ladder("--shape", "300x200x64", "--rungs", "1")[1]


def test_the_columns_and_the_source_follow_the_tiles(ladder):
    tiles = "--tile", "3=32x128x8", "--tile", "64X64X32", "--tile", "2=16", "--thread-tile", "3=2x8"
    found = ladder(*tiles, "--warp-tile", "32x32x32", "--rungs", "2-5", "--json")[1]
    assert column(found, "global_reads") == {"2": 1 / 8, "3": 5 / 128, "4": 1 / 32, "5": 1 / 32}
    assert column(found, "shared_reads") == {"2": 2, "3": 5 / 8, "4": 1 / 4, "5": 3 / 8}
    assert column(found, "store_ways")["3"] == 8
    assert "kTileM = 32, kTileN = 128, kTileK = 8" in Path("generated/ladder/3-registers/kernel.cu").read_text()


def test_a_source_names_the_command_that_makes_it(ladder):
    ladder("--rungs", "1-4,6a", "--tile", "96x32x8", "--tile", "1=4x64")
    for path in Path("generated/ladder").glob("*/kernel.cu"):
        command = path.read_text().partition("// Made by: cutgen ladder")[2].splitlines()[0]
        assert ladder(*command.split(), "-o", "again")[0] == 0
        assert Path("again", path.parent.name, "kernel.cu").read_text() == path.read_text()


def test_another_chip_has_its_own_sms_and_no_wgmma(ladder):
    found = ladder("--arch", "86", "--json")[1]
    assert (found["sms"], found["rungs"][-1]["rung"]) == (84, "6b")
    assert "6c is wgmma" in found["notes"][-1]


@pytest.mark.parametrize(
    ("text", "rungs"), [("6", "6a 6b 6c"), ("4 - 6A", "4 5 6a"), ("3,1,1", "1 3"), ("5-6", "5 6a 6b 6c")]
)
def test_rung_lists(text, rungs):
    assert parse_rungs(text) == rungs.split()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--shape 0x8x8", "no work to time"),
        ("--shape 512", "--shape cannot be"),
        ("--shape 2000000x8x8", "rung 1, M is at most 524,280"),
        ("--rungs 7", "no rung '7'"),
        ("--rungs ,", "no rung"),
        ("--rungs 4-2", "Write 2-4"),
        ("--rungs 6c --arch sm_80", "sm_80 lacks"),
        ("--tile 32", "as in --tile 3=64x64x16"),
        ("--tile 3=64x0x16", "above 0"),
        ("--tile 6=8x32", "name one of 6a, 6b, 6c"),
        ("--tile 2=16 --rungs 3", "leaves out"),
        ("--tile 2=16x32", "not square"),
        ("--tile 2=64", "4,096 threads"),
        ("--tile 3=66x64x16", "whole number of thread tiles"),
        ("--tile 4=256x256x32", "bytes of shared memory"),
        ("--tile 3=16x16x128", "too deep"),
        ("--tile 4=64x64x12", "K of 8"),
        ("--tile 5=64x48x16", "for rung 5, with --tile 5=64x48x16, tile N is 48"),
        ("--tile 6c=128x100x64", "for rung 6c"),
        ("--thread-tile 2x2", "multiples of 4"),
        ("--thread-tile 3=32x32", "1,024 accumulators"),
        ("--thread-tile 5=8x8", "Only rungs 3, 4 do"),
    ],
)
def test_refusals_write_nothing(ladder, flags, complaint):
    status, found = ladder(*flags.split(), "--json")
    assert status == 2
    assert complaint in found["error"]
    assert not Path("generated").exists()


@pytest.mark.parametrize("name", ["4-vectors/kernel.cu", "roofline.svg"])
def test_the_users_files_are_left_alone(ladder, name):
    path = Path("mine", name)
    path.parent.mkdir(parents=True)
    path.write_text("my work")
    status, text = ladder("-o", "mine")
    assert (status, path.read_text(), len(list(Path("mine").iterdir()))) == (2, "my work", 1)
    assert "left alone" in text


def test_the_roofline_shows_each_timed_rung_and_keeps_the_cards_name_as_text():
    pytest.importorskip("matplotlib")
    from cutgen.ladder.plot import roofline

    problem = Problem.gemm(64, 64, 64)
    rows = [Row.of(rung, Path()) for rung in plan_rungs(HOPPER, problem, "1,6")]
    assert [row.intensity for row in rows[:2]] == [0.25, 0.5]
    for row in rows[:3]:
        row.tflops = 7.0
    baselines = {"fp32": Baseline("cuBLAS", 1, 50, 60, 4), "fp16": Baseline(None, None, None, 700, 4)}
    svg = ElementTree.fromstring(roofline(Ladder(problem, "sm_90a", 132, rows, "<$card$> & co", baselines)))
    texts = {text.strip() for text in svg.itertext()}
    assert {"6a", "6b", "64x64x64 on <$card$> & co", "cuBLAS, fp32: 50.0 TFLOP/s"} <= texts
    assert "6c" not in texts


def test_a_shape_of_two_sizes_is_refused(ladder):
    status, text = ladder("--shape", "8x8")
    assert (status, "3 whole numbers" in text) == (2, True)
