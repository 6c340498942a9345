"""The options that say which questions `answer` and `ablate` ask: stored ones, or new ones."""

import dataclasses
import functools
from typing import Any

import click

from cogex.commands import options
from cogex.commands.data_options import DataFlags, data_flags_option


def _asked(flags: DataFlags, data: tuple[str, ...], names: tuple[str, ...]) -> dict[str, Any]:
    if data or flags.train or flags.validation or flags.test:
        if len(names) > 1:
            raise click.UsageError("With --data, --dataset gives the one new dataset its name.")
        return {"data": dataclasses.replace(flags, name=next(iter(names), None)).read(data)}
    if dataclasses.replace(flags, limit=None).given:
        raise click.UsageError("The options for reading questions need --data.")
    if flags.limit and not flags.limit.isdecimal():
        raise click.UsageError("Without --data, --limit takes one number; see also --split.")
    return {"dataset": names, "limit": int(flags.limit) if flags.limit else None}


def asking_options(command: options.Command) -> options.Command:
    """Add the flags. The command receives them as the keyword arguments of `cogex.answer`."""

    @functools.wraps(command)
    def gather(
        data_flags: DataFlags, data: tuple[str, ...], dataset: tuple[str, ...], **others: Any
    ) -> None:
        asked = _asked(dataclasses.replace(data_flags, name=None), data, dataset)
        command(name=data_flags.name, **asked, **others)

    return options.stack(
        click.option("--dataset", multiple=True, help="Only this dataset; with --data, its name."),
        click.option(
            "--split",
            type=click.Choice(["train", "validation", "test", "all"]),
            help="The questions to ask. Default: those that probes are scored on.",
        ),
        options.chat_option,
        options.shorten_option,
        click.option("--data", multiple=True, help="Add these questions to the store, to ask."),
        data_flags_option("The run's name. Default: one made of its settings."),
    )(gather)
