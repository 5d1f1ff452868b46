"""`suggest`: the rows of a pool that are most worth labelling, as a sheet to fill in."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perdure.analysis.answers import Lines, Prediction, Sheet, best_guesses, header_of
from perdure.analysis.batches import RowBatch, Shortlist, batches, was_taught
from perdure.core.state import State
from perdure.data.rows import Source
from perdure.features import Block
from perdure_runtime.cells import column_key

CANDIDATES_PER_PICK = 10
MOST_CANDIDATES = 3_000
"""Clustering takes memory with the square of this."""
UNFAMILIAR_SHARE = 0.2
ROWS_PER_GROUP = 2
_SAME_ROW = 1e-3
"""A distance that an encoder's rounding stays under."""


class Cluster(NamedTuple):
    """Rows that look alike: how many there are, and the most typical, as positions."""

    size: int
    typical: list[int]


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


class Suggestions(Sheet, list[Suggestion]):
    """A list of `Suggestion`, the best first, or group by group.

    As a table it has the input's columns, an empty label column, `guess`, and any groups.

    Attributes:
        taught: how many of the pool's rows were left out because the model was taught them.
    """

    def __init__(self, rows: Iterable[Suggestion], source: Source, taught: int = 0) -> None:
        super().__init__(rows)
        self.taught, self._header = taught, source.header
        self._label = source.description.label or "label"

    def _lines(self) -> Lines:
        kept = [
            column
            for column, name in enumerate(self._header)
            if column_key(name) != column_key(self._label) or any(s.cells[column] for s in self)
        ]
        shown = ["guess", *("group", "group_size", "novelty") * any(one.group for one in self)]

        def line(one: Suggestion) -> list[Any]:
            return [*(one.cells[at] for at in kept), None, *(getattr(one, x) for x in shown)]

        return header_of([self._header[at] for at in kept], [self._label, *shown]), map(line, self)


def suggest(
    state: State, source: Source, n: int, new: bool = False, skip: Iterable[Source] = ()
) -> Suggestions:
    """Doubtful rows that differ from each other, or with `new` typical unfamiliar ones."""
    skipped = [batch.keys for other in skip for batch in batches(other)]
    unwanted, taught = np.concatenate([np.zeros(0, np.uint64), *skipped]), 0
    pool: Shortlist[tuple[int, Sequence[str], np.ndarray]]
    pool = Shortlist(max(n, MOST_CANDIDATES) if new else candidates(n))
    for batch in batches(source):
        is_taught = was_taught(state, batch.keys)
        taught += int(is_taught.sum())
        for part in batch.take(~is_taught & ~np.isin(batch.keys, unwanted)).scorable(state):
            x = part.features
            pool.add(-state.novelty(x) if new else sureness_of(state, x), partial(_kept, part), x)
    if not (best := pool.best()):
        return Suggestions([], source, taught)
    keys, features = np.array([key for key, _ in best]), np.array([row[2] for _, row in best])
    blocks, picks = state.learner.problem.blocks, list[tuple[Any, ...]]()
    if new:
        groups = enumerate(unfamiliar_groups(features, -keys, n, blocks, pool.seen), 1)
        picks += [
            (at, number, size, -best[at][0]) for number, (size, rows) in groups for at in rows
        ]
    else:
        picks += [(at, None, None, None) for at in worth_labelling(features, keys, n, blocks)]
    chosen = features[[at for at, *_ in picks]]
    guesses = best_guesses(state, chosen) if state.labels else [None] * len(picks)
    rows = zip(picks, guesses, strict=True)
    found = (Suggestion._make((*best[at][1][:2], guess, *group)) for (at, *group), guess in rows)
    return Suggestions(found, source, taught)


def _kept(batch: RowBatch, row: int) -> tuple[int, Sequence[str], np.ndarray]:
    return int(batch.indices[row]), batch.cells[row], batch.features[row].copy()


def sureness_of(state: State, features: np.ndarray) -> np.ndarray:
    """How far each row is from getting another answer. With one label, the best class's lead."""
    if state.multi_label and state.labels:
        return np.asarray(np.abs(state.probabilities(features) - 0.5).min(1))
    if len(state.predicted) < 2:
        return np.zeros(len(features))
    second, best = np.partition(state.margins(features), -2, axis=1)[:, -2:].T
    return np.asarray(best - second)


