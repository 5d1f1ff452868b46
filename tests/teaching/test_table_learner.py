"""Scaling, and the feature map for tables, whatever the first lesson is."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_wine

from perdure.errors import PerdureWarning
from perdure.export.tracing import traced
from perdure.features import Block
from perdure.learners.base import Problem
from perdure.learners.scaling import Scaling
from perdure_runtime.features import Graph
from teaching.learners import (
    accuracy,
    categories,
    examples,
    numbered,
    reloaded,
    taught,
    taught_by_class,
)
from teaching.lessons import blobs

MIXED = (Block("numbers", 1), Block("category", 32), Block("embedding", 16), Block("numbers", 2))


def mixed(rows, seed):
    """Four classes that each show in another column, with empty cells."""
    random = np.random.default_rng(seed)
    y = random.integers(5, size=rows)
    first = 1e4 + 100 * random.normal(size=rows) + 1e3 * (y == 1)
    codes = np.where(y == 2, 6, random.integers(6, size=rows))
    embedding = random.normal(size=(rows, 16)) + np.outer(y == 3, np.arange(16) % 2 * 5)
    embedding[(y != 3) & (random.random(rows) < 0.1)] = 0
    last = random.normal(size=(rows, 2))
    last[y == 4, 0] = last[random.random(rows) < 0.2, 1] = np.nan
    return np.column_stack([first, categories(codes), embedding, last]), y


@pytest.mark.parametrize(
    ("features", "scales", "offset", "expected"),
    [
        (384, 0, 0, "rows"),
        (100, 3, 0, "columns"),
        (64, 0, 20, "columns"),
        (32, 0, 0, "none"),
        (32, 2, 0, "columns"),
        (32, 0, 100, "columns"),
        (3, 0, 0, "columns"),
    ],
)
@pytest.mark.parametrize("rows", [1, 40])
def test_auto_scales_columns_only_where_they_need_it(features, scales, offset, expected, rows):
    x = blobs({"a": rows}, features=features)[0] * np.logspace(-scales, scales, features) + offset
    assert Scaling.of(Problem(features)).adapted(x).chosen == expected


def test_a_later_lesson_never_changes_an_earlier_rows_features():
    first = np.array([[1.0, 500.0, 7.0, np.nan], [3.0, 900.0, 7.0, np.nan]])
    later = np.array([[1e6, 2.0, 7.5, 4.0], [0.0, 2.0, 7.0, 6.0]])
    learner = taught("exact:width=60", first, np.arange(2), blocks=(Block("numbers", 4),))
    before, learner = learner.features(first), reloaded(learner)
    learner.teach([examples(later, np.arange(2))])
    np.testing.assert_allclose(learner.features(first), before, atol=1e-12)
    # The columns that were constant or empty at first are read from then on.
    assert (np.ptp(learner.scaling(later), axis=0)[2:] > 0.5).all()


@pytest.mark.parametrize(
    ("classes", "columns", "gap", "rows"), [(20, 1, 10, 30), (20, 2, 10, 8), (50, 1, 1000, 8)]
)
def test_separated_classes_are_learnt_one_at_a_time(classes, columns, gap, rows):
    y = np.repeat(np.arange(classes), rows)
    x, unseen = np.random.default_rng(0).normal(size=(2, len(y), columns))
    for part in (x, unseen):
        part[:, 0] += gap * y
    assert accuracy(taught_by_class("exact", x, y), unseen, y) >= 0.99


@pytest.mark.parametrize(
    ("head", "levels"),
    [("exact", (20, 30)), ("exact", (1000, 1010)), ("exact", (0, 10)), ("ncm", (20, 30))],
)
def test_sensors_that_all_read_alike_are_told_apart_by_their_level(head, levels):
    y = np.repeat([0, 1], 40)
    x, unseen = np.random.default_rng(0).normal(np.take(levels, y)[:, None], size=(2, 80, 64))
    assert accuracy(taught_by_class(head, x, y), unseen, y) == 1


@pytest.mark.parametrize("head", ["exact", "exact:feature_map=relu", "ncm"])
def test_an_undone_lesson_does_not_set_a_columns_scale(head):
    random, y = np.random.default_rng(0), np.repeat([1, 2, 3], 20)
    learner = taught(head, np.column_stack([random.normal(size=9), [5] * 9]), np.zeros(9, int))
    spared, wild = learner.fork(), examples(np.array([[0, 9999.0]]), np.array([0]))
    learner.teach([wild])
    learner = reloaded(learner)
    learner.subtract([wild])
    x, unseen = random.normal(np.outer(y + 5, [0, 1]), 0.01, (2, 60, 2))
    x[:, 0] *= 5
    for one in (learner, spared):
        one.teach([examples(x, y)])
    assert accuracy(learner, unseen, y) == 1
    np.testing.assert_allclose(learner.logits(unseen), spared.logits(unseen), atol=1e-6)


def test_a_far_smaller_lesson_is_learnt_and_its_column_is_named():
    y = np.repeat([0, 1, 2], 30)
    x, unseen = np.random.default_rng(0).normal(10 * (y[:, None] + 1), size=(2, 90, 1))
    learner = taught("exact", x, y, blocks=(Block("numbers", 1, "mass"),))
    with pytest.warns(PerdureWarning, match="Column 'mass' varies far less"):
        learner.teach([examples(x / 1000, y + 3)])
    assert accuracy(learner, unseen / 1000, y + 3) == accuracy(learner, unseen, y) == 1


def test_one_wild_value_does_no_harm():
    x, y = numbered([40] * 3, features=3, spread=0.1)
    learner = taught("exact", x[::2], y[::2])
    learner.teach([examples(np.array([[1e200, 0, -1e15]]), np.array([0]), 3)])
    assert accuracy(learner, x[1::2], y[1::2]) == 1


@pytest.mark.parametrize(("load", "least"), [(load_wine, 0.96), (load_breast_cancer, 0.95)])
def test_real_tables_are_learnt_one_class_at_a_time(load, least):
    x, y = load(return_X_y=True)
    assert accuracy(taught_by_class("exact", x[::2], y[::2]), x[1::2], y[1::2]) >= least


def test_every_kind_of_block_is_read():
    learner = taught_by_class("exact:width=600", *mixed(400, 0), blocks=MIXED)
    assert accuracy(learner, *mixed(400, 1)) > 0.98


@pytest.mark.parametrize(
    "blocks",
    [(Block("category", 32),), (Block("embedding", 16),) * 2, (Block("numbers", 1),) * 32],
)
def test_blocks_of_one_kind_are_read(blocks):
    y = np.arange(40) % 4
    assert (
        accuracy(taught("exact:width=60", categories(y), y, blocks=blocks), categories(y), y) == 1
    )


@pytest.mark.parametrize("head", ["exact:width=60", "ncm", "lda", "fecam"])
@pytest.mark.parametrize("is_mixed", [True, False])
def test_the_modules_and_the_graph_give_what_the_learner_does(head, is_mixed):
    x, y = mixed(60, 0) if is_mixed else numbered([9, 9, 9])
    learner = taught(head, x, y, blocks=MIXED if is_mixed else ())
    np.testing.assert_allclose(learner.module()(torch.tensor(x)), learner.logits(x), atol=1e-9)
    np.testing.assert_allclose(learner.novelty_module()(torch.tensor(x)), learner.novelty(x))
    gives = {"logits": (y.max().item() + 1,), "novelty": ()}
    graph = traced(
        lambda x: dict(zip(gives, learner.formula()(x), strict=True)), ("x", x.shape[1]), gives
    )
    found = Graph(graph.SerializeToString())(x=x)
    for name in gives:
        np.testing.assert_allclose(found[name], getattr(learner, name)(x), rtol=1e-6, atol=1e-6)


def test_what_one_text_column_teaches_holds_for_another():
    x, y = numbered([20] * 4, spread=0.3)
    blocks, empty = (Block("embedding", 64),) * 2, np.zeros_like(x)
    learner = taught("exact:width=400", np.hstack([x, empty]), y, blocks=blocks)
    assert accuracy(learner, np.hstack([empty, x]), y) == 1


def test_a_blank_learner_keeps_its_scales_in_a_pickle():
    learner = taught("ncm", *numbered([5, 5], features=3))
    assert np.array_equal(
        pickle.loads(pickle.dumps(learner.blank())).scaling.gain, learner.scaling.gain
    )
