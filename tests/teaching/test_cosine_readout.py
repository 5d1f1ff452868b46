"""The readout of `exact` for embeddings, with names and a pool, against plain calculations."""

import warnings
from concurrent.futures import Future

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from perdure.errors import PerdureError
from perdure.export.tracing import traced
from perdure.features import Block
from perdure.learners.closed_form import cosine, exact, ridge
from perdure_runtime.features import Graph
from teaching.learners import accuracy, examples, new, reloaded

WIDE = 64
CENTRES = np.random.default_rng(0).normal(size=(40, WIDE))
NAMES = CENTRES + 1.5 * np.random.default_rng(1).normal(size=CENTRES.shape)


def close(actual, expected, atol=1e-8):
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=atol)


def rows(counts, seed=0, spread=2.0):
    y = np.repeat(np.arange(len(counts)), counts)
    return CENTRES[y] + spread * np.random.default_rng(seed + 2).normal(size=(len(y), WIDE)), y


def learnt(x=None, y=None, names=None, weight=None, head="exact:width=200"):
    learner = new(head, WIDE, blocks=(Block("embedding", WIDE),))
    if x is not None:
        learner.teach([examples(x, y, weight=weight)])
    if names is not None:
        learner.describe(np.arange(len(names)), names, len(names))
    return learner


def pooled(learner, x):
    learner = learner.fork()
    learner.learn_pool(x)
    return learner


def plain_cosines(phi, y, weight, penalty, queries, within=True):
    """From every row, for the classes that have one."""
    classes = np.unique(y)
    means = np.array([np.average(phi[y == c], 0, weight[y == c]) for c in classes])
    apart = phi - (means[np.searchsorted(classes, y)] if within else np.average(phi, 0, weight))
    centred = means - means.mean(0)
    solved = np.linalg.solve((apart.T * weight) @ apart + np.diag(penalty), centred.T)
    lengths = (centred * solved.T).sum(1)
    return (queries - means.mean(0)) @ solved / np.sqrt(lengths * lengths.mean())


@pytest.mark.parametrize("within", [True, False])
@pytest.mark.parametrize("counts", [[4, 6, 1, 3], [200, 90, 1, 30]])
def test_margins_left_out_and_influence_are_those_of_a_plain_calculation(
    counts, within, monkeypatch
):
    monkeypatch.setattr(cosine, "MAX_COMPARED", 1_000 if within else 2)
    x, y = rows(counts)
    weight, asked = np.linspace(0.5, 2, len(y)), rows([1, 1], seed=1)[0]
    learner, given = learnt(x, y, weight=weight), examples(x, y, weight=weight)
    phi, penalty = learner.features(x), learner.fit.solution.penalty

    def oracle(kept, queries):
        return plain_cosines(
            phi[kept], y[kept], weight[kept], penalty, learner.features(queries), within
        )

    odds = learner.margins(x) - oracle(y >= 0, x)
    close(odds, np.tile(odds[0], (len(y), 1)))
    found, pushed = learner.left_out(given), learner.influence(asked, [0, 1], [3, -1], given)
    for row in (0, counts[0], np.flatnonzero(y == 2)[0]):
        rest = np.arange(len(y)) != row
        left = np.unique(y[rest])
        close((found[row] - odds[0])[left], oracle(rest, x[[row]])[0])
        change = oracle(y >= 0, asked)[:, left] - oracle(rest, asked)
        close(pushed[:, row], [change[0, 0] - change[0, -1], change[1, 1]])
    assert found[y == 2].argmin() == 2


