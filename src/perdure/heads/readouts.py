"""The last layer of a head."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from perdure.heads.layers import Linear, glorot

# Times a unit-length embedding, this gives each label weights of about Glorot's size. The paper
# publishes no settings; docs/reference/reproduction.md has the search that chose these.
ENERGY_WEIGHT = math.sqrt(2)


class SoftmaxReadout(Linear):
    """Ordinary logits."""

    def __init__(self, hidden: int, n_classes: int, generator: torch.Generator | None) -> None:
        super().__init__(glorot(n_classes, hidden, generator))


class EnergyReadout(nn.Module):
    """Minus the energy E(z, y) = wᵀ relu(z + z ⊙ e_y), for unit-length label embeddings e_y.

    Cross-entropy on these scores is the contrastive loss E⁺ + log Σ exp(−E) of Li et al. 2020,
    with every label that competes in the task as a rival.
    """

    def __init__(self, hidden: int, n_classes: int, generator: torch.Generator | None) -> None:
        super().__init__()
        signs = torch.randn(1, hidden, generator=generator).sign()
        self.weight = nn.Parameter(signs * ENERGY_WEIGHT)
        self.embedding = nn.Parameter(torch.randn(n_classes, hidden, generator=generator))

    def forward(self, z: Tensor) -> Tensor:
        # No entry of 1 + e is negative, so it leaves the relu, and all labels take one product.
        by_label = self.weight * (1 + functional.normalize(self.embedding, dim=-1))
        return -(torch.relu(z) @ by_label.mT)
