"""Going through data in bounded memory: its features, its taught rows, and its best few rows."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from perdure.analysis.answers import spans
from perdure.core.record import Names, names_of, row_keys
from perdure.core.state import State
from perdure.data.rows import Rows, Source
from perdure.errors import PerdureError, listed

_KEPT_ROWS = 20_000
_KEPT_FEATURES = 1 << 24

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class RowBatch:
    """Usable rows, and their `indices` among all rows of the data, from 0."""

    source: Source
    indices: np.ndarray
    rows: Rows

    @cached_property
    def features(self) -> np.ndarray:
        return self.source.featurise(self.rows)

    @cached_property
    def keys(self) -> np.ndarray:
        return row_keys(self.source, self.rows)

    @cached_property
    def cells(self) -> Sequence[Sequence[str]]:
        return with_whole_paths(self.source, self.rows)

    def take(self, which: np.ndarray) -> "RowBatch":
        """Some of the rows, with the features and keys that have been worked out."""
        taken = RowBatch(self.source, self.indices[which], self.rows.take(which))
        known = {"features", "keys"} & vars(self).keys()
        vars(taken).update({name: vars(self)[name][which] for name in known})
        return taken

    def labels(self, state: State) -> list[Names]:
        """Each row's classes by their present names, though they were read before a rename."""
        given = self.rows.labels or ()
        meant = {one: present_names(state, one) for one in {*given}}
        return [meant[one] for one in given]

    def scorable(self, state: State) -> Iterator["RowBatch"]:
        """In parts that are small enough to score against all classes, and never empty."""
        parts = list(spans(len(self.rows), len(state.labels)))
        for span in parts:
            yield self if len(parts) == 1 else self.take(np.arange(len(self.rows))[span])


def batches(source: Source) -> Iterator[RowBatch]:
    start = 0
    for rows in source.rows():
        if rows.usable.any():
            yield RowBatch(source, start + np.flatnonzero(rows.usable), rows.take(rows.usable))
        start += len(rows)


class Encoded:
    """Batches for work of several passes. The start of the data is encoded once, and kept.

    With `whole` all of it is, whatever its size.
    """

    def __init__(self, source: Source, whole: bool = False) -> None:
        self.source, self.name, self._has_more = source, source.name, False
        self._kept: list[RowBatch] = []
        rows = features = 0
        for batch in batches(source):
            if not whole and (rows >= _KEPT_ROWS or features >= _KEPT_FEATURES):
                self._has_more = True
                break
            rows, features = rows + len(batch.rows), features + batch.features.size
            self._kept.append(batch)

    def __iter__(self) -> Iterator[RowBatch]:
        more = islice(batches(self.source), len(self._kept), None) if self._has_more else ()
        return chain(self._kept, more)

    def as_source(self) -> Source:
        """For a lesson, which then need not encode the kept rows again."""
        kept = {
            position: row
            for batch in self._kept
            for position, row in zip(batch.rows.positions.tolist(), batch.features, strict=True)
        }

        def featurise(rows: Rows) -> np.ndarray:
            positions = rows.positions.tolist()
            if positions and positions[-1] in kept:
                return np.array([kept[position] for position in positions])
            return self.source.featurise(rows)

        return replace(self.source, rows=lambda: (x.rows for x in self), featurise=featurise)

    def without(self, indices: np.ndarray | tuple[()], state: State) -> Iterator[RowBatch]:
        """The other rows, in batches that `state` can score."""
        for batch in self:
            is_left_out = np.isin(batch.indices, indices)
            yield from (batch.take(~is_left_out) if is_left_out.any() else batch).scorable(state)

    def taught(self, state: State) -> tuple[np.ndarray, int]:
        """The indices of the rows that `state` was taught, and the number of all usable rows."""
        found, rows = [np.zeros(0, np.int64)], 0
        for batch in self:
            found.append(batch.indices[was_taught(state, batch.keys)])
            rows += len(batch.rows)
        indices = np.concatenate(found)
        return indices if len(indices) > rows * _by_chance(state) else found[0], rows


