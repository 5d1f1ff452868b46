"""The feature map for tables, and how the sums set the penalty on each of its features.

The first lesson fixes the units, but not which of them count: that is decided at each solve, from
all that has been taught. Every figure that enters a penalty is rounded to a grid, so that most
small lessons leave the penalties as they were, and are low-rank updates. Model files
hold a seed and not the units' weights, so those may never change.
"""

from functools import cached_property

import numpy as np

from perdure.learners.closed_form.features import (
    MAX_CARRIED,
    Units,
    carried,
    random_bytes,
    random_weights,
)
from perdure.learners.closed_form.ridge import (
    Fit,
    Fitting,
    Rounding,
    evidence_step,
    on_grid,
    usual_ridge,
)
from perdure.learners.closed_form.scatter import Scatter
from perdure.learners.scaling import LINEAR_RANGE, Array, Scaling, asinh, is_empty

READS = (1, 1, 1, 2, 2, 2, 2, 3, 4, 0)
"""How many columns the units read, in turn. 0 is all."""
VIEWS = (0, 0, 0, 1, 1, 2, 0)
"""How the units see numbers, in turn: as scaled, as plain deviations, or as logarithms."""
OCTAVES = (-2.5, 3.0)
JITTER = 0.7
MAX_VIEWED = 128
"""With more numbers than this, all units see them as scaled."""
_LOGARITHMIC_FROM = 1e-6
TABLE_WIDTH = 1_536
ROUNDS = 2
FIRST_NOISE = 0.25
"""The labels' noise over the prior variance of a score, before the evidence moves it."""
LINEAR_SHARE = 0.1
PSEUDO_WEIGHTS = 2.0
"""The weights of usual size that each group is credited with, so that a small one stays put."""


class TableUnits:
    """sin(w · v + b), where v is a view of the numbers, their empty cells and the categories.

    Each unit has a frequency of its own, over several octaves. Plain deviations keep classes apart
    that lie far from the first lesson, and logarithms those that are far smaller than it.

    Attributes:
        numbers, categories: their places in a row of features.
        owners: for each of those places, the numbers first, its column among the table's.
        reads, views: [width], from `READS` and `VIEWS`.
        frequencies: [columns, width], and zero where a unit does not read a column.
    """

    def __init__(self, scaling: Scaling, width: int, seed: int) -> None:
        categories = [span for kind, span in scaling.spans if kind == "category"]
        self.numbers = np.flatnonzero(scaling.numbers).tolist()
        self.categories = [place for span in categories for place in range(span.start, span.stop)]
        widths = [1] * len(self.numbers) + [span.stop - span.start for span in categories]
        self.owners = np.repeat(np.arange(len(widths)), widths)
        self.viewed, self.seed = 0 < len(self.numbers) <= MAX_VIEWED, seed
        self.reads, self.views = np.resize(READS, width), np.resize(VIEWS, width) * self.viewed

        uniform = np.frombuffer(random_bytes(f"table {seed}", 44 * width), "<u4") / 2**32
        octave, strength, self.phase, *slots = uniform.reshape(11, width)
        spread = 1 / np.sqrt(np.where(self.reads, self.reads, len(widths)))
        # A category's vector has no scale to get wrong, and nor has an empty cell.
        self.strength = (0.3 + 1.2 * strength) * spread
        base = np.exp2(OCTAVES[0] + (OCTAVES[1] - OCTAVES[0]) * octave) * spread
        self.frequencies = np.tile(np.where(self.reads, 0, base), (len(widths), 1))
        for slot in range(max(READS)):
            units = np.flatnonzero(self.reads > slot)
            columns = (slots[slot][units] * len(widths)).astype(int)
            jitter = np.exp2(JITTER * 12**0.5 * (slots[4 + slot][units] - 0.5))
            self.frequencies[columns, units] = base[units] * jitter

    @cached_property
    def _weights(self) -> tuple[np.ndarray, np.ndarray]:
        """For the numbers [numbers, width], and for the empty cells and the categories."""
        count = len(self.numbers)
        weights = random_weights(self.seed, count + len(self.owners), len(self.reads))
        weights[:count] *= self.frequencies[:count]
        weights[count:] *= (self.frequencies[self.owners] > 0) * self.strength
        return weights[:count], weights[count:]

    @cached_property
    def _weight(self) -> np.ndarray:
        numbers, others = self._weights
        views = range(3 if self.viewed else 1)
        return np.concatenate([*(numbers * (self.views == view) for view in views), others])

    def __call__(self, scaling: Scaling, x: Array, z: Array) -> tuple[Array, list[Array]]:
        """The units for features `x` that are scaled to `z`, and the logarithms and empty cells."""
        views, further = [], []
        if self.numbers:
            empty = np.where(is_empty(x[:, self.numbers]), 1.0, 0.0)
            views = [z[:, self.numbers], empty]
        if self.viewed:
            plain = scaling.deviations(x, self.numbers)
            # It is 0 at the centre whatever the gain, as `Scaling` requires.
            origin = np.nan_to_num(scaling.centre * scaling.gain)[self.numbers]
            logarithms = asinh((plain + origin) / _LOGARITHMIC_FROM)
            logarithms = logarithms - asinh(origin / _LOGARITHMIC_FROM)
            views[1:1], further = [plain, logarithms], [logarithms, empty]
        inputs = np.concatenate(
            [*views, z[:, self.categories]] if self.categories else views, axis=1
        )
        return np.sin(inputs @ self._weight + (2 * np.pi * self.phase)), further

    def turns(self, scaled: np.ndarray, offsets: np.ndarray, logarithms: np.ndarray) -> np.ndarray:
        """About how far each unit's phase varies over the rows, [width].

        `scaled` and `logarithms` are the deviations of those views of each number, and `offsets`
        the scaled view's root mean squares. No sum is kept of plain deviations, which one wild
        value would spoil, so theirs is inferred from the slope of the scaling.
        """
        plain = scaled * np.cosh(np.minimum(offsets / LINEAR_RANGE, 30))
        variances = np.array([scaled, plain, logarithms]) ** 2 @ self._weights[0] ** 2
        categories = np.count_nonzero(self.frequencies[len(self.numbers) :], axis=0)
        of_numbers = variances[self.views, np.arange(len(self.views))]
        return np.asarray(np.sqrt(of_numbers + categories * self.strength**2 / 2))


