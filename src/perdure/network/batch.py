"""The rows of one training step."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from perdure.task import rows_at


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows for every seed of a stack. A seed's loss is the weighted sum over its rows.

    Attributes:
        x: [seeds, rows, features].
        y: [seeds, rows].
        weight: [rows], or [seeds, rows]. 1 / rows throughout gives the mean loss.
        offset: the class mask as it is added to the logits, [seeds, rows, classes]: 0 for the
            outputs that compete and −∞ for the rest. None lets all compete.
        term: a further loss on the logits of just these rows, as `Method.term` gives it.
    """

    x: Tensor
    y: Tensor
    weight: Tensor
    offset: Tensor | None = None
    term: partial[Tensor] | None = None

    @classmethod
    def mean_of(cls, x: Tensor, y: Tensor, offset: Tensor | None = None) -> "Batch":
        """A batch whose loss is the mean over its rows."""
        return cls(x, y, x.new_full(y.shape[1:], 1 / y.shape[1]), offset)

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.y.shape[1]

    def among(self, class_mask: Tensor) -> "Batch":
        """The same rows under another class mask, bool [classes] or [seeds, 1 or rows, classes]."""
        offset = torch.where(class_mask, 0.0, -torch.inf).to(self.x)
        return replace(self, offset=offset.expand(*self.y.shape, -1))

    def scaled(self, factor: Tensor | float) -> "Batch":
        """The same rows with their weights multiplied, by one number or by [rows]."""
        return replace(self, weight=self.weight * factor)

    def masked(self, logits: Tensor) -> Tensor:
        """Scores from `logits` [seeds, rows, classes]: −∞ for the outputs that do not compete."""
        return logits if self.offset is None else logits + self.offset

    def losses(self, scores: Tensor) -> Tensor:
        """Each row's cross-entropy [seeds, rows], for `scores` [seeds, rows, classes]."""
        # With the rows last, PyTorch vectorises over them, and not over a few classes.
        return functional.cross_entropy(scores.mT, self.y, reduction="none")

    def loss(self, scores: Tensor) -> Tensor:
        """Each seed's weighted sum of `losses`, [seeds]."""
        return (self.losses(scores) * self.weight).sum(-1)

    def whole_loss(self, logits: Tensor) -> Tensor:
        """The `loss` of the `masked` logits, and the `term`."""
        loss = self.loss(self.masked(logits))
        return loss + self.term(logits) if self.term else loss

    def rows(self, start: int, stop: int) -> "Batch":
        """A run of rows, with their weights as they are."""
        part = slice(start, stop)
        offset = None if self.offset is None else self.offset[:, part]
        return Batch(self.x[:, part], self.y[:, part], self.weight[..., part], offset)

    def at(self, positions: Tensor) -> "Batch":
        """Each seed's own choice of rows, `positions` [seeds, n], weighted as a mean."""
        offset = None if self.offset is None else rows_at(self.offset, positions)
        return Batch.mean_of(rows_at(self.x, positions), rows_at(self.y, positions), offset)

    def split(self, size: int) -> list["Batch"]:
        """Batches of `size` rows, each weighted as a mean."""
        parts = self.y.split(size, 1)
        offsets = [None] * len(parts) if self.offset is None else self.offset.split(size, 1)
        full = self.weight.new_full([size], 1 / size)
        return [
            Batch(x, y, full, offset) if y.shape[1] == size else Batch.mean_of(x, y, offset)
            for x, y, offset in zip(self.x.split(size, 1), parts, offsets, strict=True)
        ]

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
        are_alike = self.weight.dim() == other.weight.dim()
        weights = [b.weight if are_alike else b.weight.expand_as(b.y) for b in pair]
        return Batch(x, y, torch.cat(weights, -1), offset)


def classes_in(y: Tensor, n_classes: int) -> Tensor:
    """Which classes occur among each seed's labels `y` [seeds, rows], bool [seeds, classes]."""
    return y.new_zeros(len(y), n_classes, dtype=torch.bool).scatter_(1, y, True)
