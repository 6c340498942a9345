"""The results of `lens`, `damage`, `redundancy` and `compare` as plain data, for JSON."""

from collections.abc import Iterator

import xarray as xr

from cogex.report.records import Plain, plain


def _over(result: xr.Dataset, *dims: str) -> Plain:
    """The variables that have just these dimensions, with intervals as pairs."""
    return {
        str(name): plain(array)
        for name, array in result.data_vars.items()
        if set(array.dims) - {"bound"} == set(dims)
    }


def _rows(result: xr.Dataset, dim: str) -> Iterator[tuple[Plain, xr.Dataset]]:
    """Each entry along a dimension: its label, and only the variables that have the dimension."""
    own = result[[name for name, array in result.data_vars.items() if dim in array.dims]]
    for i in range(own.sizes.get(dim, 0)):
        row = own.isel({dim: i})
        yield {"method" if dim == "probe" else dim: plain(row[dim])} if dim in row else {}, row


def _list(result: xr.Dataset, dim: str) -> list[Plain]:
    """An object for each entry along a dimension, with its numbers and its curves by layer."""
    return [_whole(label | _over(row) | _over(row, "layer")) for label, row in _rows(result, dim)]


def _whole(record: Plain) -> Plain:
    """Layer numbers are floats in a result where some are missing."""
    keys = record.keys() & {
        "selected_layer",
        "unsaid_from",
        "unsaid_to",
        "plateau_first",
        "plateau_last",
    }
    return record | {key: int(record[key]) for key in keys if record[key] is not None}


def _datasets(results: xr.DataTree) -> Iterator[tuple[Plain, xr.Dataset]]:
    for name, node in results.children.items():
        result = node.to_dataset()
        layers = {"layers": plain(result["layer"])} if "layer" in result.coords else {}
        yield {"dataset": name, **result.attrs, **_over(result), **layers}, result


def lens_records(results: xr.DataTree) -> list[Plain]:
    """One object for each dataset, with the lens's curves and its probes."""
    return [
        record | _over(result, "layer") | {"probes": _list(result, "probe")}
        for record, result in _datasets(results)
    ]


def _damage(result: xr.Dataset) -> Plain:
    keys = ("block", "gradient_cosine", "gradient_ratio")
    gradients = {key: plain(result[key]) for key in keys} if keys[1] in result else None
    return {"trials": _list(result, "trial"), "gradients": gradients}


def damage_records(results: xr.DataTree) -> list[Plain]:
    """One object for each dataset, with its trials and, if they were measured, its gradients."""
    return [record | _damage(result) for record, result in _datasets(results)]


def redundancy_records(results: xr.DataTree, name: str | None = None) -> list[Plain]:
    """One object for each dataset. `name` stands for the store; by default, its model's."""
    model = results.attrs["model"]
    return [
        {"checkpoint": name or model["name"], "depth": model["blocks"]}
        | record
        | _over(result, "layer")
        | _over(result, "layer", "other")
        | {key: _list(result, dim) for key, dim in _REDUNDANCY_LISTS.items()}
        | _damage(result)
        for record, result in _datasets(results)
    ]


_REDUNDANCY_LISTS = {"blocks": "block", "best_drops": "length", "probes": "probe"}


def comparison_record(results: xr.DataTree) -> Plain:
    """The notes, and for each dataset and checkpoint its probes, strategies and head drift."""
    records = []
    for record, result in _datasets(results):
        record["checkpoints"] = [
            label
            | {"tokens": plain(row["tokens"]), "phase": plain(row["phase"])}
            | _over(row)
            | {
                "probes": [p for p in _list(row, "probe") if p["accuracy"] is not None],
                "strategies": [s for s in _list(row, "strategy") if s["asked"]],
            }
            for label, row in _rows(result, "checkpoint")
        ]
        records.append(record)
    return {"models": results.attrs["models"], "notes": results.attrs["notes"], "datasets": records}
