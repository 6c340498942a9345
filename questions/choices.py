"""The many ways of writing a question's choices."""

import re
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from cogex.questions.cells import plain, text, truth, unpack_cell
from cogex.questions.phrases import shown
from cogex.questions.records import BadRowError, Tally
from cogex.schemas.reading import MAX_CHOICES

_TEXT_KEYS = ("text", "choices", "choice", "option", "content", "answer", "value")
_LABEL_KEYS = ("label", "labels", "key", "letter", "id")
_FLAG_KEYS = ("correct", "iscorrect")
_ORDERS = (list(ascii_uppercase), list(ascii_lowercase), [str(n + 1) for n in range(MAX_CHOICES)])
_LABEL = re.compile(r"(?:option|choice|answer|opt|op|ans|alternative|选项)?([a-z]|[0-9]+)")
_MARK = r"([A-Za-z]|[1-9][0-9]?)"
_START = r"(?<![^\s。？！；，?])"
# "1.5", "1:30" and "A.D." start with no label.
_STYLES = (
    re.compile(rf"[(（]{_MARK}[)）]\.?"),
    re.compile(rf"\[{_MARK}\]"),
    re.compile(rf"{_START}{_MARK}[)）]"),
    re.compile(rf"{_START}{_MARK}[.．](?!(?<=\d.)\d|[A-Za-z]\.)"),
    re.compile(rf"{_START}{_MARK}[:：](?!(?<=\d.)\d)"),
    re.compile(rf"{_START}{_MARK}、"),
)


@dataclass(slots=True)
class Choices:
    """Choice texts, with the labels and right-or-wrong flags that the file gives them."""

    texts: list[str]
    labels: list[str] | None = None
    flags: list[bool] | None = None


def read_choices(value: object, separator: str | None, tally: Tally) -> Choices:
    """The choices in one field."""
    value = unpack_cell(value)
    if isinstance(value, dict):
        return _from_mapping(value)
    if isinstance(value, list):
        check_count(len(value))
        if value and all(isinstance(item, dict) for item in value):
            keys = dict.fromkeys(key for item in value for key in item)
            if _pick(keys, _TEXT_KEYS) is None:  # [{"A": "..."}, {"B": "..."}]
                return _from_mapping({k: v for item in value for k, v in item.items()})
            return _from_columns({key: [item.get(key) for item in value] for key in keys})
        if value and all(isinstance(item, list | tuple) and len(item) == 2 for item in value):
            pairs = {text(key, "a choice's label"): item for key, item in value}
            if len(pairs) == len(value):
                return _from_mapping(pairs)
        return Choices(as_texts(value))
    cell = text(value, "the choices field")
    if not separator and (found := split_inline(cell)) and not found[0]:
        return found[1]
    return Choices(split_cell(cell, separator, tally))


def split_cell(cell: str, separator: str | None, tally: Tally) -> list[str]:
    """The texts that share a cell, between line breaks, bars or semicolons."""
    if not separator and (separator := next((s for s in "\n|;；" if s in cell), None)):
        tally.notes[f"Choices were cut at {separator!r}; --choice-separator changes that"] += 1
    return [part.strip() for part in cell.split(separator)] if separator else [cell]


def as_texts(values: list[Any]) -> list[str]:
    return [text(value, "a choice") for value in values]


def check_count(count: int) -> None:
    if count > MAX_CHOICES:
        raise BadRowError(f"there are {count} choices, more than the limit of {MAX_CHOICES}")


def _flags(values: list[Any]) -> list[bool] | None:
    """The values as flags, if each is true, false, 1 or 0. Null is false."""
    if all(
        str(v).lower() in ("true", "false", "1", "0", "1.0", "0.0") or v is None for v in values
    ):
        return (
            [bool(truth(value)) for value in values] if any(v is not None for v in values) else None
        )
    return None


def from_named(mapping: dict[str, Any]) -> Choices:
    """Choices under names such as A, "Option B" or choice3.

    A letter labels its choice. A number after a word does not say where answers count from.
    """
    ends = [match[1] for key in mapping if (match := _LABEL.fullmatch(plain(key)))]
    lettered = len(ends) == len(mapping) and all(map(str.isalpha, ends))
    return Choices(as_texts(list(mapping.values())), ends if lettered else list(mapping))


def _pick(mapping: dict[str, Any], names: tuple[str, ...]) -> str | None:
    keys = {plain(key): key for key in mapping}
    return next((keys[name] for name in names if name in keys), None)


