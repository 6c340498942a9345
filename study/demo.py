"""The whole job on a small model and the bundled questions."""

import contextlib
import logging
import os
from importlib import resources
from pathlib import Path

import xarray as xr

from cogex.analyze.gap import gap
from cogex.questions.reading import read_questions
from cogex.report.figures import plot_layers
from cogex.schemas.errors import StoreError
from cogex.schemas.options import DEMO_FOLDER, DEMO_MODEL
from cogex.schemas.questions import QuestionSet
from cogex.store.questions import stored_questions
from cogex.store.reading import datasets, open_store

log = logging.getLogger(__name__)

STORE = "demo.zarr"
FIGURE = "layers.png"
_DATASET = "everyday"
_RUN = "zero-shot"


def demo_questions() -> QuestionSet:
    """312 easy, model-written questions whose choices alone give nothing away."""
    with resources.as_file(resources.files(__package__) / "demo_questions.jsonl") as path:
        return read_questions(path, name=_DATASET)


def demo(folder: str | os.PathLike[str] = DEMO_FOLDER, *, model: str = DEMO_MODEL) -> xr.DataTree:
    """Extract, answer, and return the gap. The store and the layer curve go in `folder`."""
    store, questions = Path(folder) / STORE, demo_questions()
    result = _finished(store, questions, model)
    if result is None:
        from cogex.extract.answers import answer
        from cogex.extract.checkpoint import Checkpoint
        from cogex.extract.states import extract_states

        checkpoint = Checkpoint(model)
        extract_states(checkpoint, questions, store)
        answer(checkpoint, store, dataset=_DATASET)
        result = gap(store, dataset=_DATASET, run=_RUN)
    plot_layers(result, Path(folder) / FIGURE)
    return result


def _finished(store: Path, questions: QuestionSet, model: str) -> xr.DataTree | None:
    """The gap from an earlier demo's store, if that is whole, without loading the model.

    A folder's weights can change under the same name, so only a hub model's store is trusted.
    """
    with contextlib.suppress(StoreError):
        tree = open_store(store)
        node = datasets(tree, _DATASET)[_DATASET]
        same = tree.attrs["model"]["name"] == model and not Path(model).is_dir()
        if same and "hidden" in node and stored_questions(node) == questions:
            result = gap(tree, dataset=_DATASET, run=_RUN)
            log.info(f"{store} is complete, so the model was not loaded.")
            return result
    return None
