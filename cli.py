"""The `cogex` command."""

import logging

import click

from cogex.commands import (
    ablate,
    analyze,
    answer,
    demo,
    depth,
    extract,
    questions,
    stores,
    study,
    umap,
)
from cogex.schemas.errors import CogexError


class _Notes(logging.Handler):
    """Prints the library's notes and warnings to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of the work, not of the alphabet."""
        return list(self.commands)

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


for _command in (
    demo.demo,
    questions.questions,
    questions.datasets,
    extract.extract,
    answer.answer,
    ablate.ablate,
    analyze.probe,
    analyze.gap,
    umap.umap,
    depth.redundancy,
    depth.lens,
    depth.compare,
    study.report,
    study.run,
    stores.info,
    stores.verify,
    stores.copy,
):
    main.add_command(_command)
