"""From a record to a draft: a question whose answer, split and id may still be open."""

import re
from dataclasses import dataclass
from typing import Any

from cogex.questions.cells import plain, text, truth, unpack_cell
from cogex.questions.choices import (
    Choices,
    as_texts,
    check_count,
    from_named,
    read_choices,
    split_cell,
    split_inline,
    strip_labels,
)
from cogex.questions.layouts import Layout, find_layout
from cogex.questions.names import split_word
from cogex.questions.phrases import listed, shown
from cogex.questions.records import BadRowError, Record, Tally, check_size
from cogex.schemas.reading import ReadOptions, Role

_HEADING = re.compile(r"^(Question|问题)\s*[:：]\s*")


@dataclass(slots=True)
class Draft:
    """`answer` is as the file spells it; `correct` is set once it is understood."""

    where: str
    number: int
    id: str
    split: str | None
    subject: str
    context: str
    question: str
    choices: list[str]
    labels: list[str] | None
    answer: str | list[str]
    correct: list[bool] | None


def make_draft(record: Record, number: int, options: ReadOptions, tally: Tally) -> Draft:
    """Read the file's `number`th record, or raise `BadRowError`."""
    values = record.values
    check_size(values)
    layout = find_layout(tuple(values), tuple(options.fields.items()))
    tally.unused.update(dict.fromkeys(layout.unused))
    tally.used.update(*layout.fields.values())

    def get(role: Role) -> str:
        keys = layout.fields.get(role, ())
        return "\n".join(filter(None, (text(values[key], f"the {role}") for key in keys)))

    question, context, answer = get("question"), get("context"), _answer(values, layout)
    if "statement" in layout.fields:
        if not get("statement").strip():
            raise BadRowError("the statement is empty")
        choices = Choices([get("statement")])
    elif "question" not in layout.fields:
        raise BadRowError(
            f"no field is the question, among {listed(list(values), 12)}; "
            "name it with --field question=NAME"
        )
    elif "wrong" in layout.fields:
        choices, answer = _right_and_wrong(values, layout, options, tally), ""
    elif "choices" in layout.fields:
        choices = _listed(values, layout, options, tally)
    elif inline := split_inline(question):
        question, choices = _HEADING.sub("", inline[0]), inline[1]
    else:
        raise BadRowError(
            f"found no choices, in the question or among the fields {listed(list(values), 12)}; "
            "name them with --field choices=NAME, or a true-or-false text with "
            "--field statement=NAME"
        )

    # cogex's own record is taken to the letter, so that printing and reading change nothing.
    own = {"id", "split", "question", "choices", "correct"} <= values.keys() and (
        values["correct"] is None or isinstance(unpack_cell(values["correct"]), list)
    )
    single = len(choices.texts) == 1 and (
        own
        or "statement" in layout.fields
        or (isinstance(values.get("choices"), list) and (not question or isinstance(answer, list)))
    )
    _drop_empty(choices, answer)
    if single and choices.texts:
        choices.flags, answer = _statement_label(answer) or choices.flags, ""
    elif len(choices.texts) < 2:
        raise BadRowError(
            f"a question needs two choices or more, and this has {shown(choices.texts)}; "
            "if they share a cell, say what is between them with --choice-separator"
        )
    elif not question.strip() and not context.strip() and not own:
        raise BadRowError("the question is empty")
    elif not own and not options.keep_labels and strip_labels(choices):
        tally.notes['Labels such as "A." were cut from the choices; --keep-labels keeps them'] += 1
    if not answer and not single and choices.flags and not any(choices.flags):
        raise BadRowError("no choice is marked correct")
    split = split_word(named := get("split").strip())
    if named and not split:
        raise BadRowError(
            f"the split {shown(named)} is not train, validation or test; `--field split=` "
            "ignores that field"
        )
    return Draft(
        where=record.where,
        number=number,
        id=get("id") if get("id").strip() else "",
        split=split,
        subject=get("subject"),
        context=context,
        question=question,
        choices=choices.texts,
        labels=choices.labels,
        answer=answer,
        correct=None if answer else choices.flags,
    )


def _answer(values: dict[str, Any], layout: Layout) -> str | list[str]:
    if not (keys := layout.fields.get("answer")):
        return ""
    value = values[keys[0]] if len(keys) == 1 else [values[key] for key in keys]
    if isinstance(value, list):
        return [item for item in (text(item, "the answer") for item in value) if item.strip()]
    return answer if (answer := text(value, "the answer")).strip() else ""


def _listed(values: dict[str, Any], layout: Layout, options: ReadOptions, tally: Tally) -> Choices:
    keys = layout.fields["choices"]
    if len(keys) > 1:
        return from_named({key: values[key] for key in keys})
    choices = read_choices(values[keys[0]], options.choice_separator, tally)
    if choices.labels and "answer" in layout.fields:
        choices.flags = None  # Then the labels 0 and 1 of two choices are only their names.
    return choices


def _right_and_wrong(
    values: dict[str, Any], layout: Layout, options: ReadOptions, tally: Tally
) -> Choices:
    """The right answers, then the wrong ones. A field with a plural name may hold several."""

    def gather(role: Role) -> list[str]:
        keys, found = layout.fields.get(role, ()), []
        for key in keys:
            several = plain(key).endswith("s") or (role == "wrong" and options.choice_separator)
            value = unpack_cell(values[key]) if several else values[key]
            if several and isinstance(value, str):
                value = split_cell(text(value, "a choice"), options.choice_separator, tally)
            found += as_texts(value if isinstance(value, list) else [value])
        return [choice for choice in found if choice.strip()]

    right, wrong = gather("answer"), gather("wrong")
    if not right or not wrong:
        raise BadRowError(f"there is no {'wrong' if right else 'right'} answer")
    return Choices(right + wrong, flags=[True] * len(right) + [False] * len(wrong))


def _drop_empty(choices: Choices, answer: str | list[str]) -> None:
    """Drop the padding after the last choice, and empty choices that are flagged as wrong."""
    check_count(len(choices.texts))
    for i in reversed(range(len(choices.texts))):
        if not choices.texts[i].strip():
            if choices.flags[i] if choices.flags and not answer else i < len(choices.texts) - 1:
                raise BadRowError(f"choice {i + 1} is empty")
            for column in (choices.texts, choices.labels, choices.flags):
                if column:
                    del column[i]


def _statement_label(answer: str | list[str]) -> list[bool] | None:
    if not answer:
        return None
    flags = unpack_cell(answer)
    flag = truth(flags[0] if isinstance(flags, list) and len(flags) == 1 else flags)
    if flag is None:
        raise BadRowError(f"a statement's label is true or false (or 1 or 0), not {shown(answer)}")
    return [flag]
