"""The fixed random features φ of the `exact` learner."""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from perdure.learners.closed_form.ridge import Fit, Fitting, Rounding, fitted_ridge, usual_ridge
from perdure.learners.closed_form.scatter import Scatter
from perdure.learners.scaling import Array, Scaling, asinh, row_moments

BIAS_DEVIATION = 2.0
MAX_CARRIED = 2048
DEFAULT_FEATURES = 4608
"""Units and carried inputs together. Half of a float64 matrix of this size takes 85 MB."""
SQUARE_WIDTH = 2304
"""So many squares do the work of 4,096 ReLU units, in a third of the file."""


def carried(n_features: int) -> int:
    """The inputs that go into φ beside the units."""
    return n_features if n_features <= MAX_CARRIED else 0


def default_width(n_features: int) -> int:
    """Up to 4,096 units: fewer for a narrow input, and fewer beside a wide carry path."""
    return min(max(512, 128 * n_features), 4096, DEFAULT_FEATURES - carried(n_features))


def random_bytes(key: str, count: int) -> bytes:
    """Model files hold a seed, not the weights, so this function may never change.

    That is why it reads SHAKE-128, a fixed standard: NumPy may change its generators' output.
    """
    return hashlib.shake_128(f"perdure {key}".encode()).digest(count)


def random_weights(seed: int, n_inputs: int, width: int) -> np.ndarray:
    """Uniform weights [n_inputs, width] with mean 0 and variance 1."""
    weights = (
        np.frombuffer(random_bytes(f"random layer {seed}", n_inputs * width), np.uint8) - 127.5
    )
    weights /= math.sqrt((256**2 - 1) / 12)
    return weights.reshape(n_inputs, width)


@lru_cache(8)
def _unit_weights(inputs: int, width: int, seed: int) -> np.ndarray:
    """Made when first used, and shared by all models of one shape. The last row is the bias."""
    weights = random_weights(seed, inputs + 1, width)
    weights[:-1] /= math.sqrt(inputs)
    return weights


@dataclass(frozen=True)
class Units:
    """relu(a + b), or a² - 1 scaled so that all units vary as much as z, for a = z R / √inputs."""

    inputs: int
    width: int
    seed: int
    biased: bool = False
    squared: bool = False

    def __call__(self, z: Array) -> Array:
        weights = _unit_weights(self.inputs, self.width, self.seed)
        a = z @ weights[:-1]
        if self.squared:
            return (a * a - 1.0) * math.sqrt(self.inputs / 2 / self.width)
        return np.maximum(a + BIAS_DEVIATION * weights[-1] if self.biased else a, 0.0)


class RandomLayer:
    """φ(x) = [units(z), z], with z the scaled input.

    The carry path z is left out when it is very wide. LWN puts every row on one sphere, where
    b = 0 is best. Scaled columns fill their space, so there the units' kinks are spread out.
    A `levelled` layer also carries the level and the length that LWN drops. Both hardly vary among
    embeddings. They are logarithms, so they need no scale from the data.

    Attributes:
        size: the length of φ.
        probe: the columns of φ in which novelty is measured.
        measured: which of those columns are numbers on scales of their own.
        variance: about how much φ varies in all, among unrelated rows under LWN.
        boost: the power by which the ridge readout raises small classes' scores.
    """

    boost = 0.6

    def __init__(
        self, scaling: Scaling, width: int, seed: int, squared: bool, levelled: bool
    ) -> None:
        inputs, self.by_column = len(scaling.centre), scaling.by_column
        self.carries, self.size = bool(carried(inputs)), width + carried(inputs)
        # Squares cannot tell z from -z, so they need the carry path.
        squared = squared and self.carries
        self.units = Units(inputs, width, seed, self.by_column, squared)
        self.variance = carried(inputs) + (inputs if squared else width / 3)
        self.gain = levelled * 0.3 * math.sqrt(5 * inputs if squared else self.size)
        self.size += 2 * levelled
        self.probe = slice(width if self.carries else 0, self.size)
        measured = scaling.measured if self.carries else np.zeros(width, bool)
        self.measured = np.pad(measured, (0, 2 * levelled))

    def __call__(self, scaling: Scaling, x: Array) -> Array:
        z = scaling(x)
        parts = [self.units(z), z][: 1 + self.carries]
        if self.gain:
            _, mean, deviation = row_moments(x, self.units.inputs)
            length = np.sqrt(mean * mean + deviation * deviation)
            parts.append(self.gain * asinh(mean / (deviation + 0.01 * length)))
            parts.append(self.gain * np.where(length > 1e-9, np.log(length), 0.0))
        return np.concatenate(parts, axis=1)

    def fitted(self, scatter: Scatter, fitting: Fitting, rounded: Rounding) -> Fit:
        """The fit for the ridge readout."""
        # Tables differ in how noisy their labels are far more than encoder features do.
        ridge = fitted_ridge(scatter, fitting, rounded) if self.by_column else usual_ridge(scatter)
        return fitting(np.full(self.size, rounded(ridge)))
