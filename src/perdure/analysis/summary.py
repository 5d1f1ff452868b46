"""What a model holds: its `info`, what rows were taught as, and what is left of erased ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from perdure.analysis.answers import Lines, Sheet, header_of
from perdure.analysis.batches import with_whole_paths
from perdure.core.calibration import calibration_facts
from perdure.core.record import Entries, row_keys
from perdure.core.state import HistoryEntry, State, quoted
from perdure.data.rows import Source
from perdure_runtime.cells import column_key

LESSONS_LISTED = 1_000


def summary(state: State) -> dict[str, Any]:
    counts, learner = state.counts, state.learner
    lessons = [event for event in state.history if event.kind == "learn"]
    subtractions = [event for event in state.history if event.kind in ("undo", "erase")]
    return {
        "version": state.version,
        "settings": state.settings.stored() | learner.chosen() | {"seed": state.seed},
        "input": state.description.to_json(),
        "examples": state.examples,
        "unknown_examples": state.unknown_examples,
        "pool": state.pool,
        "classes": {name: counts[name] for name in state.class_names},
        "dropped": {name: counts[name] for name in sorted(state.dropped)},
        "old_names": dict(state.aliases),
        "descriptions": {name: text for name, text in state.descriptions.items() if text},
        "total_lessons": len(lessons),
        "lessons": _listed(lessons),
        "total_subtractions": len(subtractions),
        "subtractions": _listed(subtractions),
        "calibration": calibration_facts(state),
        "state_bytes": state.stored_bytes or (learner.state_bytes() if state.labels else 0),
        "stored_examples": learner.stored_examples(),
        "retains": " ".join(_retained(state)),
    }


def _listed(events: Sequence[HistoryEntry]) -> list[dict[str, Any]]:
    shown = ("name", "examples", "classes", "time")
    return [
        {key: getattr(event, key) for key in shown} | {"source": event.origin}
        for event in events[-LESSONS_LISTED:]
    ]


def _retained(state: State) -> list[str]:
    said = state.learner.retained()
    if single := [name for name, count in state.counts.items() if count == 1]:
        said.append(
            f"A class of one example can give that example's features away: {quoted(single)}."
        )
    if state.dropped:
        said.append("All that the dropped classes taught.")
    if any(event.by_model for event in state.history):
        said.append("Each row's hash and label among a teacher's replies, as in MODEL.teacher.")
    if not state.history:  # A bundle has neither a record nor a history.
        return [*said, "The class names and counts."]
    return [
        *said,
        "A hash and the label of each taught row, so whoever has a row can look its label up.",
        "The class names and counts, and the name, time and source of each change.",
    ]


class TaughtRow(NamedTuple):
    """What one row was taught as. All but `cells` is None for a row that the model does not know.

    Attributes:
        cells: the row as it was read.
        label: its class, or a multi-label model's list of labels.
        time, source: those of the lesson that gave it this label.
        by: `person`, or `model` if a language model gave the label.
        replaced: the label that it had before, if it was corrected.
    """

    cells: Sequence[str]
    label: str | list[str] | None = None
    time: str | None = None
    source: str | None = None
    by: str | None = None
    replaced: str | list[str] | None = None


@dataclass(frozen=True)
class TaughtRows(Sheet):
    """Iterates over a `TaughtRow` for each row, reading the data as it goes.

    As a table it has the input's columns, and then `label`, `time`, `source`, `by` and `replaced`.
    """

    _state: State
    _rows: Source
    _source: str | None = None
    _since: datetime | None = None
    _until: datetime | None = None

    def __iter__(self) -> Iterator[TaughtRow]:
        state, taken = self._state, dict[int, float]()
        wants_all = not (self._source or self._since or self._until)
        for rows in self._rows.rows():
            keys = row_keys(self._rows, rows)
            found = state.record.find(keys[rows.usable])
            firsts, stops = (found.key.searchsorted(keys, side) for side in ("left", "right"))
            shown = with_whole_paths(self._rows, rows)
            for cells, first, stop in zip(shown, firsts, stops, strict=True):
                if first == stop:
                    if wants_all:
                        yield TaughtRow(cells)
                    continue
                at = first
                if stop - first > 1 or not wants_all:  # Repeats share their entries out in turn.
                    key, weights = int(found.key[first]), abs(found.weight[first:stop])
                    taken[key] = taken.get(key, 0) + 1
                    at = min(first + weights.cumsum().searchsorted(taken[key]), stop - 1)
                    # Picked rows are undone and taught again, which a dump's repeats would spoil.
                    is_spare = state.description.identifies_rows or taken[key] - 1 >= weights.sum()
                    if not wants_all and is_spare and taken[key] > stop - first:
                        continue
                if self._is_wanted(event := state.history[found.lesson[at]]):
                    yield self._row(cells, found, at, event)

    def _is_wanted(self, event: HistoryEntry) -> bool:
        if self._since or self._until:
            time = datetime.fromisoformat(event.time)
            if not (self._since or time) <= time <= (self._until or time):
                return False
        return self._source in (None, event.origin)

    def _row(self, cells: Sequence[str], found: Entries, at: int, event: HistoryEntry) -> TaughtRow:
        def label(place: int) -> str | list[str] | None:
            names = self._state.record.labels[place].now
            return None if not place else list(names) if self._state.multi_label else names[0]

        by = "model" if event.by_model else "person"
        now, before = label(found.label[at]), label(found.replaced[at])
        return TaughtRow(cells, now, event.time, event.origin, by, before)

    def _lines(self) -> Lines:
        # `learn` is to take the edited sheet's `label`, and not the column that it remembers.
        remembered = column_key(self._state.description.label or "label")
        header = [f"input_{x}" if column_key(x) == remembered else x for x in self._rows.header]
        lines = ([*cells, *("[]" if x == [] else x for x in values)] for cells, *values in self)
        return header_of(header, TaughtRow._fields[1:]), lines


@dataclass(frozen=True)
class Erasure:
    """The outcome of `Model.erase`.

    Attributes:
        counts: the examples of each label that were subtracted. It is empty if an earlier undo
            had subtracted them already.
        cached: the entries that were wiped from the feature cache.
        remains: sentences on what is still there.
    """

    counts: dict[str, float]
    cached: int
    remains: list[str]


def remains(state: State) -> list[str]:
    said = [
        "In the model: rounding errors in its sums, and the name, time, source and size of "
        "the lessons and of this erasure."
    ]
    if len(state.description.encoders) < len(state.description.inputs or [None]):
        said.append("Any column scales that its first lesson set, if the rows were part of that.")
    if state.pool:
        said.append("The sums of its pool, if that had the rows. A new pool replaces them.")
    if state.calibration.rows:
        said.append("Its calibration, which was fitted while it held the rows.")
    if any(event.by_model for event in state.history):
        said.append("Each row's hash and label among a teacher's replies, as in MODEL.teacher.")
    return [
        *said,
        "Outside it: the data itself; any copy, backup, export, bundle or merge of the model; "
        "a journal that was set aside; saved features; the caches of other users and machines; "
        "and what the disk keeps of deleted files.",
    ]
