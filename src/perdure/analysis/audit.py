"""`audit`: the labels that the rest of the data speaks against."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from perdure.analysis.answers import Lines, Prediction, Sheet, header_of
from perdure.analysis.batches import Encoded, RowBatch, Shortlist, marked
from perdure.core.changes import Teach, apply
from perdure.core.lessons import Lesson
from perdure.core.record import Names
from perdure.core.state import State
from perdure.data.rows import RowLabel, Source
from perdure.errors import PerdureError

ROWS_LISTED = 10_000
LOOKALIKE_OVERLAP = 0.65
LOOKALIKE_ROWS = 3
"""Fewer rows than this can be taken for another class by chance."""


class Suspect(NamedTuple):
    """A labelled row, as scored by a model that was taught every other row.

    Attributes:
        row: its position in the data, from 0.
        cells: the row as it was read, or the picture's path.
        label: the label that it has.
        likely: the label that this model gives it.
        doubt: from 0 to 1. It is above 0.5 where `likely` is not `label`.
    """

    row: int
    cells: Sequence[str]
    label: RowLabel
    likely: Prediction
    doubt: float


class Lookalikes(NamedTuple):
    """Two classes that cannot be told apart: `overlap` is 0 if they can, and 1 for one thing."""

    first: str
    second: str
    overlap: float


class Audit(Sheet, list[Suspect]):
    """A list of `Suspect`, the worst first.

    As a table it has the input's columns, and then `likely` and `doubt`.

    Attributes:
        examples: all the rows that were scored, listed or not.
        disputed: how many of them have a likelier label than their own.
        lookalikes: the pairs of classes that look like one thing, the closest first.
    """

    def __init__(self, source: Source) -> None:
        self.examples = self.disputed = 0
        self.lookalikes: list[Lookalikes] = []
        self._header, label = source.header, source.description.label
        # A folder or a list has its labels apart from its rows.
        self._label = [] if label in self._header else [label or "label"]

    def _lines(self) -> Lines:
        lines = ([*cells, *[label] * len(self._label), *found] for _, cells, label, *found in self)
        return header_of(self._header, [*self._label, "likely", "doubt"]), lines


def audit(start: State, source: Source, n: int) -> Audit:
    """Teach `start` the rows that it lacks, and score each row as if it alone had been left out."""
    data = Encoded(source)
    state = apply(start, Teach(Lesson(start, data.as_source())))
    names, result = state.class_names, Audit(source)
    if len(names) < 2 and not state.multi_label:
        raise PerdureError(f"{source.name} has only one class, so no other label can be likelier.")
    taken: Counter[tuple[str, str]] = Counter()
    worst: Shortlist[tuple[int, Sequence[str], RowLabel, Prediction]] = Shortlist(n)
    for batch in data.without((), state):
        labels = batch.labels(state)
        scores = state.left_out(batch.features, labels, _with_copies(state, batch, labels))
        truth = marked(labels, names)
        likely: list[Prediction]
        if state.multi_label:
            doubt = np.where(truth, 1 - scores, scores).max(1)
            likely = [[names[output] for output in np.flatnonzero(row)] for row in scores > 0.5]
        else:
            likely = [names[output] for output in scores.argmax(1).tolist()]
            own, scores[truth] = scores[truth], -np.inf
            doubt = (1 + scores.max(1) - own) / 2
            taken.update((label, other) for (label,), other in zip(labels, likely, strict=True))
        result.disputed += int((doubt > 0.5).sum())
        worst.add(-doubt, partial(_kept, batch, likely))
    result.extend(Suspect(*row, min(max(-key, 0.0), 1.0)) for key, row in worst.best())
    result.examples, result.lookalikes = worst.seen, _lookalikes(taken)
    return result


def _with_copies(state: State, batch: RowBatch, labels: list[Names]) -> np.ndarray | None:
    """The weight of each row and its copies, which go together or would vouch for each other."""
    if not state.description.identifies_rows:
        return batch.rows.weights
    found, weights = state.record.find(batch.keys), defaultdict[tuple[int, Names], float](float)
    for key, label, weight in zip(found.key.tolist(), found.label, found.weight, strict=True):
        weights[key, state.record.labels[label].now] += max(weight, 0)
    return np.array([weights[row] for row in zip(batch.keys.tolist(), labels, strict=True)])


def _kept(
    batch: RowBatch, likely: list[Prediction], row: int
) -> tuple[int, Sequence[str], RowLabel, Prediction]:
    return int(batch.indices[row]), batch.cells[row], (batch.rows.labels or ())[row], likely[row]


def _lookalikes(taken: Counter[tuple[str, str]]) -> list[Lookalikes]:
    """From how often each class's rows were taken for each class.

    The overlap is the share of one's rows that go to the other, plus the reverse. That is 1 for
    one thing under two names, whatever their sizes.
    """
    rows: Counter[str] = Counter()
    for (label, _), count in taken.items():
        rows[label] += count
    found = []
    for a, b in {(min(pair), max(pair)) for pair in taken if pair[0] != pair[1]}:
        if min(rows[a], rows[b]) >= LOOKALIKE_ROWS:
            overlap = taken[a, b] / rows[a] + taken[b, a] / rows[b]
            if overlap >= LOOKALIKE_OVERLAP:
                found.append(Lookalikes(a, b, min(overlap, 1.0)))
    return sorted(found, key=lambda pair: (-pair.overlap, pair))
