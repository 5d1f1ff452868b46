"""Metrics of an accuracy matrix, and their intervals over seeds.

A matrix is [..., tasks + 1, tasks]: row 0 is the untrained learner, row i follows task i, and
column j is the test of task j + 1. A metric that needs a cell which is NaN is NaN.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.special

from perdure.errors import unknown

EVALUATIONS = ("final", "needed", "seen", "all")
"""Which cells to evaluate. Each choice includes the ones before it."""


def cells(evaluation: str, tasks: int) -> np.ndarray:
    """The cells to evaluate, bool [tasks + 1, tasks].

    `final` is the last row, for ACC and FA1. `needed` adds each task just after it is learnt, for
    BWT, and task 1 throughout, for its plot. `seen` has every task learnt so far after each task,
    for forgetting and average incremental accuracy. Forward transfer needs `all`.
    """
    if evaluation not in EVALUATIONS:
        raise unknown("evaluation", evaluation, EVALUATIONS)
    wanted = np.full((tasks + 1, tasks), evaluation == "all")
    wanted[-1] = True
    if evaluation == "needed":
        wanted[1:] |= np.eye(tasks, dtype=bool)
        wanted[1:, 0] = True
    if evaluation == "seen":
        wanted[1:] = np.tri(tasks, dtype=bool)
    return wanted


def _mean(by_task: np.ndarray) -> np.ndarray:
    if not by_task.shape[-1]:
        return np.full(by_task.shape[:-1], np.nan)
    return np.asarray(by_task.mean(-1))


def acc(matrix: np.ndarray) -> np.ndarray:
    """The mean final accuracy over all tasks."""
    return _mean(matrix[..., -1, :])


def fa1(matrix: np.ndarray) -> np.ndarray:
    """The final accuracy on task 1."""
    return matrix[..., -1, 0]


def bwt(matrix: np.ndarray) -> np.ndarray:
    """Backward transfer: the mean change, for all tasks but the last, since each was learnt."""
    return _mean((matrix[..., -1, :] - matrix.diagonal(-1, -2, -1))[..., :-1])


def fwt(matrix: np.ndarray) -> np.ndarray:
    """Forward transfer: the mean lead over no training, for tasks 2 on, just before each."""
    return _mean((matrix.diagonal(0, -2, -1) - matrix[..., 0, :])[..., 1:])


def forgetting(matrix: np.ndarray) -> np.ndarray:
    """The mean fall, for all tasks but the last, from the best accuracy since each was learnt."""
    before_last = matrix[..., 1:-1, :-1]
    was_learnt = np.tri(before_last.shape[-1], dtype=bool)
    best = np.max(before_last, -2, initial=-np.inf, where=was_learnt)
    return _mean(best - matrix[..., -1, :-1])


def seen_accuracy(matrix: np.ndarray) -> np.ndarray:
    """After each task, the mean accuracy on all tasks so far, [..., tasks]."""
    was_learnt = np.tri(matrix.shape[-1], dtype=bool)
    return np.asarray(np.mean(matrix[..., 1:, :], -1, where=was_learnt))


def pooled_accuracy(matrix: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
    """After each task, the share of all test rows so far that is right, [..., tasks].

    `test_rows` [..., tasks] counts each task's. With equal counts it is `seen_accuracy`.
    """
    was_learnt = np.tri(matrix.shape[-1], dtype=bool)
    right = np.sum(matrix[..., 1:, :] * test_rows[..., None, :], -1, where=was_learnt)
    return np.asarray(right / test_rows.cumsum(-1))


def avg_acc(matrix: np.ndarray) -> np.ndarray:
    """Average incremental accuracy: the mean of `seen_accuracy` over the tasks."""
    return _mean(seen_accuracy(matrix))


METRICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    metric.__name__: metric for metric in (acc, fa1, bwt, fwt, forgetting, avg_acc)
}
"""The metrics of an accuracy matrix, by name."""
POOLED = ("pooled_acc", "avg_pooled_acc")
"""The last and the mean of `pooled_accuracy`, which PILOT calls last and average accuracy."""
METRIC_NAMES = (*METRICS, "anytime_acc", *POOLED)


@dataclass(frozen=True)
class Interval:
    """A mean over seeds, and the half-width of its 95% t-interval. Either is NaN if unknown."""

    mean: float
    half_width: float

    @classmethod
    def of(cls, by_seed: np.ndarray) -> "Interval":
        """The interval of the values that are not NaN."""
        values = by_seed[~np.isnan(by_seed)]
        if len(values) < 2:
            return cls(float(values[0]) if len(values) else np.nan, np.nan)
        t = scipy.special.stdtrit(len(values) - 1, 0.975)
        return cls(float(values.mean()), float(t * values.std(ddof=1) / np.sqrt(len(values))))

    @classmethod
    def paired(
        cls,
        seeds: Sequence[int],
        values: np.ndarray,
        other_seeds: Sequence[int],
        others: np.ndarray,
    ) -> "Interval":
        """The interval of `values` − `others`, over the seeds that both have."""
        _, own, theirs = np.intersect1d(seeds, other_seeds, return_indices=True)
        return cls.of(values[own] - others[theirs])

    def __format__(self, spec: str) -> str:
        spec = spec or ".1f"
        mean = f"{self.mean:{spec}}"
        if not set(mean) & set("123456789"):  # What rounds to zero has no minus sign.
            mean = f"{0.0:{spec}}"
        if np.isnan(self.half_width):
            return "" if np.isnan(self.mean) else mean
        return f"{mean} ± {self.half_width:{spec.lstrip('+')}}"
