"""Seeded splits, samples and shuffles.

All are ranked by a hash of the seed and the question's text, so they depend neither on a random
number generator's version nor on a file's name, format or order.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from hashlib import blake2b

from cogex.questions.cells import fold
from cogex.schemas.errors import QuestionsError, SettingsError
from cogex.schemas.questions import SPLITS, Question

log = logging.getLogger(__name__)

TEST_SHARE = 0.5


def _rank(seed: int, *texts: str) -> bytes:
    return blake2b("\0".join((str(seed), *texts)).encode(), digest_size=8).digest()


def wording(question: Question) -> str:
    """What two copies of a question share, whatever their case, spacing and order of choices."""
    choices = sorted(map(fold, question.choices))
    return "\0".join([passage(question), fold(question.question), *choices])


def passage(question: Question) -> str:
    """The question's passage, whatever its case and spacing."""
    return fold(question.context)


def split_at_random(questions: Sequence[Question], seed: int) -> list[Question]:
    """Divide into train and test. A passage's questions stay together, as do copies."""
    stems = [fold(q.question) for q in questions]
    # A text that many questions share, such as "Which is true?", does not make them copies.
    common = {s for s, n in Counter(stems).items() if not s or n > max(2, len(stems) / 20)}
    keys = [
        _rank(seed, "split", passage(q) or (wording(q) if stem in common else stem))
        for q, stem in zip(questions, stems, strict=True)
    ]
    sizes = Counter(keys)
    test, size = set(), 0
    for key in sorted(sizes)[: max(1, len(sizes) - 1)]:
        if size >= TEST_SHARE * len(questions):
            break
        test.add(key)
        size += sizes[key]
    log.info(
        f"The data names no splits, so seed {seed} made them: "
        f"{len(questions) - size} train and {size} test questions."
    )
    return [
        q.model_copy(update={"split": "test" if key in test else "train"})
        for q, key in zip(questions, keys, strict=True)
    ]


def check_limit(limit: int | Mapping[str, int] | None) -> None:
    """Refuse a limit that cannot work, before any file is read."""
    if limit is None:
        return
    counts = dict(limit) if isinstance(limit, Mapping) else {"train": limit}
    if unknown := [split for split in counts if split not in SPLITS]:
        raise SettingsError(f"--limit names {unknown[0]!r}; the splits are {', '.join(SPLITS)}.")
    if not all(isinstance(n, int) and n >= 0 for n in counts.values()) or not any(counts.values()):
        raise SettingsError("--limit takes whole numbers, and must keep at least one question.")


def sample(
    questions: Sequence[Question], limit: int | Mapping[str, int], seed: int
) -> list[Question]:
    """Keep `limit` questions of each split, in input order.

    Subjects take turns, so each gets an equal share while it lasts. A larger limit keeps all
    that a smaller one does.
    """
    sizes: Counter[str] = Counter(q.split for q in questions)
    counts = dict(limit) if isinstance(limit, Mapping) else dict.fromkeys(sizes, limit)
    for split, count in counts.items():
        if count and not sizes[split]:
            raise QuestionsError(
                f"--limit asks for {split} questions, but the data has only {', '.join(sizes)}."
            )
        if count > sizes[split] and isinstance(limit, Mapping):
            log.info(f"--limit asks for {count} {split} questions; there are {sizes[split]}.")
    if dropped := [split for split in sizes if split not in counts]:
        log.info(f"--limit does not name {' or '.join(dropped)}, so those questions are left out.")

    turns: Counter[tuple[str, str]] = Counter()
    queues: defaultdict[str, list[tuple[int, bytes, int]]] = defaultdict(list)
    for rank, i in sorted((_rank(seed, "limit", wording(q)), i) for i, q in enumerate(questions)):
        group = questions[i].split, questions[i].subject
        turns[group] += 1
        queues[group[0]].append((turns[group], rank, i))
    kept = [i for split, count in counts.items() for *_, i in sorted(queues[split])[:count]]
    return [questions[i] for i in sorted(kept)]


def shuffle_choices(question: Question, seed: int) -> Question:
    """The question with its choices in a seeded order."""
    text, choices, correct = wording(question), question.choices, question.correct
    order = sorted(range(len(choices)), key=lambda i: _rank(seed, "shuffle", text, choices[i]))
    return question.model_copy(
        update={
            "choices": tuple(choices[i] for i in order),
            "correct": correct and tuple(correct[i] for i in order),
        }
    )
