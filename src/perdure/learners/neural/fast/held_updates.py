"""Several SGD steps of the input layer for the price of a few large products."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from perdure.learners.neural.fast.kernels import add_product, product
from perdure.network import Batch


class Pinned(NamedTuple):
    """Rows that every step scores: as given, as the layer reads them, and times each other."""

    x: Tensor
    inputs: Tensor
    overlaps: Tensor


class HeldUpdates:
    """Holds back the input layer's updates for a block of steps whose rows are known.

    With dₛ = −rate δₛ, the weight after steps s is W₀ + Σ dₛᵀxₛ, so a later row x gives exactly
    x W₀ᵀ + Σ (x xₛᵀ) dₛ. The wide weight is then read once and written once per block, and not
    twice per step. Pinned rows have a d too, which is the sum over the steps.
    """

    def __init__(
        self, batches: Sequence[Batch], x: Tensor, weight: Tensor, pinned: Pinned | None
    ) -> None:
        """`x` is the layer's input for all `batches` in order, [seeds, rows, features]."""
        self.waiting, self._x, self._pinned, self._done = list(batches), x, pinned, 0
        sizes = [batch.size for batch in batches]
        self._inputs = list(x.split(sizes, 1))
        self._outputs = list(product(x, weight.mT).split(sizes, 1))
        # No row looks back at the last batch, nor the first batch at anything.
        self._overlaps = list(product(x[:, sizes[0] :], x[:, : -sizes[-1]].mT).split(sizes[1:], 1))
        self._moves = x.new_empty(len(x), x.shape[1], weight.shape[1])
        if pinned:
            self._pinned_outputs = product(pinned.inputs, weight.mT)
            self._across = product(x, pinned.inputs.mT)
            self._pinned_moves = torch.zeros_like(self._pinned_outputs)

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The layer's input, and that times the weight, for this step's rows or pinned ones."""
        done, pinned = self._done, self._pinned
        if pinned and x is pinned.x:
            output = self._pinned_outputs.baddbmm(self._across[:, :done].mT, self._moves[:, :done])
            return pinned.inputs, output
        if x is not self.waiting[0].x:
            return None
        output = self._outputs[0]
        if done:
            output = output.baddbmm(self._overlaps[0][..., :done], self._moves[:, :done])
        if pinned:
            output = output.baddbmm(self._across[:, done : done + x.shape[1]], self._pinned_moves)
        return self._inputs[0], output

    def holds(self, delta: Tensor, x: Tensor, step: Tensor) -> bool:
        """Take on the update `step` δᵀx, if `x` is this step's rows or the pinned ones."""
        if self._pinned and x.is_set_to(self._pinned.inputs):
            self._pinned_moves += (moves := delta * step)
            if len(self.waiting) > 1:
                add_product(self._pinned_outputs, self._pinned.overlaps, moves)
            return True
        if not x.is_set_to(self._inputs[0]):
            return False
        start, self._done = self._done, self._done + x.shape[1]
        torch.mul(delta, step, out=self._moves[:, start : self._done])
        del self.waiting[0], self._inputs[0], self._outputs[0], self._overlaps[: bool(start)]
        return True

    def applied_to(self, weight: Tensor) -> Tensor:
        """Add the updates that are held to `weight`, in place."""
        add_product(weight, self._moves[:, : self._done].mT, self._x[:, : self._done])
        if self._pinned:
            add_product(weight, self._pinned_moves.mT, self._pinned.inputs)
        return weight
