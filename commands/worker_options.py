"""The options that spread model work over workers."""

import functools
from typing import TYPE_CHECKING, Any

import click

from cogex.commands.options import Command, scheduler_option, stack
from cogex.commands.output import resumable

if TYPE_CHECKING:
    from cogex.schemas.workers import Workers


def say_done(workers: "Workers", what: str, store: str, then: str) -> None:
    message = f"The {what} are in {store}. Next: {then}."
    if workers.part:
        part = "{}/{}".format(*workers.part)
        message = f"Part {part} of the {what} is in {store}. `cogex info` shows if all parts are."
    click.echo(message, err=True)


def worker_options(command: Command) -> Command:
    """Add the cluster flags. The command receives `workers`, a `Workers`."""

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        from cogex.schemas.workers import Workers

        workers = Workers(**{name: values.pop(name) for name in Workers.model_fields})
        with resumable():
            command(workers=workers, **values)

    return stack(
        click.option("--devices", metavar="LIST", help="One worker on each: all, 0,1 or cpu,cpu."),
        scheduler_option,
        click.option("--part", metavar="I/N", help="Do part I, from 0, of N; for job arrays."),
        click.option(
            "--device-map",
            type=click.Choice(["auto"]),
            help="Spread a model that is too large for one GPU.",
        ),
    )(gather)
