"""`exact`: ridge regression on fixed random features, in the family of RanPAC and ACIL."""

from collections.abc import Mapping
from typing import Self

from torch import Tensor

from perdure.learners import calibration, ridge
from perdure.learners.closed_form import ClosedFormLearner
from perdure.learners.gram import Gram
from perdure.learners.random_layer import RandomLayer, default_width
from perdure.learners.scaling import Scaling


class ExactLearner(ClosedFormLearner):
    """Keeps G = Σ φφᵀ beside the class sums, and no example.

    The ridge, the weights and the calibration are functions of those sums alone. So after any
    lessons in any order it is the model that one lesson with all of their examples would give.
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
        self.gram = Gram.zeros(layer.out_features, self.device)

    def _accumulate(self, phi: Tensor, y: Tensor, sign: int) -> None:
        super()._accumulate(phi, y, sign)
        self.gram = self.gram.plus_products(phi, sign)

    def absorb(self, other: Self, outputs: Tensor) -> None:
        super().absorb(other, outputs)
        self.gram += other.gram

    def _solve(self, taught: Tensor) -> tuple[Tensor, Tensor]:
        sums = self.gram, self.class_sums[taught], self.counts[taught]
        # Tables differ in how noisy their labels are far more than encoder features do.
        choose = ridge.fitted_ridge if self.scaling.by_column else ridge.usual_ridge
        fit = ridge.solve(*sums, choose(*sums))
        scale = calibration.logit_scales(fit, *sums[1:])
        return scale[:, None] * fit.weight, scale * fit.bias

    def state(self) -> dict[str, Tensor]:
        return {**super().state(), "gram": self.gram.packed()}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        super().load_state(state)
        self.gram = self.gram.unpacked(state["gram"])
