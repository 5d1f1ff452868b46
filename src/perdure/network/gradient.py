"""Gradients, of which an affine layer's may come as the two factors that make it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Factored:
    """The gradient δᵀx of a weight [seeds, outputs, inputs], never built unless it must be.

    Multiplying by or adding a tensor works as it does on the full gradient, which `dense` gives.

    Attributes:
        output_gradient: δ, the gradient at the layer's output, [seeds, rows, outputs].
        inputs: x, [seeds, rows, inputs]. None for a bias [seeds, outputs], whose input is 1.
        overlaps: x xᵀ, for rows that were given to `Network.pin`.
        rest: a further term that is added to it.
    """

    output_gradient: Tensor
    inputs: Tensor | None
    overlaps: Tensor | None = None
    rest: "Factored | None" = None

    def times(self, factors: Tensor | float) -> "Factored":
        """With δ multiplied by `factors`."""
        rest = self.rest and self.rest.times(factors)
        return Factored(self.output_gradient * factors, self.inputs, self.overlaps, rest)

    def __mul__(self, factor: Tensor | float) -> "Factored | Tensor":
        if not isinstance(factor, Tensor):
            return self.times(factor)
        is_by_output = self.inputs is not None and factor.dim() == 3 and factor.shape[-1] == 1
        return self.times(factor.mT) if is_by_output else dense(self) * factor

    def __getitem__(self, seeds: Tensor) -> "Factored":
        inputs = None if self.inputs is None else self.inputs.index_select(0, seeds)
        return Factored(self.output_gradient[seeds], inputs, None, self.rest and self.rest[seeds])

    def __add__(self, other: "Factored | Tensor") -> Tensor:
        return dense(self) + dense(other)

    def squared_by_row(self, power: float = 2) -> Tensor:
        """The sum over rows of each row's own |gradient|, squared or to another `power`."""
        inputs = None if self.inputs is None else self.inputs.abs().pow_(power)
        return dense(Factored(self.output_gradient.abs().pow_(power), inputs))

    def by_group(self, groups: int) -> Tensor:
        """A full gradient for each of `groups` equal runs of rows, [seeds, groups, ...]."""
        runs: Tensor = self.output_gradient.unflatten(1, (groups, -1))
        return (
            runs.sum(2) if self.inputs is None else runs.mT @ self.inputs.unflatten(1, (groups, -1))
        )


Gradient = dict[str, Tensor | Factored]
"""By parameter name, each with the parameter's shape [seeds, ...]."""


def dense(gradient: Tensor | Factored) -> Tensor:
    """The gradient as an ordinary tensor."""
    if isinstance(gradient, Tensor):
        return gradient
    delta, x = gradient.output_gradient, gradient.inputs
    first = delta.sum(1) if x is None else torch.bmm(delta.mT, x)
    return added_to(first, gradient.rest) if gradient.rest else first


def added_to(total: Tensor, gradient: Tensor | Factored) -> Tensor:
    """Add a gradient to `total` in place, without building it."""
    if isinstance(gradient, Tensor) or gradient.inputs is None:
        return total.add_(dense(gradient))
    total.baddbmm_(gradient.output_gradient.mT, gradient.inputs)
    return added_to(total, gradient.rest) if gradient.rest else total


def summed(one: Tensor | Factored, other: Tensor | Factored) -> Tensor | Factored:
    """The sum of two gradients, which stays factored if both are."""
    if isinstance(one, Factored) and isinstance(other, Factored) and not other.rest:
        return replace(other, rest=one)
    return dense(one) + dense(other)


def scaled(part: Tensor | Factored, factors: Tensor) -> Tensor | Factored:
    """A gradient times each seed's own factor, `factors` [seeds]."""
    return (
        part * per_seed(factors, part)
        if isinstance(part, Tensor)
        else part.times(factors[:, None, None])
    )


def inner(one: Gradient, other: Gradient) -> Tensor:
    """Each seed's inner product of two gradients over all parameters, [seeds]."""
    return torch.stack([inner_by_row(other[n], part).sum(1) for n, part in one.items()]).sum(0)


def inner_by_row(a: Tensor | Factored, b: Tensor | Factored) -> Tensor:
    """The inner product's terms [seeds, n]: one for each row of `a`, if it is one product."""
    if isinstance(a, Tensor) or a.inputs is None or a.rest:
        return (dense(a) * dense(b)).flatten(1)
    if isinstance(b, Tensor) or b.inputs is None or b.rest:
        return (a.inputs @ dense(b).mT).mul_(a.output_gradient).sum(2)
    # ⟨δᵀx, εᵀz⟩ is the sum of (δ εᵀ) ∘ (x zᵀ).
    return (b.inputs @ a.inputs.mT).mul_(b.output_gradient @ a.output_gradient.mT).sum(1)


def per_seed(values: Tensor, like: Tensor) -> Tensor:
    """`values` [seeds], shaped to multiply `like` [seeds, ...]."""
    return values.view(-1, *[1] * (like.dim() - 1))
