"""Which rows of a pool are most worth labelling, from their features and scores alone."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perdure.features import Block

CANDIDATES_PER_PICK = 10
MOST_CANDIDATES = 3_000
"""Clustering takes memory with the square of this."""
UNFAMILIAR_SHARE = 0.2
ROWS_PER_GROUP = 2
_SAME_ROW = 1e-3
"""A distance that an encoder's rounding stays under."""


class Group(NamedTuple):
    """Rows that look alike: how many there are, and the most typical, as positions."""

    size: int
    typical: list[int]


def sureness(margins: np.ndarray, multi_label: bool = False) -> np.ndarray:
    """How far each row is from getting another answer, given its scores [rows, classes].

    With one label that is the best class's lead. With several, give probabilities.
    """
    if multi_label:
        return np.asarray(np.abs(margins - 0.5).min(1))
    if margins.shape[1] < 2:
        return np.zeros(len(margins))
    second, best = np.partition(margins, -2, axis=1)[:, -2:].T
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
        sure: each row's `sureness`, or None if there is no model to ask.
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
) -> list[Group]:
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
        Group(len(members), rows[members[: shown[group]]].tolist())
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
