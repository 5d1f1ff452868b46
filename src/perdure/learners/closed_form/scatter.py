"""The scatter matrix S = Σ w (φ - mean)(φ - mean)ᵀ of all rows taught, in memory and in a file."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from perdure.errors import PerdureError
from perdure.learners.base import Tensors, require_layout
from perdure.learners.closed_form import lapack
from perdure.learners.closed_form.low_rank import KEPT_APART, LowRank

TENSORS = frozenset(
    {"gram", "scatter", "scatter.order", "scatter.mean", "scatter.total", "scatter.rows"}
)


@dataclass(frozen=True, eq=False)
class Scatter:
    """S as `packed` plus `recent`. It never changes, so a learner and its forks share it.

    Attributes:
        total, rows: the sum of the rows' weights, and how many they are.
        mean, diagonal: of φ and of S, [size].
        packed: a lower triangle, row after row. None while `recent` takes less memory.
    """

    total: float
    rows: int
    mean: np.ndarray
    diagonal: np.ndarray
    packed: np.ndarray | None
    recent: LowRank

    @classmethod
    def zeros(cls, size: int) -> "Scatter":
        return cls(0.0, 0, np.zeros(size), np.zeros(size), None, LowRank())

    def centred(self, values: np.ndarray, mean: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Rows whose outer products are what these `values` add to a scatter about `mean`.

        This is Welford's update for several rows. Their weights are all positive or all negative.
        """
        added = weight.sum()
        own, left = weight @ values / added, self.total + added
        # With nothing left there is no mean to move, and the ratio would only magnify rounding.
        pull = np.sqrt(max(self.total, 0) / left) if left > 1e-9 * abs(added) else 0.0
        rows: np.ndarray = values - (own + pull * (mean - own))
        rows *= np.sqrt(abs(weight))[:, None]
        return rows

    def plus(self, phi: np.ndarray, weight: np.ndarray) -> tuple["Scatter", np.ndarray]:
        """With the rows `phi` added, or subtracted for negative weights; and their `centred`."""
        sign, rows = float(np.sign(weight[0])), self.centred(phi, self.mean, weight)
        total = self.total + float(weight.sum())
        moved = (weight @ phi - weight.sum() * self.mean) / total if total else 0.0
        after = Scatter(
            total,
            self.rows + int(sign) * len(phi),
            self.mean + moved,
            self.diagonal + sign * np.einsum("ij,ij->j", rows, rows),
            self.packed,
            self.recent.plus(rows, sign),
        )
        return after._folded_past(max(len(self.mean) // 2, KEPT_APART)), rows

    def __add__(self, other: "Scatter") -> "Scatter":
        after = self.plus(other.mean[None], np.array([other.total]))[0]
        packed, recent = after.packed, after.recent
        if other.packed is not None:
            packed = other.packed if packed is None else packed + other.packed
        for sign, rows in other.recent.by_sign():
            recent = recent.plus(rows, sign)
        diagonal, count = after.diagonal + other.diagonal, self.rows + other.rows
        return Scatter(after.total, count, after.mean, diagonal, packed, recent).compact()

    def compact(self) -> "Scatter":
        """The same matrix in little memory, as it is kept between lessons."""
        return self._folded_past(len(self.mean) // 2 if self.packed is None else KEPT_APART)

    def _folded_past(self, limit: int) -> "Scatter":
        if len(self.recent) <= limit:
            return self
        return replace(self, packed=self._whole(), recent=LowRank())

    def _whole(self) -> np.ndarray:
        if self.packed is not None and not len(self.recent):
            return self.packed
        return lapack.packed_plus_products(self.packed, len(self.mean), list(self.recent.by_sign()))

    def upper(self, columns: slice = slice(None)) -> np.ndarray:
        """A new S[columns, columns] in Fortran's order, of which only the upper triangle is set."""
        start, stop, _ = columns.indices(len(self.mean))
        matrix = np.zeros((stop - start, stop - start), order="F")
        if self.packed is not None:
            for n, row in enumerate(range(start, stop)):
                matrix[: n + 1, n] = self.packed[_triangle(row) + start : _triangle(row + 1)]
        return self.recent.added_to(matrix, columns)

    def square(self, columns: slice = slice(None)) -> np.ndarray:
        """A new S[columns, columns]."""
        upper = self.upper(columns)
        return np.asarray(upper + np.triu(upper, 1).T)

    def state(self) -> dict[str, np.ndarray]:
        """S itself or, for fewer rows than columns, its pivoted Cholesky factor.

        That factor is a function of S alone, so it shows no more of the rows than S does, and
        nothing of those that were subtracted.
        """
        size = len(self.mean)
        if self.rows < size:
            rank, order = lapack.factorise_pivoted(factor := self.upper())
            values = factor[:rank][_trapezoid(rank, size)]
        else:
            values, order = self._whole(), np.zeros(0, np.int64)
        return {
            "scatter": values,
            "scatter.order": order,
            "scatter.mean": self.mean,
            "scatter.total": np.array(self.total),
            "scatter.rows": np.array(self.rows, np.int64),
        }

    @classmethod
    def loaded(cls, state: Tensors, size: int) -> "Scatter":
        if "gram" in state:
            return cls._of_format_1(state, size)
        layout = {
            "scatter": ("float64", (None,)),
            "scatter.order": ("int64", (None,)),
            "scatter.mean": ("float64", (size,)),
            "scatter.total": ("float64", ()),
            "scatter.rows": ("int64", ()),
        }
        require_layout(state, layout)
        values, order = state["scatter"], state["scatter.order"]
        counted = float(state["scatter.total"]), int(state["scatter.rows"]), state["scatter.mean"]
        if not counted[0] > 0:
            raise PerdureError("its counts are not those of a model")
        if not len(order):
            require_layout(state, {"scatter": ("float64", (_triangle(size),))})
            return cls(*counted, values[_triangle(np.arange(1, size + 1)) - 1], values, LowRank())
        lengths = _triangle(size) - _triangle(size - np.arange(size + 1))
        if len(values) not in lengths or not np.array_equal(np.sort(order), np.arange(size)):
            raise PerdureError("its tensors are not those of a model with its settings")
        factor = np.zeros((int(np.searchsorted(lengths, len(values))), size))
        factor[_trapezoid(*factor.shape)] = values
        rows = factor.take(np.argsort(order), axis=1)
        return cls(*counted, np.einsum("ij,ij->j", rows, rows), None, LowRank().plus(rows, 1.0))

    @classmethod
    def _of_format_1(cls, state: Tensors, size: int) -> "Scatter":
        """Format 1 holds Σ φφᵀ, which is not centred."""
        require_layout(state, {"gram": ("float64", (_triangle(size),))})
        rows, gram = max(int(state["counts"].sum()), 1), state["gram"]
        mean = state["class_sums"].sum(0) / rows
        diagonal = gram[_triangle(np.arange(1, size + 1)) - 1] - rows * mean**2
        centring = LowRank().plus(np.sqrt(rows) * mean[None], -1.0)
        return cls(float(rows), rows, mean, diagonal, gram, centring)


def _triangle(size: Any) -> Any:
    return size * (size + 1) // 2


def _trapezoid(rank: int, size: int) -> np.ndarray:
    return np.arange(size) >= np.arange(rank)[:, None]
