"""The last layer of a head: its scores, and the loss that goes with them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from perdure.heads.layers import Linear, glorot

Uniform = Callable[[Tensor], Tensor]
"""Given the labels, draws one number from [0, 1) for each."""

# Neither is published. docs/reproduction.md gives the search that chose them.
ENERGY_WEIGHT_DEVIATION = 2.0
ENERGY_EMBEDDING_DEVIATION = 0.1


def cross_entropy(scores: Tensor, y: Tensor) -> Tensor:
    """One loss per row, for scores [..., classes] and labels [...]."""
    return functional.cross_entropy(scores.flatten(0, -2), y.flatten(), reduction="none").view_as(y)


class SoftmaxReadout(Linear):
    """Logits, trained by cross-entropy."""

    def __init__(self, hidden: int, n_classes: int, generator: torch.Generator | None) -> None:
        super().__init__(glorot(n_classes, hidden, generator))

    def row_losses(self, scores: Tensor, y: Tensor, uniform: Uniform) -> Tensor:
        return cross_entropy(scores, y)


class EnergyReadout(nn.Module):
    """Minus the energy E(z, y) = wᵀ relu(z + z ⊙ e_y), for unit-length label embeddings e_y.

    Each example meets one rival label, and its loss is softplus(E⁺ − E⁻) (Li et al. 2020).
    """

    def __init__(self, hidden: int, n_classes: int, generator: torch.Generator | None) -> None:
        super().__init__()
        weight = torch.randn(1, hidden, generator=generator)
        embedding = torch.randn(n_classes, hidden, generator=generator)
        self.weight = nn.Parameter(weight * ENERGY_WEIGHT_DEVIATION)
        self.embedding = nn.Parameter(embedding * ENERGY_EMBEDDING_DEVIATION)

    def forward(self, z: Tensor) -> Tensor:
        # No entry of 1 + e is negative, so it leaves the relu, and all labels take one product.
        by_label = self.weight * (1 + functional.normalize(self.embedding, dim=-1))
        return -(torch.relu(z) @ by_label.mT)

    def row_losses(self, scores: Tensor, y: Tensor, uniform: Uniform) -> Tensor:
        own = torch.arange(scores.shape[-1], device=y.device) == y.unsqueeze(-1)
        candidates = ~own & ~scores.isneginf()
        drawn = (uniform(y) * candidates.sum(-1)).long().unsqueeze(-1)
        rival = candidates & (candidates.cumsum(-1) == drawn + 1)
        # Cross-entropy over the pair is softplus(E⁺ − E⁻), and zero where there is no rival.
        return cross_entropy(scores.masked_fill(~(own | rival), -torch.inf), y)
