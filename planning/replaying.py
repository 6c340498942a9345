"""Work out the extractions of a run's replies. Like the planner, this needs no model."""

import contextlib
import logging
from collections.abc import Sequence

import xarray as xr

from cogex.planning.remaining import extractions
from cogex.questions.replays import has_reply, replies_dataset, replies_name
from cogex.schemas.errors import DamagedStoreError, QuestionsError, SettingsError, StoreError
from cogex.schemas.layout import check_name
from cogex.schemas.questions import QuestionSet
from cogex.schemas.settings import EXTRACT, ExtractSettings
from cogex.schemas.work import Extraction
from cogex.store.corrections import match_rows
from cogex.store.files import Location
from cogex.store.growing import Growth
from cogex.store.questions import stored_questions
from cogex.store.reading import as_tree, datasets, runs

log = logging.getLogger(__name__)

#: The options that shape a prompt. A reply is replayed after the prompt that it was written for.
_PROMPTING = ("template", "chat", "system", "chat_option", "thought_markers", "shorten")


def reply_extractions(
    store: Location, run: str, dataset: Sequence[str], views: Sequence[ExtractSettings]
) -> list[Extraction]:
    """List the activations that `extract --replies` is asked for. They are done as extensions.

    Args:
        dataset: the stored datasets whose run to read. Default: all that have a run of that name.
    """
    for option in _PROMPTING:
        if getattr(views[0], option) != getattr(EXTRACT, option):
            raise SettingsError(
                f"--{option.replace('_', '-')} has no effect with --replies, which reads each "
                "reply after the prompt that it was written for."
            )
    nodes = datasets(as_tree(store, dataset=dataset, states=False), dataset)
    work = []
    for node in _with_run(nodes, run, named=bool(dataset)):
        group = runs(node)[run]
        replies = _with_stored(store, _written_replies(stored_questions(node), run, group))
        for settings in views:
            prompted = ExtractSettings.among(settings.flat() | _prompting(group))
            work += extractions(store, [replies], prompted, extend=True)
    return work


def _with_run(nodes: dict[str, xr.DataTree], run: str, *, named: bool) -> list[xr.DataTree]:
    with_run = [node for node in nodes.values() if run in runs(node)]
    lacking = [name for name, node in nodes.items() if run not in runs(node)]
    if with_run and not (named and lacking):
        return with_run
    names = sorted({name for node in nodes.values() for name in runs(node)})
    choice = f"The runs are: {', '.join(names)}." if names else "`cogex answer` makes one."
    raise StoreError(f"{lacking[0]} has no run of answers named {run!r}. {choice}")


def _prompting(run: xr.Dataset) -> dict[str, object]:
    """Return the options that a run's prompts were made with."""
    options = {name: run.attrs.get(name) for name in ("chat", "system", "chat_option")}
    # As an option, markers also say that the model thinks. A run records them even if it does not.
    if run.attrs.get("thought_closing"):
        options["thought_markers"] = run.attrs.get("thought_markers")
    return options


def _written_replies(data: QuestionSet, name: str, run: xr.Dataset) -> QuestionSet:
    """Make the dataset of a run's replies, without those in which the model wrote nothing."""
    check_name(replies_name(data.name, name), "--name, when you make the run")
    replies = replies_dataset(data, name, run, with_tokens=True)
    written = tuple(filter(has_reply, replies.questions))
    empty = len(replies.questions) - len(written)
    if not written:
        raise QuestionsError(f"Every reply of the run {name} of {data.name} is empty.")
    if empty:
        log.warning(f"{replies.name}: {empty} empty replies have no activations, and are left out.")
    if "reply_token" not in run:
        log.warning(
            f"The run {name} of {data.name} stored no token ids, so its replies are tokenised "
            "again. A few tokens may differ from those that the model wrote."
        )
    return QuestionSet(replies.name, written)


def _with_stored(store: Location, replies: QuestionSet) -> QuestionSet:
    """Return the replies that are extracted already, as they are, and then any new ones.

    Their splits and labels need no correcting: the analyses take those from the run.
    """
    growth = Growth(store, replies.name)
    if not growth.is_stored:
        return replies
    with contextlib.suppress(DamagedStoreError):  # Then the replies at hand mend the stored ones.
        stored = growth.questions
        if stored.questions[0].replay is None:
            raise StoreError(
                f"The store has another dataset named {replies.name}. Give the run another --name."
            )
        rows = match_rows(stored, replies)
        new = [reply for reply, row in zip(replies.questions, rows, strict=True) if row is None]
        # With made-up ids, the extension matches replies by text and leaves the stored ids alone.
        return QuestionSet(replies.name, (*stored.questions, *new), made_up_ids=True)
    return replies
