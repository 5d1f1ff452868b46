"""`ncm`: the nearest class mean, a baseline with a very small state."""

from typing import Self

import numpy as np

from perdure.learners.base import Examples, Tensors, require_layout
from perdure.learners.closed_form.novelty import Novelty
from perdure.learners.closed_form.readout import NEVER, Readout, Scorer
from perdure.learners.closed_form.sums import SummingLearner


class NearestMeanLearner(SummingLearner):
    """Scores each class by -|z - mean|² / √features, with z the scaled input.

    The divisor keeps the softmax from saturating on wide features. It is not a calibration.

    Attributes:
        squares: Σ weight z², [features], which only novelty reads.
    """

    squares: np.ndarray

    def retained(self) -> list[str]:
        return self._retained("and the sum of their squares over all")

    def _begin(self) -> None:
        self.squares = np.zeros(self.size)

    def _add(self, phi: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        self.squares = self.squares + weight @ phi**2

    def _absorb(self, other: Self, outputs: np.ndarray) -> None:
        self.squares = self.squares + other.squares

    def _solve(self) -> Scorer:
        means, divisor = self.means, np.sqrt(self.size)
        # |z|² is the same for every class, which leaves a linear score.
        bias = np.where(self.counts > 0, -(means**2).sum(1) / divisor, NEVER)
        return Readout.uncalibrated(2 * means / divisor, bias)

    def left_out(self, examples: Examples) -> np.ndarray:
        z, y, margins = self.features(examples.x), examples.y, self.margins(examples.x)
        weight = np.ones(len(y)) if examples.weight is None else examples.weight
        others = self.counts[y] - weight
        remains = others > 1e-9 * weight
        means = (self.class_sums[y] - weight[:, None] * z) / np.where(remains, others, 1)[:, None]
        own = ((2 * z - means) * means).sum(1) / np.sqrt(self.size)
        margins[np.arange(len(y)), y] = np.where(remains, own, NEVER)
        return margins

    def _fit_novelty(self) -> Novelty:
        return self._novelty_by_column(self.squares)

    def _own_state(self) -> dict[str, np.ndarray]:
        return {"squares": self.squares}

    def _load_sums(self, state: Tensors) -> None:
        if state["counts"].dtype == np.int64:  # Format 1 lacks them, so take a usual spread.
            state = {"squares": self.counts @ (self.means**2 + 0.5)}
        require_layout(state, {"squares": ("float64", (self.size,))})
        self.squares = state["squares"]
