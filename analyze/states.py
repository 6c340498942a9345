"""One layer's states: read from a store a piece at a time, and centred for the probes."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import xarray as xr
from dask.base import compute
from dask.delayed import delayed

from cogex.analyze.scoring import Array, Labels
from cogex.schemas.errors import SettingsError, StoreError
from cogex.schemas.questions import QuestionSet

#: About how much of a layer is read at once.
PIECE_BYTES = 2**24


def select_layers(node: xr.DataTree, layers: Sequence[int] | None) -> xr.DataArray:
    """A dataset's lazy states at `layers`. Negative ones count from the model's last."""
    if "hidden" not in node:
        raise StoreError(f"{node.name} has no hidden states. Run `cogex extract` on it.")
    hidden = node.to_dataset()["hidden"]
    if layers is None:
        return hidden
    stored = hidden["layer"].values.tolist()
    count = node.root.attrs["model"]["blocks"] + 1
    wanted = sorted({layer + count if layer < 0 else layer for layer in layers})
    if not wanted or not set(wanted) <= set(stored):
        raise SettingsError(f"You asked for layers {wanted}, but {node.name} has layers {stored}.")
    return hidden.sel(layer=wanted)


class Reader:
    """Takes states out of one layer, (question, choice, feature), a chunk at a time."""

    def __init__(self, layer: xr.Variable) -> None:
        lazy = layer.chunk(dict.fromkeys(layer.dims[1:], -1)).data
        self._chunks = lazy.to_delayed().ravel()
        self._edges = np.cumsum([0, *lazy.chunks[0]])
        self._width = layer.shape[-1]

    def take(self, questions: Array, choices: Array) -> Array:
        """(row, choice, feature). `choices` is (row, choice), or (choice,) for every row."""
        choices = np.broadcast_to(choices, (len(questions), choices.shape[-1]))
        states = np.empty((*choices.shape, self._width), np.float32)
        block = np.searchsorted(self._edges, questions, side="right") - 1

        def fill(chunk: Array, number: int) -> None:
            here = block == number
            states[here] = chunk[questions[here, None] - self._edges[number], choices[here]]

        fills = [delayed(fill, pure=False)(self._chunks[n], n) for n in np.unique(block)]
        compute(*fills, scheduler="synchronous")
        return states


@dataclass(frozen=True)
class Examples:
    """Some of a dataset's questions, or with `pairs` each of their choices as a statement."""

    rows: Array
    choices: Labels
    pairs: bool

    @classmethod
    def of(cls, data: QuestionSet, rows: Sequence[int], *, pairs: bool = False) -> "Examples":
        return cls(np.array(rows), Labels.of([data.questions[i] for i in rows]), pairs)

    @functools.cached_property
    def labels(self) -> Labels:
        if not self.pairs:
            return self.choices
        correct = self.choices.correct[self.choices.present][:, None]
        return Labels(np.ones_like(correct), correct)

    @functools.cached_property
    def owner(self) -> Array:
        """For each example, its question's place in `rows`."""
        return np.nonzero(self.choices.present)[0] if self.pairs else np.arange(len(self.rows))

    @functools.cached_property
    def choice(self) -> Array:
        """For each pair, its place among its question's choices."""
        return np.nonzero(self.choices.present)[1]

    @functools.cached_property
    def weights(self) -> Array:
        """Each example's weight in an accuracy, which for pairs is the balanced one."""
        return self.labels.balance if self.pairs else np.ones(len(self.rows))

    def accuracy(self, credit: Array) -> Array:
        """(example, ...) to (...)."""
        return np.asarray(np.average(credit, axis=0, weights=self.weights))

    def pieces(self, stored: xr.Variable) -> Iterator[tuple[Array, Array]]:
        """Places among the examples, with their states, from (question, choice, feature)."""
        reader = Reader(stored)
        block = stored.chunks[0][0] if stored.chunks else 1
        step = block * max(PIECE_BYTES // (block * stored.nbytes // len(stored)), 1)
        piece = self.rows[self.owner] // step
        for number in np.unique(piece):
            places = np.flatnonzero(piece == number)
            yield places, self._take(reader, places)

    def load(self, stored: xr.Variable) -> Array:
        """(example, choice, feature)."""
        return self._take(Reader(stored), np.arange(len(self.owner)))

    def _take(self, reader: Reader, places: Array) -> Array:
        question = self.rows[self.owner[places]]
        if self.pairs:
            return reader.take(question, self.choice[places, None])
        return reader.take(question, np.arange(self.choices.present.shape[1]))


@dataclass(frozen=True)
class Direction:
    """A choice's score is its centred state times `weight`, plus `offset`."""

    weight: Array
    offset: float = 0.0


@dataclass(frozen=True)
class Layer:
    """One layer's states for some examples."""

    #: (question, choice, feature), less `centres`, and zero where there is no choice.
    centred: Array
    #: (question, feature): the mean of a question's choices, or for statements the fit mean.
    centres: Array
    #: (question, choice): the first of a question's choices that has the very same state.
    twins: Array
    labels: Labels
    #: (question, choice): random numbers, which decide how `pca-pairs` pairs the choices.
    keys: Array

    @classmethod
    def of(cls, states: Array, labels: Labels, centre: Array, keys: Array | None = None) -> "Layer":
        """Centre `states` in place: statements on `centre`, and choices on their question's mean.

        Equal states give exact zeros, never rounding noise.
        """
        twins = np.tile(np.arange(states.shape[1]), (len(states), 1))
        keys = np.zeros(twins.shape) if keys is None else keys
        if labels.statements:
            states -= centre
            return cls(states, np.broadcast_to(centre, states[:, 0].shape), twins, labels, keys)
        for first, second in combinations(range(states.shape[1]), 2):
            rows = np.flatnonzero((states[:, first, :8] == states[:, second, :8]).all(1))
            rows = rows[(states[rows, first] == states[rows, second]).all(1)]
            twins[rows, second] = twins[rows, first]
        centres = states[:, 0].copy()
        states -= centres[:, None]
        states[~labels.present] = 0
        mean = states.sum(1) / labels.present.sum(1, keepdims=True, dtype=np.float32)
        states -= mean[:, None]
        states[~labels.present] = 0
        centres += mean
        return cls(states, centres, twins, labels, keys)

    def __getitem__(self, rows: Any) -> "Layer":
        centred, centres = self.centred[rows], self.centres[rows]
        return Layer(centred, centres, self.twins[rows], self.labels[rows], self.keys[rows])

    @property
    def rows(self) -> Array:
        """(pair, feature): the centred state of each choice that exists."""
        if self.labels.present.all():
            return self.centred.reshape(-1, self.centred.shape[-1])
        rows: Array = self.centred[self.labels.present]
        return rows

    @property
    def targets(self) -> Array:
        """(pair,): whether each of `rows` is right."""
        targets: Array = self.labels.correct[self.labels.present]
        return targets

    def project(self, weights: Array) -> Array:
        """(feature, ...) to (question, choice, ...). Equal states tie exactly."""
        by_choice, weights = self.centred.swapaxes(0, 1), weights.astype(np.float32, copy=False)
        if self.labels.statements:
            scores = by_choice @ weights
        else:  # A question's centred states sum to zero, so one choice needs no product.
            others = by_choice[1:] @ weights
            scores = np.concatenate([-others.sum(0, keepdims=True), others])
        return np.asarray(scores[self.twins, np.arange(len(self.twins))[:, None]])

    def scores(self, weights: Array, offsets: Array | float) -> Array:
        # The offset moves all of a question's choices alike, so only statements need it.
        return self.project(weights) + offsets if self.labels.statements else self.project(weights)

    def shuffled(self, rng: np.random.Generator) -> "Layer":
        """With the labels of each question's choices, or of all statements, in a random order."""
        labels = self.labels
        if labels.statements:
            correct = rng.permutation(labels.correct)
        else:
            order = labels.ordered_by(rng.random(labels.present.shape))
            correct = np.take_along_axis(labels.correct, order, 1)
        return dataclasses.replace(self, labels=Labels(labels.present, correct))
