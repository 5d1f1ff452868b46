"""`fecam`: Mahalanobis distances under each class's own covariance (Goswami et al. 2023)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from perdure.errors import PerdureError
from perdure.learners.arrays import Array
from perdure.learners.base import Tensors, require_layout
from perdure.learners.closed_form.inverse import whitener
from perdure.learners.closed_form.novelty import Novelty
from perdure.learners.closed_form.readout import NEVER, Scorer
from perdure.learners.closed_form.sums import SummingLearner

if TYPE_CHECKING:
    from perdure.learners.closed_form.settings import FeCAM

MAX_PRODUCTS = 1 << 28
"""Classes times features², for 3.2 GB of sums and whiteners."""


@dataclass(frozen=True, eq=False)
class _Distances:
    """For each class a mean [features] and a whitener [features, features], or None if empty."""

    means: np.ndarray
    whiteners: list[np.ndarray | None]

    def logits(self, z: Array) -> Array:
        scores = [
            z.sum(1) * 0 + NEVER
            if transform is None
            else -(((z - (mean)) @ (transform)) ** 2).sum(1) / len(mean) ** 0.5
            for mean, transform in zip(self.means, self.whiteners, strict=True)
        ]
        return np.concatenate([score[:, None] for score in scores], axis=1)

    margins = logits

    def state(self) -> dict[str, np.ndarray]:
        """They are twice the size of the sums, so they are solved again after loading."""
        return {}


class FeCAMLearner(SummingLearner):
    """Scores each class by -(z - mean)ᵀ R⁻¹ (z - mean) / √features.

    R is the correlation matrix of the class's covariance after shrinking: `gamma1` times its mean
    variance is added to its diagonal, and `gamma2` times its mean covariance, if positive, to the
    rest. A class without spread, such as one of a single row, has R = I.

    Attributes:
        products: for each output the lower triangle of Σ weight z zᵀ, row after row.
    """

    settings: FeCAM
    products: dict[int, np.ndarray]
    _whitened: dict[int, tuple[np.ndarray, np.ndarray]]
    """Each output's whitener, beside the products that it was solved from."""

    def retained(self) -> list[str]:
        return self._retained("and the sum of their products")

    def _begin(self) -> None:
        self.products, self._whitened = {}, {}

    def _plus(self, additions: list[tuple[int, np.ndarray]]) -> None:
        self.products = dict(self.products)
        for output, products in additions:
            self.products[output] = self.products.get(output, 0) + products

    def _add(self, phi: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        outputs, lower = np.unique(y).tolist(), np.tri(self.size, dtype=bool)
        if weight[0] > 0 and len({*self.products, *outputs}) * self.size**2 > MAX_PRODUCTS:
            raise PerdureError(
                f"fecam keeps a matrix for each class, so with {self.size:,} features it takes at "
                f"most {MAX_PRODUCTS // self.size**2:,} classes. Use lda or exact."
            )
        self._plus([(c, ((phi[y == c].T * weight[y == c]) @ phi[y == c])[lower]) for c in outputs])

    def _absorb(self, other: Self, outputs: np.ndarray) -> None:
        self._plus([(int(outputs[output]), part) for output, part in other.products.items()])

    def regroup(self, outputs: np.ndarray) -> None:
        super().regroup(outputs)
        before, self.products = self.products, {}
        self._plus([(int(outputs[c]), part) for c, part in before.items() if outputs[c] >= 0])

    def _solve(self) -> Scorer:
        means, whitened = self.means, {}
        for output in np.flatnonzero(self.counts > 0).tolist():
            products, known = self.products[output], self._whitened.get(output)
            if known is None or known[0] is not products:
                known = products, self._whitener(products, means[output], self.counts[output])
            whitened[output] = known
        self._whitened = whitened
        return _Distances(
            means, [whitened[c][1] if c in whitened else None for c in range(len(means))]
        )

    def _whitener(self, products: np.ndarray, mean: np.ndarray, count: float) -> np.ndarray:
        size, moments = self.size, np.zeros((self.size, self.size))
        moments[np.tri(size, dtype=bool)] = products / count
        covariance = moments + np.tril(moments, -1).T - np.outer(mean, mean)
        variance = covariance.trace() / size
        if abs(variance) < 1e-9:
            return np.eye(size)
        # LWN makes the mean covariance negative by just enough to leave R singular.
        shared = max((covariance.sum() - covariance.trace()) / max(size * (size - 1), 1), 0)
        on, off = self.settings.gamma1 * variance, self.settings.gamma2 * shared
        covariance += off + max(on - off, 1e-6 * variance) * np.eye(size)
        return np.asarray(np.sqrt(abs(covariance.diagonal()))[:, None] * whitener(covariance))

    def _fit_novelty(self) -> Novelty:
        diagonal = np.cumsum(np.arange(1, self.size + 1)) - 1
        squares = np.sum([products[diagonal] for products in self.products.values()], 0)
        return self._novelty_by_column(squares)

    def left_out(self, examples: Any) -> np.ndarray:
        raise PerdureError("fecam cannot score rows as if they had been left out. exact can.")

    def _own_state(self) -> dict[str, np.ndarray]:
        zeros = np.zeros(self.size * (self.size + 1) // 2)
        return {
            "products": np.array([self.products.get(c, zeros) for c in range(len(self.counts))])
        }

    def _load_sums(self, state: Tensors) -> None:
        shape = (len(self.counts), self.size * (self.size + 1) // 2)
        require_layout(state, {"products": ("float64", shape)})
        self.products, self._whitened = dict(enumerate(state["products"])), {}

    def _loaded_answers(self, state: Tensors, is_format_1: bool) -> dict[str, Any]:
        return {"novelty": Novelty.loaded(state, self.size)}
