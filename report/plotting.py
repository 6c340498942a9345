"""Draw any result."""

import os
from collections.abc import Callable
from functools import partial
from typing import get_args

from matplotlib.figure import Figure

from cogex.report.compare_figures import Part, plot_comparison
from cogex.report.depth_figures import plot_damage, plot_lens, plot_redundancy
from cogex.report.embedding import plot_umap
from cogex.report.layer_figures import plot_layers
from cogex.report.strategy_figures import plot_strategies
from cogex.report.views import Result, kind_of
from cogex.schemas.errors import SettingsError

#: The figures of each kind of result. The first is the default.
_FIGURES: dict[str, dict[str, Callable[..., Figure]]] = {
    "probe": {"layers": plot_layers},
    "gap": {"layers": plot_layers, "strategies": plot_strategies},
    "umap": {"umap": plot_umap},
    "lens": {"lens": plot_lens},
    "redundancy": {"redundancy": plot_redundancy},
    "damage": {"damage": plot_damage},
    "compare": {
        "overview": plot_comparison,
        **{part: partial(plot_comparison, parts=[part]) for part in get_args(Part)},
    },
}


def plot(
    result: Result, path: str | os.PathLike[str] | None = None, *, figure: str | None = None
) -> Figure:
    """Draw a result as its command's `--plot` does, and return the matplotlib figure.

    Args:
        result: what an analysis returned, or a dict of `redundancy`'s results by name.
        path: also save the figure there, as PNG, PDF or SVG.
        figure: another than the default. `gap` has "layers" and "strategies". `compare` has
            "overview", "knowledge", "capabilities", "layers", "inconsistency" and "drift".
    """
    return draw(kind_of(result), result, path, figure)


def draw(
    kind: str, result: Result, path: str | os.PathLike[str] | None, figure: str | None = None
) -> Figure:
    """`plot`, for a caller that knows which function the result is from."""
    figures = _FIGURES[kind]
    if figure is not None and figure not in figures:
        raise SettingsError(f"The figures of `{kind}` are {', '.join(figures)}, not {figure!r}.")
    return figures[figure or next(iter(figures))](result, path)