def candidates(n: int) -> int:
    """How many of the least sure rows `worth_labelling` looks at, to pick `n`."""
    return max(n, min(CANDIDATES_PER_PICK * n, MOST_CANDIDATES))


def worth_labelling(
    features: np.ndarray, sure: np.ndarray | None, n: int, blocks: Sequence[Block] = ()
) -> list[int]:
    """The positions of up to `n` doubtful rows that differ from each other, the best first.

    The least sure rows are clustered into `n`, and each cluster gives its most central row.

    Args:
        features: [rows, features].
        sure: each row's `sureness_of`, or None if there is no model to ask.
        n: how many to pick.
        blocks: the parts of a row.
    """
    if sure is None:
        sure = np.zeros(len(features))
    shuffled = np.random.default_rng(0).permutation(len(features))  # A pool may be sorted.
    rows = shuffled[np.argsort(sure[shuffled], kind="stable")[: candidates(n)]]
    if n > MOST_CANDIDATES:
        return [int(row) for row in rows]
    return [int(rows[members[0]]) for members in _clusters(features[rows], n, blocks)]


def unfamiliar_groups(
    features: np.ndarray,
    novelty: np.ndarray,
    n: int,
    blocks: Sequence[Block] = (),
    pool_size: int | None = None,
    rows_per_group: int = ROWS_PER_GROUP,
) -> list[Cluster]:
    """Groups among the most unfamiliar rows, which show `n` rows in all.

    Those come first that are large and strange, by the sum of their squared novelty.
    `pool_size` is the size of the whole pool, if these are only its most unfamiliar rows.
    """
    share = round(UNFAMILIAR_SHARE * (pool_size or len(features)))
    rows = np.argsort(-novelty, kind="stable")[: min(max(share, n), MOST_CANDIDATES)]
    clusters = _clusters(features[rows], -(-n // rows_per_group), blocks)
    clusters.sort(key=lambda members: -np.square(novelty[rows[members]]).sum())
    turns = sorted(
        (turn, group) for group, members in enumerate(clusters) for turn in range(len(members))
    )
    shown = Counter(group for _, group in turns[:n])
    return [
        Cluster(len(members), rows[members[: shown[group]]].tolist())
        for group, members in enumerate(clusters)
    ]


def _clusters(features: np.ndarray, count: int, blocks: Sequence[Block]) -> list[np.ndarray]:
    """Ward's clusters, the largest first. Each lists its distinct rows from the centre outwards."""
    from scipy.cluster.hierarchy import fcluster, linkage  # Other commands start sooner without.
    from scipy.spatial.distance import squareform

    if len(features) < 2:
        return [np.arange(1)] * len(features)
    points = _comparable(features, blocks)
    squares = points @ points.T
    lengths = squares.diagonal().copy()
    squares *= -2
    squares += lengths
    squares += lengths[:, None]
    distinct = np.flatnonzero(~np.tril(squares < _SAME_ROW**2, -1).any(1))
    if len(distinct) < 2:
        return [distinct]
    distances = np.sqrt(squareform(squares[np.ix_(distinct, distinct)], checks=False))
    tree = linkage(distances, "ward")
    tree[:, 2] = np.arange(len(tree))  # Merges at equal heights would leave too few clusters.
    numbers = fcluster(tree, len(distinct) - count - 0.5, "distance")
    clusters = []
    for number in np.unique(numbers):
        members = distinct[numbers == number]
        spread = squares[np.ix_(members, members)].sum(1)
        clusters.append(members[np.argsort(spread, kind="stable")])
    return sorted(clusters, key=lambda members: (-len(members), members.min()))


def _comparable(features: np.ndarray, blocks: Sequence[Block]) -> np.ndarray:
    """Points in which every column of a table, and every encoder, has about the same say."""
    parts, start = [], 0
    for block in blocks or [Block("numbers", features.shape[1])]:
        part = features[:, start : start + block.width].astype(np.float64)
        start += block.width
        if block.kind == "numbers":
            given = np.ma.masked_invalid(part)
            part = ((given - given.mean(0)) / given.std(0)).filled(0)
        else:
            part /= np.maximum(np.linalg.norm(part, axis=1, keepdims=True), 1e-12)
        parts.append(part)
    return np.hstack(parts)
