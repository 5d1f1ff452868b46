"""The closed forms that work on the scaled input itself: `ncm`, `lda` and `fecam`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from perdure.errors import PerdureError
from perdure.learners.base import Examples, Learner, Problem, Tensors, require_layout
from perdure.learners.closed_form.readout import (
    MAX_WHITENED,
    NEVER,
    PLAIN,
    Novelty,
    Readout,
    Scorer,
)
from perdure.learners.closed_form.scatter import TENSORS, Scatter, whitener
from perdure.learners.closed_form.sums import MAX_WIDTH, ClosedForm, SummingLearner
from perdure.learners.scaling import Array

MAX_PRODUCTS = 1 << 28
"""Classes times features², for 3.2 GB of sums and whiteners."""


@dataclass(frozen=True)
class NearestMean(ClosedForm):
    """`ncm`: the nearest class mean, a baseline with a very small state."""

    name: ClassVar[str] = "ncm"
    for_learning: ClassVar[frozenset[str]] = frozenset({"class_sums", "squares"})

    def learner(self, problem: Problem) -> Learner:
        return NearestMeanLearner(self, problem)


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
        weight = examples.weights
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


@dataclass(frozen=True)
class LDA(ClosedForm):
    """`lda`: class means, and one covariance that all classes share (Hayes and Kanan 2020).

    Attributes:
        shrinkage: how far the covariance is moved towards a multiple of the identity, up to 1.
    """

    for_learning: ClassVar[frozenset[str]] = TENSORS | {"class_sums"}
    shrinkage: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.shrinkage, int | float) or not 1e-6 <= self.shrinkage <= 1:
            raise PerdureError(f"shrinkage must be from 0.000001 to 1, not {self.shrinkage!r}.")

    def learner(self, problem: Problem) -> Learner:
        if problem.n_features > MAX_WIDTH:
            raise PerdureError(f"lda takes at most {MAX_WIDTH:,} features. Use exact or ncm.")
        return LDALearner(self, problem)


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
        self.scatter = self.scatter.plus(phi, weight)[0].compact()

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
        weight = examples.weights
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


@dataclass(frozen=True)
class FeCAM(ClosedForm):
    """`fecam`: class means, and a shrunk and normalised covariance for each class (Goswami et al.).

    Attributes:
        gamma1, gamma2: the shrinkage of each covariance's diagonal, and of the rest.
    """

    gamma1: float = 1.0
    gamma2: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("gamma1", self.gamma1), ("gamma2", self.gamma2)):
            if not isinstance(value, int | float) or not 0 <= value <= 1e6:
                raise PerdureError(f"{name} must be from 0 to 1,000,000, not {value!r}.")

    def learner(self, problem: Problem) -> Learner:
        return FeCAMLearner(self, problem)


@dataclass(frozen=True, eq=False)
class _Distances:
    """For each class a mean [features] and a whitener [features, features], or None if empty."""

    means: np.ndarray
    whiteners: list[np.ndarray | None]
    rule = PLAIN

    def margins(self, z: Array) -> Array:
        scores = [
            z.sum(1) * 0 + NEVER
            if transform is None
            else -(((z - mean) @ transform) ** 2).sum(1) / len(mean) ** 0.5
            for mean, transform in zip(self.means, self.whiteners, strict=True)
        ]
        return np.concatenate([score[:, None] for score in scores], axis=1)

    def logits(self, margins: Array) -> Array:
        return margins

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
