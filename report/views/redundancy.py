"""How alike the layers are, in one store or in several."""

from collections.abc import Iterator

import xarray as xr

from cogex.analyze.checkpoints.matching import store_names
from cogex.analyze.plateau import judge_shapes
from cogex.analyze.redundancy import redundancy
from cogex.report.commands import ACTIVATIONS, Commands
from cogex.report.declaration import Analysis, has_activations
from cogex.report.figures.redundancy import norm_panels, redundancy_panels
from cogex.report.frames import Record, Result, per_dataset, records, summary
from cogex.report.render.chart import Panel
from cogex.report.render.table import ReportTable
from cogex.report.render.words import number, stretches
from cogex.report.results import Results
from cogex.report.sections import Picture, Section, section_table
from cogex.report.views.ablation import damage_record, trials_by_run
from cogex.schemas.layout import ABLATIONS
from cogex.store.reading import runs

_HEADINGS = {
    "block": "transformer block",
    "norm": "output norm",
    "norm_fit": "√L fit",
    "adjacent_cosine": "cosine",
    "cosine_bound": "C.4 bound",
    "angular_distance": "angle",
    "drop_distance": "angle",
    "predicted": "angle",
    "length": "blocks",
    "drop": "ablate --drop",
    "change": "accuracy change",
    "depth": "blocks",
    "plateau_first": "from layer",
    "plateau_last": "to layer",
    "plateau_share": "share",
}
#: What is measured across a transformer block, and so needs both of the layers around it.
_BLOCK_KEYS = ["adjacent_cosine", "cosine_bound", "influence"]
#: What is measured for every pair of layers.
_PAIR_KEYS = ["angular_distance", "cka"]


def _records(results: Result) -> list[Record]:
    """Give a record for each store and dataset."""
    if isinstance(results, xr.DataTree):
        results = {store_names([results])[0]: results}
    every = []
    for checkpoint, tree in results.items():
        for name, result in per_dataset(tree).items():
            record = {
                "checkpoint": checkpoint,
                "depth": tree.attrs["model"]["blocks"],
                **summary(name, result, lists=["layer", "other"]),
                "blocks": records(result, "block"),
                "best_drops": records(result, "length"),
                "probes": records(result, "probe", lists=["layer"]),
                **damage_record(result),
            }
            every.append(record)
    return every


def _shapes(results: Result) -> list[Record]:
    """Give a record for each probe's bell or plateau: the paper's Table 6."""
    return [record | probe for record in _records(results) for probe in record["probes"]]


def _measured_blocks(record: Record) -> list[Record]:
    """Select the transformer blocks whose input and output were both stored."""
    return [block for block in record["blocks"] if block.get("adjacent_cosine") is not None]


def _findings(record: Record) -> Iterator[str]:
    """Report the norm's fit, Claim C.4's bound, and how well angles predict measured damage."""
    if record.get("norm_exponent") is not None:
        yield (
            f"The best fit of the norm to the square root of L is {record['norm_scale']:.3g} √L "
            f"(R² {number(record['norm_r_squared'], '.2f')}). A free fit gives the exponent "
            f"{record['norm_exponent']:.2f}, where Lemma C.3 gives 0.5."
        )
    blocks = _measured_blocks(record)
    if blocks:
        below = [str(b["block"]) for b in blocks if b["adjacent_cosine"] < b["cosine_bound"]]
        exceptions = f", but not at {', '.join(below)}" if below else ""
        yield (
            f"The adjacent cosine meets Claim C.4's bound at {len(blocks) - len(below)} of "
            f"{len(blocks)} transformer blocks{exceptions}."
        )
    if record.get("rank_correlation") is not None:
        yield (
            f"Over the trials of {record['ranked_run']}, the rank correlation of the angle with "
            f"the measured KL is {record['rank_correlation']:.2f}."
        )


def _omitted(record: Record) -> str:
    """Say what is left out because it needs layers that were not stored, if anything is."""
    if "norm" not in record or set(range(1, record["depth"] + 1)) <= set(record["layers"]):
        return ""
    layers = f"Only layers {stretches(record['layers'])} are stored"
    if _measured_blocks(record):
        return f"{layers}, so no curve is called a bell or a plateau."
    return (
        f"{layers}, and no two are adjacent. So the figures of adjacent layers and of block "
        "influence are left out, and no curve is called a bell or a plateau."
    )


def _layer_rows(record: Record) -> Iterator[Record]:
    """Give a row for each stored layer, as the output of the transformer block of its number."""
    blocks = {block["block"]: block for block in record["blocks"]}
    layers = record["layers"]
    for i, layer in enumerate(layers):
        row = {"block": layer, "norm": record["norm"][i], "norm_fit": record["norm_fit"][i]}
        for key in [*_BLOCK_KEYS, "gradient_cosine"]:
            row[key] = blocks.get(layer, {}).get(key)
        has_input = i > 0 and layers[i - 1] == layer - 1
        for key in _PAIR_KEYS:
            row[key] = record[key][i][i - 1] if has_input else None
        yield row


