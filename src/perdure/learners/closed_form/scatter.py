"""The scatter S = Σ w (φ - mean)(φ - mean)ᵀ of all rows taught, and its penalised inverse.

Each is a whole matrix plus the rows of its latest changes. None of these objects ever changes, so a
learner and its forks share all but their newest rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from perdure.errors import PerdureError
from perdure.learners.base import Tensors, require_layout
from perdure.learners.closed_form import lapack

TENSORS = frozenset(
    ["gram", "scatter", *(f"scatter.{n}" for n in ("order", "mean", "total", "rows", "rounding"))]
)
KEPT_APART = 256
"""The rows that wait beside a whole matrix before they are added into a copy of it."""


@dataclass(frozen=True, eq=False)
class LowRank:
    """Σ ± u uᵀ.

    Attributes:
        runs: signs [k] and rows [k, size]. Each run is longer than the next, so there are few.
    """

    runs: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    def __len__(self) -> int:
        return sum(len(signs) for signs, _ in self.runs)

    def plus(self, rows: np.ndarray, sign: float) -> "LowRank":
        if not len(rows):
            return self
        runs, signs = list(self.runs), np.full(len(rows), sign)
        while runs and len(runs[-1][0]) <= len(signs):
            earlier_signs, earlier = runs.pop()
            signs, rows = np.concatenate([earlier_signs, signs]), np.concatenate([earlier, rows])
        return LowRank((*runs, (signs, rows)))

    def add_product(self, x: np.ndarray, out: np.ndarray) -> None:
        """Add `x` [n, size] times this matrix to `out`."""
        for signs, rows in self.runs:
            out += (x @ rows.T * signs) @ rows

    def by_sign(self, columns: slice = slice(None)) -> Iterator[tuple[float, np.ndarray]]:
        """These columns of all the added rows, and then of all the subtracted ones."""
        for sign in (1.0, -1.0):
            parts = [
                rows[:, columns] if (signs == sign).all() else rows[signs == sign, columns]
                for signs, rows in self.runs
                if sign in signs
            ]
            if parts:
                yield sign, np.concatenate(parts) if len(parts) > 1 else parts[0]

    def added_to(self, upper: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        """Add these rows and columns into the upper triangle of a matrix in Fortran's order."""
        for sign, rows in self.by_sign(columns):
            lapack.add_products(upper, rows, sign)
        return upper


