"""What the closed-form learners share: they keep sums over examples, and solve from those.

Sums can be added in any order, added to another learner's, and subtracted again.
"""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from perdure.errors import PerdureError, unknown
from perdure.learners.base import (
    Examples,
    Formula,
    Learner,
    LearnerSettings,
    Problem,
    Tensors,
    require_layout,
)
from perdure.learners.closed_form.readout import NEVER, Novelty, Readout, Scorer, damping
from perdure.learners.scaling import SCALINGS, Array, Scaling

if TYPE_CHECKING:
    from torch import nn

MAX_WIDTH = 16_384
BLOCK_ROWS = 768
"""Rows expanded at once: enough for full-speed products, few enough to stay under 32 MB."""
ROUNDING = 0.05
"""More than an encoder's rounding leaves in one row's features, and less than a wrong row does."""
BIAS = 0.003
"""More than the part of that rounding which all rows share, even under TF32."""
_SCORES_AT_ONCE = 1 << 22

Derived = TypeVar("Derived")


@dataclass(frozen=True)
class ClosedForm(LearnerSettings):
    """What all closed forms take. `scaling` is `auto`, `rows`, `columns` or `none`."""

    scaling: str = "auto"

    def __post_init__(self) -> None:
        if self.scaling not in SCALINGS:
            raise unknown("scaling", self.scaling, SCALINGS)

    def for_new_model(self, problem: Problem) -> Self:
        return super().for_new_model(problem)._scaled_for(problem)

    def _scaled_for(self, problem: Problem) -> Self:
        is_open = is_encoded(problem) and self.scaling == "auto"
        return replace(self, scaling="rows") if is_open else self


def is_encoded(problem: Problem) -> bool:
    """Whether a row is one embedding."""
    return [block.kind for block in problem.blocks] == ["embedding"]


class Memo(dict[str, Any]):
    """What has been worked out from one set of sums. Threads that need it share one solve.

    Attributes:
        until: a solve in another thread, which will supersede it.
    """

    def __init__(self, known: dict[str, Any] | None = None) -> None:
        super().__init__(known or {})
        self.solving = threading.RLock()
        self.until: Future[Any] | None = None


