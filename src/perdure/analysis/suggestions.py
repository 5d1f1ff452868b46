"""`suggest`: the rows of a pool that are most worth labelling, as a sheet to fill in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TextIO

import numpy as np

from perdure.analysis import choosing
from perdure.analysis.answers import Prediction, best_guesses
from perdure.analysis.batches import Batch, batches
from perdure.analysis.sheets import as_cell, write_sheet
from perdure.analysis.shortlist import Shortlist
from perdure.core.record import row_keys
from perdure.core.state import State
from perdure.data.rows import Chunk, Source
from perdure_runtime.cells import column_key


class Suggestion(NamedTuple):
    """A row to label.

    Attributes:
        row: its position in the pool, from 0.
        cells: the row as it was read, or the picture's path.
        guess: the model's answer, or None if the model is untaught.
        group, group_size: in a search for new classes, its group's number, from 1, and how many
            of the pool's unfamiliar rows that group has.
        novelty: in that search, how unlike everything taught it is.
    """

    row: int
    cells: Sequence[str]
    guess: Prediction | None
    group: int | None = None
    group_size: int | None = None
    novelty: float | None = None


class Suggestions(list[Suggestion]):
    """A list of `Suggestion`, the best first, or group by group."""

    def __init__(self, rows: Sequence[Suggestion], source: Source) -> None:
        super().__init__(rows)
        self._header = source.header
        self._label = source.description.label or "label"

    def write_csv(self, file: TextIO) -> None:
        """The input's columns, an empty label column, `guess`, and any groups. `learn` takes it."""
        kept = [
            column
            for column, name in enumerate(self._header)
            if column_key(name) != column_key(self._label) or any(s.cells[column] for s in self)
        ]
        has_groups = any(one.group for one in self)
        added = [self._label, "guess", *("group", "group_size", "novelty") * has_groups]

        def line(one: Suggestion) -> list[str]:
            cells = [*(one.cells[column] for column in kept), "", as_cell(one.guess)]
            if has_groups:
                cells += [str(one.group), str(one.group_size), f"{one.novelty:.4f}"]
            return cells

        write_sheet(file, [self._header[column] for column in kept], added, map(line, self))


def without_rows_of(pool: Source, others: Iterable[Source]) -> Source:
    """`pool`, in which a row is unusable if any of `others` has the same input."""
    seen = {key for one in others for rows in one.rows() for key in row_keys(one, rows)}

    def chunks() -> Iterator[Chunk]:
        for chunk, rows in zip(pool.chunks(), pool.rows(), strict=True):
            is_new = np.array([key not in seen for key in row_keys(pool, rows)[rows.usable]], bool)
            usable = chunk.usable.copy()
            usable[chunk.usable] = is_new
            yield replace(chunk, usable=usable, features=chunk.features[is_new], weights=None)

    return replace(pool, chunks=chunks) if seen else pool


def sureness_of(state: State, features: np.ndarray) -> np.ndarray:
    """`choosing.sureness` for any model, taught or not."""
    if not state.labels:
        return np.zeros(len(features))
    if state.multi_label:
        return choosing.sureness(state.probabilities(features), multi_label=True)
    return choosing.sureness(state.margins(features))


def suggest(state: State, source: Source, n: int) -> Suggestions:
    """Doubtful rows that differ from each other. With no classes to doubt, just varied ones."""
    pool = _Candidates(state, source, choosing.candidates(n), partial(sureness_of, state))
    picks = choosing.worth_labelling(pool.features, pool.keys, n, state.learner.problem.blocks)
    return Suggestions(pool.suggestions(picks), source)


def suggest_new(state: State, source: Source, n: int) -> Suggestions:
    """The most typical rows of each group among the unfamiliar ones."""
    size = max(n, choosing.MOST_CANDIDATES)
    pool = _Candidates(state, source, size, lambda features: -state.novelty(features))
    blocks, novelty = state.learner.problem.blocks, -pool.keys
    groups = choosing.unfamiliar_groups(pool.features, novelty, n, blocks, pool.seen)
    rows = [
        row._replace(group=number, group_size=group.size, novelty=float(novelty[pick]))
        for number, group in enumerate(groups, 1)
        for pick, row in zip(group.typical, pool.suggestions(group.typical), strict=True)
    ]
    return Suggestions(rows, source)


class _Candidates:
    """The `size` distinct rows of a pool whose `key` is lowest."""

    def __init__(
        self,
        state: State,
        source: Source,
        size: int,
        key: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        shortlist: Shortlist[tuple[int, Sequence[str], np.ndarray]] = Shortlist(size)
        for batch in batches(source, len(state.labels)):
            shortlist.add(key(batch.features), partial(_kept, batch), batch.features)
        best = shortlist.best()
        self._state, self._rows = state, [row[:2] for _, row in best]
        self.seen, self.keys = shortlist.seen, np.array([key for key, _ in best])
        self.features = np.array([row[2] for _, row in best])

    def suggestions(self, picks: list[int]) -> list[Suggestion]:
        guesses: list[Prediction | None] = [None] * len(picks)
        if self._state.labels:
            guesses = best_guesses(self._state, self.features[picks])
        return [
            Suggestion(*self._rows[pick], one) for pick, one in zip(picks, guesses, strict=True)
        ]


def _kept(batch: Batch, row: int) -> tuple[int, Sequence[str], np.ndarray]:
    return int(batch.rows[row]), batch.cells[row], batch.features[row].copy()
