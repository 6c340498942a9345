"""Figures of the lens, of redundancy and of ablations. With `path`, each is also saved there."""

import os
from collections.abc import Mapping

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cogex.report.panels import (
    Panel,
    by_depth,
    chance_line,
    dataset_panels,
    draw_panels,
    legend_entry,
    probe_colour,
    with_bars,
)
from cogex.report.style import BLACK, BLUE, GREEN, VERMILION, colour

Location = str | os.PathLike[str] | None


def plot_lens(results: xr.DataTree, path: Location = None) -> Figure:
    """The lens's accuracy by layer with the probes', from `lens`: a panel for each dataset."""
    return draw_panels(dataset_panels(results, _lens), path)


def _lens(axes: Axes, result: xr.Dataset) -> None:
    layers = result["layer"].values
    axes.fill_between(layers, *result["lens_interval"].values.T, color="0.88", lw=0)
    axes.plot(layers, result["lens"], ".-", color=BLACK, label="lens, with 95% interval")
    for row in _curves(axes, result):
        if row["unsaid_from"].notnull():
            probe, first, last = (row[key].item() for key in ("probe", "unsaid_from", "unsaid_to"))
            label, ink = f"{probe} above the lens, {first:.0f}-{last:.0f}", probe_colour(probe)
            axes.axvspan(first - 0.5, last + 0.5, color=ink, alpha=0.08, lw=0, label=label)


def _curves(axes: Axes, result: xr.Dataset) -> list[xr.Dataset]:
    """Draw chance and each probe's curve, and return the probes' rows."""
    rows = [result.sel(probe=probe) for probe in result.indexes.get("probe", [])]
    for row in rows:
        probe, curve = row["probe"].item(), row["by_layer"].dropna("layer")
        axes.plot(curve["layer"], curve, ".-", color=probe_colour(probe), label=f"knows: {probe}")
    chance_line(axes, float(result["chance"]))
    by_depth(axes, "layer", "accuracy")
    axes.set_ylim(0, 1.02)
    return rows


def plot_damage(results: xr.DataTree, path: Location = None) -> Figure:
    """What skipping blocks does to accuracy, logits and the next token, from `damage`."""
    panels = []
    for name, node in results.children.items():
        result = node.to_dataset()
        for run, trials in _runs(result).items():
            drawn = {"accuracy": _accuracy, "next token": _divergence, "option logits": _logits}
            panels += [
                Panel(f"{name}, {run}: {what}", draw, trials) for what, draw in drawn.items()
            ]
        if "gradient_cosine" in result:
            panels.append(Panel(f"{name}: adjacent gradients (Claim C.5)", _gradients, result))
    return draw_panels(panels, path)


def _runs(result: xr.Dataset) -> dict[str, xr.Dataset]:
    names = result["run"].values if "run" in result else np.empty(0)
    return {str(name): result.isel(trial=names == name) for name in names}


def _by_trial(axes: Axes, trials: xr.Dataset, label: str) -> None:
    names = trials["skipped"].values
    step = -(-len(names) * (1 + max(map(len, names))) // 50)
    axes.set_xticks(range(0, len(names), step), names[::step])
    axes.set(xlim=(-0.7, len(names) - 0.3), xlabel="blocks skipped", ylabel=label)


def _accuracy(axes: Axes, trials: xr.Dataset) -> None:
    whole = float(trials["whole_accuracy"][0])
    label = "skipped; 95% interval\nof the change"
    with_bars(axes, trials["ablated_accuracy"], whole + trials["change_interval"], label, BLUE, "o")
    axes.axhline(whole, color=BLACK, ls="--", label="whole model")
    chance_line(axes, float(trials["guess"][0]))
    _by_trial(axes, trials, f"accuracy ({int(trials['asked'][0])} questions)")
    axes.set_ylim(0, 1.02)


def _kl_axis(axes: Axes, kl: xr.DataArray) -> None:
    if kl.max() > 30 * kl.min() > 0:
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.15 * float(kl.max()) or 1)
    axes.set_ylabel("KL from the whole model (nats)")


def _divergence(axes: Axes, trials: xr.Dataset) -> None:
    axes.plot(trials["kl"], "o", color=BLUE)
    _by_trial(axes, trials, "")
    _kl_axis(axes, trials["kl"])


def _logits(axes: Axes, trials: xr.Dataset) -> None:
    axes.plot(trials["option_logit"], "o", color=BLUE, label="skipped")
    axes.axhline(float(trials["whole_option_logit"][0]), color=BLACK, ls="--", label="whole model")
    _by_trial(axes, trials, "mean option logit")


def _gradients(axes: Axes, result: xr.Dataset) -> None:
    axes.plot(result["block"], result["gradient_cosine"], ".-", color=GREEN)
    by_depth(axes, "block", "cosine, at input and output")
    axes.set_ylim(min(0, float(result["gradient_cosine"].min())), 1.02)


