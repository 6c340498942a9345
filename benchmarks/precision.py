"""Measure how bfloat16 arithmetic moves the states and the probes' layer curves.

    python benchmarks/precision.py DATA --limit train=120,test=200 --folder stores

It extracts the same questions in float32 and in bfloat16, resuming any stores in the folder.
"""

from pathlib import Path

import click
import numpy as np

import cogex
from cogex.commands.data_options import data_options


@click.command(help=__doc__)
@click.argument("data", nargs=-1)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--folder", required=True, type=Path)
@data_options
def main(data, model, folder, data_flags):
    (questions,) = data_flags.read(data)
    centred, results = [], []
    for dtype in ("float32", "bfloat16"):
        checkpoint = cogex.Checkpoint(model, dtype=dtype)
        tree = cogex.extract_states(checkpoint, questions, folder / f"{dtype}.zarr")
        hidden = tree[questions.name]["hidden"].values[1:]
        centred.append(np.nan_to_num(hidden - np.nanmean(hidden, 2, keepdims=True)))
        results.append(cogex.probe(tree, method=["pca", "pca-raw", "svm"])[questions.name])
    exact, rounded = (states.reshape(len(states), -1) for states in centred)
    noise = np.linalg.norm(rounded - exact, axis=1) / np.linalg.norm(exact, axis=1)
    click.echo(f"noise over the difference between choices, from layer 1: {noise.round(2)}")
    for method in results[0]["probe"].values:
        a, b = (result.to_dataset().sel(probe=method) for result in results)
        change = np.abs(a["by_layer"] - b["by_layer"])
        click.echo(
            f"{method}: {a['accuracy']:.3f} at layer {a['selected_layer'].item()} in float32, "
            f"{b['accuracy']:.3f} at layer {b['selected_layer'].item()} in bfloat16; the curve "
            f"moves by {change.mean():.3f} on average, and {change.max():.3f} at most "
            f"(layer {change.idxmax().item():.0f})"
        )


if __name__ == "__main__":
    main()
