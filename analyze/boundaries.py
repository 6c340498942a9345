"""Draw a classifier of states in a plane, and measure how faithful the drawing is."""

from typing import Any

import numpy as np
import xarray as xr
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from cogex.analyze.scoring import Array

_FOLDS = 5
#: From plainest to most winding: each shape's kernel and its reach.
_SHAPES = {"line": ("linear", 1.0), "curve": ("rbf", 0.5), "winding curve": ("rbf", 4.0)}
#: A more winding shape must beat a plainer one by this margin on held-out questions, and reach
#: this floor: below it, the bends follow noise.
_MARGIN, _FLOOR = 0.02, 0.65
#: With a smaller share of the points on one side, there is no boundary to draw.
_RAREST = 0.02


def boundary(points: Array, calls: Array, groups: Array, grid: Array) -> xr.Dataset:
    """A boundary among `points`, (point, 2), that imitates a classifier's `calls`, (point,).

    `field`, on `grid`, (grid_y, grid_x, 2), is positive on the side that is called correct.
    Points of one group are held out together.
    """
    shape, held_out, kappa = "none", np.nan, np.nan
    field, drawn = np.full(grid.shape[:2], np.nan), calls
    if _RAREST <= calls.mean() <= 1 - _RAREST:
        for name in _SHAPES:
            sides = _held_out(name, points, calls, groups)
            score = _agreement(sides, calls)
            if shape == "none" or score > max(held_out + _MARGIN, _FLOOR):
                shape, held_out, kappa = name, score, cohen_kappa_score(sides, calls)
        model = _fitted(shape, points, calls)
        field = model.decision_function(grid.reshape(-1, 2)).reshape(field.shape)
        drawn = model.predict(points)
    return xr.Dataset(
        {
            "shape": ((), np.array(shape, object)),
            "field": (("grid_y", "grid_x"), field.astype(np.float32)),
            "drawn_side": ("point", drawn),
            "fidelity": np.nan if shape == "none" else _agreement(drawn, calls),
            "fidelity_held_out": held_out,
            "kappa": kappa,
        }
    )


def _agreement(drawn: Array, calls: Array) -> float:
    """Balanced, so that putting every point on one side scores 0.5."""
    return float(drawn[calls].mean() + (~drawn[~calls]).mean()) / 2


def _fitted(shape: str, points: Array, calls: Array) -> Any:
    kernel, gamma = _SHAPES[shape]
    model = SVC(kernel=kernel, gamma=gamma, class_weight="balanced")
    return make_pipeline(StandardScaler(), model).fit(points, calls)


def _held_out(shape: str, points: Array, calls: Array, groups: Array) -> Array:
    drawn = np.zeros_like(calls)
    for train, held in GroupKFold(min(_FOLDS, len(np.unique(groups)))).split(points, calls, groups):
        if len(np.unique(calls[train])) == 1:
            drawn[held] = calls[train[0]]
        else:
            drawn[held] = _fitted(shape, points[train], calls[train]).predict(points[held])
    return drawn
