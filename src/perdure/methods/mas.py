"""Memory aware synapses (Aljundi et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.methods.base import Regulariser
from perdure.network import Network
from perdure.task import Task


@dataclass(frozen=True)
class MAS(Regulariser):
    """Adds λ Σᵢ Ωᵢ (θᵢ − θ*ᵢ)² to the loss, for the weights θ* that the last task left.

    Each task adds to Ω the mean, over its rows, of the absolute gradient of the squared length of
    the logits that competed in it. That needs no labels.

    Attributes:
        strength: λ.
    """

    strength: float = 0.1

    title = "MAS"

    def end(self, network: Network, task: Task) -> None:
        def squared_length(logits: Tensor) -> Tensor:
            return (logits.square() * network.outputs[-1]).sum(-1)

        for name, weights in network.parameters.items():
            network.state.setdefault(f"importance/{name}", torch.zeros_like(weights))
        for batch in network.pieces(task):
            for name, total in network.row_gradients(batch, 1, squared_length).items():
                network.state[f"importance/{name}"] += total / task.size
