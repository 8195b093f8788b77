"""The `export` command packages kernels for use without cutgen."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from cutgen import models
from cutgen.cli import output
from cutgen.cli.flags import (
    PATH,
    PATH_OR_NAME,
    Invocation,
    builder_flags,
    kernel_flags,
    parallel_flags,
    plan_of,
    quantise_flag,
)
from cutgen.cli.kernels import accept
from cutgen.core.detection import default_arch
from cutgen.core.errors import CutgenError, Refused
from cutgen.core.options import OPTIONS, parse_options
from cutgen.export import folder, leetgpu, names, write
from cutgen.export.library import Source, Untuned, is_tuned
from cutgen.jit.artifact import MANIFEST
from cutgen.models import packed
from cutgen.runtime.kernel import Kernel

_MODEL_OPTIONS = ("arch", "dtype", "kv_dtype", "constant_b")
_TARGETS = click.Choice(["c", "torch", "leetgpu"], case_sensitive=False)


def _is_built(target: str) -> bool:
    """Returns whether a target is taken for a kernel's or a tune's folder. Any other is a model."""
    path = Path(target)
    if path.is_dir():
        return (
            not any((path / name).exists() for name in ("config.json", packed.FILE_NAME)) or (path / MANIFEST).exists()
        )
    is_hub_name = models.is_hub_name(target) and path.parent.name not in ("", "generated")  # and not a misspelt folder
    return not (path.exists() or is_hub_name)


def _untuned(call: Invocation, target: str) -> Untuned:
    from cutgen.export import untuned

    if others := [name for name in call.options if name not in _MODEL_OPTIONS]:
        raise Refused(f"{OPTIONS[others[0]].flag} describes one kernel, and {target} is a model. Drop it.")
    plan, arch = plan_of(target, call.flags), parse_options(call.options).get("arch") or default_arch().name
    with output.working(f"building the kernels of {plan.name}") as update:
        return untuned.of_model(plan, arch, call.builder(), update, bool(call.flags["constant_b"]))


def _sources(call: Invocation, targets: Sequence[str]) -> list[Source]:
    """Opens the folders and then builds the other kernels, so that a bad folder does not wait for a compile."""
    named = [target for target in targets if call.project.names_kernel(target)]
    others = [target for target in dict.fromkeys(targets) if target not in named]
    unbuilt = [target for target in others if not _is_built(target)]
    if unbuilt and (named or others[1:]):
        raise Refused(
            f"{unbuilt[0]} is not a built kernel or a tuned model. A model is exported alone, so name only it."
        )
    if unbuilt:
        return [_untuned(call, unbuilt[0])]
    if call.flags["tp"] > 1 or call.flags["ep"] > 1 or call.flags["quantise"]:
        raise Refused("--tp, --ep and --quantise apply to a model's config. Name a model, or drop them.")
    stored: list[Source] = []
    for target in others:
        if not is_tuned(target):
            stored.append(Kernel.load(target).with_options(**call.options))
        elif chosen := [name for name in call.options if name != "constant_b" or not call.options[name]]:
            raise Refused(f"{target} is a tuned model, whose choices are all made. Drop {OPTIONS[chosen[0]].flag}.")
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


def _title(path: Path) -> str:
    return path.parent.name if path.name == "config.json" else path.stem if path.is_file() else path.name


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
@click.argument("targets", nargs=-1, type=PATH_OR_NAME, metavar="[MODEL|FOLDER|NAME]...")
@click.option("--to", type=_TARGETS, default="c", help="Default: c.")
@click.option("--name", help="The library's name, which starts its symbols. Default: made from the first FOLDER's.")
@click.option("-o", "--output", type=PATH, help="Its folder. Default: generated/NAME-TO.")
@click.option("--no-run", is_flag=True, help="Do not verify untried kernels, even with a GPU present.")
@parallel_flags
@quantise_flag
@kernel_flags
@builder_flags
def export(targets: tuple[str, ...], to: str, **flags: Any) -> int:
    """Write a C library or a PyTorch package of kernels, or LeetGPU's solve.cu. Needs no GPU.

    MODEL is as for `plan`, or a packed folder, and gets the cost model's kernels. FOLDER is a built kernel or a tuned
    model, and NAME a kernel in cutgen.toml. With none of them, the options describe a kernel.

    \b
    Examples:
      cutgen export Qwen/Qwen3-8B --to c --name qwen
      cutgen export generated/Qwen3-8B --to c --name qwen
      cutgen export --activation swiglu --shape 16x8192x4096 --to torch
    """
    call, name = Invocation(flags), flags["name"]
    if to == "leetgpu":
        return _solve(call, targets)
    if name is None:
        name = names.library_name_from(_title(Path(targets[0]).resolve())) if targets else "kernels"
    names.check_library_name(name)
    destination = flags["output"] or Path("generated", f"{name}-{to}")
    folder.check(destination, name, to)
    sources = _sources(call, targets)
    with output.working(f"exporting {name}") as update:
        verify, promised = not flags["no_run"], bool(flags["constant_b"])
        done = write(to, sources, name, destination, verify, call.ccbin, update, promised)
    evidence = done.evidence
    document = {"name": name, "to": to, "dir": destination, "operations": done.operations}
    facts = {key: evidence[key] for key in ("edited", "verified", "timed", "summary", "not_tuned")}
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
