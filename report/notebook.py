"""Show a store or a result as the tables that its command prints."""

import io
import os
from dataclasses import dataclass

import xarray as xr
from rich.console import Console, RenderableType

from cogex.report.stores import info_tables
from cogex.report.views import VIEWS, Result, kind_of
from cogex.store.files import Location
from cogex.store.summary import store_info

_WIDTH = 110


@dataclass(frozen=True, repr=False)
class Shown:
    """Displays itself in a notebook, and prints as plain text."""

    _parts: list[RenderableType]

    def _console(self) -> Console:
        console = Console(file=io.StringIO(), record=True, width=_WIDTH, force_jupyter=False)
        for part in self._parts:
            console.print(part)
        return console

    def __repr__(self) -> str:
        return self._console().export_text()

    def _repr_html_(self) -> str:
        frame = '<pre style="line-height:1.25;overflow-x:auto">{code}</pre>'
        return self._console().export_html(code_format=frame, inline_styles=True)


def show(result: Result | Location) -> Shown:
    """The tables that the commands print. End a notebook's cell with this, or print it.

    Args:
        result: what an analysis returned, a dict of `redundancy`'s results by name, or a store.
    """
    if isinstance(result, xr.DataTree) and _is_store(result):
        result = result.encoding["source"]
    if isinstance(result, str | os.PathLike):
        return Shown(list(info_tables(store_info(result))))
    return Shown(list(VIEWS[kind_of(result)].tables(result)))


def _is_store(tree: xr.DataTree) -> bool:
    return "source" in tree.encoding and any("split" in c.variables for c in tree.children.values())
