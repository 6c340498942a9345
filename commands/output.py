"""What commands print. Results go to stdout, and all else to stderr."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import RenderableType

    from cogex.report.views import Result

_WIDTH_IN_FILES = 120
_INTERRUPTED = 130


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False))


def print_tables(parts: "Iterable[RenderableType]") -> None:
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_IN_FILES
    for part in parts:
        console.print(part)


def present(kind: str, result: "Result", *, as_json: bool, plot: str | None = None) -> None:
    """Print the result of the function named `kind`, and save its figure if there is a path."""
    from cogex.report.views import VIEWS

    if as_json:
        print_json(VIEWS[kind].json(result))
    else:
        print_tables(VIEWS[kind].tables(result))
    save_plot(kind, result, plot)


def save_plot(kind: str, result: "Result", path: str | None) -> None:
    if path:
        from cogex.report.plotting import draw

        draw(kind, result, path)


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    """Say, after Ctrl-C, that nothing finished is lost."""
    try:
        yield
    except KeyboardInterrupt:
        message = "Interrupted. Finished blocks are kept; run the same command again to go on."
        click.echo(f"\n{message}", err=True)
        raise click.exceptions.Exit(_INTERRUPTED) from None
