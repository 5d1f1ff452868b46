"""Which items of a pool the page shows next, without scoring the whole pool at each label."""

import threading

import numpy as np

from perdure.analysis import choosing
from perdure.analysis.answers import novelty_or_none
from perdure.analysis.suggestions import sureness_of
from perdure.core.state import State

ITEMS_SHOWN = 7
ROUND = 10
GROUPS_SOUGHT, GROUPS_SHOWN, ITEMS_PER_GROUP = 16, 6, 10
SEARCHED_FOR_GROUPS = 4_000
_SCORED_AT_ONCE = 128


class Chooser:
    """Keeps a short queue, which it fills by `suggest`'s rule from the latest scores that it has.

    `rescore` brings those scores up to date, a slice at a time.
    """

    def __init__(self, features: np.ndarray, state: State) -> None:
        self._features = features
        self._random = np.random.default_rng(0)
        self._sureness = np.zeros(len(features))
        self._queue: list[int] = []
        self._lock = threading.Lock()
        self._state, self._cursor, self.stale = state, 0, len(features)

    def rescore(self) -> None:
        with self._lock:
            if not self.stale:
                return
            span = slice(self._cursor, min(self._cursor + _SCORED_AT_ONCE, len(self._features)))
            self.stale = max(self.stale - (span.stop - span.start), 0)
            self._cursor, state = span.stop % len(self._features), self._state
        self._sureness[span] = sureness_of(state, self._features[span])

    def next(self, state: State, is_open: np.ndarray, first: list[int]) -> list[int]:
        """The head of the queue, with `first` put before it. `is_open` is bool [items]."""
        with self._lock:
            if state.learner is not self._state.learner:
                self._state, self.stale = state, len(self._features)
            queue = [place for place in dict.fromkeys([*first, *self._queue]) if is_open[place]]
            if len(queue) < ITEMS_SHOWN:
                others = self._random.permutation(np.setdiff1d(np.flatnonzero(is_open), queue))
                least_sure = np.argsort(self._sureness[others], kind="stable")
                rows = others[least_sure[: choosing.candidates(ROUND)]]
                picks = choosing.worth_labelling(
                    self._features[rows], self._sureness[rows], ROUND, state.description.blocks
                )
                queue += rows[picks].tolist()
            self._queue = queue
            return queue[:ITEMS_SHOWN]

    def groups(self, state: State, is_open: np.ndarray) -> list[choosing.Group]:
        """The largest groups among the unfamiliar open items. A large pool is sampled."""
        with self._lock:
            rows = self._random.permutation(np.flatnonzero(is_open))[:SEARCHED_FOR_GROUPS]
        if not len(rows):
            return []
        features, novelty = self._features[rows], np.zeros(len(rows))
        if state.predicted:
            told = novelty_or_none(state, features)
            novelty = -sureness_of(state, features) if told is None else told
        # A small pool gets few groups, or each would have one item.
        sought = min(GROUPS_SOUGHT, -(-len(rows) // (2 * ITEMS_PER_GROUP)))
        found = choosing.unfamiliar_groups(
            features,
            novelty,
            sought * ITEMS_PER_GROUP,
            state.description.blocks,
            rows_per_group=ITEMS_PER_GROUP,
        )
        return [
            choosing.Group(size, rows[typical[:ITEMS_PER_GROUP]].tolist())
            for size, typical in found[:GROUPS_SHOWN]
        ]
