"""Keeps the results of `build`, `verify` and `profile` in the kernel's folder, as evidence for an export."""

from dataclasses import asdict
from typing import Any

from cutgen.core.documents import read_stored, write_stored
from cutgen.core.files import digest
from cutgen.core.spec import Problem
from cutgen.jit.artifact import COMPILED, Artifact

FILE_NAME = "runs.json"
FORMAT = 1
_KEPT = 200

Run = dict[str, Any]


def code_of(artifact: Artifact) -> str:
    """Returns a hash of all that runs, so that evidence about a folder's earlier kernel is never reused.

    An edited source counts too: it states the Spec, which may change while the compiled code does not.
    """
    files = sorted(artifact.files.items())
    return digest(b"".join(content for name, content in files if name in COMPILED or artifact.edited))[:24]


def _of_code(artifact: Artifact) -> list[Run]:
    path, code = artifact.folder / FILE_NAME, code_of(artifact)

    def parse(data: dict[str, Any]) -> list[Run]:
        kinds = {"code": str, "launch": dict, "problem": dict, "stage": str, "passed": bool, "result": dict}
        return [{key: kind(run[key]) for key, kind in kinds.items()} for run in data["runs"] if run["code"] == code]

    return read_stored(path, "runs", FORMAT, parse) if path.exists() else []


def results_of(artifact: Artifact, stage: str) -> list[dict[str, Any]]:
    """Returns the results of one stage that this code passed with these launch choices, oldest first."""
    wanted = stage, asdict(artifact.recipe.launch), True
    return [run["result"] for run in _of_code(artifact) if (run["stage"], run["launch"], run["passed"]) == wanted]


def failures_of(artifact: Artifact) -> list[str]:
    """Returns what this code got wrong, with any launch choices."""
    return [str(run["result"].get("error")) for run in _of_code(artifact) if not run["passed"]]


def record(artifact: Artifact, problem: Problem, stage: str, result: dict[str, Any], passed: bool = True) -> None:
    """Records a verification or a profile, in place of an earlier one of the same stage, launch and size."""
    what = {"code": code_of(artifact), "launch": asdict(artifact.recipe.launch), "problem": problem.to_json()}
    what["stage"] = stage
    others = [run for run in _of_code(artifact) if any(run[key] != value for key, value in what.items())]
    runs = [*others[-_KEPT:], {**what, "passed": passed, "result": result}]
    write_stored(artifact.folder / FILE_NAME, "runs", FORMAT, {"runs": runs})