def plot_redundancy(
    results: xr.DataTree | Mapping[str, xr.DataTree], path: Location = None
) -> Figure:
    """Norms, cosines, all pairs of layers, plateaus and damage, of one store or several."""
    named = {"": results} if isinstance(results, xr.DataTree) else results
    panels = [
        panel
        for name, tree in named.items()
        for panel in redundancy_panels(tree, f"{name}, " if len(named) > 1 else "")
    ]
    return draw_panels(panels, path)


def redundancy_panels(results: xr.DataTree, prefix: str) -> list[Panel]:
    return [
        Panel(f"{prefix}{name}: {what}", draw, node.to_dataset())
        for name, node in results.children.items()
        for key, (what, draw) in _REDUNDANCY.items()
        if key in node.variables
    ]


def _norm(axes: Axes, result: xr.Dataset) -> None:
    axes.plot(result["layer"], result["norm"], ".-", color=BLUE, label="measured")
    if result["norm_scale"].notnull():
        label = f"{float(result['norm_scale']):.3g} √L"
        axes.plot(result["layer"], result["norm_fit"], "--", color=BLACK, label=label)
    by_depth(axes, "layer L", "mean norm")


def _cosine(axes: Axes, result: xr.Dataset) -> None:
    blocks = result["block"]
    axes.plot(blocks, result["adjacent_cosine"], ".-", color=BLUE, label="measured")
    axes.plot(blocks, result["cosine_expected"], ":", color=BLACK, label="√(L/(L+1))")
    axes.plot(blocks, result["cosine_bound"], "--", color=BLACK, label="bound")
    by_depth(axes, "block", "cosine of input and output")
    axes.set_ylim(min(0, float(result["adjacent_cosine"].min()) - 0.05), 1.02)


def _influence(axes: Axes, result: xr.Dataset) -> None:
    axes.bar(result["block"], result["influence"].fillna(0), color=BLUE)
    if result["influence"].max() > 30 * result["influence"].min() > 0:
        axes.set_yscale("log")
    by_depth(axes, "block", "1 - cosine")


def _matrix(axes: Axes, values: xr.DataArray, colours: str, top: float | None) -> None:
    every = np.arange(int(values["layer"].min()), int(values["layer"].max()) + 1)
    grid = values.reindex(layer=every, other=every)
    mesh = axes.pcolormesh(every, every, grid, cmap=colours, vmin=0, vmax=top, rasterized=True)
    axes.figure.colorbar(mesh, cax=axes.inset_axes((1.03, 0, 0.035, 1)))
    by_depth(axes, "layer", "layer")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def _angles(axes: Axes, result: xr.Dataset) -> None:
    _matrix(axes, result["angular_distance"], "viridis_r", None)
    axes.plot(result["drop_first"] - 1, result["drop_last"], ".", color=VERMILION)


def _cka(axes: Axes, result: xr.Dataset) -> None:
    _matrix(axes, result["cka"], "viridis", 1)


def _plateau(axes: Axes, result: xr.Dataset) -> None:
    for row in _curves(axes, result):
        if row["shape"] != "none":
            probe, ends = row["probe"].item(), (row["plateau_first"], row["plateau_last"])
            label = f"{probe}: {row['shape'].item()}, {float(row['plateau_share']):.0%}"
            top = row["by_layer"].sel(layer=slice(*map(int, ends)))
            ink = probe_colour(probe)
            axes.plot(top["layer"], top, "o-", color=ink, lw=9, ms=9, mew=0, alpha=0.3, label=label)


def _predicted(axes: Axes, result: xr.Dataset) -> None:
    runs = _runs(result)
    for i, (run, trials) in enumerate(runs.items()):
        label = legend_entry(run) if len(runs) > 1 else None
        axes.plot(trials["predicted"], trials["kl"], "o", color=colour(i), ms=4, label=label)
    _kl_axis(axes, result["kl"])
    axes.set_xlabel("predicted: angular distance across the skipped blocks")
    axes.autoscale_view()
    points = np.column_stack([result["predicted"], result["kl"]])
    places = (axes.transScale + axes.transLimits).transform(points)
    for name, point, place in zip(result["skipped"].values, points, places, strict=True):
        alone = (np.abs(places - place) < 0.03).all(1).sum() == 1  # Crowded names cannot be read.
        if alone or point[0] == points[:, 0].min():
            axes.annotate(name, point, (3, 2), textcoords="offset points", size="x-small")


#: The variable that each panel needs, its title and its drawing.
_REDUNDANCY = {
    "norm": ("norm (Lemma C.3)", _norm),
    "adjacent_cosine": ("adjacent layers (Claim C.4)", _cosine),
    "angular_distance": ("angular distance; dots: best runs to drop", _angles),
    "cka": ("linear CKA", _cka),
    "influence": ("block influence", _influence),
    "shape": ("bell or plateau", _plateau),
    "predicted": ("predicted against measured damage", _predicted),
    "gradient_cosine": ("adjacent gradients (Claim C.5)", _gradients),
}
