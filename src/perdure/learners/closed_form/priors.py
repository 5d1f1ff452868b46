"""What `exact` knows beside its sums: the classes' names, and what a pool has taught it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from perdure.learners.base import Tensors, require_layout
from perdure.learners.closed_form.ridge import Solution, padded

NAME_ORIGIN = 0.7
"""The part of the names' mean that rows are expected to share, if there is no pool to tell."""


@dataclass(frozen=True, eq=False)
class Priors:
    """It never changes, so a learner and its forks share it.

    Attributes:
        names: the features of each output's name or description, or zeros.
        pull: what the pool adds to each output's weights, or zeros for one that came later.
        pool_mean: the mean φ of the pool.
    """

    names: np.ndarray | None = None
    pull: np.ndarray | None = None
    pool_mean: np.ndarray | None = None
    _given: list[np.ndarray] = field(default_factory=list, init=False)

    def _each(self, change: Callable[[np.ndarray], np.ndarray]) -> "Priors":
        both = (None if rows is None else change(rows) for rows in (self.names, self.pull))
        names, pull = (rows if rows is not None and rows.any() else None for rows in both)
        return Priors(names, pull, None if pull is None else self.pool_mean)

    def grown(self, outputs: int) -> "Priors":
        is_short = any(rows is not None and len(rows) < outputs for rows in (self.names, self.pull))
        return self._each(lambda rows: padded(rows, outputs)) if is_short else self

    def moved(self, outputs: np.ndarray, counts: np.ndarray, n_classes: int) -> "Priors":
        """With output i at `outputs[i]`. Of those that meet, the largest keeps its own rows."""

        def move(rows: np.ndarray) -> np.ndarray:
            moved = np.zeros((n_classes, rows.shape[1]))
            for output in np.argsort(counts):
                if outputs[output] >= 0 and rows[output].any():
                    moved[outputs[output]] = rows[output]
            return moved

        return self._each(move)

    def joined(self, other: "Priors") -> "Priors":
        """With the other's names where this has none, and its pool if this has none."""
        names = other.names if self.names is None else self.names
        if names is not None and other.names is not None:
            names = np.where(names.any(1, keepdims=True), names, other.names)
        return replace(other if self.pull is None else self, names=names)

    def given(self, features: Callable[[np.ndarray], np.ndarray]) -> np.ndarray | None:
        """The origin, the names' φ and the pull, always as the same array."""
        if not self._given and (self.names is not None or self.pool_mean is not None):
            origin, names = self.pool_mean, np.zeros(0)
            if self.names is not None:
                names = features(self.names) * self.names.any(1, keepdims=True)
            if origin is None:
                origin = NAME_ORIGIN * names.sum(0) / names.any(1).sum()
            self._given.append(
                np.vstack([origin, *names, *(() if self.pull is None else self.pull)])
            )
        return self._given[0] if self._given else None

    def remaining_pull(
        self, solution: Solution, mean: np.ndarray, examples: float
    ) -> tuple[np.ndarray, ...]:
        """The pull, less its ridge regression on the taught rows, so that it yields to them.

        That leaves λ pull (S' + λI)⁻¹, with S' the scatter of those rows about the pool's mean.
        It comes with its bias.
        """
        if self.pool_mean is None or solution.solved is None or self.pull is None:
            return ()
        apart, solved = mean - self.pool_mean, solution.solved[0] - solution.solved[1]
        known = self.pull.any(1, keepdims=True)
        pull = solution.solved[-len(self.pull) :]
        pull = pull - np.outer(pull @ apart, solved * (examples / (1 + examples * solved @ apart)))
        pull *= solution.penalty[0] * known
        return pull, -pull @ self.pool_mean

    def state(self) -> dict[str, np.ndarray]:
        state = {"names": self.names, "pool.pull": self.pull, "pool.mean": self.pool_mean}
        return {name: tensor for name, tensor in state.items() if tensor is not None}

    @classmethod
    def loaded(cls, state: Tensors, outputs: int, features: int, size: int) -> Self:
        if "names" in state:
            require_layout(state, {"names": ("float64", (outputs, features))})
        if "pool.pull" in state or "pool.mean" in state:
            shapes = {"pool.pull": (outputs, size), "pool.mean": (size,)}
            require_layout(state, {name: ("float64", shape) for name, shape in shapes.items()})
        return cls(state.get("names"), state.get("pool.pull"), state.get("pool.mean"))
