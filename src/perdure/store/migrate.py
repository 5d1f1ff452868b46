"""Everything that knows an earlier format: model files 1 and 2, and the first journal.

Those kept a digest of each lesson, and a hash only of the rows that were labelled on the page. A
learner reads its own earlier tensors.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Literal

import msgspec
import numpy as np

from perdure.core.changes import Change, Drop, Part, Recognise, Rename, Teach, apply
from perdure.core.record import ROUNDING, Entries, Names, Record, names_of, row_keys
from perdure.core.state import Count, HistoryEntry, OldLesson, State, as_count
from perdure.data.labels import label_text
from perdure.data.rows import RowLabel, Source
from perdure.errors import PerdureError

_DIGEST_BYTES = 16
_PAGE = "the page"
_STEPS = "_steps"
"""A topic of notes that only the first journal reads. Its underscore keeps it from being saved."""


class _Lesson(msgspec.Struct):
    name: str
    examples: Count
    classes: int
    time: str
    digest: str
    renamed: dict[str, str] = {}


class _Step(msgspec.Struct):
    """Items that the page skipped, or taught as `labels`."""

    items: tuple[str, ...]
    labels: tuple[str, ...] | None = None


class _Labelling(msgspec.Struct):
    steps: tuple[_Step, ...] = ()
    receipts: tuple[str, ...] = ()


class _Header(msgspec.Struct):
    """The fields that have no namesake today. Unlisted lessons have only their digests."""

    lessons: tuple[_Lesson, ...] = ()
    subtractions: tuple[_Lesson, ...] = ()
    older_lessons: str = ""
    older_subtractions: str = ""
    labelling: _Labelling = msgspec.field(default_factory=_Labelling)


def upgraded_header(
    stored: dict[str, Any], tensor: Callable[[str], np.ndarray]
) -> tuple[dict[str, Any], tuple[HistoryEntry, ...], Entries]:
    """Today's header, the history and the record's entries, for a file of format 1 or 2."""
    if "counts" not in stored:  # Format 1 kept them in the learner alone.
        counts = tensor("counts").tolist()
        stored |= {"counts": counts, "examples": sum(counts)}
    old = msgspec.convert(stored, _Header)
    listed = [("learn", one) for one in old.lessons] + [("undo", one) for one in old.subtractions]
    listed.sort(key=lambda pair: pair[1].time)
    start = listed[0][1].time if listed else "1970-01-01T00:00:00+00:00"
    unlisted = [
        (kind, _Lesson("an early lesson", 0, 0, start, digest))
        for kind, digests in (("learn", old.older_lessons), ("undo", old.older_subtractions))
        for digest in digests.split()
    ]
    history, lessons = [], []
    for at, (kind, one) in enumerate(unlisted + listed):
        name = one.name.encode(errors="backslashreplace").decode()
        history.append(HistoryEntry(kind, name, one.time, "", at + 1, one.examples, one.classes))
        lessons.append(OldLesson(one.digest, at, one.examples, one.renamed, kind == "undo"))

    # The page's latest steps are its latest lessons.
    places = [at for at, one in enumerate(history) if (one.kind, one.name) == ("learn", _PAGE)]
    steps = [step for step in old.labelling.steps if step.labels is not None]
    places = ([0] * len(steps) + places)[len(places) :]
    held = Counter(name for step in steps for name in (step.labels or ()) * len(step.items))
    had = dict(zip(map(label_text, stored["labels"]), stored["counts"], strict=True))
    table: dict[Names, int] = {}
    parts = []
    for step, place in zip(steps, places, strict=True):
        names = names_of(step.labels or ())
        if all(held[name] <= had.get(name, 0) for name in names):  # Or some were undone by force.
            label = table.setdefault(names, len(table) + 1)
            parts.append(Entries.of(_keys(step.items), 1, label, 0, place))
    skipped = [item for step in old.labelling.steps if step.labels is None for item in step.items]
    renamed = {was: now for one in old.lessons for was, now in one.renamed.items()}
    today = {
        "input": stored["input"] | {"verbatim": True},
        "aliases": {was: now for was, now in renamed.items() if now in had and was not in had},
        "row_labels": [*Record().labels, *((names, names) for names in table)],
        "old_lessons": msgspec.to_builtins(lessons),
        "notes": {
            "receipts": dict(receipt.split(":") for receipt in old.labelling.receipts),
            "skipped": _skips(skipped, True),
            _STEPS: {str(at): _items(step) for at, step in enumerate(old.labelling.steps)},
        },
    }
    return stored | today, tuple(history), Entries().joined(*parts)


def _keys(items: Iterable[str]) -> np.ndarray:
    """An item's id on the page was the hash of which a row's key is the start."""
    return np.array([int(item[:16], 16) for item in items], np.uint64)


def _skips(items: Iterable[str], value: bool | None) -> dict[str, bool | None]:
    return {item[:16]: value for item in items}


def _items(step: _Step) -> list[str]:
    """What a journal's entry needs that takes the step back, and does not name its items."""
    return list(step.items) if step.labels is None else []


