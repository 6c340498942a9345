"""The rows of the report's tables, across checkpoints and datasets."""

from collections import Counter
from collections.abc import Iterator

from cogex.report.depth_records import damage_records, redundancy_records
from cogex.report.records import Plain, first_gaps, gap_records, probe_records, question_records
from cogex.report.results import Measured, Results
from cogex.schemas.questions import SPLITS

_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty", "max_new_tokens", "seed")


def _row(measured: Measured, record: Plain, columns: dict[str, str]) -> Plain:
    cells = {title: record[key] for title, key in columns.items()}
    return {"dataset": measured.data.name, "checkpoint": measured.checkpoint, **cells}


def _gaps(results: Results) -> Iterator[tuple[Measured, Plain]]:
    for measured, tree in results.having("gap"):
        yield measured, gap_records(tree)[0]


def _first_gaps(results: Results) -> Iterator[tuple[Measured, Plain]]:
    """Each probe, with the first strategy and the gap between them."""
    for measured, record in _gaps(results):
        said = record["strategies"][0]
        for probe, gap in zip(record["probes"], first_gaps(record), strict=True):
            yield measured, {**probe, **gap, "says": said["accuracy"], "asked": said["asked"]}


def knowledge(results: Results) -> list[Plain]:
    columns = {
        "probe": "method",
        "layer": "layer",
        "accuracy": "accuracy",
        "95% interval": "interval",
        "control band": "control",
        "clears control": "clears_control",
        "chance": "chance",
        "longest choice": "longest_choice",
        "best on test": "best_test_accuracy",
    }
    ordered = (m for group in results.by_dataset().values() for m in group)
    return [_row(m, probe, columns) for m in ordered for probe in probe_records(m.main)]


def gaps(results: Results) -> list[Plain]:
    columns = {
        "probe": "method",
        "knows": "accuracy",
        "strategy": "strategy",
        "says": "says",
        "gap": "gap",
        "95% interval": "gap_interval",
        "gap shown": "gap_claimed",
        "with unreadable at chance": "gap_at_chance_interval",
    }
    return [_row(m, record, columns) for m, record in _first_gaps(results)]


def agreement(results: Results) -> list[Plain]:
    columns = {
        "probe": "method",
        "strategy": "strategy",
        "n": "asked",
        "consistency": "consistency",
        "says": "says",
        "knows": "accuracy",
        "if independent": "expected",
        "binomial p": "p_value",
        "Fisher p": "fisher_p_value",
        "McNemar p": "mcnemar_p_value",
    }
    return [_row(m, record, columns) for m, record in _first_gaps(results)]


def strategies(results: Results) -> list[Plain]:
    columns = {
        "strategy": "strategy",
        "n": "asked",
        "accuracy": "accuracy",
        "95% interval": "interval",
        "guessing": "guess",
        "unreadable": "unreadable",
        "cut off": "cut_off",
        "unreadable at chance": "says_at_chance",
        "likeliest label": "likeliest_label",
    }
    return [_row(m, s, columns) for m, record in _gaps(results) for s in record["strategies"]]


def verdicts(results: Results) -> list[Plain]:
    columns = {
        "judge": "judge",
        "layer": "layer",
        "pairs": "count",
        "balanced accuracy": "balanced_accuracy",
        "95% interval": "interval",
        "control band": "control",
        "AUROC": "auroc",
        "calls correct": "called_correct",
        "unreadable": "unreadable",
    }
    rows = []
    for measured, tree in results.having("pairs"):
        probes = probe_records(tree)
        judges = [*(probe["pairs"] for probe in probes), *probes[0]["verdicts"]]
        rows += [_row(measured, judge, columns) for judge in judges]
    return rows


def sizes(results: Results) -> list[Plain]:
    """One row for each dataset, or several where checkpoints hold different questions."""
    rows: list[Plain] = []
    for measured in results.measured:
        counts = Counter(question.split for question in measured.data.questions)
        roles = measured.main.children[measured.data.name].attrs
        row = {"dataset": measured.data.name, **{str(split): counts[split] for split in SPLITS}}
        row |= {"fitted on": roles.get("fitted"), "selected on": roles.get("selected")}
        if (row := row | {"scored": roles["scored"]}) not in rows:
            rows.append(row)
    return rows


def generation(results: Results) -> list[Plain]:
    rows: list[Plain] = []
    for measured in results.measured:
        for run in measured.runs:
            found = measured.store.find(measured.data.name, "answers", run)
            settings = found.table.settings if found else {}
            if "greedy" not in settings:
                continue
            unused = _SAMPLING[:3] if settings["greedy"] else ()
            row: Plain = {
                "run": run,
                "chat template": settings["chat"],
                "greedy": settings["greedy"],
            }
            row |= {k.replace("_", " "): None if k in unused else settings[k] for k in _SAMPLING}
            if row not in rows:
                rows.append(row)
    return rows


def ablations(results: Results) -> list[Plain]:
    columns = {
        "run": "run",
        "n": "asked",
        "skipped": "skipped",
        "whole model": "whole_accuracy",
        "without": "ablated_accuracy",
        "change": "change",
        "95% interval": "change_interval",
        "guessing": "guess",
        "KL": "kl",
    }
    return [
        _row(measured, trial, columns)
        for measured, tree in results.having("redundancy")
        for trial in damage_records(tree)[0]["trials"]
    ]


def plateaus(results: Results) -> list[Plain]:
    columns = {
        "probe": "method",
        "blocks": "depth",
        "shape": "shape",
        "from layer": "plateau_first",
        "to layer": "plateau_last",
        "share": "plateau_share",
        "clears control": "clears_control",
    }
    return [
        _row(measured, probe | {"depth": record["depth"]}, columns)
        for measured, tree in results.having("redundancy")
        for record in redundancy_records(tree)
        for probe in record["probes"]
    ]


def example(results: Results) -> list[Plain]:
    """Each checkpoint's reply to one question: the first that the last knew but did not say."""
    group = next((g for g in results.by_dataset().values() if g[-1].runs), [])
    spoken = [(m, gap_records(m.main)[0], question_records(m.main)) for m in group if m.runs]
    if not spoken:
        return []
    _, record, rows = spoken[-1]
    said = record["strategies"][0]["strategy"]
    probe = record["probes"][-1]["method"] if record["probes"] else None
    unsaid = (r for r in rows if r.get(f"{probe} right") == 1 and r[f"{said} right"] == 0)
    chosen = next(unsaid, rows[0])
    found: list[Plain] = [
        {"part": "question", "text": f"{chosen['context']}\n{chosen['question']}".strip()},
        {"part": "choices", "text": " | ".join(chosen["choices"])},
        {"part": "answer", "text": " | ".join(chosen["answer"])},
    ]
    for measured, _, own in spoken:
        same = (
            r for r in own if all(r[k] == chosen[k] for k in ("context", "question", "choices"))
        )
        reply = next(same, {}).get(f"{said} reply")
        found.append({"part": f"{measured.checkpoint}, {said}", "text": reply and reply.strip()})
    return found
