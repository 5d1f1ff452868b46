"""A symmetric matrix that is kept as the rows whose signed outer products add up to it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from perdure.learners.closed_form import lapack

KEPT_APART = 256
"""The rows that wait beside a whole matrix before they are added into a copy of it."""


@dataclass(frozen=True, eq=False)
class LowRank:
    """Σ ± u uᵀ. It never changes, so a learner and its forks share all but their newest rows.

    Attributes:
        runs: signs [k] and rows [k, size]. Each run is longer than the next, so there are few.
    """

    runs: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    def __len__(self) -> int:
        return sum(len(signs) for signs, _ in self.runs)

    def plus(self, rows: np.ndarray, sign: float) -> "LowRank":
        runs, signs = list(self.runs), np.full(len(rows), sign)
        while runs and len(runs[-1][0]) <= len(signs):
            earlier_signs, earlier = runs.pop()
            signs, rows = np.concatenate([earlier_signs, signs]), np.concatenate([earlier, rows])
        return LowRank((*runs, (signs, rows)))

    def add_product(self, x: np.ndarray, out: np.ndarray) -> None:
        """Add `x` [n, size] times this matrix to `out`."""
        for signs, rows in self.runs:
            out += (x @ rows.T * signs) @ rows

    def by_sign(self, columns: slice = slice(None)) -> Iterator[tuple[float, np.ndarray]]:
        """These columns of all the added rows, and then of all the subtracted ones."""
        for sign in (1.0, -1.0):
            parts = [
                rows[:, columns] if (signs == sign).all() else rows[signs == sign, columns]
                for signs, rows in self.runs
                if sign in signs
            ]
            if parts:
                yield sign, np.concatenate(parts) if len(parts) > 1 else parts[0]

    def added_to(self, upper: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        """Add these rows and columns into the upper triangle of a matrix in Fortran's order."""
        for sign, rows in self.by_sign(columns):
            lapack.add_products(upper, rows, sign)
        return upper