class SummingLearner(Learner):
    """Scores fixed features φ(x), for one seed. All sums are float64.

    No array is changed once a lesson has ended, so a fork shares them all.

    Attributes:
        counts: the weight of each output's examples, [outputs].
        class_sums: Σ weight φ for each output, [outputs, φ].
    """

    def __init__(self, settings: ClosedForm, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.scaling = Scaling.of(problem, settings.scaling)
        self.counts = np.zeros(problem.n_classes)
        self.class_sums = np.zeros((problem.n_classes, 0))
        self._subtracted = np.zeros(problem.n_classes)
        self._derived = Memo()

    @property
    def means(self) -> np.ndarray:
        """Each output's mean φ. That of an output without examples means nothing."""
        return np.asarray(self.class_sums / np.where(self.counts > 0, self.counts, 1)[:, None])

    # What each learner adds

    @cached_property
    def layer(self) -> Any:
        """What makes φ from the scaling and a row, and has a `probe`. With None, φ is z."""
        return None

    def features(self, x: Array) -> Array:
        return self.layer(self.scaling, x) if self.layer else self.scaling(x)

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

    def _renew(self) -> None:
        """Take over the solve that `Memo.until` waited for."""

    @property
    def _known(self) -> np.ndarray:
        """Which outputs can be predicted."""
        return self.counts > 0

    def _terms(self) -> dict[str, Any]:
        """The settings on which the sums depend. The scaling is compared by what it came to."""
        return {"head": self.settings.name}

    # Changes

    def teach(self, lesson: Iterable[Examples]) -> None:
        self._take(lesson, 1.0)

    def subtract(self, lesson: Iterable[Examples]) -> None:
        self._take(lesson, -1.0)

    def _take(self, lesson: Iterable[Examples], sign: float) -> None:
        removed = np.zeros(self.problem.n_features)
        self._unshare()
        for part in lesson:
            weight = part.weights
            if sign > 0:
                self.scaling = self.scaling.adapted(part.x, weight)
            else:
                removed += self.scaling.varying(part.x, weight)
            self._grow(part.n_classes)
            for rows in blocks(len(part.x), BLOCK_ROWS):
                phi = self.features(part.x[rows])
                self._add(phi, part.y[rows], sign * weight[rows])
                self._count(phi, part.y[rows], sign * weight[rows])
        self.scaling = self.scaling.without(removed)

    def _unshare(self) -> None:
        """Make the class sums this learner's own, before they are changed in place."""
        self._derived = Memo()
        self.counts, self.class_sums = self.counts.copy(), self.class_sums.copy()
        self._subtracted = self._subtracted.copy()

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

    def _count(self, phi: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        present = np.unique(y) if y.ndim == 1 else np.flatnonzero(y.any(0))
        members = (y[:, None] == present if y.ndim == 1 else y[:, present]).T * weight
        self.class_sums[present] += members @ phi
        self.counts[present] += members.sum(1)
        self._subtracted[present] -= np.minimum(members.sum(1), 0)
        self.counts[abs(self.counts) < 1e-9 * self._subtracted] = 0  # Weights round.

    def absorb(self, other: Self, outputs: np.ndarray) -> None:
        if not isinstance(other, SummingLearner):
            other._refuse("be merged")
        for (name, mine), theirs in zip(
            self._terms().items(), other._terms().values(), strict=False
        ):
            if mine != theirs:
                raise PerdureError(
                    f"These models cannot be merged: the first has {name} {mine}, not {theirs}. "
                    "Start one from the other's settings: `perdure learn NEW DATA --like OTHER`."
                )
        if not other._known.any():
            return
        self.scaling = self.scaling.joined(other.scaling) if self.scaling.settled else other.scaling
        self._unshare()
        self._grow(int(outputs.max()) + 1)
        self.counts[outputs] += other.counts
        self.class_sums[outputs] += other.class_sums
        self._absorb(other, outputs)

    @abstractmethod
    def _absorb(self, other: Self, outputs: np.ndarray) -> None:
        """Add the other learner's own sums."""

    def regroup(self, outputs: np.ndarray) -> None:
        self._derived = Memo()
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
        if name not in (memo := self._derived):
            with memo.solving:
                if name not in memo:
                    memo[name] = derive()
        found: Derived = memo[name]
        return found

    @property
    def _scorer(self) -> Scorer:
        if (memo := self._derived).until and memo.until.done():
            with memo.solving:
                self._renew()
        return self._once("scorer", self._solve)

    @property
    def _novelty(self) -> Novelty:
        return self._once("novelty", self._fit_novelty)

    def _in_blocks(
        self, formula: Callable[[Array], Array], x: np.ndarray, *shape: int
    ) -> np.ndarray:
        answers = np.empty((len(x), *shape))
        for rows in blocks(len(x), min(BLOCK_ROWS, 1 + _SCORES_AT_ONCE // len(self.counts))):
            answers[rows] = formula(x[rows])
        return answers

    def _answers(self, x: Array, with_novelty: bool = True) -> tuple[Array, Array]:
        """The logits and the novelty."""
        phi, scorer = self.features(x), self._scorer
        logits = scorer.logits(margins := scorer.margins(phi))
        if not (scorer.rule or with_novelty):
            return logits, None
        novelty = self._novelty
        distance = novelty.distance(phi[:, self.layer.probe] if self.layer else phi)
        logits = logits * damping(distance) if scorer.rule else logits
        return logits, novelty(distance, margins) if with_novelty else None

    def logits(self, x: np.ndarray) -> np.ndarray:
        # An experiment also scores a learner before its first task.
        if "scorer" not in self._derived and not self._known.any():
            return np.full((len(x), len(self.counts)), NEVER)
        return self._in_blocks(lambda x: self._answers(x, False)[0], x, len(self.counts))

    def margins(self, x: np.ndarray) -> np.ndarray:
        return self._in_blocks(
            lambda x: self._scorer.margins(self.features(x)), x, len(self.counts)
        )

    def novelty(self, x: np.ndarray) -> np.ndarray:
        if "scorer" not in self._derived and not self._known.any():
            return np.ones(len(x))
        return self._in_blocks(lambda x: self._answers(x)[1], x)

    def formula(self) -> Formula:
        return self._answers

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
        if self._known.any():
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
        if not (self.counts.any() or "weight" in state):
            return
        if not (self.scaling.settled and (self.counts >= is_format_1).all()):
            raise PerdureError("its counts are not those of a model")
        skippable = self.settings.for_learning
        if is_format_1 or not skippable or skippable.intersection(state):
            require_layout(state, {"class_sums": ("float64", (outputs, self.size))})
            self.class_sums = state["class_sums"]
            self._load_sums(state)
        self._derived = Memo(self._loaded_answers(state, is_format_1))

    @abstractmethod
    def _load_sums(self, state: Tensors) -> None:
        """Check and take over the learner's own sums."""

    def _loaded_answers(self, state: Tensors, is_format_1: bool) -> dict[str, Any]:
        """The `scorer` and the `novelty`, as far as the state holds them."""
        scorer = {"scorer": Readout.loaded(state, len(self.counts), self.size, is_format_1)}
        return scorer if is_format_1 else {**scorer, "novelty": Novelty.loaded(state, self.size)}


def pooled(outputs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` with entry i added to entry `outputs[i]`, or left out for -1."""
    result = np.zeros((int(outputs.max(initial=-1)) + 1, *values.shape[1:]))
    for output, value in zip(outputs.tolist(), values, strict=False):
        if output >= 0:
            result[output] += value
    return result


def blocks(count: int, rows: int) -> Iterator[slice]:
    return (slice(start, start + rows) for start in range(0, count, rows))


def _restored(settings: LearnerSettings, problem: Problem, state: Tensors | None) -> Learner:
    learner = settings.learner(problem)
    if state:
        learner.load_state(state)
    return learner
