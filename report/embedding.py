"""The result of `umap` as records, as a table and as the paper's Figure 5."""

import os
from collections.abc import Iterator

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import RenderableType
from rich.text import Text

from cogex.report.findings import share
from cogex.report.records import Plain, along, plain, take
from cogex.report.style import BLACK, BLUE, GREEN, ORANGE, finish, save_figure
from cogex.report.tables import table

_KEYS = ("balanced_accuracy", "called_correct", "shape", "fidelity", "fidelity_held_out", "kappa")
_PALE_GREEN = "#A6DDCE"
_LINES = {"svm": ("SVM", BLACK, "-"), "head": ("output head", GREEN, "--")}
#: Below this held-out kappa, a drawn boundary misleads more than it shows.
_FAITHFUL = 0.5


def umap_records(results: xr.DataTree) -> list[Plain]:
    """One object for each dataset, with its boundaries and without its points."""
    return [
        {
            "dataset": name,
            **{str(key): value for key, value in node.attrs.items()},
            "points": node.sizes["point"],
            "boundaries": [
                {"judge": judge, **take(row, _KEYS)}
                for judge, row in along(node.to_dataset(), "judge").items()
            ],
        }
        for name, node in results.children.items()
    ]


def point_records(results: xr.DataTree) -> list[Plain]:
    """One object for each point: its place, its label, and each real classifier's score."""
    records = []
    for name, node in results.children.items():
        result = node.to_dataset()
        columns = take(result, ("id", "choice", "choice_text", "correct", "x", "y"))
        columns |= {f"{j}_score": plain(row["score"]) for j, row in along(result, "judge").items()}
        for values in zip(*columns.values(), strict=True):
            records.append({"dataset": name, **dict(zip(columns, values, strict=True))})
    return records


def boundary_finding(line: Plain) -> str:
    """How far a drawn boundary can be trusted."""
    name = _LINES[line["judge"]][0]
    if line["shape"] == "none":
        called = f"{line['called_correct']:.1%} of the points correct"
        return f"The {name} calls {called}, so it has no boundary here."
    if line["kappa"] < _FAITHFUL:
        return f"The map does not keep the {name}'s two sides apart: read little into its boundary."
    return f"The drawn {line['shape']} is a fair picture of the {name}'s calls."


def umap_tables(results: xr.DataTree) -> Iterator[RenderableType]:
    for record in umap_records(results):
        yield table(
            f"{record['dataset']}: layer {record['layer']}, {record['points']} choices of "
            f"{record['questions']} of the {record['scored']} scored questions",
            [
                "classifier",
                "balanced\naccuracy",
                "calls\ncorrect",
                "drawn as",
                "fidelity",
                "held out",
                "kappa",
            ],
            (
                [b["judge"], *(b[k] if k == "shape" else share(b[k]) for k in _KEYS)]
                for b in record["boundaries"]
            ),
        )
        meaning = "Fidelity is a drawn boundary's balanced agreement with the real classifier."
        yield Text("\n".join(["", meaning, *map(boundary_finding, record["boundaries"])]))


def plot_umap(results: xr.DataTree, path: str | os.PathLike[str] | None = None) -> Figure:
    """Right and wrong choices and the boundaries, with a panel for each dataset.

    With `path`, the figure is also saved there, as PNG, PDF or SVG.
    """
    figure = Figure(figsize=(8.5, 5.2 * len(results.children)), layout="constrained")
    for i, (name, node) in enumerate(results.children.items(), start=1):
        axes = figure.add_subplot(len(results.children), 1, i)
        _draw(axes, node.to_dataset())
        centred = ", centred by question" if node.attrs["by_question"] else ""
        finish(
            axes, f"{results.attrs['model']['name']}\n{name}, layer {node.attrs['layer']}{centred}"
        )
    if path is not None:
        save_figure(figure, path)
    return figure


def _draw(axes: Axes, result: xr.Dataset) -> None:
    x, y, right = (result[key].values for key in ("x", "y", "correct"))
    size = min(max(12000 / len(x), 5), 24)
    for label, rows, colour, marker in (
        ("wrong", ~right, ORANGE, "o"),
        ("right", right, BLUE, "^"),
    ):
        label = f"{label} choices ({rows.sum()})"
        axes.scatter(x[rows], y[rows], size, colour, marker=marker, alpha=0.8, lw=0, label=label)
    xs, ys = result["grid_x"].values, result["grid_y"].values
    for judge, row in along(result, "judge").items():
        (name, colour, dashes), field = _LINES[judge], row["field"].values
        if not field.min() < 0 < field.max():
            axes.plot(
                [], [], " ", label=f"{name}: no boundary\ncalls {row['called_correct']:.0%} correct"
            )
            continue
        axes.contour(xs, ys, field, [0], colors=colour, linestyles=dashes, linewidths=1.6)
        side, levels = f"where the {name}\ncalls correct", [0, field.max()]
        if judge == "svm":
            axes.contourf(xs, ys, field, levels, colors="0.93", zorder=0)
            axes.fill([], [], color="0.93", label=side)
        else:
            hatched = axes.contourf(xs, ys, field, levels, colors="none", hatches="/", zorder=0.5)
            hatched.set(edgecolor=_PALE_GREEN, linewidth=0)
            axes.fill([], [], fc="none", ec=_PALE_GREEN, hatch="///", label=side)
        fidelity = f"fidelity {row['fidelity']:.2f}, held out {row['fidelity_held_out']:.2f}"
        axes.plot([], [], color=colour, ls=dashes, label=f"{name}\n{fidelity}")
    axes.set(xlabel="UMAP 1", ylabel="UMAP 2", xticks=[], yticks=[])
