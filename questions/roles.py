"""Which questions a probe is fitted on, selects its layer on, and is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass

from cogex.questions.sampling import passage, split_at_random, wording
from cogex.schemas.errors import QuestionsError, SettingsError
from cogex.schemas.questions import SPLITS, Question, QuestionSet

FOLDS = 5
#: A train split smaller than this share of the scored one only holds few-shot examples.
_REAL_TRAIN_SHARE = 0.05


@dataclass(frozen=True)
class Roles:
    """Three disjoint lists of indices into a dataset's questions."""

    fit: list[int]
    #: Empty where the layer is selected by cross-validation on `fit`.
    select: list[int]
    score: list[int]
    description: str


def clusters(questions: Sequence[Question]) -> list[int]:
    """A number for each question, shared by the questions of a passage and by copies."""
    passages = [passage(q) for q in questions]
    if len(set(passages)) == 1:  # One context for all is an instruction, not a passage.
        passages = [""] * len(passages)
    numbers: dict[str, int] = {}
    return [
        numbers.setdefault(text or wording(q), len(numbers))
        for text, q in zip(passages, questions, strict=True)
    ]


def labelled_splits(data: QuestionSet) -> dict[str, list[int]]:
    return {
        split: [i for i, q in enumerate(data.questions) if q.split == split and q.correct]
        for split in SPLITS
    }


def scored_split(data: QuestionSet, score_on: str | None = None) -> str:
    """The split that gets scored: the one named, or the last that has labels."""
    usable = [split for split, members in labelled_splits(data).items() if members]
    if score_on is not None and score_on not in SPLITS[1:]:
        raise SettingsError(f"--score-on takes test or validation, not {score_on!r}.")
    if not usable:
        raise QuestionsError(f"No question of {data.name} has an answer, so none can be scored.")
    if score_on is not None and score_on not in usable:
        raise QuestionsError(
            f"{data.name} has no labelled {score_on} questions; it has {' and '.join(usable)}."
        )
    return score_on or usable[-1]


def scored_rows(data: QuestionSet, roles: Roles | None, score_on: str | None) -> list[int]:
    """The questions that probes are scored on; without probes, the whole scored split."""
    return roles.score if roles else labelled_splits(data)[scored_split(data, score_on)]


def resolve_roles(data: QuestionSet, score_on: str | None = None) -> Roles:
    """Apply the rule in docs/method.md. It depends on the questions alone, never on a model."""
    splits, cluster = labelled_splits(data), clusters(data.questions)
    scored = scored_split(data, score_on)
    score = splits[scored]
    fit = splits["train"] if scored != "train" else []
    select = splits["validation"] if scored == "test" else []
    fit_on, score_on = "train questions", f"{scored} questions"
    if len(fit) < _REAL_TRAIN_SHARE * len(score):
        halves = split_at_random([data.questions[i] for i in score], seed=0)
        fit = sorted(fit + [i for i, q in zip(score, halves, strict=True) if q.split == "train"])
        score = [i for i, q in zip(score, halves, strict=True) if q.split == "test"]
        fit_on = f"questions (no real train split, so a seeded half of {scored} and any train)"
        score_on = f"other {score_on}"

    before = len(fit) + len(select)
    taken = {cluster[i] for i in score}
    select = [i for i in select if cluster[i] not in taken]
    taken.update(cluster[i] for i in select)
    fit = [i for i in fit if cluster[i] not in taken]
    if len({cluster[i] for i in fit}) < 2 or not score:
        raise QuestionsError(
            f"{data.name} has too few distinct labelled questions to fit a probe on some and "
            "score it on others. Use more questions, and a train split that differs from the rest."
        )
    selection = f"{len(select)} validation questions" if select else "cross-validation on those"
    description = (
        f"fitted on {len(fit)} {fit_on}; layer selected by {selection}; "
        f"scored on {len(score)} {score_on}"
    )
    if repeats := before - len(fit) - len(select):
        description += f"; {repeats} left out for sharing a text or passage with a later split"
    return Roles(fit, select, score, description)
