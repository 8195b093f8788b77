"""The commands that work on the machine: doctor and cache."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from cutgen.cli.doctor import examine
from cutgen.cli.flags import Invocation, compiler_flags, config_flag, json_flag
from cutgen.cli.output import echo, print_json
from cutgen.core.errors import MachineLacks
from cutgen.jit.artifact import Artifact
from cutgen.jit.cache import Cache, default_root


@click.command()
@click.argument("folder", required=False, type=click.Path(path_type=Path))
@compiler_flags
@config_flag
@json_flag
def doctor(folder: Path | None, **flags: Any) -> int:
    """Report the compilers, headers, driver and GPU, with a fix for each problem.

    Exits with 3 if this machine cannot build; or, given a built kernel's FOLDER, if it cannot run that kernel.
    """
    call = Invocation(flags)
    checks = examine(call.compiler("nvcc"), call.compiler("ccbin"), Artifact.open(folder) if folder else None)
    can_build, can_run = (all(check.ok for check in checks if check.needed_to == what) for what in ("build", "run"))
    ok = checks[-1].ok if folder else can_build
    if call.as_json:
        print_json(
            {"ok": ok, "can_build": can_build, "can_run": can_run, "checks": [asdict(check) for check in checks]}
        )
    else:
        for check in checks:
            echo(f"{'ok' if check.ok else 'PROBLEM':<9}{check.name:<16} {check.detail}")
        builds, runs = ("can" if able else "cannot" for able in (can_build, can_run))
        echo(f"\nThis machine {builds} build kernels, and {runs} run them.")
    return 0 if ok else MachineLacks.exit_status


@click.group()
def cache() -> None:
    """List or clear compiled kernels. To move them to another machine, copy the folder."""


@cache.command("list")
@json_flag
def list_entries(as_json: bool) -> None:
    """List the compiled kernels."""
    root = default_root()
    entries: list[dict[str, Any]] = [
        {
            "name": entry.name,
            "dir": entry.folder,
            "bytes": sum(map(len, entry.files.values())),
            "toolchain": entry.toolchain,
        }
        for entry in Cache(root).entries()
    ]
    if as_json:
        print_json({"ok": True, "dir": root, "entries": entries})
        return
    for entry in entries:
        echo("{name:<48} {bytes:>11,} bytes  nvcc {toolchain[nvcc]}  {dir}".format(**entry))
    echo(f"{len(entries)} in {root}")


@cache.command()
@json_flag
def clear(as_json: bool) -> None:
    """Delete the compiled kernels."""
    root = default_root()
    removed = Cache(root).clear()
    if as_json:
        print_json({"ok": True, "dir": root, "removed": removed})
    else:
        echo(f"removed {removed} from {root}")


@cache.command()
def path() -> None:
    """Print the cache's folder."""
    echo(str(default_root()))
