"""Whether a model will be right: probes of each run's replies, before them and at their end."""

from collections.abc import Callable
from functools import partial

import xarray as xr

from cogex.analyze.core.opening import open_for_analysis
from cogex.analyze.core.parallel import MEMORY
from cogex.analyze.core.replies import replied_to_every_split
from cogex.analyze.core.results import by_dataset
from cogex.analyze.probing.probe import probe
from cogex.questions.replays import replies_name
from cogex.questions.splits import FOLDS, resolve_split
from cogex.schemas.analysis import ANALYSIS
from cogex.schemas.errors import DamagedStoreError, QuestionsError
from cogex.schemas.notes import note, with_notes
from cogex.schemas.options import PROMPT_LAST, REPLY_LAST, ReplyPooling
from cogex.schemas.questions import QuestionSet
from cogex.store.lazy import require_finished
from cogex.store.questions import stored_questions
from cogex.store.reading import Source, as_tree, runs, view_names

#: By pooling, where a probe reads the activations.
_PLACES = {PROMPT_LAST: "the prompt", REPLY_LAST: "the reply's end"}
#: The fewest right replies, and the fewest wrong ones, to fit on and to score: one for each fold.
_FEWEST_OF_A_KIND = FOLDS


@with_notes
def correctness(
    store: Source,
    *,
    dataset: str,
    score_on: str | None = None,
    seed: int = ANALYSIS.seed,
    backend: str = ANALYSIS.backend,
    scheduler: str | None = None,
    memory: int | str = MEMORY,
) -> xr.DataTree:
    """Call `probe` with the target "right" on each of a dataset's runs that allows it.

    Returns:
        An xarray `DataTree` with a child for each run and each place at which it is read. A child
        is what `probe` returns, with the attributes `run` and `read_at`. What cannot be probed has
        no child, and is named in a note.
    """
    tree = as_tree(store, dataset=dataset, states=False)
    probe_right = partial(
        probe,
        target="right",
        score_on=score_on,
        seed=seed,
        backend=backend,
        scheduler=scheduler,
        memory=memory,
    )
    results = {}
    for run, pooling in readings(tree.children[dataset]):
        name = replies_name(dataset, run)
        try:
            result = _probe_replies(tree, name, pooling, score_on, probe_right)
        except QuestionsError as error:
            text = f"The run {run} of {dataset} has no probe of whether a reply is right. {error}"
            note("correctness-left-out", text, dataset=dataset, run=run)
        else:
            place = _PLACES[pooling]
            results[f"{name} at {place}"] = result.assign_attrs(run=run, read_at=place)
    return by_dataset("correctness", tree, results)


def readings(dataset: xr.DataTree) -> list[tuple[str, ReplyPooling]]:
    """List each run that wrote replies to every split, with each pooling that can be read of it."""
    pairs = []
    for name, run in runs(dataset).items():
        if not replied_to_every_split(run):
            continue
        replies = dataset.root.children.get(replies_name(str(dataset.name), name), xr.DataTree())
        if "hidden" in run or PROMPT_LAST in view_names(replies):
            pairs.append((name, PROMPT_LAST))
        if "hidden" in replies and replies.attrs.get("pooling") == REPLY_LAST:
            pairs.append((name, REPLY_LAST))
    return pairs


def _probe_replies(
    tree: xr.DataTree,
    name: str,
    pooling: str,
    score_on: str | None,
    probe_right: Callable[..., xr.DataTree],
) -> xr.Dataset:
    """Probe one dataset of replies at one pooling. If it cannot be, raise a `QuestionsError`."""
    opened = open_for_analysis(tree, pooling, name)
    node = opened.children[name]
    try:
        require_finished(node.to_dataset()["hidden"])
    except DamagedStoreError as error:
        raise QuestionsError(str(error)) from error
    _require_right_and_wrong(stored_questions(node), score_on)
    return probe_right(opened, dataset=name, view=pooling).children[name].to_dataset()


def _require_right_and_wrong(replies: QuestionSet, score_on: str | None) -> None:
    """Refuse replies of which too few are wrong, or too few right, to fit a probe or score it."""
    graded = []
    for reply in replies.questions:
        is_right = (reply.labels or {}).get("right")
        answer = None if is_right is None else (bool(is_right),)
        graded.append(reply.model_copy(update={"correct": answer}))
    split = resolve_split(QuestionSet(replies.name, tuple(graded)), score_on)

    for purpose, rows in {"fit on": split.fit, "score": split.score}.items():
        right = sum(graded[row].correct == (True,) for row in rows)
        wrong = len(rows) - right
        if min(right, wrong) < _FEWEST_OF_A_KIND:
            raise QuestionsError(
                f"It has {right} right and {wrong} wrong replies to {purpose}, and a probe needs "
                f"at least {_FEWEST_OF_A_KIND} of each. Ask more questions."
            )