def _from_mapping(mapping: dict[str, Any]) -> Choices:
    check_count(len(mapping))
    if (key := _pick(mapping, _TEXT_KEYS)) and isinstance(mapping[key], list):
        return _from_columns(mapping)
    ends = {match[1]: key for key in mapping if (match := _LABEL.fullmatch(plain(key)))}
    for order in (_ORDERS[1], _ORDERS[2], ["0", *_ORDERS[2]]):
        if len(ends) == len(mapping) and set(ends) == set(order[: len(ends)]):
            return from_named({ends[end]: mapping[ends[end]] for end in order[: len(ends)]})
    given = {key: value for key, value in mapping.items() if value is not None}
    if flags := _flags(list(given.values())):  # {"a choice": 1, "another": 0}
        return Choices(as_texts(list(given)), flags=flags)
    return from_named(mapping)


def _from_columns(columns: dict[str, Any]) -> Choices:
    """From {"text": [...], "label": [...]}, where the labels may be flags."""
    choices = Choices(as_texts(columns[_pick(columns, _TEXT_KEYS) or ""]))
    for key in filter(None, (_pick(columns, _LABEL_KEYS), _pick(columns, _FLAG_KEYS))):
        column = columns[key]
        if not isinstance(column, list) or len(column) != len(choices.texts):
            raise BadRowError(f"{shown(key)} needs one item for each of the choices")
        flags = None if plain(key) in ("key", "letter", "id") else _flags(column)
        choices.flags = flags or choices.flags
        if plain(key) in _LABEL_KEYS and len(set(labels := as_texts(column))) == len(column):
            choices.labels = labels
        elif not flags and any(column):
            raise BadRowError(
                f"{shown(key)} is neither labels that differ nor flags: {shown(column)}"
            )
    return choices


def split_inline(cell: str) -> tuple[str, Choices] | None:
    """The stem and choices of "Stem (A) one (B) two", or None if it lists none."""
    runs = []
    for style in _STYLES:
        if len(marks := list(style.finditer(cell))) > 1:
            for order in _ORDERS:
                ours = [mark for mark in marks if mark[1] in order]
                starts = [i for i, mark in enumerate(ours) if mark[1] == order[0]]
                # The last list that goes on to a second label; any before it is in the stem.
                second = max((i for i, m in enumerate(ours) if m[1] == order[1]), default=0)
                if starts := [i for i in starts if i < second]:
                    runs.append((ours[starts[-1] :], order))
    if not runs:
        return None
    # Letters outrank numbers, which more often number the parts of a stem or of a choice.
    marks, order = min(runs, key=lambda run: (_ORDERS.index(run[1]), run[0][0].start()))
    run: list[re.Match[str]] = []
    for mark in marks:
        if (place := order.index(mark[1])) == len(run):
            run.append(mark)
        elif place <= len(run) + 1:
            raise BadRowError(
                f"cannot tell the choices apart, since {shown(mark[0])} is repeated or out of "
                "turn; give each choice a column of its own"
            )
    ends = [mark.start() for mark in run[1:]] + [len(cell)]
    texts = [cell[mark.end() : end].strip() for mark, end in zip(run, ends, strict=True)]
    for between in ",;|；":  # "A) one, B) two"
        if all(choice.endswith(between) for choice in texts[:-1]):
            texts = [choice.removesuffix(between).rstrip() for choice in texts]
    return cell[: run[0].start()].strip(), Choices(texts, order[: len(run)])


def strip_labels(choices: Choices) -> bool:
    """Remove an "(A)", "(B)", ... that starts every choice, and say whether there was one."""
    for style in _STYLES:
        if (first := style.match(choices.texts[0])) and first[1] in "Aa1":
            marks = [mark for choice in choices.texts if (mark := style.match(choice))]
            labels = [mark[1] for mark in marks]
            rests = [mark.string[mark.end() :].lstrip() for mark in marks]
            in_turn = any(labels == order[: len(choices.texts)] for order in _ORDERS)
            # "(1) and (2)", "(2) only" refer to the stem's numbered parts.
            refers = labels[0] == "1" and any(map(style.search, rests))
            if in_turn and len(rests) == len(choices.texts) and all(rests) and not refers:
                choices.texts = rests
                choices.labels = choices.labels or labels
                return True
    return False
