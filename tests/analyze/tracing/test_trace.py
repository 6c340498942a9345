"""The trace, on stores in which each step's answer and activations are planted."""

import numpy as np
import planted
import pytest
from planted_replies import plant_run
from planted_traces import NAME, right_answers, signal_store, traced_store
from scipy import stats

import cogex
from cogex.schemas.errors import SettingsError, StoreError

RIGHT, FINAL = {"target": "right answer"}, {"target": "final answer"}


def trace(store, **options):
    return cogex.trace(store, **options)[NAME].to_dataset()


@pytest.fixture(scope="module")
def four_replies(tmp_path_factory):
    """A is always right. The last reply says A, though its forced answers never do."""
    data = planted.questions(train=0, test=4, right=0)
    held = [[0, 0, 0], [1, 1, 0, 2, 0], [0, 3], [1, 1, 1]]
    tokens = [[5, 10], [10, 20, 90, 100], [40], [25, 50]]
    path = tmp_path_factory.mktemp("four") / "store"
    return trace(traced_store(path, data, held, final=[0, 0, 3, 0], tokens=tokens), method="none")


def test_a_reply_that_has_ended_stays_at_its_last_step(four_replies):
    assert four_replies["accuracy_by_step"].values.tolist() == [0.5, 0.25, 0.5, 0.25, 0.5]
    assert four_replies["agreement_by_step"].values.tolist() == [0.25, 0.5, 0.75, 0.5, 0.75]
    assert four_replies["ended_by_step"].values.tolist() == [0, 0.25, 0.75, 0.75, 1]
    wilson = stats.binomtest(1, 4).proportion_ci(method="wilson")
    np.testing.assert_allclose(four_replies["accuracy_by_step_interval"][1], wilson)


def test_a_fraction_counts_tokens_and_never_looks_ahead(four_replies):
    accuracy = four_replies["accuracy_by_fraction"].values
    assert accuracy.tolist() == [0.5, 0.5, *[0.75] * 7, 0.5, 0.5]
    assert four_replies["tokens_by_fraction"].sel(fraction=0.5) == (5 + 20 + 0 + 25) / 4


def test_settling_and_flips(four_replies):
    assert four_replies["settle_step"].values.tolist() == [0, 4, 1, 2]
    assert four_replies["changes"].values.tolist() == [0, 3, 1, 0]
    assert four_replies["tokens_after_settling"] == 10 / 200
    assert (four_replies["turned_right"], four_replies["turned_wrong"]) == (0.5, 0.25)
    assert (four_replies["gain"], four_replies["gain_verdict"]) == (0.25, "too few")
    assert "".join(four_replies["step_answer"].values) == "AAABBACAADBBB"


def test_the_typical_reply_is_described(four_replies):
    assert (four_replies["median_steps"], four_replies["median_tokens"]) == (2, 45)
    assert four_replies["commonest_first_share"] == 0.5
    assert four_replies["unreadable"] == 0


def test_replies_that_state_no_answer_are_counted(tmp_path):
    data = planted.questions(train=0, test=4)
    store = traced_store(tmp_path / "store", data, [[2, 0], [2, 0], [2, 1], [0, 1]], silent=["q0"])
    result = cogex.trace(store, method="none")
    assert result[NAME]["readable"].values.tolist() == [False, True, True, True]
    printed = " ".join(repr(cogex.show(result)).split())
    assert "start with is C (75%). 25% end without a readable answer" in printed


@pytest.mark.parametrize("appears_at", [1, 4])
def test_a_signal_that_appears_at_a_step_is_found_there(tmp_path, appears_at):
    tree = cogex.trace(signal_store(tmp_path / "store", appears_at))
    result = tree[NAME].to_dataset()
    right = result.sel(RIGHT)
    assert right["signal_from"] == right["beats_words_from"] == appears_at
    assert right["has_signal_by_step"].values.tolist() == [k >= appears_at for k in range(6)]
    assert right["has_signal_by_fraction"].idxmax() == appears_at / 5
    assert right["selected_layer"] == 1
    assert right["probe_by_step"].sel(step=appears_at) > 0.9
    assert result["signal_from"].sel(FINAL).isnull()

    printed = " ".join(repr(cogex.show(tree)).split())
    accuracy = right["probe_by_step"].sel(step=appears_at).item()
    assert f"has a signal at {6 - appears_at} of 5 steps" in printed
    assert f"first at step {appears_at} ({accuracy:.0%} right), and beats the words" in printed


def test_noise_is_rejected_about_one_time_in_twenty_and_not_called_a_signal(tmp_path):
    """benchmarks/trace_error_rate.py measures the rates more closely."""
    store = signal_store(tmp_path / "store", appears_at=21, steps=20, train=30, test=40)
    result = trace(store, method="mean-diff").isel(step=slice(1, None))
    p_values = result["signal_p_value_by_step"].values.ravel()
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert stats.binomtest((p_values < 0.05).sum(), 40, 0.05).pvalue > 0.01
    assert not result["has_signal_by_step"].any()


