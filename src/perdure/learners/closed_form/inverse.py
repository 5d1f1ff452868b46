"""(S + Λ)⁻¹ for a scatter S and a diagonal penalty Λ, and its update by Woodbury's identity."""

from dataclasses import dataclass

import numpy as np

from perdure.errors import PerdureError
from perdure.learners.closed_form import lapack
from perdure.learners.closed_form.low_rank import KEPT_APART, LowRank
from perdure.learners.closed_form.scatter import Scatter


@dataclass(frozen=True, eq=False)
class Inverse:
    """`base` plus `recent`. It never changes, so a learner and its forks share it.

    Attributes:
        base: the upper triangle of a matrix in Fortran's order. While there are few rows it is
            only the diagonal Λ⁻¹, so that n rows cost an n × n system.
    """

    base: np.ndarray
    recent: LowRank
    diagonal: np.ndarray

    @classmethod
    def of(cls, scatter: Scatter, penalty: np.ndarray) -> "Inverse":
        """Over as many of the leading columns as `penalty` has."""
        columns = slice(len(penalty))
        if scatter.packed is None and len(scatter.recent) <= len(penalty) // 2:
            inverse = cls(1 / penalty, LowRank(), 1 / penalty)
            for sign, rows in scatter.recent.by_sign(columns):
                inverse = inverse.plus(rows, sign)[0]
            return inverse
        matrix = scatter.upper(columns)
        np.einsum("ii->i", matrix)[:] += penalty
        lapack.invert_from_factor(cholesky(matrix))
        return cls(matrix, LowRank(), matrix.diagonal())

    def times(self, x: np.ndarray) -> np.ndarray:
        """`x` [rows, size] times this matrix."""
        product = x * self.base if self.base.ndim == 1 else lapack.times_symmetric(x, self.base)
        self.recent.add_product(x, product)
        return product

    def plus(self, rows: np.ndarray, sign: float) -> tuple["Inverse", np.ndarray, np.ndarray]:
        """The inverse once `sign` rowsᵀ rows is added to S, with R and V.

        RᵀR = I + sign rows A⁻¹ rowsᵀ and V = R⁻ᵀ rows A⁻¹. The new inverse is A⁻¹ - sign VᵀV.
        """
        solved = self.times(rows)
        factor = cholesky((np.eye(len(rows)) + sign * (solved @ rows.T)).T)
        half = lapack.solved_below(factor, solved)
        base, recent = self.base, self.recent.plus(half, -sign)
        if len(recent) > (len(base) // 2 if base.ndim == 1 else KEPT_APART):
            base = recent.added_to(np.diag(base).T if base.ndim == 1 else base.copy(order="F"))
            recent = LowRank()
        diagonal = self.diagonal - sign * np.einsum("ij,ij->j", half, half)
        return Inverse(base, recent, diagonal), factor, half


def cholesky(upper: np.ndarray) -> np.ndarray:
    """R with RᵀR = a penalised scatter, in place of its upper triangle in Fortran's order."""
    if not lapack.factorise(upper):
        raise PerdureError(
            "The model's sums no longer describe any set of examples. This happens when rows "
            "are undone that were never taught."
        )
    return upper


def whitener(covariance: np.ndarray) -> np.ndarray:
    """A triangular matrix W for which |x W|² is the Mahalanobis distance xᵀ covariance⁻¹ x."""
    factor = cholesky(np.array(covariance, order="F"))
    lapack.invert_factor(factor)
    return np.triu(factor)
