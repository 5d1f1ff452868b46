"""The record of rows: a hash of each taught row, with its label, its weight and its lesson.

It holds no example. When a row is shown again its features can be computed again, so any change
to it is exact.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from perdure.data.rows import RowLabel, Rows, Source

Names = tuple[str, ...]
"""A row's class, or all of its labels, sorted."""

ROUNDING = 1e-9
"""The share of a weight that is taken for nothing, since sums of weights round."""
_RECENT_KEYS = 4_096


def names_of(label: RowLabel | Iterable[str]) -> Names:
    return (label,) if isinstance(label, str) else tuple(sorted(set(label)))


def row_keys(source: Source, rows: Rows) -> np.ndarray:
    """uint64 [rows]. Model files hold these, so the hash may never change."""
    digests = (hashlib.blake2b(one, digest_size=10).digest()[:8] for one in source.identities(rows))
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


class Entries(NamedTuple):
    """Columns [entries]. A row that was taught under two labels, or twice by force, has two.

    Attributes:
        key: as `row_keys` gives it.
        weight: below zero for a row whose label is known but which the learner no longer holds.
        label, replaced: places in `Record.labels`, of its label and of the one before it.
        lesson: a place in the model's history.
    """

    key: np.ndarray = np.zeros(0, np.uint64)
    weight: np.ndarray = np.zeros(0)
    label: np.ndarray = np.zeros(0, np.uint32)
    replaced: np.ndarray = np.zeros(0, np.uint32)
    lesson: np.ndarray = np.zeros(0, np.uint32)

    @classmethod
    def of(cls, *columns: Any) -> Self:
        """A single value stands for a whole column."""
        shape = np.shape(columns[0])
        typed = zip(columns, cls(), strict=True)
        return cls(*(np.broadcast_to(np.asarray(one, like.dtype), shape) for one, like in typed))

    def take(self, which: np.ndarray) -> "Entries":
        return Entries(*(column[which] for column in self))

    def joined(self, *others: "Entries") -> "Entries":
        """All of them in order of key, and for one key in the order given."""
        both = Entries(*map(np.concatenate, zip(self, *others, strict=True)))
        return both.take(np.argsort(both.key, kind="stable"))

    def of_keys(self, keys: np.ndarray) -> "Entries":
        first, stop = (np.searchsorted(self.key, keys, side) for side in ("left", "right"))
        counts = stop - first
        return self.take(np.repeat(stop - counts.cumsum(), counts) + np.arange(counts.sum()))


class Labels(NamedTuple):
    """A row's labels by their present names, and as its lesson spelt them."""

    now: Names
    given: Names


