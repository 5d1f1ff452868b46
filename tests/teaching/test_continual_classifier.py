"""`ContinualClassifier` as a scikit-learn estimator, and the ways in which teaching goes wrong."""

import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from perdure.errors import PerdureError, PerdureWarning
from perdure.estimator import ContinualClassifier, ContinualMultiLabelClassifier
from teaching.lessons import WIDTH, blobs, same_state

LEARNERS = [{"width": WIDTH}, {"head": "ncm"}, {"head": "mhc:0.1+lwn", "method": "er"}]
every_kind = pytest.mark.parametrize("settings", LEARNERS, ids=["exact", "ncm", "network"])


def small():
    return ContinualClassifier(width=WIDTH)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [ContinualClassifier, ContinualMultiLabelClassifier])
def test_the_default_passes_the_common_checks(kind):
    passed = {one["check_name"] for one in check_estimator(kind()) if one["status"] == "passed"}
    assert len(passed) > 50
    assert {f"check_sample_weight_equivalence_on_{x}_data" for x in ("dense", "sparse")} <= passed


def test_it_works_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(StandardScaler(), ContinualClassifier())
    grid = {
        "continualclassifier__width": np.array([16, 64]),
        "continualclassifier__head": ["exact", "ncm"],
    }
    search = GridSearchCV(pipeline, grid, cv=3, scoring="neg_log_loss", error_score="raise")
    x, y = load_wine(return_X_y=True)
    assert search.fit(x, y).best_estimator_.score(x, y) > 0.95


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_an_unscaled_table_is_learnt_one_class_at_a_time(load):
    x, y = load(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=0)
    model = ContinualClassifier(width=512)
    for label in np.unique(y):
        model.partial_fit(x[y == label], y[y == label])
    assert model.score(x_test, y_test) >= 0.93


