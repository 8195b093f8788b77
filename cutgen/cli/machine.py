"""These commands work on the machine: doctor and cache."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from cutgen.cli.doctor import examine
from cutgen.cli.flags import PATH, Invocation, compiler_flags, invocation_flags, json_flag
from cutgen.cli.output import echo, result
from cutgen.core.errors import MachineLacks
from cutgen.jit.artifact import Artifact
from cutgen.jit.cache import Cache, default_root


@click.command()
@click.argument("folder", required=False, type=PATH)
@compiler_flags
@invocation_flags
def doctor(folder: Path | None, **flags: Any) -> int:
    """Report the compilers, headers, driver and GPU, with a fix for each problem.

    Exits with 3 if this machine cannot build; or, given a built kernel's FOLDER, if it cannot run that kernel.

    \b
    Examples:
      cutgen doctor
      cutgen doctor generated/bias_gelu
    """
    call = Invocation(flags)
    checks = examine(call.nvcc, call.ccbin, Artifact.open(folder) if folder else None)
    can_build, can_run = (all(check.ok for check in checks if check.needed_to == what) for what in ("build", "run"))
    ok = checks[-1].ok if folder else can_build
    builds, runs = ("can" if able else "cannot" for able in (can_build, can_run))
    lines = [f"{'ok' if check.ok else 'PROBLEM':<9}{check.name:<16} {check.detail}" for check in checks]
    document = {"ok": ok, "can_build": can_build, "can_run": can_run, "checks": [asdict(check) for check in checks]}
    result(call.as_json, document, [*lines, f"\nThis machine {builds} build kernels, and {runs} run them."])
    return 0 if ok else MachineLacks.exit_status


@click.group()
def cache() -> None:
    """List or clear compiled kernels. To move them to another machine, copy the folder.

    \b
    Examples:
      cutgen cache list
      cutgen cache path
      cutgen cache clear
    """


@cache.command("list")
@json_flag
def list_entries(as_json: bool) -> None:
    """List the compiled kernels."""
    root = default_root()
    entries: list[dict[str, Any]] = [
        {"name": own.name, "dir": own.folder, "bytes": sum(map(len, own.files.values())), "toolchain": own.toolchain}
        | {"edited": own.edited}
        for own in Cache(root).entries()
    ]
    lines = [
        "{:<48} {bytes:>11,} bytes  nvcc {toolchain[nvcc]}  {dir}".format(
            f"{entry['name']} (edited)" if entry["edited"] else entry["name"], **entry
        )
        for entry in entries
    ]
    result(as_json, {"dir": root, "entries": entries}, [*lines, f"{len(entries)} in {root}"])


@cache.command()
@json_flag
def clear(as_json: bool) -> None:
    """Delete the compiled kernels."""
    root = default_root()
    removed = Cache(root).clear()
    result(as_json, {"dir": root, "removed": removed}, [f"removed {removed} from {root}"])


@cache.command()
def path() -> None:
    """Print the cache's folder."""
    echo(str(default_root()))
