"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from typing import Any, get_args

import click

from cogex.schemas.options import Dtype, Method

Command = Callable[..., None]


def stack(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several options as one decorator, listed in `--help` in this order."""
    return lambda command: functools.reduce(lambda c, add: add(c), reversed(options), command)


def _layers(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    layers: list[int] = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"(-?\d{1,4})|(\d{1,4})-(\d{1,4})", part)
        if not match or (match[2] and int(match[2]) > int(match[3])):
            raise click.BadParameter(f"{part!r} is no layer. Write, for example, 0,8,12-16,-1.")
        layers += [int(part)] if match[1] else range(int(match[2]), int(match[3]) + 1)
    return layers


def _methods(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


layers_option = click.option(
    "--layers", metavar="LIST", callback=_layers, help="Only these layers, as in 0,8,12-16,-1."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, not tables.")
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Work on this Dask scheduler, as in tcp://host:8786."
)
chat_option = click.option(
    "--chat/--no-chat", default=None, help="Apply the tokenizer's chat template, or do not."
)
shorten_option = click.option(
    "--shorten", is_flag=True, help="Cut the end off a passage that does not fit the model."
)


def probe_options(*methods: Method) -> Callable[[Command], Command]:
    """What `probe` and `gap` share. `methods` are the default."""
    return stack(
        click.argument("store"),
        click.option("--dataset", multiple=True, help="Only this dataset. Repeatable."),
        click.option(
            "--method",
            metavar=f"[{'|'.join(get_args(Method))}]",
            multiple=True,
            default=methods,
            show_default=True,
            callback=_methods,
            help="The probe. Repeatable.",
        ),
        layers_option,
        click.option(
            "--score-on",
            type=click.Choice(["test", "validation"]),
            help="The split to score. Default: test, if it has labels.",
        ),
        click.option("--seed", default=0, help="Seeds folds, controls and resampling."),
        click.option("--plot", metavar="FILE", help="Save the layer curve as PNG, PDF or SVG."),
        json_option,
    )


def model_options(command: Command) -> Command:
    """Add MODEL and the loading flags. The command receives `load`, which gives a Checkpoint."""

    @functools.wraps(command)
    def gather(
        model: str,
        revision: str | None,
        tokenizer: str | None,
        dtype: Dtype | None,
        device: str | None,
        trust_remote_code: bool,
        **others: Any,
    ) -> None:
        def load() -> object:
            from cogex.extract.checkpoint import Checkpoint

            return Checkpoint(
                model,
                tokenizer=tokenizer,
                revision=revision,
                dtype=dtype,
                device=device,
                trust_remote_code=trust_remote_code,
            )

        command(load=load, **others)

    return stack(
        click.argument("model"),
        click.option("--revision", help="The branch, tag or commit of a hub model."),
        click.option("--tokenizer", metavar="NAME", help="Take the tokenizer from elsewhere."),
        click.option(
            "--dtype",
            type=click.Choice(get_args(Dtype)),
            help="Default: float32 on a CPU, and the checkpoint's own elsewhere.",
        ),
        click.option("--device", help="cpu, cuda, cuda:N or mps. Default: the best there is."),
        click.option("--trust-remote-code", is_flag=True, help="Run the checkpoint's own code."),
    )(gather)
