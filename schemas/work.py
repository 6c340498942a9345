"""The model work that one checkpoint of a study needs."""

from dataclasses import dataclass

from cogex.schemas.layout import ABLATIONS, ANSWERS
from cogex.schemas.questions import QuestionSet
from cogex.schemas.settings import AnswerSettings, ExtractSettings


@dataclass(frozen=True)
class Work:
    """One table of a store: a dataset's states, or a run of answers or ablations."""

    data: QuestionSet
    states: ExtractSettings
    #: None for the states themselves.
    asking: AnswerSettings | None = None
    drops: tuple[str, ...] = ()
    gradients: bool = False

    @property
    def run(self) -> str | None:
        if self.asking and (self.drops or self.gradients):
            return self.asking.ablation_name(self.drops, self.gradients)
        return self.asking.run_name if self.asking else None

    @property
    def kind(self) -> str:
        return ABLATIONS if self.drops or self.gradients else ANSWERS if self.asking else "states"

    @property
    def group(self) -> str:
        return f"{self.data.name}/{self.kind}/{self.run}" if self.run else self.data.name
