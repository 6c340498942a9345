"""The counterpart of each of the paper's figures and tables, or the command that would add it."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath

import xarray as xr
from matplotlib.figure import Figure

from cogex.report import paper_tables as tables
from cogex.report.compare_figures import Part, comparison_panels
from cogex.report.depth_figures import plot_lens, redundancy_panels
from cogex.report.depth_records import lens_records, redundancy_records
from cogex.report.embedding import plot_umap
from cogex.report.findings import lens_finding, redundancy_findings
from cogex.report.layer_figures import plot_layers
from cogex.report.panels import Panel, draw_panels
from cogex.report.records import Plain
from cogex.report.results import Measured, Results
from cogex.report.sheets import Sheet
from cogex.report.strategy_figures import plot_strategies
from cogex.report.umap_tables import boundary_finding, umap_records


@dataclass(frozen=True)
class Picture:
    label: str
    draw: Callable[[], Figure]
    finding: str = ""


@dataclass(frozen=True)
class Exhibit:
    #: Names its place in the page, and its exported files.
    key: str
    #: What it stands for in the paper.
    paper: str
    title: str
    caption: str
    #: What would add it, or the part of it that is missing.
    command: str
    pictures: list[Picture] = field(default_factory=list)
    sheet: Sheet | None = None
    partial: bool = False

    @property
    def empty(self) -> bool:
        return not self.pictures and not self.sheet


def _sheet(rows: Sequence[Plain]) -> Sheet | None:
    return Sheet(rows) if rows else None


def _one_each(panels: Sequence[Panel]) -> list[Picture]:
    return [Picture(panel.title, partial(draw_panels, [panel], None)) for panel in panels]


def _each(
    found: Iterator[tuple[Measured, xr.DataTree]],
    plot: Callable[[xr.DataTree], Figure],
    finding: Callable[[xr.DataTree], str] = lambda _: "",
) -> list[Picture]:
    """A picture for each checkpoint and dataset, from the last checkpoint back."""
    pictures, pairs = [], list(found)
    order = list(dict.fromkeys(measured.checkpoint for measured, _ in pairs))
    for measured, tree in sorted(pairs, key=lambda pair: -order.index(pair[0].checkpoint)):
        named = tree.copy()
        named.attrs = {"model": {**tree.attrs["model"], "name": measured.checkpoint}}
        label = f"{measured.checkpoint} on {measured.data.name}"
        pictures.append(Picture(label, partial(plot, named), finding(tree)))
    return pictures


def _across(results: Results, part: Part, strategy: str | None = None) -> list[Picture]:
    """Panels across checkpoints. With `strategy`, only the runs of that kind are shown."""
    panels = []
    groups: dict[object, dict[str, xr.Dataset]] = {}
    for name, tree in results.comparisons.items():
        result = tree.children[name].to_dataset()
        if strategy:
            kept = [s for s in result.indexes.get("strategy", []) if s.startswith(strategy)]
            if not kept:
                continue
            result = result.sel(strategy=kept)
        # Datasets share a panel only if they have the same checkpoints.
        groups.setdefault(tuple(result["checkpoint"].values), {})[name] = result
    for group in groups.values():
        panels += comparison_panels(xr.DataTree.from_dict(group), part)
    return _one_each(panels)


def _geometry(results: Results) -> list[Picture]:
    """Of the last checkpoint, on its first dataset and on any that has ablations."""
    found = list(results.having("redundancy"))
    last = max((m.checkpoint for m, _ in found), key=list(results.checkpoints).index, default=None)
    own = [(m, tree) for m, tree in found if m.checkpoint == last]
    pictures: list[Picture] = []
    for i, (measured, tree) in enumerate(own):
        if i == 0 or "kl" in tree.children[measured.data.name]:
            findings = " ".join(redundancy_findings(redundancy_records(tree)[0]))
            *rest, final = _one_each(redundancy_panels(tree, f"{last}, "))
            pictures += [*rest, Picture(final.label, final.draw, findings)]
    return pictures


def exhibits(results: Results) -> list[Exhibit]:
    last = results.measured[-1]
    store = shlex.quote(PurePosixPath(last.store.name.replace("\\", "/")).name or "STORE")
    model = last.store.root.model
    both = f"{shlex.quote(model.name) if model.commit else 'MODEL'} {store}"
    both += f" --revision {shlex.quote(model.revision)}" if model.revision else ""
    answer, extract = f"cogex answer {both}", f"cogex extract MODEL DATA -o {store}"
    several = f"cogex report EARLIER_STORE {store} --analyses compare"

    def across(command: str) -> str:
        """With a comparison at hand, what is missing is in the stores."""
        return command if results.comparisons else several

    mains = [(m, m.main) for group in results.by_dataset().values() for m in group]
    probed = [(m, tree) for m, tree in mains if "by_layer" in tree.children[m.data.name]]
    ways = {
        kind
        for measured, tree in results.having("gap")
        for kind in tree.children[measured.data.name].to_dataset()["kind"].values
    }
    unasked = [way for way in ("few-shot", "magic", "repeated") if way not in ways]
    verdicts = tables.verdicts(results)
    spoke = any(row["judge"].startswith("spoken") for row in verdicts)
    return [
        Exhibit(
            "gap",
            "Section 3.1",
            "The gap",
            "A gap is shown only where the probe clears its control and the paired interval "
            "excludes zero. The last column scores each unreadable reply as a guess.",
            answer if probed else extract,
            sheet=_sheet(tables.gaps(results)),
        ),
        Exhibit(
            "layers",
            "Figures 6, 10 and 12",
            "What each layer holds",
            "Probe accuracy by layer. The layer in the table was selected without the scored "
            "questions; the best on them, which the paper reports, flatters.",
            extract,
            _across(results, "layers") or _each(iter(probed), plot_layers),
            _sheet(tables.knowledge(results)),
        ),
        Exhibit(
            "knowledge",
            "Figures 2 and 11",
            "Knowledge through training",
            "Probe accuracy at each checkpoint's selected layer.",
            across(extract),
            _across(results, "knowledge"),
        ),
        Exhibit(
            "expression",
            "Figures 3 and 15",
            "Knowing and saying through training",
            "The probes beside zero-shot replies, on the questions that the checkpoints share.",
            across(answer),
            _across(results, "capabilities", "zero-shot"),
        ),
        Exhibit(
            "likelihood",
            "Figures 13 and 14",
            "Knowing and likelihood through training",
            "The probes beside the likeliest choice, as lm-evaluation-harness scores it.",
            across(f"{answer} --strategy likelihood"),
            _across(results, "capabilities", "likelihood"),
        ),
        Exhibit(
            "inconsistency",
            "Figure 4",
            "Whether knowledge settles",
            "The share of questions on which a probe's pick differs from the checkpoint before.",
            across(extract),
            _across(results, "inconsistency"),
        ),
        Exhibit(
            "drift",
            "Figure 7",
            "How the output head moves",
            "KL divergence between neighbouring checkpoints' heads on the same averaged states.",
            across(extract),
            _across(results, "drift"),
        ),
        Exhibit(
            "strategies",
            "Figures 8 and 9",
            "Ways to bridge the gap",
            "Each strategy, with the number of questions asked. Judge repeated sampling against "
            "its own guessing mark: many guesses are likely to include the answer.",
            "\n".join(f"{answer} --strategy {way}" for way in unasked),
            _each(results.having("gap"), plot_strategies),
            _sheet(tables.strategies(results)),
            partial=bool(unasked),
        ),
        Exhibit(
            "agreement",
            "Tables 1 and 7",
            "Whether knowing and saying go together",
            "Consistency is the share of questions that both get right or both get wrong. The "
            "binomial and Fisher tests ask if it exceeds independence; McNemar's, if the "
            "accuracies differ.",
            answer if probed else extract,
            sheet=_sheet(tables.agreement(results)),
        ),
        Exhibit(
            "verdicts",
            "Table 2",
            "Each choice judged alone",
            "Probes beside the model's own “correct” or “wrong”. Chance is 0.5.",
            f"{answer} --strategy verdict"
            if verdicts
            else f"cogex report {store} --analyses pairs",
            sheet=_sheet(verdicts),
            partial=not spoke,
        ),
        Exhibit(
            "umap",
            "Figure 5",
            "Right and wrong choices in the plane",
            "A UMAP of the last layer. Fidelity is how well a drawn boundary agrees with the real "
            "classifier.",
            f"cogex report {store} --analyses umap",
            _each(
                results.having("umap"),
                plot_umap,
                lambda tree: " ".join(map(boundary_finding, umap_records(tree)[0]["boundaries"])),
            ),
        ),
        Exhibit(
            "lens",
            "Beyond the paper",
            "Where a known answer is lost",
            "The answering prompt's state at each layer, read through the output head.",
            f"cogex report {store} --analyses lens" if "zero-shot" in ways else answer,
            _each(results.having("lens"), plot_lens, lambda t: lens_finding(lens_records(t)[0])),
        ),
        Exhibit(
            "redundancy",
            "Appendix C and Table 6",
            "How alike the layers are",
            "The figures are of the last checkpoint; the redundancy command draws any other. A "
            "plateau is a run of layers near the peak accuracy that lasts to the end.",
            f"cogex report {store} --analyses redundancy",
            _geometry(results),
            _sheet(tables.plateaus(results)),
        ),
        Exhibit(
            "ablations",
            "Table 5",
            "Skipping blocks",
            "Accuracy of the likeliest option label, with and without the skipped blocks.",
            f"cogex ablate {both} --drop each",
            sheet=_sheet(tables.ablations(results)),
        ),
        Exhibit(
            "example",
            "Table 8",
            "One question, and each checkpoint's reply",
            "The first question that the last checkpoint's last probe got right and its reply did "
            "not, if there is one.",
            answer,
            sheet=_sheet(tables.example(results)),
        ),
        Exhibit(
            "datasets",
            "Table 3",
            "The questions",
            "Where no questions are set aside to select the layer, cross-validation selects it.",
            extract,
            sheet=_sheet(tables.sizes(results)),
        ),
        Exhibit(
            "generation",
            "Table 4",
            "How replies were generated",
            "As recorded in the stores.",
            answer,
            sheet=_sheet(tables.generation(results)),
        ),
    ]
