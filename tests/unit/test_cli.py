import re
import shlex
from pathlib import Path

import click
import pytest

import cutgen
from cutgen.cli import cli as root
from cutgen.core.options import OPTIONS, SHARED, parse_lists
from cutgen.core.spellings import ClosedSet
from cutgen.epilogue.ops import FUNCTIONS
from cutgen.families import FAMILIES
from cutgen.gpu import ncu
from tests import catalog

DOCS = Path(__file__).parents[2] / "docs"
COMMANDS = root.list_commands(click.Context(root))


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
    assert [name for name in FUNCTIONS if f"`{name}(" not in epilogues] == []


def help_sections(cli, command):
    """Returns the text under each heading of a command's help."""
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", cli(command, "--help")[1], re.MULTILINE))


def flags_listed(section):
    return re.findall(r"^  (--[\w-]+)(?: / |  | [A-Z])", section, re.MULTILINE)


@pytest.mark.parametrize("command", ["check", "gen", "build", "verify", "profile", "sweep", "export"])
def test_help_lists_each_kernel_option_once_by_subject_or_family(cli, command):
    sections = help_sections(cli, command)
    assert {"--json", "--config"} <= set(flags_listed(sections.pop("Options")))
    listed = [flag for section in sections.values() for flag in flags_listed(section)]
    assert listed == [option.flag for option in OPTIONS.values()]
    assert "--activation" in flags_listed(sections["Epilogue"])
    for name, family in FAMILIES.items():
        assert flags_listed(sections[f"With --family {name}"]) == [option.flag for option in family.OPTIONS]
    taken = re.findall(r"--[\w-]+", sections["With --family sparse"].partition("it takes")[2])
    assert set(taken) == {OPTIONS[name].flag for name in FAMILIES["sparse"].TAKES}


def test_a_commands_own_flag_is_not_listed_as_a_kernel_option(cli):
    sections = help_sections(cli, "swizzle")
    assert list(sections) == ["Options"]
    assert {"--dtype", "--layout"} <= set(flags_listed(sections["Options"]))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_examples_that_parse(cli, name):
    command = root.get_command(click.Context(root), name)
    examples = [shlex.split(line) for line in command.help.partition("Examples:\n")[2].strip().splitlines()]
    assert examples
    assert "  Examples:\n    cutgen " in cli(name, "--help")[1]
    for program, verb, *args in examples:
        assert (program, verb) == ("cutgen", name)
        if isinstance(command, click.Group):
            assert args[0] in command.commands
            continue
        flags = command.make_context(name, args).params
        options = {key: flags[key] for key in OPTIONS if flags.get(key) not in (None, ())}
        if name == "sweep":
            assert parse_lists(options).keys() == options.keys()
        elif OPTIONS.keys() <= flags.keys() and not flags.get("model"):
            assert cutgen.check(**options).ok


@pytest.fixture
def complete(cli, monkeypatch):
    """Asks for the completions of a command line's last word, as bash does."""

    def ask(line):
        monkeypatch.setenv("_CUTGEN_COMPLETE", "bash_complete")
        monkeypatch.setenv("COMP_WORDS", f"cutgen {line}")
        monkeypatch.setenv("COMP_CWORD", str(line.count(" ") + 1))
        return [answer.removeprefix("plain,") for answer in cli()[1].split()]

    return ask


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("bu", "build"),
        ("build --kv-h", "--kv-heads"),
        ("build --dtype ", "bf16 fp16 fp32 tf32 e4m3 e5m2 int8"),
        ("build --b-dtype int", "int8 int4"),
        ("check --arch sm_8", "sm_80 sm_86 sm_89"),
        ("gen --family ", " ".join(FAMILIES)),
        ("sweep --pdl ", "on off auto"),
        ("export --group-size ", "32 64 128"),
        ("build --family attention --mask ", "causal none"),
        ("build --tile 1x1x1 --tile 2x2x2 --raster ", "m n auto"),
        ("build --epilogue ", ""),
        ("verify --quantise fp8", "fp8 fp8-block fp8-weights"),
        ("verify gener", "file,gener"),
        ("plan config.json --dtype b", "bf16"),
        ("ladder --arch sm_9", "sm_90a"),
        ("swizzle --access l", "ldmatrix"),
        ("swizzle --width 1", "1 16"),
    ],
)
def test_the_shell_completes(complete, line, offered):
    assert complete(line) == offered.split()


def test_every_closed_set_completes_with_values_that_it_reads(complete):
    closed = [option for option in OPTIONS.values() if option.metavar and isinstance(option.parse, ClosedSet)]
    assert len(closed) > 20
    for option in closed:
        offered = [value for value in complete(f"build {option.flag} ") if value != "auto"]
        assert len({option.parse(value) for value in offered}) == len(offered) > 1, option.flag


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_manual_turns_completion_on(cli, monkeypatch, shell):
    variable, value = re.search(rf"(\w+)=({shell}_\w+) cutgen", (DOCS / "options.md").read_text()).groups()
    monkeypatch.setenv(variable, value)
    status, script = cli()
    assert status == 0
    assert f"{variable}={shell}_complete" in script
