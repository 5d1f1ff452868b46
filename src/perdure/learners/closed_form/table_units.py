"""Random Fourier units over a table's columns, which need neither a right centre nor a right scale.

Model files hold a seed and not the weights, so nothing here may change.
"""

from functools import cached_property

import numpy as np

from perdure.learners.arrays import Array, asinh, is_empty
from perdure.learners.closed_form.random_layer import random_bytes, random_weights
from perdure.learners.scaling import LINEAR_RANGE, Scaling

READS = (1, 1, 1, 2, 2, 2, 2, 3, 4, 0)
"""How many columns the units read, in turn. 0 is all."""
VIEWS = (0, 0, 0, 1, 1, 2, 0)
"""How the units see numbers, in turn: as scaled, as plain deviations, or as logarithms."""
OCTAVES = (-2.5, 3.0)
JITTER = 0.7
MAX_VIEWED = 128
"""With more numbers than this, all units see them as scaled."""
_LOGARITHMIC_FROM = 1e-6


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
        return np.sin(inputs @ (self._weight) + (2 * np.pi * self.phase)), further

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
