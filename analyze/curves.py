"""Whether a curve of accuracy by layer is a bell or a plateau."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import median_filter

TOLERANCE = 0.05


@dataclass(frozen=True)
class Top:
    """The longest run of layers whose accuracy is within a tolerance of the peak."""

    first: int
    last: int
    #: The run's length over the number of blocks.
    share: float
    #: "plateau" if the run lasts until the last layer or the one before it, and else "bell".
    shape: str


def find_top(accuracy: ArrayLike, tolerance: float = TOLERANCE) -> Top:
    """The top of a curve that has an accuracy for each layer from 1; see docs/redundancy.md."""
    smooth = median_filter(np.asarray(accuracy, float), size=3, mode="nearest")
    near = smooth >= smooth.max() - tolerance - 1e-12
    runs = [list(run) for high, run in groupby(range(len(near)), near.__getitem__) if high]
    run = max(reversed(runs), key=len)
    shape = "plateau" if run[-1] >= len(near) - 2 else "bell"
    return Top(run[0] + 1, run[-1] + 1, len(run) / len(near), shape)
