"""`cogex ablate`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from cogex.commands import options
from cogex.commands.data_options import DataFlags, data_options
from cogex.commands.output import print_json, print_tables
from cogex.commands.worker_options import say_done, worker_options

if TYPE_CHECKING:
    from cogex.extract.checkpoint import Checkpoint


@click.command()
@options.model_options
@click.argument("store")
@click.option(
    "--drop",
    metavar="BLOCKS",
    multiple=True,
    help="Skip a block (23), a run (21-24) or each in turn (each). From 1. Repeatable.",
)
@click.option("--gradients", is_flag=True, help="Measure how alike adjacent gradients are.")
@click.option("--dataset", multiple=True, help="Only this dataset; or with --data, its name.")
@click.option(
    "--split",
    type=click.Choice(["train", "validation", "test", "all"]),
    help="The questions to ask, as for `answer`.",
)
@click.option("--shots", default=0, help="Ask with this many examples. Default: none.")
@options.chat_option
@options.shorten_option
@options.file_option("--plot", ".png", ".pdf", ".svg", purpose="Save the figure")
@options.json_option
@click.option("--data", multiple=True, help="Add these questions to the store, and ask them.")
@worker_options
@data_options
def ablate(
    load: Callable[[], Checkpoint],
    store: str,
    dataset: tuple[str, ...],
    data: tuple[str, ...],
    data_flags: DataFlags,
    plot: str | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Store a model's option logits with blocks skipped, beside the whole model's.

    Block i gives layer i. Run the same command again to resume it, or to see its result.
    """
    asked = _asked(data_flags, data, dataset)
    checkpoint = load()
    from cogex.analyze.damage import damage
    from cogex.extract import ablation
    from cogex.report import depth_figures, depth_records, depth_tables

    tree = ablation.ablate(checkpoint, store, name=data_flags.name, **asked, **values)
    if values["workers"].part:
        say_done(values["workers"], "ablations", tree.encoding["source"], "")
        click.echo("Then run this without --part, to see the result.", err=True)
        return
    results = damage(tree)
    if as_json:
        print_json(depth_records.damage_records(results))
    else:
        print_tables(depth_tables.damage_tables(results))
    if plot:
        depth_figures.plot_damage(results, plot)


def _asked(data_flags: DataFlags, data: tuple[str, ...], names: tuple[str, ...]) -> dict[str, Any]:
    """The arguments that say which questions to ask: new ones, or stored ones."""
    flags = dataclasses.replace(data_flags, name=None)
    if data or flags.train or flags.validation or flags.test:
        if len(names) > 1:
            raise click.UsageError("With --data, --dataset gives the one new dataset its name.")
        return {"data": dataclasses.replace(flags, name=next(iter(names), None)).read(data)}
    if dataclasses.replace(flags, limit=None).given:
        raise click.UsageError("The options for reading questions need --data.")
    if flags.limit and not flags.limit.isdecimal():
        raise click.UsageError("Without --data, --limit takes one number; see also --split.")
    return {"dataset": names, "limit": int(flags.limit) if flags.limit else None}


for _option in ablate.params:
    if isinstance(_option, click.Option) and _option.name == "name":
        _option.help = "The run's name. Default: what is dropped, and any setting that is changed."