# A lesson's digest


def _hashes(
    labels: Iterable[Names], contents: Iterable[bytes], weights: Iterable[float]
) -> list[int]:
    """Each row's part of its lesson's digest, which is their sum."""
    hashes = []
    for names, content, weight in zip(labels, contents, map(as_count, weights), strict=True):
        times, mark = (weight, "") if isinstance(weight, int) else (1, f"\2{weight!r}")
        row = ("\1".join(names) + mark).encode() + b"\0" + content
        digest = hashlib.blake2b(row, digest_size=_DIGEST_BYTES).digest()
        hashes.append(times * int.from_bytes(digest))
    return hashes


def _digest(total: int) -> str:
    return (total % (1 << 8 * _DIGEST_BYTES)).to_bytes(_DIGEST_BYTES).hex()


class Shown:
    """Labelled data, as an earlier release would have summed it up."""

    def __init__(self, state: State, source: Source) -> None:
        self._state, self._labels, hashes = state, list[Names](), [0]
        keys, weights = [Entries().key], [Entries().weight]
        for read in source.rows() if source.labelled else ():
            rows = read.take(read.usable & [one is not None for one in read.labels or ()])
            labels = [names_of(label) for label in rows.labels or ()]
            keys.append(row_keys(source, rows))
            weights.append(np.ones(len(rows)) if rows.weights is None else rows.weights)
            if source.description.kind == "text" and rows.block is None:
                contents = [json.dumps(sorted(map(str.strip, x))).encode() for x in rows.cells]
            else:
                contents = source.identities(replace(rows, ids=None))
            hashes += _hashes(labels, contents, weights[-1].tolist())
            self._labels += labels
        self._keys, self._weights = np.concatenate(keys), np.concatenate(weights)
        self._sums = list(accumulate(hashes))

    def recognised(self) -> Iterator[Change]:
        """What puts on record each old lesson that the data starts with, one after another."""
        state, starts = self._state, [0]
        for start in starts:
            for lesson, stop in self._lessons_from(start, state):
                given = self._labels[start:stop]
                labels = [names_of(lesson.renamed.get(x, x) for x in one) for one in given]
                change = Recognise(
                    lesson, self._keys[start:stop], labels, self._weights[start:stop]
                )
                if _fits(after := apply(state, change, as_released=True)):
                    state = after
                    starts.append(stop)
                    yield change

    def _lessons_from(self, start: int, state: State) -> list[tuple[OldLesson, int]]:
        """The old lessons whose rows begin at the row `start`, each with the row after its last."""
        totals = self._weights[start:].cumsum()
        taught = [one for one in state.old_lessons if not one.was_undone]
        sizes = {int(totals.searchsorted(x.examples * (1 - ROUNDING))) + 1 for x in taught}
        stops = {start + min(size, len(totals)) for size in (*sizes, len(totals))} - {start}
        digests = {_digest(self._sums[stop] - self._sums[start]): stop for stop in stops}
        return [(one, digests[one.digest]) for one in taught if one.digest in digests]

    def subtraction(self, is_vouched_for: bool) -> OldLesson | None:
        """What notes that these rows were undone, so that they never go again on a user's word."""
        digest = _digest(self._sums[-1])
        earlier = [x for x in self._state.old_lessons if x.was_undone and x.digest == digest]
        if earlier and is_vouched_for:
            event = self._state.history[earlier[0].lesson]
            raise PerdureError(
                f"These rows were already subtracted ({event.name}, {event.time}), and "
                "subtracting them twice would spoil the model."
            )
        if earlier or not self._labels:
            return None
        return OldLesson(digest, len(self._state.history), was_undone=True)


