"""Synaptic intelligence (Zenke et al. 2017)."""

from dataclasses import dataclass

import torch

from perdure.errors import PerdureError
from perdure.methods.base import Method
from perdure.network import Batch, Gradient, Network, dense
from perdure.task import Task


@dataclass(frozen=True)
class SI(Method):
    """Adds c Σᵢ Ωᵢ (θᵢ − θ*ᵢ)² to the loss, for the weights θ* that the last task left.

    Each step adds −g Δθ to a weight's ω, for the gradient g without the penalty and the step Δθ
    that the optimiser really took. A task then adds ω / ((θ − θ*)² + ξ) to Ω.

    Attributes:
        strength: c.
        damping: ξ.
    """

    strength: float = 1.0
    damping: float = 0.1

    title = "SI"
    rehearses = False

    def __post_init__(self) -> None:
        self._require_at_least(strength=0, damping=0)
        if not self.damping:
            raise PerdureError("si: damping must be above 0.")

    def begin(self, network: Network, task: Task) -> None:
        for name, weights in network.parameters.items():
            anchor = weights.clone()
            network.scratch[name] = anchor, weights.clone(), torch.zeros_like(weights)
            if network.task:
                network.penalise(name, self.strength * network.state[f"importance/{name}"], anchor)

    def after_step(self, network: Network, batch: Batch, gradient: Gradient) -> None:
        for name, weights in network.parameters.items():
            _, previous, path = network.scratch[name]
            if name in gradient:
                path.addcmul_(dense(gradient[name]), previous.sub_(weights))
            previous.copy_(weights)

    def end(self, network: Network, task: Task) -> None:
        for name, weights in network.parameters.items():
            anchor, _, path = network.scratch[name]
            importance = path / ((weights - anchor).square() + self.damping)
            key = f"importance/{name}"
            network.state[key] = importance + network.state.get(key, 0)

    def check(self, network: Network) -> None:
        for name, weights in network.parameters.items():
            network.require(f"importance/{name}", weights.shape)
