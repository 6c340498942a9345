"""Turn the arguments of the public functions into pieces of work, and do that work."""

import logging
import os
from collections.abc import Sequence

from cogex.extract.execution.run import run_jobs
from cogex.extract.jobs.building import make_jobs
from cogex.extract.jobs.disk import check_room
from cogex.extract.model.checkpoint import Checkpoint, NameOrPath
from cogex.planning.remaining import WorkPlan, extractions
from cogex.planning.replaying import reply_extractions
from cogex.questions.asking import check_askable, usual_runs, usual_split
from cogex.questions.prompts import check_template
from cogex.questions.read import read_questions
from cogex.schemas.errors import QuestionsError, SettingsError
from cogex.schemas.layout import check_name
from cogex.schemas.questions import QuestionSet
from cogex.schemas.running import Workers
from cogex.schemas.settings import (
    AblationSettings,
    AnswerSettings,
    ExtractSettings,
)
from cogex.schemas.work import Extraction, Run, Work, has_replies
from cogex.store.files import Location
from cogex.store.growing import recorded_in
from cogex.store.questions import stored_questions
from cogex.store.reading import datasets, open_questions, states_settings

log = logging.getLogger(__name__)

Data = NameOrPath | QuestionSet


def work_to_extract(
    store: Location,
    data: Data | Sequence[Data] | None,
    views: Sequence[ExtractSettings],
    replies: str | None,
    *,
    extend: bool,
) -> list[Extraction]:
    """List the activations that `extract_states` is asked for, with one set for each pooling."""
    for settings in views:
        if settings.template is not None:
            check_template(settings.template)
    if replies is not None:
        sources = [] if data is None else _as_list(data)
        names = [one.name if isinstance(one, QuestionSet) else str(one) for one in sources]
        return reply_extractions(store, replies, names, views)
    given = None if data is None else as_datasets(data)
    work = []
    for settings in views:
        work += extractions(store, given, settings, extend=extend)
    return work


def as_datasets(data: Data | Sequence[Data]) -> list[QuestionSet]:
    """Read each dataset that is not read yet, and check that they can share a store."""
    question_sets = []
    for source in _as_list(data):
        question_sets.append(source if isinstance(source, QuestionSet) else read_questions(source))
    if not question_sets:
        raise SettingsError("Give at least one dataset.")
    names = [check_name(dataset.name, "--name") for dataset in question_sets]
    for dataset in question_sets:
        if not dataset.questions:
            raise SettingsError(f"{dataset.name} has no questions.")
        if names.count(dataset.name) > 1:
            raise SettingsError(
                f"Two datasets are called {dataset.name!r}. Each needs its own name: rename one "
                "file, or give it alone, with --name."
            )
    return question_sets


def _as_list(data: Data | Sequence[Data]) -> list[Data]:
    if isinstance(data, str | os.PathLike | QuestionSet):
        return [data]
    return list(data)


def with_usual_strategies(store: Location, zero_shot: Sequence[Run]) -> list[Run]:
    runs = []
    for replies in zero_shot:
        runs += usual_runs(replies, recorded_in(store))
    if not runs and zero_shot[0].data.questions[0].conversation:
        check_askable(zero_shot[0])
    if not runs:
        raise QuestionsError(
            f"{zero_shot[0].data.name} holds plain texts, which ask the model nothing. To have it "
            "judge each as a statement, use --strategy verdict."
        )
    return runs


def runs_to_ask(
    checkpoint: Checkpoint,
    store: Location,
    data: Data | Sequence[Data] | None,
    dataset: str | Sequence[str],
    settings: AnswerSettings,
    name: str | None,
    ablation: AblationSettings | None = None,
) -> list[Run]:
    """Make a run for each dataset to ask: the new ones in `data`, or else the stored ones."""
    if data is not None and dataset:
        raise SettingsError("Give new questions or name stored ones, not both.")
    question_sets = _stored_datasets(store, dataset) if data is None else as_datasets(data)
    runs = []
    for asked in question_sets:
        recorded = states_settings(store, asked.name)
        if recorded:
            extracted_with = ExtractSettings.among(recorded)
        else:
            extracted_with = ExtractSettings(chat=bool(checkpoint.tokenizer.chat_template))
        runs.append(Run(asked, settings, extracted_with, usual_split(asked), ablation, name))
    return runs


def _stored_datasets(store: Location, names: str | Sequence[str]) -> list[QuestionSet]:
    """Read the named datasets, or else all but conversations and replies, which ask nothing."""
    nodes = datasets(open_questions(store), names)
    question_sets = [stored_questions(node) for node in nodes.values()]
    if names:
        return question_sets
    return [data for data in question_sets if not has_replies(data)] or question_sets


def do_work(
    checkpoint: Checkpoint,
    store: Location,
    work: Sequence[Work],
    workers: Workers | None,
    *,
    extend: bool = False,
) -> None:
    """Fill all these tables at once, so that the model is loaded once, here or on each worker."""
    plan = WorkPlan(store, work, extend=extend)
    changes = plan.changes()
    for name in plan.outdated:
        log.warning(f"{name} has been extended or corrected since it was this data, and stays so.")
    if extend and not changes and not plan.missing:
        changes = ["The store already has all that the data states, so nothing changes."]
    if plan.tasks:
        jobs = make_jobs(checkpoint, plan.tasks)
        check_room(checkpoint, store, jobs)
        run_jobs(checkpoint, store, jobs, workers)
    plan.write_corrections()
    for sentence in changes:
        log.info(sentence)
