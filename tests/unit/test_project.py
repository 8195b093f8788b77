from pathlib import Path

import pytest

import cutgen
from cutgen.cli.project import read_project

ROOT = Path(__file__).parents[2]
TEXT = """\
# Kernels for the café model
[defaults]
dtype = "fp16"
stages = 3
activation = "relu"

[kernels.up]
tile = [128, 128, 64]
out-dtype = "fp32"

[kernels.down]
epilogue = "acc * scale"
input = ["scale:n"]
stages = "auto"
"""


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        f"format = 1\n{TEXT}".encode(),
    ],
    ids=["bom", "crlf", "utf-16", "cp1252", "pasted", "versioned"],
)
def test_files_as_editors_save_them(tmp_path, content):
    (tmp_path / "cutgen.toml").write_bytes(content)
    options = read_project(tmp_path / "cutgen.toml").options("up", {})
    assert options == {"dtype": "fp16", "stages": 3, "activation": "relu", "tile": [128, 128, 64], "out_dtype": "fp32"}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[kernels.up]\ntiel = 1", r"cutgen.toml: \[kernels.up\] has an unknown key, 'tiel'. Did you mean tile\?"),
        ("[default]", "Did you mean defaults"),
        ("tile = '64x64x64'", r"Put it under \[defaults\]"),
        ("[kernels.up]\nstages = 2.5", r"in \[kernels.up\], stages cannot be 2.5"),
        ("[defaults]\nsplit-k = 2\nsplit_k = 3", "twice"),
        ("[defaults]\ntile = 128x256x64", "not valid TOML.*line 2"),
        ("[[kernels]]\ntile = 1", "must be a table"),
        ("[kernels.'../up']", "cannot be named"),
        ("format = 2", "Upgrade cutgen"),
    ],
)
def test_mistakes_name_the_file_and_the_place(tmp_path, text, complaint):
    (tmp_path / "cutgen.toml").write_text(text)
    with pytest.raises(cutgen.Refused, match=complaint):
        read_project(tmp_path / "cutgen.toml")


def test_a_bare_command_covers_every_kernel_beside_the_file(cli, tmp_path, monkeypatch):
    (tmp_path / "cutgen.toml").write_text(TEXT)
    (tmp_path / "deeper").mkdir()
    monkeypatch.chdir(tmp_path / "deeper")
    status, document = cli("gen", "--json")
    up, down = document["kernels"]
    assert (status, up["config"]["stages"], down["config"]["stages"]) == (0, 3, 4)
    assert (up["spec"]["epilogue"], down["spec"]["epilogue"]) == ("relu(acc)", "acc * scale")
    assert sorted(path.parent.name for path in tmp_path.glob("generated/*/kernel.cu")) == ["down", "up"]


def test_flags_win_over_the_file(cli, tmp_path):
    (tmp_path / "cutgen.toml").write_text(TEXT)
    assert cli("check", "up", "--dtype", "bf16", "--json")[1]["spec"]["dtype"] == "bf16"
    assert cli("check", "--tile", "64x64x64", "--json")[1]["spec"]["dtype"] == "fp16"
    assert "Did you mean down?" in cli("gen", "dwon")[1]


@pytest.mark.parametrize("command", ["verify", "profile", "export"])
def test_a_misspelt_name_is_not_taken_for_a_folder(cli, tmp_path, command):
    (tmp_path / "cutgen.toml").write_text(TEXT)
    assert "neither a folder nor a kernel in cutgen.toml. Did you mean down?" in cli(command, "dwon")[1]
    assert "is not a built kernel" in cli(command, "generated/dwon")[1]


def test_the_committed_sources_are_current():
    project = read_project(ROOT / "cutgen.toml")
    assert project.kernels
    for name in project.kernels:
        committed = (project.folder(name) / "kernel.cu").read_text()
        assert committed == cutgen.generate(**project.options(name, {})), "run `cutgen gen`"
