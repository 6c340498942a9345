"""Work out what is left of some work, and whether it matches what a store has.

This is the one planner, for the commands, the dry run and studies. It needs neither torch nor the
model, so whatever it refuses is refused before a model loads. `extract/jobs/building.py` turns its
tasks into jobs.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cogex.questions.asking import run_dependencies, run_on
from cogex.schemas.errors import SettingsError
from cogex.schemas.layout import Attributes
from cogex.schemas.questions import QuestionSet
from cogex.schemas.settings import EXTRACT, ExtractSettings
from cogex.schemas.work import Extraction, Run, Work
from cogex.store.files import Location
from cogex.store.growing import Growth, datasets_with_activations
from cogex.store.positions import batch_questions
from cogex.store.records import default_settings
from cogex.store.steps import Step

log = logging.getLogger(__name__)

#: The settings of activations that follow from the questions or the tokenizer, if they are unset.
_DECIDED_LATER = ("template", "chat", "thought_markers")


@dataclass(frozen=True)
class PlannedWork:
    """One table to fill or to check, and the work as it applies to that table."""

    work: Work
    step: Step


@dataclass(frozen=True)
class _Series:
    """A piece of work, and all the tables that it has or needs."""

    work: Work
    growth: Growth
    steps: list[Step]
    #: False for a view that was not asked for, and only follows an extension of its dataset.
    is_requested: bool = True

    @property
    def gains_a_table(self) -> bool:
        return self.steps[-1].stored is None

    @property
    def grows(self) -> bool:
        """Whether it is begun, and gains a further table."""
        return self.gains_a_table and len(self.steps) > 1

    @property
    def adds_questions(self) -> bool:
        """Whether it has yet to store activations of the questions that were added last."""
        last = self.steps[-1]
        return last.adds_questions and not self.growth.is_finished(last)

    @property
    def added_layers(self) -> list[int]:
        """The further layers of activations that it has yet to store."""
        steps = [s for s in self.steps if s.adds_layers and not self.growth.is_finished(s)]
        return sorted(layer for step in steps for layer in step.layers or ())

    @functools.cached_property
    def unfinished(self) -> list[Step]:
        return [step for step in self.steps if not self.growth.is_finished(step)]


class WorkPlan:
    """The tables that some work fills. Making a plan writes nothing.

    Args:
        extend: whether the work may add questions and layers, and correct the stored questions.

    Raises:
        StoreMismatchError: if the store has this work with other questions or settings.
    """

    def __init__(self, store: Location, work: Sequence[Work], *, extend: bool = False) -> None:
        self._extend = extend
        datasets = {item.data.name: item.data for item in work}
        self._growths = {
            name: Growth(store, name, data, extend=extend) for name, data in datasets.items()
        }
        self._series = [self._plan(item) for item in work]
        for series in self._series:
            _check_settings(series)
        for growth in self._growths.values():
            self._series += self._lagging_views(growth)

    @property
    def missing(self) -> list[Work]:
        """The pieces of the requested work that are absent or unfinished."""
        return [series.work for series in self._series if series.is_requested and series.unfinished]

    @property
    def outdated(self) -> list[str]:
        """The datasets that have been extended or corrected since they were the given data."""
        return [name for name, growth in self._growths.items() if growth.is_outdated]

    @property
    def partly_given(self) -> list[str]:
        """The datasets that will hold more than the given data, or a later correction of it."""
        return [name for name, growth in self._growths.items() if not growth.data_is_complete]

    @functools.cached_property
    def tasks(self) -> list[PlannedWork]:
        """The tables that the model must visit.

        Work that adds to a store leaves its finished tables alone, so that it costs only what it
        adds. Any other work visits them all, to find and mend damage.
        """
        store_grows = any(series.gains_a_table for series in self._series)
        tasks = []
        for series in self._series:
            extends = self._extend and (store_grows or series.growth.only_corrected)
            run_grows = isinstance(series.work, Run) and series.grows
            if extends or run_grows or not series.is_requested:
                steps = [replace(step, rereads=False) for step in _steps_to_add(series)]
            else:
                steps = series.steps
            tasks += [PlannedWork(_narrowed(series.work, step), step) for step in steps]
        return tasks

    def changes(self) -> list[str]:
        """Describe how the work changes each dataset's stored questions and layers."""
        sentences = []
        for growth in self._growths.values():
            activations = self._activations(growth)
            if growth.is_revised or any(series.adds_questions for series in activations):
                sentences.append(growth.describe_last_change())
            for series in activations:
                if series.added_layers:
                    layers = ", ".join(map(str, series.added_layers))
                    sentences.append(f"{series.work.group}: the layers {layers} are added.")
        return sentences

    def corrections(self) -> list[str]:
        """Describe only the changes that `write_corrections` makes."""
        corrected = [g for g in self._growths.values() if g.is_revised and g.only_corrected]
        return [growth.describe_last_change() for growth in corrected]

    def write_corrections(self) -> None:
        """Store the corrected questions of datasets that gain none. That needs no model."""
        for growth in self._growths.values():
            if self._extend and growth.only_corrected:
                growth.write_questions()

    def _plan(self, work: Work) -> _Series:
        growth = self._growths[work.data.name]
        work = work.continued(growth.recorded)
        if isinstance(work, Run):
            steps = growth.run(work.series, functools.partial(run_dependencies, work))
        else:
            steps = growth.states(work.series, work.settings.layers)
        return _Series(work, growth, steps)

    def _activations(self, growth: Growth) -> list[_Series]:
        return [s for s in self._series if s.growth is growth and isinstance(s.work, Extraction)]

    def _lagging_views(self, growth: Growth) -> Iterator[_Series]:
        """Plan the views that were not named, since an extension must reach them all."""
        requested = self._activations(growth)
        if not requested or not growth.is_extended:
            return
        requested_names = {series.work.series for series in requested}
        shorten = any(series.work.settings.shorten for series in requested)
        for settings in growth.views().values():
            shortening = settings.model_copy(update={"shorten": shorten or settings.shorten})
            view = Extraction(growth.questions, shortening)
            if view.series not in requested_names:
                series = self._plan(view)
                if len(series.steps) > 1:  # A view of one table has not been extended.
                    yield replace(series, is_requested=False)


