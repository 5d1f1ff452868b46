"""Any way of arriving at the same examples gives the same model."""

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from perdure.errors import PerdureError, PerdureWarning
from perdure.estimator import ContinualClassifier
from teaching import learners
from teaching.lessons import WIDTH, blobs


def new(head="exact", **settings):
    return ContinualClassifier(head, **{"width": WIDTH} | settings)


@pytest.mark.parametrize("head", ["exact", "ncm"])
@pytest.mark.parametrize("features", [32, 80])
@pytest.mark.parametrize("seed", range(6))
def test_order_splits_merges_and_undos_equal_one_lesson(head, features, seed):
    random = np.random.default_rng(seed)
    shape = {"features": features, "spread": 2}
    x, y = blobs({f"c{n}": random.integers(1, 40) for n in range(6)}, seed, **shape)
    stray = blobs({"c0": 9, "other": 4}, seed + 100, **shape)
    test = blobs({f"c{n}": 10 for n in range(6)}, seed + 200, **shape)[0]
    order = random.permutation(len(y)) if seed % 2 else np.arange(len(y))[::-1]
    lessons = np.split(order, np.sort(random.choice(np.arange(1, len(y)), 6, replace=False)))

    models = [new(head) for _ in range(3)]
    models[1].partial_fit(*stray)
    for number, rows in enumerate(lessons):
        models[number % 3].partial_fit(x[rows], y[rows])
    result, whole = models[2].merge(*models[:2]).undo(*stray), new(head).fit(x, y)

    assert result.classes_.tolist() == whole.classes_.tolist()
    assert result.class_count_.tolist() == whole.class_count_.tolist()
    np.testing.assert_allclose(result.predict_proba(test), whole.predict_proba(test), atol=1e-8)


def test_tables_merge_once_they_share_their_scales():
    first, second = (blobs(c, features=4) for c in ({"a": 9, "b": 9}, {"b": 5, "c": 9}))
    one = new().fit(*first)
    with pytest.raises(PerdureError, match="scale their columns differently"):
        one.merge(new().fit(*second))
    one.merge(one.blank().partial_fit(*second))
    in_turn = new().fit(*first).partial_fit(*second)
    np.testing.assert_allclose(one.predict_proba(first[0]), in_turn.predict_proba(first[0]))


@pytest.mark.parametrize(
    ("settings", "features", "message"),
    [
        ({"width": 50}, 64, "width 96, not 50"),
        ({"random_state": 1}, 64, "seed 0, not 1"),
        ({"head": "ncm"}, 64, "head exact, not ncm"),
        ({"head": "mlp"}, 64, "Only a learner that keeps sums"),
        ({"scaling": "none"}, 64, "scale their columns"),
        ({}, 65, "64 features and the other 65"),
    ],
)
def test_incompatible_models_are_not_merged(settings, features, message):
    model = new().fit(*blobs({"a": 5}))
    with pytest.raises(PerdureError, match=message):
        model.merge(new().fit(*blobs({"b": 5})), new(**settings).fit(*blobs({"c": 5}, 0, features)))
    assert model.classes_.tolist() == ["a"]


def test_a_shared_lesson_is_merged_only_by_force():
    one, other = (new().fit(*blobs({"a": 5, "b": 5})) for _ in range(2))
    with pytest.raises(PerdureError, match="count double"):
        one.merge(other)
    assert one.merge(other, force=True).class_count_.tolist() == [10, 10]
    assert other.class_count_.tolist() == [5, 5]


def test_part_of_a_lesson_is_undone():
    x, y = blobs({"a": 9, "b": 9})
    model = new().fit(x, y).undo(x[:3], y[:3])
    np.testing.assert_allclose(model.predict_proba(x), new().fit(x[3:], y[3:]).predict_proba(x))


@pytest.mark.parametrize("counts", [{"a": 10}, {"a": 3}, {"z": 1}])
def test_even_force_does_not_subtract_rows_that_were_never_taught(counts):
    x, y = blobs({"a": 9, "b": 9})
    model = new().fit(x, y)
    before = model.predict_proba(x)
    with pytest.raises(PerdureError, match=r"never taught .*\(row 0"):
        model.undo(*blobs(counts, seed=1), force=True)
    assert np.array_equal(model.predict_proba(x), before)


