"""What all figures share. Nothing here touches matplotlib's global state."""

import os
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cogex.report.export import writing
from cogex.report.rendering import figure_bytes
from cogex.schemas.errors import SettingsError

#: Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, BLACK = PALETTE[:7]
PROBE_COLOURS = {
    "pca": BLUE,
    "svm": VERMILION,
    "pca-raw": GREEN,
    "pca-pairs": PURPLE,
    "logistic": ORANGE,
    "mean-diff": SKY,
}


def colour(index: int) -> str:
    """The palette's colours in turn."""
    return PALETTE[index % len(PALETTE)]


def finish(axes: Axes, title: str) -> None:
    """Add a title, and a legend at the right if anything has a label. Both stay plain text."""
    axes.set_title(title, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
            text.set_parse_math(False)


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write PNG, PDF or SVG, as the suffix says."""
    path = Path(path)
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise SettingsError(f"Cannot tell what to write to {path}. Use .png, .pdf or .svg.")
    with writing(path):
        path.write_bytes(figure_bytes(figure, path.suffix[1:].lower()))
