"""A seeded sample of a dataset's (question, choice) prompts, and their states."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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


def sampled_states(layer: Any, question: Array, choice: Array) -> Array:
    """(prompt, feature) from a lazy (question, choice, feature) layer, a chunk at a time."""
    states = np.empty((len(question), layer.shape[-1]), np.float32)
    edges = np.cumsum([0, *layer.chunks[0]])
    block = np.searchsorted(edges, question, side="right") - 1
    for number in np.unique(block):
        chunk, here = layer.blocks[int(number)].compute(scheduler="synchronous"), block == number
        states[here] = chunk[question[here] - edges[number], choice[here]]
    return states
