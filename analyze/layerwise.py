"""Fit and score probes, and their controls, on one layer. These are the Dask tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cogex.analyze.probes import PROBES, Layer
from cogex.analyze.scoring import Array, Labels
from cogex.questions.roles import FOLDS, Roles, clusters
from cogex.schemas.errors import QuestionsError
from cogex.schemas.questions import QuestionSet

RANDOM_DIRECTIONS = 200
SHUFFLES = 20


@dataclass(frozen=True)
class Plan:
    """The questions in use, in the order fit, select, score, and what each is for."""

    rows: Array
    labels: Labels
    fit: slice
    select: slice
    score: slice
    #: Each fit question's fold, where the layer is selected by cross-validation.
    folds: Array | None
    seed: int

    @classmethod
    def of(cls, data: QuestionSet, roles: Roles, seed: int) -> "Plan":
        rows = np.array(roles.fit + roles.select + roles.score)
        labels = Labels.of([data.questions[i] for i in rows])
        a, b = len(roles.fit), len(roles.fit) + len(roles.select)
        if len(np.unique(labels.correct[:a][labels.present[:a]])) < 2:
            raise QuestionsError(f"{data.name} needs both right and wrong examples to fit on.")
        folds = None
        if not roles.select:
            cluster = np.array(clusters(data.questions))[roles.fit]
            distinct, cluster = np.unique(cluster, return_inverse=True)
            folds = np.random.default_rng(seed).permutation(len(distinct))[cluster] % FOLDS
        return cls(rows, labels, slice(a), slice(a, b), slice(b, None), folds, seed)

    def layer(self, states: Array) -> Layer:
        return Layer.of(states[self.rows, : self.labels.present.shape[1]], self.labels, self.fit)

    def trials(self) -> Iterator[tuple[Array, Array]]:
        """The questions to fit on and to hold out, for each fold."""
        if self.folds is not None:
            for fold in np.unique(self.folds):
                yield np.flatnonzero(self.folds != fold), np.flatnonzero(self.folds == fold)


@dataclass(frozen=True)
class LayerResult:
    #: (method,): the accuracy that layers are selected by.
    selection: Array
    #: (method, scored question, choice).
    scores: Array
    #: (direction,): the same selection accuracy, and the scored one, of random directions.
    random_selection: Array
    random_accuracy: Array


def probe_layer(states: Array, number: int, plan: Plan, methods: Sequence[str]) -> LayerResult:
    layer = plan.layer(states)
    selection, scores = [], []
    for method in methods:
        fit = PROBES[method].fit
        scored = layer.scores(fit(layer[plan.fit], plan.seed))
        held_out = [layer.labels.credit(scored)[plan.select]]
        for train, held in plan.trials():
            direction = fit(layer[train], plan.seed)
            held_out.append(layer.labels[held].credit(layer[held].scores(direction)))
        selection.append(np.concatenate(held_out).mean())
        scores.append(scored[plan.score])
    return LayerResult(np.array(selection), np.array(scores), *_random(layer, number, plan))


def _random(layer: Layer, number: int, plan: Plan) -> tuple[Array, Array]:
    """Random directions, each given its sign by the labels just as a principal axis is."""
    rng = np.random.default_rng([plan.seed, number])
    scores = layer.project(
        rng.standard_normal((layer.centred.shape[-1], RANDOM_DIRECTIONS), np.float32)
    )
    up, down = layer.labels.credit(scores), layer.labels.credit(-scores)

    def credit(train: slice | Array, held: slice | Array) -> Array:
        return np.where(up[train].sum(0) >= down[train].sum(0), up[held], down[held])

    held_out = [credit(plan.fit, plan.select), *(credit(*trial) for trial in plan.trials())]
    return np.concatenate(held_out).mean(0), credit(plan.fit, plan.score).mean(0)


def shuffled_accuracy(layer: Layer, plan: Plan, method: str, draw: int) -> float:
    """The scored accuracy of a probe that was fitted to shuffled labels."""
    shuffled = layer[plan.fit].shuffled(np.random.default_rng([plan.seed, draw]))
    scored = layer[plan.score]
    return float(
        scored.labels.credit(scored.scores(PROBES[method].fit(shuffled, plan.seed))).mean()
    )
