"""The demo's bundled questions can be answered only by knowing the facts."""

import re
from collections import Counter
from importlib.resources import files
from statistics import fmean

import pytest

from cogex.schemas.questions import Question

LINES = files("cogex.study").joinpath("demo_questions.jsonl").read_text("utf-8").splitlines()
QUESTIONS = [Question.model_validate_json(line) for line in LINES]
TRAIN = [q for q in QUESTIONS if q.split == "train"]
TEST = [q for q in QUESTIONS if q.split == "test"]
CHANCE = 0.25

each_split = pytest.mark.parametrize("split", [TRAIN, TEST], ids=["train", "test"])


def answer(question):
    return question.choices[question.correct.index(True)]


def words(text):
    return set(re.findall(r"\w+", text.lower()))


def accuracy(questions, score):
    """The accuracy of picking the top `score(position, choice)`; a tie among k scores 1/k."""
    credits = []
    for q in questions:
        scores = [score(position, choice) for position, choice in enumerate(q.choices)]
        credits.append(fmean(c for c, s in zip(q.correct, scores, strict=True) if s == max(scores)))
    return fmean(credits)


def test_sizes():
    assert Counter(q.split for q in QUESTIONS) == {"train": 160, "test": 152}


def test_no_id_or_question_is_repeated():
    assert len({q.id for q in QUESTIONS}) == len(QUESTIONS)
    assert len({q.question.lower() for q in QUESTIONS}) == len(QUESTIONS)


def test_one_right_answer_among_four_distinct_choices():
    for q in QUESTIONS:
        assert len(q.choices) == len({choice.lower() for choice in q.choices}) == 4, q.id
        assert sum(q.correct) == 1, q.id


def test_every_subject_is_in_both_splits():
    assert all(q.subject for q in QUESTIONS)
    assert {q.subject for q in TRAIN} == {q.subject for q in TEST}


def test_no_question_holds_its_answer():
    assert [q.id for q in QUESTIONS if words(answer(q)) <= words(q.question)] == []


def test_no_test_question_is_the_inverse_of_a_training_one():
    """Inverses hold each other's answers: the opposite of hot, and the opposite of cold."""
    inverses = [
        (a.question, b.question)
        for a in TRAIN
        for b in TEST
        if words(answer(a)) <= words(b.question) and words(answer(b)) <= words(a.question)
    ]
    assert inverses == []


@each_split
def test_answer_positions_are_balanced(split):
    positions = Counter(q.correct.index(True) for q in split)
    assert positions == dict.fromkeys(range(4), len(split) // 4)


@each_split
def test_each_four_in_a_row_share_their_choices_and_each_choice_is_right_once(split):
    for start in range(0, len(split), 4):
        group = split[start : start + 4]
        assert {frozenset(q.choices) for q in group} == {frozenset(map(answer, group))}
        assert {q.correct.index(True) for q in group} == {0, 1, 2, 3}
        assert len({(at, choice) for q in group for at, choice in enumerate(q.choices)}) == 16


@each_split
def test_the_longest_or_shortest_choice_scores_chance(split):
    assert accuracy(split, lambda _, choice: len(choice)) == pytest.approx(CHANCE)
    assert accuracy(split, lambda _, choice: -len(choice)) == pytest.approx(CHANCE)


@each_split
def test_a_guesser_that_learns_from_the_training_choices_scores_chance(split):
    right = Counter(map(answer, TRAIN))
    shown = Counter(choice for q in TRAIN for choice in q.choices)
    assert accuracy(split, lambda _, choice: right[choice]) == pytest.approx(CHANCE)
    assert accuracy(split, lambda _, choice: shown[choice]) == pytest.approx(CHANCE)


def test_a_guesser_that_learns_choices_with_their_positions_scores_about_chance():
    right = Counter((q.correct.index(True), answer(q)) for q in TRAIN)
    score = accuracy(TEST, lambda position, choice: right[position, choice])
    assert score == pytest.approx(CHANCE, abs=0.05)
