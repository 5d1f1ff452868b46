"""How a learner brings its inputs to a common scale."""

import sys
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from perdure.errors import PerdureError, PerdureWarning, listed, unknown
from perdure.features import Block
from perdure.learners.base import Problem, Tensors, require_layout

Array = Any
"""A float64 NumPy array, an export's stand-in for one, or a network's PyTorch tensor."""

SCALINGS = ("auto", "rows", "columns", "none")
NARROW = 64
"""Below this width LWN, which discards a row's mean and length, discards too much."""
LINEAR_RANGE = 3.0
"""Beyond this many deviations a column is read on a logarithmic scale."""
FINEST_RANGE = 0.02
"""A lesson whose values all lie within this share of a column's first spread draws a warning."""
_FARTHEST = 1e30


@dataclass(frozen=True, eq=False)
class Scaling:
    """LWN on each embedding, and for numbers either that or a centre and a gain for each column.

    Running sums are only valid while every row already summed would still be scaled as it was.
    So a centre is set once, and a gain is set by the first rows in which its column varies.
    Until then the column equals its centre, and reads as 0 whatever the gain turns out to be.
    An empty cell reads as 0 too, and a category's vector is left as it is.

    Attributes:
        centre, gain: [features]. Only those of numbers are used.
        varied: the weight of the rows that differ from each centre, [features].
    """

    kind: str
    blocks: tuple[Block, ...]
    centre: np.ndarray
    gain: np.ndarray
    varied: np.ndarray
    by_column: bool = False
    settled: bool = False

    @classmethod
    def of(cls, problem: Problem, kind: str = "auto") -> Self:
        """A scaling that the first rows will settle. `kind` is one of `SCALINGS`."""
        if kind not in SCALINGS:
            raise unknown("scaling", kind, SCALINGS)
        blocks = problem.blocks
        if [block.kind for block in blocks] == ["embedding"]:
            blocks, kind = (), "rows" if kind == "auto" else kind
        zeros = np.zeros(problem.n_features)
        return cls(kind, blocks or (Block("numbers", problem.n_features),), zeros, zeros, zeros)

    @property
    def chosen(self) -> str:
        """What `auto` has come to."""
        if not self.by_column:
            return "rows"
        plain = (
            (self.gain[self.numbers] == 1).all() and self.numbers.any() and not self.centre.any()
        )
        return "none" if plain else "columns"

    @cached_property
    def numbers(self) -> np.ndarray:
        """Whether each feature is a number, and not part of a vector."""
        widths = [block.width for block in self.blocks]
        return np.repeat([block.kind == "numbers" for block in self.blocks], widths)

    @cached_property
    def spans(self) -> list[tuple[str, slice]]:
        """Each block's kind and columns, with neighbouring numbers as one."""
        spans: list[tuple[str, slice]] = []
        stop = 0
        for block in self.blocks:
            joins = spans and block.kind == spans[-1][0] == "numbers"
            start, stop = spans.pop()[1].start if joins else stop, stop + block.width
            spans.append((block.kind, slice(start, stop)))
        return spans

    @property
    def measured(self) -> np.ndarray:
        """Whether each feature is a number on a scale of its own."""
        return np.asarray(self.numbers & self.by_column)

    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's centre and spread in the first lesson, or 0 and 1 where it has none."""
        return np.nan_to_num(self.centre), 1 / np.where(self.gain > 0, self.gain, 1)

    def __call__(self, x: Array) -> Array:
        """`x` [rows, features] scaled, at the same width and without NaN."""
        parts = []
        for kind, span in self.spans:
            if kind == "numbers" and self.by_column:
                # The logarithmic tails keep one wild value from swamping the sums for good.
                parts.append(LINEAR_RANGE * asinh(self.deviations(x, span) / LINEAR_RANGE))
            else:
                parts.append(
                    x[:, span] if kind == "category" else lwn(x[:, span], span.stop - span.start)
                )
        return parts[0] if len(parts) == 1 else _namespace(x).concatenate(parts, axis=1)

    def deviations(self, x: Array, columns: slice | list[int]) -> Array:
        """How far these columns of `x` lie from their centres, in units of the first spread."""
        xp, x = _namespace(x), x[:, columns]
        deviations = (x - _like(x, self.centre[columns])) * _like(x, self.gain[columns])
        return xp.where(is_empty(x), 0.0, xp.clip(deviations, -_FARTHEST, _FARTHEST))

    def adapted(self, x: np.ndarray, weight: np.ndarray | None = None) -> Self:
        """This scaling with whatever is still open settled from `x` [rows, features]."""
        weight = np.ones(len(x)) if weight is None else weight
        scaling = self if self.settled else self._settled(x, weight)
        if not scaling.by_column:
            return scaling
        centre, gain = scaling.centre.copy(), scaling.gain.copy()
        for column in np.flatnonzero((gain == 0) & self.numbers):
            filled = ~np.isnan(x[:, column])
            values, weights = x[filled, column], weight[filled]
            if not len(values):
                continue
            if np.isnan(centre[column]):
                centre[column] = _median(values, weights)
            spread = np.sqrt(np.average((values - centre[column]) ** 2, weights=weights))
            if spread > max(1e-12 * abs(centre[column]), 1e-30):
                gain[column] = 1 / spread
        if self.chosen == "columns":
            self._warn_if_finer(x)
        scaling = replace(scaling, centre=centre, gain=gain)
        return replace(scaling, varied=self.varied + scaling.varying(x, weight))

    def _warn_if_finer(self, x: np.ndarray) -> None:
        deviations = np.where(np.isnan(x), np.nan, self.deviations(x, slice(None)))
        ranges = np.fmax.reduce(deviations) - np.fmin.reduce(deviations)
        finer = np.flatnonzero((ranges > 0) & (ranges < FINEST_RANGE) & (len(x) >= 20))
        if len(finer):
            names = [block.name for block in self.blocks for _ in range(block.width)]
            named = [repr(names[column]) if names[column] else str(column + 1) for column in finer]
            warnings.warn(
                f"Column {listed(named)} varies far less in these rows than in those "
                "that set its scale, so the model may miss differences this small. If they "
                "matter, teach a new model with these rows first.",
                PerdureWarning,
                stacklevel=3,
            )

    def _settled(self, x: np.ndarray, weight: np.ndarray) -> Self:
        kind = self.kind
        if kind == "auto":
            kind = _suited_to(x[:, self.numbers], weight, bool(self.numbers.all()))
        centre = np.where(self.numbers & (kind == "columns"), np.nan, 0.0)
        gain = np.where(self.numbers & (kind == "none"), 1.0, 0.0)
        return replace(self, centre=centre, gain=gain, by_column=kind != "rows", settled=True)

    def varying(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The weight of the rows of `x` that differ from each centre."""
        return np.asarray(weight @ (self.deviations(x, slice(None)) != 0))

    def without(self, removed: np.ndarray) -> Self:
        """Less the `varying` of undone rows. A column that only they made vary is open again."""
        constant = abs(self.varied - removed) < 1e-9 * removed
        gain = np.where(constant & (self.chosen == "columns"), 0.0, self.gain)
        return replace(self, gain=gain, varied=np.where(constant, 0.0, self.varied - removed))

    def joined(self, other: "Scaling") -> Self:
        """A scaling under which the sums made with both remain valid."""
        centres = (self.centre == other.centre) | np.isnan(self.centre + other.centre)
        gains = (self.gain == other.gain) | (self.gain == 0) | (other.gain == 0)
        if not (self.by_column == other.by_column and centres.all() and gains.all()):
            raise PerdureError(
                "These models scale their columns differently, since each took its scales from "
                "its own first lesson, so their sums cannot be added. Start one model from the "
                "other's scales: `perdure learn NEW DATA --like OTHER`, or `other.blank()`."
            )
        centre, gain = np.fmax(self.centre, other.centre), np.maximum(self.gain, other.gain)
        return replace(self, centre=centre, gain=gain, varied=self.varied + other.varied)

    def blank(self) -> Self:
        """The same scales, for a learner that has seen no row."""
        return replace(self, varied=np.zeros_like(self.varied))

    def state(self) -> dict[str, np.ndarray]:
        """This scaling's entries in a learner's state."""
        return {
            "scaling.by_column": np.array(self.by_column),
            "scaling.settled": np.array(self.settled),
            "scaling.centre": np.nan_to_num(self.centre),
            "scaling.empty": np.isnan(self.centre),
            "scaling.gain": self.gain,
            "scaling.varied": self.varied,
        }

    def loaded(self, state: Tensors) -> Self:
        """The scaling in a learner's state."""
        own = self.state()
        state = {"scaling.empty": own["scaling.empty"] & False, **state}
        if "scaling.varied" not in state and "scaling.gain" in state:
            # Format 1 did not count, so a column that has varied is never opened again.
            state["scaling.varied"] = 2.0**50 * (state["scaling.gain"] != 0)
        require_layout(state, {name: (str(t.dtype), t.shape) for name, t in own.items()})
        return replace(
            self,
            centre=np.where(state["scaling.empty"], np.nan, state["scaling.centre"]),
            gain=state["scaling.gain"],
            varied=state["scaling.varied"],
            by_column=bool(state["scaling.by_column"]),
            settled=bool(state["scaling.settled"]),
        )


def _namespace(x: Array) -> Any:
    """`numpy` or `torch`, whichever `x` belongs to. The two name their functions alike."""
    return np if hasattr(x, "__array_function__") else sys.modules["torch"]


def _like(x: Array, constant: np.ndarray) -> Array:
    """`constant` as the kind of array that `x` is."""
    return constant if _namespace(x) is np else _namespace(x).tensor(constant, dtype=x.dtype)


def asinh(x: Array) -> Array:
    """The inverse hyperbolic sine, which ONNX Runtime has only in float32."""
    xp = _namespace(x)
    return xp.sign(x) * xp.log(abs(x) + xp.sqrt(x * x + 1))


def is_empty(x: Array) -> Array:
    """Where `x` is NaN."""
    return ~(x == x)


def row_moments(x: Array, width: int) -> tuple[Array, Array, Array]:
    """`x` less each row's mean, and the rows' means and deviations. Empty cells count as means."""
    xp = _namespace(x)
    empty = is_empty(x)
    filled = xp.clip(xp.where(empty, 0.0, 0 * x + 1).sum(1), 1.0, width)
    mean = (xp.where(empty, 0.0, x).sum(1) / filled)[:, None]
    centred = xp.where(empty, 0.0, x - mean)
    return centred, mean, xp.sqrt((centred * centred).sum(1)[:, None] / width + 1e-20)


def lwn(x: Array, width: int) -> Array:
    """Each row with mean 0 and variance 1."""
    centred, _, deviation = row_moments(x, width)
    return centred / deviation


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    """The lower of the middle values."""
    order = np.argsort(values)
    below = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(below, below[-1] / 2)]])


