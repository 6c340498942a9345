"""`cogex probe` and `cogex gap`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cogex.commands import options
from cogex.commands.output import print_json, print_tables

if TYPE_CHECKING:
    import xarray as xr


@click.command()
@options.probe_options("pca")
@options.c_option
@click.option("--pairs", is_flag=True, help="Also judge each choice alone: the paper's Table 2.")
@click.option("--train-on", metavar="DATASET", help="Fit on this dataset, to score the others.")
@click.option("--directions", metavar="FILE", help="Fit nothing: score with saved directions.")
@options.file_option("--save-directions", ".safetensors", purpose="Save what is fitted")
@options.backend_option
@options.scheduler_option
@options.memory_option
def probe(
    store: str,
    plot: str | None,
    as_json: bool,
    train_on: str | None,
    directions: str | None,
    save_directions: str | None,
    **settings: Any,
) -> None:
    """Measure what the model knows: probe each layer of STORE."""
    from cogex.analyze import directions as fitting
    from cogex.analyze import knowledge
    from cogex.report.records import probe_records
    from cogex.report.tables import probe_tables

    if click.get_current_context().get_parameter_source("method") is ParameterSource.DEFAULT:
        settings["method"] = None
    if save_directions:
        if directions:
            raise click.UsageError("With --directions nothing is fitted, so none can be saved.")
        sources: dict[str, Any] = {"dataset": train_on or settings["dataset"]}
        fitting.save_directions(
            fitting.fit_directions(store, **settings | sources), save_directions
        )
        directions, settings["c"] = save_directions, None
    results = knowledge.probe(store, train_on=train_on, directions=directions, **settings)
    if as_json:
        print_json(probe_records(results))
    else:
        print_tables(probe_tables(results))
    _plot(results, plot)


@click.command()
@options.probe_options("pca", "svm")
@click.option("--run", multiple=True, help="Only this run of answers. Repeatable.")
@click.option(
    "--questions",
    metavar="[FILE]",
    is_flag=False,
    flag_value="-",
    help="Export one row a question to a .csv or .jsonl file, or else print the rows.",
)
@options.backend_option
@options.scheduler_option
@options.memory_option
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
