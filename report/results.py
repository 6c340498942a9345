"""All that a report is made from."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import xarray as xr

from cogex.schemas.questions import QuestionSet
from cogex.store.summary import StoreSummary


@dataclass(frozen=True)
class Measured:
    """One checkpoint's results on one dataset."""

    checkpoint: str
    data: QuestionSet
    #: What its store holds, and how that was made.
    store: StoreSummary
    #: The names of the runs of answers that are in use.
    runs: list[str]
    #: By analysis: "gap" (or without answers "probe"), "pairs", "umap", "lens" and "redundancy".
    #: Each is what that function returns, with this dataset as its only child.
    analyses: dict[str, xr.DataTree]

    @property
    def main(self) -> xr.DataTree:
        return self.analyses["gap" if self.runs else "probe"]


@dataclass(frozen=True)
class Results:
    title: str
    #: Each checkpoint's phase and tokens seen, in the order of training.
    checkpoints: dict[str, tuple[str, float | None]]
    measured: list[Measured]
    #: By dataset, what `compare` returns.
    comparisons: dict[str, xr.DataTree] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def by_dataset(self) -> dict[str, list[Measured]]:
        names = dict.fromkeys(m.data.name for m in self.measured)
        return {name: [m for m in self.measured if m.data.name == name] for name in names}

    def having(self, analysis: str) -> Iterator[tuple[Measured, xr.DataTree]]:
        """The results of one analysis, dataset by dataset."""
        for group in self.by_dataset().values():
            yield from ((m, m.analyses[analysis]) for m in group if analysis in m.analyses)
