import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection, PathCollection, QuadMesh
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose

import cogex
from cogex.report.registry import declared


def _values(axes):
    """Every coordinate and cell of the marks in one panel."""
    for line in axes.lines:
        yield line.get_xydata()
    for patch in axes.containers:
        yield getattr(patch, "datavalues", [])
    for marks in axes.collections:
        if isinstance(marks, QuadMesh):
            yield marks.get_array().filled(np.nan)
        elif isinstance(marks, PathCollection):
            yield marks.get_offsets()
        elif isinstance(marks, LineCollection):
            yield from marks.get_segments()
        elif not isinstance(marks, ContourSet):  # A contour is traced between its field's values.
            yield from (path.vertices for path in marks.get_paths())


def drawn_numbers(figure):
    """Without whole numbers and halves, which are places along an axis of names or layers."""
    values = np.concatenate([np.ravel(v) for axes in figure.axes for v in _values(axes)] + [[]])
    values = values[np.isfinite(values)]
    return values[2 * values != np.round(2 * values)]


def held_numbers(frames):
    tables = (frame.select_dtypes("number").to_numpy(float).ravel() for frame in frames.values())
    return np.concatenate(list(tables))


def assert_held(drawn, held):
    assert drawn.size
    assert not [x for x in drawn if not np.isclose(held, x, rtol=1e-6, atol=1e-9).any()]


@pytest.mark.parametrize(
    "kind", ["probe", "gap", "umap", "lens", "redundancy", "damage", "compare"]
)
def test_the_frames_hold_every_number_that_a_figure_draws(kind, results):
    frames = cogex.to_frames(results[kind])
    held = held_numbers(frames)
    if kind == "damage":  # The interval of the change is drawn around the whole model's accuracy.
        trials = frames["trial"]
        ends = trials[["change_adjusted_interval_low", "change_adjusted_interval_high"]]
        held = np.append(held, ends.add(trials["whole_accuracy"], axis=0))
    # The other figures of `probe` need a probe of replies, which this result is not.
    for name in ["layers"] if kind == "probe" else declared()[kind].figures:
        figure = cogex.plot(results[kind], figure=name)
        if name == "ladder":  # Its y is a row's place.
            held = np.append(held, figure.axes[0].get_yticks())
        if kind == "compare":  # Its x is a checkpoint's place, shifted so that bars stand apart.
            places = [line.get_xdata() for axes in figure.axes for line in axes.lines]
            held = np.concatenate([held, *places])
        assert_held(drawn_numbers(figure), held)


def test_rows_are_labelled_and_intervals_are_two_columns(results):
    frames, result = cogex.to_frames(results["probe"]), results["probe"]["toy"]
    assert set(frames) >= {"summary", "probe", "layer", "layer_probe", "probe_question"}
    curves = frames["layer_probe"]
    assert list(curves)[:3] == ["dataset", "layer", "probe"]
    table = curves.pivot(index="probe", columns="layer", values="by_layer")
    assert_allclose(table.loc[["pca", "mean-diff"]], result["by_layer"])
    assert_allclose(frames["probe"][["interval_low", "interval_high"]], result["interval"])
    (summary,) = frames["summary"].to_dict("records")
    assert (summary["dataset"], summary["scored"], summary["chance"]) == ("toy", 40, 0.25)


def test_checkpoints_keep_their_tokens_and_several_results_their_names(results):
    rows = cogex.to_frames(results["compare"])["checkpoint_probe"]
    assert rows[["checkpoint", "tokens"]].values.tolist() == [["early", 1e9], ["late", 3e9]]
    one = cogex.to_frames(results["redundancy"])["layer"]
    both = cogex.to_frames({"a": results["redundancy"], "b": results["redundancy"]})["layer"]
    assert both.pop("store").tolist() == ["a"] * 4 + ["b"] * 4
    pd.testing.assert_frame_equal(both[:4], one)
    pd.testing.assert_frame_equal(cogex.to_frames(results["redundancy"]["toy"])["layer"], one)
    shapes = cogex.to_frames(cogex.plateaus([results["redundancy"]]))["checkpoint_dataset_probe"]
    assert shapes["shape"].tolist() == results["redundancy"]["toy"]["shape"].values.tolist()


def test_a_store_is_refused_before_it_is_read(stores):
    for store in (stores[0], cogex.open_store(stores[0])):
        with pytest.raises(cogex.CogexError, match="use `load_layer`"):
            cogex.to_frames(store)
