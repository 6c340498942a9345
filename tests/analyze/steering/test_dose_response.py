"""The shares that `dose_response` gives for verdicts, from planted replies."""

import numpy as np
import planted
import pytest

import cogex
from cogex.schemas.errors import StoreError

DATA = planted.questions(train=4, test=4, counts=(2,), right=0)


def _tree(tmp_path):
    store = planted.store(tmp_path, DATA)
    said = {
        "verdict": [["correct", "wrong"]] * 2 + [["wrong", "wrong"]] * 2,
        "fitted": [["correct", "wrong"]] * 3 + [["Well,", "correct"]],
        "random-1": [["wrong", "wrong"]] * 4,
        "random-2": [["correct", "wrong"]] + [["wrong", "wrong"]] * 3,
    }
    for name, replies in said.items():
        planted.answers(store, DATA, replies, "verdict", name)
    tree = cogex.open_store(store)
    for random, name in enumerate(list(said)[1:]):
        how = {"sweep": "a", "source": "planted", "unsteered": "verdict", "layers": [1]}
        how |= {"action": "project-out", "strength": None, "random": random, "selecting": False}
        run = tree[f"toy/answers/{name}"].to_dataset(inherit=False)
        tree[f"toy/steering/{name}"] = run.assign_attrs(steering=how)
    return tree


def test_verdicts_are_counted_one_by_one_and_accuracy_by_question(tmp_path):
    result = cogex.dose_response(_tree(tmp_path))["toy"]
    assert result["run"].values.tolist() == ["verdict", "fitted"]
    assert result["accuracy"].values.tolist() == [0.5, 0.75]
    assert result["called_correct"].values.tolist() == [0.25, 0.5]
    assert result["unreadable"].values.tolist() == [0, 0.125]
    assert result["called_correct_change"].values[1] == 0.25
    assert result["accuracy_random"].values[1].tolist() == [0, 0.25]
    assert result["random_count"].values.tolist() == [0, 2]
    assert np.isnan(result["accuracy_change_interval"].values[0]).all()
    assert len(cogex.to_frames(cogex.dose_response(_tree(tmp_path)))["dose"]) == 2


def test_the_figure_draws_the_intervals_that_allow_for_the_strengths_tried(tmp_path):
    tree = _tree(tmp_path)
    fitted = tree["toy/steering/fitted"].to_dataset(inherit=False)
    for strength in (1, 2):
        how = fitted.attrs["steering"] | {"action": "add", "strength": strength}
        tree[f"toy/steering/added-{strength}"] = fitted.assign_attrs(steering=how)
    result = cogex.dose_response(tree)
    adjusted = result["toy"]["accuracy_change_adjusted_interval"].values[1]
    assert adjusted[0] < result["toy"]["accuracy_change_interval"].values[1, 0]

    accuracy = cogex.plot(result).axes[0]
    bars = [marks for marks in accuracy.collections if hasattr(marks, "get_segments")]
    np.testing.assert_allclose(bars[-1].get_segments()[-1][:, 1], 0.5 + adjusted)


def test_a_store_without_steered_runs_names_the_command(tmp_path):
    with pytest.raises(StoreError, match="cogex steer"):
        cogex.dose_response(planted.store(tmp_path, DATA))
