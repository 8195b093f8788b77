"""The `export` command packages kernels for use without cutgen."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from cutgen.cli import output
from cutgen.cli.flags import PATH, PATH_OR_NAME, Invocation, builder_flags, kernel_flags
from cutgen.cli.kernels import accept
from cutgen.core.errors import CutgenError, Refused
from cutgen.core.options import OPTIONS
from cutgen.export import folder, leetgpu, names, write
from cutgen.export.library import is_tuned
from cutgen.runtime.kernel import Kernel

_TARGETS = click.Choice(["c", "torch", "leetgpu"], case_sensitive=False)


def _sources(call: Invocation, targets: Sequence[str]) -> list[Kernel | Path]:
    """Opens the folders and then builds the other kernels, so that a bad folder does not wait for a compile."""
    named = [target for target in targets if call.project.names_kernel(target)]
    stored: list[Kernel | Path] = []
    for target in dict.fromkeys(target for target in targets if target not in named):
        if not is_tuned(target):
            stored.append(Kernel.load(target).with_options(**call.options))
        elif others := [name for name in call.options if name != "constant_b" or not call.options[name]]:
            raise Refused(f"{target} is a tuned model, whose choices are all made. Drop {OPTIONS[others[0]].flag}.")
        else:
            stored.append(Path(target))
    if targets and not named:
        return stored
    entries = dict.fromkeys(named or ([] if call.options else call.project.kernels)) or [None]
    accepted = [accept(call, entry) for entry in entries]
    kernels: dict[int, Kernel] = {}
    with output.working(f"building {accepted[0][1] if len(accepted) == 1 else f'{len(accepted)} kernels'}"):
        for index, built in call.builder().build_all([(recipe, name) for recipe, name, _ in accepted]):
            if isinstance(built, CutgenError):
                raise built
            kernels[index] = Kernel(built.artifact)
    return [*stored, *(kernel for _, kernel in sorted(kernels.items()))]


def _solve(call: Invocation, targets: Sequence[str]) -> int:
    given = [*targets, *(OPTIONS[name].flag for name in call.options)]
    if call.flags["name"] is not None:
        given.append("--name")
    if given:
        raise Refused(f"--to leetgpu writes one fixed fp16 `solve`, and takes only -o. Drop {given[0]}.")
    path = leetgpu.write(call.flags["output"] or Path("solve.cu"))
    document = {"name": "solve", "to": "leetgpu", "source": path}
    output.result(call.as_json, document, ["solve", output.line("source", str(path))])
    return 0


@click.command()
@click.argument("targets", nargs=-1, type=PATH_OR_NAME, metavar="[FOLDER|NAME]...")
@click.option("--to", type=_TARGETS, default="c", help="Default: c.")
@click.option("--name", help="The library's name, which starts its symbols. Default: made from the first FOLDER's.")
@click.option("-o", "--output", type=PATH, help="Its folder. Default: generated/NAME-TO.")
@click.option("--no-run", is_flag=True, help="Do not verify untried kernels, even with a GPU present.")
@kernel_flags
@builder_flags
def export(targets: tuple[str, ...], to: str, **flags: Any) -> int:
    """Write a C library or a PyTorch package of kernels, or LeetGPU's solve.cu. Needs no GPU.

    FOLDER is a built kernel or a tuned model, and NAME a kernel in cutgen.toml. With neither, the options describe one.

    \b
    Examples:
      cutgen export generated/Qwen3-8B --to c --name qwen
      cutgen export --activation swiglu --shape 16x8192x4096 --to torch
    """
    call, name = Invocation(flags), flags["name"]
    if to == "leetgpu":
        return _solve(call, targets)
    if name is None:
        name = names.library_name_from(Path(targets[0]).resolve().name) if targets else "kernels"
    names.check_library_name(name)
    destination = flags["output"] or Path("generated", f"{name}-{to}")
    folder.check(destination, name, to)
    sources = _sources(call, targets)
    with output.working(f"exporting {name}") as update:
        verify, promised = not flags["no_run"], bool(flags["constant_b"])
        done = write(to, sources, name, destination, verify, call.ccbin, update, promised)
    evidence = done.evidence
    document = {"name": name, "to": to, "dir": destination, "operations": done.operations}
    facts = {key: evidence[key] for key in ("verified", "timed", "summary", "not_tuned")}
    typed = output.typed(destination.absolute())
    use = f"find_package({name}), with -DCMAKE_PREFIX_PATH={typed}" if to == "c" else f"pip install {typed}"
    lines = [
        name,
        output.line("calls", ", ".join(f"{name}{'_' if to == 'c' else '.'}{own}" for own in done.operations)),
        output.line("evidence", "\n".join(evidence["summary"])),
        *(output.line("left out", f"{layer}: {reason}") for layer, reason in evidence["not_tuned"].items()),
        output.line("folder", str(destination)),
        output.line("use", use),
    ]
    output.result(call.as_json, {**document, "evidence": destination / folder.EVIDENCE, **facts}, lines)
    return 0
