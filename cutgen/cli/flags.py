"""The flags that commands share, and the kernels that a command line asks for."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from cutgen.cli.project import Project, find_project
from cutgen.core.errors import Refused, quoted
from cutgen.core.options import OPTIONS
from cutgen.families.pipeline import Builder

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
config_flag = click.option("--config", type=click.Path(path_type=Path), help="Use this cutgen.toml, not the nearest.")


def _once(_: click.Context, flag: click.Parameter, values: Sequence[str]) -> str | None:
    """Refuses a second value for an option, where click would drop the first in silence."""
    if len(set(values)) > 1:
        fix = "Keep one."
        if flag.name == "shape":
            fix += " For one operation that dispatches on M, list the shapes in a file and give it to `cutgen tune`."
        raise Refused(f"{flag.opts[0]} is given twice, as {quoted(values[0])} and {quoted(values[-1])}. {fix}")
    return values[0] if values else None


def _option_flags(command: F, listed: bool) -> F:
    flags = []
    for option in OPTIONS.values():
        multiple = option.repeats or (listed and option.part != "spec")
        flags.append(
            click.option(
                option.flag,
                metavar=option.metavar,
                multiple=True,
                callback=None if multiple else _once,
                help=option.help,
            )
            if option.metavar
            else click.option(f"{option.flag}/--no-{option.flag[2:]}", default=None, help=option.help)
        )
    return together(*flags, config_flag, json_flag)(command)


def kernel_flags(command: F) -> F:
    return _option_flags(command, listed=False)


def listed_kernel_flags(command: F) -> F:
    """Those that leave the Spec alone may be repeated."""
    return _option_flags(command, listed=True)


def model_flags(command: F) -> F:
    return together(
        click.argument("model"),
        click.option("--tp", type=click.IntRange(1, 1024), default=1, help="Tensor-parallel degree."),
        click.option("--dtype", metavar="TYPE", help="Use this type, whatever the config and its quantisation say."),
    )(command)


def destination_flags(command: F) -> F:
    return together(
        click.option("--name", help="The kernel's name. Default: made from its options."),
        click.option("-o", "--output", type=click.Path(path_type=Path), help="Its folder. Default: generated/NAME."),
    )(command)


def compiler_flags(command: F) -> F:
    return together(
        click.option("--nvcc", metavar="PATH", help="The nvcc to use."),
        click.option("--ccbin", "-ccbin", metavar="PATH", help="The host compiler to use."),
    )(command)


no_compile_flag = click.option("--no-compile", is_flag=True, help="Use only the cache, whichever toolchain filled it.")


@dataclass(frozen=True)
class Request:
    """One kernel that was asked for. `entry` is its name in cutgen.toml, if it is from there."""

    entry: str | None
    options: dict[str, Any]


class Invocation:
    """A command's parsed flags, joined with cutgen.toml."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self.flags, self.started = flags, time.monotonic()
        self.as_json: bool = flags["as_json"]
        self.options = {name: flags[name] for name in OPTIONS if flags.get(name) not in (None, ())}
        self.project: Project = find_project(flags["config"])

    def compiler(self, name: str) -> str | None:
        return self.flags[name] or self.project.toolchain.get(name)

    def builder(self) -> Builder:
        return Builder(self.compiler("nvcc"), self.compiler("ccbin"), self.flags["no_compile"])

    def requests(self, names: Sequence[str]) -> list[Request]:
        """The named kernels; or the one that the flags describe; or, given neither, all of cutgen.toml's."""
        own_place = self.flags.get("name") is not None or self.flags.get("output") is not None
        if len(set(names)) > 1 and own_place:
            raise Refused("--name and -o apply to one kernel, and several are named. Ask for one at a time.")
        entries: Sequence[str | None] = list(dict.fromkeys(names))
        if not entries:
            entries = [None] if self.options or own_place or not self.project.kernels else list(self.project.kernels)
        return [Request(entry, self.project.options(entry, self.options)) for entry in entries]

    def is_one_kernel(self, names: Sequence[str]) -> bool:
        """Whether the JSON is that kernel's own document, rather than a list under `kernels`."""
        return len(names) == 1 or (not names and self.requests(names)[0].entry is None)

    def folder(self, name: str) -> Path:
        return self.flags.get("output") or self.project.folder(name)
