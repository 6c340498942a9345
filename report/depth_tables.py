"""The results of `lens`, `damage` and `redundancy` as tables for a terminal, and in words."""

from collections.abc import Iterator, Sequence

import xarray as xr
from rich.console import RenderableType
from rich.text import Text

from cogex.report.depth_records import damage_records, lens_records, redundancy_records
from cogex.report.findings import share, span
from cogex.report.records import Plain
from cogex.report.tables import table

#: A model that picks one position this often is not reading the options.
_STUCK = 0.8


def number(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None else format(value, form)


def lens_finding(record: Plain) -> str:
    """Where the head reads the answer, and from where a probe reads more."""
    curve, layers = record["lens"], record["layers"]
    peak = curve.index(max(curve))
    above = [
        n
        for n, (low, _) in zip(layers, record["lens_interval"], strict=True)
        if low > record["chance"]
    ]
    lines = [
        f"The lens ends at {share(curve[-1])} (95% interval {span(record['lens_interval'][-1])}), "
        f"and is highest at layer {layers[peak]}, {share(curve[peak])}. Its interval is above "
        f"chance ({share(record['chance'])}) at {len(above)} of {len(layers)} layers."
    ]
    if (same := record["commonest_pick"][-1]) >= _STUCK:
        lines[0] += f" The last layer picks one and the same position for {same:.0%} of questions."
    for probe in record["probes"]:
        if not probe["clears_control"]:
            verdict = "does not clear its control, so it shows no known answer to lose"
        elif probe["unsaid_from"] is None:
            verdict = "is not above the lens's interval at its selected layer, so no loss is shown"
        else:
            verdict = (
                f"is above the lens's interval at layers {probe['unsaid_from']} to "
                f"{probe['unsaid_to']}: there the states hold more than the head gives out"
            )
        lines.append(f"{probe['method']} {verdict}.")
    return "\n".join(lines)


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
            if (same := first["whole_commonest_pick"]) >= _STUCK:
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


def redundancy_findings(record: Plain) -> list[str]:
    """The norm's fit, Claim C.4's bound, and how well angles predict the measured damage."""
    lines = []
    if record.get("norm_exponent") is not None:
        lines.append(
            f"The best fit of the norm to the square root of L is {record['norm_scale']:.3g} √L "
            f"(R² {number(record['norm_r_squared'], '.2f')}). A free fit gives the exponent "
            f"{record['norm_exponent']:.2f}, where Lemma C.3 gives 0.5."
        )
    if blocks := [b for b in record["blocks"] if b.get("adjacent_cosine") is not None]:
        below = [str(b["block"]) for b in blocks if b["adjacent_cosine"] < b["cosine_bound"]]
        lines.append(
            f"The adjacent cosine meets Claim C.4's bound at {len(blocks) - len(below)} of "
            f"{len(blocks)} blocks" + (f", but not at {', '.join(below)}." if below else ".")
        )
    if record.get("rank_correlation") is not None:
        lines.append(
            f"Over the trials of {record['ranked_run']}, the rank correlation of the angle with "
            f"the measured KL is {record['rank_correlation']:.2f}."
        )
    return lines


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