def _suited_to(x: np.ndarray, weight: np.ndarray, alone: bool) -> str:
    """Only `columns` depends on the first lesson's values, so it is chosen only where needed."""
    if not alone or np.isnan(x).any():
        return "columns"
    if x.shape[1] >= NARROW:
        return "columns" if _has_mixed_scales(x, weight) or _is_level(x, weight) else "rows"
    return "none" if _is_standard(x, weight) else "columns"


def _has_mixed_scales(x: np.ndarray, weight: np.ndarray) -> bool:
    """Whether a few columns hold nearly all of the energy, so that LWN would see only those."""
    energy = weight @ x**2
    energy = np.sort(energy[energy > 0])[::-1]
    # Sparse encoder features, such as a ResNet's, reach a ratio of about 2,000.
    tenth = len(energy) // 10
    return bool(len(energy) > 10 and energy[:tenth].mean() > 1e4 * energy[len(energy) // 2])


def _is_level(x: np.ndarray, weight: np.ndarray) -> bool:
    """Whether a row is mostly its mean, as with sensors that read alike. LWN would discard it."""
    return bool(weight @ x.mean(1) ** 2 > 16 * (weight @ x.var(1)))


def _is_standard(x: np.ndarray, weight: np.ndarray) -> bool:
    """Whether the columns lie around zero on one moderate scale, as a small embedding's do."""
    rows = weight.sum()
    if x.shape[1] < 8 or not 0.1 < (weight @ (x < 0)).mean() / rows < 0.9:
        return False
    sizes = np.sqrt(weight @ x**2 / rows)
    if rows < 5:  # Too few to show a spread.
        return bool(np.sort(sizes)[(len(sizes) - 1) // 2] > 0.05 and sizes.max() < 20)
    spreads = np.sqrt(weight @ (x - weight @ x / rows) ** 2 / (rows - 1))
    return bool(sizes.max() < 20 and spreads.min() > max(0.02, spreads.max() / 20))
