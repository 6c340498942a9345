"""Read a dataset of questions."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from cogex.questions import sampling
from cogex.schemas.errors import QuestionsError, SettingsError
from cogex.schemas.questions import Question, QuestionSet
from cogex.schemas.reading import ReadOptions

Source = str | os.PathLike[str]


def read_questions(
    data: Source | None = None,
    *,
    train: Source | None = None,
    validation: Source | None = None,
    test: Source | None = None,
    name: str | None = None,
    limit: int | Mapping[str, int] | None = None,
    seed: int = 0,
    subjects: Sequence[str] = (),
    shuffle_choices: bool = False,
    catalogs: Sequence[Source] = (),
    options: ReadOptions | None = None,
) -> QuestionSet:
    """Read JSON Lines files of cogex's records or AI2's."""
    sampling.check_limit(limit)
    given = {None: data, "train": train, "validation": validation, "test": test}
    paths = {split: Path(path) for split, path in given.items() if path is not None}
    if not paths:
        raise SettingsError("No questions were given: pass DATA, or --train and --test.")
    questions, named = [], False
    for split, path in paths.items():
        try:
            for line in path.read_bytes().splitlines():
                row = json.loads(line)
                if isinstance(row["question"], dict):
                    choices, key = row["question"]["choices"], row.get("answerKey")
                    row = {
                        "id": row["id"],
                        "question": row["question"]["stem"],
                        "choices": [c["text"] for c in choices],
                        "correct": [c["label"] == key for c in choices] if key else None,
                    }
                named = named or bool(split or row.get("split"))
                questions.append(Question(**row | {"split": split or row.get("split", "test")}))
        except (OSError, ValueError, KeyError) as error:
            raise QuestionsError(f"Cannot read {path}: {error}") from error
    if not named:
        questions = sampling.split_at_random(questions, seed)
    if limit is not None:
        questions = sampling.sample(questions, limit, seed)
    if shuffle_choices:
        questions = [sampling.shuffle_choices(q, seed) for q in questions]
    return QuestionSet(name or next(iter(paths.values())).stem, tuple(questions))
