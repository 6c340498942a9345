"""A table of typed cells, which a page, a spreadsheet and LaTeX each spell in their own way."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cogex.report.records import Plain

_LATEX = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # After a row's end, LaTeX would read these as options of the line break.
    "[": "{[}",
    "*": "{*}",
    **{mark: "\\" + mark for mark in "&%$#_{}"},
}
_WIDE = 40


@dataclass(frozen=True)
class Sheet:
    """Rows share their keys. A cell is text, a number, a flag, None, or an interval's two ends."""

    rows: Sequence[Plain]

    @property
    def header(self) -> list[str]:
        return list(self.rows[0])

    def is_text(self, key: str) -> bool:
        return any(isinstance(row[key], str) for row in self.rows)

    def spelt(self) -> list[list[str]]:
        return [[_spell(key, value) for key, value in row.items()] for row in self.rows]

    def flat(self) -> list[Plain]:
        """For a spreadsheet: numbers in full, and each end of an interval in its own column."""
        intervals = {key for row in self.rows for key in row if isinstance(row[key], list)}
        rows: list[Plain] = []
        for row in self.rows:
            rows.append({})
            for key, value in row.items():
                if key in intervals:
                    rows[-1][f"{key}, low"], rows[-1][f"{key}, high"] = value or (None, None)
                else:
                    rows[-1][key] = value
        return rows

    def latex(self) -> str:
        """A `tabular` that needs the booktabs package."""
        cells = self.spelt()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        columns = "".join(
            "p{6cm}" if width > _WIDE else "l" if self.is_text(key) else "r"
            for key, width in zip(self.header, widths, strict=True)
        )
        head, *body = (" & ".join(map(_escape, row)) + r" \\" for row in [self.header, *cells])
        lines = [r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *lines, r"\end{tabular}", ""])


def _spell(key: str, value: object) -> str:
    if isinstance(value, list):
        return "-" if None in value else f"{value[0]:.2f} to {value[1]:.2f}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        if 0 < abs(value) < 0.001 or (key.endswith(" p") and not value):
            return "<0.001" if key.endswith(" p") else f"{value:.1e}"
        return f"{value:.3f}"
    return "-" if value is None else str(value)


def _escape(text: str) -> str:
    plain = re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)
    return "".join(_LATEX.get(character, character) for character in plain).replace("--", "-{}-")
