"""The model work of one of a study's checkpoints."""

import contextlib
import functools
import gc
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cogex.planning.remaining import WorkPlan
from cogex.planning.replaying import reply_extractions
from cogex.schemas.errors import (
    MissingExtraError,
    ModelError,
    QuestionsError,
    SettingsError,
    StoreError,
    StoreMismatchError,
)
from cogex.schemas.running import LoadSettings, Workers
from cogex.schemas.settings import ExtractSettings
from cogex.schemas.study import CheckpointEntry, SteeringEntry
from cogex.schemas.work import Extraction, Run, Work
from cogex.store.summary import StoreSummary, TableSummary, store_info
from cogex.study import planning, steering
from cogex.study.stamps import Stamp
from cogex.study.subjects import Subject

if TYPE_CHECKING:
    from cogex.extract.model.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_START_ANEW = "In a study, put back what has changed, or use a new `name` or `output`."


@dataclass(frozen=True)
class RunOptions:
    """What one `cogex run` command asks of every checkpoint."""

    #: The study file's folder, which its paths start from.
    folder: Path
    #: The folder of the stores, the cache and the report.
    output: Path
    device: str | None
    workers: Workers
    dry_run: bool
    extend: bool


class CheckpointRun:
    """Brings one checkpoint's store up to date. It loads the model only if it must.

    Args:
        cluster: keeps a cluster, once one checkpoint has needed it, for those that follow.
    """

    def __init__(
        self, entry: CheckpointEntry, options: RunOptions, cluster: contextlib.ExitStack
    ) -> None:
        self.entry = entry
        self.store = options.output / "stores" / f"{entry.name}.zarr"
        #: The groups of the store that were unfinished when the command began. It stays None if
        #: the store is refused.
        self.missing: list[str] | None = None
        #: What the report must say about this store.
        self.notes: list[str] = []
        self._options, self._cluster = options, cluster
        self._model = str(planning.resolve_path(options.folder, entry.model))
        self._tokenizer = planning.resolve_path(options.folder, entry.tokenizer)
        #: By group, all the work that the study has asked of this store so far.
        self._work: dict[str, Work] = {}

    @functools.cached_property
    def checkpoint(self) -> "Checkpoint":
        from cogex.extract.model.checkpoint import Checkpoint

        settings = dict(LoadSettings.among(dict(self.entry)))
        settings |= {"tokenizer": self._tokenizer, "device": self._options.device}
        return Checkpoint(self._model, **settings)

    def release(self) -> None:
        """Free the model before the next one loads."""
        vars(self).pop("checkpoint", None)
        gc.collect()

    def summary(self) -> StoreSummary | None:
        """Read what the store holds. If that cannot be told, model work makes or mends it."""
        with contextlib.suppress(StoreError):
            return store_info(self.store)
        return None

    def complete(self, work: Sequence[Work], optional: Collection[str] = ()) -> bool:
        """Check that the finished part of some work came from this model, and do what is missing.

        Args:
            optional: the groups that the report can do without, if the model is out of reach.

        Returns:
            Whether nothing was missing.
        """
        self._work |= {item.group: item for item in work}
        summary = self.summary()
        missing = self._plan(summary, work) if summary else list(work)
        self.missing = [*(self.missing or ()), *(item.group for item in missing)]
        to_do = work if self._options.workers.mend else missing

        # The model's files are stamped before they are loaded, in case they change in the meantime.
        output = self._options.output
        stamp = Stamp(output / "cache", self._model, self._tokenizer, output)
        unchecked = self._unchecked(summary, stamp, work, to_do) if summary else []
        if self._options.dry_run:
            if unchecked:
                log.warning(
                    f"A dry run does not check the store of {self.entry.name} against its model."
                )
        elif not to_do and not unchecked:
            if _is_main_work(work):
                log.info(f"{self.entry.name}: its store is complete.")
        elif self._use_model(summary, to_do, unchecked, optional):
            summary = store_info(self.store)
            stamp.record(summary, _last_tables(summary, work))
        return not missing

    def trace(self, runs: Sequence[Run]) -> None:
        """Store the steps and the ends of some finished runs' replies, at the study's layers."""
        work = []
        for run in runs:
            asked = {"pooling": "steps,reply-last", "layers": run.states.layers}
            views = ExtractSettings.for_each_pooling(asked)
            work += reply_extractions(self.store, run.name, [run.data.name], views)
        if work:
            # Without the model, a store that has only the steps still gives its report.
            ends = {item.group for item in work if item.settings.pooling == "reply-last"}
            self.complete(work, optional=ends)

    def steer(self, wanted: Sequence[tuple[SteeringEntry, Run]]) -> None:
        """Do the steered runs. They come in stages, since later ones depend on earlier ones."""
        sweeps = []
        for entry, unsteered in wanted:
            directions = planning.resolve_path(self._options.folder, entry.directions)
            sweeps.append(steering.stages(self.store, unsteered, entry.steering(), directions))
        for stage in steering.together(sweeps):
            was_complete = self.complete(stage)
            if self._options.dry_run and not was_complete:
                break

    def subject(self, view: str | None) -> Subject | None:
        """Select the finished part of the study's work for the report, if there is any."""
        summary = self.summary()
        finished = []
        for group, item in self._work.items():
            table = _last_table(summary, item) if summary else None
            if table and table.finished:
                finished.append(group)
        # A run or a view is of no use without its dataset's activations.
        groups = [group for group in finished if group.partition("/")[0] in finished]
        for group in finished:
            if _are_replies([self._work[group]]):
                groups += [self._work[group].data.name, group]
        if not groups:
            return None
        entry = self.entry
        return Subject(self.store, entry.name, entry.phase, entry.tokens, groups, view, entry.steps)

    def _plan(self, summary: StoreSummary, work: Sequence[Work]) -> list[Work]:
        """List what is missing, and store any corrections. Refuse a store that does not match."""
        self._check_model_name(summary)
        try:
            plan = WorkPlan(self.store, work, extend=self._may_extend(work))
        except StoreMismatchError as error:
            raise StoreMismatchError(f"{error.args[0]} {_START_ANEW}") from error
        if plan.partly_given:
            raise StoreMismatchError(
                f"Its store holds other questions as {plan.partly_given[0]}. A study cannot remove "
                f"any, and undoes a correction only with --extend. {_START_ANEW}"
            )
        missing = plan.missing
        if not self._options.dry_run:
            plan.write_corrections()
            for sentence in plan.corrections():
                log.info(f"{self.entry.name}, {sentence}")
        return missing

    def _may_extend(self, work: Sequence[Work]) -> bool:
        """Tell whether work may add to a dataset. Replies always follow their run as it grows."""
        return self._options.extend or _are_replies(work)

    def _check_model_name(self, summary: StoreSummary) -> None:
        model, entry = summary.root.model, self.entry
        stored = {"model": model.name, "revision": model.revision, "dtype": model.dtype}
        wanted = {"model": entry.model, "revision": entry.revision, "dtype": entry.dtype}
        if not model.commit:  # A folder's weights are checked where it is, and its path may differ.
            stored["model"] = model.name.split("/")[-1]
            wanted["model"] = entry.model.rstrip("/").split("/")[-1]
        if entry.precision == "full" or not entry.dtype:  # Full precision records float32.
            del wanted["dtype"]
        for key, value in wanted.items():
            if stored[key] != value:
                raise StoreMismatchError(
                    f"Its store has {key} {stored[key]!r} for the model, and the study asks for "
                    f"{value!r}. {_START_ANEW}"
                )

    def _unchecked(
        self, summary: StoreSummary, stamp: Stamp, work: Sequence[Work], to_do: Sequence[Work]
    ) -> list[Work]:
        """List the finished work that is not known to come from the model's present files."""
        unfinished = {item.group for item in to_do}
        finished = _last_tables(summary, [item for item in work if item.group not in unfinished])
        return [finished[path] for path in stamp.unchecked(summary, finished)]

    def _use_model(
        self,
        summary: StoreSummary | None,
        to_do: Sequence[Work],
        unchecked: Sequence[Work],
        optional: Collection[str],
    ) -> bool:
        """Check and do work. Return False if the model is out of reach and can be done without."""
        name = self.entry.name
        is_needed = any(item.group not in optional for item in to_do)
        doubt = f"The store of {name} could not be checked against {self.entry.model}."
        if unchecked:  # The note stays if the check fails, even with an error that is raised.
            self.notes.append(doubt)
        try:
            self._check_and_do(summary, to_do, unchecked, is_needed)
        except (ModelError, MissingExtraError, SettingsError, QuestionsError) as error:
            if is_needed:
                raise
            problem = doubt
            if to_do:
                problem = f"{name} lacks {', '.join(item.group for item in to_do)}."
                self.notes.append(problem)
            log.warning(f"{problem} Its store is used as it is. {error}")
            return False
        if unchecked:
            self.notes.remove(doubt)
        return True

    def _check_and_do(
        self,
        summary: StoreSummary | None,
        to_do: Sequence[Work],
        unchecked: Sequence[Work],
        is_needed: bool,
    ) -> None:
        is_folder = Path(self._model).is_dir()
        is_from_hub = bool(summary and summary.root.model.commit) and not is_folder
        if not (is_needed or is_folder or is_from_hub):
            # A namesake on the hub is not fetched merely because the folder is out of reach.
            raise ModelError(
                f"It was made from a folder, and {self._model} is no folder here. If that is a hub "
                "model, --mend loads and checks it."
            )
        from cogex.extract.execution.pool import keep_workers
        from cogex.extract.work import do_work

        self._check_tokens(unchecked)
        # A hub model's recorded commit fixes its weights. For any other model, finished tables are
        # opened for writing again, which makes the store refuse weights or settings that changed.
        to_reopen = [] if is_from_hub else unchecked
        if to_do or to_reopen:
            log.info(f"{self.entry.name}: {len(to_do)} tables to do, {len(to_reopen)} to check.")
            workers = self._options.workers
            self._cluster.enter_context(keep_workers(workers))
            # An extension leaves finished tables alone, so it is asked for only if it is needed.
            activations = {item.group for item in to_do if isinstance(item, Extraction)}
            extend = self._may_extend(to_do) and not activations.isdisjoint(self.missing or ())
            do_work(self.checkpoint, self.store, [*to_reopen, *to_do], workers, extend=extend)

    def _check_tokens(self, finished: Sequence[Work]) -> None:
        """Refuse finished work that the study's tokenizer would tokenise differently."""
        from cogex.extract.jobs.building import make_job

        for task in WorkPlan(self.store, finished).tasks:
            if make_job(self.checkpoint, task).has_other_tokens():
                raise StoreMismatchError(
                    f"Its store has other tokens for {task.work.group} than the study's tokenizer "
                    f"gives: the tokenizer, its chat template or a prompt has changed. "
                    + _START_ANEW
                )


def _are_replies(work: Sequence[Work]) -> bool:
    """Tell whether some work stores the activations of a run's replies."""
    return any(item.data.questions[0].replay is not None for item in work)


def _is_main_work(work: Sequence[Work]) -> bool:
    """Tell a checkpoint's first work from the tracing and steering that follow it."""
    return any(isinstance(item, Extraction) for item in work) and not _are_replies(work)


def _last_table(summary: StoreSummary, work: Work) -> TableSummary | None:
    name = work.name if isinstance(work, Run) else work.settings.view_name
    return summary.find(work.data.name, work.kind, name)


def _last_tables(summary: StoreSummary, work: Sequence[Work]) -> dict[str, Work]:
    """Key the work that is begun by the path of its last table."""
    begun = {}
    for item in work:
        last = _last_table(summary, item)
        if last:
            begun[last.table.path] = item
    return begun
