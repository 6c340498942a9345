"""Run a study: each checkpoint's missing model work, then the analyses and the report."""

import contextlib
import gc
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cogex.analyze.scheduling import MEMORY
from cogex.report.export import writing
from cogex.report.results import Results
from cogex.schemas.errors import (
    CogexError,
    MissingExtraError,
    ModelError,
    StoreError,
    StoreMismatchError,
)
from cogex.schemas.layout import fingerprint
from cogex.schemas.questions import QuestionSet
from cogex.schemas.study import CheckpointEntry, Study
from cogex.schemas.work import Work
from cogex.schemas.workers import Workers
from cogex.store.summary import StoreSummary, store_info
from cogex.study import planning
from cogex.study.analysing import Analyst, Subject
from cogex.study.reporting import check_formats, publish
from cogex.study.study_file import read_study

if TYPE_CHECKING:
    from cogex.extract.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyOutcome:
    #: For each checkpoint, the groups of its store that were not finished when the run began.
    missing: dict[str, list[str]]
    #: Why each checkpoint that failed did so. The others are in the report all the same.
    failures: dict[str, str]
    report: Path | None = None
    results: Results | None = None


def run_study(
    path: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    export: str | os.PathLike[str] | None = None,
    formats: Sequence[str] = ("pdf", "csv"),
    device: str | None = None,
    workers: Workers | None = None,
    backend: str = "auto",
    memory: int | str = MEMORY,
    mend: bool = False,
    dry_run: bool = False,
) -> StudyOutcome:
    """Do what a study file asks for and is not done yet, and write its report.

    Finished stores need neither their models nor torch. See docs/studies.md.

    Args:
        output: the folder for the stores, the cache and the report, instead of the file's.
        export, formats: as for `write_report`.
        device: as for `Checkpoint`.
        workers: who does the model work. With `part`, no analysis follows.
        backend, memory: as for `probe`.
        mend: load every model and read every block, to redo any that is damaged.
        dry_run: check the file and the data, and only say what is missing.
    """
    study, folder, workers = read_study(path), Path(path).parent, workers or Workers()
    check_formats(formats)
    root = Path(output or folder / Path(study.output or Path(path).stem).expanduser())
    runs = [_CheckpointRun(entry, folder, root, device) for entry in study.checkpoints]
    datasets = planning.read_datasets(study, folder, [run.store for run in runs])
    for run in runs:
        planning.check_askable(planning.wanted_work(study, run.entry, datasets, chat=False))
    chat = _prompt_mode(study, runs, datasets)

    missing, failures, subjects = {}, {}, []
    for run in runs:
        name, work = run.entry.name, planning.wanted_work(study, run.entry, datasets, chat)
        try:
            todo = planning.missing_work(run.store, run.held(), run.entry, work)
            missing[name] = [item.group for item in todo]
            if not dry_run:
                run.complete(work if mend else todo, work[0], workers)
        except Exception as error:  # Whatever stops one checkpoint must not stop the others.
            known = isinstance(error, CogexError)
            failures[name] = str(error) if known else f"{type(error).__name__}: {error}"
            log.warning(f"{name} failed. {failures[name]}", exc_info=not known)
            if isinstance(error, StoreMismatchError):
                continue
        finally:
            gc.collect()  # Frees the model before the next one loads.
        if subject := run.subject(work):
            subjects.append(subject)
    if dry_run or workers.part or not subjects:
        return StudyOutcome(missing, failures)

    analyst = Analyst(
        method=study.method,
        analyses=study.analyses,
        score_on={entry.name: entry.score_on for entry in study.datasets},
        focus=study.focus,
        seed=study.seed,
        backend=backend,
        scheduler=workers.scheduler,
        memory=memory,
        cache=root / "cache",
    )
    notes = [f"{name} is missing or incomplete, since its work failed." for name in failures]
    results = analyst.results(subjects, study.title, notes)
    publish(results, root / "report.html", export, formats)
    return StudyOutcome(missing, failures, root / "report.html", results)


class _CheckpointRun:
    def __init__(self, entry: CheckpointEntry, folder: Path, root: Path, device: str | None):
        self.entry = entry
        self.store = root / "stores" / f"{entry.name}.zarr"
        self._model = str(planning.beside(folder, entry.model))
        self._tokenizer = planning.beside(folder, entry.tokenizer)
        self._device = device
        self._stamp = root / "cache" / f"{entry.name}.files"

    def held(self) -> StoreSummary | None:
        """What the store holds. If that cannot be told, model work makes or mends it."""
        with contextlib.suppress(StoreError):
            return store_info(self.store)
        return None

    def checkpoint(self) -> "Checkpoint":
        from cogex.extract.checkpoint import Checkpoint

        entry = self.entry
        return Checkpoint(
            self._model,
            tokenizer=self._tokenizer,
            revision=entry.revision,
            dtype=entry.dtype,
            device=self._device,
            trust_remote_code=entry.trust_remote_code,
        )

    def complete(self, todo: Sequence[Work], any_work: Work, workers: Workers) -> None:
        files = self._files()
        unchecked = files and (not self._stamp.exists() or self._stamp.read_text() != files)
        if not todo and not unchecked:
            log.info(f"{self.entry.name}: its store is complete.")
            return
        try:
            from cogex.extract.bundle import do_work
        except MissingExtraError:
            if todo:
                raise
            log.warning(f"Without torch, {self.store} cannot be checked against {self._model}.")
            return
        log.info(f"{self.entry.name}: {len(todo)} tables to do.")
        # Rejoining any one table has the store refuse weights that have changed.
        do_work(self.checkpoint(), self.store, todo or [any_work], workers)
        if files:
            with writing(self._stamp):
                self._stamp.write_text(files)

    def _files(self) -> str | None:
        """A mark that changes when a local model's files do, for a folder can be trained anew."""
        folder = Path(self._model)
        if not folder.is_absolute() or not folder.is_dir():
            return None
        stats = {file.name: file.stat() for file in folder.iterdir() if file.is_file()}
        sizes = {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}
        return fingerprint([self._model, self._tokenizer, sizes])

    def subject(self, work: Sequence[Work]) -> Subject | None:
        """The part of the study's work that is finished, if any is."""
        held = self.held()
        tables = held.tables if held else {}
        found = ((item, tables.get(f"{item.group}/{item.kind}_digest")) for item in work)
        groups = [item.group for item, table in found if table and table.finished]
        groups = [group for group in groups if group.partition("/")[0] in groups]
        entry = self.entry
        return (
            Subject(self.store, entry.name, entry.phase, entry.tokens, groups) if groups else None
        )


def _prompt_mode(
    study: Study, runs: Sequence[_CheckpointRun], datasets: Sequence[QuestionSet]
) -> bool:
    """One for all checkpoints: the file's, or the stores', or chat if all have a template."""
    if study.chat is not None:
        return study.chat
    for held in filter(None, (run.held() for run in runs)):
        for data in datasets:
            if states := held.find(data.name, "states"):
                return bool(states.table.settings["chat"])
    templates = []
    for run in runs:
        with contextlib.suppress(ModelError, MissingExtraError):  # It fails again, and is reported.
            templates.append(bool(run.checkpoint().tokenizer.chat_template))
    return bool(templates) and all(templates)
