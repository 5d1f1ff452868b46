"""Gradients, of which an affine layer's may come as the two factors that make it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Factored:
    """The gradient δᵀx of a weight [seeds, outputs, inputs], never built unless it must be.

    Multiplying by or adding a tensor works as it does on the full gradient, which `dense` gives.

    Attributes:
        output_gradient: δ, the gradient at the layer's output, [seeds, rows, outputs].
        inputs: x, [seeds, rows, inputs]. None for a bias [seeds, outputs], whose input is 1.
    """

    output_gradient: Tensor
    inputs: Tensor | None

    @property
    def errors(self) -> Tensor:
        """Another name for `output_gradient`."""
        return self.output_gradient

    def __mul__(self, factor: Tensor | float) -> "Factored | Tensor":
        if not isinstance(factor, Tensor):
            return Factored(self.output_gradient * factor, self.inputs)
        if self.inputs is not None and factor.dim() == 3 and factor.shape[-1] == 1:
            return Factored(self.output_gradient * factor.mT, self.inputs)  # One for each output.
        return dense(self) * factor

    def __add__(self, other: "Factored | Tensor") -> Tensor:
        return dense(self) + dense(other)

    def by_row(self, power: float) -> Tensor:
        """The sum over rows of each row's own |gradient| to a `power`: (|δ|ᵖ)ᵀ(|x|ᵖ)."""
        inputs = None if self.inputs is None else self.inputs.abs().pow(power)
        return dense(Factored(self.output_gradient.abs().pow(power), inputs))

    def squared_by_row(self) -> Tensor:
        """`by_row(2)`."""
        return self.by_row(2)

    def by_group(self, groups: int) -> Tensor:
        """A full gradient for each of `groups` equal runs of rows, [seeds, groups, ...]."""
        runs: Tensor = self.output_gradient.unflatten(1, (groups, -1))
        if self.inputs is None:
            return runs.sum(2)
        return runs.mT @ self.inputs.unflatten(1, (groups, -1))


Gradient = dict[str, Tensor | Factored]
"""By parameter name, each with the parameter's shape [seeds, ...]."""


def dense(gradient: Tensor | Factored) -> Tensor:
    """The gradient as an ordinary tensor."""
    if isinstance(gradient, Tensor):
        return gradient
    if gradient.inputs is None:
        return gradient.output_gradient.sum(1)
    return torch.bmm(gradient.output_gradient.mT, gradient.inputs)


def summed(one: Tensor | Factored, other: Tensor | Factored) -> Tensor | Factored:
    """The sum of two gradients. That of two factored weights is their rows together."""
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return dense(one) + dense(other)
    if one.inputs is None or other.inputs is None:
        return one + other
    output_gradient = torch.cat([one.output_gradient, other.output_gradient], 1)
    return Factored(output_gradient, torch.cat([one.inputs, other.inputs], 1))


def per_seed(values: Tensor, like: Tensor) -> Tensor:
    """`values` [seeds], shaped to multiply `like` [seeds, ...]."""
    return values.view(-1, *[1] * (like.dim() - 1))


def scaled(part: Tensor | Factored, factors: Tensor) -> Tensor | Factored:
    """A gradient times each seed's own factor, `factors` [seeds]."""
    if isinstance(part, Factored):
        return Factored(part.output_gradient * factors.view(-1, 1, 1), part.inputs)
    return part * per_seed(factors, part)


def inner(one: Gradient, other: Gradient) -> Tensor:
    """Each seed's inner product of two gradients over all parameters, [seeds]."""
    return torch.stack([_inner(part, other[name]) for name, part in one.items()]).sum(0)


def _inner(a: Tensor | Factored, b: Tensor | Factored) -> Tensor:
    if isinstance(a, Tensor) or isinstance(b, Tensor) or a.inputs is None or b.inputs is None:
        return (dense(a) * dense(b)).flatten(1).sum(1)
    # ⟨δᵀx, εᵀz⟩ is the sum of (δ εᵀ) ∘ (x zᵀ).
    return (a.inputs @ b.inputs.mT).mul_(a.output_gradient @ b.output_gradient.mT).sum((1, 2))