def _geometry_tables(subject: str, record: Record) -> Iterator[ReportTable | str]:
    keys = ["block", "norm", "norm_fit", *_BLOCK_KEYS, *_PAIR_KEYS]
    if record["gradients"]:
        keys.append("gradient_cosine")
    title = f"{subject}: each transformer block's output against its input"
    formats = {"norm": ".4g", "norm_fit": ".4g"}
    yield ReportTable.of(title, _layer_rows(record), keys, _HEADINGS, formats)
    yield (
        f"Row 0 is the first block's input. Means are over {record['prompts']} prompts; CKA is on "
        f"{record['cka_prompts']} (seed {record['seed']})."
    )
    drops = record["best_drops"][: max(record["depth"] // 2, 1)]
    if drops:
        title = f"{subject}: the best run of transformer blocks to drop"
        yield ReportTable.of(title, drops, ["length", "drop", "drop_distance"], _HEADINGS)


def _damage_tables(subject: str, record: Record) -> Iterator[ReportTable]:
    for run, trials in trials_by_run(record).items():
        title = (
            f"{subject}: predicted against measured damage ({run}, {trials[0]['asked']} "
            f"questions; angles from {record['predicted_from']})"
        )
        keys = ["skipped", "predicted", "kl", "change", "change_adjusted_interval"]
        yield ReportTable.of(title, trials, keys, _HEADINGS)


def _shape_tables(shapes: list[Record]) -> Iterator[ReportTable | str]:
    if not shapes:
        return
    for shape in shapes:
        first, last = shape["plateau_first"], shape["plateau_last"]
        shape["top"] = None if first is None else f"{first}-{last}"
    title = f"Bell or plateau (the top is within {shapes[0]['tolerance']:g} of the peak)"
    keys = ["checkpoint", "dataset", "method", "depth", "shape", "top"]
    yield ReportTable.of(title, shapes, [*keys, "plateau_share", "clears_control"], _HEADINGS)
    if any(shape["shape"] == "none" for shape in shapes):
        yield "A probe that is not shown to beat chance has no shape. Try another --method."


def _tables(results: Result) -> Iterator[ReportTable | str]:
    """Show each store's tables, and then the shapes of all their curves."""
    for record in _records(results):
        subject = f"{record['checkpoint']} on {record['dataset']}"
        if "norm" in record:
            yield from _geometry_tables(subject, record)
        yield from _damage_tables(subject, record)
        sentences = list(filter(None, [*_findings(record), _omitted(record)]))
        if sentences:
            yield "\n".join(["", *sentences])
    yield from _shape_tables(_shapes(results))


def _panels(results: Result) -> list[Panel]:
    trees = results if isinstance(results, dict) else {"": results}
    panels = []
    for checkpoint, tree in trees.items():
        prefix = f"{checkpoint}, " if len(trees) > 1 else ""
        panels += redundancy_panels(tree, prefix) or norm_panels(tree, prefix)
    return panels


def _pictures(results: Results) -> Iterator[Picture]:
    """Draw the last checkpoint, on its first dataset and on any other that has ablations."""
    analysed = results.having("redundancy")
    if not analysed:
        return
    checkpoints = {measured.checkpoint for measured, _ in analysed}
    last = [name for name in results.checkpoints if name in checkpoints][-1]
    trees = [tree for measured, tree in analysed if measured.checkpoint == last]
    for i, tree in enumerate(trees):
        (record,) = _records(tree)
        if i > 0 and not record["trials"]:
            continue
        panels = redundancy_panels(tree, f"{last}, ")
        for panel in panels:
            finding = " ".join(_findings(record)) if panel is panels[-1] else ""
            yield Picture(panel.title, [panel], finding)


def _sections(results: Results, commands: Commands) -> Iterator[Section]:
    analysed = results.having("redundancy")
    keys = ["method", "depth", "shape", "plateau_first", "plateau_last", "plateau_share"]
    omissions = [_omitted(record) for _, tree in analysed for record in _records(tree)]
    command = commands.adding(ACTIVATIONS, then="redundancy")
    yield Section(
        "redundancy",
        paper="Appendix C and Table 6",
        title="How alike the layers are",
        caption=(
            "How little each transformer block changes the activations. The figures are of the "
            "last checkpoint, and their lemmas and claims are the paper's."
        ),
        command=command if results.of_residual_stream() else "",
        pictures=list(_pictures(results)),
        table=section_table(analysed, _shapes, [*keys, "clears_control"], _HEADINGS),
        omitted=" ".join(dict.fromkeys(filter(None, omissions))),
    )


ANALYSIS = Analysis(
    "redundancy",
    function=redundancy,
    json=_records,
    tables=_tables,
    figures={"redundancy": _panels},
    sections=_sections,
    judge=judge_shapes,
    reads=(ABLATIONS,),
    applies=lambda dataset: has_activations(dataset) or bool(runs(dataset, ABLATIONS)),
)
