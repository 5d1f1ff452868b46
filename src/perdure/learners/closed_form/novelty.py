"""How unlike everything taught a row is, by its distance from the nearest class."""

from dataclasses import dataclass, replace

import numpy as np

from perdure.learners.arrays import Array
from perdure.learners.base import Tensors, require_layout
from perdure.learners.closed_form.calibration import signal_and_noise
from perdure.learners.closed_form.inverse import whitener
from perdure.learners.closed_form.ridge import Fit

MAX_WHITENED = 1_024
"""Wider inputs are measured column by column, which keeps the file and a correction small."""


@dataclass(frozen=True, eq=False)
class Novelty:
    """Mahalanobis distances to the class means, as multiples of a familiar row's.

    Attributes:
        whitener: [d, d], or [d] for one that only scales columns.
        means: whitened, [classes, d].
        usual: the squared distance that is expected of an unseen row of a taught class, and
            the same for the distance from its margins to the nearest one-hot label.
        powers: the weight of each of those two in a geometric mean.
    """

    whitener: np.ndarray
    means: np.ndarray
    usual: np.ndarray
    powers: np.ndarray

    @classmethod
    def of_sums(
        cls, class_sums: np.ndarray, counts: np.ndarray, scatter: np.ndarray, measured: np.ndarray
    ) -> "Novelty":
        taught = counts > 0
        return cls.fitted(
            class_sums[taught] / counts[taught, None], counts[taught], scatter, measured
        )

    @classmethod
    def fitted(
        cls, means: np.ndarray, counts: np.ndarray, scatter: np.ndarray, measured: np.ndarray
    ) -> "Novelty":
        """From the `scatter` of all rows about their mean, [d, d], or its diagonal.

        `measured` marks the columns whose unit is their own spread. The others' unit is 1.
        """
        rows, classes, full = counts.sum(), len(counts), scatter.ndim == 2
        between = (means - counts @ means / rows) * np.sqrt(counts)[:, None]
        within = scatter - between.T @ between if full else scatter - (between**2).sum(0)
        variances = np.maximum(scatter.diagonal() if full else scatter, 0) / rows
        # The floor lets the covariance be inverted, and keeps it from trusting a few rows.
        floor = np.where(measured, 0.1 * variances + 1e-4 + 1 / rows, 1.0)
        spare = max(rows - classes, 0) + 1
        if full:
            transform = whitener(within / spare + np.diag(floor))
            share = 1 - floor @ (transform**2).sum(1) / len(floor)
        else:
            transform = 1 / np.sqrt(np.maximum(within, 0) / spare + floor)
            share = 1 - floor @ transform**2 / len(floor)
        seen = share * len(floor)
        # Unseen rows lie farther out than those that the covariance and the means were fitted to.
        unseen = seen / max(1 - full * seen / spare, 0.1) * (1 + min(classes / rows, 1))
        # With one row to a class nothing shows its spread, so the spread between them stands in.
        guess = (variances / floor).sum() / spare
        whitened = means @ transform if full else means * transform
        return cls(transform, whitened, np.array([unseen + guess, 1.0]), np.array([1.0, 0.0]))

    def with_margins(self, fit: Fit) -> "Novelty":
        """Many classes crowd their space, and then a row's margins tell more than its distance."""
        signal = min(max(signal_and_noise(fit)[0], 0.0), 1.0)
        unseen = fit.residual.sum() * fit.examples / fit.spare**2
        usual = np.array([self.usual[0], min(max(unseen, 0.05), 1.0)])
        share = min(1.25 * signal, 1) * len(self.means) / (len(self.means) + 8)
        return replace(self, usual=usual, powers=np.array([1 - share, share]))

    @property
    def reads_margins(self) -> bool:
        return bool(self.powers[1])

    def __call__(self, z: Array, margins: Array | None = None) -> Array:
        """From 0 to 1 for each row of `z`, and 0.5 at twice the usual squared distance."""
        means = self.means
        z = z @ (self.whitener) if self.whitener.ndim == 2 else z * (self.whitener)
        nearest = -(2 * (z @ means.T) - (means**2).sum(1)).max(1)
        distance = np.maximum((z * z).sum(1) + nearest, 0.0)
        # The added 1 steadies the ratio where a few columns make the distance erratic.
        level = float(self.powers[0]) * np.log((distance + 1) / float(self.usual[0] + 1))
        if margins is not None:
            to_label = (margins * margins).sum(1) - 2 * margins.max(1) + 1
            level = level + float(self.powers[1]) * np.log(
                0.5 + to_label / float(self.usual[1]) / 2
            )
        return 1 / (1 + 8 * np.exp(-3 * level))

    def state(self) -> dict[str, np.ndarray]:
        return {f"novelty.{name}": value for name, value in vars(self).items()}

    @classmethod
    def loaded(cls, state: Tensors, size: int) -> "Novelty":
        square = "novelty.whitener" in state and state["novelty.whitener"].ndim == 2
        shapes = {
            "whitener": (size, size) if square else (size,),
            "means": (max(len(np.atleast_1d(state.get("novelty.means", 0))), 1), size),
            "usual": (2,),
            "powers": (2,),
        }
        require_layout(state, {f"novelty.{n}": ("float64", shape) for n, shape in shapes.items()})
        return cls(**{name: state[f"novelty.{name}"] for name in shapes})
