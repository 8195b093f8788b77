"""Makes a built kernel callable from Python."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from cutgen.core.errors import MachineLacks, Refused
from cutgen.core.options import KernelOptions
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families import family
from cutgen.families.launching import relaunched
from cutgen.families.pipeline import open_artifact
from cutgen.jit.artifact import Artifact

if TYPE_CHECKING:
    from cutgen.gpu.calling import Caller
    from cutgen.gpu.profile import Profile
    from cutgen.gpu.verify import Verification


class Kernel:
    """Runs a built kernel. `build` and `load` return one, and it first touches the GPU when it is used."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Kernel":
        return cls(open_artifact(Path(folder)))

    @property
    def spec(self) -> Spec:
        return self.artifact.recipe.spec

    @property
    def config(self) -> Config:
        return self.artifact.recipe.config

    @property
    def launch(self) -> Launch:
        return self.artifact.recipe.launch

    def __repr__(self) -> str:
        return f"<cutgen.Kernel {self.artifact.name}: {self.spec.epilogue or self.spec.family}>"

    def __reduce__(self) -> tuple[type["Kernel"], tuple[Artifact]]:
        return Kernel, (self.artifact,)

    @cached_property
    def _caller(self) -> "Caller":
        from cutgen.gpu.calling import Caller

        return Caller(self.artifact)

    def __call__(self, *operands: Any, out: Any = None, stream: Any = None, **inputs: Any) -> Any:
        """Launches the kernel: a GEMM as `kernel(a, b)`, with the epilogue's inputs by name.

        `b` is K x N, so pass a Linear's `weight.T`. Several outputs come back as a tuple that starts with `out`.
        """
        names = self._caller.positional
        if len(operands) > len(names) or not inputs.keys().isdisjoint(names[: len(operands)]):
            raise Refused(f"this kernel takes {', '.join(names)} in order, each once, and the rest by name.")
        given = dict(zip(names, operands, strict=False)) | inputs
        return self._caller(given if out is None else given | {"out": out}, stream)

    def with_options(self, **options: Unpack[KernelOptions]) -> "Kernel":
        """Returns the same compiled kernel with other launch choices, or another shape to verify and time."""
        artifact, fix = self.artifact, "so it cannot change on a built kernel. Build another."
        recipe = relaunched(artifact.recipe, artifact.supports, options, artifact.report.takes_promise, fix)
        return Kernel(replace(artifact, recipe=recipe))

    def promising(self, constant_b: bool) -> "Kernel":
        """Returns the same compiled kernel with or without the promise that its weights are constant."""
        if constant_b == self.spec.constant_b or not family(self.spec.family).signature(self.spec).constants:
            return self
        if not self.artifact.report.takes_promise:  # only dependent launch lets it read early
            return self if constant_b else self.with_options(pdl=False)
        recipe = replace(self.artifact.recipe, spec=replace(self.spec, constant_b=constant_b))
        return Kernel(replace(self.artifact, recipe=recipe))

    @property
    def problem(self) -> Problem:
        """Returns the size that `verify` and `profile` use."""
        return self.artifact.recipe.problem or family(self.spec.family).default_problem(self.artifact.recipe)

    def why_not_runnable(self) -> str | None:
        """Returns why no GPU here can run this kernel, or None if one can."""
        from cutgen.gpu.kernel import find_device

        try:
            find_device(self.artifact)
        except MachineLacks as error:
            return str(error)
        return None

    def verify(self) -> "Verification":
        """Checks the kernel against float64, in a separate process. Raises KernelFailed if it is wrong."""
        from cutgen.gpu.verify import verify
        from cutgen.gpu.worker import Worker

        with Worker() as worker:
            return worker.call(verify, self.artifact, self.problem)

    def profile(self, baseline: bool = True) -> "Profile":
        """Times the kernel in a separate process, beside cuBLAS where PyTorch is installed."""
        from cutgen.gpu.profile import profile
        from cutgen.gpu.worker import Worker

        with Worker() as worker:
            return worker.call(profile, self.artifact, self.problem, baseline)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes a folder that `load` and the command line can open."""
        return self.artifact.save(Path(folder)).folder
