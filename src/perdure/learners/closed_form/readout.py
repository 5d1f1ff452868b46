"""The last step of a closed-form learner, from features to logits."""

from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np

from perdure.learners.arrays import Array
from perdure.learners.base import Tensors, require_layout

NEVER = -1e30
"""The score of an output without examples. It is finite, so that a softmax is always defined."""


class Scorer(Protocol):
    """What a closed-form learner has solved. It holds none of the sums."""

    def margins(self, phi: Array) -> Array: ...

    def logits(self, phi: Array) -> Array: ...

    def state(self) -> dict[str, np.ndarray]: ...


@dataclass(frozen=True, eq=False)
class Readout:
    """margins = `weight` φ + `bias`, and logits = `scale` margins + `shift`, for each output."""

    weight: np.ndarray
    bias: np.ndarray
    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def uncalibrated(cls, weight: np.ndarray, bias: np.ndarray) -> "Readout":
        return cls(weight, bias, np.ones_like(bias), np.zeros_like(bias))

    def margins(self, phi: Array) -> Array:
        return phi @ (self.weight.T) + (self.bias)

    def logits(self, phi: Array) -> Array:
        return self.margins(phi) * (self.scale) + (self.shift)

    def state(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    @classmethod
    def loaded(cls, state: Tensors, outputs: int, size: int, is_format_1: bool) -> "Readout":
        if is_format_1:
            state = {**state, "scale": np.ones(outputs), "shift": np.zeros(outputs)}
        layout = {field.name: ("float64", (outputs,)) for field in fields(cls)}
        require_layout(state, {**layout, "weight": ("float64", (outputs, size))})
        return cls(**{name: state[name] for name in layout})