@pytest.mark.parametrize(("classes", "spread"), [(2, 6), (10, 2), (10, 4), (40, 3)])
def test_confidence_follows_accuracy(classes, spread):
    counts = dict.fromkeys(range(classes), 60)
    model = ContinualClassifier(width=256).fit(*blobs(counts, spread=spread))
    x, y = blobs(dict.fromkeys(counts, 2000 // classes), seed=1, spread=spread)
    assert model.predict_proba(x).max(1).mean() == pytest.approx(model.score(x, y), abs=0.12)


@pytest.mark.parametrize("classes", [2, 10])
def test_labels_that_cannot_be_learnt_give_little_confidence(classes):
    x, y = blobs(dict.fromkeys(range(classes), 400 // classes), spread=1e6)
    probabilities = ContinualClassifier(width=256).fit(x, y).predict_proba(x[:, ::-1])
    assert probabilities.max(1).mean() < 1 / classes + 0.08


def test_a_five_example_class_is_treated_fairly_beside_large_ones():
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.4, stratify=y, random_state=0)
    rows = np.concatenate([np.flatnonzero(y == n)[: 5 if n in (4, 9) else None] for n in range(10)])
    right = ContinualClassifier(width=1024).fit(x[rows], y[rows]).predict(x_test) == y_test
    assert right[np.isin(y_test, (4, 9))].mean() > 0.7
    assert right.mean() > 0.92


@every_kind
def test_ten_classes_taught_singly_are_all_recalled(settings):
    model = ContinualClassifier(**settings)
    for label in range(10):
        model.partial_fit(*blobs({label: 5}, seed=label))
    assert model.score(*blobs(dict.fromkeys(range(10), 5), seed=99)) == 1


def test_tiny_classes_beside_a_huge_one_are_kept_and_announced():
    x, y = blobs({"one": 1, "two": 2, "many": 5000})
    with pytest.warns(PerdureWarning, match="seldom be predicted: 'one', 'two'"):
        model = small().fit(x, y)
    assert model.predict(x[:4]).tolist() == y[:4].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_three_more_examples_do_not_harm_their_class(seed):
    model = small().fit(*blobs(dict.fromkeys("abcdef", 30), seed, spread=2.5))
    test = blobs({"a": 1000}, seed + 10, spread=2.5)
    before = model.score(*test)
    assert model.partial_fit(*blobs({"a": 3}, seed + 20, spread=2.5)).score(*test) > before - 0.03


@every_kind
def test_a_refused_call_names_the_cause_and_changes_nothing(settings, tmp_path):
    model = ContinualClassifier(**settings).fit(*blobs({"a": 5, "b": 5}))
    model.save(tmp_path / "before")
    x, y = blobs({"c": 2100})  # More than one block, so the last row is met after some learning.

    def ending_in(value):
        return np.vstack([x[1:], np.full(64, value)])

    for bad_x, bad_y, message in [
        (ending_in(np.nan), y, "NaN"),
        (ending_in(np.inf), y, "infinity"),
        (ending_in(1e300), y, r"X\[2099, 0\]"),
        (x[:, :60], y, "60 features"),
        (x, y[1:], "inconsistent numbers"),
        (x[:2], ["c", " "], "Row 1 of y has no label"),
        (x[:2], ["c", None], "Row 1 of y has no label"),
        (x[:2], ["c", np.nan], "Row 1 of y has no label"),
        (x[:2], [1, 0.25], "continuous"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(bad_x, bad_y)
    model.save(tmp_path / "after")
    assert same_state(tmp_path / "before", tmp_path / "after")


def test_a_refused_first_call_leaves_it_unfitted():
    model = small()
    with pytest.raises(PerdureError, match="no label"):
        model.partial_fit([[1, 2]], [""])
    with pytest.raises(NotFittedError):
        model.predict([[1, 2]])
    assert model.partial_fit([[1, 2, 3]], ["a"]).n_features_in_ == 3


def test_a_lesson_that_diverges_is_not_kept():
    with pytest.raises(PerdureError, match="diverged"):
        ContinualClassifier("mlp", lr=1e6).fit(*blobs({"a": 20, "b": 20}, spread=5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": "exakt"}, "Did you mean 'exact'"),
        ({"method": "er"}, "takes no method"),
        ({"head": "mlp", "method": "hat"}, "HAT needs the task's id"),
        ({"head": "mlp", "method": "joint"}, "all lessons at once"),
        ({"width": 0}, "width must be"),
        ({"width": 10**6}, "width must be"),
        ({"scaling": "colums"}, "Did you mean 'columns'"),
        ({"device": "tpu"}, "Unknown device"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(PerdureError, match=message):
        ContinualClassifier(**settings).fit(*blobs({"a": 2}))


def test_settings_cannot_change_between_lessons():
    model = small().fit(*blobs({"a": 2})).set_params(width=7)
    with pytest.raises(PerdureError, match="width 96, not 7"):
        model.partial_fit(*blobs({"b": 2}))


@pytest.mark.parametrize("method", ["ewc", "naive"])
def test_methods_that_need_a_task_id_to_help_say_that_they_forget(method):
    model = ContinualClassifier("mlp", method, epochs=1)
    with pytest.warns(PerdureWarning, match="will forget"):
        model.partial_fit(*blobs({"a": 2})).partial_fit(*blobs({"b": 2}))


@pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")
def test_a_one_row_lesson_adds_about_a_hundred_bytes(tmp_path):
    x, y = blobs(dict.fromkeys("abcd", 150), features=8)
    model, sizes, order = small(), [], np.random.default_rng(0).permutation(len(y))
    for number, row in enumerate(order, 1):
        model.partial_fit(x[[row]], y[[row]])
        if number % 300 == 0:
            model.save(tmp_path / "model")
            sizes.append(((tmp_path / "model").stat().st_size, len(pickle.dumps(model))))
    for before, after in zip(*sizes, strict=True):
        assert 0 < after - before < 150 * 300
    with pytest.warns(PerdureWarning, match="already taught"):
        model.partial_fit(x[order[:1]], y[order[:1]])
    assert model.score(x, y) > 0.95


def test_replay_keeps_a_bounded_number_of_rows(tmp_path):
    model, sizes = ContinualClassifier("mlp", "er", epochs=1, batch_size=500), []
    for seed in range(3):
        model.partial_fit(*blobs({"a": 1000, "b": 1100}, seed)).save(tmp_path / "model")
        sizes.append(model.info()["state_bytes"])
    assert sizes[2] == pytest.approx(sizes[0], rel=0.01)


@pytest.mark.parametrize(
    "labels", [["zebra", "ant", "caterpillar"], [1_000_000, -1, 7], [True, False], [2.0, 1.0]]
)
def test_labels_come_back_sorted_whole_and_of_their_own_type(labels, tmp_path):
    model = small()
    for label in labels:
        model.partial_fit(*blobs({label: 5}))
    model.save(tmp_path / "model")
    x, y = blobs(dict.fromkeys(sorted(labels), 1), seed=1)
    for copy in (model, ContinualClassifier.load(tmp_path / "model")):
        assert repr(copy.classes_.tolist()) == repr(sorted(labels))
        assert copy.predict_proba(x).argmax(1).tolist() == list(range(len(labels)))
        assert copy.score(x, y) == 1


def test_one_label_in_two_spellings_is_one_class():
    x = blobs({"a": 3})[0]
    assert small().fit(x, ["caf\u00e9", "cafe\u0301", "tea"]).class_count_.tolist() == [2, 1]
    model = small().fit(x, [7, 7.0, 10]).partial_fit(x, ["7", "8", "8"])
    assert model.classes_.tolist() == [7, 8, 10]
    with pytest.warns(PerdureWarning, match="given back as text"):
        model.partial_fit(x[:1], ["007"])
    assert model.classes_.tolist() == ["007", "10", "7", "8"]


def test_a_data_frames_columns_are_chosen_by_name(tmp_path):
    x, y = blobs({"a": 9, "b": 9}, features=3)
    frame = pd.DataFrame(x, columns=["p", "q", "r"])
    small().fit(frame, pd.Series(y, dtype="category")).save(tmp_path / "model")
    model = ContinualClassifier.load(tmp_path / "model")
    shuffled = frame[["r", "p", "q"]].assign(note="words")
    assert np.array_equal(model.predict_proba(shuffled), model.predict_proba(frame))
    with pytest.raises(PerdureError, match=r"lacks columns.*'q'"):
        model.predict(frame[["p", "r"]])


@every_kind
def test_global_generators_are_left_alone(settings):
    def states():
        legacy = np.random.get_state()  # Keys, then the position in them.
        return random.getstate(), legacy[1].tolist(), legacy[2], torch.get_rng_state().tolist()

    before = states()
    ContinualClassifier(**settings).fit(*blobs({"a": 3, "b": 3})).predict(blobs({"a": 1})[0])
    assert states() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_kind
def test_a_model_taught_on_a_gpu_opens_on_a_cpu(settings, tmp_path):
    x, y = blobs({"a": 9, "b": 9, "c": 9})
    model = ContinualClassifier(**settings, device="cuda").fit(x, y)
    model.save(tmp_path / "model")
    opened = ContinualClassifier.load(tmp_path / "model")
    np.testing.assert_allclose(opened.predict_proba(x), model.predict_proba(x), atol=1e-6)
