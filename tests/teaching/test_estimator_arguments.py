"""Declared classes, weights, mixed frames and several labels, as scikit-learn's users give them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score
from sklearn.multiclass import OneVsRestClassifier

from perdure import ContinualClassifier, ContinualMultiLabelClassifier, Model
from perdure.errors import PerdureError
from teaching.lessons import blobs


def test_declared_classes_have_columns_and_later_ones_still_come():
    model = ContinualClassifier(width=64).partial_fit(*blobs({1: 5, 3: 5}), classes=[0, 1, 3])
    assert (model.classes_.tolist(), model.class_count_.tolist()) == ([0, 1, 3], [0, 5, 5])
    x = blobs({3: 2}, seed=1)[0]
    assert model.predict_proba(x)[:, 0].tolist() == [0, 0]
    assert model.predict(x).tolist() == [3, 3]
    assert model.partial_fit(*blobs({2: 5})).classes_.tolist() == [0, 1, 2, 3]
    assert model.rename(1, 7).drop(3).classes_.tolist() == [0, 2, 7]
    assert model.fit(*blobs({5: 2})).classes_.tolist() == [5]


def test_one_versus_rest_learns_a_class_at_a_time():
    model = OneVsRestClassifier(ContinualClassifier(width=64))
    for label in range(3):
        model.partial_fit(*blobs({label: 10}), classes=range(3))
    assert model.score(*blobs(dict.fromkeys(range(3), 10), seed=1)) == 1


def test_a_weight_of_two_is_the_row_given_twice_even_to_undo():
    x, y = blobs({"a": 6, "b": 6, "c": 2}, spread=3)
    weights = np.array([1, 2, 3, 0, 1, 2] * 2 + [0, 0])
    repeated = x.repeat(weights, 0), y.repeat(weights)
    weighted, plain = (ContinualClassifier(width=64).fit(*blobs({"z": 4})) for _ in range(2))
    weighted.partial_fit(x, y, sample_weight=weights)
    plain.partial_fit(*repeated)
    np.testing.assert_allclose(weighted.decision_function(x), plain.decision_function(x), atol=1e-8)
    assert weighted.class_count_.tolist() == plain.class_count_.tolist() == [9, 9, 4]
    assert weighted.undo(*repeated).classes_.tolist() == ["z"]


def test_fractional_weights_are_saved_and_undone(tmp_path):
    x, y = blobs({"a": 3})
    model = ContinualClassifier(width=16).fit(*blobs({"z": 4}))
    model.partial_fit(x, y, sample_weight=[0.1, 0.2, 0.3]).save(tmp_path / "m")
    model = ContinualClassifier.load(tmp_path / "m")
    assert model.class_count_ == pytest.approx([0.6, 4])
    with pytest.raises(PerdureError, match="never taught"):
        model.undo(x, y)
    assert model.undo(x[::-1], y, sample_weight=[0.3, 0.2, 0.1]).classes_.tolist() == ["z"]
    with pytest.raises(PerdureError, match="Row 1 has the weight -1"):
        model.partial_fit(x, y, sample_weight=[1, -1, 1])


def mixed(rows, seed):
    """The class is the colour, unless the size is large. Some of each are missing."""
    random = np.random.default_rng(seed)
    colour, size = random.choice(["red", "green", "blue"], rows), random.choice([1.0, 9.0], rows)
    columns = {
        "colour": [None if n % 17 == 0 and size[n] > 5 else str(c) for n, c in enumerate(colour)],
        "size": (size + random.normal(0, 0.3, rows)).tolist(),
        "noise": [None if n % 5 == 0 else random.normal() for n in range(rows)],
    }
    return columns, np.where(size > 5, "large", colour)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_mixed_frame_is_learnt_and_its_file_serves_model_too(frame, tmp_path):
    (columns, y), (fresh, truth) = mixed(200, 0), mixed(60, 1)
    model = ContinualClassifier(width=256).fit(frame(columns), y)
    reordered = frame(dict(reversed(fresh.items())))
    assert model.score(reordered, truth) > 0.95
    assert model.feature_names_in_.tolist() == ["colour", "size", "noise"]
    assert "4 classes from 200 examples of numbers (size, noise); categories (colour)" in repr(
        model
    )
    model.save(tmp_path / "m")
    expected = model.predict(reordered).tolist()
    assert Model.load(tmp_path / "m").predict(reordered) == expected
    assert pickle.loads(pickle.dumps(model)).predict(reordered).tolist() == expected


def test_a_frame_of_numbers_takes_empty_cells_in_a_later_lesson():
    model = ContinualClassifier().fit(pd.DataFrame({"a": [1, 2], "b": [1, 2]}), ["x", "x"])
    later = pd.DataFrame({"a": [8, 9], "b": [np.nan, 9]})
    assert model.partial_fit(later, ["y", "y"]).predict(later).tolist() == ["y", "y"]


def tagged(rows, seed):
    random = np.random.default_rng(seed)
    marks = random.random((rows, 3)) < 0.4
    return 6 * marks + random.normal(0, 0.5, (rows, 3)), marks.astype(int)


def test_several_labels_come_as_a_matrix_a_frame_or_lists():
    (x, marks), (fresh, truth), names = tagged(150, 0), tagged(80, 1), np.array(["z", "a", "m"])
    by_matrix = ContinualMultiLabelClassifier(width=128).fit(x, marks)
    assert f1_score(truth, by_matrix.predict(fresh), average="micro") > 0.97
    by_frame = ContinualMultiLabelClassifier(width=128).fit(x, pd.DataFrame(marks, columns=names))
    assert by_frame.classes_.tolist() == ["z", "a", "m"]
    np.testing.assert_allclose(by_frame.predict_proba(fresh), by_matrix.predict_proba(fresh), 1e-6)
    lists = [list(names[row > 0]) for row in marks]
    by_lists = ContinualMultiLabelClassifier(width=128).fit(x, lists)
    assert by_lists.predict(fresh)[:, [2, 0, 1]].tolist() == by_matrix.predict(fresh).tolist()
    assert by_lists.score(x, lists) == by_matrix.score(x, marks) > 0.95
    assert cross_val_score(by_matrix, x, marks, cv=2, scoring="f1_micro").min() > 0.9


def test_a_label_that_no_row_has_keeps_its_column():
    x, marks = tagged(40, 0)
    model = ContinualMultiLabelClassifier(width=64).fit(x, marks * [1, 0, 1])
    assert model.predict(x).shape == (40, 3)
    assert not model.predict_proba(x)[:, 1].any()


def test_several_labels_merge_undo_and_load(tmp_path):
    x, marks = tagged(90, 0)
    lists = [[name for name, mark in zip("abc", row, strict=True) if mark] for row in marks]
    first = [[name for name in row if name != "c"] for row in lists[:40]]
    here = ContinualMultiLabelClassifier(width=64, scaling="none").fit(x[:40], first)
    before, there = here.predict_proba(x), here.blank().partial_fit(x[40:], lists[40:])
    at_once = ContinualMultiLabelClassifier(width=64, scaling="none").fit(x, first + lists[40:])
    here.merge(there).save(tmp_path / "m")
    with pytest.raises(PerdureError, match="for ContinualMultiLabelClassifier"):
        ContinualClassifier.load(tmp_path / "m")
    merged = Model.load(tmp_path / "m").classifier
    np.testing.assert_allclose(merged.predict_proba(x), at_once.predict_proba(x), atol=1e-8)
    with pytest.raises(PerdureError, match="cannot pool"):
        merged.rename("a", "b", pool=True)
    np.testing.assert_allclose(merged.undo(x[40:], lists[40:]).predict_proba(x), before, atol=1e-8)
