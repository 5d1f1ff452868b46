"""The hooks through which a method shapes training."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from torch import Tensor

from perdure.errors import PerdureError, unknown
from perdure.network import Batch, Gradient, Network
from perdure.task import Task


@dataclass(frozen=True)
class Method:
    """A way to learn tasks in turn. Every hook's default is naive training.

    A method is a frozen dataclass of its settings. It keeps its tensors in `network.state`, never
    moves a weight itself, and treats each seed on the leading axis separately.

    Attributes:
        name: what tables call it. The default is the class's name in lower case.
        needs_task_id: whether predicting needs the task's id.
        sees_all_tasks: whether a run hands it all tasks as one.
        looks_ahead: a promise that allows a faster path: `rehearse` does not read the weights,
            `loss` scores only its own batch, and `correct` only scales whole units of the entry
            layer. Subclasses do not inherit it.
    """

    name: ClassVar[str]
    needs_task_id: ClassVar[bool] = False
    sees_all_tasks: ClassVar[bool] = False
    looks_ahead: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())
        cls.looks_ahead = vars(cls).get("looks_ahead", False)

    def begin(self, network: Network, task: Task) -> None:
        """Prepare for a task."""

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        """The rows to train on in this step."""
        return batch

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """The loss to descend, one per seed."""
        return network.loss(batch)

    def correct(self, network: Network, gradient: Gradient) -> None:
        """Change the entries of `gradient` before the step is taken."""

    def end(self, network: Network, task: Task) -> None:
        """Keep what is needed of a task, whose rows will not be seen again."""

    def masks(self, network: Network, task: int | None) -> Sequence[Tensor]:
        """The masks on hidden units with which to predict for a task."""
        return ()

    def __str__(self) -> str:
        """The name, with the settings that are not at their defaults, as in `er:memory=20`."""
        changed = [
            f"{field.name}={_spelled(getattr(self, field.name))}"
            for field in fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"{self.name}:{','.join(changed)}" if changed else self.name

    def _require_at_least(self, **least: float) -> None:
        for setting, bound in least.items():
            if not bound <= (value := getattr(self, setting)) < float("inf"):
                raise PerdureError(f"{self.name}: {setting} must be at least {bound}, not {value}.")

    def _require_choice(self, setting: str, choices: Sequence[str]) -> None:
        if getattr(self, setting) not in choices:
            raise unknown(f"{self.name} {setting}", getattr(self, setting), choices)


def _spelled(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
