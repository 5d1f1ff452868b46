"""The fixed random ReLU layer of the `exact` learner."""

import hashlib
import math
from functools import cached_property
from typing import Protocol

import numpy as np

from perdure.learners.arrays import Array, asinh
from perdure.learners.closed_form.ridge import Fit, Fitting, Rounding, fitted_ridge, usual_ridge
from perdure.learners.closed_form.scatter import Scatter
from perdure.learners.scaling import Scaling, row_moments

BIAS_DEVIATION = 2.0
MAX_CARRIED = 2048
DEFAULT_FEATURES = 4608
"""Units and carried inputs together. Half of a float64 matrix of this size takes 85 MB."""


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


class Layer(Protocol):
    """A fixed feature map φ, with the rule by which its weights are penalised.

    Attributes:
        size: the length of φ.
        probe: the columns of φ in which novelty is measured.
        measured: which of those columns are numbers on scales of their own.
        boost: the power by which small classes' scores are raised.
    """

    boost: float
    size: int
    probe: slice
    measured: np.ndarray

    def __call__(self, scaling: Scaling, x: Array) -> Array: ...

    def fitted(self, scatter: Scatter, fitting: Fitting, rounded: Rounding) -> Fit: ...


class RandomLayer:
    """φ(x) = [relu(z R / √features + b), z], with z the scaled input.

    The carry path z is left out when it is very wide. LWN puts every row on one sphere, where
    b = 0 is best. Scaled columns fill their space, so there the units' kinks are spread out.
    """

    boost = 0.6

    def __init__(self, scaling: Scaling, width: int, seed: int) -> None:
        inputs, self.by_column = len(scaling.centre), scaling.by_column
        self.units = ReluUnits(inputs, width, seed, self.by_column)
        self.size, self.carries = width + carried(inputs), bool(carried(inputs))
        self.probe = slice(width, self.size) if self.carries else slice(0, width)
        self.measured = scaling.measured if self.carries else np.zeros(width, bool)

    def __call__(self, scaling: Scaling, x: Array) -> Array:
        z = scaling(x)
        return np.concatenate([self.units(z), z], axis=1) if self.carries else self.units(z)

    def fitted(self, scatter: Scatter, fitting: Fitting, rounded: Rounding) -> Fit:
        # Tables differ in how noisy their labels are far more than encoder features do.
        ridge = fitted_ridge(scatter, fitting, rounded) if self.by_column else usual_ridge(scatter)
        return fitting(np.full(self.size, rounded(ridge)))


class LevelledLayer(RandomLayer):
    """For wide rows of numbers under LWN, which also carries the level and length that LWN drops.

    Both hardly vary among embeddings. They are logarithms, so they need no scale from the data.
    """

    def __init__(self, scaling: Scaling, width: int, seed: int) -> None:
        super().__init__(scaling, width, seed)
        self.gain, self.size = 0.3 * math.sqrt(self.size), self.size + 2
        self.probe = slice(self.probe.start, self.size)
        self.measured = np.append(self.measured, [False, False])

    def __call__(self, scaling: Scaling, x: Array) -> Array:
        _, mean, deviation = row_moments(x, len(scaling.centre))
        length = np.sqrt(mean * mean + deviation * deviation)
        level = asinh(mean / (deviation + 0.01 * length))
        length = np.where(length > 1e-9, np.log(length), 0 * length)
        return np.concatenate(
            [super().__call__(scaling, x), self.gain * level, self.gain * length], axis=1
        )


class ReluUnits:
    """relu(z R / √inputs + b)."""

    def __init__(self, inputs: int, width: int, seed: int, biased: bool) -> None:
        self._made_from = inputs, width, seed, biased

    @cached_property
    def _weights(self) -> tuple[np.ndarray, np.ndarray]:
        """They are made when first used, so that describing a model does not wait for them."""
        inputs, width, seed, biased = self._made_from
        weights = random_weights(seed, inputs + 1, width)
        weights[:-1] /= math.sqrt(inputs)
        return weights[:-1], biased * BIAS_DEVIATION * weights[-1]

    def __call__(self, z: Array) -> Array:
        weight, bias = self._weights
        return np.maximum(z @ weight + bias, 0.0)
