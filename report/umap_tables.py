"""The result of `umap` as records, as a table and in words."""

from collections.abc import Iterator

import xarray as xr
from rich.console import RenderableType
from rich.text import Text

from cogex.report.findings import share
from cogex.report.records import Plain, along, plain, take
from cogex.report.tables import table

JUDGES = {"svm": "SVM", "head": "output head"}
_KEYS = ("balanced_accuracy", "called_correct", "shape", "fidelity", "fidelity_held_out", "kappa")
#: Below this held-out kappa, a drawn boundary misleads more than it shows.
_FAITHFUL = 0.5


def umap_records(results: xr.DataTree) -> list[Plain]:
    """One object for each dataset, with its boundaries and without its points."""
    return [
        {
            "dataset": name,
            **{str(key): value for key, value in node.attrs.items()},
            "points": node.sizes["point"],
            "boundaries": [
                {"judge": judge, **take(row, _KEYS)}
                for judge, row in along(node.to_dataset(), "judge").items()
            ],
        }
        for name, node in results.children.items()
    ]


def point_records(results: xr.DataTree) -> list[Plain]:
    """One object for each point: its place, its label, and each real classifier's score."""
    records = []
    for name, node in results.children.items():
        result = node.to_dataset()
        columns = take(result, ("id", "choice", "choice_text", "correct", "x", "y"))
        columns |= {f"{j}_score": plain(row["score"]) for j, row in along(result, "judge").items()}
        for values in zip(*columns.values(), strict=True):
            records.append({"dataset": name, **dict(zip(columns, values, strict=True))})
    return records


def boundary_finding(line: Plain) -> str:
    """How far a drawn boundary can be trusted."""
    name = JUDGES[line["judge"]]
    if line["shape"] == "none":
        called = f"{line['called_correct']:.1%} of the points correct"
        return f"The {name} calls {called}, so it has no boundary here."
    if line["kappa"] < _FAITHFUL:
        return f"The map does not keep the {name}'s two sides apart: read little into its boundary."
    return f"The drawn {line['shape']} is a fair picture of the {name}'s calls."


def umap_tables(results: xr.DataTree) -> Iterator[RenderableType]:
    for record in umap_records(results):
        yield table(
            f"{record['dataset']}: layer {record['layer']}, {record['points']} choices of "
            f"{record['questions']} of the {record['scored']} scored questions",
            [
                "classifier",
                "balanced\naccuracy",
                "calls\ncorrect",
                "drawn as",
                "fidelity",
                "held out",
                "kappa",
            ],
            (
                [b["judge"], *(b[k] if k == "shape" else share(b[k]) for k in _KEYS)]
                for b in record["boundaries"]
            ),
        )
        meaning = "Fidelity is a drawn boundary's balanced agreement with the real classifier."
        yield Text("\n".join(["", meaning, *map(boundary_finding, record["boundaries"])]))
