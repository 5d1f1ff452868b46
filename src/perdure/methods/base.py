"""The hooks through which a method shapes training, and the two families that most belong to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from perdure.errors import PerdureError, unknown
from perdure.naming import spelled
from perdure.network import Batch, Buffer, Gradient, Network
from perdure.network.buffer import POLICIES
from perdure.task import Task


@dataclass(frozen=True)
class Method:
    """A way to learn tasks in turn. Every hook's default is naive training.

    A method is a frozen dataclass of its settings. It keeps its tensors in `network.state`, and
    treats each seed on the leading axis separately.

    Attributes:
        lr: a learning rate of its own, in place of the run's.
        name: what `--method` calls it. The default is the class's name in lower case.
        title: what tables call it. The default is its name.
        needs_task_id: whether predicting needs the task's id.
        sees_all_tasks: whether a run hands it all tasks as one.
        starts_anew: whether each task starts from fresh weights. Tables then leave out its BWT.
        rehearses: whether old classes get any examples in a new lesson. If not, the lesson's class
            mask leaves them out, and the user is warned that they will fade.
        lesson_defaults: the settings that its bare name stands for in a newly taught model.
        looks_ahead: a promise that allows a faster path: `rehearse` may run several steps ahead of
            the other hooks, and no hook of a step reads or moves `network.parameters`. Subclasses
            do not inherit it.
        gradients_held: how many whole gradients a step holds, which limits a stack's seeds.
        revision: part of a result's key. A built-in method raises it when its figures change.
    """

    lr: float | None = field(default=None, kw_only=True, repr=False)

    name: ClassVar[str]
    title: ClassVar[str]
    needs_task_id: ClassVar[bool] = False
    sees_all_tasks: ClassVar[bool] = False
    starts_anew: ClassVar[bool] = False
    rehearses: ClassVar[bool] = True
    lesson_defaults: ClassVar[Mapping[str, Any]] = {}
    looks_ahead: ClassVar[bool] = False
    gradients_held: ClassVar[int] = 1
    revision: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        cls.name = own.get("name", cls.__name__.lower())
        cls.title = own.get("title", cls.name)
        cls.looks_ahead = own.get("looks_ahead", False)
        if "stacks_unevenly" not in own:
            cls.stacks_unevenly = Method.stacks_unevenly  # type: ignore[method-assign]

    # Training, in the order of their calls

    def wrap(self, module: nn.Module) -> nn.Module:
        """The module to train in place of one seed's own, from flat rows to logits.

        With a backbone, `module` has the parts `backbone` and `head`. Whatever then requires a
        gradient is trained. A method that has this hook is run one seed at a time.
        """
        return module

    def begin(self, network: Network, task: Task) -> None:
        """Prepare for a task."""

    def trains_on(self, network: Network, task: Task) -> Task:
        """The rows to train on in place of the task's own."""
        return task

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        """The rows to train on in this step. Any augmentation comes afterwards."""
        return batch

    def term(self, network: Network, batch: Batch) -> partial[Tensor] | None:
        """A further loss on this step's logits, as `partial(function, *tensors)`.

        `function(*tensors, logits)` gives [seeds]. It is faster than the same in `loss`, since it
        can be recorded: it must read no other tensor, and take the same course for any values.
        """
        return None

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """The loss to descend, one per seed."""
        return network.loss(batch)

    def correct(self, network: Network, gradient: Gradient) -> None:
        """Change the entries of `gradient`. Penalties and the step come next."""

    def after_step(self, network: Network, batch: Batch, gradient: Gradient) -> None:
        """See the moved weights, the rows that `rehearse` got, and the unpenalised gradient."""

    def end(self, network: Network, task: Task) -> None:
        """Keep what is needed of a task, whose rows will not be seen again."""

    # Predicting

    def masks(self, network: Network, task: int | None) -> Sequence[Tensor]:
        """The masks on hidden units with which to predict for a task."""
        return ()

    def predict(self, network: Network, features: Tensor) -> Tensor:
        """Scores [seeds, rows, classes] from `network.features`, in place of the last layer's.

        It is called only if a method overrides it.
        """
        raise NotImplementedError

    # Its state

    def grow(self, network: Network, n_classes: int) -> None:
        """Widen what it keeps for each class, now that the network has `n_classes` outputs."""

    def check(self, network: Network) -> None:
        """Refuse a `network.state` that was loaded and is not its own, with `Network.require`."""

    def stored_examples(self, network: Network) -> int:
        """How many examples it holds as they were given."""
        rows = network.state.get("x")
        return rows.shape[1] if isinstance(rows, Tensor) and rows.dim() == 3 else 0

    # What it needs and allows

    @property
    def needs_boundaries(self) -> bool:
        """Whether it must be told where a task ends. By default, whether it has an `end`."""
        return self.overrides("end")

    def stacks_unevenly(self, rows: int) -> bool:
        """Whether seeds whose tasks differ in size, each of at least `rows`, may share a stack.

        `begin` and `end` must then read no more than `network.sample(task, rows)`, no hook may read
        `progress`, and all that a step changes must be [seeds, ...] in `state`, in a shape that is
        final after that many rows. Subclasses do not inherit it.
        """
        return False

    def overrides(self, *hooks: str) -> bool:
        """Whether it has its own form of any of these hooks."""
        return any(getattr(type(self), hook) is not getattr(Method, hook) for hook in hooks)

    def __str__(self) -> str:
        """The name, with the settings that are not at their defaults, as in `er:memory=20`."""
        return spelled(self.name, self)

    def _require_at_least(self, **least: float) -> None:
        for setting, bound in least.items():
            if not bound <= (value := getattr(self, setting)) < float("inf"):
                raise PerdureError(f"{self.name}: {setting} must be at least {bound}, not {value}.")

    def _require_at_most(self, **most: float) -> None:
        for setting, bound in most.items():
            if (value := getattr(self, setting)) > bound:
                raise PerdureError(f"{self.name}: {setting} can be at most {bound:g}, not {value}.")

    def _require_choice(self, setting: str, choices: Sequence[str]) -> None:
        if getattr(self, setting) not in choices:
            raise unknown(f"{self.name} {setting}", getattr(self, setting), choices)