def test_without_its_only_lesson_a_classifier_is_unfitted_and_learns_on():
    lesson, other = blobs({"a": 5, "b": 5}), blobs({"c": 5, "d": 5})
    model = new().fit(*lesson).undo(*lesson)
    with pytest.raises(NotFittedError):
        model.predict(lesson[0])
    found, expected = model.partial_fit(*other), new().fit(*other)
    np.testing.assert_allclose(found.predict_proba(lesson[0]), expected.predict_proba(lesson[0]))


def test_a_lesson_is_undone_under_the_names_that_it_was_taught_with():
    kept, lesson = blobs({"a": 6, "b": 6}), blobs({"a": 4, "b": 3, "c": 5}, seed=1)
    model = new().fit(*kept).partial_fit(*lesson)
    model.rename("a", "t").rename("b", "a").rename("t", "b").rename("c", "a", pool=True)
    model.undo(lesson[0][::-1], lesson[1][::-1])
    swapped = new().fit(kept[0], kept[1][::-1])
    np.testing.assert_allclose(model.predict_proba(kept[0]), swapped.predict_proba(kept[0]))


def test_partial_fit_says_when_rows_count_double():
    lesson = blobs({"a": 3, "b": 3})
    with pytest.warns(PerdureWarning, match="count double"):
        assert new().fit(*lesson).partial_fit(*lesson).class_count_.tolist() == [6, 6]


def test_pooling_equals_having_used_one_label():
    x, y = blobs({"Cat": 6, "cat": 7, "dog": 8})
    pooled = new().fit(x, y).rename("Cat", "cat", pool=True)
    np.testing.assert_allclose(
        pooled.predict_proba(x), new().fit(x, np.char.lower(y)).predict_proba(x)
    )


def test_drop_shares_out_the_probability_and_a_new_lesson_restores_the_class():
    x, y = blobs({"a": 6, "b": 6, "c": 6})
    model = new().fit(x, y)
    others = model.predict_proba(x)[:, [0, 2]]
    model.drop("b")
    np.testing.assert_allclose(model.predict_proba(x), others / others.sum(1, keepdims=True))
    with pytest.warns(PerdureWarning, match="predicted again"):
        model.partial_fit(*blobs({"b": 1}, seed=1))
    assert model.class_count_.tolist() == [6, 7, 6]


@pytest.mark.parametrize(
    ("head", "features", "multi_label"),
    [
        *(
            (head, 64, False)
            for head in ("exact:width=40", "exact:width=400", "ncm", "lda", "fecam")
        ),
        ("exact:width=96", 4, False),
        ("exact:width=96,feature_map=relu", 4, False),
        ("exact:width=40", 64, True),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_any_history_ends_at_the_one_lesson_model(head, features, multi_label, seed):
    """Single rows, large lessons, undos, merges, saves and loads, with answers in between."""
    random = np.random.default_rng(seed)
    x, y = learners.numbered([400] * 5, seed, features=features, spread=2)
    y = x[:, :5] > 0.5 if multi_label else y
    weight = random.choice([0.3, 1, 2], len(y))

    def part(rows):
        return [learners.examples(x[rows], y[rows], 5, weight[rows])]

    def one_lesson(rows):
        fresh = learner.blank()
        fresh.teach(part(rows))
        return fresh

    held = [np.arange(0, len(y), 200)]
    learner = learners.new(head, features, multi_label=multi_label)
    learner.teach(part(held[0]))
    for action in random.choice(["row", "row", "few", "large", "undo", "merge", "reload"], 30):
        learner = learner.fork()
        rows = random.integers(len(y), size={"row": 1, "large": 300}.get(action, 7))
        if action == "reload":
            learner = learners.reloaded(learner)
        elif action == "undo" and len(held) > 1:
            learner.subtract(part(held.pop(random.integers(1, len(held)))))
            learner.regroup(np.arange(5))
        elif action == "merge":
            learner.absorb(one_lesson(rows), np.arange(5))
            held.append(rows)
        else:
            learner.teach(part(rows))
            held.append(rows)
        if random.random() < 0.7:
            learner.logits(x[:1])

    whole = one_lesson(random.permutation(np.concatenate(held)))
    np.testing.assert_allclose(learner.logits(x[::20]), whole.logits(x[::20]), atol=1e-7)
    np.testing.assert_allclose(learner.novelty(x[::20]), whole.novelty(x[::20]), atol=1e-7)
