"""A seeded sample of a dataset's (question, choice) prompts, and their states."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from cogex.analyze.examples import Reader
from cogex.analyze.scoring import Array
from cogex.schemas.errors import SettingsError

SAMPLE = 1024


def sample_pairs(counts: ArrayLike, size: int, seed: int) -> tuple[Array, Array]:
    """The questions and choices of at most `size` prompts, given each question's choice count."""
    if size < 2:
        raise SettingsError(f"--sample must be at least 2, not {size}.")
    counts = np.asarray(counts)
    question, choice = np.nonzero(np.arange(counts.max()) < counts[:, None])
    kept = np.sort(np.random.default_rng(seed).permutation(len(question))[:size])
    return question[kept], choice[kept]


def sampled_states(layer: xr.Variable, question: Array, choice: Array) -> Array:
    """(prompt, feature) from a (question, choice, feature) layer."""
    return Reader(layer).take(question, choice[:, None])[:, 0]
