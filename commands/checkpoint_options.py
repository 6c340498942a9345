"""The arguments of commands that take several stores, in the order of training."""

import click

from cogex.commands.options import listed, stack
from cogex.schemas.options import token_count


def _tokens(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> list[float | None]:
    try:
        return [None if x == "-" else token_count(x) for x in listed(context, option, texts)]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


stores_options = stack(
    click.argument("stores", metavar="STORE...", nargs=-1, required=True),
    click.option(
        "--names",
        metavar="LIST",
        multiple=True,
        callback=listed,
        help="What to call each store, as in base,tuned. Default: its model's name.",
    ),
)
training_options = stack(
    click.option(
        "--tokens",
        metavar="LIST",
        multiple=True,
        callback=_tokens,
        help="The training tokens that each has seen in all, as in 700B,1.5T,- (unknown).",
    ),
    click.option(
        "--phases",
        metavar="LIST",
        multiple=True,
        callback=listed,
        help="Each one's phase, as in pretraining,pretraining,SFT.",
    ),
)
