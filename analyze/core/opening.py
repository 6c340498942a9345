"""Open a store for an analysis, with each run's replies as the labelled dataset DATASET.RUN.

`extract --replies` stores such a dataset's texts and activations, and its labels are added here.
One that was never extracted is made here, with the activations that its run stored of each prompt.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import xarray as xr

from cogex.analyze.core.replies import REPLY_LABELS, labelled_replies
from cogex.questions.replays import has_reply, replies_name, reply_places
from cogex.schemas.errors import StoreError
from cogex.schemas.layout import ANSWERS, HEAD
from cogex.schemas.notes import captured, note
from cogex.schemas.options import PROMPT_LAST, ReplyPooling
from cogex.schemas.questions import Question, QuestionSet
from cogex.store.corrections import match_rows
from cogex.store.questions import question_variables, stored_questions
from cogex.store.reading import Source, as_tree, holds_replies, runs, view_names

log = logging.getLogger(__name__)

#: The settings of a run that say how its prompts were made.
_PROMPT_SETTINGS = ("chat", "system", "chat_option", "thought_closing", "prefill")


def open_for_analysis(
    store: Source, view: str | None = None, dataset: str | Sequence[str] = ()
) -> xr.DataTree:
    """Do what `as_tree` does, for an analysis that can read a run's replies.

    Args:
        view: the activations that stand in for each dataset's main ones. A dataset of conversations
            or replies that has only one pooling needs none named.
        dataset: the datasets that will be read. Default: all that are stored.
    """
    names = [dataset] if isinstance(dataset, str) else list(dataset)
    opened, _ = captured(lambda: as_tree(store, states=False))  # Its notes are raised below.
    tree = opened.copy()
    tree.encoding = opened.encoding
    origins = _origins(tree)
    read = names or [name for name in tree.children if name != HEAD]

    labelled = []
    for name in read:
        if name in origins and _needs_labels(tree.children.get(name)):
            tree[name] = _replies_node(tree, name, origins[name], view)
            labelled.append(name)
    nodes = [tree.children[name] for name in read if name in tree.children]
    for node in nodes:
        if view is not None and view == node.attrs.get("pooling") and view in _reply_poolings():
            node.attrs = node.attrs | {"view": view}

    tree = as_tree(tree, view or _only_pooling(nodes), names)
    for name in labelled:
        if name in tree.children:  # It is not, if its activations are unfinished.
            tree.children[name].attrs["replies_of"] = origins[name].record(opened)
    return tree


@dataclass(frozen=True)
class _Origin:
    """The run that a dataset of replies comes from."""

    dataset: str
    run: str

    def group(self, tree: xr.DataTree) -> xr.Dataset:
        return runs(tree.children[self.dataset])[self.run]

    def record(self, tree: xr.DataTree) -> dict[str, str]:
        settings = self.group(tree).attrs
        asking = {key: settings.get(key, "") for key in ("strategy", "split")}
        return {"dataset": self.dataset, "run": self.run, **asking}


def _origins(tree: xr.DataTree) -> dict[str, _Origin]:
    """Give each run of a store by the name that the dataset of its replies has."""
    origins = {}
    for name, node in tree.children.items():
        for run in node.children.get(ANSWERS, xr.DataTree()).children:
            origins[replies_name(name, run)] = _Origin(name, run)
    return origins


def _needs_labels(node: xr.DataTree | None) -> bool:
    """Tell whether a run's name is that of no other dataset, and has not been opened already."""
    return node is None or (holds_replies(node) and "replies_of" not in node.attrs)


def _reply_poolings() -> tuple[str, ...]:
    return get_args(ReplyPooling)


def _only_pooling(nodes: Sequence[xr.DataTree]) -> str | None:
    """Return the one view that these datasets have, if it is a pooling and they have no other."""
    if any("hidden" in node for node in nodes):
        return None
    views = {name for node in nodes for name in view_names(node)}
    if len(views) == 1 and views <= set(_reply_poolings()):
        return views.pop()
    return None


def _replies_node(tree: xr.DataTree, name: str, origin: _Origin, view: str | None) -> xr.DataTree:
    """Return a dataset of replies with its labels, and with the activations that `view` asks."""
    data = stored_questions(tree.children[origin.dataset])
    run = origin.group(tree)
    replies = labelled_replies(data, origin.run, run)
    stored = tree.children.get(name)

    wants_prompt = view == PROMPT_LAST or (view is None and not (stored and "hidden" in stored))
    if stored is not None:
        has_prompt = PROMPT_LAST in view_names(stored)
        if not wants_prompt or "hidden" not in run or (has_prompt and view):
            if view is None and "pooling" in stored.attrs:
                log.info(f"{name} is read with the pooling {stored.attrs['pooling']}.")
            return _relabelled(stored, replies)
    if not wants_prompt or "hidden" not in run:
        pooling = f" --pooling {view}" if view in _reply_poolings() else ""
        raise StoreError(
            f"{name} has no such activations yet. Store them with `cogex extract MODEL -o STORE "
            f"--replies {origin.run}{pooling}`."
        )
    if view is None:
        log.info(f"{name} is read at the last token of each prompt, which its run stored.")
    return xr.DataTree(_from_prompts(data, run, replies))


def _from_prompts(data: QuestionSet, run: xr.Dataset, replies: QuestionSet) -> xr.Dataset:
    """Give replies the activations of their prompts. A run has those of its first variant."""
    pairs = zip(replies.questions, reply_places(data, run), strict=True)
    examples, places = zip(*(pair for pair in pairs if pair[1].variant == 0), strict=True)
    hidden = run["hidden"].data
    if len(places) != run.sizes["asked"]:
        hidden = hidden[:, [place.asked for place in places]]
    variables = question_variables(QuestionSet(replies.name, examples))
    variables["hidden"] = xr.Variable(
        ("layer", "question", "choice", "feature"), hidden[:, :, None]
    )
    settings = {key: run.attrs[key] for key in _PROMPT_SETTINGS if key in run.attrs}
    attrs = settings | {"pooling": PROMPT_LAST, "question_count": len(examples)}
    return xr.Dataset(variables, {"layer": run["depth"].values, "question": variables["id"]}, attrs)


def _relabelled(stored: xr.DataTree, replies: QuestionSet) -> xr.DataTree:
    """Give each stored reply the split and the labels that it has in its run now."""
    extracted = stored_questions(stored)
    rows = match_rows(replies, extracted)
    examples = []
    for example, row in zip(extracted.questions, rows, strict=True):
        if row is None:
            examples.append(_without_labels(example))
        else:
            examples.append(replies.questions[row].model_copy(update={"id": example.id}))

    matched = set(rows)
    lacking = [q for row, q in enumerate(replies.questions) if row not in matched and has_reply(q)]
    if lacking:
        text = (
            f"{replies.name} lacks {len(lacking)} replies that its run has gained since they were "
            "extracted. Run its `cogex extract --replies` again, which adds only those."
        )
        note("replies-not-extracted", text, dataset=replies.name)

    node = stored.copy()
    variables = question_variables(QuestionSet(replies.name, tuple(examples)))
    node.dataset = node.to_dataset(inherit=False).assign(variables)
    return node


def _without_labels(example: Question) -> Question:
    """Leave a reply unlabelled, and so out of every fit, if its run no longer has it."""
    return example.model_copy(update={"labels": dict.fromkeys(REPLY_LABELS)})
