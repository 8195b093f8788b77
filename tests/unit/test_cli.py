import re
import shlex
from pathlib import Path

import pytest

import cutgen
from cutgen.core.options import OPTIONS, SHARED
from cutgen.epilogue.ops import FUNCTIONS
from cutgen.gpu import ncu
from tests import catalog

DOCS = Path(__file__).parents[2] / "docs"


def test_check_json(cli):
    status, document = cli("check", "--tile", "128x256x64", "--stages", "7", "--json")
    assert (status, document["ok"], document["warnings"]) == (2, False, [])
    assert document["problems"][0].keys() == {"rule", "message"}
    assert cli("check", *document["nearest_args"])[0] == 0


@pytest.mark.parametrize("args", [["gen", "--tile", "1x1x1"], ["gen", "--tiel", "1"], ["verify", "nowhere"]], ids=str)
def test_a_refusal_is_one_json_document_and_writes_nothing(cli, tmp_path, args):
    status, document = cli(*args, "--json")
    assert (status, document["ok"]) == (2, False)
    assert document["error"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["builder_every_input", "cute_clamped_gate", "cute_tf32"])
def test_the_command_in_a_source_makes_it_again(cli, name):
    _, first = cli("gen", *shlex.split(catalog.VALID[name]), "--json")
    text = Path(first["source"]).read_text()
    command = re.search(r"Made by: cutgen (.*?)// Compile", text, re.DOTALL)[1].replace("\n//", " ")
    _, second = cli(*shlex.split(command), "-o", "again", "--json")
    assert second["name"] == first["name"] == Path(first["dir"]).name
    assert Path("again/kernel.cu").read_text() == text


def test_launch_choices_leave_the_source_alone():
    assert cutgen.generate(raster="n", swizzle=2, pdl=False) == cutgen.generate()


def test_an_edited_source_is_never_overwritten(cli):
    assert cli("gen", "-o", "a folder")[0] == 0
    assert cli("gen", "-o", "a folder", "--bias")[0] == 0
    source = Path("a folder/kernel.cu")
    source.write_text(edited := source.read_text().replace("acc + in_bias", "acc - in_bias"))
    for command in ("gen", "build"):
        status, text = cli(command, "-o", "a folder")
        assert (status, source.read_text()) == (2, edited)
        assert "was edited" in text


def test_bad_destinations(cli):
    Path("file").touch()
    assert cli("gen", "-o", "file")[0] == 2
    assert cli("gen", "--name", "../up")[0] == 2
    status, text = cli("gen", "-o", "file/inside")
    assert status == 3
    assert "cannot write to file/inside" in text


@pytest.mark.parametrize("flag", ["--nvcc", "--ccbin"])
def test_a_missing_compiler_is_the_machines_fault(cli, flag):
    for command in ("build", "doctor"):
        status, text = cli(command, flag, "/no/such/compiler")
        assert status == 3
        assert "/no/such/compiler" in text


def test_ncu_output():
    rows = [f'"0","cutgen_main","{metric}","%","1,2{i}3.5"' for i, metric in enumerate(ncu.METRICS.values())]
    output = "\n".join(["==PROF== Connected", '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"', *rows])
    assert ncu.parse(output)["memory_percent"] == 1213.5
    with pytest.raises(cutgen.MachineLacks, match="NVreg_RestrictProfilingToAdminUsers"):
        ncu.parse("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission")


def test_the_docs_cover_every_option_and_function():
    options, epilogues = (DOCS / "options.md").read_text(), (DOCS / "epilogues.md").read_text()
    assert [name for name in SHARED if f"`{OPTIONS[name].flag}`" not in options] == []
    pages = "".join(page.read_text() for page in DOCS.glob("*.md"))
    assert [option.flag for option in OPTIONS.values() if f"`{option.flag}" not in pages] == []
    assert [name for name in FUNCTIONS if f"`{name}(" not in epilogues] == []