class TableLayer:
    """φ = [Fourier units, logarithms, empty cells, numbers, categories, embeddings, ReLU units].

    The ReLU units read the embeddings, and then take seven eighths of the width. Embeddings of one
    width, such as a title's and a body's, often mean the same by the same direction. So three
    quarters of those units read their sum, and what one column teaches holds for the others too.
    """

    boost = 0.2

    def __init__(self, scaling: Scaling, width: int, seed: int) -> None:
        spans = [span for kind, span in scaling.spans if kind == "embedding"]
        self.embeddings = [place for span in spans for place in range(span.start, span.stop)]
        has_table = len(self.embeddings) < len(scaling.centre)
        self.sines = has_table * (-(-width // 8) if spans else width)
        self.table = table = TableUnits(scaling, self.sines, seed)
        alike = len(spans) > 1 and len({span.stop - span.start for span in spans}) == 1
        self.summed, pooled = spans * alike, alike * 3 * (width - self.sines) // 4
        self.relus = Units(len(self.embeddings), width - self.sines - pooled, seed)
        self.pooled = Units(len(self.embeddings) // max(len(spans), 1), pooled, seed + 1)

        own = (table.numbers + table.categories)[:MAX_CARRIED]
        self.carried = own + self.embeddings[: carried(len(self.embeddings))]
        start = self.sines + 2 * len(table.numbers) * table.viewed
        self.table_size = start + len(own)
        self.size = start + len(self.carried) + width - self.sines
        self.probe = slice(start, start + len(self.carried) if self.carried else self.size)
        self.measured = scaling.measured[self.carried] if self.carried else np.zeros(width, bool)

    def __call__(self, scaling: Scaling, x: Array) -> Array:
        z, parts = scaling(x), []
        if self.sines:
            units, further = self.table(scaling, x, z)
            parts = [units, *further]
        if self.carried:
            parts.append(z[:, self.carried])
        if self.embeddings:
            parts.append(self.relus(z[:, self.embeddings]))
        if self.summed:
            total = sum(z[:, span] for span in self.summed)
            parts.append(self.pooled(total / len(self.summed) ** 0.5))
        return np.concatenate(parts, axis=1)

    def fitted(self, scatter: Scatter, fitting: Fitting, rounded: Rounding) -> Fit:
        """The table's features are fitted alone first, to learn how far to trust them."""
        penalty = self._table_penalty(scatter, fitting) if self.sines else np.zeros(0)
        if others := self.size - self.table_size:
            ridge = usual_ridge(scatter, slice(self.table_size, None))
            penalty = np.append(penalty, np.full(others, rounded(ridge)))
        return fitting(penalty)

    def _table_penalty(self, scatter: Scatter, fitting: Fitting) -> np.ndarray:
        """Automatic relevance determination, by MacKay's rule for groups of features."""
        prior, turns = self._prior(scatter)
        # Beside embeddings a solve is dear, and every group is one more penalty that may step.
        groups = np.zeros((len(prior), 0)) if self.embeddings else self._groups(turns)
        noise = FIRST_NOISE
        for _ in range(ROUNDS):
            fit = fitting(noise / prior)
            if fit.freedom < 1e-6 or not fit.variation.sum() > 1e-9:
                break
            used = fit.solution.penalty * np.einsum("ij,ij->j", fit.weight, fit.weight)
            used *= fit.freedom / max(used.sum(), 1e-300)
            ratios = (used @ groups + PSEUDO_WEIGHTS) / (fit.determined @ groups + PSEUDO_WEIGHTS)
            # A plain step falls well short, so each is taken one and a half times.
            octaves = groups @ np.round(1.5 * np.log2(ratios))
            step = np.clip(evidence_step(fit) ** 1.5, 1 / 16, 16)
            level = np.exp2(fit.determined @ octaves / fit.freedom)
            least = max(1e-3, 1e-7 * scatter.total)
            prior = prior * np.exp2(octaves) / on_grid(level)
            noise = on_grid(max(noise * step, least))
        return np.asarray(noise / prior)

    def _prior(self, scatter: Scatter) -> tuple[np.ndarray, np.ndarray]:
        """The variance of each table feature's weights, and the units' `turns`."""
        variances = np.maximum(scatter.diagonal[: self.table_size] / scatter.total, 1e-9)
        spreads = on_grid(np.sqrt(variances))
        numbers, start = len(self.table.numbers), self.probe.start
        scaled = slice(start, start + min(numbers, MAX_CARRIED))
        offsets = np.round(np.sqrt(variances[scaled] + scatter.mean[scaled] ** 2))
        deviations, offsets = (
            np.pad(part, (0, numbers - len(part)), constant_values=1)
            for part in (spreads[scaled], offsets)
        )
        logarithms = slice(self.sines, self.sines + numbers * self.table.viewed)
        of_logarithms = spreads[logarithms] if self.table.viewed else deviations
        turns = self.table.turns(deviations, offsets, of_logarithms)

        # Smooth functions are likelier, as under a Matérn kernel. A slow unit hardly varies, so
        # it gets some of that back, and past 16 a unit only tells far-apart clusters apart.
        units = (
            1 / (1 + (np.minimum(turns, 16) / 1.5) ** 2) / np.sqrt(np.minimum(turns**2 + 0.05, 1))
        )
        units /= units @ (1 - np.exp(-(turns**2))) / 2 + 1e-3
        linear = np.ones(self.table_size)
        for measured in (scaled, logarithms):
            linear[measured] = 1 / spreads[measured] ** 2
        linear *= LINEAR_SHARE / len(self.table.frequencies)
        return np.append(units, linear[self.sines :]), turns

    def _groups(self, turns: np.ndarray) -> np.ndarray:
        """Which features [table features, groups] share an octave, a reach, a view or a column."""
        table, linear = self.table, self.table_size - self.sines
        octaves = np.clip(np.round(np.log2(turns + 1e-9)), -2, 6)
        kinds = [kind[:, None] == np.unique(kind) for kind in (octaves, table.reads, table.views)]
        by_kind = np.pad(np.concatenate(kinds, axis=1), ((0, linear), (0, 0)))
        is_linear = np.arange(self.table_size) >= self.sines
        owners = np.append(np.tile(np.arange(len(table.numbers)), 2 * table.viewed), table.owners)
        by_column = np.concatenate(
            [
                (table.frequencies * (table.reads > 0)).T > 0,
                owners[:linear, None] == np.arange(len(table.frequencies)),
            ]
        )
        return np.column_stack([by_kind, is_linear, by_column]).astype(float)
