"""Work out, without the model or torch, what a study asks of each checkpoint's store."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cogex.questions.asking import usual_runs
from cogex.questions.catalog import load_catalog
from cogex.questions.prompts import default_template
from cogex.questions.read import read_questions
from cogex.questions.splits import resolve_split, scored_split
from cogex.schemas.errors import CogexError, QuestionsError, SettingsError, StoreError
from cogex.schemas.layout import ANSWERS
from cogex.schemas.notes import note
from cogex.schemas.questions import SPLITS, QuestionSet
from cogex.schemas.reading import DataSettings
from cogex.schemas.settings import ExtractSettings
from cogex.schemas.study import (
    CheckpointEntry,
    DatasetEntry,
    RunEntry,
    SteeringEntry,
    StrategyEntry,
    Study,
    TraceEntry,
)
from cogex.schemas.work import Extraction, Recorded, Run, Work, has_replies
from cogex.store.growing import Growth

log = logging.getLogger(__name__)


def resolve_path(folder: Path, name: str | None) -> str | None:
    """Make a path in a study file start from the file's folder. Anything else is a name."""
    if name is None:
        return None
    path = folder / Path(name).expanduser()
    return str(path.absolute()) if path.exists() or name.startswith((".", "~")) else name


def read_datasets(
    study: Study, folder: Path, stores: Sequence[Path], *, extend: bool
) -> list[QuestionSet]:
    """Read the study's questions. Where their files are out of reach, a store's copy stands in.

    With `extend` no copy stands in, since the command is there to read the files.
    """
    datasets = []
    for position, entry in enumerate(study.datasets):
        try:
            data = _as_extended(_read(study, entry, folder), stores, extend=extend)
            resolve_split(data, entry.score_on)
        except CogexError as error:
            may_stand_in = not extend and not _has_files(entry, folder)
            stored = _stored_questions(entry.name, stores) if may_stand_in else None
            if stored is None:
                raise QuestionsError(f"datasets[{position}] ({entry.name}): {error}") from error
            note(
                "stored-questions-stand-in",
                f"{entry.name} cannot be read here, so its stored questions stand in, and changes "
                f"to datasets[{position}] have no effect.",
                dataset=entry.name,
            )
            log.info(str(error))
            data = stored
        datasets.append(data)
    return datasets


def _read(study: Study, entry: DatasetEntry, folder: Path) -> QuestionSet:
    data = resolve_path(folder, entry.data)
    catalog = [folder / path for path in study.catalog]
    if data != entry.data and str(entry.data).lower() in load_catalog(catalog):
        log.warning(f"Reading {folder / str(entry.data)}, not the catalog's dataset of that name.")
    settings: dict[str, Any] = dict(DataSettings.among(dict(entry)))
    for split in SPLITS:
        settings[split] = resolve_path(folder, settings[split])
    answers = resolve_path(folder, entry.options.answers)
    settings["options"] = entry.options.model_copy(update={"answers": answers})
    settings["catalog"] = catalog
    return read_questions(data, **settings)


def _has_files(entry: DatasetEntry, folder: Path) -> bool:
    sources = (entry.data, entry.train, entry.validation, entry.test, entry.options.answers)
    return all((folder / source).exists() for source in sources if source)


def _stored_questions(name: str, stores: Sequence[Path]) -> QuestionSet | None:
    for store in stores:
        with contextlib.suppress(StoreError):
            return Growth(store, name).questions
    return None


def _as_extended(data: QuestionSet, stores: Sequence[Path], *, extend: bool) -> QuestionSet:
    """Fill in what the data leaves unstated from a store that it extends.

    An extension keeps stored splits and answers. A checkpoint that joins the study later must get
    the same ones, or it could not be compared with the others.
    """
    for store in stores:
        with contextlib.suppress(StoreError):  # The checkpoint's own plan reports it.
            growth = Growth(store, data.name, data, extend=extend)
            if growth.is_stored and growth.data_is_complete:
                # Equal questions are kept as they were read, with their source.
                return data if growth.questions == data else growth.questions
    return data


@dataclass
class WantedWork:
    """What a study asks of one checkpoint."""

    #: All but the steered runs, which depend on what this work stores.
    work: list[Work] = field(default_factory=list)
    #: The groups of the cheap runs that are made only because the study names no strategies.
    optional: set[str] = field(default_factory=set)
    #: Each entry of `steering`, with each of its unsteered runs.
    steering: list[tuple[SteeringEntry, Run]] = field(default_factory=list)
    #: The runs whose replies are traced, once `work` has stored them.
    traced: list[Run] = field(default_factory=list)


