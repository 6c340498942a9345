"""Choose the solved examples that a few-shot prompt shows."""

from cogex.questions.roles import labelled_splits, resolve_roles
from cogex.questions.sampling import sample, shuffle_choices, wording
from cogex.schemas.errors import QuestionsError
from cogex.schemas.questions import Question, QuestionSet


class Examples:
    """A seeded few of the train split, or without one, of the questions that probes are fitted on.

    All questions get the same ones, so that their prompts open alike, except that no question is
    shown itself or a copy of itself.
    """

    def __init__(self, data: QuestionSet, shots: int, seed: int) -> None:
        rows = labelled_splits(data)["train"]
        if not rows or len(rows) == sum(bool(q.correct) for q in data.questions):
            rows = resolve_roles(data).fit
        pool = list({wording(data.questions[i]): data.questions[i] for i in rows}.values())
        chosen = sample(pool, shots, seed)
        spare = [question for question in sample(pool, shots + 1, seed) if question not in chosen]
        self.pool = chosen + spare
        # Where the answer is always listed in one place, examples would teach that place.
        if len(pool) > 8 and len({(q.correct or ()).index(True) for q in pool}) == 1:
            self.pool = [shuffle_choices(question, seed) for question in self.pool]
        self._shots = shots
        self._name = data.name

    def __call__(self, question: Question) -> list[Question]:
        others = [example for example in self.pool if wording(example) != wording(question)]
        if len(others) < self._shots:
            raise QuestionsError(
                f"{self._name} has only {len(others)} labelled train questions to show with "
                f"question {question.id}. Lower --shots, or keep more of the train split."
            )
        return others[: self._shots]
