"""Tokenise a job's prompts, and go through them all once before any model work."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from cogex.extract.packing import Tokens, shared_length
from cogex.schemas.errors import QuestionsError
from cogex.schemas.questions import Question, QuestionSet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: Tokens
    #: The tokens whose states or logits are read, counted from the end.
    read: range = range(-1, 0)


@dataclass(frozen=True)
class Survey:
    fingerprint: str
    prompts: int
    tokens: int
    longest: int
    highest_id: int
    shortened: int
    #: The opening that all prompts share, short of any token that is read.
    trunk: Tokens


class Encoder:
    """Gives each question its prompts, of at most `room` tokens. Only a passage is ever cut."""

    def __init__(
        self, prompts: Callable[[Question], list[Prompt]], room: int | None, shorten: bool
    ) -> None:
        self._prompts = prompts
        self._room = room
        self._shorten = shorten

    def encode(self, questions: Sequence[Question]) -> Iterator[tuple[int, int, Prompt]]:
        """Each prompt, after the number of its question and its own number there."""
        for row, question in enumerate(questions):
            for variant, prompt in enumerate(self._fitted(question)[0]):
                yield row, variant, prompt

    def survey(self, data: QuestionSet) -> Survey:
        content = xxhash.xxh3_64()
        count = tokens = longest = highest = shortened = 0
        trunk: Tokens | None = None
        too_long = []
        for question in data.questions:
            prompts, cut = self._fitted(question)
            shortened += cut
            if not self._fit(prompts):
                too_long.append(question.id)
            for prompt in prompts:
                ids = prompt.tokens
                if len(ids) < -prompt.read.start:
                    raise QuestionsError(f"Question {question.id} of {data.name} has no tokens.")
                content.update(np.array([len(ids), *ids], "<i4").tobytes())
                count, tokens = count + 1, tokens + len(ids)
                longest, highest = max(longest, len(ids)), max(highest, *ids)
                unread = ids[: prompt.read.start]
                trunk = unread if trunk is None else trunk[: shared_length(trunk, unread)]
        if too_long:
            more = f" and {len(too_long) - 5} more" if len(too_long) > 5 else ""
            fix = "" if self._shorten else "pass --shorten to cut the ends off passages, or "
            raise QuestionsError(
                f"In {data.name}, prompts have more than the {self._room} tokens that the model "
                f"has room for: {', '.join(too_long[:5])}{more}. To go on, {fix}remove those "
                "questions."
            )
        if shortened:
            log.warning(f"{data.name}: the passages of {shortened} questions were cut to fit.")
        return Survey(content.hexdigest(), count, tokens, longest, highest, shortened, trunk or [])

    def _fit(self, prompts: list[Prompt]) -> bool:
        return self._room is None or all(len(prompt.tokens) <= self._room for prompt in prompts)

    def _fitted(self, question: Question) -> tuple[list[Prompt], bool]:
        """A question's prompts, and whether its passage was cut, alike for all of them."""
        prompts = self._prompts(question)
        if not self._shorten or self._fit(prompts):
            return prompts, False
        low, high = 0, len(question.context)
        while low < high:
            middle = (low + high) // 2
            cut = self._prompts(question.model_copy(update={"context": question.context[:middle]}))
            if self._fit(cut):
                prompts, low = cut, middle + 1
            else:
                high = middle
        return prompts, True
