"""`cogex questions` and `cogex datasets`."""

import json

import click

from cogex.commands.data_options import DataFlags, catalog_option, data_options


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


@click.command()
@catalog_option
@click.option("--json", "as_json", is_flag=True, help="Print each entry in full, as JSON.")
def datasets(catalog: tuple[str, ...], as_json: bool) -> None:
    """List the datasets that cogex knows by name."""
    from rich.console import Console
    from rich.table import Column, Table

    from cogex.questions.catalog import load_catalog

    entries = load_catalog(catalog)
    if as_json:
        rows = [
            {"name": name} | entry.model_dump(mode="json", exclude_defaults=True)
            for name, entry in entries.items()
        ]
        click.echo(json.dumps(rows, indent=2))
        return
    table = Table(Column("name", no_wrap=True), "what", "splits", "licence", box=None)
    for name, entry in entries.items():
        table.add_row(name, entry.description, ", ".join(entry.splits), entry.licence)
    console = Console(markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    click.echo(capture.get().encode(console.encoding, "replace"), nl=False)
