"""What the runner and the estimator ask of every learner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from perdure.task import Task


class Learner(ABC):
    """Learns tasks one after another, for a stack of seeds at once."""

    needs_task_id = False

    @abstractmethod
    def learn(self, task: Task) -> None:
        """Take in the next task."""

    @abstractmethod
    def scores(self, x: Tensor, task: int | None = None) -> Tensor:
        """Scores [seeds, rows, classes] for `x` [rows, features] or [seeds, rows, features].

        `task` counts from 0 in the order taught. Only a learner that needs a task id reads it.
        """

    def permuted_scores(self, x: Tensor, columns: Tensor, task: int | None = None) -> Tensor:
        """Scores for `x` [rows, features], which seed s sees as `x[:, columns[s]]`."""
        return self.scores(x[:, columns].transpose(0, 1), task)

    @abstractmethod
    def grow(self, n_classes: int) -> None:
        """Append outputs until there are `n_classes`, leaving the old scores as they are."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """All that is needed, beside the constructor's arguments, to predict and to learn on."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore `state()` into a learner that was built with the same arguments."""

    def state_bytes(self) -> int:
        """The size of `state()`, over all seeds."""
        return sum(tensor.nbytes for tensor in self.state().values())
