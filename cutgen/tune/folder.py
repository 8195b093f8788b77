"""Writes a tune into its folder, which keeps the layers that earlier tunes of the same model left there."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from cutgen.core.errors import Refused, quoted
from cutgen.core.files import Folder
from cutgen.families.pipeline import open_artifact
from cutgen.jit.artifact import MANIFEST, Artifact, check_destination
from cutgen.models.layer import Plan
from cutgen.models.step import calls_of, step_or_reason
from cutgen.store import dispatch, results
from cutgen.store.dispatch import Dispatch
from cutgen.store.results import Results

_OTHER_FOLDER = "It is left alone; choose another folder with -o."


class TunedFolder:
    """Receives the layers named by `tuned_now`. Opening it refuses a folder that would lose anything."""

    def __init__(self, path: Path, plan: Plan, tuned_now: Collection[str]) -> None:
        self._path, self._layers = path, {layer.name: layer for layer in calls_of(plan, step_or_reason(plan)[0])}
        Folder(path).check([dispatch.FILE_NAME, results.FILE_NAME])
        self._table = Dispatch.open(path) if (path / dispatch.FILE_NAME).exists() else Dispatch("", {}, {}, {})
        self._results = Results.open(path) if (path / results.FILE_NAME).exists() else None
        self._kept = {name: route for name, route in self._table.layers.items() if name not in tuned_now}
        self._kept_archs = set()
        for name, route in self._table.layers.items():
            recipe = open_artifact(self._kernel(route.rows[0].kernel)).recipe
            if name not in self._layers or not self._layers[name].is_run_by(recipe, route.n, route.k, route.sizes):
                raise Refused(
                    f"{path} holds another model's tune: {plan.name} has no such layer as its {quoted(name)}. "
                    + _OTHER_FOLDER
                )
            if name in self._kept:
                self._kept_archs.add(recipe.config.arch)

    def _kernel(self, name: str) -> Path:
        return self._path / dispatch.KERNELS / name

    def check_chip(self, card: str, arch: str) -> None:
        if self._kept and (self._table.card, self._kept_archs) != (card, {arch}):
            raise Refused(
                f"the other layers in {self._path} were tuned for {min(self._kept_archs)} on {self._table.card}, and "
                f"this run is for {arch} on {card}. Tune them all, or choose another folder with -o."
            )

    def update(self, table: Dispatch, artifacts: Sequence[Artifact], measured: Results) -> Results:
        """Writes the kernels first and removes the old table's last, so that the folder loads at every moment."""
        routes = self._kept | table.layers
        table = replace(table, layers={name: routes[name] for name in self._layers if name in routes})
        for artifact in artifacts:
            check_destination(self._kernel(artifact.name))
        for artifact in artifacts:
            artifact.save(self._kernel(artifact.name))
        table.save(self._path)
        for name in self._table.kernels - table.kernels:
            Folder(self._kernel(name), MANIFEST).remove()
        if self._kept and (old := self._results):
            points = [point for point in old.points if point.layer in self._kept] + measured.points
            measured = replace(
                measured,
                kernels=len(table.kernels),
                layers={name: own for name, own in old.layers.items() if name in self._kept} | measured.layers,
                points=sorted(points, key=lambda point: list(self._layers).index(point.layer)),
                trials=[trial for trial in old.trials if trial.layer in self._kept] + measured.trials,
            )
        measured.save(self._path)
        return measured
