"""What the file readers hand on: records of raw values, and a tally of what they met."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cogex.questions.phrases import counted, listed
from cogex.schemas.errors import QuestionsError
from cogex.schemas.reading import MAX_DEPTH, MAX_RECORD_CHARS

log = logging.getLogger(__name__)

TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"


class BadRowError(Exception):
    """One row cannot be read. The message is the cause, without the file and line."""


class Record(NamedTuple):
    """One row or object of a file."""

    where: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell that is no use as text. It matters only if its column is read."""

    cause: str


@dataclass
class Tally:
    """What reading one dataset met, told once at the end however many files it has."""

    skip_bad: bool = False
    skipped: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    used: set[str] = field(default_factory=set)
    unused: dict[str, None] = field(default_factory=dict)

    def reject(self, where: str, cause: object) -> None:
        """Stop at a bad row, or count it if the user asked to skip those."""
        if not self.skip_bad:
            raise QuestionsError(f"{where}: {cause}. Mend it, or leave it out with --skip-bad.")
        self.skipped.append(f"{where}: {cause}")

    def add(self, other: "Tally") -> None:
        self.skipped += other.skipped
        self.notes.update(other.notes)
        self.used |= other.used
        self.unused |= other.unused

    def report(self) -> None:
        for note, count in self.notes.items():
            log.info(f"{note} ({counted(count, 'question')}).")
        if unused := [name for name in self.unused if name not in self.used]:
            log.info(f"Fields not read: {listed(unused, 12)}. --field gives one a role.")
        if self.skipped:
            first = "".join(f"\n  {row}" for row in self.skipped[:10])
            more = "\n  ..." if len(self.skipped) > 10 else ""
            log.warning(f"Skipped {counted(len(self.skipped), 'bad row')}:{first}{more}")


def check_size(value: object) -> None:
    """Refuse a record past the limits on length and nesting."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                size += sum(map(len, item))
                below += item.values()
            elif isinstance(item, list | tuple):
                below += item
        size += len(below)
        if size > MAX_RECORD_CHARS:
            raise BadRowError(TOO_LONG)
        if not below:
            return
        level = below
    raise BadRowError(TOO_DEEP)
