"""Linear probes of one layer. Each is fitted to a `Layer` and gives a `Direction`."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.svm import LinearSVC

from cogex.analyze.scoring import Array, Labels

SVM_C = 0.001


@dataclass(frozen=True)
class Direction:
    """A choice's score is its centred state times `weight`, plus `offset`."""

    weight: Array
    offset: float = 0.0


@dataclass(frozen=True)
class Layer:
    """One layer's states for some questions."""

    #: (question, choice, feature), less `centres`, and zero where there is no choice.
    centred: Array
    #: (question, feature): the mean of a question's choices, or for statements the fit mean.
    centres: Array
    #: (question, choice): the first of a question's choices that has the very same state.
    twins: Array
    labels: Labels

    @classmethod
    def of(cls, states: Array, labels: Labels, fit: slice) -> "Layer":
        """Centre `states` in place. Equal states give exact zeros, never rounding noise."""
        present = labels.present[..., None]
        twins = np.tile(np.arange(states.shape[1]), (len(states), 1))
        for first, second in combinations(range(states.shape[1]), 2):
            rows = np.flatnonzero((states[:, first, :8] == states[:, second, :8]).all(1))
            rows = rows[(states[rows, first] == states[rows, second]).all(1)]
            twins[rows, second] = twins[rows, first]
        anchor = (states[:1] if labels.statements else states[:, :1]).copy()
        states -= anchor
        states[~labels.present] = 0
        if labels.statements:
            mean = states[fit].mean(0, keepdims=True)
        else:
            mean = states.sum(1, keepdims=True) / present.sum(1, keepdims=True, dtype=np.float32)
        states -= mean
        states[~labels.present] = 0
        centres = np.broadcast_to((anchor + mean)[:, 0], (len(states), states.shape[2]))
        return cls(states, centres, twins, labels)

    def __getitem__(self, rows: Any) -> "Layer":
        return Layer(self.centred[rows], self.centres[rows], self.twins[rows], self.labels[rows])

    @property
    def rows(self) -> Array:
        """(pair, feature): the centred state of each choice that exists."""
        if self.labels.present.all():
            return self.centred.reshape(-1, self.centred.shape[-1])
        rows: Array = self.centred[self.labels.present]
        return rows

    def project(self, weights: Array) -> Array:
        """(feature, ...) to (question, choice, ...). Equal states tie exactly."""
        questions, choices, width = self.centred.shape
        flat = self.centred.reshape(-1, width) @ weights.astype(np.float32)
        scores: Array = flat.reshape(questions, choices, *weights.shape[1:])
        return scores[np.arange(questions)[:, None], self.twins]

    def scores(self, direction: Direction) -> Array:
        # The offset moves all of a question's choices alike, so only statements need it.
        return self.project(direction.weight) + direction.offset * self.labels.statements

    def shuffled(self, rng: np.random.Generator) -> "Layer":
        """With the labels of each question's choices, or of all statements, in a random order."""
        labels = self.labels
        if labels.statements:
            correct = rng.permutation(labels.correct)
        else:
            correct = np.take_along_axis(labels.correct, _random_order(labels, rng), 1)
        return dataclasses.replace(self, labels=Labels(labels.present, correct))


def _random_order(labels: Labels, rng: np.random.Generator) -> Array:
    """A random order of each question's choices, with those that do not exist last."""
    return np.where(labels.present, rng.random(labels.present.shape), 2).argsort(1, kind="stable")


def first_component(rows: Array) -> Array:
    """The first principal axis, by Lanczos from a fixed start; zero if the rows are all equal."""
    width = rows.shape[1]
    rows = rows - rows[0]
    rows -= rows.mean(0)
    largest = max(rows.max(), -rows.min())
    if width == 1 or not largest:
        return np.full(width, float(largest > 0))
    rows /= largest

    def covariance(vector: Array) -> Array:
        product: Array = (rows @ vector.astype(np.float32).ravel()) @ rows
        return product.astype(np.float64)

    operator = LinearOperator((width, width), matvec=covariance, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(width)
    return np.asarray(eigsh(operator, k=1, v0=start, tol=1e-7)[1][:, 0])  # type: ignore[call-overload]


def _signed(layer: Layer, axis: Array) -> Direction:
    """The end of an axis that does better on the labels; in a draw, where right choices lie."""
    scores, labels = layer.project(axis), layer.labels
    lead = labels.credit(scores).sum() - labels.credit(-scores).sum()
    if abs(lead) < 1e-9:
        lead = scores[labels.correct].sum()
    return Direction(axis if lead >= 0 else -axis)


def pca(layer: Layer, seed: int) -> Direction:
    return _signed(layer, first_component(layer.rows))


def pca_raw(layer: Layer, seed: int) -> Direction:
    raw = layer.centred + (layer.centres - layer.centres[0])[:, None]
    return _signed(layer, first_component(raw[layer.labels.present]))


def pca_pairs(layer: Layer, seed: int) -> Direction:
    rng = np.random.default_rng(seed)
    if layer.labels.statements:
        rows = rng.permutation(layer.rows)
        differences = rows[:-1:2] - rows[1::2] if len(rows) > 1 else rows
    else:
        order = _random_order(layer.labels, rng)
        question, pair = np.nonzero(layer.labels.present[:, 1::2])
        first, second = order[question, 2 * pair], order[question, 2 * pair + 1]
        differences = layer.centred[question, first] - layer.centred[question, second]
    return _signed(layer, first_component(differences))


def svm(layer: Layer, seed: int) -> Direction:
    rows, targets = layer.rows.astype(np.float64), layer.labels.correct[layer.labels.present]
    mean, spread = rows.mean(0), rows.std(0)
    if targets.all() or not targets.any() or not spread.any():
        return Direction(np.zeros(len(mean)))
    spread[spread == 0] = 1
    rows -= mean
    rows /= spread
    # The primal solver draws no random numbers; the dual's generator is shared between threads.
    fitted = LinearSVC(C=SVM_C, class_weight="balanced", dual=False, random_state=seed)
    fitted.fit(rows, targets)
    weight = fitted.coef_[0] / spread
    return Direction(weight, float(fitted.intercept_[0] - weight @ mean))


@dataclass(frozen=True)
class Probe:
    fit: Callable[[Layer, int], Direction]
    #: Whether labels shape the direction, and not just its sign.
    supervised: bool


PROBES = {
    "pca": Probe(pca, supervised=False),
    "pca-raw": Probe(pca_raw, supervised=False),
    "pca-pairs": Probe(pca_pairs, supervised=False),
    "svm": Probe(svm, supervised=True),
}
