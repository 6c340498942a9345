"""Results as plain data, for JSON."""

from typing import Any

import numpy as np
import xarray as xr

Plain = dict[str, Any]

_PROBE_KEYS = (
    "accuracy",
    "interval",
    "best_test_layer",
    "best_test_accuracy",
    "by_layer",
    "selection_by_layer",
    "control_kind",
    "control",
    "clears_control",
    "chance",
    "longest_choice",
    "random_best_test",
)
_PAIR_KEYS = (
    "layer",
    "count",
    "balanced_accuracy",
    "interval",
    "auroc",
    "accuracy",
    "control",
    "called_correct",
    "unreadable",
    "at_chance",
)
_STRATEGY_KEYS = (
    "asked",
    "guess",
    "unreadable",
    "cut_off",
    "says_at_chance",
    "likeliest_label",
)
_CURVES = ("any_of", "any_of_guess", "position_share", "position_accuracy")
_GAP_KEYS = (
    "gap",
    "gap_interval",
    "gap_claimed",
    "gap_at_chance",
    "gap_at_chance_interval",
    "gap_closed",
    "table",
    "consistency",
    "expected",
    "p_value",
    "fisher_p_value",
    "mcnemar_p_value",
)


def plain(array: xr.DataArray) -> Any:
    """Lists and numbers, with None for NaN, which JSON lacks."""
    return np.where(array.isnull().values, None, array.values.astype(object)).tolist()  # type: ignore[call-overload]


def take(result: xr.Dataset, keys: tuple[str, ...]) -> Plain:
    return {key: plain(result[key]) for key in keys}


def along(result: xr.Dataset, dim: str) -> dict[str, xr.Dataset]:
    names = result[dim].values.tolist() if dim in result.dims else []
    return {name: result.sel({dim: name}) for name in names}


def _pairs(row: xr.Dataset, method: str) -> Plain:
    """A probe's line of Table 2, and the model's own verdicts to set beside it."""
    judges = {
        judge: {"judge": judge, **{key: plain(cell[f"pair_{key}"]) for key in _PAIR_KEYS}}
        | ({"layer": None} if cell["judge_kind"] == "spoken" else {})
        for judge, cell in along(row, "judge").items()
    }
    if not judges:
        return {}
    return {
        "pairs": {**judges[method], "by_layer": plain(row["pair_by_layer"])},
        "verdicts": [judges[j] for j in row["judge"].values[row["judge_kind"] != "probe"]],
    }


def _probes(name: str, result: xr.Dataset) -> list[Plain]:
    return [
        {
            "dataset": name,
            "method": method,
            "layer": plain(row["selected_layer"]),
            **take(row, _PROBE_KEYS),
            "layers": plain(row["layer"]),
            "c": plain(row["selected_c"]),
            **result.attrs,
            **_pairs(row, method),
        }
        for method, row in along(result, "probe").items()
    ]


def probe_records(results: xr.DataTree) -> list[Plain]:
    """One object for each dataset and method."""
    return [row for name, r in results.children.items() for row in _probes(name, r.to_dataset())]


def gap_records(results: xr.DataTree) -> list[Plain]:
    """One object for each dataset, with its probes, its strategies and the gaps between them."""
    records = []
    for name, node in results.children.items():
        result = node.to_dataset()
        strategies = [
            {
                "strategy": strategy,
                "accuracy": plain(row["says"]),
                "interval": plain(row["says_interval"]),
                **take(row, _STRATEGY_KEYS),
                **{key: [v for v in plain(row[key]) if v is not None] for key in _CURVES},
            }
            for strategy, row in along(result, "strategy").items()
        ]
        gaps = [
            {"method": method, "strategy": strategy, **take(cell, _GAP_KEYS)}
            for method, row in along(result, "probe").items()
            for strategy, cell in along(row, "strategy").items()
        ]
        probes = _probes(name, result)
        records.append({"dataset": name, "probes": probes, "strategies": strategies, "gaps": gaps})
    return records


def first_gaps(record: Plain) -> list[Plain]:
    """From a gap record, each probe's gap to the first strategy: zero-shot, if there is one."""
    return [gap for gap in record["gaps"] if gap["strategy"] == record["strategies"][0]["strategy"]]


def question_records(results: xr.DataTree) -> list[Plain]:
    """One object for each scored question, from `gap`: each probe's pick, and each reply."""
    records = []
    for name, node in results.children.items():
        result = node.to_dataset()
        column = {str(key): plain(array) for key, array in result.variables.items()}  # type: ignore[arg-type]
        for i, count in enumerate(column["choice_count"]):
            choices, flags = column["choice_text"][i][:count], column["correct"][i][:count]
            if count == 1:
                options, flags = ["false", "true"], [not flags[0], flags[0]]
            else:
                options = choices
            picks = dict(enumerate(options))
            record = {
                "dataset": name,
                "id": column["question"][i],
                "context": column["context"][i],
                "question": column["question_text"][i],
                "choices": choices,
                "answer": [text for text, flag in zip(options, flags, strict=True) if flag],
            }
            for m, method in enumerate(column.get("probe", [])):
                record[f"{method} pick"] = picks.get(column["pick"][m][i])
                record[f"{method} right"] = column["credit"][m][i]
            for s, strategy in enumerate(column["strategy"]):
                record[f"{strategy} reply"] = column["reply"][s][i]
                record[f"{strategy} pick"] = picks.get(column["said_pick"][s][i])
                record[f"{strategy} right"] = column["said_credit"][s][i]
            records.append(record)
    return records
