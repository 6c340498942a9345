"""The question record, and a named set of them."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


class Question(BaseModel):
    """One question. A labelled statement has one choice, which holds the statement.

    `correct` has one flag per choice, or is None where the answer is unknown.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str = Field(min_length=1)
    split: Split
    context: str = ""
    question: str
    choices: tuple[str, ...] = Field(min_length=1)
    correct: tuple[bool, ...] | None
    subject: str = ""

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.correct is None:
            return self
        if len(self.correct) != len(self.choices):
            raise ValueError(
                f"`correct` has {len(self.correct)} flags for {len(self.choices)} choices"
            )
        if len(self.choices) > 1 and not any(self.correct):
            raise ValueError("no choice is marked correct; use null where the answer is unknown")
        return self


@dataclass(frozen=True)
class QuestionSet:
    """The questions of one dataset, in input order."""

    name: str
    questions: tuple[Question, ...]
