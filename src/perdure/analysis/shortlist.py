"""The best rows of a stream, in memory that does not grow with it."""

import heapq
import math
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")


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