@pytest.mark.parametrize(
    ("counts", "wrong"),
    [([1] * 30, 0), ([5] * 30, 0), ([20] * 30, 0.25), ([100] * 3, 0.25), ([30, 3] * 10, 0)],
)
def test_it_keeps_up_with_tuned_logistic_regression(counts, wrong):
    (x, y), (unseen, truth) = (
        rows(counts, spread=3),
        rows([2_000 // len(counts)] * len(counts), 1, 3),
    )
    random = np.random.default_rng(0)
    y = np.where(random.random(len(y)) < wrong, random.permutation(y), y)
    with warnings.catch_warnings(action="ignore"):
        fits = [LogisticRegression(C=c).fit(x, y) for c in (1e-3, 1e-2, 1)]
    best = max(fit.score(unseen, truth) for fit in fits)
    assert accuracy(learnt(x, y, head="exact"), unseen, truth) > best - 0.035


def test_confidence_falls_as_novelty_rises_and_the_same_class_wins():
    learner, (x, y) = learnt(*rows([20] * 6, spread=0.7)), rows([20] * 40, 1, 0.7)
    confidence = softmax(learner.logits(x), 1).max(1)
    assert np.median(confidence[y >= 6]) < 0.35 < 0.9 < np.median(confidence[y < 6])
    assert np.array_equal(learner.logits(x).argmax(1), learner.margins(x).argmax(1))


def test_a_distinct_class_does_not_make_its_untaught_lookalikes_familiar():
    """Twenty classes share a theme, so their prototypes are short. The other five stand alone."""
    random = np.random.default_rng(0)
    centres = np.vstack([CENTRES[39] + 0.5 * CENTRES[:20], CENTRES[20:25]])
    lookalikes = centres[20:] + 0.7 * CENTRES[25:30]

    def around(centres, count):
        return random.normal(np.repeat(centres, count, 0), 0.5)

    learner = learnt(around(centres, 30), np.repeat(np.arange(25), 30))
    familiar, new = learner.novelty(around(centres, 20)), learner.novelty(around(lookalikes, 50))
    assert (new[:, None] > familiar).mean() > 0.9
    close(reloaded(learner).novelty(lookalikes), learner.novelty(lookalikes), 1e-5)


@pytest.mark.parametrize("head", ["exact:width=200", "exact:width=200,readout=ridge"])
def test_a_new_label_gives_the_model_that_had_it_from_the_start(head):
    x, y = rows([30, 30, 2])
    to = np.where(y == 2, 3, np.where(np.arange(len(y)) < 5, 1, y))
    learner = learnt(x, y, head=head)
    learner.logits(x)
    learner.relabel(examples(x[to != y], y[to != y], 4), to[to != y])
    assert not learner.overdrawn()
    close(learner.logits(x), learnt(x, to, head=head).logits(x))


def test_names_work_where_all_of_an_encoders_vectors_point_one_way():
    """Some encoders give any two texts a cosine of 0.8. Only two of the classes have examples."""
    shared, (unseen, truth) = 4 * CENTRES[39], rows([30] * 8, 1, 1)
    x, y = rows([2, 2], spread=1)
    learner = learnt(x + shared, y, CENTRES[:8] + shared)
    assert accuracy(learner, unseen + shared, truth) > 0.9


def test_names_alone_make_a_model_and_fade_as_examples_come():
    unseen = rows([30] * 30, 1)
    assert accuracy(learnt(names=NAMES[:30]), *unseen) > 0.35
    gains = [
        accuracy(learnt(*rows([n] * 30), NAMES[:30]), *unseen)
        - accuracy(learnt(*rows([n] * 30)), *unseen)
        for n in (1, 40)
    ]
    assert gains[0] > 0.1
    assert abs(gains[1]) < 0.01


@pytest.mark.parametrize(
    "names", [NAMES[29::-1], 3 + np.random.default_rng(9).normal(size=(30, WIDE))]
)
def test_misleading_and_bare_names_cost_next_to_nothing(names):
    taught, unseen = rows([2] * 30), rows([30] * 30, 1)
    assert accuracy(learnt(*taught, names), *unseen) > accuracy(learnt(*taught), *unseen) - 0.01


def test_names_stay_apart_from_the_sums():
    (x, y), (more, more_y) = rows([3, 3, 3]), rows([2, 0, 1, 2], 1)
    named = learnt(names=NAMES[:5])
    learner, before = named.fork(), named.logits(x)
    for row in np.argsort(x[:, 0]):  # Each is an update of the last solution.
        learner.teach([examples(x[[row]], y[[row]], 5)])
        learner.logits(x)
    whole = learnt(x, y, NAMES[:5])
    close(learner.logits(x), whole.logits(x))

    other = learnt(more, 3 - more_y, NAMES[3::-1])
    learner.absorb(other, np.arange(3, -1, -1))
    learner.subtract([examples(more, more_y, 5)])
    close(reloaded(learner).logits(x), whole.logits(x))
    learner.subtract([examples(x, y, 5)])
    close(reloaded(learner).logits(x), before)

    whole.regroup(np.array([2, 1, 0, -1, -1]))
    close(whole.logits(x), learnt(x, 2 - y, NAMES[2::-1]).logits(x))
    whole.describe(np.arange(3), np.full((3, WIDE), np.nan), 3)
    close(whole.logits(x), learnt(x, 2 - y).logits(x))
    named.regroup(np.full(5, -1))
    assert reloaded(named).logits(x).shape == (len(x), 0)


def test_a_table_takes_neither_names_nor_a_pool():
    learner = new("exact", 3)
    assert not learner.reads_names
    with pytest.raises(PerdureError, match="one text or picture"):
        learner.learn_pool(np.eye(3))


@pytest.mark.parametrize(
    ("shots", "counts", "gain"),
    [(0, [60] * 10, 0.05), (2, [60] * 10, 0.03), (5, [100, 5] * 5, -0.005), (5, [30] * 20, -0.005)],
)
def test_a_pool_helps_and_a_skewed_or_foreign_one_does_no_harm(shots, counts, gain):
    learner = learnt(*(rows([shots] * 10) if shots else (None, None)), NAMES[:10])
    unseen = rows([100] * 10, 1)
    after = pooled(learner, rows(counts, 2)[0])
    assert accuracy(after, *unseen) > accuracy(learner, *unseen) + gain
    close(pooled(after, unseen[0][:0]).logits(unseen[0]), learner.logits(unseen[0]))
    again = pooled(reloaded(after), unseen[0][::20])
    close(again.logits(unseen[0]), pooled(learner, unseen[0][::20]).logits(unseen[0]), 1e-3)


@pytest.mark.parametrize("count", [1, 2, 12])
def test_a_tiny_pool_of_one_repeated_row_changes_few_answers(count):
    learner, (x, y) = learnt(*rows([5] * 3, spread=1)), rows([20] * 3, 1, 1)
    assert accuracy(pooled(learner, x[[0] * count]), x, y) > 0.95


def test_what_a_person_teaches_later_outweighs_the_pool():
    pool, truth = rows([60] * 6, 2, 1)
    learner = pooled(learnt(*rows([3] * 5, spread=1)), pool)
    learner.teach([examples(*(part[truth == 5][:3] for part in (pool, truth)))])
    assert accuracy(learner, pool[truth == 5], 5) > 0.9
    assert learner.logits(pool[:1]).argmax() == 0
    learner.teach([examples(pool[:1], np.array([1]), 6)])
    assert learner.logits(pool[:1]).argmax() == 1


def test_a_file_and_a_graph_answer_as_the_learner_does():
    x, y = rows([3, 3, 3, 0, 0])
    learner = pooled(learnt(x, y, NAMES[:4]), rows([20] * 5, 2)[0])
    learner.describe(np.array([4]), NAMES[4:5], 5)
    gives = {"logits": (5,), "novelty": ()}
    graph = traced(
        lambda x: dict(zip(gives, learner.formula()(x), strict=True)), ("x", WIDE), gives
    )
    found = Graph(graph.SerializeToString())(x=x)
    for name in gives:
        close(found[name], getattr(learner, name)(x), 1e-5)
        close(getattr(reloaded(learner, to_predict=True), name)(x), getattr(learner, name)(x))


@pytest.mark.parametrize("count", [40, 250])
def test_float32_keeps_undo_exact_to_a_ten_thousandth(count, monkeypatch):
    monkeypatch.setattr(exact, "NARROWED_FROM", 1)
    (x, y), asked = rows([count] * 4), rows([20] * 4, 1)[0]
    learner, parts = learnt(x, y), np.arange(len(y)) % 10
    assert learner.state()["scatter"].dtype == np.float32
    for part in range(9):
        learner = reloaded(learner)
        learner.subtract([examples(x[parts == part], y[parts == part])])
    learner = reloaded(learner)
    learner.teach([examples(x[:1], y[:1], 4)])
    kept = np.append(np.flatnonzero(parts == 9), 0)
    expected = learnt(x[kept], y[kept]).logits(asked)
    close(softmax(learner.logits(asked), 1), softmax(expected, 1), 1e-4)


def test_a_ready_learner_never_solves_for_a_correction_and_ends_exact(monkeypatch):
    jobs, solves, solve = [], [], ridge.solve

    def submit(job):
        jobs.append((job, Future()))
        return jobs[-1][1]

    def finish():
        while jobs:
            job, future = jobs.pop()
            future.set_result(job())
        solves.clear()

    monkeypatch.setattr(exact, "_QUICK_SOLVE", 0)
    monkeypatch.setattr(exact._SOLVER, "submit", submit)
    x, y = rows([80] * 6)
    order = np.random.default_rng(0).permutation(len(y))
    x, y, noisy = x[order], y[order], np.where(np.arange(len(y)) % 3, y[order], y)
    learner, renewals = reloaded(learnt(x[:20], noisy[:20], NAMES[:6], head="exact:width=64")), 0
    learner.stay_ready()
    monkeypatch.setattr(ridge, "solve", lambda *sums: solves.append(1) or solve(*sums))
    for row in range(20, len(y)):
        learner = learner.fork()
        learner.teach([examples(x[[row]], y[[row]], 6)])
        learner.relabel(examples(x[[row]], y[[row]], 6), noisy[[row]])
        learner.logits(x[:1])
        assert not solves
        if jobs and row % 10 == 0:
            whole = learnt(x[: row + 1], noisy[: row + 1], NAMES[:6], head="exact:width=64")
            close(reloaded(learner).logits(x[:9]), whole.logits(x[:9]))
            renewals += 1
            finish()
    for _ in range(2):
        finish()
        learner.logits(x[:1])
    assert renewals >= 3
    assert len(learner.scatter.recent) <= 256
    close(learner.logits(x), learnt(x, noisy, NAMES[:6], head="exact:width=64").logits(x))


@pytest.mark.parametrize("counts", [[10, 1], [10, 1, 1, 1], [40, 40, 1]])
def test_a_class_does_not_win_by_having_more_examples(counts):
    x, _ = rows([100] * len(counts), 99, 3)
    shares = [learnt(*rows(counts, seed, 3)).logits(x).argmax(1) == 0 for seed in range(20)]
    assert np.mean(shares) == pytest.approx(1 / len(counts), abs=0.15)
