"""The rows of one training step."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows for every seed of a stack. A seed's loss is the weighted sum over its rows.

    Attributes:
        x: [seeds, rows, features].
        y: [seeds, rows].
        weight: [rows]. 1 / rows throughout gives the mean loss.
        offset: [seeds, rows, classes], added to the scores: 0 for the outputs that compete and
            −∞ for the rest. None lets all compete.
    """

    x: Tensor
    y: Tensor
    weight: Tensor
    offset: Tensor | None = None

    @classmethod
    def mean_of(cls, x: Tensor, y: Tensor, offset: Tensor | None = None) -> "Batch":
        return cls(x, y, x.new_full(y.shape[1:], 1 / y.shape[1]), offset)

    @property
    def size(self) -> int:
        return self.y.shape[1]

    def rows(self, start: int, stop: int) -> "Batch":
        """A run of rows, with their weights as they are."""
        part = slice(start, stop)
        offset = None if self.offset is None else self.offset[:, part]
        return Batch(self.x[:, part], self.y[:, part], self.weight[part], offset)

    def at(self, positions: Tensor) -> "Batch":
        """Each seed's own choice of rows, `positions` [seeds, n], weighted as a mean."""
        index = torch.arange(len(positions), device=positions.device).unsqueeze(1), positions
        offset = None if self.offset is None else self.offset[index]
        return Batch.mean_of(self.x[index], self.y[index], offset)

    def split(self, size: int) -> list["Batch"]:
        """Batches of `size` rows, each weighted as a mean."""
        parts = self.y.split(size, 1)
        offsets = [None] * len(parts) if self.offset is None else self.offset.split(size, 1)
        return list(map(Batch.mean_of, self.x.split(size, 1), parts, offsets))

    def joined(self, other: "Batch") -> "Batch":
        """Both batches' rows, so that the loss is the sum of their losses."""
        pair = (self, other)
        known = other.offset if self.offset is None else self.offset
        offset = None
        if known is not None:
            zero = known.new_zeros(known.shape[-1])
            offsets = [zero.expand(*b.y.shape, -1) if b.offset is None else b.offset for b in pair]
            offset = torch.cat(offsets, 1)
        x, y = torch.cat([self.x, other.x], 1), torch.cat([self.y, other.y], 1)
        return Batch(x, y, torch.cat([self.weight, other.weight]), offset)
