"""The one seam: all that experiments, lessons and model files know of any learner.

It imports no PyTorch, so that a learner which needs none can start without it.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import numpy as np

from perdure.errors import PerdureError
from perdure.features import Block
from perdure.naming import spelled

if TYPE_CHECKING:
    from torch import Tensor, nn

    from perdure.task import Task

Tensors = Mapping[str, np.ndarray]
Formula = Callable[[Any], tuple[Any, Any]]
"""From features to logits and novelty, in the NumPy operations that an export can trace."""
_TASK_ROWS_AT_ONCE = 6_144


@dataclass(frozen=True)
class Problem:
    """What a learner is built for.

    Attributes:
        n_features: the width of a row.
        n_classes: the outputs to start with. A taught model starts with none, and grows.
        seeds: one, or as many as `LearnerSettings.seeds_per_stack` allows.
        device: `cpu`, `cuda`, `cuda:N` or `auto`. A learner without PyTorch ignores it.
        task_ids: whether the task's id will be known when predicting.
        blocks: the parts of a row, in order. Empty for a plain array of finite numbers.
        multi_label: whether a row has any number of labels.
        image_shape: (height, width) or (height, width, channels) if the features are pixels.
    """

    n_features: int
    n_classes: int = 0
    seeds: tuple[int, ...] = (0,)
    device: str = "cpu"
    task_ids: bool = False
    blocks: tuple[Block, ...] = ()
    multi_label: bool = False
    image_shape: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Examples:
    """Consecutive rows of a lesson.

    Attributes:
        x: float64 [rows, features].
        y: each row's output, int64 [rows]. With several labels, bool [rows, `n_classes`].
        n_classes: the outputs that exist once these rows are counted. It never falls.
        weight: float64 [rows] above zero, where 2 counts as the row given twice. None is all 1.
    """

    x: np.ndarray
    y: np.ndarray
    n_classes: int
    weight: np.ndarray | None = None

    @property
    def weights(self) -> np.ndarray:
        return np.ones(len(self.x)) if self.weight is None else self.weight


@dataclass(frozen=True)
class LearnerSettings(ABC):
    """A kind of learner, as a frozen dataclass of its settings.

    A field's default may never change, since a stored model or result that lacks the field is read
    with it. To give new models a better value, set it in `for_new_model`.

    Attributes:
        name: what `--head` calls it. The default is the class's name in lower case.
        for_learning: the tensors of `Learner.state` that predicting does not need.
    """

    name: ClassVar[str]
    for_learning: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    @abstractmethod
    def learner(self, problem: Problem) -> Learner:
        """An untaught learner. It takes little memory until it learns or loads a state."""

    def __str__(self) -> str:
        """The name, with the settings that are not at their defaults, as in `exact:width=512`."""
        return spelled(self.name, self)

    # For lessons

    def for_new_model(self, problem: Problem) -> Self:
        """These settings with every open choice made, as a model file will keep them.

        It refuses a problem that this learner cannot take.
        """
        if problem.multi_label:
            raise PerdureError(f"{self} gives each row one label. For several, use exact.")
        return self

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """The reverse of `stored`. A stranger's file must never cause an import of its choice."""
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def stored(self) -> dict[str, Any]:
        """The settings as plain values for a model file, with the name under `head`."""
        return {"head": self.name} | {f.name: getattr(self, f.name) for f in fields(self)}

    # For experiments

    def description(self) -> dict[str, Any]:
        """What a result records of the learner. All of it is part of the result's key."""
        return {"head": str(self), "method": "", "lr": None}

    def own_code(self) -> list[object]:
        """The classes, modules and functions from outside perdure that decide its results."""
        return [] if type(self).__module__.startswith("perdure.") else [type(self)]

    def seeds_per_stack(self, problem: Problem) -> int:
        """How many seeds one learner trains at once."""
        return 1

    def stacks_unevenly(self, rows: int) -> bool:
        """Whether seeds may share a stack if their tasks differ in size, all `rows` or more."""
        return False

    def stacks_with(self, other: LearnerSettings) -> bool:
        """Whether seeds with the `other` settings may share a stack with seeds of these."""
        return self == other

    def stacked_learner(self, problem: Problem, each: Sequence[Self]) -> Learner:
        """An untaught learner with the settings `each[i]` for `problem.seeds[i]`."""
        return self.learner(problem)

    @property
    def needs_task_id(self) -> bool:
        """Whether predicting needs the task's id."""
        return False

    @property
    def needs_boundaries(self) -> bool:
        """Whether it must be told where one task ends and the next begins."""
        return False

    @property
    def sees_all_tasks(self) -> bool:
        """Whether a run hands it all tasks as one."""
        return False


