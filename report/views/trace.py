"""The trace: when, along a reply, the model comes to hold its answer."""

from collections.abc import Iterator
from functools import partial

import xarray as xr

from cogex.analyze.core.verdicts import FEWEST
from cogex.analyze.tracing.trace import trace, traced_runs
from cogex.report.commands import Commands
from cogex.report.declaration import Analysis
from cogex.report.figures.trace import (
    SCALES,
    curve_panels,
    exit_panels,
    flip_panels,
    trace_panels,
)
from cogex.report.frames import Record, along, per_dataset, records, summary
from cogex.report.render.table import ReportTable
from cogex.report.render.words import percent, percent_span, points, points_span
from cogex.report.results import Results
from cogex.report.sections import Part, Picture, Section, section_table
from cogex.report.thoughts import thoughts_of

_FORCED_COLUMNS = ["tokens", "accuracy", "interval", "agreement", "agreement_interval", "settled"]
_PROBE_COLUMNS = [
    "probe",
    "probe_interval",
    "has_signal",
    "words",
    "words_interval",
    "beats_words",
    "forced",
]
_HEADINGS = {
    "fraction": "of the reply",
    "accuracy": "is right",
    "agreement": "is the final answer",
    "agreement_interval": "its interval",
    "settled": "has settled",
    "probe": "probe",
    "words": "words alone",
    "words_interval": "its interval",
    "forced": "forced answer",
    "threshold": "stop at a probability of",
    "saved": "tokens saved",
}
_FORMATS = {"fraction": ".0%", "tokens": ".0f", "threshold": "g", "saved": ".0%"}
#: The variables along `reply` that JSON leaves to the frames, since they repeat the questions.
_TEXTS = ["question_text", "option_text", "option_shown", "option_right"]


def _points(result: xr.Dataset, scale: str) -> list[Record]:
    """Give a record for each point of a scale, whose keys do not name the scale."""
    rows = []
    for record in records(result, scale):
        row = {key.replace(f"_by_{scale}", ""): value for key, value in record.items()}
        if "accuracy_interval" in row:
            row["interval"] = row.pop("accuracy_interval")
        rows.append(row)
    return rows


def _record(name: str, result: xr.Dataset) -> Record:
    """Give one run's totals, curves, probes and replies."""
    of_targets = [key for key, variable in result.items() if "target" in variable.dims]
    forced = result.drop_vars(of_targets)
    record = summary(name, forced)
    for scale in (*SCALES, "threshold"):
        record[f"by_{scale}"] = _points(forced, scale)
    record["probes"] = []
    for target, probed in along(result[of_targets], "target").items():
        (numbers,) = records(probed)
        curves = {f"by_{scale}": _points(probed, scale) for scale in SCALES}
        record["probes"].append({"target": target, **numbers, **curves})
    record["replies"] = records(forced.drop_vars(_TEXTS), "reply")
    return record


def _records(results: xr.DataTree) -> list[Record]:
    return [_record(name, result) for name, result in per_dataset(results).items()]


def _headline(record: Record) -> str:
    return (
        f"{record['dataset']}: {percent(record['settled_at_start'])} of {record['scored']} replies "
        f"never leave the answer that they start with, and "
        f"{percent(record['tokens_after_settling'])} of all tokens come after the answer has "
        f"settled (95% interval "
        f"{percent_span(record['tokens_after_settling_interval'])})."
    )


def _replies_finding(record: Record) -> str:
    steps = "1 step" if record["median_steps"] == 1 else f"{record['median_steps']:g} steps"
    sentences = [
        f"The median reply has {steps} and {record['median_tokens']:.0f} tokens.",
        f"The commonest answer to start with is {record['commonest_first_answer']} "
        f"({percent(record['commonest_first_share'])}).",
    ]
    if record["unreadable"]:
        sentences.append(
            f"{percent(record['unreadable'])} end without a readable answer, so their forced "
            "answer is their final one."
        )
    return " ".join(sentences)


def _change(record: Record, name: str) -> str:
    """Spell a paired change, and say so if it is not shown."""
    words = f"{points(record[name])} points, {points_span(record[f'{name}_interval'])}"
    doubts = {"not shown": "; no change is shown", "too few": "; too few replies to tell"}
    return words + doubts.get(record[f"{name}_verdict"], "")


def _flips_finding(record: Record) -> str:
    return (
        f"The answer is right for {percent(record['first_accuracy'])} before the reply and "
        f"{percent(record['final_accuracy'])} after it ({_change(record, 'gain')}): "
        f"{percent(record['turned_right'])} turn right, and "
        f"{percent(record['turned_wrong'])} turn wrong."
    )


def _probe_finding(record: Record) -> str:
    if not record["probes"]:
        return ""
    if record["held_out"] < FEWEST:
        return f"{record['held_out']} held-out replies are too few to judge a probe."
    return " ".join(map(_when_read, record["probes"]))


def _when_read(probe: Record) -> str:
    target, first, ahead = probe["target"], probe["signal_from"], probe["beats_words_from"]
    if first is None:
        return f"No probe is shown to read the {target}."
    lead = "but is not shown to beat the words alone"
    if ahead is not None:
        lead = f"and beats the words alone at step {ahead:.0f}"
    scored = [point for point in probe["by_step"] if point["probe"] is not None]
    with_signal = [point for point in scored if point["has_signal"]]
    return (
        f"A probe of the {target} has a signal at {len(with_signal)} of {len(scored)} steps, first "
        f"at step {first:.0f} ({percent(with_signal[0]['probe'])} right), {lead}."
    )


