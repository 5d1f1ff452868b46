"""`ncm`: the nearest class mean, a baseline with a very small state."""

import math

from torch import Tensor

from perdure.learners.closed_form import ClosedFormLearner
from perdure.learners.scaling import Scaling


class NearestMeanLearner(ClosedFormLearner):
    """Scores each class by -|z - mean|² / √features, with z the scaled input.

    The divisor keeps the softmax from saturating on wide features. It is not a calibration.
    Nothing here is random: `seed` is taken so that both closed-form learners are built alike.
    """

    def __init__(
        self,
        n_features: int,
        n_classes: int,
        seed: int = 0,
        device: str = "cpu",
        scaling: str = "auto",
    ) -> None:
        scaled = Scaling(n_features, scaling)
        super().__init__(scaled, scaled, n_features, n_classes, device)

    def _solve(self, taught: Tensor) -> tuple[Tensor, Tensor]:
        means = self.class_sums[taught] / self.counts[taught, None]
        divisor = math.sqrt(means.shape[1])
        # |z|² is the same for every class, which leaves a linear score.
        return 2 * means / divisor, -means.square().sum(1) / divisor
