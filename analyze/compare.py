"""Knowledge, expression and the output head across checkpoints."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeVar, get_args

import numpy as np
import xarray as xr

from cogex.analyze.curves import Probing
from cogex.analyze.drift import head_drift
from cogex.analyze.expression import measures
from cogex.analyze.matching import Member, Notes, match_questions, store_names
from cogex.analyze.sampled import SAMPLE
from cogex.analyze.scheduling import MEMORY
from cogex.analyze.scoring import Labels
from cogex.analyze.statistics import BOUNDS, accuracy_interval
from cogex.questions.roles import clusters, resolve_roles, scored_rows
from cogex.schemas.errors import QuestionsError, SettingsError, StoreError
from cogex.schemas.options import Strategy
from cogex.schemas.questions import QuestionSet
from cogex.schemas.settings import Sampling
from cogex.store.reading import Source, as_tree, datasets, runs

_T = TypeVar("_T")
_KNOWS = ["accuracy", "interval", "selected_layer", "control", "clears_control", "by_layer"]
_ASKING = ["strategy", "chat", "max_new_tokens", "stop_at_answer", "rotate", "samples", "shots"]
_ASKING += ["sentence", *Sampling.model_fields]
#: What stands where a checkpoint lacks a variable that is not a float.
_FILL = {"clears_control": False, "previous": "", "head_kl_from": "", "head_prompts": 0, "asked": 0}


def compare(
    stores: Sequence[Source],
    *,
    names: Sequence[str] = (),
    tokens: Sequence[float | None] = (),
    phases: Sequence[str] = (),
    dataset: str | Sequence[str] = (),
    method: str | Sequence[str] = ("pca", "svm"),
    run: str | Sequence[str] = (),
    score_on: str | None = None,
    sample: int = SAMPLE,
    seed: int = 0,
    backend: str = "auto",
    scheduler: str | None = None,
    memory: int | str = MEMORY,
    known: Sequence[xr.DataTree | None] = (),
) -> xr.DataTree:
    """Compare checkpoints, on the questions that their stores share.

    The result has a child for each dataset, with a `checkpoint` dimension. Whatever cannot be
    compared is missing there, and named in `attrs["notes"]`. See docs/compare.md.

    Args:
        stores: two or more, in the order of training.
        names: one for each store. Default: the model's name and revision.
        tokens: the training tokens that each checkpoint has seen in all, or None where unknown.
        phases: each checkpoint's phase, such as "pretraining" or "SFT".
        run: which runs of answers to score. Default: all.
        sample: the most prompts that head drift is measured on.
        known: each store's result from `probe` or `gap`, which saves probing again where it fits.
        dataset, method, score_on, seed, backend, scheduler, memory: as for `probe`.
    """
    if not isinstance(stores, list | tuple) or len(stores) < 2:
        raise SettingsError("Give two or more stores to compare, in the order of training.")
    trees, notes = [as_tree(store) for store in stores], Notes()
    labels, probing = (
        store_names(trees, names),
        Probing.of(method, seed, backend, scheduler, memory),
    )
    seen = _each("--tokens", tokens, labels, None)
    if not all(count is None or 0 <= count < math.inf for count in seen.values()):
        raise SettingsError("--tokens takes counts that are finite and not negative.")
    coords = {
        "checkpoint": np.array(labels, object),
        "tokens": ("checkpoint", np.array(list(seen.values()), float)),
        "phase": (
            "checkpoint",
            np.array([*_each("--phases", phases, labels, "").values()], object),
        ),
    }
    earlier = _each("known", known, labels, None)
    held = {label: datasets(tree) for label, tree in zip(labels, trees, strict=True)}
    wanted = _chosen("dataset", dataset, [name for own in held.values() for name in own])
    stored = [key for own in held.values() for node in own.values() for key in runs(node)]
    wanted_runs, results = _chosen("run", run, stored), {}
    for name in wanted:
        nodes = {label: own[name] for label, own in held.items() if name in own}
        if lacking := [label for label in labels if label not in nodes]:
            notes.add(f"{name} is missing from {', '.join(lacking)}.")
        shared, members = match_questions(name, nodes, notes)
        if len(members) < 2:
            continue
        parts, attrs = _capabilities(
            shared, members, wanted_runs, score_on, probing, earlier, notes
        )
        drift = head_drift(shared, members, sample, seed, notes)
        for label, row in drift.items():
            span = _span(str(row["head_kl_from"].item()), label, seen, notes)
            row["head_kl_per_million"] = row["head_kl"] / (span / 1e6)
        if found := [_stacked(part, labels) for part in (*parts, drift) if part]:
            merged = xr.merge(found, join="outer").assign_coords(coords)
            results[name] = merged.assign_attrs(attrs, shared=len(shared.questions), seed=seed)
    if not results:
        raise StoreError(
            "These stores have nothing to compare. Run `cogex extract` with the same data, "
            f"--limit and --name for each. {' '.join(notes.lines)}"
        )
    models = {label: tree.attrs["model"] for label, tree in zip(labels, trees, strict=True)}
    root = xr.Dataset(attrs={"models": models, "notes": notes.lines})
    return xr.DataTree.from_dict({"/": root, **results})


def _each(option: str, values: Sequence[_T], labels: list[str], default: _T) -> dict[str, _T]:
    if len(values) not in (0, len(labels)):
        raise SettingsError(f"{option} has {len(values)} values for {len(labels)} stores.")
    return dict(zip(labels, list(values) or [default] * len(labels), strict=True))


def _chosen(what: str, names: str | Sequence[str], stored: list[str]) -> list[str]:
    names, stored = [names] if isinstance(names, str) else names, list(dict.fromkeys(stored))
    for name in names:
        if name not in stored:
            raise StoreError(f"No store has the {what} {name!r}. They have: {', '.join(stored)}.")
    return list(names or stored)


def _span(before: str, after: str, seen: Mapping[str, float | None], notes: Notes) -> float:
    """The tokens of training between two checkpoints, or NaN."""
    start, stop = seen[before], seen[after]
    if start is None or stop is None:
        return math.nan
    if stop <= start:
        notes.add(
            f"{after} has seen no more tokens than {before}, so its head drift has no rate. "
            "--tokens takes totals since the start of training."
        )
    return stop - start if stop > start else math.nan


def _stacked(rows: Mapping[str, xr.Dataset], labels: list[str]) -> xr.Dataset:
    """One dataset along `checkpoint`, from those checkpoints that have a row."""
    stacked = xr.concat(
        list(rows.values()), "checkpoint", data_vars="all", join="outer", combine_attrs="drop"
    )
    for key in stacked.keys() & {"previous", "head_kl_from"}:
        stacked[key] = stacked[key].astype(object)
    return stacked.assign_coords(checkpoint=np.array(list(rows), object)).reindex(
        checkpoint=np.array(labels, object), fill_value=_FILL
    )


def _capabilities(
    shared: QuestionSet,
    members: Mapping[str, Member],
    wanted_runs: list[str],
    score_on: str | None,
    probing: Probing,
    known: Mapping[str, xr.DataTree | None],
    notes: Notes,
) -> tuple[list[dict[str, xr.Dataset]], dict[str, object]]:
    """What each checkpoint knows, how that differs from its neighbour's, and what it says."""
    probed = {label: member for label, member in members.items() if "hidden" in member.node}
    try:
        roles = resolve_roles(shared, score_on) if probed and probing.methods else None
        score = scored_rows(shared, roles, score_on)
        chance = Labels.of([shared.questions[i] for i in score]).chance.mean()
    except QuestionsError as error:
        notes.add(f"{error} So only its head drift is compared.")
        return [], {}
    if stateless := [label for label in members if label not in probed]:
        notes.add(f"{shared.name} has no hidden states in {', '.join(stateless)}.")
    prompts = {
        label: {key: member.node.attrs.get(key) for key in ("chat", "template", "pooling")}
        for label, member in probed.items()
    }
    notes.differences(f"{shared.name}: the states' prompts", prompts)
    knows = {
        label: probing.run(member.node, member.data, member.roles(roles), known[label])
        for label, member in probed.items()
        if roles
    }
    cluster = np.array(clusters(shared.questions))[score]
    changes = {}
    for before, after in pairwise(knows):
        differs = knows[before]["pick"].values != knows[after]["pick"].values
        interval = [accuracy_interval(row * 1.0, cluster, probing.seed) for row in differs]
        changes[after] = xr.Dataset(
            {
                "previous": before,
                "inconsistency": ("probe", differs.mean(1)),
                "inconsistency_interval": (("probe", "bound"), interval),
                "outcome_changed": abs(knows[before]["credit"] - knows[after]["credit"]).mean(
                    "question"
                ),
            },
            {"bound": BOUNDS},
        )
    says = _says(shared, members, wanted_runs, score, probing.seed, notes)
    attrs: dict[str, object] = {
        "scored": len(score),
        "chance": float(chance),
        "roles": roles and roles.description,
    }
    if knows:
        attrs["backend"] = "+".join(sorted({row.attrs["backend"] for row in knows.values()}))
    return [{label: row[_KNOWS] for label, row in knows.items()}, changes, says], attrs