@dataclass(frozen=True)
class Replay(Method):
    """The settings of a buffer, for a method to build on.

    Attributes:
        memory: the rows kept in all, or from each task under the policy `per-task`.
        replay: the rows replayed in each step.
        policy: which rows are kept, as in `Buffer`.
    """

    memory: int = 500
    replay: int = 10
    policy: str = "reservoir"

    # Lessons can be many, and a class of a few rows must not be crowded out by a large one.
    lesson_defaults = {"memory": 2000, "policy": "class-balanced"}  # noqa: RUF012

    def __post_init__(self) -> None:
        self._require_at_least(memory=1, replay=1)
        self._require_choice("policy", POLICIES)

    def buffer(self, network: Network) -> Buffer:
        """This method's rows."""
        return Buffer(network, self.memory, self.policy)

    def fills_within(self, rows: int) -> bool:
        """Whether a reservoir that takes each step's rows is full after so many."""
        return self.policy == "reservoir" and self.memory <= rows

    def check(self, network: Network) -> None:
        self.buffer(network).check()


@dataclass(frozen=True)
class Regulariser(Method):
    """Adds λ Σᵢ Ωᵢ (θᵢ − θ*ᵢ)² to the loss, for a method to build on.

    Its `end` stores Ω as `importance/PARAMETER`. θ* is `anchor/PARAMETER` if it stores that too,
    and otherwise the weights that the last task left.

    Attributes:
        strength: λ.
    """

    strength: float = 1.0

    rehearses = False

    def __post_init__(self) -> None:
        self._require_at_least(strength=0)

    def begin(self, network: Network, task: Task) -> None:
        for name, weights in network.parameters.items() if network.task else ():
            anchor = network.state.get(f"anchor/{name}", weights).clone()
            network.penalise(name, self.strength * network.state[f"importance/{name}"], anchor)

    def check(self, network: Network) -> None:
        for name, weights in network.parameters.items():
            network.require(f"importance/{name}", weights.shape)
