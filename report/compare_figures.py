"""Figures across checkpoints: the paper's Figures 2 to 4, 6, 7 and 10 to 13."""

import os
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cogex.report.panels import (
    Panel,
    by_depth,
    chance_line,
    draw_panels,
    legend_entry,
    probe_colour,
    with_bars,
)
from cogex.report.style import BLACK, PALETTE, colour
from cogex.schemas.errors import SettingsError

Part = Literal["knowledge", "capabilities", "layers", "inconsistency", "drift"]
Results = dict[str, xr.Dataset]

_MARKERS = "s^vDPX*<>"


def plot_comparison(
    results: xr.DataTree,
    path: str | os.PathLike[str] | None = None,
    *,
    parts: Sequence[Part] = ("capabilities", "layers", "inconsistency", "drift"),
) -> Figure:
    """Draw the result of `compare`. With `path`, the figure is also saved there.

    Args:
        parts: "knowledge" (all datasets in a panel for each probe), "capabilities" (knowledge and
            expression, a panel for each dataset), "layers", "inconsistency" and "drift". Those
            that the result cannot serve are left out; `comparison_parts` lists the rest.
    """
    panels = [panel for part in parts for panel in comparison_panels(results, part)]
    if not panels and (served := comparison_parts(results)):
        raise SettingsError(f"This result cannot show that. It can show {', '.join(served)}.")
    return draw_panels(panels, path)


def comparison_parts(results: xr.DataTree) -> list[Part]:
    """The parts that `plot_comparison` can draw from this result."""
    return [part for part in get_args(Part) if comparison_panels(results, part)]


def comparison_panels(results: xr.DataTree, part: Part) -> list[Panel]:
    variables, panels = _PARTS[part]
    found = {name: node.to_dataset() for name, node in results.children.items()}
    found = {name: result for name, result in found.items() if any(v in result for v in variables)}
    return panels(found) if found else []


def _count(tokens: float) -> str:
    size, unit = next(
        u for u in [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1, "")] if tokens >= u[0] or not u[1]
    )
    return f"{tokens / size:.4g}{unit}"


def _by_checkpoint(axes: Axes, result: xr.Dataset, label: str) -> None:
    """Checkpoints stand evenly, since a phase of millions of tokens can follow one of trillions."""
    names, phases = result["checkpoint"].values, result["phase"].values
    ticks = [
        name if np.isnan(tokens) else f"{name}\n({_count(tokens)} tokens)"
        for name, tokens in zip(names, result["tokens"].values, strict=True)
    ]
    crowded = len(ticks) * max(len(line) for tick in ticks for line in tick.split("\n")) > 52
    if crowded:
        ticks = [tick.replace("\n", " ").replace(" tokens)", ")") for tick in ticks]
    slant = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axes.set_xticks(range(len(ticks)), ticks, parse_math=False, fontsize="small", **slant)  # type: ignore[arg-type]
    axes.set(xlim=(-0.5, len(ticks) - 0.5), ylabel=label)
    for i, phase in enumerate(phases):
        if i and phase == phases[i - 1]:
            continue
        if i:
            axes.axvline(i - 0.5, color="0.8", lw=0.8)
        where = axes.get_xaxis_transform()
        axes.text(
            i - 0.45,
            0.99,
            phase,
            va="top",
            color="0.35",
            size="small",
            transform=where,
            parse_math=False,
        )


def _probes(results: Results) -> list[str]:
    return list(next(iter(results.values()))["probe"].values)


def _knowledge(results: Results) -> list[Panel]:
    def draw(axes: Axes, probe: str) -> None:
        for i, (name, result) in enumerate(results.items()):
            row = result.sel(probe=probe)
            with_bars(
                axes,
                row["accuracy"],
                row["interval"],
                name,
                colour(i),
                shift=_shift(i, len(results)),
            )
        _by_checkpoint(axes, result, "accuracy (95% interval)")
        axes.set_ylim(0, 1.08)

    return [Panel(f"What is known: {probe}", draw, probe) for probe in _probes(results)]


def _shift(index: int, count: int) -> float:
    """Lines stand a little apart, so that their bars do not hide each other."""
    return (index - (count - 1) / 2) * min(0.04, 0.3 / count)


