"""`cogex lens`, `cogex redundancy` and `cogex compare`."""

from collections.abc import Callable
from typing import Any, get_args

import click

from cogex.commands import options
from cogex.commands.checkpoint_options import stores_options, training_options
from cogex.commands.options import Command, stack
from cogex.commands.output import print_json, print_tables
from cogex.schemas.options import Method


def _probes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    return [name for name in options.listed(context, option, texts) if name != "none"]


def _shared(*methods: Method) -> Callable[[Command], Command]:
    return stack(
        options.dataset_option,
        click.option(
            "--method",
            metavar=f"[{'|'.join(get_args(Method))}|none]",
            multiple=True,
            default=methods,
            show_default=True,
            callback=_probes,
            help="The probe, if any. Repeatable.",
        ),
        options.score_on_option,
        click.option("--seed", default=0, help="Seeds samples, folds, controls and resampling."),
        options.backend_option,
        options.scheduler_option,
        options.memory_option,
        options.file_option("--plot", ".png", ".pdf", ".svg", purpose="Save the figure"),
        options.json_option,
    )


@click.command()
@click.argument("store")
@click.option("--run", help="The run of zero-shot answers. Default: the largest.")
@_shared("pca", "svm")
def lens(store: str, plot: str | None, as_json: bool, **settings: Any) -> None:
    """Read the answer through the output head at each layer, beside the probes."""
    from cogex.analyze import lens as analysis
    from cogex.report import depth_figures, depth_records, depth_tables

    results = analysis.lens(store, **settings)
    if as_json:
        print_json(depth_records.lens_records(results))
    else:
        print_tables(depth_tables.lens_tables(results))
    if plot:
        depth_figures.plot_lens(results, plot)


@click.command()
@stores_options
@click.option("--tolerance", default=0.05, help="A plateau's depth in accuracy. Default: 0.05.")
@click.option("--sample", default=1024, help="The most prompts for CKA. Default: 1024.")
@_shared("pca")
def redundancy(
    stores: tuple[str, ...],
    names: tuple[str, ...],
    plot: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure how alike the layers are, and which blocks are best to drop."""
    from cogex.analyze import redundancy as analysis
    from cogex.analyze.matching import store_names
    from cogex.report import depth_figures, depth_records, depth_tables
    from cogex.store.reading import open_store

    trees = list(map(open_store, stores))
    labels = store_names(trees, names)
    results = [analysis.redundancy(tree, **settings) for tree in trees]
    if as_json:
        records = map(depth_records.redundancy_records, results, labels)
        print_json([record for own in records for record in own])
    else:
        print_tables(depth_tables.redundancy_tables(results, labels))
    if plot:
        depth_figures.plot_redundancy(results, plot, labels)


@click.command()
@stores_options
@training_options
@click.option("--run", multiple=True, help="Only this run of answers. Repeatable.")
@click.option("--sample", default=1024, help="The most prompts for head drift. Default: 1024.")
@_shared("pca", "svm")
def compare(stores: tuple[str, ...], plot: str | None, as_json: bool, **settings: Any) -> None:
    """Compare checkpoints. Give their stores in the order of training."""
    from cogex.analyze import compare as analysis
    from cogex.report import compare_figures, compare_tables, depth_records

    results = analysis.compare(stores, **settings)
    if as_json:
        print_json(depth_records.comparison_record(results))
    else:
        print_tables(compare_tables.comparison_tables(results))
    if plot:
        compare_figures.plot_comparison(results, plot)
