"""A greedy sampler and a dumb learner (Prabhu et al. 2020)."""

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from torch import Tensor

from perdure.errors import PerdureError
from perdure.methods.base import Method
from perdure.network import Batch, Buffer, Network
from perdure.task import Task


@dataclass(frozen=True)
class GDumb(Method):
    """Fills a class-balanced buffer, and after each task trains a new network on it alone.

    No weight is carried from task to task, so its backward transfer says nothing of forgetting.
    It trains as the run does. The authors train for 128 epochs or more, under the optimizer
    `sgd:momentum=0.9` and the schedule `restarts`, and on colour pictures with `cutmix=0.5`.

    Attributes:
        memory: the rows kept in all.
        epochs: the passes over the buffer, unless the task itself has more.
        cutmix: the share of the steps in which each picture gets a box from another, and its
            label in proportion to its area (Yun et al. 2019).
    """

    memory: int = 500
    epochs: int = 10
    _: KW_ONLY
    cutmix: float = 0.0

    title = "GDumb"
    revision = 1
    looks_ahead = True
    starts_anew = True
    needs_boundaries = True
    lesson_defaults = {"memory": 2000}  # noqa: RUF012

    def __post_init__(self) -> None:
        self._require_at_least(memory=1, epochs=1, cutmix=0)
        self._require_at_most(cutmix=1)

    def overrides(self, *hooks: str) -> bool:
        return super().overrides(*(hook for hook in hooks if self.cutmix or hook != "loss"))

    def trains_on(self, network: Network, task: Task) -> Task:
        buffer = self._buffer(network)
        buffer.add_task(task)
        network.restart()
        kept = buffer.batch()
        class_mask = None if kept.offset is None else kept.offset == 0
        return Task.held(kept.x, kept.y, class_mask, max(self.epochs, task.epochs), task.steps)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        if not self.cutmix:
            return network.loss(batch)
        if network.image_shape is None:
            raise PerdureError("gdumb: cutmix needs pictures, but the data holds features.")
        randoms = network.random("cutmix")
        boxes = network.stacked([self._box(network.image_shape, one) for one in randoms])
        other = batch.at(network.stacked([one.permutation(batch.size) for one in randoms]))
        logits = network.logits(other.x.where(boxes.unsqueeze(1), batch.x))
        own, theirs = (
            replace(b, weight=batch.weight).loss(b.masked(logits)) for b in (batch, other)
        )
        return own.lerp(theirs, boxes.to(own).mean(1))

    def _box(self, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        """Bool [features]: a box of uniform area about a uniform centre, cut off at the edges."""
        box, side = np.zeros(shape, bool), np.sqrt(random.random())
        if random.random() < self.cutmix:
            centre, half = random.integers(shape[:2]), (side * np.array(shape[:2])).astype(int) // 2
            box[tuple(map(slice, np.maximum(centre - half, 0), centre + half))] = True
        return box.ravel()

    def check(self, network: Network) -> None:
        self._buffer(network).check()

    def _buffer(self, network: Network) -> Buffer:
        return Buffer(network, self.memory, "class-balanced")
