"""What the closed-form learners share: they keep sums over examples, and solve from those.

Sums can be added in any order, added to another learner's, and subtracted again.
"""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from perdure.errors import PerdureError
from perdure.learners.arrays import Array
from perdure.learners.base import (
    Examples,
    Formula,
    Learner,
    LearnerSettings,
    Problem,
    Tensors,
    require_layout,
)
from perdure.learners.closed_form.novelty import Novelty
from perdure.learners.closed_form.readout import NEVER, Readout, Scorer
from perdure.learners.scaling import Scaling

if TYPE_CHECKING:
    from torch import nn

BLOCK_ROWS = 768
"""Rows expanded at once: enough for full-speed products, few enough to stay under 32 MB."""
ROUNDING = 0.05
"""More than an encoder's rounding leaves in one row's features, and less than a wrong row does."""
BIAS = 0.003
"""More than the part of that rounding which all rows share, even under TF32."""
_SCORES_AT_ONCE = 1 << 22

Features = Callable[[Array], Array]
Derived = TypeVar("Derived")


class _Memo(dict[str, Any]):
    """What has been worked out from one set of sums. Threads that need it share one solve."""

    def __init__(self, known: dict[str, Any] | None = None) -> None:
        super().__init__(known or {})
        self.solving = threading.RLock()


