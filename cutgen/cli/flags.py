"""This module declares the flags that commands share, and joins their values with cutgen.toml."""

import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from cutgen import models
from cutgen.cli.project import find_project
from cutgen.core.errors import Refused, quoted
from cutgen.core.options import OPTIONS, SHARED, SUBJECTS, Option
from cutgen.core.spellings import ClosedSet
from cutgen.families import FAMILIES
from cutgen.families.pipeline import Builder
from cutgen.models.layer import Plan
from cutgen.models.rounding import SCHEMES

F = TypeVar("F", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def completing(values: Iterable[object]) -> Completer:
    """Returns a `shell_complete` callback. Unlike click.Choice, it lets a flag take other spellings too."""
    return lambda _, __, typed: [str(value) for value in values if str(value).startswith(typed)]


def values_of(name: str) -> Completer:
    """Returns the callback that completes a kernel option. It offers nothing unless the option's set is closed."""
    option = OPTIONS[name]
    if not isinstance(option.parse, ClosedSet):
        return completing(FAMILIES if name == "family" else ())
    return completing([*option.parse.names, "auto"] if option.part in ("config", "launch") else option.parse.names)


class _KernelFlag(click.Option):
    """This class tells a kernel option from a command's own flag of the same name."""


class SectionedCommand(click.Command):
    """This command's help lists its own flags first, and then any kernel options by subject and by family."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [flag for flag in self.get_params(ctx) if isinstance(flag, click.Option)]
        kernel = {flag.name: flag for flag in flags if isinstance(flag, _KernelFlag)}

        def section(heading: str, members: Iterable[click.Option], note: str = "") -> None:
            with formatter.section(heading):
                if rows := [row for flag in members if (row := flag.get_help_record(ctx))]:
                    formatter.write_dl(rows)
                for line in textwrap.wrap(note, formatter.width - 2, break_on_hyphens=False):  # click would split flags
                    formatter.write_text(line)

        section("Options", [flag for flag in flags if not isinstance(flag, _KernelFlag)])
        if not kernel:
            return
        for subject, options in SUBJECTS.items():
            section(subject, [kernel[option.name] for option in options])
        for name, family in FAMILIES.items():
            taken = [option.flag for option in OPTIONS.values() if option.name in family.TAKES]
            if SHARED <= family.TAKES:
                taken = ["all", *(option.flag for option in OPTIONS.values() if option.name in family.TAKES - SHARED)]
            note = ", ".join(taken)
            own = [kernel[option.name] for option in family.OPTIONS]
            section(f"With --family {name}", own, f"Shared options that it takes: {note}.")


PATH = click.Path(path_type=Path)
# The shell completes a value of this type as a path, though the value may also be a name.
PATH_OR_NAME = click.Path(readable=False)

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
config_flag = click.option("--config", type=PATH, help="Use this cutgen.toml, not the nearest.")
invocation_flags = together(config_flag, json_flag)


def own_flag(name: str, help: str) -> Callable[[F], F]:
    """Returns a command's own flag that takes the values of the kernel option of that name."""
    return click.option(OPTIONS[name].flag, metavar=OPTIONS[name].metavar, shell_complete=values_of(name), help=help)


def _once(_: click.Context, flag: click.Parameter, values: Sequence[str]) -> str | None:
    """Refuses a second value for an option, where click would drop the first in silence."""
    if len(set(values)) > 1:
        fix = "Keep one."
        if flag.name == "shape":
            fix += " For one operation that dispatches on M, list the shapes in a file and give it to `cutgen tune`."
        raise Refused(f"{flag.opts[0]} is given twice, as {quoted(values[0])} and {quoted(values[-1])}. {fix}")
    return values[0] if values else None


def _kernel_flag(option: Option, may_repeat: bool) -> Callable[[F], F]:
    if option.metavar is None:
        return click.option(f"{option.flag}/--no-{option.flag[2:]}", cls=_KernelFlag, default=None, help=option.help)
    return click.option(
        option.flag,
        cls=_KernelFlag,
        metavar=option.metavar,
        multiple=True,
        callback=None if option.repeats or may_repeat else _once,
        shell_complete=values_of(option.name),
        help=option.help,
    )


kernel_flags = together(*(_kernel_flag(option, False) for option in OPTIONS.values()), invocation_flags)
# A sweep lists several values of any option that leaves the Spec alone.
listed_kernel_flags = together(
    *(_kernel_flag(option, option.part != "spec") for option in OPTIONS.values()), invocation_flags
)
_DEGREE = click.IntRange(1, 1024)
parallel_flags = together(
    click.option("--tp", type=_DEGREE, default=1, help="Tensor-parallel degree."),
    click.option("--ep", type=_DEGREE, default=1, help="Spread whole experts over this many GPUs."),
)
quantise_flag = click.option(
    "--quantise",
    "--quantize",
    metavar="SCHEME",
    shell_complete=completing(SCHEMES),
    help=f"Round a 16-bit model's blocks: {', '.join(SCHEMES)}.",
)
stored_model_flags = together(
    click.argument("model", type=PATH_OR_NAME),
    parallel_flags,
    own_flag("dtype", "Use this type, not the config's or the list's."),
    quantise_flag,
)
model_flags = together(stored_model_flags, own_flag("kv_dtype", "Type of the step's cache: the model's, e4m3 or e5m2."))
compiler_flags = together(
    click.option("--nvcc", type=PATH_OR_NAME, help="The nvcc to use."),
    click.option("--ccbin", "-ccbin", type=PATH_OR_NAME, help="The host compiler to use."),
)
_no_compile = click.option("--no-compile", is_flag=True, help="Use only the cache, whichever toolchain filled it.")
builder_flags = together(compiler_flags, _no_compile)
no_baseline_flag = click.option("--no-baseline", is_flag=True, help="Do not time cuBLAS, or PyTorch's own kernel.")
build_flags = together(
    builder_flags,
    click.option("--no-run", is_flag=True, help="Only compile, even with a GPU present."),
    no_baseline_flag,
)


def plan_of(source: str, flags: Mapping[str, Any]) -> Plan:
    return models.plan(source, flags["tp"], flags["dtype"], flags["quantise"], flags.get("kv_dtype"), flags["ep"])


class Invocation:
    """An invocation joins a command's parsed flags with cutgen.toml."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self.flags, self.started = flags, time.monotonic()
        self.as_json: bool = flags["as_json"]
        self.options = {name: flags[name] for name in OPTIONS if flags.get(name) not in (None, ())}
        self.project = find_project(flags["config"])
        self.nvcc, self.ccbin = (flags.get(name) or self.project.toolchain.get(name) for name in ("nvcc", "ccbin"))

    def builder(self) -> Builder:
        return Builder(self.nvcc, self.ccbin, self.flags["no_compile"])

    def entries(self, names: Sequence[str]) -> list[str | None]:
        """Returns the cutgen.toml kernels that were asked for. None stands for the one that the flags describe."""
        own_place = self.flags.get("name") is not None or self.flags.get("output") is not None
        if len(set(names)) > 1 and own_place:
            raise Refused("--name and -o apply to one kernel, and several are named. Ask for one at a time.")
        if names:
            return list(dict.fromkeys(names))
        return [None] if self.options or own_place or not self.project.kernels else list(self.project.kernels)

    def folder(self, name: str) -> Path:
        return self.flags.get("output") or self.project.folder(name)
