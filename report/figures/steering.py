"""Dose-response curves: what steering changes at each strength."""

from functools import partial

import numpy as np
import xarray as xr

from cogex.analyze.core.labels import Array
from cogex.report.figures.common import panel_of
from cogex.report.frames import per_dataset, records
from cogex.report.render.chart import Chart, Panel
from cogex.report.render.colours import BLACK, BLUE

#: The measures of a sweep, and what tables and figures call them.
LABELS = {
    "accuracy": "accuracy",
    "called_correct": 'verdicts that are "correct"',
    "unreadable": "unreadable replies",
}
_GREY = "0.6"


def sweeps(result: xr.Dataset) -> list[xr.Dataset]:
    """Split a result into the doses that steer with one direction, the unsteered run first."""
    numbers = result["sweep"].values
    return [result.isel(dose=numbers == number) for number in np.unique(numbers)]


def shown_measures(sweep: xr.Dataset) -> list[str]:
    """List the measures that a sweep has. Without verdicts, a share of zero unreadable is none."""
    measures = [measure for measure in LABELS if sweep[measure].notnull().any()]
    if "called_correct" in measures or sweep["unreadable"].any():
        return measures
    return [measure for measure in measures if measure != "unreadable"]


def steering_panels(results: xr.DataTree) -> list[Panel]:
    panels = []
    for name, result in per_dataset(results).items():
        for sweep in sweeps(result):
            for measure in shown_measures(sweep):
                draw = partial(_draw, measure=measure)
                panels.append(panel_of(f"{name}: {_title(sweep)}", draw, sweep))
    return panels


def _title(sweep: xr.Dataset) -> str:
    dose = records(sweep, "dose")[0]
    method, _, _ = dose["source"].partition(",")
    questions = "held-out questions" if dose["selecting"] else "questions"
    return f"{method} at layer {dose['layers']} ({dose['asked']} {questions})"


def _placed(sweep: xr.Dataset) -> xr.Dataset:
    """Sort the doses from left to right, and give each its `place`, and whether it is `on_scale`.

    Added directions lie on a scale of strength. Any other run has a place to the right of that.
    """
    actions, strengths = sweep["action"].values, sweep["strength"].values
    on_scale = np.isin(actions, ["add", "unsteered"]) & ("add" in actions)
    step = 1.0
    if on_scale.any():
        step = np.ptp(strengths[on_scale]) / 4 or 1.0
    end_of_scale = strengths[on_scale].max(initial=0)
    places = strengths.astype(float)
    places[~on_scale] = end_of_scale + step * np.arange(1, np.sum(~on_scale) + 1)
    return sweep.assign(place=("dose", places), on_scale=("dose", on_scale)).sortby("place")


def _draw(chart: Chart, sweep: xr.Dataset, measure: str) -> None:
    sweep = _placed(sweep)
    places, on_scale = sweep["place"].values, sweep["on_scale"].values
    values = sweep[measure].values
    unsteered = values[sweep["action"].values == "unsteered"][0]
    chart.level("unsteered", unsteered, color=BLACK, ls="--", lw=1)
    _draw_random(chart, sweep, values, sweep[f"{measure}_random"].values)

    series = "with 95% interval of the change"
    interval = unsteered + sweep[f"{measure}_change_adjusted_interval"].values
    for doses, draw in ((on_scale, chart.line), (~on_scale, chart.dots)):
        if doses.any():
            draw(
                series, places[doses], values[doses], interval[doses], color=BLUE, marker="o", ms=5
            )

    ticks = [_tick(d["action"], d["strength"], d["on_scale"]) for d in records(sweep, "dose")]
    chart.name_ticks("x", ticks, at=places)
    chart.label_values(LABELS[measure], (-0.02, 1.02))
    chart.axes.set_xlabel("strength, in standard deviations" if on_scale.any() else "")
    chart.axes.margins(x=0.1)


def _draw_random(chart: Chart, sweep: xr.Dataset, values: Array, ranges: Array) -> None:
    """Shade the range that random directions give. `ranges` is (dose, 2)."""
    count = int(sweep["random_count"].max())
    if not count:
        return
    series = f"range of {count} random direction{'s' if count > 1 else ''}"
    places, on_scale = sweep["place"].values, sweep["on_scale"].values
    # The band narrows to a point at the unsteered run, which has no random directions.
    ranges = np.where(np.isnan(ranges), values[:, None], ranges)
    chart.band(series, places[on_scale], ranges[on_scale], color=_GREY, alpha=0.5, lw=1.5)
    apart = ~on_scale & (sweep["action"].values != "unsteered")
    chart.ranges(series, places[apart], ranges[apart], legend=False, color=_GREY, alpha=0.5, lw=14)


def _tick(action: str, strength: float, on_scale: bool) -> str:
    if on_scale:
        return f"{strength:g}"
    if action == "kappa":
        return f"KAPPA,\nstrength {strength:g}"
    return action.replace(", ", ",\n")
