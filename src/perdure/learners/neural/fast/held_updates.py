"""Several SGD steps of the input layer for the price of a few large products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from perdure.learners.neural.fast.products import add_product, product
from perdure.network import Batch


class HeldUpdates:
    """Holds back the input layer's updates for a block of steps whose rows are known.

    With dₛ = −rate δₛ, the weight after steps s is W₀ + Σ dₛᵀxₛ, so a later row x gives exactly
    x W₀ᵀ + Σ (x xₛᵀ) dₛ. The wide weight is then read once and written once per block, and not
    twice per step.
    """

    def __init__(self, batches: Sequence[Batch], x: Tensor, weight: Tensor) -> None:
        """`x` is the layer's input for all `batches` in order, [seeds, rows, features]."""
        self.waiting, self._x = list(batches), x
        sizes = [batch.size for batch in batches]
        self.inputs = list(x.split(sizes, 1))
        self._outputs = list(product(x, weight.mT).split(sizes, 1))
        # No row looks back at the last batch, nor the first batch at anything.
        self._overlaps = list(product(x[:, sizes[0] :], x[:, : -sizes[-1]].mT).split(sizes[1:], 1))
        self._moves = x.new_empty(len(x), x.shape[1], weight.shape[1])
        self._done = 0

    def output(self) -> Tensor:
        """The product of the current step's rows with the weight."""
        if not (done := self._done):
            return self._outputs[0]
        return self._outputs[0].baddbmm(self._overlaps[0][..., :done], self._moves[:, :done])

    def hold(self, output_gradient: Tensor, step: Tensor) -> None:
        """Note the current step's update, where `step` is −rate, [seeds, 1, 1]."""
        start, self._done = self._done, self._done + output_gradient.shape[1]
        torch.mul(output_gradient, step, out=self._moves[:, start : self._done])
        del self.waiting[0], self.inputs[0], self._outputs[0], self._overlaps[: bool(start)]

    def applied_to(self, weight: Tensor) -> Tensor:
        """Add the updates that are held to `weight`, in place."""
        add_product(weight, self._moves[:, : self._done].mT, self._x[:, : self._done])
        return weight
