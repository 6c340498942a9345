"""`cogex questions` and `cogex datasets`."""

import json

import click

from cogex.commands.data_options import DataFlags, data_options


@click.command()
@click.argument("data", nargs=-1)
@data_options
def questions(data: tuple[str, ...], data_flags: DataFlags) -> None:
    """Print the questions as read, one JSON object a line.

    DATA is a catalog name, a file or a folder.
    """
    for dataset in data_flags.read(data):
        for question in dataset.questions:
            record = question.model_dump(exclude=None if question.subject else {"subject"})
            # Bytes, so that a redirected file is UTF-8 whatever the locale.
            click.echo(json.dumps(record, ensure_ascii=False).encode())
