"""What skipping transformer blocks does to accuracy, to logits and to the next token."""

import math

import xarray as xr

from cogex.report.figures.common import ACCURACY_LIMITS, kl_axis, panel_of
from cogex.report.frames import per_dataset
from cogex.report.render.chart import Chart, Panel
from cogex.report.render.colours import BLACK, BLUE, GREEN


def ablation_panels(results: xr.DataTree) -> list[Panel]:
    panels = []
    for name, result in per_dataset(results).items():
        for run, trials in trials_by_run(result).items():
            panels += [
                panel_of(f"{name}, {run}: accuracy", _draw_accuracy, trials),
                panel_of(f"{name}, {run}: next token", _draw_divergence, trials),
                panel_of(f"{name}, {run}: option logits", _draw_logits, trials),
            ]
        if "gradient_cosine" in result:
            title = f"{name}: adjacent gradients (Claim C.5)"
            panels.append(panel_of(title, draw_gradients, result))
    return panels


def trials_by_run(result: xr.Dataset) -> dict[str, xr.Dataset]:
    if "run" not in result:
        return {}
    runs = result["run"].values
    return {str(run): result.isel(trial=runs == run) for run in dict.fromkeys(runs)}


def _name_trials(chart: Chart, trials: xr.Dataset) -> range:
    """Name each trial by the blocks that it skips, and return their places."""
    names = trials["skipped"].values.tolist()
    chart.name_ticks("x", names)
    characters_needed = len(names) * (1 + max(map(len, names)))
    step = math.ceil(characters_needed / chart.characters)
    chart.axes.set_xticks(range(0, len(names), step))
    chart.axes.set(xlim=(-0.7, len(names) - 0.3), xlabel="transformer blocks skipped")
    return range(len(names))


def _draw_accuracy(chart: Chart, trials: xr.Dataset) -> None:
    places = _name_trials(chart, trials)
    whole = float(trials["whole_accuracy"][0])
    series = "skipped; 95% interval\nof the change"
    interval = whole + trials["change_adjusted_interval"]
    chart.dots(series, places, trials["ablated_accuracy"], interval, color=BLUE, ms=5)
    chart.level("whole model", whole, color=BLACK, ls="--")
    chart.chance(float(trials["guess"][0]))
    chart.label_values(f"accuracy ({int(trials['asked'][0])} questions)", ACCURACY_LIMITS)


def _draw_divergence(chart: Chart, trials: xr.Dataset) -> None:
    chart.dots("", _name_trials(chart, trials), trials["kl"], color=BLUE)
    kl_axis(chart, trials["kl"])


def _draw_logits(chart: Chart, trials: xr.Dataset) -> None:
    chart.dots("skipped", _name_trials(chart, trials), trials["option_logit"], color=BLUE)
    chart.level("whole model", float(trials["whole_option_logit"][0]), color=BLACK, ls="--")
    chart.label_values("mean option logit")


def draw_gradients(chart: Chart, result: xr.Dataset) -> None:
    cosines = result["gradient_cosine"]
    chart.line("", result["block"], cosines, color=GREEN)
    chart.count_along("x", "transformer block")
    chart.label_values("cosine, at input and output", (min(0, float(cosines.min())), 1.02))
