"""The results of `lens`, `damage` and `redundancy` as tables for a terminal."""

from collections.abc import Iterator, Sequence

import xarray as xr
from rich.console import RenderableType
from rich.text import Text

from cogex.report.depth_records import damage_records, lens_records, redundancy_records
from cogex.report.findings import STUCK, lens_finding, number, redundancy_findings, share, span
from cogex.report.records import Plain
from cogex.report.tables import table


def lens_tables(results: xr.DataTree) -> Iterator[RenderableType]:
    for record in lens_records(results):
        probes = record["probes"]
        header = ["layer", "lens", "95% interval", "right label's\nprobability", "commonest\npick"]
        yield table(
            f"{record['dataset']}: accuracy of the head at each layer ({record['run']}, "
            f"{record['scored']} questions)",
            header + [probe["method"] for probe in probes],
            zip(
                record["layers"],
                map(share, record["lens"]),
                map(span, record["lens_interval"]),
                map(share, record["right_probability"]),
                map(share, record["commonest_pick"]),
                *(map(share, probe["by_layer"]) for probe in probes),
                strict=True,
            ),
        )
        yield Text(
            f"\n{lens_finding(record)}\nAt the last layer the lens is within "
            f"{record['logit_error']:.1e} of the model's own label logits."
        )


def _runs(record: Plain) -> dict[str, list[Plain]]:
    trials = record["trials"]
    return {run: [t for t in trials if t["run"] == run] for run in (t["run"] for t in trials)}


def damage_tables(results: xr.DataTree) -> Iterator[RenderableType]:
    header = ["skipped", "accuracy", "change", "95% interval", "picks\nchanged", "KL"]
    for record in damage_records(results):
        for run, trials in _runs(record).items():
            first = trials[0]
            whole = ["none", share(first["whole_accuracy"]), "", "", "", ""]
            whole += [f"{first['whole_option_logit']:.2f}", number(first["whole_option_mass"])]
            rows = [
                [
                    t["skipped"],
                    share(t["ablated_accuracy"]),
                    f"{t['change']:+.3f}",
                    span(t["change_interval"], signed=True),
                    share(t["picks_changed"]),
                    number(t["kl"]),
                    f"{t['option_logit']:.2f}",
                    number(t["option_mass"]),
                ]
                for t in trials
            ]
            yield table(
                f"{record['dataset']}: accuracy with blocks skipped ({run}, {first['asked']} "
                "questions)",
                [*header, "mean option\nlogit", "options'\nprobability"],
                [whole, *rows],
            )
            if (same := first["whole_commonest_pick"]) >= STUCK:
                yield Text(
                    f"The whole model picks one and the same position for {same:.0%} of these "
                    "questions, so judge the damage by KL, not accuracy."
                )
            elif first["whole_interval"][0] <= first["guess"]:
                yield Text(
                    f"The whole model ({span(first['whole_interval'])}) is not shown to beat "
                    f"guessing ({share(first['guess'])}), so judge the damage by KL, not accuracy."
                )
        if gradients := record["gradients"]:
            yield table(
                f"{record['dataset']}: the gradient at each block's input against that at its "
                f"output ({record['gradient_questions']} questions)",
                ["block", "cosine", "norm ratio"],
                zip(
                    gradients["block"],
                    map(share, gradients["gradient_cosine"]),
                    map(share, gradients["gradient_ratio"]),
                    strict=True,
                ),
            )


def _geometry(title: str, record: Plain) -> Iterator[RenderableType]:
    blocks, layers, rows = {b["block"]: b for b in record["blocks"]}, record["layers"], []
    keys = ["adjacent_cosine", "cosine_bound", "influence"]
    keys += ["gradient_cosine"] if record["gradients"] else []
    for i, layer in enumerate(layers):
        adjacent = i > 0 and layers[i - 1] == layer - 1
        pairs = [record[key][i][i - 1] if adjacent else None for key in ("angular_distance", "cka")]
        own = [blocks.get(layer, {}).get(key) for key in keys]
        norms = [number(record[key][i], ".4g") for key in ("norm", "norm_fit")]
        rows.append([layer, *norms, *map(share, own[:3] + pairs + own[3:])])
    header = [
        "block",
        "output\nnorm",
        "√L fit",
        "cosine",
        "C.4\nbound",
        "influence",
        "angle",
        "CKA",
    ]
    header += ["gradient\ncosine"] if record["gradients"] else []
    yield table(f"{title}: each block's output against its input", header, rows)
    yield Text(
        f"Row 0 is the first block's input. Means are over {record['prompts']} prompts; CKA is on "
        f"{record['cka_prompts']} (seed {record['seed']})."
    )
    if drops := record["best_drops"]:
        yield table(
            f"{title}: the best run of blocks to drop",
            ["blocks", "ablate --drop", "angle"],
            (
                [drop["length"], drop["drop"], share(drop["drop_distance"])]
                for drop in drops[: max(record["depth"] // 2, 1)]
            ),
        )


def redundancy_tables(
    results: Sequence[xr.DataTree], names: Sequence[str]
) -> Iterator[RenderableType]:
    """Each store's tables, and then the shapes of all their curves (the paper's Table 6)."""
    records = [r for pair in zip(results, names, strict=True) for r in redundancy_records(*pair)]
    for record in records:
        title = f"{record['checkpoint']} on {record['dataset']}"
        if "norm" in record:
            yield from _geometry(title, record)
        for run, trials in _runs(record).items():
            yield table(
                f"{title}: predicted against measured damage ({run}, {trials[0]['asked']} "
                f"questions; angles from {record['predicted_from']})",
                ["skipped", "angle", "KL", "accuracy change", "95% interval"],
                (
                    [
                        *(t["skipped"], share(t["predicted"]), number(t["kl"])),
                        *(f"{t['change']:+.3f}", span(t["change_interval"], signed=True)),
                    ]
                    for t in trials
                ),
            )
        if findings := redundancy_findings(record):
            yield Text("\n" + "\n".join(findings))
    if shapes := [(record, probe) for record in records for probe in record["probes"]]:
        yield table(
            f"Bell or plateau (the top is within {shapes[0][0]['tolerance']:g} of the peak)",
            ["checkpoint", "dataset", "probe", "depth", "shape", "top", "share", "clears\ncontrol"],
            (
                [
                    *(r["checkpoint"], r["dataset"], p["method"], r["depth"], p["shape"]),
                    f"{p['plateau_first']}-{p['plateau_last']}" if p["plateau_first"] else "-",
                    share(p["plateau_share"]),
                    "yes" if p["clears_control"] else "no",
                ]
                for r, p in shapes
            ),
        )
        if any(probe["shape"] == "none" for _, probe in shapes):
            yield Text(
                "A probe that is not shown to beat chance has no shape. Try another --method."
            )
