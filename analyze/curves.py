"""Probe curves for the analyses that build on them, and whether a curve is a bell or a plateau."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.ndimage import median_filter

from cogex.analyze.fitting import Recipe
from cogex.analyze.knowledge import probe_dataset
from cogex.questions.roles import Roles
from cogex.schemas.questions import QuestionSet

TOLERANCE = 0.05


@dataclass(frozen=True)
class Probing:
    """How to probe."""

    methods: tuple[str, ...]
    seed: int
    backend: str
    scheduler: str | None
    memory: int

    @classmethod
    def of(
        cls,
        method: str | Sequence[str],
        seed: int,
        backend: str,
        scheduler: str | None,
        memory: int | str,
    ) -> "Probing":
        names = tuple(dict.fromkeys([method] if isinstance(method, str) else method))
        checked = Recipe.of(names or "pca", None, seed, backend, scheduler, memory)
        return cls(names, seed, backend, scheduler, checked.memory)

    def run(
        self, node: xr.DataTree, data: QuestionSet, roles: Roles, known: xr.DataTree | None
    ) -> xr.Dataset:
        """Probe every layer, unless `known`, from `probe` or `gap`, already holds that work."""
        if known is not None and known.attrs.get("model") == node.root.attrs["model"]:
            old = known.children[data.name].to_dataset() if data.name in known else xr.Dataset()
            if (
                "by_layer" in old
                and (old.attrs["roles"], old.attrs["seed"]) == (roles.description, self.seed)
                and set(self.methods) <= set(old["probe"].values)
                and np.array_equal(old["layer"].values, node.dataset["layer"].values)
                and old["question"].values.tolist() == [data.questions[i].id for i in roles.score]
            ):
                return old.sel(probe=list(self.methods))
        return probe_dataset(
            node,
            data,
            roles,
            self.methods,
            None,
            self.seed,
            backend=self.backend,
            scheduler=self.scheduler,
            memory=self.memory,
        )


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
