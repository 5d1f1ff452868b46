"""What `exact` knows beside its sums: the classes' names, and what a pool has taught it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from perdure.learners.base import Tensors, require_layout
from perdure.learners.closed_form.ridge import Solution, padded

NAME_ORIGIN = 0.1
"""The part of the names' mean that rows are expected to share, if there is no pool to tell."""


@dataclass(frozen=True, eq=False)
class Priors:
    """It never changes, so a learner and its forks share it.

    Attributes:
        rows: arrays with a row for each output, which is zero where nothing is known: the features
            of its `names`, the `pool.pull` on its weights, and the `pool.centres` of the rows that
            another model took for it.
        pool_mean: the mean φ of the pool.
    """

    rows: dict[str, np.ndarray] = field(default_factory=dict)
    pool_mean: np.ndarray | None = None
    _given: list[np.ndarray] = field(default_factory=list, init=False)

    def with_rows(self, rows: dict[str, np.ndarray]) -> "Priors":
        rows = {name: values for name, values in (self.rows | rows).items() if values.any()}
        return Priors(rows, self.pool_mean if "pool.pull" in rows else None)

    def without_pool(self) -> "Priors":
        return Priors({name: rows for name, rows in self.rows.items() if name == "names"})

    def grown(self, outputs: int) -> "Priors":
        short = {name: padded(v, outputs) for name, v in self.rows.items() if len(v) < outputs}
        return Priors(self.rows | short, self.pool_mean) if short else self

    def moved(self, outputs: np.ndarray, counts: np.ndarray, n_classes: int) -> "Priors":
        """With output i at `outputs[i]`. Of those that meet, the largest keeps its own rows."""
        moved = {name: np.zeros((n_classes, rows.shape[1])) for name, rows in self.rows.items()}
        for name, rows in self.rows.items():
            for output in np.argsort(counts):
                if outputs[output] >= 0 and rows[output].any():
                    moved[name][outputs[output]] = rows[output]
        return self.with_rows(moved)

    def joined(self, other: "Priors") -> "Priors":
        """With the other's names where this has none, and its pool if this has none."""
        pooled = other if self.pool_mean is None else self
        names = _first(self.rows.get("names"), other.rows.get("names"))
        return pooled.with_rows({} if names is None else {"names": names})

    @property
    def descriptions(self) -> np.ndarray | None:
        """Where another model labelled the pool, its rows describe a class better than a name."""
        return _first(self.rows.get("pool.centres"), self.rows.get("names"))

    def given(self, features: Callable[[np.ndarray], np.ndarray]) -> np.ndarray | None:
        """The origin, the descriptions' φ and the pull, always as the same array."""
        if not self._given and (self.rows or self.pool_mean is not None):
            origin, names = self.pool_mean, np.zeros(0)
            if (described := self.descriptions) is not None:
                names = features(described) * described.any(1, keepdims=True)
            if origin is None:
                origin = NAME_ORIGIN * names.sum(0) / names.any(1).sum()
            self._given.append(np.vstack([origin, *names, *self.rows.get("pool.pull", ())]))
        return self._given[0] if self._given else None

    def remaining_pull(
        self, solution: Solution, mean: np.ndarray, examples: float
    ) -> tuple[np.ndarray, ...]:
        """The pull, less its ridge regression on the taught rows, so that it yields to them.

        That leaves λ pull (S' + λI)⁻¹, with S' the scatter of those rows about the pool's mean.
        It comes with its bias.
        """
        if self.pool_mean is None or solution.solved is None or "pool.pull" not in self.rows:
            return ()
        apart, solved = mean - self.pool_mean, solution.solved[0] - solution.solved[1]
        known = self.rows["pool.pull"].any(1, keepdims=True)
        pull = solution.solved[-len(known) :]
        pull = pull - np.outer(pull @ apart, solved * (examples / (1 + examples * solved @ apart)))
        pull *= solution.penalty[0] * known
        return pull, -pull @ self.pool_mean

    def state(self) -> dict[str, np.ndarray]:
        return self.rows | ({} if self.pool_mean is None else {"pool.mean": self.pool_mean})

    @classmethod
    def loaded(cls, state: Tensors, outputs: int, features: int, size: int) -> Self:
        shapes = {name: (outputs, features) for name in ("names", "pool.centres") if name in state}
        mean = state.get("pool.mean")
        if "pool.pull" in state or mean is not None:
            shapes["pool.pull"] = outputs, size
            require_layout(state, {"pool.mean": ("float64", (size,))})
        require_layout(state, {name: ("float64", shape) for name, shape in shapes.items()})
        return cls({name: state[name] for name in shapes}, mean)


def _first(rows: np.ndarray | None, others: np.ndarray | None) -> np.ndarray | None:
    if rows is None or others is None:
        return others if rows is None else rows
    return np.where(rows.any(1, keepdims=True), rows, others)
