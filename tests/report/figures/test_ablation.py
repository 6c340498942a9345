from numpy.testing import assert_allclose

import cogex


def test_each_trial_stands_beside_the_whole_model(draw):
    result, (accuracy, divergence, logits, gradients) = draw("damage")
    assert accuracy.title == "toy, each: accuracy"
    assert accuracy.labels == ("transformer blocks skipped", "accuracy (40 questions)")
    assert [tick.get_text() for tick in accuracy.axes.get_xticklabels()] == ["1", "2", "3"]
    assert_allclose(accuracy.y["skipped; 95% interval\nof the change"], [0.25, 0.5, 0.7])
    assert_allclose(accuracy.y["whole model"], 0.75)
    assert_allclose(accuracy.bars()[..., 1], 0.75 + result["change_adjusted_interval"])
    assert_allclose(*divergence.y.values(), [4, 0.5, 0.0625])
    assert divergence.axes.get_yscale() == "log"
    assert_allclose(logits.y["skipped"], result["option_logit"])
    assert_allclose(logits.y["whole model"], result["whole_option_logit"][0].item())
    assert_allclose([*gradients.x.values(), *gradients.y.values()], [[1, 2, 3], [0.25, 0.5, 0.75]])


def test_every_table_of_a_trial_prints_the_interval_that_its_figure_draws(results):
    result = results["damage"]["toy"]
    low, high = result["change_adjusted_interval"].values[0]
    assert low < result["change_interval"].values[0, 0] - 0.01
    for kind in ("damage", "redundancy"):
        assert f"{low:+.2f} to {high:+.2f}" in str(cogex.show(results[kind]))
