"""Results as tables for a terminal."""

from collections.abc import Iterable, Iterator, Sequence

import xarray as xr
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cogex.report.findings import gap_finding, probe_finding, share, span
from cogex.report.records import Plain, gap_records, probe_records


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Group:
    """A titled table whose cells are shown as they are, never as markup."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for i, name in enumerate(header):
        grid.add_column(Text(name), justify="right" if i else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    return Group(Text(f"\n{title}", "bold"), grid)


def _p(value: float) -> str:
    return "<.001" if value < 0.001 else f"{value:.3f}"


def _knows(probes: list[Plain]) -> Iterator[RenderableType]:
    first = probes[0]
    yield table(
        f"{first['dataset']}: what the model knows",
        ["probe", "layer", "accuracy", "95% interval", "control band", "best on test"],
        (
            [
                p["method"],
                p["layer"],
                share(p["accuracy"]),
                span(p["interval"]),
                span(p["control"]),
                f"{share(p['best_test_accuracy'])} at {p['best_test_layer']}",
            ]
            for p in probes
        ),
    )
    longest = first["longest_choice"]
    baselines = "" if longest is None else f"; the longest choice scores {share(longest)}"
    yield Text(f"Probes were {first['roles']}. Chance is {share(first['chance'])}{baselines}.")


def _pairs(name: str, probes: list[Plain]) -> Iterator[RenderableType]:
    judges = [*(p["pairs"] for p in probes), *probes[0]["verdicts"]]
    header = ["judge", "layer", "pairs", "balanced\naccuracy", "95% interval", "control band"]
    yield table(
        f"{name}: each choice judged alone, as correct or wrong",
        [*header, "AUROC", "calls\ncorrect"],
        (
            [
                j["judge"],
                "-" if j["layer"] is None else j["layer"],
                j["count"],
                share(j["balanced_accuracy"]),
                *("-" if None in j[key] else span(j[key]) for key in ("interval", "control")),
                share(j["auroc"]),
                share(j["called_correct"]),
            ]
            for j in judges
        ),
    )
    notes = [
        f"{j['unreadable']:.0%} of the replies in {j['judge'].removeprefix('spoken: ')} hold no "
        f"verdict and count as mistakes; scored at chance, they give {share(j['at_chance'])}."
        for j in judges
        if j["unreadable"]
    ]
    yield Text("\n".join(["Chance is 0.500 for balanced accuracy and for AUROC.", *notes]))


def probe_tables(results: xr.DataTree) -> Iterator[RenderableType]:
    records = probe_records(results)
    for name in results.children:
        probes = [record for record in records if record["dataset"] == name]
        yield table(
            f"{name}: accuracy by layer",
            ["layer", *(p["method"] for p in probes)],
            zip(probes[0]["layers"], *(map(share, p["by_layer"]) for p in probes), strict=True),
        )
        yield from _knows(probes)
        strengths = ", ".join(f"{p['c']:g} for {p['method']}" for p in probes if p["c"])
        yield Text(f"Back end: {probes[0]['backend']}." + (strengths and f" C is {strengths}."))
        yield Text("\n" + "\n".join(map(probe_finding, probes)))
        if "pairs" in probes[0]:
            yield from _pairs(name, probes)


def _says(name: str, strategies: list[Plain]) -> Iterator[RenderableType]:
    keys = ("guess", "unreadable", "cut_off", "says_at_chance", "likeliest_label")
    header = ["strategy", "n", "accuracy", "95% interval", "guess", "unread-\nable", "cut\noff"]
    yield table(
        f"{name}: what the model says",
        [*header, "unread at\nchance", "likeliest\nlabel"],
        (
            [s["strategy"], s["asked"], share(s["accuracy"]), span(s["interval"])]
            + [share(s[key]) for key in keys]
            for s in strategies
        ),
    )
    for s in strategies:
        curves = {
            "right in any of the first k samples": {"model": "any_of", "guessing": "any_of_guess"},
            "position bias": {
                "share of answers given there": "position_share",
                "accuracy if the answer is there": "position_accuracy",
            },
        }
        for title, lines in curves.items():
            rows = [[label, *map(share, s[key])] for label, key in lines.items() if s[key]]
            if rows:
                numbers = map(str, range(1, len(rows[0])))
                yield table(f"{name}: {s['strategy']}, {title}", ["", *numbers], rows)


def _against(name: str, method: str, gaps: list[Plain]) -> Iterator[RenderableType]:
    yield table(
        f"{name}: the gap, {method} less what is said",
        ["strategy", "gap", "95% interval", "gap shown", "McNemar p", "zero-shot\ngap closed"],
        (
            [
                g["strategy"],
                f"{g['gap']:+.3f}",
                span(g["gap_interval"], signed=True),
                "yes" if g["gap_claimed"] else "no",
                _p(g["mcnemar_p_value"]),
                "-" if g["gap_closed"] is None else f"{g['gap_closed']:.0%}",
            ]
            for g in gaps
        ),
    )
    counts = ["known,\nsaid", "known\nonly", "said\nonly", "neither"]
    yield table(
        f"{name}: agreement of {method} with what is said",
        ["strategy", *counts, "consist-\nency", "if inde-\npendent", "binomial\np", "Fisher\np"],
        (
            [
                g["strategy"],
                *g["table"][0],
                *g["table"][1],
                share(g["consistency"]),
                share(g["expected"]),
                _p(g["p_value"]),
                _p(g["fisher_p_value"]),
            ]
            for g in gaps
        ),
    )


def gap_tables(results: xr.DataTree, *, brief: bool = False) -> Iterator[RenderableType]:
    """With `brief`, only what the model knows, what it says, and the finding."""
    for record in gap_records(results):
        name, probes = record["dataset"], record["probes"]
        if probes:
            yield from _knows(probes)
        yield from _says(name, record["strategies"])
        findings = []
        for probe in probes:
            gaps = [gap for gap in record["gaps"] if gap["method"] == probe["method"]]
            if not brief:
                yield from _against(name, probe["method"], gaps)
            findings.append(f"{probe_finding(probe)} {gap_finding(probe, gaps[0])}")
        missing = f"{name} has no hidden states, so no gap can be shown. `cogex extract` adds them."
        yield Text("\n" + ("\n".join(findings) or missing))
