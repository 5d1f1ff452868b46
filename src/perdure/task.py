"""What a learner is given to learn."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Task:
    """One task, for each seed of a stack. Its inputs are built on demand, a few rows at a time.

    Attributes:
        y: the output that each row belongs to, int64 [seeds, rows].
        inputs: maps row positions [seeds, n] to their features [seeds, n, features].
        outputs: the class mask, which says what outputs compete while this task is trained: bool
            [classes], [rows, classes] or [seeds, rows, classes]. None lets all of them compete.
        epochs: passes over the rows.
        noise: the share of feature positions that is shuffled anew for each training batch.
        steps: a number of full batches to train on in place of `epochs`. The rows are shuffled
            again whenever they run out.
        ordered: whether the rows are shown as they lie, and not shuffled.
        weight: for a single seed, a factor on each row's loss, [rows].
        sizes: each seed's own number of rows, where they differ. `y` and `inputs` are filled up
            to the longest with any valid rows.
        start_epoch: the epochs that are already done, for a learner that resumes inside a task.
        after_step: called after each step with the number of rows shown so far and the loss
            [seeds]. It may ask the learner for scores, which changes no figure.
        pauses: numbers of rows at which a learner that takes no steps calls `after_step`, with None
            for the loss.
        online: whether a network logs `online_acc`, its accuracy on each batch before the step.
    """

    y: Tensor
    inputs: Callable[[Tensor], Tensor]
    outputs: Tensor | None = None
    epochs: int = 1
    noise: float = 0.0
    _: KW_ONLY
    steps: int | None = None
    ordered: bool = False
    weight: Tensor | None = None
    sizes: tuple[int, ...] | None = None
    start_epoch: int = 0
    after_step: Callable[[int, Tensor | None], None] | None = None
    pauses: tuple[int, ...] = ()
    online: bool = False

    @classmethod
    def of(cls, x: Tensor, y: Tensor, outputs: Tensor | None = None, epochs: int = 1) -> "Task":
        """A task for a single seed, from `x` [rows, features] and `y` [rows]."""
        return cls(y[None], x.__getitem__, outputs, epochs)

    @classmethod
    def held(
        cls,
        x: Tensor,
        y: Tensor,
        outputs: Tensor | None = None,
        epochs: int = 1,
        steps: int | None = None,
    ) -> "Task":
        """A task of each seed's own rows: `x` [seeds, rows, features] and `y` [seeds, rows]."""
        return cls(y, lambda positions: rows_at(x, positions), outputs, epochs, steps=steps)

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.y.shape[1]

    def positions(self, start: int = 0, stop: int | None = None) -> Tensor:
        """The same run of row positions for every seed, [seeds, n]."""
        stop = self.size if stop is None else min(stop, self.size)
        return torch.arange(start, stop, device=self.y.device).expand(len(self.y), -1)


def rows_at(column: Tensor, positions: Tensor) -> Tensor:
    """Each seed's own choice of rows, `positions` [seeds, n], from `column` [seeds, rows, ...]."""
    if column.dim() == 2:
        return column.gather(1, positions)
    if len(positions) == 1:
        return column.index_select(1, positions[0])
    seeds = torch.arange(len(positions), device=positions.device).unsqueeze(1)
    if not column.is_contiguous():
        return column[seeds, positions]
    # Selecting whole rows of a matrix copies them several times faster than indexing does.
    rows = column.flatten(0, 1).index_select(
        0, positions.add(seeds, alpha=column.shape[1]).flatten()
    )
    return rows.view(*positions.shape, *column.shape[2:])
