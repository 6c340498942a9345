"""The layer curve: probe accuracy by layer, with its controls and what the model says."""

import itertools
import os

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cogex.report.panels import by_depth, chance_line, dataset_panels, draw_panels
from cogex.report.style import PALETTE, PROBE_COLOURS
from cogex.schemas.errors import SettingsError


def plot_layers(results: xr.DataTree, path: str | os.PathLike[str] | None = None) -> Figure:
    """Accuracy by layer, from `probe` or `gap`, with a panel for each dataset.

    With `path`, the figure is also saved there, as PNG, PDF or SVG.
    """
    panels = [panel for panel in dataset_panels(results, _draw) if "by_layer" in panel.subject]
    if not panels:
        raise SettingsError("There is no layer curve to draw. Run `cogex extract` first.")
    return draw_panels(panels, path)


def _draw(axes: Axes, result: xr.Dataset) -> None:
    layers = result["layer"].values
    low, high = result["random_by_layer"].values.T
    axes.fill_between(layers, low, high, color="0.88", lw=0, label="random directions, 5–95%")
    chance_line(axes, float(result["chance"]))
    methods = result["probe"].values.tolist()
    taken = [PROBE_COLOURS.get(method) for method in methods]
    spare = itertools.cycle([c for c in PALETTE if c not in taken])
    for method in methods:
        row, colour = result.sel(probe=method), PROBE_COLOURS.get(method) or next(spare)
        chosen, accuracy = int(row["selected_layer"]), float(row["accuracy"])
        label = f"knows: {method} (layer {chosen})"
        axes.plot(layers, row["by_layer"], color=colour, marker=".", label=label)
        error = np.abs(row["interval"].values - accuracy)[:, None]
        axes.errorbar(chosen, accuracy, error, color=colour, marker="o", capsize=3)
    if "says" in result:
        row = result.isel(strategy=0)
        label = f"says: {row['strategy'].item()}"
        axes.axhline(float(row["says"]), color="black", ls="--", label=label)
        if row["unreadable"] > 0:
            label = "says, unreadable at chance"
            axes.axhline(float(row["says_at_chance"]), color="black", ls="-.", lw=0.9, label=label)
    by_depth(axes, "layer (a bar marks the selected one: 95% interval)", "accuracy")
    axes.set_ylim(0, 1.02)
