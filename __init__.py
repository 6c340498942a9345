"""Measure what a language model knows against what it says.

Each public name is imported on first use, so that a laptop without torch can use the analyses.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cogex.analyze.gap import gap as gap
    from cogex.analyze.knowledge import probe as probe
    from cogex.analyze.statistics import agreement_test as agreement_test
    from cogex.extract.answers import answer as answer
    from cogex.extract.checkpoint import Checkpoint as Checkpoint
    from cogex.extract.states import extract_states as extract_states
    from cogex.questions.catalog import load_catalog as load_catalog
    from cogex.questions.reading import read_questions as read_questions
    from cogex.questions.replies import parse_answer as parse_answer
    from cogex.report.figures import plot_layers as plot_layers
    from cogex.schemas.errors import CogexError as CogexError
    from cogex.schemas.questions import Question as Question
    from cogex.schemas.questions import QuestionSet as QuestionSet
    from cogex.schemas.reading import ReadOptions as ReadOptions
    from cogex.schemas.settings import Sampling as Sampling
    from cogex.store.reading import open_store as open_store
    from cogex.study.demo import demo as demo

_HOMES = {
    "Checkpoint": "extract.checkpoint",
    "CogexError": "schemas.errors",
    "Question": "schemas.questions",
    "QuestionSet": "schemas.questions",
    "ReadOptions": "schemas.reading",
    "Sampling": "schemas.settings",
    "agreement_test": "analyze.statistics",
    "answer": "extract.answers",
    "demo": "study.demo",
    "extract_states": "extract.states",
    "gap": "analyze.gap",
    "load_catalog": "questions.catalog",
    "open_store": "store.reading",
    "parse_answer": "questions.replies",
    "plot_layers": "report.figures",
    "probe": "analyze.knowledge",
    "read_questions": "questions.reading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'cogex' has no attribute {name!r}")
    return getattr(import_module(f"cogex.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
