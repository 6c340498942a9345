"""What the results of all analyses have in common."""

from collections.abc import Iterable, Mapping

import numpy as np
import xarray as xr

from cogex.analyze.scoring import Array
from cogex.schemas.questions import QuestionSet


def by_dataset(store: xr.DataTree, results: Mapping[str, xr.Dataset]) -> xr.DataTree:
    """A tree with the store's attributes, and a child for each dataset."""
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=store.attrs), **results})


def question_ids(data: QuestionSet, rows: Iterable[int]) -> Array:
    """The coordinate of a `question` dimension."""
    return np.array([data.questions[i].id for i in rows], object)
