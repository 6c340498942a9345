"""Show a store or a result as the tables that its command prints."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import xarray as xr
from rich.console import Console, RenderableType

from cogex.analyze.matching import store_names
from cogex.report import compare_tables, depth_tables, embedding, stores, tables
from cogex.schemas.errors import SettingsError
from cogex.store.files import Location
from cogex.store.summary import store_info

_WIDTH = 110
#: A variable that marks each kind of result, and its tables. The first match decides.
_KINDS: dict[str, Callable[[xr.DataTree], Iterable[RenderableType]]] = {
    "checkpoint": compare_tables.comparison_tables,
    "lens": depth_tables.lens_tables,
    "cka": lambda result: depth_tables.redundancy_tables([result], store_names([result])),
    "skipped": depth_tables.damage_tables,
    "gradient_cosine": depth_tables.damage_tables,
    "fidelity": embedding.umap_tables,
    "says": tables.gap_tables,
    "best_test_layer": tables.probe_tables,
    "split": lambda store: stores.info_tables(store_info(store.encoding["source"])),
}


@dataclass(frozen=True, repr=False)
class Shown:
    """Displays itself in a notebook, and prints as plain text."""

    parts: list[RenderableType]

    def _console(self) -> Console:
        console = Console(file=io.StringIO(), record=True, width=_WIDTH, force_jupyter=False)
        for part in self.parts:
            console.print(part)
        return console

    def __repr__(self) -> str:
        return self._console().export_text()

    def _repr_html_(self) -> str:
        frame = '<pre style="line-height:1.25;overflow-x:auto">{code}</pre>'
        return self._console().export_html(code_format=frame, inline_styles=True)


def show(thing: Location | xr.DataTree) -> Shown:
    """The tables of a store or a result. End a notebook's cell with this, or print it."""
    return Shown(list(_tables(thing)))


def _tables(thing: Location | xr.DataTree) -> Iterable[RenderableType]:
    if not isinstance(thing, xr.DataTree):
        return stores.info_tables(store_info(thing))
    for marker, render in _KINDS.items():
        if any(marker in child.variables for child in thing.children.values()):
            return render(thing)
    raise SettingsError("`show` takes a store, or an analysis's whole result: not one child of it.")
