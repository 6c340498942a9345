"""What the file readers hand on: records of raw values, and a tally of what they met."""

import ast
import json
import logging
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from cogex.schemas.errors import QuestionsError
from cogex.schemas.reading import MAX_DEPTH, MAX_RECORD_CHARS

log = logging.getLogger(__name__)

TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_TRUTH = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "y", "correct", "对", "正确", "是"], True),
    **dict.fromkeys(["0", "0.0", "false", "f", "no", "n", "incorrect", "错", "错误", "否"], False),
}
# One token of a list as Python or numpy prints it: a string, a word, or a bracket or colon.
_TOKEN = re.compile(
    r"""\s*(?:('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|array\(|dtype=[^)]*|[,)]|([\w.+-]+)|([][{}:]))"""
)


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


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def shown(value: object) -> str:
    """A user's value, quoted and short enough for a message."""
    return (
        repr(value[:60] + "..." * (len(value) > 60)) if isinstance(value, str) else f"{value!r:.60}"
    )


def listed(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(shown, names[:most])) + more


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A name without its case, spaces and punctuation: "Answer Key" and "answer_key" agree."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def fold(text: str) -> str:
    """A text without its case, spacing and Unicode form, so that its copies are equal."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def text(value: object, what: str) -> str:
    """A raw value as text. Null is empty."""
    if isinstance(value, str):
        if found := _NOT_TEXT.search(value):
            raise BadRowError(f"{what} holds U+{ord(found[0]):04X}, which is not text")
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, Unreadable):
        raise BadRowError(f"{what} {value.cause}")
    raise BadRowError(f"{what} should be text, not {shown(value)}")


def truth(value: object) -> bool | None:
    """A label such as true, 0 or "Yes" as a flag; None for anything else."""
    return value if isinstance(value, bool) else _TRUTH.get(fold(str(value)))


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


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value != values[key]:
                return values | {key: Unreadable(f"is given twice, under the key {shown(key)}")}
    return values


# Numbers stay as typed, so that the choice 1.50 does not become 1.5.
JSON = json.JSONDecoder(
    parse_float=str,
    parse_int=str,
    parse_constant=lambda word: None if word == "NaN" else word,
    object_pairs_hook=_unique_keys,
    strict=False,
)


def unpack_cell(value: object) -> object:
    """The list or mapping that a cell spells as JSON, or as Python or numpy print it.

    Any other value comes back as it is.
    """
    if not isinstance(value, str) or value[:1] + value[-1:] not in ("[]", "{}"):
        return value
    try:
        try:
            unpacked = JSON.decode(value)
        except ValueError:
            unpacked = JSON.decode(_as_json(value))
    except (ValueError, SyntaxError, RecursionError, Warning):
        return value
    check_size(unpacked)
    return unpacked


def _as_json(printed: str) -> str:
    # numpy puts no commas between items, and `ast.literal_eval` would join its strings into one.
    parts, at = ["["], 0
    while at < len(printed):
        if not (token := _TOKEN.match(printed, at)):
            raise ValueError(printed)
        (string, word, mark), at = token.groups(), token.end()
        if string:
            part = json.dumps(ast.literal_eval(string))
        elif not (
            part := {"True": "true", "False": "false", "None": "null"}.get(word, word or mark)
        ):
            continue
        if parts[-1] not in ("[", "{", ":") and part not in ("]", "}", ":"):
            parts.append(",")
        parts.append(part)
    return "".join(parts[1:])
