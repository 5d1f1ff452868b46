"""What a learner is given to learn."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Task:
    """One task, for each seed of a stack. Its inputs are built on demand, a few rows at a time.

    Attributes:
        y: the output that each row belongs to, int64 [seeds, rows].
        inputs: maps row positions [seeds, n] to their features [seeds, n, features].
        outputs: which outputs compete while this task is trained, bool [classes], or bool
            [rows, classes] where rows differ. None lets all of them compete.
        epochs: passes over the rows.
        noise: the share of feature positions that is shuffled anew for each training batch.
    """

    y: Tensor
    inputs: Callable[[Tensor], Tensor]
    outputs: Tensor | None = None
    epochs: int = 1
    noise: float = 0.0

    @classmethod
    def of(cls, x: Tensor, y: Tensor, outputs: Tensor | None = None, epochs: int = 1) -> "Task":
        """A task for a single seed, from `x` [rows, features] and `y` [rows]."""
        return cls(y[None], x.__getitem__, outputs, epochs)

    @property
    def size(self) -> int:
        return self.y.shape[1]

    def positions(self, start: int = 0, stop: int | None = None) -> Tensor:
        """The same run of row positions for every seed, [seeds, n]."""
        stop = self.size if stop is None else min(stop, self.size)
        return torch.arange(start, stop, device=self.y.device).expand(len(self.y), -1)
