"""The `cogex` command."""

import logging
import pkgutil
from importlib import import_module

import click

from cogex import commands
from cogex.schemas.errors import CogexError


class _Notes(logging.Handler):
    """Prints the library's notes and warnings to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        log, notes = logging.getLogger("cogex"), _Notes()
        level = log.level
        log.addHandler(notes)
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except CogexError as error:
            raise click.ClickException(str(error)) from error
        finally:
            log.removeHandler(notes)
            log.setLevel(level)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cogex")
def main() -> None:
    """Measure what a language model knows against what it says."""


for _module in pkgutil.iter_modules(commands.__path__):
    for _member in vars(import_module(f"cogex.commands.{_module.name}")).values():
        if isinstance(_member, click.Command):
            main.add_command(_member)
