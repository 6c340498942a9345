"""Figures that are a grid of titled panels. They need no display."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cogex.report.style import BLACK, PROBE_COLOURS, finish, save_figure
from cogex.schemas.errors import SettingsError


@dataclass(frozen=True)
class Panel:
    title: str
    draw: Callable[[Axes, Any], None]
    #: What `draw` is given after the axes.
    subject: Any


def dataset_panels(
    results: xr.DataTree, draw: Callable[[Axes, xr.Dataset], None], *, counted: bool = True
) -> list[Panel]:
    """A panel for each dataset. With `counted`, its title gives the number of scored questions."""
    panels = []
    for name, node in results.children.items():
        count = f" ({node.attrs['scored']} questions)" if counted else ""
        title = f"{results.attrs['model']['name']} on {name}{count}"
        panels.append(Panel(title, draw, node.to_dataset()))
    return panels


def draw_panels(
    panels: Sequence[Panel], path: str | os.PathLike[str] | None, height: float = 3.8
) -> Figure:
    """Up to three panels stand in one column, and more in two. `height` is a panel's, in inches."""
    if not panels:
        raise SettingsError("This result holds nothing that such a figure shows.")
    columns = 1 if len(panels) <= 3 else 2
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(8.5 if columns == 1 else 15, height * rows), layout="constrained")
    for i, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, i)
        panel.draw(axes, panel.subject)
        finish(axes, panel.title)
    if path is not None:
        save_figure(figure, path)
    return figure


def legend_entry(name: str) -> str:
    """Matplotlib leaves a label out of the legend if it starts with an underscore."""
    return f" {name}" if name.startswith("_") else name


def probe_colour(probe: str) -> str:
    return PROBE_COLOURS.get(probe, BLACK)


def by_depth(axes: Axes, unit: str, label: str) -> None:
    """Label axes whose x counts layers or blocks."""
    axes.set(xlabel=unit, ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def chance_line(axes: Axes, chance: float) -> None:
    axes.axhline(chance, color="0.45", ls=":", label="chance")


def with_bars(
    axes: Axes,
    values: xr.DataArray,
    interval: xr.DataArray,
    label: str,
    ink: str,
    form: str = "o-",
    shift: float = 0,
) -> None:
    """Draw values at x = shift, shift + 1 and so on, each with its interval as a bar."""
    x = np.arange(len(values)) + shift
    axes.vlines(x, *interval.values.T, color=ink, lw=1, alpha=0.6)
    axes.plot(x, values, form, color=ink, ms=5, label=legend_entry(label))
