"""The papers' layers.

Each works on trailing axes. With weights [outputs, inputs] it is an ordinary layer; with weights
[seeds, outputs, inputs] and rows [seeds, rows, inputs] it is a stack of independent ones.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

# Times a unit-length embedding, this gives each label weights of about Glorot's size. The paper
# publishes no settings; docs/reference/reproduction.md has the search that chose these.
ENERGY_WEIGHT = math.sqrt(2)


def glorot(outputs: int, inputs: int, generator: torch.Generator | None = None) -> Tensor:
    return nn.init.xavier_uniform_(torch.empty(outputs, inputs), generator=generator)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.dim() == 2:
        return functional.linear(x, weight, bias)
    return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


class Linear(nn.Module):
    """An affine layer that starts from `weight` and a zero bias."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(weight.new_zeros(len(weight)))
        # The training loop puts its own product here, to keep the gradient as two factors.
        self.product: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x) if self.product else affine(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[-1]} -> {self.weight.shape[-2]}"


class LWN(nn.Module):
    """Layer-wise normalisation: (a − mean) / deviation over each example's units.

    Unlike layer normalisation it learns no scale or shift (paper 2, equations 9 and 10).

    >>> LWN()(torch.tensor([[1.0, 3.0]])).round()
    tensor([[-1.,  1.]])
    """

    def __init__(self, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], eps=self.eps)


class BatchNorm(nn.Module):
    """Batch normalisation with PyTorch's defaults, and separate statistics for each seed."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        by_row = x.movedim(self.weight.dim() - 1, 0)  # [rows, seeds, width] for a stack
        rows = by_row.reshape(-1, self.weight.numel())
        flat = (tensor.view(-1) for tensor in (self.mean, self.variance, self.weight, self.bias))
        # A batch of one row has no variance of its own, so it uses the running statistics.
        normal = functional.batch_norm(rows, *flat, training=self.training and len(rows) > 1)  # type: ignore[misc, arg-type]
        return normal.view(by_row.shape).movedim(0, self.weight.dim() - 1)


class Dropout(nn.Module):
    """Dropout that draws from each seed's own generator, so a seed is the same in any stack."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share
        self.randoms: list[np.random.Generator] = []

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.share):
            return x
        if not self.randoms:
            return functional.dropout(x, self.share)
        kept = np.array([random.random(x.shape[-2:]) >= self.share for random in self.randoms])
        return x * torch.from_numpy(kept).to(x).view_as(x) / (1 - self.share)


class Highway(nn.Module):
    """A highway layer, optionally masked: (1 − g) h + g relu(W h + b).

    The gate g is sigmoid(Q z + q), with all but each example's top `share` of units set to zero
    (paper 2, equations 4, 5, 7 and 8). Units that tie with the last one kept are kept too.

    Args:
        width: the number of units in `h` and in the output.
        share: the share of gate units to keep. 1 is the plain highway layer.
        gate_features: the width of `z`, the second argument of `forward`. By default z is h.
            With 0 the layer has no gate weights, and the second argument is Q z + q itself.
        generator: the source of the initial weights.

    >>> Highway(8, share=0.5, gate_features=3)(torch.ones(2, 8), torch.ones(2, 3)).shape
    torch.Size([2, 8])
    """

    def __init__(
        self,
        width: int,
        share: float = 1.0,
        gate_features: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share}.")
        self.dropped = width - max(1, round(share * width))
        self.transform = Linear(glorot(width, width, generator))
        gate_features = width if gate_features is None else gate_features
        self.gate = Linear(glorot(width, gate_features, generator)) if gate_features else None
        # NumPy sorts short rows ten times faster than top-k, but cannot be traced or exported.
        self.ranks_with_numpy = False

    def forward(self, h: Tensor, z: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """`mask` scales the transformed units and leaves the gate alone, as HAT needs."""
        z = h if z is None else z
        logits = z if self.gate is None else self.gate(z)
        gate = torch.sigmoid(logits)
        if self.dropped:
            # Ranked before the sigmoid, which in float32 is exactly 1 from 17 up.
            gate = gate * self._kept(logits.detach())
        transformed = torch.relu(self.transform(h))
        if mask is not None:
            transformed = transformed * mask
        return h + gate * (transformed - h)

    def _kept(self, logits: Tensor) -> Tensor:
        if self.ranks_with_numpy:
            kept: Tensor = torch.ops.perdure.all_but_least(logits, self.dropped)
            return kept
        return logits >= logits.topk(logits.shape[-1] - self.dropped).values[..., -1:]


def _all_but_least(logits: Tensor, dropped: int) -> Tensor:
    values = logits.numpy()
    return torch.from_numpy((values >= np.sort(values)[..., dropped, None]).astype(values.dtype))


# As an operator of PyTorch's, it is seen when a training step is recorded.
torch.library.define("perdure::all_but_least", "(Tensor logits, int dropped) -> Tensor")
torch.library.impl("perdure::all_but_least", "cpu", _all_but_least)


class Feedforward(nn.Module):
    """relu(W h + b), with `h` added back if the layer is `residual`. It has no gate to read z."""

    def __init__(self, width: int, residual: bool, generator: torch.Generator | None) -> None:
        super().__init__()
        self.residual = residual
        self.transform = Linear(glorot(width, width, generator))

    def forward(self, h: Tensor, z: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        transformed = torch.relu(self.transform(h))
        if mask is not None:
            transformed = transformed * mask
        return h + transformed if self.residual else transformed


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
