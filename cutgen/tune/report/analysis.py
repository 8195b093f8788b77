"""Works out what a run's numbers add up to."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from cutgen.core.errors import Refused
from cutgen.core.text import counted
from cutgen.store.results import Point, Results, TrialRecord, mean_of, to_json

FORMAT = 1
REGIMES = {"M up to 64": 64, "M from 65 to 512": 512, "M above 512": float("inf")}

_COMPILED = ("mainloop", "swap", "tile", "warp_tile", "stages", "cluster", "schedule", "smem_swizzle")
_PARAMETERS = (*_COMPILED, "split_k", "raster", "swizzle", "pdl")
_NAMED_IF_SET = {"split_k": "split", "raster": "raster", "swizzle": "swizzle", "smem_swizzle": "smem swizzle"}
_NOT_THE_KERNELS = "the difference is not the kernels' alone"
_COSTS = {"fastest_seconds": "Keeping fewer kernels", "unconstrained_seconds": "Batch invariance"}


@dataclass(frozen=True)
class Effect:
    """Gives the best speed with one value of a parameter, as a share of the best overall, averaged over shapes."""

    regime: str
    parameter: str
    value: str
    speed: float
    shapes: int
    wins: int


def _place(item: Point | TrialRecord) -> tuple[Any, ...]:
    return item.layer, item.m, item.n, item.k, item.batch, *sorted(item.sizes.items())


def listed(sizes: Mapping[str, int]) -> str:
    return "".join(f", {name} {size}" for name, size in sizes.items())


def _value(options: dict[str, str], name: str) -> str | None:
    """Returns a parameter's value as the report shows it, or None where the kernel has no such choice."""
    if "warp_tile" in options:
        return None if name in ("cluster", "schedule") else options[name]
    swapped = options["swap"] == "on"
    splits = swapped and (options["mainloop"], options["cluster"]) == ("cute", "1x1")
    if name == "warp_tile" or (name in ("cluster", "schedule", "raster", "swizzle") and splits):
        return None
    if name == "split_k" and not splits and options["schedule"] != "stream-k":
        return None
    return f"{options[name]} swapped" if name == "tile" and swapped else options[name]


def describe(options: dict[str, str]) -> str:
    """Returns a kernel's choices in a few words, leaving out the usual ones."""
    words, warp_tile = [options["tile"]], options.get("warp_tile")
    if options["mainloop"] == "builder":
        words.append("builder")
    if warp_tile:
        words.append(f"warp tile {warp_tile}")
    elif options["swap"] == "on":
        words.append("swapped")
    if not warp_tile and (options["swap"], options["cluster"], options["schedule"]) != ("on", "1x1", "cooperative"):
        words += [options["schedule"], options["cluster"]]
    words.append(counted(int(options["stages"]), "stage"))
    for name, word in _NAMED_IF_SET.items():
        if options[name] != "auto" and (name, options[name]) != ("split_k", "1"):
            words.append(f"{word} {options[name]}")
    return ", ".join([*words, "no PDL"] if options["pdl"] == "off" and not warp_tile else words)


