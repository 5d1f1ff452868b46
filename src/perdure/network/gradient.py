"""Gradients of affine layers, kept as the two factors that make them."""

from dataclasses import dataclass

from torch import Tensor

from perdure.network.products import add_product, product


@dataclass(frozen=True, eq=False)
class Factored:
    """The gradient δᵀx of a weight [seeds, outputs, inputs], never built unless it must be.

    Multiplying by or adding a tensor works as it does on the full gradient.

    Attributes:
        errors: δ, the gradient at the layer's output, [seeds, rows, outputs].
        inputs: x, [seeds, rows, inputs]. None for a bias [seeds, outputs], whose input is 1.
    """

    errors: Tensor
    inputs: Tensor | None

    def __mul__(self, factor: Tensor | float) -> "Factored | Tensor":
        if not isinstance(factor, Tensor):
            return Factored(self.errors * factor, self.inputs)
        if self.inputs is not None and factor.dim() == 3 and factor.shape[-1] == 1:
            return Factored(self.errors * factor.mT, self.inputs)  # One factor per output.
        return dense(self) * factor

    def __add__(self, other: "Factored | Tensor") -> Tensor:
        return dense(self) + dense(other)

    def squared_by_row(self) -> Tensor:
        """The sum over rows of each row's own gradient, squared: (δ²)ᵀ(x²)."""
        inputs = None if self.inputs is None else self.inputs.square()
        return dense(Factored(self.errors.square(), inputs))

    def by_group(self, groups: int) -> Tensor:
        """A full gradient for each of `groups` equal runs of rows, [seeds, groups, ...]."""
        errors: Tensor = self.errors.unflatten(1, (groups, -1))
        if self.inputs is None:
            return errors.sum(2)
        inputs = self.inputs.reshape(-1, errors.shape[2], self.inputs.shape[2])
        each = product(errors.flatten(0, 1).mT, inputs)
        return each.view(*errors.shape[:2], *each.shape[1:])


Gradient = dict[str, Tensor | Factored]
"""By parameter name, each with the parameter's shape [seeds, ...]."""


def dense(gradient: Tensor | Factored) -> Tensor:
    """The gradient as an ordinary tensor."""
    if isinstance(gradient, Tensor):
        return gradient
    if gradient.inputs is None:
        return gradient.errors.sum(1)
    return product(gradient.errors.mT, gradient.inputs)


def descend(parameter: Tensor, gradient: Tensor | Factored, rate: float) -> None:
    """One step of plain SGD, in place."""
    if isinstance(gradient, Factored) and gradient.inputs is not None:
        add_product(parameter, gradient.errors.mT, gradient.inputs, -rate)
    else:
        parameter.add_(dense(gradient), alpha=-rate)
