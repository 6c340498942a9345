"""Run a study: each checkpoint's missing model work, then the analyses and the report."""

import contextlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cogex.analyze.core.parallel import MEMORY
from cogex.report.render.export import FigureSize
from cogex.report.results import Results
from cogex.schemas.analysis import ANALYSIS
from cogex.schemas.errors import CogexError, MissingExtraError, ModelError, StoreMismatchError
from cogex.schemas.notes import collecting
from cogex.schemas.questions import QuestionSet
from cogex.schemas.running import Workers
from cogex.schemas.study import Study
from cogex.store.growing import recorded_in
from cogex.study import planning, steering
from cogex.study.analysing import Analyst
from cogex.study.checkpoint_run import CheckpointRun, RunOptions
from cogex.study.reporting import check_formats, check_outputs, publish
from cogex.study.study_file import read_study
from cogex.study.subjects import Subject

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
    backend: str = ANALYSIS.backend,
    memory: int | str = MEMORY,
    mend: bool = False,
    dry_run: bool = False,
    extend: bool = False,
    figure_size: FigureSize = None,
) -> StudyOutcome:
    """Do the model work that a study file asks for and is not done yet, and write its report.

    Finished stores need neither their models nor torch.

    Args:
        path: the study file, in YAML.
        output: the folder for the stores, the cache and the report, instead of the file's.
        export: a folder to save each figure and table in.
        formats: any of "pdf", "svg" and "png" for the figures, and "csv" and "tex" for the tables.
        device: "cpu", "cuda", "cuda:1" or "mps". Default: the best that there is.
        workers: who does the model work. With `part`, no analysis follows.
        backend: what fits the models: "cpu", "cuml", or "auto" for cuML where it runs.
        memory: what the layers in work may hold in one process, as in "4GB". A larger layer is
            streamed.
        mend: load every model and read every block, to redo any that is damaged.
        dry_run: check the file and the data, and only say what is missing.
        extend: add the questions and layers that the stores lack, and take any corrections.
        figure_size: each exported figure's width in inches, or its width and height.

    Returns:
        An object with these attributes.

        - `missing`: by checkpoint, the groups of its store that were unfinished at the start.
        - `failures`: by checkpoint, why it failed. The others are in the report all the same.
        - `report`, `results`: the page's path, and what `write_report` returns. Both are None if no
          report was written.

    Example:
        ```python
        outcome = cogex.run_study("examples/small.yaml", output="small-study", dry_run=True)
        print(outcome.missing)
        ```
    """
    study, folder = read_study(path), Path(path).parent
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    workers = (workers or Workers()).model_copy(update={"mend": mend})
    root = Path(output or folder / Path(study.output or Path(path).stem).expanduser())
    check_formats(formats, figure_size)
    if not dry_run and not workers.part:
        check_outputs(root / "report.html", export)

    options = RunOptions(folder, root, device, workers, dry_run, extend)
    with contextlib.ExitStack() as cluster:
        runs = [CheckpointRun(entry, options, cluster) for entry in study.checkpoints]
        with collecting() as data_notes:
            stores = [run.store for run in runs]
            datasets = planning.read_datasets(study, folder, stores, extend=extend)
        _check_work(study, datasets, folder)
        failures, subjects = _do_model_work(study, datasets, runs, options)
    missing = {run.entry.name: run.missing for run in runs if run.missing is not None}
    if dry_run or workers.part or not subjects:
        return StudyOutcome(missing, failures)

    analyst = Analyst(
        method=study.method,
        analyses=study.analyses,
        score_on={entry.name: entry.score_on for entry in study.datasets},
        focus=study.focus,
        baseline=study.baseline,
        seed=study.seed,
        backend=backend,
        scheduler=workers.scheduler,
        memory=memory,
        cache=root / "cache",
    )
    notes = [f"{name} is missing or incomplete, since its work failed." for name in failures]
    notes += data_notes
    shown = {subject.name for subject in subjects}
    for run in runs:
        if run.entry.name in shown:
            notes += run.notes
    results = analyst.results(subjects, study.title, notes, text)
    publish(results, root / "report.html", export, formats, figure_size)
    return StudyOutcome(missing, failures, root / "report.html", results)


def _check_work(study: Study, datasets: Sequence[QuestionSet], folder: Path) -> None:
    """Refuse work that cannot be done on its data, before any model runs."""
    # The runs' default names depend on the use of chat templates, which may not be decided yet.
    chats = [False, True] if study.chat is None else [study.chat]
    for checkpoint in study.checkpoints:
        possible = [
            planning.wanted_work(study, checkpoint, datasets, chat, lambda _: None)
            for chat in chats
        ]
        for wanted in possible:
            planning.check_askable(wanted.work)
            for entry, unsteered in wanted.steering:
                directions = planning.resolve_path(folder, entry.directions)
                steering.check(unsteered, entry.steering(), directions)
        if study.baseline is not None:
            planning.check_baseline(study.baseline, checkpoint.name, possible)


def _do_model_work(
    study: Study,
    datasets: Sequence[QuestionSet],
    runs: Sequence[CheckpointRun],
    options: RunOptions,
) -> tuple[dict[str, str], list[Subject]]:
    """Bring each store up to date. Return why any checkpoint failed, and what can be reported."""
    chat = _uses_chat(study, runs, datasets)
    failures, subjects = {}, []
    for run in runs:
        name = run.entry.name
        try:
            wanted = planning.wanted_work(study, run.entry, datasets, chat, recorded_in(run.store))
            _complete(run, wanted, options)
        except Exception as error:  # Whatever stops one checkpoint must not stop the others.
            expected = isinstance(error, CogexError)
            failures[name] = str(error) if expected else f"{type(error).__name__}: {error}"
            log.warning(f"{name} failed. {failures[name]}", exc_info=not expected)
            if isinstance(error, StoreMismatchError):  # Its store holds other work, so omit it.
                continue
        finally:
            run.release()
        subject = run.subject(study.view)
        if subject:
            subjects.append(subject)
    return failures, subjects


def _complete(run: CheckpointRun, wanted: planning.WantedWork, options: RunOptions) -> None:
    """Do a checkpoint's work. Tracing and steering read its results, so they wait for all of it."""
    was_complete = run.complete(wanted.work, wanted.optional)
    if not options.workers.part and (was_complete or not options.dry_run):
        run.trace(wanted.traced)
        run.steer(wanted.steering)
    elif wanted.steering or wanted.traced:
        log.info(f"{run.entry.name}: any tracing and steering follow once the rest is finished.")


def _uses_chat(
    study: Study, runs: Sequence[CheckpointRun], datasets: Sequence[QuestionSet]
) -> bool:
    """Decide for all checkpoints at once whether their chat templates are used.

    The study file decides, or else a store that is begun. A new study uses them if all have one.
    """
    if study.chat is not None:
        return study.chat
    for run in runs:
        summary = run.summary()
        for data in datasets:
            activations = summary.find(data.name, "states") if summary else None
            if activations:
                return bool(activations.table.settings["chat"])
    has_template = []
    for run in runs:
        # A model that cannot be loaded fails again at its own turn, and is reported then.
        with contextlib.suppress(ModelError, MissingExtraError):
            has_template.append(bool(run.checkpoint.tokenizer.chat_template))
    return bool(has_template) and all(has_template)