@dataclass(frozen=True)
class Analysis:
    """Summarises a run. `other` is a second run to set beside it, and `other_name` says where that is."""

    run: Results
    other: Results | None = None
    other_name: str = ""

    def __post_init__(self) -> None:
        if self.other and not any(map(self.counterpart, self.run.points)):
            problem = f"{self.other_name} has no layer and shape in common with this run"
            raise Refused(f"{problem}, so there is nothing to compare.")

    @cached_property
    def layers(self) -> dict[str, list[Point]]:
        """Returns each layer's points. A layer that ran at one M on several routings is listed for each."""
        layers, values = defaultdict(list), defaultdict(set)
        for point in self.run.points:
            for name, size in point.sizes.items():
                values[point.layer, name, point.m, point.batch].add(size)
        varied = {key[:2] for key, sizes in values.items() if len(sizes) > 1}
        for point in self.run.points:
            own = {name: size for name, size in point.sizes.items() if (point.layer, name) in varied}
            layers[point.layer + listed(own)].append(point)
        return {name: sorted(points, key=lambda point: (point.batch, point.m)) for name, points in layers.items()}

    @cached_property
    def baseline_library(self) -> str:
        libraries = sorted({point.baseline_library for point in self.run.points if point.baseline})
        return " and ".join(libraries) or self.run.points[0].baseline_library

    @cached_property
    def _counterparts(self) -> dict[tuple[Any, ...], Point]:
        """Returns the other run's points by layer and shape, and by shape alone since a sweep names no layers."""
        points = self.other.points if self.other else []
        return {_place(point)[1:]: point for point in points} | {_place(point): point for point in points}

    def counterpart(self, point: Point) -> Point | None:
        return self._counterparts.get(_place(point)) or self._counterparts.get(_place(point)[1:])

    def gain(self, point: Point) -> float | None:
        """Returns this run's speed over the other's."""
        counterpart = self.counterpart(point)
        return counterpart.seconds / point.seconds if counterpart else None

    @cached_property
    def model_ratios(self) -> dict[int, float]:
        """Returns the speed-up of all the layers' GEMMs together, at each M that every layer has."""
        by_m: dict[int, list[Point]] = defaultdict(list)
        for point in self.run.points:
            if point.baseline_seconds:
                by_m[point.m].append(point)
        layers = [points[0].layer for points in self.layers.values() if points[0].count]  # not the step's own
        forms = Counter(layers)  # which share the layer's count
        return {
            m: sum(p.count / forms[p.layer] * (p.baseline_seconds or 0) for p in points)
            / sum(p.count / forms[p.layer] * p.seconds for p in points)
            for m, points in sorted(by_m.items())
            if len(points) == len(layers) and len(forms) > 1
        }

    @cached_property
    def effects(self) -> list[Effect]:
        by_place: dict[tuple[Any, ...], list[tuple[float, dict[str, str]]]] = defaultdict(list)
        for trial in self.run.trials:
            by_place[_place(trial)] += [(trial.seconds, trial.options)] if trial.seconds else []
        speeds: dict[tuple[int, int, str], list[float]] = defaultdict(list)
        for place, timed in by_place.items():
            regime = next(index for index, limit in enumerate(REGIMES.values()) if place[1] <= limit)
            timed.sort(key=lambda trial: trial[0], reverse=True)
            for index, name in enumerate(_PARAMETERS):
                best = {value: seconds for seconds, options in timed if (value := _value(options, name))}
                for value, seconds in best.items() if len(best) > 1 else ():
                    speeds[regime, index, value].append(min(best.values()) / seconds)
        ordered = sorted(speeds.items(), key=lambda item: (*item[0][:2], -(mean_of(item[1]) or 0), item[0][2]))
        return [
            Effect(list(REGIMES)[regime], _PARAMETERS[index], value, mean_of(own) or 0, len(own), own.count(1.0))
            for (regime, index, value), own in ordered
        ]

    @property
    def failures(self) -> list[TrialRecord]:
        return [trial for trial in self.run.trials if trial.failure]

    def headlines(self) -> list[str]:
        run, points = self.run, self.run.points
        lines = [
            f"{run.card}, nvcc {run.toolchain['nvcc']}: {counted(len(run.trials), 'trial')} in {run.seconds:.0f} s, "
            f"{len(self.failures)} failed; {counted(run.kernels, 'kernel')} kept, each verified."
        ]
        if ratios := [point.ratio for point in points if point.ratio]:
            spread = f" as a geometric mean, from {min(ratios):.2f}x to {max(ratios):.2f}x"
            lines.append(f"Against {self.baseline_library}: {mean_of(ratios):.3f}x{spread if ratios[1:] else ''}.")
        for why in filter(None, dict.fromkeys(point.why_no_baseline for point in points)):
            lines.append(f"No comparison with {self.baseline_library}: {why}")
        for name, own in self.layers.items():
            if spans := _spans(own):
                lines.append(f"{name}: keep {own[0].baseline_library} at M = {spans}.")
        for field, what in _COSTS.items():
            costs = [(point.seconds / getattr(point, field), point) for point in points if getattr(point, field)]
            if costs and (field == "unconstrained_seconds" or any(cost != 1 for cost, _ in costs)):
                worst, where = max(costs, key=lambda pair: pair[0])
                average = (mean_of(cost for cost, _ in costs) or 1) - 1
                most = f"{worst - 1:.1%} at most ({where.layer}, M = {where.m})"
                lines.append(f"{what} costs {average:.1%} on average, and {most}.")
        if self.other:
            gains = [gain for point in points if (gain := self.gain(point))]
            shared = counted(len(gains), "shared shape")
            lines.append(f"Against {self.other_name}: {mean_of(gains):.3f}x over {shared}.")
            ours, theirs = ({"card": own.card, "nvcc": own.toolchain["nvcc"]} for own in (run, self.other))
            for what in (what for what in ours if ours[what] != theirs[what]):
                lines.append(f"That run had another {what}, {theirs[what]}, so {_NOT_THE_KERNELS}.")
        return lines + [f"{name} was not tuned: {why}" for name, why in run.not_tuned.items()] + run.notes

    def row(self, point: Point) -> dict[str, Any]:
        row = asdict(point) | {"tflops": point.tflops, "tb_per_second": point.tb_per_second}
        row |= {"ratio": point.ratio, "advice": point.advice}
        if self.other:
            other = self.counterpart(point)
            row |= {"other_seconds": other and other.seconds, "other_ratio": other and other.ratio}
            row["gain"] = self.gain(point)
        return row

    def to_json(self) -> dict[str, Any]:
        run = self.run
        return {
            "kind": "report",
            "format": FORMAT,
            **{name: getattr(run, name) for name in ("title", "card", "toolchain", "ceilings", "seconds", "kernels")},
            "trials": len(run.trials),
            "ratio": mean_of(point.ratio for point in run.points),
            "model_ratios": self.model_ratios,
            "summary": self.headlines(),
            "points": [self.row(point) for points in self.layers.values() for point in points],
            "effects": [asdict(effect) for effect in self.effects],
            "failures": list(map(to_json, self.failures)),
            "not_tuned": run.not_tuned,
            "compared_with": self.other_name or None,
        }


def _spans(points: Sequence[Point]) -> str:
    """Returns the ranges of measured M at which the baseline won."""
    runs = (list(run) for slower, run in itertools.groupby(points, lambda point: (point.ratio or 1) < 1) if slower)
    return ", ".join(f"{run[0].m} to {run[-1].m}" if run[1:] else str(run[0].m) for run in runs)