def was_taught(state: State, keys: np.ndarray) -> np.ndarray:
    return np.asarray(state.record.taught(keys).label > 0)


def _by_chance(state: State) -> float:
    """The largest share of fresh rows that may equal taught ones, since rows have no identity.

    Fresh rows have a taught twin about as often as taught rows do.
    """
    entries = state.record.entries if not state.description.identifies_rows else None
    if entries is None or not len(entries.key):
        return 0.0
    weights = np.bincount(np.unique(entries.key, return_inverse=True)[1], abs(entries.weight))
    twins = float(weights[weights > 1].sum() / weights.sum())
    return min(2 * twins, (1 + twins) / 2)


def present_names(state: State, label: Any) -> Names:
    return names_of(state.spellings.get(name, name) for name in names_of(label))


def marked(labels: Sequence[Names], classes: Sequence[str]) -> np.ndarray:
    """bool [rows, classes]: which classes each row has. Any other label is left out."""
    columns = {name: column for column, name in enumerate(classes)}
    truth = np.zeros((len(labels), len(columns)), bool)
    for row, names in enumerate(labels):
        truth[row, [columns[name] for name in names if name in columns]] = True
    return truth


def require_a_class(labels: Iterable[str], classes: Sequence[str], where: str) -> None:
    """Refuse labelled data on which a model cannot be right even once."""
    if (held := set(labels)).isdisjoint(classes):
        raise PerdureError(
            f"None of the labels in {where} ({listed(sorted(held))}) is one of the model's "
            f"classes ({listed(classes)})."
        )


def pictures_of(source: Source, rows: Rows) -> Sequence[Any] | None:
    """Every row's picture, from the first column of pictures if there is one."""
    columns = zip(source.description.inputs, rows.inputs, strict=False)
    found = (values for column, values in columns if column.role == "image")
    return next(found, None) if rows.block is None else None


def with_whole_paths(source: Source, rows: Rows) -> Sequence[Sequence[str]]:
    """A sheet of pictures can then be saved in any folder, and still be taught."""
    if (pictures := pictures_of(source, rows)) is None:
        return rows.cells
    return [
        [
            str(path.absolute())
            if isinstance(path, Path) and Path(cell).name == path.name
            else cell
            for cell in cells
        ]
        for cells, path in zip(rows.cells, pictures, strict=True)
    ]


class Shortlist(Generic[Item]):
    """Keeps an item for each of the `size` rows of lowest key. Ties fall by a seeded draw."""

    def __init__(self, size: int) -> None:
        self.seen = 0
        self._size = size
        self._kept: dict[object, tuple[float, float, Item]] = {}
        self._worst = (math.inf, math.inf)
        self._draws = np.random.default_rng(0)

    def add(
        self, keys: np.ndarray, item: Callable[[int], Item], identities: np.ndarray | None = None
    ) -> None:
        """Offer a batch of rows. Those with equal rows in `identities` are kept once."""
        draws = self._draws.random(len(keys))
        key, draw = self._worst
        for row in np.flatnonzero((keys < key) | ((keys == key) & (draws < draw))).tolist():
            identity = self.seen + row if identities is None else hash(identities[row].tobytes())
            if identity not in self._kept:
                self._kept[identity] = (float(keys[row]), float(draws[row]), item(row))
        self.seen += len(keys)
        if len(self._kept) > 1.25 * self._size:
            self._trim()

    def best(self) -> list[tuple[float, Item]]:
        """Each key with its item, the lowest first."""
        self._trim()
        return [(key, item) for key, _, item in self._kept.values()]

    def _trim(self) -> None:
        kept = heapq.nsmallest(self._size, self._kept.items(), key=lambda pair: pair[1][:2])
        self._kept = dict(kept)
        if len(kept) == self._size:
            self._worst = kept[-1][1][:2]
