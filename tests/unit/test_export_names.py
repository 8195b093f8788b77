"""What an export refuses before it compiles anything."""

import json
import random
import re
import sys
from pathlib import Path

import pytest

import cutgen
from cutgen import export
from cutgen.export import names, package
from tests.configs import LLAMA
from tests.exports import sh


@pytest.mark.parametrize("seed", range(5))
def test_any_titles_give_distinct_symbols(seed):
    rng = random.Random(seed)
    words = ["up", "Up", "args", "packed", "2", "init", "workspace", "size", "*/", "\n", "é", "class", "_", "x" * 40]
    titles = [" ".join(rng.choices(words, k=rng.randint(0, 3))) for _ in range(200)]
    found = names.operation_names(titles)
    symbols = [name + end for name in found for end in ("", "_args", "_packed", "_workspace_size")]
    assert len({*symbols, "init", "class"}) == len(symbols) + 2
    assert all(re.fullmatch(r"[a-z](_?[a-z0-9])*", name) for name in found)
    for title in titles:
        names.check_library_name(names.library_name_from(title))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--name", "Qwen3-8B"], "such as qwen3_8b"),
        (["--name", "../up"], "cannot be named"),
        (["--name", "a;b()"], "cannot be named"),
        (["--name", ""], "cannot be named"),
        (["--name", "CUDA"], "Try cuda_kernels"),
        (["--name", "json", "--to", "torch"], "would clash"),
        (["--to", "rust"], "rust"),
        (["--to", "leetgpu", "--dtype", "bf16"], "Drop --dtype"),
        (["nowhere"], "not a built kernel"),
        (["--tile", "100x100x100"], "tile"),
        (["-o", "file"], "is a file"),
        (["-o", "theirs"], "is not cutgen's"),
    ],
)
def test_refusals(cli, flags, complaint):
    Path("file").touch()
    Path("theirs").mkdir()
    Path("theirs/evidence.json").write_text("{}")
    status, result = cli("export", *flags, "--json")
    assert (status, Path("generated").exists()) == (2, False)
    assert complaint in result["error"]


def test_solve_is_written_where_asked(cli):
    status, result = cli("export", "--to", "leetgpu", "-o", "deep/solve.cu", "--json")
    assert (status, 'extern "C" void solve(' in Path(result["source"]).read_text()) == (0, True)


@pytest.mark.parametrize("sources", [[], [7]])
def test_python_refusals(tmp_path, sources):
    with pytest.raises(cutgen.Refused, match="Give a Kernel"):
        export.to_c(sources, "net", tmp_path)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--text", "story.txt"], "Give a model too"),
        (["--model", "m", "--text", "story.txt"], "cannot read story.txt"),
        (["--model", "m", "--text", "binary"], "is not text"),
        (["--model", "m", "--tile", "64x64x64"], "Drop it"),
        (["--model", "m", "--dtype", "fp32"], "bf16 or fp16"),
        (["nowhere", "--model", "m"], "nowhere"),
    ],
)
def test_model_check_refusals(cli, flags, complaint):
    Path("binary").write_bytes(bytes(range(256)))
    status, result = cli("verify", *flags, "--json")
    assert (status, complaint in result["error"]) == (2, True), result


def test_planning_and_exporting_do_not_import_the_probes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    script = "import sys, cutgen.cli, cutgen.export, cutgen.models; cutgen.models.plan('.')\n"
    script += "print({'torch', 'cutgen.models.probes'} & set(sys.modules))"
    assert sh(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=Path(cutgen.__file__).parents[1]) == "set()\n"


def test_shipped_modules_import_nothing_of_cutgens():
    for path in package._SHIPPED.values():
        assert not re.search(r"^\s*(from|import) cutgen", path.read_text(), re.MULTILINE), path


def test_importing_cutgen_is_enough_and_loads_no_extra():
    script = "import cutgen, sys; cutgen.export.to_c, cutgen.cute.Layout; print({'torch', 'cuda'} & set(sys.modules))"
    assert sh(sys.executable, "-c", script) == "set()\n"