class SummingLearner(Learner):
    """Scores fixed features φ(x), for one seed. All sums are float64.

    No array is changed once a lesson has ended, so a fork shares them all.

    Attributes:
        counts: the weight of each output's examples, [outputs].
        class_sums: Σ weight φ for each output, [outputs, φ].
    """

    def __init__(self, settings: LearnerSettings, problem: Problem, scaling: str) -> None:
        super().__init__(settings, problem)
        self.scaling = Scaling.of(problem, scaling)
        self.counts = np.zeros(problem.n_classes)
        self.class_sums = np.zeros((problem.n_classes, 0))
        self._subtracted = np.zeros(problem.n_classes)
        self._derived = _Memo()

    @property
    def means(self) -> np.ndarray:
        """Each output's mean φ. That of an output without examples means nothing."""
        return np.asarray(self.class_sums / np.where(self.counts > 0, self.counts, 1)[:, None])

    # What each learner adds

    @property
    def features(self) -> Features:
        """φ, as a function that holds none of the sums."""
        return self.scaling

    @property
    def size(self) -> int:
        """The length of φ, once the scaling is settled."""
        return self.problem.n_features

    @abstractmethod
    def _begin(self) -> None:
        """Make the learner's own sums, at zero."""

    @abstractmethod
    def _add(self, phi: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        """Add rows to the learner's own sums, before `counts` has them. Weights share a sign."""

    @abstractmethod
    def _solve(self) -> Scorer: ...

    @abstractmethod
    def _fit_novelty(self) -> Novelty: ...

    def _novelty_by_column(self, squares: np.ndarray) -> Novelty:
        """For a learner that keeps no scatter, from Σ weight φ²."""
        spread = squares - self.class_sums.sum(0) ** 2 / self.counts.sum()
        return Novelty.of_sums(self.class_sums, self.counts, spread, self.scaling.measured)

    def _novelty_formula(self) -> Features:
        return partial(_chained, self.features, self._novelty)

    def _terms(self) -> dict[str, Any]:
        """The settings on which the sums depend. The scaling is compared by what it came to."""
        return {"head": self.settings.name}

    # Changes

    def teach(self, lesson: Iterable[Examples]) -> None:
        self._take(lesson, 1.0)

    def subtract(self, lesson: Iterable[Examples]) -> None:
        self._take(lesson, -1.0)

    def _take(self, lesson: Iterable[Examples], sign: float) -> None:
        self._derived, removed = _Memo(), np.zeros(self.problem.n_features)
        self.counts, self.class_sums = self.counts.copy(), self.class_sums.copy()
        self._subtracted = np.zeros(len(self.counts))
        for part in lesson:
            weight = np.ones(len(part.x)) if part.weight is None else part.weight
            if sign > 0:
                self.scaling = self.scaling.adapted(part.x, weight)
            else:
                removed += self.scaling.varying(part.x, weight)
            self._grow(part.n_classes)
            for rows in _blocks(len(part.x), BLOCK_ROWS):
                self._accumulate(self.features(part.x[rows]), part.y[rows], sign * weight[rows])
        self.scaling = self.scaling.without(removed)

    def _grow(self, outputs: int) -> None:
        if not self.class_sums.shape[1]:
            self.class_sums = np.zeros((len(self.counts), self.size))
            self._begin()
        if outputs > len(self.counts):
            self.counts, self._subtracted = (
                np.pad(part, (0, outputs - len(part))) for part in (self.counts, self._subtracted)
            )
            # In place, or a lesson of very many classes would copy them all for every block.
            self.class_sums.resize((outputs, self.size), refcheck=False)

    def _accumulate(self, phi: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        self._add(phi, y, weight)
        present = np.unique(y) if y.ndim == 1 else np.flatnonzero(y.any(0))
        members = (y[:, None] == present if y.ndim == 1 else y[:, present]).T * weight
        self.class_sums[present] += members @ phi
        self.counts[present] += members.sum(1)
        self._subtracted[present] -= np.minimum(members.sum(1), 0)

    def absorb(self, other: Self, outputs: np.ndarray) -> None:
        if not isinstance(other, SummingLearner):
            other._refuse("be merged")
        for (name, mine), theirs in zip(
            self._terms().items(), other._terms().values(), strict=False
        ):
            if mine != theirs:
                raise PerdureError(
                    f"These models cannot be merged: the first has {name} {mine}, not {theirs}."
                )
        if not other.counts.any():
            return
        self.scaling = self.scaling.joined(other.scaling) if self.scaling.settled else other.scaling
        self._derived = _Memo()
        self.counts, self.class_sums = self.counts.copy(), self.class_sums.copy()
        self._grow(int(outputs.max()) + 1)
        self.counts[outputs] += other.counts
        self.class_sums[outputs] += other.class_sums
        self._absorb(other, outputs)

    @abstractmethod
    def _absorb(self, other: Self, outputs: np.ndarray) -> None:
        """Add the other learner's own sums."""

    def regroup(self, outputs: np.ndarray) -> None:
        self._derived = _Memo()
        self.counts, self.class_sums, self._subtracted = (
            pooled(outputs, part) for part in (self.counts, self.class_sums, self._subtracted)
        )
        self.counts[abs(self.counts) < 1e-9 * self._subtracted] = 0  # Weights round.

    def overdrawn(self) -> list[int]:
        emptied = np.flatnonzero(self.counts == 0)
        # Part of the rows' rounding adds up as a random walk's steps do, and part is a bias.
        rows = np.maximum(self._subtracted[emptied], 1)
        allowed = ROUNDING * np.sqrt(rows) + BIAS * rows
        spoilt = emptied[abs(self.class_sums[emptied]).max(1, initial=0) > allowed]
        return sorted([*np.flatnonzero(self.counts < 0).tolist(), *spoilt.tolist()])

    def fork(self) -> Self:
        fork = object.__new__(type(self))
        vars(fork).update(vars(self).copy())
        return fork

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what a model file does. In memory, recent rows lie apart from the sums."""
        problem = replace(self.problem, n_classes=len(self.counts))
        return _restored, (self.settings, problem, self.state() if self.scaling.settled else None)

    def blank(self) -> Learner:
        blank = super().blank()
        assert isinstance(blank, SummingLearner)
        blank.scaling = self.scaling.blank()
        return blank

    # Answers

    def _once(self, name: str, derive: Callable[[], Derived]) -> Derived:
        """What `derive` gives, worked out when it is first needed after a change."""
        if name not in self._derived:
            with self._derived.solving:
                if name not in self._derived:
                    self._derived[name] = derive()
        found: Derived = self._derived[name]
        return found

    @property
    def _scorer(self) -> Scorer:
        return self._once("scorer", self._solve)

    @property
    def _novelty(self) -> Novelty:
        return self._once("novelty", self._fit_novelty)

    def _in_blocks(self, formula: Features, x: np.ndarray, *shape: int) -> np.ndarray:
        answers = np.empty((len(x), *shape))
        for rows in _blocks(len(x), min(BLOCK_ROWS, 1 + _SCORES_AT_ONCE // len(self.counts))):
            answers[rows] = formula(x[rows])
        return answers

    def logits(self, x: np.ndarray) -> np.ndarray:
        if not self.counts.any():  # An experiment also scores a learner before its first task.
            return np.full((len(x), len(self.counts)), NEVER)
        formula = partial(_chained, self.features, self._scorer.logits)
        return self._in_blocks(formula, x, len(self.counts))

    def margins(self, x: np.ndarray) -> np.ndarray:
        formula = partial(_chained, self.features, self._scorer.margins)
        return self._in_blocks(formula, x, len(self.counts))

    def novelty(self, x: np.ndarray) -> np.ndarray:
        return self._in_blocks(self._novelty_formula(), x)

    def formula(self) -> Formula:
        return lambda x: (self._scorer.logits(self.features(x)), self._novelty_formula()(x))

    def module(self) -> nn.Module:
        from perdure.learners.closed_form.module import Answering

        return Answering(self.logits)

    def novelty_module(self) -> nn.Module:
        from perdure.learners.closed_form.module import Answering

        return Answering(self.novelty)

    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        return self.scaling.extent()

    def chosen(self) -> dict[str, Any]:
        return {"scaling": self.scaling.chosen}

    def _retained(self, sums: str) -> list[str]:
        said = [f"No example, only the sum of each class's features, {sums}."]
        said.append("Sums are not anonymous: those over few examples can give their features away.")
        if self.scaling.chosen == "columns":
            said.append("Each column's median and spread in the first lesson.")
        return said

    # The state

    def state(self) -> dict[str, np.ndarray]:
        state = {**self.scaling.state(), "counts": self.counts}
        if self.counts.any():
            state |= {"class_sums": self.class_sums, **self._own_state()}
            state |= self._scorer.state() | self._novelty.state()
        return state

    @abstractmethod
    def _own_state(self) -> dict[str, np.ndarray]: ...

    def load_state(self, state: Tensors) -> None:
        outputs, self.scaling = self.problem.n_classes, self.scaling.loaded(state)
        is_format_1 = "counts" in state and state["counts"].dtype == np.int64
        require_layout(state, {"counts": ("int64" if is_format_1 else "float64", (outputs,))})
        self.counts = state["counts"].astype(np.float64)
        if not outputs:
            return
        if not (self.scaling.settled and self.counts.any() and (self.counts >= is_format_1).all()):
            raise PerdureError("its counts are not those of a model")
        skippable = self.settings.for_learning
        if is_format_1 or not skippable or skippable.intersection(state):
            require_layout(state, {"class_sums": ("float64", (outputs, self.size))})
            self.class_sums = state["class_sums"]
            self._load_sums(state)
        self._derived = _Memo(self._loaded_answers(state, is_format_1))

    @abstractmethod
    def _load_sums(self, state: Tensors) -> None:
        """Check and take over the learner's own sums."""

    def _loaded_answers(self, state: Tensors, is_format_1: bool) -> dict[str, Any]:
        """The `scorer` and the `novelty`, as far as the state holds them."""
        scorer = {"scorer": Readout.loaded(state, len(self.counts), self.size, is_format_1)}
        return scorer if is_format_1 else {**scorer, "novelty": Novelty.loaded(state, self.size)}


def pooled(outputs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` with entry i added to entry `outputs[i]`, or left out for -1."""
    result = np.zeros((int(outputs.max()) + 1, *values.shape[1:]))
    for output, value in zip(outputs.tolist(), values, strict=False):
        if output >= 0:
            result[output] += value
    return result


def _blocks(count: int, rows: int) -> Iterator[slice]:
    return (slice(start, start + rows) for start in range(0, count, rows))


def _chained(first: Features, second: Features, x: Array) -> Array:
    return second(first(x))


def _restored(settings: LearnerSettings, problem: Problem, state: Tensors | None) -> Learner:
    learner = settings.learner(problem)
    if state:
        learner.load_state(state)
    return learner
