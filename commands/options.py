"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from typing import Any, get_args

import click

from cogex.schemas.errors import SettingsError
from cogex.schemas.options import BackendName, Dtype, Method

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


def listed(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    """The callback of an option that can be repeated, or take several values with commas."""
    return [name.strip() for text in texts for name in text.split(",")]


def _strengths(_: click.Context, __: click.Parameter, text: str | None) -> object:
    if text is None or text == "search":
        return text
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter("Write a number, several as in 0.001,0.1, or search.") from None


def file_option(name: str, *suffixes: str, purpose: str) -> Callable[[Command], Command]:
    """A file to write, whose suffix is checked before any work is done."""
    kinds = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))

    def check(_: click.Context, __: click.Parameter, path: str | None) -> str | None:
        if path is not None and not path.lower().endswith(suffixes):
            raise SettingsError(f"Cannot tell what to write to {path}. Use {kinds}.")
        return path

    return click.option(name, metavar="FILE", callback=check, help=f"{purpose}: {kinds}.")


dataset_option = click.option("--dataset", multiple=True, help="Only this dataset. Repeatable.")
score_on_option = click.option(
    "--score-on",
    type=click.Choice(["test", "validation"]),
    help="The split to score. Default: test, if it has labels.",
)
c_option = click.option(
    "--c",
    metavar="C|LIST|search",
    callback=_strengths,
    help="Inverse regularisation, or values to select from. Default: svm 0.001, logistic search.",
)
backend_option = click.option(
    "--backend",
    type=click.Choice(get_args(BackendName)),
    default="auto",
    help="What fits the models. Default: cuml where it runs, or else cpu.",
)
memory_option = click.option(
    "--memory",
    metavar="SIZE",
    default="1GiB",
    show_default=True,
    help="What the layers in work may hold, in each process. PCA streams a larger layer.",
)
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
        dataset_option,
        click.option(
            "--method",
            metavar=f"[{'|'.join(get_args(Method))}]",
            multiple=True,
            default=methods,
            show_default=True,
            callback=listed,
            help="The probe. Repeatable.",
        ),
        layers_option,
        score_on_option,
        click.option("--seed", default=0, help="Seeds folds, controls and resampling."),
        file_option("--plot", ".png", ".pdf", ".svg", purpose="Save the layer curve"),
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
