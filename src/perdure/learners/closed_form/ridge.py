"""Ridge regression from features to one-hot or multi-hot labels, from running sums alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from perdure.learners.closed_form import lapack
from perdure.learners.closed_form.scatter import Inverse, Scatter

CLASSES_AT_ONCE = 1_024


@dataclass(frozen=True, eq=False)
class RowUpdate:
    """Rows that were added to the sums (`sign` 1), subtracted (-1) or relabelled (0).

    Attributes:
        rows, targets: [rows, φ] and [rows, outputs], as `Scatter.centred` gives them.
        moved: [rows]. The mean of φ moves by `sign` `moved` `rows`.
    """

    rows: np.ndarray
    targets: np.ndarray
    moved: np.ndarray
    sign: float


def by_sign(changes: Sequence[RowUpdate], outputs: int) -> Iterator[RowUpdate]:
    """The same changes as one block for each sign, with the additions first."""
    for sign in (1.0, 0.0, -1.0):
        if alike := [change for change in changes if change.sign == sign]:
            targets = [padded(change.targets.T, outputs).T for change in alike]
            rows, moved = [one.rows for one in alike], [one.moved for one in alike]
            yield RowUpdate(
                np.concatenate(rows), np.concatenate(targets), np.concatenate(moved), sign
            )


def padded(values: np.ndarray, outputs: int) -> np.ndarray:
    """With rows of zeros for the outputs that `values` [outputs so far, n] lacks."""
    lacking = outputs - len(values)
    return np.concatenate([values, np.zeros((lacking, values.shape[1]))]) if lacking else values


@dataclass(frozen=True, eq=False)
class Solution:
    """The `weight` [outputs, φ] that minimises Σ |W φ + b - y|² + Σ `penalty` W².

    Attributes:
        given, solved: further rows [k, φ], and the mean of φ and those times the inverse.
    """

    penalty: np.ndarray
    inverse: Inverse
    weight: np.ndarray
    given: np.ndarray | None = None
    solved: np.ndarray | None = None

    def after(self, change: RowUpdate) -> "Solution":
        """A step of recursive least squares, which costs no factorisation of the scatter."""
        rows = change.rows[:, : len(self.penalty)]
        if not change.sign:
            return replace(self, weight=self.weight + change.targets.T @ self.inverse.times(rows))
        inverse, factor, half = self.inverse.plus(rows, change.sign)

        def updated(weight: np.ndarray, targets: np.ndarray) -> np.ndarray:
            errors = lapack.solved_below(factor, targets - rows @ weight.T)
            step: np.ndarray = np.dot(change.sign * errors.T, half)
            step += weight
            return step

        solved = self.solved
        if solved is not None:
            solved = updated(solved, padded(change.moved[None], len(solved)).T)
        weight = updated(self.weight, change.targets)
        return Solution(self.penalty, inverse, weight, self.given, solved)

    def solving(self, given: np.ndarray | None, mean: np.ndarray) -> "Solution":
        if given is self.given:
            return self
        solved = None if given is None else self.inverse.times(np.vstack([mean, given]))
        return replace(self, given=given, solved=solved)


@dataclass(frozen=True, eq=False)
class Fit:
    """A solution, and what the sums tell about it. Each array has a value for each output."""

    solution: Solution
    scatter: Scatter
    class_sums: np.ndarray
    counts: np.ndarray

    @property
    def examples(self) -> float:
        return self.scatter.total

    @property
    def weight(self) -> np.ndarray:
        return self.solution.weight

    @cached_property
    def _at_mean(self) -> np.ndarray:
        return np.asarray(self.weight @ self.scatter.mean[: self.weight.shape[1]])

    @property
    def bias(self) -> np.ndarray:
        return np.asarray(self.counts / max(self.examples, 1e-300) - self._at_mean)

    @cached_property
    def determined(self) -> np.ndarray:
        """For each feature, from 0 to 1, how far the rows and not the penalty set its weights."""
        return np.asarray(np.maximum(1 - self.solution.penalty * self.solution.inverse.diagonal, 0))

    @property
    def freedom(self) -> float:
        """The effective number of weights per output, tr S (S + Λ)⁻¹."""
        return float(self.determined.sum())

    @property
    def spare(self) -> float:
        """The examples' degrees of freedom that the weights and the bias leave unused."""
        return max(self.examples - 1 - self.freedom, 1e-9)

    @property
    def variation(self) -> np.ndarray:
        """The residual that always answering with the output's share would leave."""
        return np.asarray(self.counts * (1 - self.counts / max(self.examples, 1e-300)))

    @cached_property
    def explained(self) -> np.ndarray:
        """Σ over the output's examples of their score, less its share of the examples."""
        sums = self.class_sums[:, : self.weight.shape[1]]
        return np.asarray(np.einsum("ij,ij->i", sums, self.weight) - self.counts * self._at_mean)

    @cached_property
    def penalties(self) -> np.ndarray:
        """Σ `penalty` W²."""
        return np.asarray(np.einsum("ij,ij,j->i", self.weight, self.weight, self.solution.penalty))

    @property
    def residual(self) -> np.ndarray:
        """Σ (score - label)² over the examples."""
        return np.asarray(np.maximum(self.variation - self.explained - self.penalties, 0))


