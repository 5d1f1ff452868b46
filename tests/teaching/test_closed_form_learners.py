"""The sums and the solves, against calculations that keep every example."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestCentroid

from perdure.errors import PerdureError
from perdure.features import Block
from perdure.learners.closed_form import calibration, lapack
from perdure.learners.closed_form.features import default_width, random_weights
from perdure.learners.closed_form.scatter import Scatter
from teaching.learners import accuracy, examples, lwn, new, numbered, reloaded, taught

HEADS = ["exact:width=96", "ncm", "lda", "fecam"]
EMBEDDING = {"blocks": (Block("embedding", 64),)}


def close(actual, expected, atol=1e-8):
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=atol)


@pytest.mark.parametrize(("size", "rows"), [(1, 9), (7, 5), (40, 12), (40, 30), (41, 700)])
def test_the_scatter_is_the_weighted_covariance(size, rows):
    random = np.random.default_rng(size)
    phi, weight = random.normal(3, size=(rows, size)), random.uniform(0.5, 2, rows)
    first = Scatter.zeros(size).plus(phi[:3], weight[:3])[0]
    both = first + Scatter.zeros(size).plus(phi[3:], weight[3:])[0]
    scatter = both.plus(phi[:2], -weight[:2])[0]
    expected = np.atleast_2d(np.cov(phi[2:].T, aweights=weight[2:], ddof=0)) * weight[2:].sum()
    for one in (scatter, Scatter.loaded(scatter.state(), size)):
        close(one.square(), expected)
        close(one.square(slice(size // 2, None)), expected[size // 2 :, size // 2 :])
        close(one.diagonal, expected.diagonal())
        close(one.mean, np.average(phi[2:], 0, weight[2:]))


def test_a_small_file_holds_a_function_of_the_scatter_alone():
    random = np.random.default_rng(0)
    phi, ones = random.normal(size=(10, 50)), np.ones(10)
    turned = np.linalg.qr(np.column_stack([ones, random.normal(size=(10, 9))]))[0]
    _, lengths, directions = np.linalg.svd(phi - phi.mean(0))
    others = turned[:, 1:] * lengths[:9] @ directions[:9]  # Other rows with the same scatter.
    undone = random.normal(size=(10, 50))
    one = Scatter.zeros(50).plus(phi, ones)[0].state()
    other = Scatter.zeros(50).plus(undone, ones)[0].plus(others + phi.mean(0), ones)[0]
    other = other.plus(undone, -ones)[0].state()
    assert len(one["scatter"]) == sum(range(42, 51))
    for name, tensor in one.items():
        close(other[name], tensor)


def test_a_file_grows_with_the_examples_and_then_stops():
    sizes = [
        taught("exact:width=64", *numbered([n, n]), **EMBEDDING).state()["scatter"].size
        for n in (2, 20, 60, 70, 300)
    ]
    assert sizes[0] < sizes[1] < sizes[2] < sizes[3] == sizes[4] == 128 * 129 // 2


def test_forty_sentences_take_under_6_mb_even_as_forty_classes():
    x, y = numbered([1] * 40, features=384)
    assert taught("exact", x, y, blocks=(Block("embedding", 384),)).state_bytes() < 5.9e6


@pytest.mark.parametrize("counts", [[300, 200, 7], [20, 30, 7]])
@pytest.mark.parametrize("features", [64, 5])
def test_the_solve_is_weighted_ridge_regression(counts, features):
    x, y = numbered(counts, spread=2, features=features)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    learner = taught("exact:width=150,readout=ridge", x, y, weight)
    fit, targets = learner.fit, np.eye(3)[y]
    phi = learner.features(x) / np.sqrt(fit.solution.penalty)
    oracle = Ridge(1.0).fit(phi, targets, weight)
    centred = (phi - np.average(phi, 0, weight)) * np.sqrt(weight)[:, None]
    squares = np.linalg.svd(centred, compute_uv=False) ** 2
    close(learner.margins(x), oracle.predict(phi))
    assert fit.freedom == pytest.approx((squares / (squares + 1)).sum())
    close(fit.residual, weight @ (oracle.predict(phi) - targets) ** 2)


@pytest.mark.parametrize("multi_label", [False, True])
def test_left_out_scores_are_those_of_a_fit_without_the_row(multi_label):
    x, y = numbered([12, 15, 4], spread=2)
    targets, weight = np.eye(3)[y], np.linspace(0.5, 2, len(y))
    if multi_label:
        targets = y = x[:, :3] > 0
    learner = taught("exact:width=40,readout=ridge", x, y, weight, **EMBEDDING)
    phi, found = learner.features(x), learner.left_out(examples(x, y, weight=weight))
    pushed = learner.influence(x[:2] + 1, [0, 1], [2, -1], examples(x, y, weight=weight))
    for row in (0, 14, 30):
        rest = np.arange(len(y)) != row
        oracle = Ridge(learner.fit.solution.penalty[0]).fit(phi[rest], targets[rest], weight[rest])
        close(found[row], oracle.predict(phi[[row]])[0])
        change = learner.margins(x[:2] + 1) - oracle.predict(learner.features(x[:2] + 1))
        close(pushed[:, row], [change[0, 0] - change[0, 2], change[1, 1]])


def test_ncm_and_lda_leave_a_row_out():
    x, y = numbered([12, 15, 1], spread=2)
    z, rest = lwn(x), np.arange(len(y)) != 3
    close(
        taught("ncm", x, y).left_out(examples(x, y))[3],
        taught("ncm", x[rest], y[rest]).margins(x[[3]])[0],
    )
    means, others = (
        np.array([z[kept & (y == c)].mean(0) for c in range(3)]) for kept in (y >= 0, rest)
    )
    residuals = (z - others[y])[rest]
    shrunk = 0.9 * residuals.T @ residuals / len(y) + 0.1 * ((z - means[y]) ** 2).mean() * np.eye(
        64
    )
    expected = -(cdist(z[[3]], others, "mahalanobis", VI=np.linalg.inv(shrunk))[0] ** 2) / 2
    found = taught("lda", x, y).left_out(examples(x, y))
    close(found[3] - found[3, 0], expected - expected[0])
    assert found[-1].argmin() == 2  # Without its only row, a class is never chosen.


def test_the_estimate_for_unseen_examples_matches_unseen_examples():
    learner = taught("exact:width=200,readout=ridge", *numbered([200] * 4, spread=4), **EMBEDDING)
    x, y = numbered([1000] * 4, spread=4, seed=1)
    scores, labels = learner.margins(x) - 0.25, np.eye(4)[y] - 0.25
    signal = (scores * labels).sum() / (labels**2).sum()
    noise = ((scores - signal * labels) ** 2).sum() / (labels**2).sum()
    assert calibration.signal_and_noise(learner.fit) == pytest.approx((signal, noise), rel=0.15)


@pytest.mark.parametrize(("features", "spread"), [(64, 1.0), (8, 0.15)])
def test_confidence_is_calibrated_with_thousands_of_classes(features, spread):
    random = np.random.default_rng(0)
    centres, y = random.normal(size=(5000, features)), np.repeat(np.arange(5000), 3)
    x = centres[y] + spread * random.normal(size=(len(y), features))
    unseen = centres[:400] + spread * random.normal(size=(400, features))
    probabilities = softmax(taught("exact:width=200", x, y).logits(unseen), 1)
    right = probabilities.argmax(1) == np.arange(400)
    assert probabilities.max(1).mean() == pytest.approx(right.mean(), abs=0.1)


def test_each_of_several_labels_gets_a_fair_probability():
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 10))
    odds = x @ random.normal(size=(10, 4)) - [0, 2, 4, -2]
    y = odds + random.logistic(size=odds.shape) > 0
    probabilities = expit(taught("exact:width=100", x[:1000], y[:1000]).logits(x[1000:]))
    assert abs(probabilities - expit(odds[1000:])).mean() < 0.06
    close(probabilities.mean(0), y[1000:].mean(0), atol=0.04)


def test_ncm_picks_the_nearest_mean():
    x, y = numbered([20, 5, 40], spread=6)
    assert accuracy(taught("ncm", x, y), x, NearestCentroid().fit(lwn(x), y).predict(lwn(x))) == 1


@pytest.mark.parametrize("shrinkage", [0.01, 0.5])
def test_lda_is_scikit_learns_without_priors(shrinkage):
    x, y = numbered([50, 20, 40], spread=3)
    oracle = LinearDiscriminantAnalysis("lsqr", shrinkage).fit(lwn(x), y)
    expected = oracle.decision_function(lwn(x)) - np.log(oracle.priors_)
    close(taught(f"lda:shrinkage={shrinkage}", x, y).logits(x), expected)


def test_fecam_measures_by_each_classes_shrunk_correlations():
    x, y = numbered([50, 20, 1], features=12)
    x += np.random.default_rng(1).normal(size=(len(y), 1))
    z, expected = 3 * np.arcsinh(x / 3), []
    for rows in (z[y == label] for label in range(3)):
        shrunk = identity = np.eye(12)
        if len(rows) > 1:
            covariance = np.cov(rows.T)
            shrunk = covariance + 2 * covariance.diagonal().mean() * identity
            shrunk += 0.5 * covariance[identity == 0].mean() * (1 - identity)
        inverse = np.linalg.inv(shrunk / np.sqrt(np.outer(shrunk.diagonal(), shrunk.diagonal())))
        expected.append(cdist(z, rows.mean(0)[None], "mahalanobis", VI=inverse)[:, 0] ** 2)
    learner = taught("fecam:gamma1=2,gamma2=0.5,scaling=none", x, y)
    close(learner.logits(x), -np.transpose(expected) / 12**0.5)


@pytest.mark.parametrize(
    "head", ["lda:shrinkage=0", "lda:shrinkage=2", "fecam:gamma1=-1", "exact:feature_map=tables"]
)
def test_a_wrong_setting_is_named(head):
    with pytest.raises(PerdureError, match=head.split(":")[1][:6]):
        new(head, 4)


def test_fecam_refuses_what_would_not_fit_in_memory():
    with pytest.raises(PerdureError, match="at most 4 classes"):
        taught("fecam", *numbered([1] * 5, features=8000))


@pytest.mark.parametrize("head", HEADS)
def test_an_output_without_examples_is_never_chosen(head):
    x, y = numbered([5, 5], features=3, spread=0.05)
    learner = taught(head, x, 2 * y + 1, n_classes=6)
    assert accuracy(learner, x, 2 * y + 1) == 1
    assert not softmax(learner.logits(x), 1)[:, [0, 2, 4, 5]].any()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("features", [3, 20, 64])
def test_a_weight_of_two_is_the_row_twice(head, features):
    x, y = numbered([9, 14, 6], features=features, spread=2)
    times = np.random.default_rng(features).integers(1, 4, len(y))
    weighted = taught(head, x[::-1], y[::-1], times[::-1].astype(float))
    repeated = taught(head, x.repeat(times, 0), y.repeat(times))
    close(weighted.logits(x), repeated.logits(x))
    close(weighted.novelty(x + 1), repeated.novelty(x + 1))


def test_corrections_are_updates_and_leave_the_original_alone(monkeypatch):
    x, y = numbered([330] * 3, spread=2)
    order = np.random.default_rng(0).permutation(len(y))
    x, y = x[order], y[order]
    first = learner = taught("exact:width=40", x[:680], y[:680], **EMBEDDING)
    before, solves = first.logits(x[:5]), []
    invert = lapack.invert_from_factor
    monkeypatch.setattr(lapack, "invert_from_factor", lambda r: solves.append(invert(r)))
    for row in range(680, len(y)):
        learner = learner.fork()
        learner.teach([examples(x[[row]], y[[row]], 3)])
        learner.logits(x[:1])
    assert len(solves) <= 1  # The ridge may take one step.
    assert len(learner.scatter.recent) <= 256
    close(learner.logits(x), taught("exact:width=40", x, y, **EMBEDDING).logits(x))
    assert np.array_equal(first.logits(x[:5]), before)


def test_nothing_is_solved_until_it_is_needed_and_then_only_once(monkeypatch):
    solves, invert = [], lapack.invert_from_factor
    monkeypatch.setattr(lapack, "invert_from_factor", lambda r: solves.append(invert(r)))
    x, y = numbered([150, 150])
    learner = taught("exact:width=300", x, y, **EMBEDDING)
    learner.absorb(learner.fork(), np.arange(2))
    assert not solves
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(learner.logits, [x] * 4))
    assert len(solves) == 1
    assert all(np.array_equal(answer, answers[0]) for answer in answers)


def test_an_undo_allows_for_the_rounding_of_many_rows_and_not_for_a_wrong_one():
    x, y = numbered([5, 150])
    rounded = x + 1e-3 * (np.random.default_rng(1).normal(size=x.shape) + np.arange(64) % 2)
    wrong = np.concatenate([x[:-1], -x[-1:]])
    for rows, overdrawn in ((rounded, []), (wrong, [1])):
        learner = taught("exact:width=40", x, y, **EMBEDDING)
        learner.subtract([examples(rows[y == 1], y[y == 1])])
        assert learner.overdrawn() == overdrawn


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("classes", [1, 2, 30])
def test_novelty_tells_untaught_classes_from_taught_ones(head, classes):
    learner = taught(head, *numbered([15] * classes, spread=0.7))
    x, y = numbered([10] * (classes + 5), seed=1, spread=0.7)
    novelty = learner.novelty(x)
    assert roc_auc_score(y >= classes, novelty) > 0.99
    assert 0 < np.median(novelty[y < classes]) < 0.25 < np.median(novelty[y >= classes]) < 1


@pytest.mark.parametrize("features", [2, 20, 80])
def test_rows_times_a_thousand_are_novel(features):
    x, y = numbered([60] * 3, features=features)
    learner = taught("exact:width=200", x[::2], y[::2])
    assert learner.novelty(1000 * x[1::2]).min() > max(0.9, learner.novelty(x[1::2]).max())


@pytest.mark.parametrize("head", HEADS)
def test_predicting_needs_none_of_the_tensors_for_learning(head):
    x, y = numbered([9, 9, 9])
    learner = taught(head, x, y)
    for loaded in (reloaded(learner, to_predict=True), pickle.loads(pickle.dumps(learner))):
        for answer in ("logits", "margins", "novelty"):
            close(getattr(loaded, answer)(x), getattr(learner, answer)(x), atol=1e-12)


@pytest.mark.parametrize("head", HEADS)
def test_a_state_with_any_tensor_missing_or_cut_is_refused(head):
    learner = reloaded(taught(head, *numbered([4, 4], features=3)))
    state = learner.state()
    for name in state.keys() - {"scaling.empty", "scaling.varied", "scatter.rounding", "rule"}:
        for changed in (
            {other: tensor for other, tensor in state.items() if other != name},
            state | {name: np.append(state[name], np.ones(1, state[name].dtype))},
        ):
            with pytest.raises(PerdureError, match="not those of a model"):
                learner.settings.learner(learner.problem).load_state(changed)


def test_a_pickle_holds_no_row():
    x, y = numbered([9, 9])
    learner = taught("exact:width=96", x, y, **EMBEDDING)
    assert learner.scatter.recent.runs[0][1][0].tobytes()[-64:] not in pickle.dumps(learner)


def test_learning_needs_no_pytorch():
    program = (
        "import sys, numpy as np; from perdure.learners import base, registry;"
        "learner = registry.learner_settings('exact').learner(base.Problem(4));"
        "learner.teach([base.Examples(np.eye(4), np.arange(4), 4)]); learner.state();"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_random_layer_is_uniform_with_unit_variance():
    weights = random_weights(0, 100, 1000)
    assert weights.mean() == pytest.approx(0, abs=0.01)
    assert weights.var() == pytest.approx(1, abs=0.01)
    assert not np.array_equal(weights, random_weights(1, 100, 1000))


@pytest.mark.parametrize("features", [1, 30, 384, 768, 2048, 2049, 65_536])
def test_default_sums_for_a_hundred_classes_stay_under_100_mb(features):
    size = default_width(features) + features * (features <= 2048)
    assert 8 * (size * (size + 1) // 2 + 2 * 100 * size + 2 * features) < 99e6
