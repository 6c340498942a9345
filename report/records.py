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


def _plain(array: xr.DataArray) -> Any:
    """Lists and numbers, with None for NaN, which JSON lacks."""
    return np.where(array.isnull().values, None, array.values.astype(object)).tolist()  # type: ignore[call-overload]


def _take(result: xr.Dataset, keys: tuple[str, ...]) -> Plain:
    return {key: _plain(result[key]) for key in keys}


def _along(result: xr.Dataset, dim: str) -> dict[str, xr.Dataset]:
    names = result[dim].values.tolist() if dim in result.dims else []
    return {name: result.sel({dim: name}) for name in names}


def _probes(name: str, result: xr.Dataset) -> list[Plain]:
    return [
        {
            "dataset": name,
            "method": method,
            "layer": _plain(row["selected_layer"]),
            **_take(row, _PROBE_KEYS),
            "layers": _plain(row["layer"]),
            **result.attrs,
        }
        for method, row in _along(result, "probe").items()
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
                "accuracy": _plain(row["says"]),
                "interval": _plain(row["says_interval"]),
                **_take(row, _STRATEGY_KEYS),
                **{key: [v for v in _plain(row[key]) if v is not None] for key in _CURVES},
            }
            for strategy, row in _along(result, "strategy").items()
        ]
        gaps = [
            {"method": method, "strategy": strategy, **_take(cell, _GAP_KEYS)}
            for method, row in _along(result, "probe").items()
            for strategy, cell in _along(row, "strategy").items()
        ]
        probes = _probes(name, result)
        records.append({"dataset": name, "probes": probes, "strategies": strategies, "gaps": gaps})
    return records


def question_records(results: xr.DataTree) -> list[Plain]:
    """One object for each scored question, from `gap`: each probe's pick, and each reply."""
    records = []
    for name, node in results.children.items():
        result = node.to_dataset()
        column = {str(key): _plain(array) for key, array in result.variables.items()}  # type: ignore[arg-type]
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
