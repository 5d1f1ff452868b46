"""The sums and the solve, against calculations that keep every example."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestCentroid

from perdure.learners import calibration, ridge
from perdure.learners.exact import ExactLearner
from perdure.learners.gram import Gram
from perdure.learners.ncm import NearestMeanLearner
from perdure.learners.random_layer import default_width, expanded_size, random_weights
from perdure.learners.scaling import Scaling
from perdure.task import Task
from teaching.lessons import blobs


def numbered(counts, **shape):
    return map(torch.tensor, blobs(dict(enumerate(counts)), **shape))


@pytest.mark.parametrize("size", [1, 255, 256, 600])
def test_the_panels_hold_the_lower_triangle(size):
    phi = torch.tensor(np.random.default_rng(size).normal(size=(9, size)))
    empty = Gram.zeros(size, torch.device("cpu"))
    gram = empty.plus_products(phi, 1).plus_products(phi[:4], -1)
    expected = (phi[4:].T @ phi[4:]).numpy()
    np.testing.assert_allclose(gram.packed(), expected[np.tril_indices(size)], atol=1e-12)
    assert torch.equal(empty.unpacked(gram.packed()).lower(size).tril(), gram.lower(size).tril())
    half = (size + 1) // 2
    np.testing.assert_allclose(gram.lower(half).tril(), np.tril(expected[:half, :half]), atol=1e-12)
    assert not empty.packed().any()


def test_the_solve_is_ridge_regression():
    x, y = numbered([300, 500, 7], spread=2)
    learner = ExactLearner(64, 3, width=530)
    learner.learn(Task.of(x, y))
    fit = ridge.solve(learner.gram, learner.class_sums, learner.counts, 3.0)

    phi, targets = learner.features(x).numpy(), np.eye(3)[y]
    oracle = Ridge(3.0).fit(phi, targets)
    squares = np.linalg.svd(phi - phi.mean(0), compute_uv=False) ** 2
    np.testing.assert_allclose(fit.weight, oracle.coef_, atol=1e-9)
    np.testing.assert_allclose(fit.bias, oracle.intercept_, atol=1e-9)
    assert fit.freedom == pytest.approx((squares / (squares + 3)).sum())
    assert fit.residual == pytest.approx(((oracle.predict(phi) - targets) ** 2).sum())


def test_the_estimate_for_unseen_examples_matches_unseen_examples():
    x, y = numbered([200] * 4, spread=4)
    learner = ExactLearner(64, 4, width=200)
    learner.add(x, y)
    fit = ridge.solve(learner.gram, learner.class_sums, learner.counts, 50.0)
    x, y = numbered([1000] * 4, spread=4, seed=1)
    scores = (learner.features(x) @ fit.weight.T + fit.bias).numpy() - 0.25
    labels = np.eye(4)[y] - 0.25
    signal = (scores * labels).sum() / (labels**2).sum()
    noise = ((scores - signal * labels) ** 2).sum() / (labels**2).sum()
    assert calibration.signal_and_noise(fit) == pytest.approx((signal, noise), rel=0.15)


def test_ncm_picks_the_nearest_mean():
    x, y = numbered([20, 5, 40], spread=6)
    learner = NearestMeanLearner(64, 3)
    learner.learn(Task.of(x, y))
    z = ((x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)).numpy()
    expected = NearestCentroid().fit(z, y).predict(z)
    assert learner.scores(x)[0].argmax(1).tolist() == expected.tolist()


@pytest.mark.parametrize("kind", [ExactLearner, NearestMeanLearner])
def test_an_output_without_examples_is_never_chosen(kind):
    x, y = numbered([5, 5], features=3, spread=0.05)
    learner = kind(3, 4)
    learner.learn(Task.of(x, 2 * y + 1))
    before = learner.scores(x)
    learner.grow(6)
    assert before[0].argmax(1).tolist() == (2 * y + 1).tolist()
    assert torch.equal(learner.scores(x)[..., :4], before)


def test_the_random_layer_is_uniform_with_unit_variance():
    weights = random_weights(0, 100, 1000)
    assert float(weights.mean()) == pytest.approx(0, abs=0.01)
    assert float(weights.var()) == pytest.approx(1, abs=0.01)
    assert not torch.equal(weights, random_weights(1, 100, 1000))


@pytest.mark.parametrize("features", [1, 30, 384, 768, 2048, 2049, 65_536])
def test_default_sums_for_a_hundred_classes_stay_under_100_mb(features):
    size = expanded_size(features, default_width(features))
    assert 8 * (size * (size + 1) // 2 + 2 * 100 * size + 2 * features) < 99e6


@pytest.mark.parametrize(
    ("features", "scales", "offset", "expected"),
    [
        (384, 0, 0, "rows"),
        (100, 3, 0, "columns"),
        (32, 0, 0, "none"),
        (32, 2, 0, "columns"),
        (32, 0, 100, "columns"),
        (3, 0, 0, "columns"),
    ],
)
@pytest.mark.parametrize("rows", [1, 40])
def test_auto_scales_columns_only_where_they_need_it(features, scales, offset, expected, rows):
    x = blobs({"a": rows}, features=features)[0] * np.logspace(-scales, scales, features) + offset
    scaling = Scaling(features)
    scaling.adapt(torch.tensor(x))
    assert scaling.chosen == expected


def test_a_later_lesson_never_rescales_an_earlier_row():
    first = torch.tensor([[1.0, 500.0, 7.0], [3.0, 900.0, 7.0]], dtype=torch.float64)
    later = torch.tensor([[1e6, 2.0, 7.5]], dtype=torch.float64)
    scaling = Scaling(3)
    scaling.adapt(first)
    before = scaling(first)
    scaling.adapt(later)
    assert torch.equal(scaling(first), before)
    assert scaling(later)[0, 2] > 0.5  # The column that was constant at first is read from now on.
