"""`lda`: linear discriminant analysis from exact sums, as in Hayes and Kanan's streaming LDA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import numpy as np

from perdure.learners.base import Examples, Tensors
from perdure.learners.closed_form.inverse import whitener
from perdure.learners.closed_form.novelty import MAX_WHITENED, Novelty
from perdure.learners.closed_form.readout import NEVER, Readout, Scorer
from perdure.learners.closed_form.scatter import Scatter
from perdure.learners.closed_form.sums import SummingLearner

if TYPE_CHECKING:
    from perdure.learners.closed_form.settings import LDA


class LDALearner(SummingLearner):
    """Scores each class by -½ (z - mean)ᵀ Σ⁻¹ (z - mean), up to a term that all classes share.

    Σ = (1 - shrinkage) W + shrinkage (tr W / features) I, where W is the covariance within
    classes. All classes are equally likely beforehand.
    """

    settings: LDA
    scatter: Scatter

    def retained(self) -> list[str]:
        return self._retained("and the sum of products of features over all")

    def _begin(self) -> None:
        self.scatter = Scatter.zeros(self.size)

    def _add(self, phi: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        self.scatter = self.scatter.plus(phi, weight)[0]

    def _absorb(self, other: Self, outputs: np.ndarray) -> None:
        self.scatter += other.scatter

    def _whitener(self) -> np.ndarray:
        scatter, shrinkage = self.scatter, self.settings.shrinkage
        between = (self.means - scatter.mean) * np.sqrt(self.counts)[:, None]
        within = (scatter.square() - between.T @ between) / scatter.total
        variance = within.trace() / self.size
        # With one row to a class only rounding is left, and the nearest mean decides.
        floor = shrinkage * variance if variance > 1e-9 else 1.0
        return whitener((1 - shrinkage) * within + floor * np.eye(self.size))

    def _solve(self) -> Scorer:
        transform = self._once("whitener", self._whitener)
        means = self.means @ transform
        bias = np.where(self.counts > 0, -(means**2).sum(1) / 2, NEVER)
        return Readout.uncalibrated(means @ transform.T, bias)

    def left_out(self, examples: Examples) -> np.ndarray:
        """With the row out of its class's mean and of W. The divisor and the shrinkage stay."""
        transform, y = self._once("whitener", self._whitener), examples.y
        weight = np.ones(len(y)) if examples.weight is None else examples.weight
        z, means = self.features(examples.x) @ transform, self.means @ transform
        remains = self.counts[y] - weight > 1e-9 * weight
        stretch = self.counts[y] / np.where(remains, self.counts[y] - weight, np.inf)
        # W loses a multiple of r rᵀ, so Sherman and Morrison's formula gives the new inverse.
        r = z - means[y]
        lost = (1 - self.settings.shrinkage) * weight * stretch / self.scatter.total
        gain = lost / np.maximum(1 - lost * (r * r).sum(1), 1e-12)
        along = (z * r).sum(1)[:, None] - r @ means.T
        distances = (means**2).sum(1) - 2 * z @ means.T + (z * z).sum(1)[:, None]
        distances += gain[:, None] * along**2
        distances[np.arange(len(y)), y] *= stretch**2
        margins = ((z * z).sum(1)[:, None] - distances) / 2
        margins[np.flatnonzero(~remains), y[~remains]] = NEVER
        return np.where(self.counts > 0, margins, NEVER)

    def _fit_novelty(self) -> Novelty:
        spread = self.scatter.square() if self.size <= MAX_WHITENED else self.scatter.diagonal
        return Novelty.of_sums(self.class_sums, self.counts, spread, self.scaling.measured)

    def _own_state(self) -> dict[str, np.ndarray]:
        return self.scatter.state()

    def _load_sums(self, state: Tensors) -> None:
        self.scatter = Scatter.loaded(state, self.size)
