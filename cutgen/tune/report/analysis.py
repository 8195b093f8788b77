"""What a run's numbers add up to."""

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

_PARAMETERS = (
    "mainloop",
    "swap",
    "tile",
    "warp_tile",
    "stages",
    "cluster",
    "schedule",
    "smem_swizzle",
    "split_k",
    "raster",
    "swizzle",
    "pdl",
)


@dataclass(frozen=True)
class Effect:
    """The best kernel with this value, as a share of the best speed, averaged over the shapes where it was tried."""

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
    """None where the kernel has no such choice."""
    if "warp_tile" in options:
        return None if name in ("cluster", "schedule") else options[name]
    swapped = options["swap"] == "on"
    splits = swapped and (options["mainloop"], options["cluster"]) == ("cute", "1x1")
    if name == "warp_tile" or (name in ("cluster", "schedule", "raster", "swizzle") and splits):
        return None
    if name == "split_k" and not splits and options["schedule"] != "stream-k":
        return None
    return options[name] + " swapped" * (name == "tile" and swapped)


def describe(options: dict[str, str]) -> str:
    """A kernel's choices in a few words, leaving out the usual ones."""
    words = [options["tile"], *["builder"] * (options["mainloop"] == "builder")]
    if warp_tile := options.get("warp_tile"):
        words.append(f"warp tile {warp_tile}")
    else:
        swapped = options["swap"] == "on"
        words += ["swapped"] * swapped + [options["schedule"], options["cluster"]] * (
            not swapped or options["cluster"] != "1x1"
        )
    words.append(counted(int(options["stages"]), "stage"))
    unusual = {"split_k": "split", "raster": "raster", "swizzle": "swizzle", "smem_swizzle": "smem swizzle"}
    words += [
        f"{word} {options[name]}"
        for name, word in unusual.items()
        if options[name] != "auto" and (name, options[name]) != ("split_k", "1")
    ]
    return ", ".join(words + ["no PDL"] * (options["pdl"] == "off" and not warp_tile))


@dataclass(frozen=True)
class Analysis:
    """`other` is a second run to set beside this one, and `other_name` says where it is."""

    run: Results
    other: Results | None = None
    other_name: str = ""

    def __post_init__(self) -> None:
        if self.other and not any(map(self.counterpart, self.run.points)):
            raise Refused(
                f"{self.other_name} has no layer and shape in common with this run, so there is nothing to compare."
            )

    @cached_property
    def layers(self) -> dict[str, list[Point]]:
        """A layer that ran at one M with several values of a size, such as the routing's skew, is listed for each."""
        found, values = defaultdict(list), defaultdict(set)
        for point in self.run.points:
            for name, size in point.sizes.items():
                values[point.layer, name, point.m, point.batch].add(size)
        varied = {key[:2] for key, sizes in values.items() if len(sizes) > 1}
        for point in self.run.points:
            own = {name: size for name, size in point.sizes.items() if (point.layer, name) in varied}
            found[point.layer + listed(own)].append(point)
        return {name: sorted(points, key=lambda point: (point.batch, point.m)) for name, points in found.items()}

    @cached_property
    def baseline_library(self) -> str:
        return (
            " and ".join(sorted({point.baseline_library for point in self.run.points if point.baseline}))
            or self.run.points[0].baseline_library
        )

    @cached_property
    def _counterparts(self) -> dict[tuple[Any, ...], Point]:
        """By layer and shape; and by shape alone, since a sweep's layers have no names."""
        points = self.other.points if self.other else []
        return {_place(point)[1:]: point for point in points} | {_place(point): point for point in points}

    def counterpart(self, point: Point) -> Point | None:
        return self._counterparts.get(_place(point)) or self._counterparts.get(_place(point)[1:])

    def gain(self, point: Point) -> float | None:
        """This run's speed over the other's."""
        counterpart = self.counterpart(point)
        return counterpart.seconds / point.seconds if counterpart else None

    @cached_property
    def model_ratios(self) -> dict[int, float]:
        """At each M that every layer has, the speed-up of all their GEMMs together."""
        by_m: dict[int, list[Point]] = defaultdict(list)
        for point in self.run.points:
            by_m[point.m] += [point] * bool(point.baseline_seconds)
        forms = Counter(points[0].layer for points in self.layers.values())  # which share the layer's count
        return {
            m: sum(p.count / forms[p.layer] * (p.baseline_seconds or 0) for p in points)
            / sum(p.count / forms[p.layer] * p.seconds for p in points)
            for m, points in sorted(by_m.items())
            if len(points) == len(self.layers) and len(forms) > 1
        }

    @cached_property
    def effects(self) -> list[Effect]:
        cells: dict[tuple[Any, ...], list[tuple[float, dict[str, str]]]] = defaultdict(list)
        for trial in self.run.trials:
            cells[_place(trial)] += [(trial.seconds, trial.options)] if trial.seconds else []
        speeds: dict[tuple[int, int, str], list[float]] = defaultdict(list)
        for place, timed in cells.items():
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
            spread = f" as a geometric mean, from {min(ratios):.2f}x to {max(ratios):.2f}x" * (len(ratios) > 1)
            lines.append(f"Against {self.baseline_library}: {mean_of(ratios):.3f}x{spread}.")
        lines += [
            f"No comparison with {self.baseline_library}: {why}"
            for why in dict.fromkeys(p.why_no_baseline for p in points)
            if why
        ]
        for name, own in self.layers.items():
            if spans := _spans(own):
                lines.append(f"{name}: keep {own[0].baseline_library} at M = {spans}.")
        for field, what in (
            ("fastest_seconds", "Keeping fewer kernels"),
            ("unconstrained_seconds", "Batch invariance"),
        ):
            costs = [(point.seconds / getattr(point, field), point) for point in points if getattr(point, field)]
            if costs and (field == "unconstrained_seconds" or any(cost != 1 for cost, _ in costs)):
                worst, where = max(costs, key=lambda pair: pair[0])
                average = (mean_of(cost for cost, _ in costs) or 1) - 1
                most = f"{worst - 1:.1%} at most ({where.layer}, M = {where.m})"
                lines.append(f"{what} costs {average:.1%} on average, and {most}.")
        if self.other:
            gains = [gain for point in points if (gain := self.gain(point))]
            lines.append(
                f"Against {self.other_name}: {mean_of(gains):.3f}x over {counted(len(gains), 'shared shape')}."
            )
            for what, ours, theirs in (
                ("card", run.card, self.other.card),
                ("nvcc", run.toolchain["nvcc"], self.other.toolchain["nvcc"]),
            ):
                lines += [f"That run had another {what}, {theirs}, so the difference is not the kernels' alone."] * (
                    ours != theirs
                )
        return lines + [f"{name} was not tuned: {why}" for name, why in run.not_tuned.items()] + run.notes

    def row(self, point: Point) -> dict[str, Any]:
        found = {
            **asdict(point),
            "tflops": point.flops / point.seconds / 1e12,
            "tb_per_second": point.bytes / point.seconds / 1e12,
            "ratio": point.ratio,
            "advice": point.advice,
        }
        if self.other:
            counterpart = self.counterpart(point)
            found |= {
                "other_seconds": counterpart and counterpart.seconds,
                "other_ratio": counterpart and counterpart.ratio,
                "gain": self.gain(point),
            }
        return found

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
    """The runs of measured M at which the baseline won."""
    runs = (list(run) for slower, run in itertools.groupby(points, lambda point: (point.ratio or 1) < 1) if slower)
    return ", ".join(f"{run[0].m} to {run[-1].m}" if run[1:] else str(run[0].m) for run in runs)
