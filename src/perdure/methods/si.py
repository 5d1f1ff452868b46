"""Synaptic intelligence (Zenke et al. 2017)."""

from dataclasses import dataclass

import torch

from perdure.errors import PerdureError
from perdure.methods.base import Regulariser
from perdure.network import Batch, Gradient, Network, dense
from perdure.task import Task


@dataclass(frozen=True)
class SI(Regulariser):
    """Adds c Σᵢ Ωᵢ (θᵢ − θ*ᵢ)² to the loss, for the weights θ* that the last task left.

    Each step adds −g Δθ to a weight's ω, for the gradient g without the penalty and the step Δθ
    that the optimiser really took. A task then adds ω / ((θ − θ*)² + ξ) to Ω, which is kept
    from falling below zero, as in the authors' code.

    Attributes:
        strength: c.
        damping: ξ.
    """

    damping: float = 0.1

    title = "SI"
    revision = 1

    def __post_init__(self) -> None:
        self._require_at_least(strength=0, damping=0)
        if not self.damping:
            raise PerdureError("si: damping must be above 0.")

    def begin(self, network: Network, task: Task) -> None:
        super().begin(network, task)
        for name, weights in network.parameters.items():
            network.scratch[name] = weights.clone(), torch.zeros_like(weights)

    # −g Δθ is g θ before the step less g θ after it, so no step needs a copy of the weights.

    def correct(self, network: Network, gradient: Gradient) -> None:
        whole = {name: dense(part) for name, part in gradient.items() if name in network.parameters}
        gradient |= whole
        network.scratch["gradient"] = whole
        self._add_to_paths(network, 1)

    def after_step(self, network: Network, batch: Batch, gradient: Gradient) -> None:
        self._add_to_paths(network, -1)

    def _add_to_paths(self, network: Network, sign: int) -> None:
        for name, part in network.scratch["gradient"].items():
            network.scratch[name][1].addcmul_(part, network.parameters[name], value=sign)

    def end(self, network: Network, task: Task) -> None:
        for name, weights in network.parameters.items():
            anchor, path = network.scratch[name]
            importance = path / ((weights - anchor).square() + self.damping)
            key = f"importance/{name}"
            network.state[key] = (importance + network.state.get(key, 0)).clamp(min=0)
