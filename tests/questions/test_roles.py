import planted
import pytest

from cogex import QuestionSet
from cogex.questions.roles import resolve_roles
from cogex.schemas.errors import QuestionsError


def splits(data, roles):
    """The splits that each role draws on. No two roles may share a question."""
    everything = roles.fit + roles.select + roles.score
    assert len(set(everything)) == len(everything)
    return [{data.questions[i].split for i in r} for r in (roles.fit, roles.select, roles.score)]


def changed(data, rows, **update):
    questions = (
        q.model_copy(update=update) if i in rows else q for i, q in enumerate(data.questions)
    )
    return QuestionSet(data.name, tuple(questions))


def test_each_split_has_its_role():
    data = planted.questions(train=8, validation=4, test=4)
    assert splits(data, resolve_roles(data)) == [{"train"}, {"validation"}, {"test"}]


def test_scored_validation_is_not_selected_on():
    data = planted.questions(train=8, validation=4, test=4)
    unlabelled = changed(data, range(12, 16), correct=None)
    for roles in (resolve_roles(data, "validation"), resolve_roles(unlabelled)):
        assert splits(data, roles) == [{"train"}, set(), {"validation"}]
        assert "cross-validation" in roles.description
    with pytest.raises(QuestionsError, match="no labelled test"):
        resolve_roles(unlabelled, "test")


@pytest.mark.parametrize(("train", "test"), [(0, 200), (5, 200), (200, 0)])
def test_without_a_real_train_split_one_is_made_by_passage(train, test):
    data = planted.questions(train=train, test=test, passages=5)
    roles = resolve_roles(data)
    assert (len(roles.fit), len(roles.score)) == (train + test - 100, 100)
    fit, score = ({data.questions[i].context for i in r} for r in (roles.fit, roles.score))
    assert not fit & score
    assert "seeded" in roles.description


def test_a_scored_question_is_never_fitted_on_and_that_is_said():
    data = planted.questions(train=8, test=4)
    twin = data.questions[9]
    roles = resolve_roles(
        changed(data, [2], question=twin.question.upper(), choices=twin.choices[::-1])
    )
    assert (roles.fit, roles.score) == ([0, 1, 3, 4, 5, 6, 7], [8, 9, 10, 11])
    assert "1 left out" in roles.description


def test_too_few_questions_are_refused():
    with pytest.raises(QuestionsError, match="too few"):
        resolve_roles(planted.questions(train=1, test=1))