class Learner(ABC):
    """The state of a classifier that keeps learning.

    A learner of your own needs `teach`, `logits`, `state` and `load_state`. It then runs in
    experiments, takes lessons and is saved. Several threads may predict with one learner, and
    another may fork it meanwhile. Only a fresh fork is ever changed.
    """

    def __init__(self, settings: LearnerSettings, problem: Problem) -> None:
        self.settings, self.problem = settings, problem

    @abstractmethod
    def teach(self, lesson: Iterable[Examples]) -> None:
        """Take in a lesson, which can be read only once, and grow the outputs that it needs."""

    @abstractmethod
    def logits(self, x: np.ndarray) -> np.ndarray:
        """float64 [rows, outputs], for float64 `x` [rows, features].

        Their softmax gives the probabilities, or with several labels each one's sigmoid does.
        """

    @abstractmethod
    def state(self) -> dict[str, np.ndarray]:
        """All that is needed, beside the settings and the problem, to predict and to learn on."""

    @abstractmethod
    def load_state(self, state: Tensors) -> None:
        """Take over a `state()` of this or an earlier release, for `problem.n_classes` outputs.

        It may come from a stranger's file, so check it, as `require_layout` does. To predict
        alone, the tensors in `settings.for_learning` are left out.
        """

    def fork(self) -> Self:
        """A copy that learns on its own."""
        return copy.deepcopy(self)

    def modernise(self) -> None:  # noqa: B027
        """Before a change, leave the rules of the release that stored it for today's."""

    def stay_ready(self) -> None:  # noqa: B027
        """Do now what the first change would need, and let no small change stall an answer.

        Its forks then solve afresh in another thread, and meanwhile answer from all their rows at
        the earlier penalty. `state` is exact all the same.
        """

    def blank(self) -> Learner:
        """An untaught learner that reads its inputs as this one does, so that the two can merge."""
        return self.settings.learner(replace(self.problem, n_classes=0))

    def chosen(self) -> dict[str, Any]:
        """What each setting that the first lesson decides has come to."""
        return {}

    def stored_examples(self) -> int:
        """How many examples it holds as they were given."""
        return 0

    def retained(self) -> list[str]:
        """Sentences on what its state keeps of the data."""
        return [f"The state of the learner {self.settings.name}."]

    # What only some learners can do

    @property
    def keeps_sums(self) -> bool:
        """Whether it has `subtract`, so that a lesson can be taken out again exactly."""
        return type(self).subtract is not Learner.subtract

    def subtract(self, lesson: Iterable[Examples]) -> None:
        """The reverse of `teach`. A spare output may go below zero until `regroup` pools it."""
        self._refuse("undo a lesson")

    def relabel(self, examples: Examples, to: np.ndarray) -> None:
        """Let rows that were taught as `examples.y` count as `to`, which has the same shape.

        `examples.n_classes` includes any outputs that `to` adds.
        """
        self.subtract([examples])
        self.teach([replace(examples, y=to)])

    @property
    def reads_names(self) -> bool:
        """Whether it has `describe` and `learn_pool`."""
        return False

    def describe(self, outputs: np.ndarray, x: np.ndarray, n_classes: int) -> None:
        """Take the features `x` [outputs, features] of these outputs' names or descriptions.

        They stay apart from the sums. Each replaces its output's earlier one, and a row of NaN
        removes it. An output may be new, up to `n_classes`, and needs no example.
        """
        raise PerdureError(f"Only exact learns from names. This model is {self.settings}.")

    def learn_pool(self, x: np.ndarray) -> None:
        """Learn from unlabelled rows, in place of the earlier pool. No rows drop it."""
        raise PerdureError(f"Only exact learns from a pool. This model is {self.settings}.")

    def absorb(self, other: Self, outputs: np.ndarray) -> None:
        """Add all that `other` has learnt, whose output i is `outputs[i]` here, old or new.

        It refuses a learner of another kind, or with settings that do not allow it.
        """
        self._refuse("be merged")

    def regroup(self, outputs: np.ndarray) -> None:
        """Move output i to `outputs[i]`. Those that meet are pooled, and -1 drops an empty one."""
        self._refuse("pool classes")

    def overdrawn(self) -> list[int]:
        """The outputs from which rows were subtracted that had never been taught."""
        return []

    def novelty(self, x: np.ndarray) -> np.ndarray:
        """How unlike everything taught each row is, from 0 to 1, float64 [rows]."""
        self._refuse("tell what is unfamiliar")

    def margins(self, x: np.ndarray) -> np.ndarray:
        """Scores [rows, outputs] before any calibration, by which doubtful rows are found."""
        return self.logits(x)

    def left_out(self, examples: Examples) -> np.ndarray:
        """The `margins` that each of these taught rows would get, had it alone not been taught."""
        self._refuse("score rows as if they had been left out")

    def influence(
        self, x: np.ndarray, answers: np.ndarray, rivals: np.ndarray, examples: Examples
    ) -> np.ndarray:
        """How far each taught row pushes each row of `x` to its answer, float64 [x, examples].

        That is what the margin of `answers[i]` over `rivals[i]` would lose, had the taught row
        alone not been taught. A rival of -1 leaves the answer's own margin.
        """
        raise PerdureError(f"Only exact can trace an answer to its examples, not {self.settings}.")

    def formula(self) -> Formula | None:
        """What an export traces, without PyTorch. With None it exports `module`."""
        return None

    def module(self) -> nn.Module:
        """A PyTorch module on the CPU from float64 features to `logits`, for export."""
        raise PerdureError(f"The learner {self.settings} cannot be exported.")

    def novelty_module(self) -> nn.Module | None:
        """The same for `novelty`, or None if it has none."""
        return None

    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's centre and spread, from which an export makes up rows to check itself."""
        return np.zeros(self.problem.n_features), np.ones(self.problem.n_features)

    def _refuse(self, action: str) -> NoReturn:
        raise PerdureError(
            f"Only a learner that keeps sums, such as exact, can {action}. This model is "
            f"{self.settings}."
        )

    # For experiments. Every tensor has the seeds on its leading axis.

    def learn(self, task: Task) -> None:
        """Take in the next task."""
        pauses = {rows for rows in task.pauses if 0 < rows < task.size}
        for start, stop in pairwise([0, *sorted(pauses), task.size]):
            self.teach(self._examples_of(task, start, stop))
            if task.after_step:
                task.after_step(stop, None)

    def _examples_of(self, task: Task, first: int, last: int) -> Iterator[Examples]:
        for start in range(first, last, _TASK_ROWS_AT_ONCE):
            stop = min(start + _TASK_ROWS_AT_ONCE, last)
            x, y = task.inputs(task.positions(start, stop))[0], task.y[0, start:stop]
            yield Examples(x.double().cpu().numpy(), y.cpu().numpy(), self.problem.n_classes)

    def scores(self, x: Tensor, task: int | None = None) -> Tensor:
        """Scores [seeds, rows, classes] for `x` [rows, features] or [seeds, rows, features].

        `task` counts from 0 in the order taught. Only a learner that needs a task id reads it.
        """
        return x.new_tensor(self.logits(x.flatten(0, -2).double().cpu().numpy()))[None]

    def permuted_scores(self, x: Tensor, columns: Tensor, task: int | None = None) -> Tensor:
        """Scores for `x` [rows, features], which seed s sees as `x[:, columns[s]]`."""
        return self.scores(x[:, columns].transpose(0, 1), task)

    def trained_module(self, position: int = 0) -> nn.Module:
        """An ordinary module for the seed at `position`, ready to predict."""
        return self.module()

    def state_bytes(self) -> int:
        """The size of `state()`, over all seeds."""
        return sum(tensor.nbytes for tensor in self.state().values())


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """A setting as an `int`, or an error that names it."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise PerdureError(
            f"{name} must be a whole number from {least} to {most:,}, not {value!r}."
        )
    return int(value)


def require_layout(
    state: Tensors, layout: Mapping[str, tuple[str, tuple[int | None, ...]]]
) -> None:
    """Refuse a state that lacks a tensor of `layout`, or has it with another type or shape.

    `layout` gives each name a NumPy type and a shape, in which None allows any length.

    >>> require_layout({"sums": np.zeros((3, 5))}, {"sums": ("float64", (None, 5))})
    """
    for name, (dtype, shape) in layout.items():
        found = state.get(name)
        if (
            found is None
            or (found.dtype.name, found.ndim) != (dtype, len(shape))
            or any(wanted not in (None, n) for wanted, n in zip(shape, found.shape, strict=True))
        ):
            raise PerdureError("its tensors are not those of a model with its settings")