def _exit_finding(record: Record) -> str:
    if "exit_threshold" not in record:
        return ""
    threshold = record["exit_threshold"]
    if threshold is None:
        return "No rule for stopping early was chosen, since each lost accuracy in training."
    rule = f"once the answer's probability reaches {threshold:g}" if threshold else "at once"
    return (
        f"The training replies suggest stopping {rule}. On {record['held_out']} held-out replies, "
        f"that saves {percent(record['exit_saved'])} of the tokens, and scores "
        f"{percent(record['exit_accuracy'])} ({_change(record, 'exit_change')})."
    )


def _findings(record: Record) -> list[str]:
    tellers = [_replies_finding, _flips_finding, _probe_finding, _exit_finding]
    return list(filter(None, (tell(record) for tell in tellers)))


def _forced_table(record: Record, scale: str, every: int = 1) -> ReportTable:
    title = f"{record['dataset']}: the forced answer along the reply ({record['scored']} replies)"
    rows = record[f"by_{scale}"][::every]
    return ReportTable.of(title, rows, [scale, *_FORCED_COLUMNS], _HEADINGS, _FORMATS)


def _brief(results: xr.DataTree) -> Iterator[ReportTable | str]:
    for number, record in enumerate(_records(results)):
        if number:
            yield ""
        yield _headline(record)
        yield from _findings(record)
        yield _forced_table(record, "fraction", every=2)


def _tables(results: xr.DataTree) -> Iterator[ReportTable | str]:
    for record in _records(results):
        name = record["dataset"]
        for scale in SCALES:
            yield _forced_table(record, scale)
        for probe in record["probes"]:
            title = (
                f"{name}: predicting the {probe['target']} from layer {probe['selected_layer']} "
                f"({record['held_out']} held-out replies)"
            )
            for scale in SCALES:
                keys = [scale, *_PROBE_COLUMNS]
                yield ReportTable.of(title, probe[f"by_{scale}"], keys, _HEADINGS, _FORMATS)
        if record["by_threshold"]:
            title = f"{name}: stopping early ({record['held_out']} held-out replies)"
            keys = ["threshold", "saved", "accuracy", "interval"]
            yield ReportTable.of(title, record["by_threshold"], keys, _HEADINGS, _FORMATS)
            yield f"\nThe probes and the rule were {record['roles']}."


def _page_rows(results: xr.DataTree) -> Iterator[Record]:
    for record in _records(results):
        for point in record["by_fraction"]:
            yield point | {"run": record["run"], "fraction": percent(point["fraction"])}


def _pictures(one_run: xr.DataTree) -> list[Picture]:
    """Make a picture of each panel. The first few stand open, each with its finding."""
    (record,) = _records(one_run)
    forced, *probes_by_fraction = curve_panels(one_run, ["fraction"])
    forced_by_step, *probes = curve_panels(one_run, ["step"])
    findings = {forced: f"{_headline(record)} {_replies_finding(record)} {_flips_finding(record)}"}
    findings |= dict.fromkeys(probes[:1], _probe_finding(record))
    findings |= dict.fromkeys(exit_panels(one_run), _exit_finding(record))
    others = [forced_by_step, *probes[1:], *flip_panels(one_run), *probes_by_fraction]
    return [
        Picture(panel.title, [panel], findings.get(panel, "")) for panel in [*findings, *others]
    ]


def _sections(results: Results, commands: Commands) -> Iterator[Section]:
    analysed = results.having("trace")
    pictures: list[Picture] = []
    thoughts = []
    for measured, tree in reversed(analysed):
        for name, result in per_dataset(tree).items():
            label = f"{measured.checkpoint} on {measured.data.name}, {result.attrs['run']}"
            title = name if len(results.checkpoints) == 1 else f"{measured.checkpoint} on {name}"
            # The name of a node, which titles its panels, cannot have a slash.
            pictures += _pictures(xr.DataTree.from_dict({title.replace("/", " "): result}))
            thoughts.append(thoughts_of(label, result))
    keys = ["run", "fraction", *_FORCED_COLUMNS]
    yield Section(
        "trace",
        paper="",
        title="When the model knows its answer",
        caption=(
            "After each step of a reply, cogex begins an answer for the model and reads the "
            "likeliest option: the forced answer. It has settled once it stays the reply's final "
            "answer. Probes read the activations at the same steps. Bands are 95% intervals."
        ),
        command=commands.tracing,
        pictures=pictures,
        table=section_table(analysed, _page_rows, keys, _HEADINGS),
        thoughts=thoughts,
        part=Part.OPEN,
    )


def _with_its_own_probe(
    store: xr.DataTree,
    *,
    dataset: str,
    score_on: str | None,
    seed: int,
    backend: str,
    scheduler: str | None,
    memory: int | str,
) -> xr.DataTree:
    """Call `trace` without a report's --method, whose probes rank a question's choices."""
    return trace(
        store,
        dataset=dataset,
        score_on=score_on,
        seed=seed,
        backend=backend,
        scheduler=scheduler,
        memory=memory,
    )


ANALYSIS = Analysis(
    "trace",
    function=_with_its_own_probe,
    json=_records,
    brief=_brief,
    tables=_tables,
    figures={
        "trace": trace_panels,
        "fraction": partial(curve_panels, scales=["fraction"]),
        "step": partial(curve_panels, scales=["step"]),
        "flips": flip_panels,
        "exit": exit_panels,
    },
    sections=_sections,
    reads=("answers", "states"),
    applies=lambda dataset: bool(traced_runs(dataset)),
)