@dataclass(frozen=True, eq=False)
class Record:
    """A change rewrites only `recent`, so it costs the same however many rows there are.

    Attributes:
        labels: what the entries point to. The first stands for none.
        settled, recent: entries in order of key.
        touched: the sorted keys for which `recent` holds, and `settled` is out of date.
    """

    labels: tuple[Labels, ...] = (Labels((), ()),)
    settled: Entries = field(default_factory=Entries)
    recent: Entries = field(default_factory=Entries)
    touched: np.ndarray = field(default_factory=lambda: Entries().key)

    @cached_property
    def entries(self) -> Entries:
        if not len(self.touched):
            return self.settled
        return self.settled.take(~_among(self.settled.key, self.touched)).joined(self.recent)

    @cached_property
    def examples(self) -> float:
        """The weight of the rows that the learner holds."""
        parts = (self.settled, self.recent, self.settled.of_keys(self.touched))
        settled, recent, outdated = (part.weight.clip(0).sum() for part in parts)
        return float(settled + recent - outdated)

    def find(self, keys: np.ndarray) -> Entries:
        """Every entry of these rows, in order of key and then of age."""
        keys = np.unique(keys)
        settled = self.settled.of_keys(keys[~_among(keys, self.touched)])
        return settled.joined(self.recent.of_keys(keys))

    def taught(self, keys: np.ndarray) -> Entries:
        """The latest entry for each of `keys`. An unknown row has the weight 0 and the label 0."""
        found = self.find(keys)
        latest = np.searchsorted(found.key, keys, "right") * _among(keys, found.key)
        padded = Entries(*(np.insert(column, 0, 0) for column in found))
        return padded.take(latest)._replace(key=keys)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """bool [keys]: whether the learner holds each row."""
        return np.asarray(self.taught(keys).weight > 0)

    def changed(
        self,
        removed: Sequence[tuple[int, Names, float]],
        keys: np.ndarray,
        labels: Sequence[Names],
        weights: np.ndarray,
        lesson: int,
        is_same_source: Callable[[int], bool] = lambda lesson: False,
    ) -> "Record":
        """Less some weight of each (key, label) in `removed`, and with the rows of a lesson.

        A label from a lesson of the same source does not count as replaced: whoever takes all of a
        source's labels back wants the one that was there before them.
        """
        table, places = self._with_labels(labels)
        touched = np.union1d(keys, np.array([key for key, _, _ in removed], np.uint64))
        old = self.find(touched)
        left, taken_from = old.weight.copy(), dict[int, int]()
        for key, names, weight in removed:
            first, stop = (old.key.searchsorted(np.uint64(key), side) for side in ("left", "right"))
            for at in reversed(range(first, stop)):
                if table[old.label[at]].now == names and min(left[at], weight) > 0:
                    taken = min(left[at], weight)
                    left[at] -= taken
                    weight -= taken
                    taken_from[key] = at
        new = _summed(Entries.of(keys, weights, places, 0, lesson))
        for row in np.flatnonzero(np.isin(new.key, np.array([*taken_from], np.uint64))):
            at = taken_from[int(new.key[row])]
            is_same_label = table[old.label[at]].now == table[new.label[row]].now
            passes_on = is_same_label or is_same_source(int(old.lesson[at]))
            new.replaced[row] = old.replaced[at] if passes_on else old.label[at]
        kept = old._replace(weight=left).take(left > ROUNDING * abs(old.weight))
        recent = self.recent.take(~_among(self.recent.key, touched)).joined(kept, new)
        after = Record(table, self.settled, recent, np.union1d(self.touched, touched))
        return after if len(after.touched) <= _RECENT_KEYS else Record(table, after.entries)

    def _with_labels(self, labels: Sequence[Names]) -> tuple[tuple[Labels, ...], list[int]]:
        """`self.labels` with those of `labels` that it lacks, and the place of each of these."""
        table = list(self.labels)
        places = {one.now: at for at, one in enumerate(table) if at and one.now == one.given}
        for names in labels:
            if names not in places:
                places[names] = len(table)
                table.append(Labels(names, names))
        return tuple(table), [places[names] for names in labels]

    def renamed(self, rename: Callable[[str], str]) -> "Record":
        labels = (one._replace(now=names_of(map(rename, one.now))) for one in self.labels)
        return replace(self, labels=tuple(labels))

    def merged(self, other: "Record", first_lesson: int) -> "Record":
        """With the rows of `other`, whose history goes on from `first_lesson` here."""
        theirs, shift = other.entries, np.uint32(len(self.labels))
        moved = theirs._replace(
            label=theirs.label + shift,
            replaced=theirs.replaced + shift * (theirs.replaced > 0),
            lesson=theirs.lesson + np.uint32(first_lesson),
        )
        return Record(self.labels + other.labels, self.entries.joined(moved))

    def pruned(self) -> "Record":
        """Without the labels that no row has, so that an erased class leaves no name behind."""
        entries, is_used = self.entries, np.zeros(len(self.labels), bool)
        is_used[0] = is_used[entries.label] = is_used[entries.replaced] = True
        places = (is_used.cumsum() - 1).astype(np.uint32)
        labels = tuple(one for one, used in zip(self.labels, is_used, strict=True) if used)
        moved = {"label": places[entries.label], "replaced": places[entries.replaced]}
        return Record(labels, entries._replace(**moved))


def _among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return np.asarray(ordered.take(ordered.searchsorted(keys), mode="clip") == keys)


def _summed(entries: Entries) -> Entries:
    """One entry for each key and label."""
    ordered = entries.take(np.lexsort((entries.label, entries.key)))
    is_first = np.ones(len(ordered.key), bool)
    is_first[1:] = (ordered.key[1:] != ordered.key[:-1]) | (ordered.label[1:] != ordered.label[:-1])
    weight = np.bincount(is_first.cumsum() - 1, ordered.weight).astype(float)
    return ordered.take(is_first)._replace(weight=weight)