def wanted_work(
    study: Study,
    checkpoint: CheckpointEntry,
    datasets: Sequence[QuestionSet],
    chat: bool,
    recorded: Recorded,
) -> WantedWork:
    """List what a study asks of one checkpoint. `recorded` tells what its store has begun."""
    wanted = WantedWork()
    for entry, data in zip(study.datasets, datasets, strict=True):
        if entry.checkpoints and checkpoint.name not in entry.checkpoints:
            continue
        main = Extraction(data, _extract_settings(study, checkpoint, data, chat))
        wanted.work += [main, *_views(study, main)]
        names = _RunNames()
        if study.strategies is None:
            usual = usual_runs(_run(StrategyEntry(strategy="zero-shot"), entry, main), recorded)
            wanted.work += usual
            wanted.optional.update(run.group for run in usual[1:])
            for run in usual:
                names.claim(run, "one of the default strategies")
        for place, run_entry in _run_entries(study):
            if run_entry.applies(checkpoint.name, data.name):
                run = _run(run_entry, entry, main)
                names.claim(run, place)
                wanted.work.append(run)
                if isinstance(run_entry, SteeringEntry):
                    wanted.steering.append((run_entry, run))
                if isinstance(run_entry, TraceEntry):
                    wanted.traced.append(run)
    wanted.work = list({item.group: item for item in wanted.work}.values())
    return wanted


def _run_entries(study: Study) -> Iterator[tuple[str, RunEntry]]:
    """Yield each entry that asks for a run, with its place in the file, as in "trace[0]"."""
    for key in ("strategies", "trace", "ablations", "steering"):
        for number, entry in enumerate(getattr(study, key) or ()):
            yield f"{key}[{number}]", entry


class _RunNames:
    """The names of one checkpoint's runs on one dataset. Entries share one only if they agree."""

    def __init__(self) -> None:
        #: By group, the first run that is stored there, and the entry that asked for it. Groups
        #: become folders, so their case is ignored.
        self._claimed: dict[str, tuple[Run, str]] = {}

    def claim(self, run: Run, place: str) -> None:
        """Refuse a run if a different one has its name. `place` says which entry asks for it."""
        first, first_place = self._claimed.setdefault(run.group.casefold(), (run, place))
        if first.name != run.name:
            raise SettingsError(
                f"{place}: its run {run.name!r} differs only in case from {first.name!r}, the run "
                f"of {first_place}. Give it another `name`."
            )
        ours, theirs = run.record(), first.record()
        differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        if "strategy" in differing:  # Then the other settings differ as a matter of course.
            differing = ["strategy"]
        if differing:
            raise SettingsError(
                f"{place}: its run of {run.data.name} is named {run.name!r}, and so is that of "
                f"{first_place}, which differs in {', '.join(differing)}. Give each run a `name` "
                "of its own."
            )


def _extract_settings(
    study: Study, checkpoint: CheckpointEntry, data: QuestionSet, chat: bool
) -> ExtractSettings:
    # Conversations go through the chat template alone, though the study's questions have another.
    template = None
    if not has_replies(data):
        template = study.extract.template or default_template(data.questions)
    decided = {
        "chat": chat,
        "template": template,
        "thought_markers": checkpoint.thought_markers,
        "view": None,
    }
    return ExtractSettings.among(dict(study) | dict(study.extract) | decided)


def _views(study: Study, main: Extraction) -> Iterator[Extraction]:
    for view in study.views:
        given = {key: value for key, value in view if value is not None}
        settings = ExtractSettings.among(dict(main.settings) | given | {"view": view.name})
        yield Extraction(main.data, settings)


def _run(run: RunEntry, entry: DatasetEntry, main: Extraction) -> Run:
    settings = run.settings()
    from_study = {"split": settings.split or entry.score_on, "shorten": main.settings.shorten}
    asking = settings.model_copy(update=from_study)
    name = run.name if isinstance(run, StrategyEntry) else None
    return Run(main.data, asking, main.settings, scored_split(main.data), run.ablation(), name)


def check_askable(work: Sequence[Work]) -> None:
    """Refuse a strategy that picks among choices, on a dataset of statements."""
    for item in work:
        holds_statements = len(item.data.questions[0].choices) == 1
        if holds_statements and isinstance(item, Run) and item.given.strategy != "verdict":
            raise QuestionsError(
                f"strategies: {item.data.name} holds statements, which only verdict can ask. "
                f"Give {item.name} a `datasets:` list without it."
            )


def check_baseline(baseline: str, checkpoint: str, possible: Sequence[WantedWork]) -> None:
    """Refuse a baseline that is none of a checkpoint's runs on a dataset that it answers.

    Args:
        possible: the checkpoint's work, for each use of chat templates that the study leaves open.
    """
    run_names: dict[str, set[str]] = {}
    steered_datasets: set[str] = set()
    for wanted in possible:
        for item in wanted.work:
            if isinstance(item, Run) and item.kind == ANSWERS:
                run_names.setdefault(item.data.name, set()).add(item.name)
        steered_datasets.update(run.data.name for _, run in wanted.steering)

    baseline_run, _, _ = baseline.partition("/")
    for dataset, names in run_names.items():
        # A steered run's name is not known until its direction has been fitted.
        if baseline_run not in names and dataset not in steered_datasets:
            raise SettingsError(
                f"baseline: {baseline!r} is no run of {checkpoint} on {dataset}. Its runs are: "
                f"{', '.join(sorted(names))}."
            )