def _says(
    shared: QuestionSet,
    members: Mapping[str, Member],
    wanted_runs: list[str],
    score: list[int],
    seed: int,
    notes: Notes,
) -> dict[str, xr.Dataset]:
    """Each run's accuracy, on the scored questions that it asks of every checkpoint that has it."""
    cluster, held = (
        np.array(clusters(shared.questions)),
        {k: runs(m.node) for k, m in members.items()},
    )
    cells: dict[str, dict[str, xr.Dataset]] = {}
    order: dict[str, int] = {}
    for name in wanted_runs:
        found = {label: own[name] for label, own in held.items() if name in own}
        if not found:
            continue
        if lacking := [label for label in members if label not in found]:
            notes.add(f"{shared.name}: the run {name} is missing from {', '.join(lacking)}.")
        settings = {k: {key: run.attrs.get(key) for key in _ASKING} for k, run in found.items()}
        notes.differences(f"{shared.name}: the runs named {name}", settings)
        rows = {
            label: {index: row for row, index in enumerate(run["question_index"].values.tolist())}
            for label, run in found.items()
        }
        asked = [i for i in score if all(members[k].rows[i] in rows[k] for k in found)]
        if not asked:
            notes.add(f"{shared.name}: the runs named {name} share no scored question.")
            continue
        for label, run in found.items():
            at = [rows[label][members[label].rows[i]] for i in asked]
            loaded = run.drop_vars("hidden", errors="ignore").compute().isel(asked=at)
            for key, measure in measures(
                name, loaded, [shared.questions[i] for i in asked]
            ).items():
                order[key] = get_args(Strategy).index(run.attrs["strategy"])
                interval = accuracy_interval(measure.credit, cluster[asked], seed)
                cells.setdefault(label, {})[key] = xr.Dataset(
                    {
                        "asked": len(asked),
                        "says": measure.credit.mean(),
                        "says_interval": ("bound", list(interval)),
                        "says_at_chance": measure.at_chance.mean(),
                        "unreadable": measure.unreadable.mean(),
                        "likeliest_label": measure.likeliest.mean(),
                    },
                    {"bound": BOUNDS},
                )
    strategies = sorted(order, key=lambda key: (order[key], key))
    return {
        label: xr.concat(list(own.values()), "strategy", data_vars="all")
        .assign_coords(strategy=list(own))
        .reindex(strategy=strategies, fill_value=_FILL)
        for label, own in cells.items()
    }