@dataclass(frozen=True, eq=False)
class Scatter:
    """S as `packed` plus `recent`.

    Attributes:
        total, rows: the sum of the rows' weights, and how many they are.
        mean, diagonal: of φ and of S, [size].
        packed: a lower triangle, row after row. None while `recent` takes less memory.
        rounding: how far an entry may be off, from having been stored as float32.
    """

    total: float
    rows: int
    mean: np.ndarray
    diagonal: np.ndarray
    packed: np.ndarray | None
    recent: LowRank
    rounding: float = 0.0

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
            self.rounding,
        )
        return after, rows

    def __add__(self, other: "Scatter") -> "Scatter":
        after = self.plus(other.mean[None], np.array([other.total]))[0]
        packed, recent = after.packed, after.recent
        if other.packed is not None:
            packed = other.packed if packed is None else packed + other.packed
        for sign, rows in other.recent.by_sign():
            recent = recent.plus(rows, sign)
        diagonal, count = after.diagonal + other.diagonal, self.rows + other.rows
        rounding = self.rounding + other.rounding
        return Scatter(after.total, count, after.mean, diagonal, packed, recent, rounding).compact()

    @property
    def is_crowded(self) -> bool:
        """Whether `compact` has work to do."""
        return len(self.recent) > (len(self.mean) // 2 if self.packed is None else KEPT_APART)

    def compact(self) -> "Scatter":
        """The same matrix in little memory."""
        return replace(self, packed=self._whole(), recent=LowRank()) if self.is_crowded else self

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
            rank, order = lapack.factorise_pivoted(factor := self.upper(), self.rounding)
            values = factor[:rank][_trapezoid(rank, size)]
        else:
            values, order = self._whole(), np.zeros(0, np.int64)
        return {
            "scatter": values,
            "scatter.order": order,
            "scatter.mean": self.mean,
            "scatter.total": np.array(self.total),
            "scatter.rows": np.array(self.rows, np.int64),
            "scatter.rounding": np.array(self.rounding),
        }

    @classmethod
    def loaded(cls, state: Tensors, size: int) -> "Scatter":
        if "gram" in state:
            return cls._of_format_1(state, size)
        state = {"scatter.rounding": np.zeros(()), **state}
        layout = {
            "scatter": ("float64", (None,)),
            "scatter.rounding": ("float64", ()),
            "scatter.order": ("int64", (None,)),
            "scatter.mean": ("float64", (size,)),
            "scatter.total": ("float64", ()),
            "scatter.rows": ("int64", ()),
        }
        require_layout(state, layout)
        values, order = state["scatter"], state["scatter.order"]
        counted = float(state["scatter.total"]), int(state["scatter.rows"]), state["scatter.mean"]
        rounding = float(state["scatter.rounding"])
        if not counted[0] >= 0:
            raise PerdureError("its counts are not those of a model")
        if not len(order):
            require_layout(state, {"scatter": ("float64", (_triangle(size),))})
            diagonal = values[_triangle(np.arange(1, size + 1)) - 1]
            return cls(*counted, diagonal, values, LowRank(), rounding)
        lengths = _triangle(size) - _triangle(size - np.arange(size + 1))
        if len(values) not in lengths or not np.array_equal(np.sort(order), np.arange(size)):
            raise PerdureError("its tensors are not those of a model with its settings")
        factor = np.zeros((int(np.searchsorted(lengths, len(values))), size))
        factor[_trapezoid(*factor.shape)] = values
        rows = factor.take(np.argsort(order), axis=1)
        diagonal = np.einsum("ij,ij->j", rows, rows)
        return cls(*counted, diagonal, None, LowRank().plus(rows, 1.0), rounding)

    @classmethod
    def _of_format_1(cls, state: Tensors, size: int) -> "Scatter":
        """Format 1 holds Σ φφᵀ, which is not centred."""
        require_layout(state, {"gram": ("float64", (_triangle(size),))})
        rows, gram = max(int(state["counts"].sum()), 1), state["gram"]
        mean = state["class_sums"].sum(0) / rows
        diagonal = gram[_triangle(np.arange(1, size + 1)) - 1] - rows * mean**2
        centring = LowRank().plus(np.sqrt(rows) * mean[None], -1.0)
        return cls(float(rows), rows, mean, diagonal, gram, centring)


@dataclass(frozen=True, eq=False)
class Inverse:
    """(S + Λ)⁻¹ for a diagonal penalty Λ, as `base` plus `recent`.

    Attributes:
        base: the upper triangle of a matrix in Fortran's order. While there are few rows it is
            only the diagonal Λ⁻¹, so that n rows cost an n × n system.
    """

    base: np.ndarray
    recent: LowRank
    diagonal: np.ndarray

    @classmethod
    def of(cls, scatter: Scatter, penalty: np.ndarray) -> "Inverse":
        """Over as many of the leading columns as `penalty` has."""
        columns = slice(len(penalty))
        if scatter.packed is None and len(scatter.recent) <= len(penalty) // 2:
            inverse = cls(1 / penalty, LowRank(), 1 / penalty)
            for sign, rows in scatter.recent.by_sign(columns):
                inverse = inverse.plus(rows, sign)[0]
            return inverse
        matrix = scatter.upper(columns)
        np.einsum("ii->i", matrix)[:] += penalty
        lapack.invert_from_factor(cholesky(matrix))
        return cls(matrix, LowRank(), matrix.diagonal())

    def times(self, x: np.ndarray) -> np.ndarray:
        """`x` [rows, size] times this matrix."""
        product = x * self.base if self.base.ndim == 1 else lapack.times_symmetric(x, self.base)
        self.recent.add_product(x, product)
        return product

    def plus(self, rows: np.ndarray, sign: float) -> tuple["Inverse", np.ndarray, np.ndarray]:
        """The inverse once `sign` rowsᵀ rows is added to S, with R and V.

        RᵀR = I + sign rows A⁻¹ rowsᵀ and V = R⁻ᵀ rows A⁻¹. The new inverse is A⁻¹ - sign VᵀV.
        """
        solved = self.times(rows)
        factor = cholesky((np.eye(len(rows)) + sign * (solved @ rows.T)).T)
        half = lapack.solved_below(factor, solved)
        diagonal = self.diagonal - sign * np.einsum("ij,ij->j", half, half)
        return Inverse(self.base, self.recent.plus(half, -sign), diagonal), factor, half

    @property
    def is_crowded(self) -> bool:
        return len(self.recent) > (len(self.base) // 2 if self.base.ndim == 1 else KEPT_APART)

    def compact(self) -> "Inverse":
        if not self.is_crowded:
            return self
        base = self.base
        whole = self.recent.added_to(np.diag(base).T if base.ndim == 1 else base.copy(order="F"))
        return Inverse(whole, LowRank(), self.diagonal)


def cholesky(upper: np.ndarray) -> np.ndarray:
    """R with RᵀR = a penalised scatter, in place of its upper triangle in Fortran's order."""
    if not lapack.factorise(upper):
        raise PerdureError(
            "The model's sums no longer describe any set of examples. This happens when rows "
            "are undone that were never taught."
        )
    return upper


def whitener(covariance: np.ndarray) -> np.ndarray:
    """A triangular matrix W for which |x W|² is the Mahalanobis distance xᵀ covariance⁻¹ x."""
    factor = cholesky(np.array(covariance, order="F"))
    lapack.invert_factor(factor)
    return np.triu(factor)


def _triangle(size: Any) -> Any:
    return size * (size + 1) // 2


def _trapezoid(rank: int, size: int) -> np.ndarray:
    return np.arange(size) >= np.arange(rank)[:, None]