def _capabilities(results: Results) -> list[Panel]:
    def draw(axes: Axes, result: xr.Dataset) -> None:
        probes, said = (result.indexes.get(dim, []) for dim in ("probe", "strategy"))
        shifts = (_shift(i, len(probes) + len(said)) for i in range(len(probes) + len(said)))
        for probe in probes:
            row, ink = result.sel(probe=probe), probe_colour(probe)
            with_bars(
                axes, row["accuracy"], row["interval"], f"knows: {probe}", ink, shift=next(shifts)
            )
        spare = [BLACK, *(c for c in PALETTE if c not in (BLACK, *map(probe_colour, probes)))]
        for i, strategy in enumerate(said):
            row, ink = result.sel(strategy=strategy), spare[i % len(spare)]
            form = _MARKERS[i % len(_MARKERS)] + "--"
            with_bars(
                axes,
                row["says"],
                row["says_interval"],
                f"says: {strategy}",
                ink,
                form,
                next(shifts),
            )
            if not i and row["unreadable"].any():
                axes.plot(
                    row["says_at_chance"],
                    "-.",
                    color=ink,
                    lw=0.9,
                    label="says, unreadable at chance",
                )
        chance_line(axes, result.attrs["chance"])
        _by_checkpoint(axes, result, "accuracy (95% interval)")
        axes.set_ylim(0, 1.08)

    return [Panel(f"{name}: known and said", draw, result) for name, result in results.items()]


def _layers(results: Results) -> list[Panel]:
    def draw(axes: Axes, row: xr.Dataset) -> None:
        names = row["checkpoint"].values
        inks = colormaps["viridis"](np.linspace(0.8, 0, len(names)))
        for name, ink in zip(names, inks, strict=True):
            curve = row["by_layer"].sel(checkpoint=name).dropna("layer")
            if curve.size:
                axes.plot(curve["layer"], curve, ".-", color=ink, label=legend_entry(name))
        chance_line(axes, row.attrs["chance"])
        by_depth(axes, "layer", "accuracy")
        axes.set_ylim(0, 1.02)

    return [
        Panel(f"{name}: {probe} by layer", draw, result.sel(probe=probe))
        for name, result in results.items()
        for probe in _probes(results)
    ]


def _lines(axes: Axes, lines: dict[str, xr.DataArray]) -> None:
    """A line for each dataset, and their mean where all have a value."""
    for i, (name, values) in enumerate(lines.items()):
        axes.plot(values, "o-", color=colour(i), lw=1, label=legend_entry(name))
    if len(lines) > 1:
        axes.plot(np.mean(list(lines.values()), axis=0), "s-", color=BLACK, lw=2.5, label="mean")


def _inconsistency(results: Results) -> list[Panel]:
    def draw(axes: Axes, probe: str) -> None:
        _lines(axes, {name: r["inconsistency"].sel(probe=probe) for name, r in results.items()})
        _by_checkpoint(axes, next(iter(results.values())), "share of picks that differ")
        axes.set_ylim(0, 1.08)

    title = "Inconsistency with the checkpoint before"
    return [Panel(f"{title}: {probe}", draw, probe) for probe in _probes(results)]


def _drift(results: Results) -> list[Panel]:
    def draw(axes: Axes, key: str) -> None:
        lines = {name: result[key] for name, result in results.items()}
        _lines(axes, lines)
        values = np.concatenate(list(lines.values()))
        if np.nanmax(values) > 30 * np.nanmin(values) > 0:
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.15 * np.nanmax(values) or 1)
        _by_checkpoint(axes, next(iter(results.values())), "KL (nats)")

    titles = {"head_kl": "", "head_kl_per_million": ", per million tokens"}
    return [
        Panel(f"Head drift from the checkpoint before{title}", draw, key)
        for key, title in titles.items()
        if any(result[key].notnull().any() for result in results.values())
    ]


#: The variables that each part draws from, and its panels.
_PARTS: dict[Part, tuple[list[str], Callable[[Results], list[Panel]]]] = {
    "knowledge": (["accuracy"], _knowledge),
    "capabilities": (["accuracy", "says"], _capabilities),
    "layers": (["by_layer"], _layers),
    "inconsistency": (["inconsistency"], _inconsistency),
    "drift": (["head_kl"], _drift),
}
