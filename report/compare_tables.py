"""The result of `compare` as tables for a terminal."""

from collections.abc import Iterator

import xarray as xr
from rich.console import RenderableType
from rich.text import Text

from cogex.report.depth_records import comparison_record
from cogex.report.findings import number, share, span
from cogex.report.records import Plain
from cogex.report.tables import table


def comparison_tables(results: xr.DataTree) -> Iterator[RenderableType]:
    for record in comparison_record(results)["datasets"]:
        for title, (header, rows) in _sections(record).items():
            if rows:
                yield table(f"{record['dataset']}: {title}", header, rows)
        if record.get("roles"):
            yield Text(f"\nProbes were {record['roles']}. Chance is {share(record['chance'])}.")


def _sections(record: Plain) -> dict[str, tuple[list[str], list[list[object]]]]:
    checkpoints = record["checkpoints"]
    probes = [(c, probe) for c in checkpoints for probe in c["probes"]]
    knows = [
        [
            *(c["checkpoint"], p["method"], p["selected_layer"], share(p["accuracy"])),
            *(span(p["interval"]), "yes" if p["clears_control"] else "no"),
        ]
        for c, p in probes
    ]
    says = [
        [
            *(c["checkpoint"], s["strategy"], s["asked"], share(s["says"])),
            *(span(s["says_interval"]), share(s["unreadable"]), share(s["says_at_chance"])),
        ]
        for c in checkpoints
        for s in c["strategies"]
    ]
    changes = [
        [
            *(c["checkpoint"], c["previous"], p["method"], share(p["inconsistency"])),
            *(span(p["inconsistency_interval"]), share(p["outcome_changed"])),
        ]
        for c, p in probes
        if c.get("previous")
    ]
    drift = [
        [
            *(c["checkpoint"], c["head_kl_from"], c["head_prompts"]),
            *(number(c["head_kl"]), number(c["head_kl_per_million"])),
        ]
        for c in checkpoints
        if c.get("head_kl_from")
    ]
    interval = "95% interval"
    return {
        "what each checkpoint knows": (
            ["checkpoint", "probe", "layer", "accuracy", interval, "clears\ncontrol"],
            knows,
        ),
        "what each checkpoint says": (
            [
                "checkpoint",
                "strategy",
                "n",
                "accuracy",
                interval,
                "unreadable",
                "unread at\nchance",
            ],
            says,
        ),
        "inconsistency between neighbours": (
            ["checkpoint", "against", "probe", "picks\ndiffer", interval, "outcome\ndiffers"],
            changes,
        ),
        "head drift": (["checkpoint", "from", "prompts", "KL", "KL per million\ntokens"], drift),
    }
