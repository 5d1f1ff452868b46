"""A greedy sampler and a dumb learner (Prabhu et al. 2020)."""

from dataclasses import dataclass

from perdure.methods.base import Method
from perdure.network import Buffer, Network
from perdure.task import Task


@dataclass(frozen=True)
class GDumb(Method):
    """Fills a class-balanced buffer, and after each task trains a new network on it alone.

    No weight is carried from task to task, so its backward transfer says nothing of forgetting.

    Attributes:
        memory: the rows kept in all.
        epochs: the passes over the buffer, unless the task itself has more.
    """

    memory: int = 500
    epochs: int = 10

    title = "GDumb"
    looks_ahead = True
    starts_anew = True
    needs_boundaries = True
    lesson_defaults = {"memory": 2000}  # noqa: RUF012

    def __post_init__(self) -> None:
        self._require_at_least(memory=1, epochs=1)

    def trains_on(self, network: Network, task: Task) -> Task:
        buffer = self._buffer(network)
        buffer.add_task(task)
        network.restart()
        kept = buffer.batch()
        class_mask = None if kept.offset is None else kept.offset == 0
        return Task.held(kept.x, kept.y, class_mask, max(self.epochs, task.epochs), task.steps)

    def check(self, network: Network) -> None:
        self._buffer(network).check()

    def _buffer(self, network: Network) -> Buffer:
        return Buffer(network, self.memory, "class-balanced")