def _check_settings(series: _Series) -> None:
    """Refuse work whose options differ from those that its tables recorded."""
    work = series.work
    for step in series.steps:
        if step.stored is None:
            continue
        wanted: Attributes = default_settings(work.kind)
        if isinstance(work, Run):
            wanted |= run_on(work, step.data).record()
        else:
            wanted |= work.record()
            wanted = {k: v for k, v in wanted.items() if v is not None or k not in _DECIDED_LATER}
        series.growth.check_settings(step.stored, wanted)


def _steps_to_add(series: _Series) -> list[Step]:
    """List the unfinished steps, and any finished one that is needed to check the tokenizer."""
    begun = [step for step in series.steps if step.stored]
    if begun and series.gains_a_table:
        last = begun[-1]
        # A table from before 0.3.0 shows a changed tokenizer only if it is tokenised again.
        if not last.has_sample_tokens and last not in series.unfinished:
            return [last, *series.unfinished]
    return series.unfinished


def _narrowed(work: Work, step: Step) -> Work:
    """Restate a piece of work for the questions and layers of one of its tables."""
    if isinstance(work, Run):
        return run_on(work, step.data)
    layout = {
        "layers": step.layers or work.settings.layers,
        "block_size": batch_questions(step.stored) if step.stored else work.settings.block_size,
    }
    return replace(work, data=step.data, settings=work.settings.model_copy(update=layout))


def extractions(
    store: Location,
    datasets: Sequence[QuestionSet] | None,
    settings: ExtractSettings,
    *,
    extend: bool,
) -> list[Extraction]:
    """List the activations that `extract` is asked for. Without data, they are the store's own."""
    if datasets is not None:
        if extend:
            _check_names(store, datasets)
        if extend and settings.layers is None:
            return [_at_stored_layers(store, data, settings) for data in datasets]
        return [Extraction(data, settings) for data in datasets]
    if extend:
        return _with_more_layers(_begun_extractions(store), settings)
    if settings != EXTRACT:
        raise SettingsError(
            "Without DATA, the store's own settings are used. Give no others, or pass --extend "
            "with the --layers to add."
        )
    return _begun_extractions(store)


def _check_names(store: Location, datasets: Sequence[QuestionSet]) -> None:
    """Catch a file that was meant for a stored dataset, but has given its data another name."""
    stored_names = datasets_with_activations(store)
    others = [name for name in stored_names if name not in {data.name for data in datasets}]
    for data in datasets:
        is_named_by_its_run = data.questions[0].replay is not None
        if not others or is_named_by_its_run or Growth(store, data.name).is_stored:
            continue
        for name in others:
            shared = Growth(store, name).count_stored(data)
            if shared:
                raise SettingsError(
                    f"The store has no dataset {data.name!r} to extend, but {name} has {shared} of "
                    f"its {len(data.questions)} questions. Pass --name {name} to extend or correct "
                    "that dataset, or leave out --extend to store the data beside it."
                )
        log.warning(
            f"The store has no dataset {data.name!r}, so it is added beside {', '.join(others)}. "
            "To add its questions to one of those, name that one with --name."
        )


def _at_stored_layers(store: Location, data: QuestionSet, settings: ExtractSettings) -> Extraction:
    """Keep to the stored layers, so that adding questions does not add every layer too."""
    stored = Growth(store, data.name).views().get(settings.view_name)
    layers = stored.layers if stored else None
    return Extraction(data, settings.model_copy(update={"layers": layers}))


def _begun_extractions(store: Location) -> list[Extraction]:
    begun = []
    for name in datasets_with_activations(store):
        growth = Growth(store, name)
        begun += [Extraction(growth.questions, settings) for settings in growth.views().values()]
    if not begun:
        raise SettingsError(
            "Give DATA: a catalog name, a file or a folder. The store has no activations to finish."
        )
    return begun


def _with_more_layers(begun: list[Extraction], settings: ExtractSettings) -> list[Extraction]:
    """Add layers to one view, or to the main activations, of every dataset that has it."""
    layers_and_view = ExtractSettings(layers=settings.layers, view=settings.view)
    if not settings.layers or settings != layers_and_view:
        raise SettingsError("Without DATA, --extend takes the --layers to add, and perhaps --view.")
    chosen = [item for item in begun if item.settings.view == settings.view]
    if not chosen:
        views = sorted({item.settings.view for item in begun if item.settings.view})
        raise SettingsError(
            f"The store has no such activations to extend. Its views are: "
            f"{', '.join(views) or 'none'}."
        )
    layers = {"layers": settings.layers}
    return [Extraction(item.data, item.settings.model_copy(update=layers)) for item in chosen]