def _fits(state: State) -> bool:
    """Whether each class has the examples that the record says, in spite of any forced undo."""
    entries, held = state.record.entries, Counter[str]()
    weights = np.bincount(entries.label, entries.weight.clip(0), len(state.record.labels))
    for labels, weight in zip(state.record.labels, weights, strict=True):
        held.update(dict.fromkeys(labels.now, weight))
    return all(n <= state.counts.get(name, 0) * (1 + ROUNDING) for name, n in held.items())


# The first journal


class _Rows(msgspec.Struct):
    dtype: Literal["<f4", "<f8"]
    features: bytes
    labels: list[RowLabel]
    contents: list[bytes] | None = None
    weights: list[float] | None = None


class _Entry(msgspec.Struct):
    type: Literal["learn", "undo", "skip", "rename", "drop", "measure"]
    receipt: str | None = None
    name: str = ""
    time: str = ""
    lesson: list[_Rows] = []
    step: _Step | None = None
    of_step: bool = False
    old: str = ""
    new: str = ""
    pool: bool = False
    label: str = ""


def replayed_first_journal(
    line: bytes, state: State, earlier: Mapping[str, Mapping[str, Any]]
) -> tuple[State, dict[str, dict[str, Any]]]:
    """The state after one line of the first journal, and what it changes in the `earlier` notes."""
    entry, steps = msgspec.json.decode(line, type=_Entry), earlier.get(_STEPS, {})
    notes: dict[str, dict[str, Any]] = {}
    if entry.receipt:
        notes["receipts"] = dict([entry.receipt.split(":")])
    if entry.step:
        items = _items(entry.step)
        notes |= {_STEPS: {str(len(steps)): items}, "skipped": _skips(items, True)}
    if entry.of_step:
        last = str(len(steps) - 1)
        notes |= {_STEPS: {last: None}, "skipped": _skips(steps[last], None)}
    time = state.history[-1].time if state.history else entry.time
    if entry.type == "rename":
        event = HistoryEntry("rename", f"{entry.old!r} to {entry.new!r}", time)
        return apply(state, Rename(entry.old, entry.new, entry.pool, event=event), True), notes
    if entry.type == "drop":
        event = HistoryEntry("drop", repr(entry.label), time)
        return apply(state, Drop(entry.label, event=event), True), notes
    return (_taught(entry, state) if entry.lesson else state), notes


def _taught(entry: _Entry, state: State) -> State:
    parts, total = list[Part](), 0
    for rows in entry.lesson:
        shape = len(rows.labels), state.description.n_features
        features = np.frombuffer(rows.features, rows.dtype).reshape(shape)
        weights, labels = rows.weights or [1.0] * shape[0], list(map(names_of, rows.labels))
        contents = rows.contents or [row.tobytes() for row in features.astype(float)]
        total += sum(_hashes(labels, contents, weights))
        # The page's items come first, and have their ids as contents. A class's name may follow.
        is_page = (entry.step or entry.of_step) and not parts
        keys = _keys(one.decode() for one in contents) if is_page else None
        parts.append(Part(features, np.array(weights), keys, labels))
    examples = as_count(sum(float(part.weights.sum()) for part in parts))
    lesson = OldLesson(_digest(total), len(state.history), examples, {}, entry.type == "undo")
    if lesson.was_undone:
        lessons, renamed = list(state.old_lessons), {}
        if same := [x for x in lessons if x.digest == lesson.digest and not x.was_undone]:
            renamed = same[-1].renamed
            lessons.remove(same[-1])
        state, parts = replace(state, old_lessons=tuple(lessons)), _undone(parts, renamed)
    event = HistoryEntry(entry.type, entry.name, entry.time)
    return apply(state, Teach(parts, old_lesson=lesson, event=event), as_released=True)


def _undone(parts: Sequence[Part], renamed: dict[str, str]) -> list[Part]:
    were = [[names_of(renamed.get(x, x) for x in one) for one in p.labels or ()] for p in parts]
    return [Part(p.features, p.weights, p.keys, None, x) for p, x in zip(parts, were, strict=True)]
