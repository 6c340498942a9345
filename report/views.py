"""Each kind of result as JSON and as tables. Figures, which are slow to import, are elsewhere."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import xarray as xr
from rich.console import RenderableType

from cogex.analyze.matching import store_names
from cogex.report import compare_tables, depth_records, depth_tables, records, tables, umap_tables
from cogex.schemas.errors import SettingsError

#: What an analysis returns, or by name what `redundancy` returns for several stores.
Result = xr.DataTree | dict[str, xr.DataTree]


class View(NamedTuple):
    #: A result that has one of these variables is of this kind, unless an earlier kind fits.
    markers: tuple[str, ...]
    json: Callable[[Any], object]
    tables: Callable[[Any], Iterable[RenderableType]]


def _by_name(result: Result) -> dict[str, xr.DataTree]:
    if isinstance(result, xr.DataTree):
        return {store_names([result])[0]: result}
    return result


def _redundancy_json(result: Result) -> object:
    named = _by_name(result).items()
    return [row for name, tree in named for row in depth_records.redundancy_records(tree, name)]


def _redundancy_tables(result: Result) -> Iterable[RenderableType]:
    named = _by_name(result)
    return depth_tables.redundancy_tables(list(named.values()), list(named))


#: By the name of the function that returns the result.
VIEWS = {
    "compare": View(
        ("checkpoint",), depth_records.comparison_record, compare_tables.comparison_tables
    ),
    "lens": View(("lens",), depth_records.lens_records, depth_tables.lens_tables),
    "redundancy": View(("cka", "predicted"), _redundancy_json, _redundancy_tables),
    "damage": View(
        ("skipped", "gradient_cosine"), depth_records.damage_records, depth_tables.damage_tables
    ),
    "umap": View(("fidelity",), umap_tables.umap_records, umap_tables.umap_tables),
    "gap": View(("says",), records.gap_records, tables.gap_tables),
    "probe": View(("best_test_layer",), records.probe_records, tables.probe_tables),
}


def kind_of(result: Result) -> str:
    """The key of `VIEWS` that fits a result."""
    if isinstance(result, xr.DataTree):
        for kind, view in VIEWS.items():
            if any(set(view.markers) & set(child.variables) for child in result.children.values()):
                return kind
    elif isinstance(result, dict) and set(map(kind_of, result.values())) == {"redundancy"}:
        return "redundancy"
    raise SettingsError(
        "Give an analysis's whole result, not one child of it. Only results of `redundancy` can "
        "be given several at once, in a dict by name."
    )
