import numpy as np
import pytest
import scipy.stats

from perdure.bench.metrics import METRICS, Interval, cells

MATRIX = np.array([[10, 12, 8], [90, 20, 10], [94, 80, 14], [60, 70, 86]], float)
BY_HAND = {
    "acc": (60 + 70 + 86) / 3,
    "fa1": 60,
    "bwt": ((60 - 90) + (70 - 80)) / 2,
    "fwt": ((20 - 12) + (14 - 8)) / 2,
    "forgetting": ((94 - 60) + (80 - 70)) / 2,
    "avg_acc": (90 + (94 + 80) / 2 + (60 + 70 + 86) / 3) / 3,
}


@pytest.mark.parametrize("metric", METRICS)
def test_the_metrics_match_a_hand_made_matrix(metric):
    assert METRICS[metric](MATRIX) == pytest.approx(BY_HAND[metric])
    assert METRICS[metric](np.stack([MATRIX, MATRIX / 2])).tolist() == pytest.approx(
        [BY_HAND[metric], BY_HAND[metric] / 2]
    )


@pytest.mark.parametrize(
    ("evaluation", "known"),
    [("final", {"acc", "fa1"}), ("needed", {"acc", "fa1", "bwt"}), ("all", set(METRICS))],
)
def test_a_metric_is_right_or_unknown_on_a_partial_matrix(evaluation, known):
    whole = np.random.default_rng(0).uniform(0, 100, (7, 6))
    partial = np.where(cells(evaluation, 6), whole, np.nan)
    for name, metric in METRICS.items():
        assert metric(partial) == metric(whole) if name in known else np.isnan(metric(partial))


def test_a_single_task_has_no_transfer():
    found = {name: float(metric(np.array([[10.0], [90]]))) for name, metric in METRICS.items()}
    assert [name for name, value in found.items() if not np.isnan(value)] == [
        "acc",
        "fa1",
        "avg_acc",
    ]


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_intervals_are_students(seeds):
    a, b = np.random.default_rng(seeds).normal(70, 3, (2, seeds))
    paired = Interval.paired(range(seeds), a, [99, *reversed(range(seeds))], np.r_[0, b[::-1]])
    for found, test in (
        (Interval.of(a), scipy.stats.ttest_1samp(a, 0)),
        (paired, scipy.stats.ttest_rel(a, b)),
    ):
        ends = found.mean - found.half_width, found.mean + found.half_width
        assert ends == pytest.approx(tuple(test.confidence_interval()))


def test_one_seed_has_a_mean_and_no_interval():
    assert f"{Interval.of(np.array([71.26, np.nan]))}" == "71.3"
