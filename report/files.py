"""Save a report's figures and tables as files of their own."""

import re
from collections.abc import Sequence
from pathlib import Path

from cogex.report.exhibits import Exhibit
from cogex.report.export import write_rows, writing
from cogex.report.methods import checkpoints_sheet
from cogex.report.records import question_records
from cogex.report.results import Results
from cogex.report.style import save_figure
from cogex.schemas.options import FIGURE_FORMATS


def export_exhibits(
    results: Results, exhibits: Sequence[Exhibit], folder: Path, formats: Sequence[str]
) -> None:
    sheets = {exhibit.key: exhibit.sheet for exhibit in exhibits if exhibit.sheet}
    for key, sheet in (sheets | {"checkpoints": checkpoints_sheet(results)}).items():
        if "csv" in formats:
            write_rows(sheet.flat(), folder / f"{key}.csv")
        if "tex" in formats:
            with writing(path := folder / f"{key}.tex"):
                path.write_text(sheet.latex(), encoding="utf-8")
    if "csv" in formats:
        questions = [
            {"checkpoint": measured.checkpoint, **row}
            for measured, tree in results.having("gap")
            for row in question_records(tree)
        ]
        if questions:
            write_rows(questions, folder / "questions.csv")
    kinds = [kind for kind in formats if kind in FIGURE_FORMATS]
    for exhibit in exhibits if kinds else ():
        for number, picture in enumerate(exhibit.pictures, start=1):
            words = "-".join(re.findall(r"[^\W_]+", picture.label.lower()))[:60]
            figure = picture.draw()
            for kind in kinds:
                save_figure(figure, folder / f"{exhibit.key}-{number}-{words}.{kind}")
