"""Several SGD steps of the entry layer for the price of a few large products."""

from collections.abc import Sequence

from torch import Tensor

from perdure.network.batch import Batch
from perdure.network.products import add_product, product


class Lookahead:
    """Holds back the entry layer's updates for a block of steps whose rows are known.

    After steps s, the weight is W₀ − rate Σ δₛᵀxₛ, so a later row x gives exactly
    x W₀ᵀ − rate Σ (x xₛᵀ) δₛ. The wide weight is then read once and written once per block, and
    not twice per step.
    """

    def __init__(self, batches: Sequence[Batch], x: Tensor, weight: Tensor, rate: float) -> None:
        """`x` is the layer's input for all `batches` in order, [seeds, rows, features]."""
        self._batches = list(batches)
        self._x, self._weight, self._rate = x, weight, rate
        sizes = [batch.size for batch in batches]
        self._inputs = x.split(sizes, 1)
        self._outputs = product(x, weight.mT).split(sizes, 1)
        # No row looks back at the last batch, nor the first batch at anything.
        self._overlaps = product(x[:, sizes[0] :], x[:, : -sizes[-1]].mT).split(sizes[1:], 1)
        self._errors = x.new_empty(len(x), x.shape[1], weight.shape[1])
        self._step = 0
        self._rows_done = 0

    def forward(self, batch: Batch, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's input and output for the current step's `batch`."""
        if batch is not self._batches[self._step]:
            raise RuntimeError("A method that looks ahead may score only the batch it was given.")
        output = self._outputs[self._step] + bias.unsqueeze(1)
        if done := self._rows_done:
            overlap = self._overlaps[self._step - 1][..., :done]
            output.baddbmm_(overlap, self._errors[:, :done], alpha=-self._rate)
        return self._inputs[self._step], output

    def descend(self, errors: Tensor) -> None:
        """Note the current step's errors, and move the weight after the block's last step."""
        start, self._rows_done = self._rows_done, self._rows_done + errors.shape[1]
        self._errors[:, start : self._rows_done] = errors
        self._step += 1
        if self._step == len(self._batches):
            add_product(self._weight, self._errors.mT, self._x, -self._rate)
