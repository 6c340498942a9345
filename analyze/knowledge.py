"""What a model knows: probe accuracy by layer (the paper's Algorithm 1), with controls."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from dask.base import compute
from dask.delayed import delayed
from threadpoolctl import threadpool_limits

from cogex.analyze.layerwise import SHUFFLES, LayerResult, Plan, probe_layer, shuffled_accuracy
from cogex.analyze.probes import PROBES
from cogex.analyze.scoring import Array
from cogex.analyze.statistics import BOUNDS, accuracy_interval, band
from cogex.questions.roles import Roles, clusters, resolve_roles
from cogex.schemas.errors import SettingsError, StoreError
from cogex.schemas.questions import QuestionSet
from cogex.store.questions import stored_questions
from cogex.store.reading import Source, as_tree, datasets

log = logging.getLogger(__name__)


def probe(
    store: Source,
    *,
    dataset: str | Sequence[str] = (),
    method: str | Sequence[str] = "pca",
    layers: Sequence[int] | None = None,
    score_on: str | None = None,
    seed: int = 0,
) -> xr.DataTree:
    """Probe every stored layer. The result has a child for each dataset; see docs/method.md.

        result = probe("smol.zarr", method=["pca", "svm"])["arc-easy"]
        result["accuracy"].sel(probe="svm"), result["by_layer"].plot.line(x="layer")

    Args:
        store: a path, a URL or an open store.
        dataset: which datasets to probe. Default: all that have states.
        method: one or more of "pca", "pca-raw", "pca-pairs" and "svm". They share one read.
        layers: probe only these; negative ones count from the model's last.
        score_on: "validation", to score that split and leave the test split unseen.
        seed: for folds, controls and resampling.
    """
    tree, results = as_tree(store), {}
    for name, node in datasets(tree, dataset).items():
        if "hidden" in node:
            data = stored_questions(node)
            roles = resolve_roles(data, score_on)
            results[name] = probe_dataset(node, data, roles, method, layers, seed)
        elif dataset:
            raise StoreError(f"{name} has no hidden states. Run `cogex extract` on it.")
        else:
            log.info(f"{name} has no hidden states, so it is not probed.")
    if not results:
        raise StoreError("No dataset in this store has hidden states. Run `cogex extract` on it.")
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=tree.attrs), **results})


def probe_dataset(
    node: xr.DataTree,
    data: QuestionSet,
    roles: Roles,
    method: str | Sequence[str],
    layers: Sequence[int] | None,
    seed: int,
) -> xr.Dataset:
    methods = list(dict.fromkeys([method] if isinstance(method, str) else method))
    if not methods or not PROBES.keys() >= set(methods):
        raise SettingsError(f"--method takes {', '.join(PROBES)}, not {method!r}.")
    if seed < 0:
        raise SettingsError("--seed cannot be negative.")
    hidden, plan = _select_layers(node, layers), Plan.of(data, roles, seed)
    numbers = hidden["layer"].values
    task = delayed(plan, traverse=False)
    results: list[LayerResult] = _run(
        [delayed(probe_layer)(hidden.data[i], n, task, methods) for i, n in enumerate(numbers)]
    )
    labels, cluster = plan.labels[plan.score], np.array(clusters(data.questions))[roles.score]
    random = np.array([result.random_accuracy for result in results])
    random_choice = _best(np.array([result.random_selection for result in results]))
    chance = labels.chance.mean()

    by_method = []
    for m, name in enumerate(methods):
        selection = np.array([result.selection[m] for result in results])
        credit = np.array([labels.credit(result.scores[m]) for result in results])
        by_layer = credit.mean(1)
        chosen, best = _best(selection), _best(by_layer)
        if PROBES[name].supervised:
            layer = delayed(Plan.layer)(task, hidden.data[chosen])
            draws = _run(
                [delayed(shuffled_accuracy)(layer, task, name, i) for i in range(SHUFFLES)]
            )
        else:
            draws = random[random_choice, np.arange(random.shape[1])]
        control = band(np.asarray(draws))
        variables = {
            "selected_layer": numbers[chosen],
            "accuracy": by_layer[chosen],
            "interval": ("bound", list(accuracy_interval(credit[chosen], cluster, seed))),
            "control": ("bound", control),
            "control_kind": "shuffled labels" if PROBES[name].supervised else "random directions",
            "clears_control": by_layer[chosen] > max(control[1], chance) + 1e-12,
            "best_test_layer": numbers[best],
            "best_test_accuracy": by_layer[best],
            "by_layer": ("layer", by_layer),
            "selection_by_layer": ("layer", selection),
            "credit": ("question", credit[chosen]),
            "pick": ("question", labels.pick(results[chosen].scores[m])),
        }
        by_method.append(xr.Dataset(variables))

    lengths = np.zeros(labels.present.shape)
    lengths[labels.present] = [len(c) for i in roles.score for c in data.questions[i].choices]
    return (
        xr.concat(by_method, "probe", data_vars="all")
        .assign(
            chance=chance,
            longest_choice=np.nan if labels.statements else labels.credit(lengths).mean(),
            random_by_layer=(("layer", "bound"), band(random)),
            random_best_test=("bound", band(random.max(0))),
        )
        .assign_coords(
            probe=methods,
            layer=numbers,
            bound=BOUNDS,
            question=np.array([data.questions[i].id for i in roles.score], object),
        )
        .assign_attrs(
            roles=roles.description,
            fitted=len(roles.fit),
            selected=len(roles.select),
            scored=len(roles.score),
            seed=seed,
        )
    )


def _best(accuracies: Array) -> Any:
    """The index of the best along the first axis. Of equals, whatever their rounding, the first."""
    return accuracies.round(12).argmax(0)


def _run(tasks: list[Any]) -> list[Any]:
    # Dask gives each task a core, so BLAS's own threads would only fight over them.
    with threadpool_limits(1 if len(tasks) > 1 else None):
        return list(compute(*tasks))


def _select_layers(node: xr.DataTree, layers: Sequence[int] | None) -> xr.DataArray:
    hidden = node.to_dataset()["hidden"]
    if layers is None:
        return hidden
    stored = hidden["layer"].values.tolist()
    count = node.root.attrs["model"]["blocks"] + 1
    wanted = sorted({layer + count if layer < 0 else layer for layer in layers})
    if not wanted or not set(wanted) <= set(stored):
        raise SettingsError(f"--layers names {wanted}, but {node.name} has layers {stored}.")
    return hidden.sel(layer=wanted)
