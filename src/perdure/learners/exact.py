"""`exact`: ridge regression on fixed random features, in the family of RanPAC and ACIL."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from perdure.learners import calibration, ridge
from perdure.learners.closed_form import ClosedFormLearner
from perdure.learners.random_layer import RandomLayer, default_width
from perdure.learners.scaling import Scaling


class ExactLearner(ClosedFormLearner):
    """Keeps G = Σ φφᵀ beside the class sums, and no example.

    The ridge, the weights and the calibration are functions of those sums alone. So after any
    lessons in any order it is the model that one lesson with all of their examples would give.

    Attributes:
        gram: G, [φ, φ]. Only its lower triangle is kept up to date.
    """

    def __init__(
        self,
        n_features: int,
        n_classes: int,
        seed: int = 0,
        device: str = "cpu",
        width: int | None = None,
        scaling: str = "auto",
    ) -> None:
        layer = RandomLayer(Scaling(n_features, scaling), width or default_width(n_features), seed)
        super().__init__(layer.scaling, layer, layer.out_features, n_classes, device)
        self.gram = self.class_sums.new_zeros(layer.out_features, layer.out_features)

    def _accumulate(self, phi: Tensor, y: Tensor, sign: int) -> None:
        super()._accumulate(phi, y, sign)
        ridge.add_products(self.gram, phi, sign)

    def absorb(self, other: Self, outputs: Tensor) -> None:
        super().absorb(other, outputs)
        self.gram += other.gram.to(self.device)

    def _solve(self, taught: Tensor) -> tuple[Tensor, Tensor]:
        sums = self.gram, self.class_sums[taught], self.counts[taught]
        # Tables differ in how noisy their labels are far more than encoder features do.
        choose = ridge.fitted_ridge if self.scaling.by_column else ridge.usual_ridge
        fit = ridge.solve(*sums, choose(*sums))
        scale = calibration.sharpness(fit) * calibration.boosts(self.counts[taught])
        return scale[:, None] * fit.weight, scale * fit.bias

    def _triangle(self) -> list[Tensor]:
        return [row[: position + 1] for position, row in enumerate(self.gram)]

    def state(self) -> dict[str, Tensor]:
        return {**super().state(), "gram": torch.cat(self._triangle())}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        super().load_state(state)
        stored = state["gram"].to(self.device).split(list(range(1, len(self.gram) + 1)))
        for row, values in zip(self._triangle(), stored, strict=True):
            row.copy_(values)
