"""`cogex umap`."""

from pathlib import Path
from typing import Any

import click

from cogex.commands import options
from cogex.commands.output import print_json, print_tables


@click.command()
@click.argument("store")
@options.dataset_option
@click.option("--layer", default=-1, help="The layer to map. Default: the last.")
@click.option("--by-question", is_flag=True, help="Map each state less its question's mean.")
@click.option("--limit", default=1000, show_default=True, help="Map at most this many questions.")
@click.option("--neighbours", default=15, show_default=True, help="UMAP's n_neighbors.")
@click.option("--min-dist", default=0.1, show_default=True, help="UMAP's min_dist.")
@options.c_option
@options.score_on_option
@click.option("--seed", default=0, help="Seeds the sample and the map.")
@options.backend_option
@options.file_option("--plot", ".png", ".pdf", ".svg", purpose="Save the figure")
@options.file_option("--coordinates", ".csv", ".jsonl", purpose="Export one row a point")
@options.json_option
def umap(
    store: str, plot: str | None, coordinates: str | None, as_json: bool, **settings: Any
) -> None:
    """Map one layer of STORE to a plane, with the SVM's and the head's boundaries."""
    from cogex.analyze import embedding
    from cogex.report.embedding import plot_umap, point_records, umap_records, umap_tables
    from cogex.report.export import write_rows

    results = embedding.umap(store, **settings)
    if as_json:
        print_json(umap_records(results))
    else:
        print_tables(umap_tables(results))
    if coordinates:
        write_rows(point_records(results), Path(coordinates))
    if plot:
        plot_umap(results, plot)
    elif not coordinates and not as_json:
        click.echo("To see the map, add --plot umap.png.", err=True)