def test_a_probe_does_not_beat_words_that_give_the_answer_away(tmp_path):
    def texts(right):
        return ["Well. ", "Hmm. ", "So. ", f"It is {planted.COLOURS[right]}. ", "Done."]

    right = trace(signal_store(tmp_path / "store", 2, texts=texts)).sel(RIGHT)
    assert (right["words_by_step"].values[4:] > 0.9).all()
    assert right["beats_words_by_step"].values.tolist() == [k in (2, 3) for k in range(6)]


def test_two_options_and_a_run_without_a_train_split(tmp_path):
    data = planted.questions(train=10, test=90, counts=(2,))
    said = np.random.default_rng(0).integers(2, size=90)
    hidden = np.random.default_rng(1).standard_normal((90, 2, 3, 8))
    hidden[:, 1, 1:, 0] += 8 * said[:, None]
    held = said[:, None].repeat(4, axis=1)
    result = trace(traced_store(tmp_path / "s", data, held, hidden=list(hidden), split="test"))
    assert result.attrs["held_out"] < result.attrs["scored"] == 90
    assert result["signal_from"].sel(FINAL) == 2
    assert result["signal_from"].sel(RIGHT).isnull()


def test_the_rule_for_stopping_is_chosen_on_other_questions(tmp_path):
    """At step 1 the model is sure. It is right there in train, and wrong in half of test."""
    data = planted.questions(train=30, test=30)
    right = right_answers(data)
    at_first_step = np.where(np.arange(60) < 45, right, (right + 1) % 4)
    held = np.column_stack([(right + 2) % 4, at_first_step, right, right, right])
    sure = [[1.3, 2.9, 9, 9, 9]] * 60  # Probabilities of 0.55, 0.86 and 0.9996.
    result = trace(traced_store(tmp_path / "store", data, held, sure=sure), method="none")
    assert result["exit_threshold"] == 0.6
    assert (result["exit_accuracy"], result["exit_saved"]) == (0.5, 0.75)
    assert (result["exit_change"], result["exit_change_verdict"]) == (-0.5, "falls")
    by_threshold = result.sel(threshold=[0.5, 0.8, 0.9])
    assert by_threshold["accuracy_by_threshold"].values.tolist() == [0, 0.5, 1]
    assert by_threshold["saved_by_threshold"].values.tolist() == [1, 0.75, 0.5]


def test_no_rule_is_chosen_if_each_loses_accuracy(tmp_path):
    data = planted.questions(train=10, test=10, right=0)
    store = traced_store(tmp_path / "store", data, [[1, 1, 0]] * 20, sure=[[20] * 3] * 20)
    result = cogex.trace(store)
    assert result[NAME]["exit_threshold"].isnull()
    assert (result[NAME]["exit_accuracy"], result[NAME]["exit_saved"]) == (1, 0)
    assert [note.kind for note in result.attrs["notes"]] == ["target-constant"] * 2


def test_long_replies_get_fewer_points_than_steps(tmp_path):
    data = planted.questions(train=0, test=1)
    result = cogex.trace(traced_store(tmp_path / "store", data, [[0] * 101]))
    assert result[NAME]["step"].values.tolist() == [*range(21), 25, 31, 39, 49, 61, 76, 95, 100]
    assert [note.kind for note in result.attrs["notes"]] == ["too-few-to-fit"]


def test_a_reply_whose_label_is_no_token_is_left_out_and_counted(tmp_path):
    data = planted.questions(train=0, test=3)
    sure = [[1, 1], [1, np.nan], [1, 1]]
    result = cogex.trace(traced_store(tmp_path / "s", data, [[0, 0]] * 3, sure=sure), method="none")
    assert result[NAME]["reply"].values.tolist() == ["q0", "q2"]
    assert "1 of the 3" in result.attrs["notes"][0]


def test_a_store_without_steps_names_the_command(tmp_path):
    data = planted.questions()
    with pytest.raises(StoreError, match="cogex answer"):
        cogex.trace(planted.store(tmp_path / "silent", data))
    store = plant_run(tmp_path / "store", data, lambda *_: "Option 1")
    with pytest.raises(StoreError, match=r"--pooling steps.*zero-shot"):
        cogex.trace(store)


def test_names_and_methods_are_checked(tmp_path):
    store = traced_store(tmp_path / "store", planted.questions(train=0, test=2), [[0, 0]] * 2)
    for options in ({"dataset": "quiz"}, {"dataset": NAME}, {"run": "zero-shot"}):
        assert list(cogex.trace(store, **options).children) == [NAME]
    with pytest.raises(StoreError, match="magic"):
        cogex.trace(store, run=["zero-shot", "magic"])
    with pytest.raises(SettingsError, match="logistic"):
        cogex.trace(store, method="pca")