Fitting = Callable[[np.ndarray], Fit]
"""Gives the fit for a penalty on each of the leading features."""
Rounding = Callable[[float], float]


@dataclass(frozen=True, eq=False)
class WarmStart:
    """The solutions that were last found, and the changes to the sums since then."""

    solutions: tuple[Solution, ...] = ()
    changes: tuple[RowUpdate, ...] = ()

    def takes(self, rows: int) -> bool:
        """Whether updating by these further rows will still be cheaper than solving afresh."""
        waiting = rows + sum(len(change.rows) for change in self.changes)
        return bool(self.solutions) and waiting <= len(self.solutions[-1].penalty) // 4

    def plus(self, change: RowUpdate) -> "WarmStart":
        return replace(self, changes=(*self.changes, change))

    def regrouped(self, pool: Callable[[np.ndarray], np.ndarray]) -> "WarmStart":
        """With `pool` applied along the outputs. Weights are linear in the labels."""
        return WarmStart(
            tuple(replace(one, weight=pool(one.weight)) for one in self.solutions),
            tuple(replace(one, targets=pool(one.targets.T).T) for one in self.changes),
        )

    def find(self, penalty: np.ndarray) -> Solution | None:
        return next((one for one in self.solutions if np.array_equal(one.penalty, penalty)), None)

    def updated(self, solution: Solution, outputs: int) -> Solution:
        solution = replace(solution, weight=padded(solution.weight, outputs))
        for change in by_sign(self.changes, outputs):
            solution = solution.after(change)
        return solution


def solve(
    scatter: Scatter, class_sums: np.ndarray, counts: np.ndarray, penalty: np.ndarray
) -> Solution:
    inverse, size = Inverse.of(scatter, penalty), len(penalty)
    weight = np.empty((len(counts), size))
    for start in range(0, len(counts), CLASSES_AT_ONCE):
        some = slice(start, start + CLASSES_AT_ONCE)
        # Centring both sides leaves the bias free.
        weight[some] = inverse.times(
            class_sums[some, :size] - counts[some, None] * scatter.mean[:size]
        )
    return Solution(penalty, inverse, weight)


def on_grid(values: Any) -> Any:
    """The nearest powers of two. While the ridge stays on one step, a lesson is an update.

    The steps lie a little off the round numbers, on which rounding errors would pick a side.
    """
    return np.exp2(np.round(np.log2(values) + 1e-3))


def usual_ridge(scatter: Scatter, columns: slice = slice(None)) -> float:
    """4 / √examples times the mean eigenvalue of S, which suits encoder features."""
    trace, mean = scatter.diagonal[columns].sum(), scatter.mean[columns]
    # Identical examples leave only rounding in the trace.
    least = max(1e-6 * (trace + scatter.total * (mean @ mean)), 1e-8)
    return float(4 / np.sqrt(scatter.total) * max(trace, least) / len(mean))


def evidence_step(fit: Fit) -> float:
    """The factor by which MacKay's rule would move the penalty: to noise over weight variance."""
    return float(fit.residual.sum() / fit.spare * fit.freedom / max(fit.penalties.sum(), 1e-30))


def fitted_ridge(scatter: Scatter, fitting: Fitting, rounded: Rounding) -> float:
    """The usual ridge, moved by the evidence of a pilot fit.

    The pilot takes half of the features, so it costs an eighth of a solve. One plain step falls
    well short, so the step is taken twice over.
    """
    size = len(scatter.mean)
    half = (size + 1) // 2
    pilot = fitting(np.full(half, rounded(usual_ridge(scatter, slice(half)) * half / size)))
    return usual_ridge(scatter) * min(max(evidence_step(pilot) ** 2, 1 / 30), 30)
