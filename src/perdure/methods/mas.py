"""Memory aware synapses (Aljundi et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.methods.base import Method
from perdure.network import Network
from perdure.task import Task

ROWS_AT_ONCE = 500


@dataclass(frozen=True)
class MAS(Method):
    """Adds λ Σᵢ Ωᵢ (θᵢ − θ*ᵢ)² to the loss, for the weights θ* that the last task left.

    Each task adds to Ω the mean, over its rows, of the absolute gradient of the squared length of
    the logits that competed in it. That needs no labels.

    Attributes:
        strength: λ.
    """

    strength: float = 0.1

    title = "MAS"
    rehearses = False

    def __post_init__(self) -> None:
        self._require_at_least(strength=0)

    def begin(self, network: Network, task: Task) -> None:
        if network.task:
            for name, weights in network.parameters.items():
                importance = self.strength * network.state[f"importance/{name}"]
                network.penalise(name, importance, weights.clone())

    def end(self, network: Network, task: Task) -> None:
        def squared_length(logits: Tensor) -> Tensor:
            return (logits.square() * network.outputs[-1]).sum(-1)

        for name, weights in network.parameters.items():
            network.state.setdefault(f"importance/{name}", torch.zeros_like(weights))
        with network.evaluating():
            for positions in task.positions().split(ROWS_AT_ONCE, 1):
                sums = network.row_gradients(network.batch(task, positions), 1, squared_length)
                for name, total in sums.items():
                    network.state[f"importance/{name}"] += total / task.size

    def check(self, network: Network) -> None:
        for name, weights in network.parameters.items():
            network.require(f"importance/{name}", weights.shape)
