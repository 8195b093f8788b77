"""The command line parses flags, calls the library and prints the result."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from cutgen import __version__
from cutgen.cli.flags import SectionedCommand
from cutgen.cli.output import print_json
from cutgen.core.errors import CutgenError, os_errors

_MODULES = {
    **dict.fromkeys(("check", "gen", "build", "verify", "profile"), "kernels"),
    **dict.fromkeys(("sweep", "tune"), "tuning"),
    **dict.fromkeys(("plan", "report"), "reports"),
    **dict.fromkeys(("doctor", "cache"), "machine"),
    "export": "exports",
    "pack": "packing",
    "layout": "layouts",
    "swizzle": "swizzles",
    "ladder": "ladder",
}


class _Commands(click.Group):
    """This group imports a command's module on demand, so that `check` does not wait for the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_MODULES, *self.commands})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For a misspelt name, all are loaded, so that click can suggest one.
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:
            command = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
            if not isinstance(command, click.Group):
                command = SectionedCommand(name, callback=command.callback, params=command.params, help=command.help)
            self.add_command(command)
        return super().get_command(ctx, cmd_name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="cutgen")
def cli() -> None:
    """Generate, compile, verify and time fused CUTLASS and CuTe kernels.

    Exit status: 0 done; 1 a kernel was wrong or failed; 2 the request was refused; 3 the machine lacks something.

    \b
    Examples:
      cutgen doctor
      cutgen build --shape 16x28672x4096 --activation swiglu
    """


def main(args: Sequence[str] | None = None) -> NoReturn:
    args = sys.argv[1:] if args is None else args
    try:
        with os_errors():
            sys.exit(cli.main(args, "cutgen", standalone_mode=False) or 0)
    except click.Abort:
        message, status = "interrupted", 130
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
        error.show()
    except CutgenError as error:
        message, status = str(error), error.exit_status
        click.echo(f"error: {message}", err=True)
    try:
        if "--json" in args:
            print_json({"ok": False, "error": message})
        sys.stdout.flush()
    except (OSError, CutgenError):  # Python would try once more on its way out, and change the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
