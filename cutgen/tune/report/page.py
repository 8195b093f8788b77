"""Renders the report as one self-contained HTML page, which has no scripts and fetches nothing."""

import base64
import importlib.util
import itertools
from typing import Any

from cutgen.jit.render import render
from cutgen.tune.report import tables
from cutgen.tune.report.analysis import Analysis, describe

NO_CHARTS = "The charts need matplotlib: pip install matplotlib."
_VALUES_SHOWN = 10
_FAILURES_SHOWN = 50


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def to_html(analysis: Analysis) -> str:
    def chart(name: str, *args: object) -> str | None:
        if not can_draw() or not args[0]:
            return None
        from cutgen.tune.report import charts

        return "data:image/svg+xml;base64," + base64.b64encode(getattr(charts, name)(*args)).decode()

    layers = []
    for name, points in analysis.layers.items():
        counterparts = [counterpart for point in points if (counterpart := analysis.counterpart(point))]
        ratios = ([(point.m, point.ratio) for point in own if point.ratio] for own in (points, counterparts))
        layer = {"heading": tables.heading(name, *points), "rows": [tables.cells(analysis, point) for point in points]}
        baselines = sorted({point.baseline for point in points if point.baseline})
        speed_up = chart("speed_up", *ratios, points[0].baseline_library)
        layers.append({**layer, "baselines": baselines, "chart": speed_up})
    effects: dict[str, list[dict[str, Any]]] = {}
    for (regime, parameter), group in itertools.groupby(analysis.effects, lambda e: (e.regime, e.parameter)):
        commonest = sorted(group, key=lambda effect: (-effect.wins, -effect.shapes))[:_VALUES_SHOWN]
        shown = sorted(commonest, key=lambda effect: -effect.speed)
        effects.setdefault(regime, []).append({"parameter": parameter, "shown": shown, "chart": chart("effect", shown)})
    context = {
        "run": analysis.run,
        "headlines": analysis.headlines() + ([] if can_draw() else [NO_CHARTS]),
        "model_chart": chart("speed_up", list(analysis.model_ratios.items()), (), analysis.baseline_library),
        "baseline_library": analysis.baseline_library,
        "layers": layers,
        "roofline": chart("roofline", analysis),
        "effects": effects,
        "failures": [(trial, describe(trial.options)) for trial in analysis.failures[:_FAILURES_SHOWN]],
        "failure_count": len(analysis.failures),
    }
    return render("report.html.j2", context)
