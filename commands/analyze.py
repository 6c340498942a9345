"""`cogex probe` and `cogex gap`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cogex.commands.options import probe_options
from cogex.commands.output import print_json, print_tables

if TYPE_CHECKING:
    import xarray as xr


@click.command()
@probe_options("pca")
def probe(store: str, plot: str | None, as_json: bool, **settings: Any) -> None:
    """Measure what the model knows: probe each layer of STORE."""
    from cogex.analyze import knowledge
    from cogex.report.records import probe_records
    from cogex.report.tables import probe_tables

    results = knowledge.probe(store, **settings)
    if as_json:
        print_json(probe_records(results))
    else:
        print_tables(probe_tables(results))
    _plot(results, plot)


@click.command()
@probe_options("pca", "svm")
@click.option("--run", multiple=True, help="Only this run of answers. Repeatable.")
@click.option(
    "--questions",
    metavar="[FILE]",
    is_flag=False,
    flag_value="-",
    help="Export one row a question to a .csv or .jsonl file, or else print the rows.",
)
def gap(
    store: str, plot: str | None, as_json: bool, questions: str | None, **settings: Any
) -> None:
    """Set what the model knows beside what it says."""
    from cogex.analyze import gap as analysis
    from cogex.report.export import json_lines, write_rows
    from cogex.report.records import gap_records, question_records
    from cogex.report.tables import gap_tables

    results = analysis.gap(store, **settings)
    if questions == "-":
        click.echo(json_lines(question_records(results)), nl=False)
    elif as_json:
        print_json(gap_records(results))
    else:
        print_tables(gap_tables(results))
    if questions and questions != "-":
        write_rows(question_records(results), Path(questions))
    _plot(results, plot)


def _plot(results: "xr.DataTree", path: str | None) -> None:
    if path:
        from cogex.report.figures import plot_layers

        plot_layers(results, path)
