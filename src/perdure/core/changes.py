"""Changes to a model as values, which a journal can hold.

They carry features, so making one again needs no encoder. The service and every reader of its
journal make them through the same `made`, and so arrive at the same model.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal, Self

import msgspec
import numpy as np

from perdure.core.history import History, RowLabel
from perdure.core.labelling import Step
from perdure.core.rows import Rows
from perdure.core.state import State

RECEIPTS_KEPT = 10_000
ACCURACIES_KEPT = 500


class StoredRows(msgspec.Struct, frozen=True, omit_defaults=True):
    """`Rows`, with the features as little-endian bytes."""

    dtype: Literal["<f4", "<f8"]
    features: bytes
    labels: list[RowLabel]
    contents: list[bytes] | None = None
    weights: list[float] | None = None

    @classmethod
    def of(cls, rows: Rows) -> Self:
        dtype: Literal["<f4", "<f8"] = "<f4" if rows.features.dtype == np.float32 else "<f8"
        return cls(
            dtype,
            rows.features.astype(dtype).tobytes(),
            list(rows.labels),
            None if rows.contents is None else list(rows.contents),
            None if rows.weights is None else rows.weights.tolist(),
        )

    def rows(self, n_features: int) -> Rows:
        features = np.frombuffer(self.features, self.dtype).reshape(len(self.labels), n_features)
        weights = None if self.weights is None else np.array(self.weights)
        return Rows(features, self.labels, self.contents, weights)


class Change(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag=str.lower):
    """`receipt` is for `Labelling.receipts`, if the request that asked for it had a key."""

    receipt: str | None = None

    def made(self, before: State) -> State:
        after = self._made(before)
        receipts = after.labelling.receipts
        if self.receipt:
            receipts = (*receipts, self.receipt)[-RECEIPTS_KEPT:]
        return _noting(after, receipts=receipts, in_journal=before.labelling.in_journal + 1)

    def _made(self, before: State) -> State:
        raise NotImplementedError

    def encoded(self) -> bytes:
        return msgspec.json.encode(self)


class Learn(Change, frozen=True):
    """A lesson, and the step on the page that gave it."""

    name: str
    time: str
    lesson: list[StoredRows]
    step: Step | None = None

    @classmethod
    def of(cls, name: str, lesson: Sequence[Rows], step: Step | None = None) -> Self:
        return cls(name, _now(), [StoredRows.of(rows) for rows in lesson], step)

    def _made(self, before: State) -> State:
        after, _ = before.taught(_rows(self.lesson, before), self.name)
        after = replace(after, history=_ending_at(after.history, self.time))
        return _noting(after, steps=(*after.labelling.steps, self.step)) if self.step else after


class Undo(Change, frozen=True):
    """A lesson is subtracted. With `of_step` it is that of the page's last step."""

    name: str
    time: str
    lesson: list[StoredRows]
    force: bool = False
    of_step: bool = False

    @classmethod
    def of(cls, name: str, lesson: Sequence[Rows], force: bool, of_step: bool = False) -> Self:
        return cls(name, _now(), [StoredRows.of(rows) for rows in lesson], force, of_step)

    def _made(self, before: State) -> State:
        after = before
        if self.lesson:  # A skip taught nothing.
            after, _ = before.untaught(_rows(self.lesson, before), self.name, self.force)
            after = replace(after, subtractions=_ending_at(after.subtractions, self.time))
        return _noting(after, steps=after.labelling.steps[:-1]) if self.of_step else after


class Skip(Change, frozen=True):
    step: Step

    def _made(self, before: State) -> State:
        return _noting(before, steps=(*before.labelling.steps, self.step))


class Rename(Change, frozen=True):
    old: str
    new: str
    pool: bool = False

    def _made(self, before: State) -> State:
        return before.renamed(self.old, self.new, self.pool)


class Drop(Change, frozen=True):
    label: str

    def _made(self, before: State) -> State:
        return before.without_class(self.label)


class Measure(Change, frozen=True):
    """A point on the curve of held-out accuracy. It replaces those of as many examples or more."""

    held_out: str
    examples: int
    accuracy: float

    def _made(self, before: State) -> State:
        known = before.labelling.accuracy if before.labelling.held_out == self.held_out else ()
        points = [point for point in known if point[0] < self.examples]
        points = points[:: 1 + (len(points) >= ACCURACIES_KEPT)]
        accuracy = (*points, (self.examples, self.accuracy))
        return _noting(before, held_out=self.held_out, accuracy=accuracy)


_DECODER = msgspec.json.Decoder(Learn | Undo | Skip | Rename | Drop | Measure)


def decoded(entry: bytes) -> Change:
    change: Change = _DECODER.decode(entry)
    return change


def folded(state: State) -> State:
    """`state` as it is once a model file holds all of it."""
    return _noting(state, in_journal=0)


def _noting(state: State, **labelling: Any) -> State:
    return replace(state, labelling=replace(state.labelling, **labelling))


def _rows(lesson: Sequence[StoredRows], state: State) -> list[Rows]:
    return [part.rows(state.description.n_features) for part in lesson]


def _ending_at(history: History, time: str) -> History:
    """The latest lesson has the time of its request, and not that of reading the journal."""
    *earlier, latest = history.lessons
    return replace(history, lessons=(*earlier, replace(latest, time=time)))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
