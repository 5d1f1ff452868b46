"""From data to a change: what a model's record makes of the rows that it is shown.

Only the rows that differ from the record are encoded. docs/concepts/record.md has the rules.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count
from typing import NamedTuple

import numpy as np

from perdure.core.changes import Part
from perdure.core.record import ROUNDING, Entries, Names, names_of, row_keys
from perdure.core.state import State, quoted
from perdure.data.rows import Rows, Source
from perdure.errors import PerdureError, listed

_ROWS_KEPT = 20_000
"""Up to so many rows stay in memory for a second pass. More are read again."""

Weights = dict[Names, float]


class UsableRow(NamedTuple):
    """A usable row. `number` counts those, and `position` is what a message calls it."""

    number: int
    position: int
    key: int
    label: Names | None
    weight: float


class Step(NamedTuple):
    """Some of a row's weight goes from what it `was` to `label`. None is outside the model."""

    row: UsableRow
    weight: float
    label: Names | None
    was: Names | None


class Sheet:
    """The usable rows of a source, with their keys. Some can be held back, and encoded later."""

    def __init__(self, source: Source, state: State) -> None:
        self.source, self._spellings = source, state.spellings
        self.held: dict[int, list[UsableRow]] = defaultdict(list)
        self._kept: list[tuple[int, Rows]] | None = []
        self._size = 0

    def __iter__(self) -> Iterator[tuple[int, Rows, np.ndarray]]:
        """Each run of rows, after the number of its first, and their keys."""
        for first, rows in self._numbered():
            yield first, rows, row_keys(self.source, rows)

    def _numbered(self) -> Iterator[tuple[int, Rows]]:
        first = 0
        for read in self.source.rows():
            if len(rows := read.take(read.usable)):
                yield first, rows
                first += len(rows)

    def labels(self, rows: Rows) -> list[Names | None]:
        """Each row's classes, by their present names."""
        given = rows.labels or [None] * len(rows)
        named = {one: names_of(one) for one in {*given} if one is not None}
        meant = {one: names_of(self._spellings.get(x, x) for x in named[one]) for one in named}
        return [meant.get(one) for one in given]

    def hold(self, first: int, rows: Rows, keys: np.ndarray, which: np.ndarray) -> None:
        if not which.any():
            return
        columns = (rows.positions.tolist(), keys.tolist(), self.labels(rows), _weights(rows))
        for row in compress(map(UsableRow, count(first), *columns), which):
            self.held[row.key].append(row)
        self._size += len(rows)
        if self._kept is not None:
            self._kept = [*self._kept, (first, rows)] if self._size <= _ROWS_KEPT else None

    def hold_all(self) -> None:
        for first, rows, keys in self:
            self.hold(first, rows, keys, np.ones(len(rows), bool))

    @property
    def keys(self) -> np.ndarray:
        """Of the rows that are held back."""
        return np.array([*self.held], np.uint64)

    def features(self, wanted: Sequence[UsableRow]) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of `wanted`, which are in the order of the data, and their features."""
        if not wanted:
            return
        numbers, done = np.array([row.number for row in wanted]), 0
        for first, rows in self._numbered() if self._kept is None else self._kept:
            stop = int(numbers.searchsorted(first + len(rows)))
            if stop == done:
                continue
            picked, expected = rows.take(numbers[done:stop] - first), wanted[done:stop]
            is_reread = self._kept is None
            if is_reread and row_keys(self.source, picked).tolist() != [x.key for x in expected]:
                break
            yield slice(done, stop), self.source.featurise(picked)
            done = stop
            if done == len(wanted):
                return
        raise PerdureError(f"{self.source.name} changed while it was being read.")

    def parts(self, steps: Iterable[Step], recorded: bool = True) -> Iterator[Part]:
        ordered = sorted(steps, key=lambda step: step.row.number)
        for run, features in self.features([step.row for step in ordered]):
            kinds = defaultdict(list)
            for at, step in enumerate(ordered[run]):
                kinds[step.label is None, step.was is None].append(at)
            for _, places in sorted(kinds.items()):  # What is added comes before what is undone.
                alike = (ordered[run.start + at] for at in places)
                rows, weights, labels, were = zip(*alike, strict=True)
                yield Part(
                    features[places],
                    np.array(weights, float),
                    np.array([row.key for row in rows], np.uint64) if recorded else None,
                    None if labels[0] is None else list(labels),
                    None if were[0] is None else list(were),
                )

    def naming(self, rows: Sequence[UsableRow]) -> str:
        """Words for some rows, as in "2 rows of a.csv (row 7, row 9)"."""
        places = [f"{self.source.unit} {row.position}" for row in sorted(rows)]
        return f"{len(rows):,} row{'s' * (len(rows) != 1)} of {self.source.name} ({listed(places)})"


class Lesson:
    """The parts of a `Teach` that makes a model hold `source`. It can be iterated once.

    Args:
        adds_up: whether a row that is known under the same label counts once more.
        by_model: whether a language model gave the labels. They then never replace a person's.
        anonymous: whether to take even texts and pictures for rows that may look alike.

    Attributes:
        new, known, relabelled: how many rows were which, once the parts have been taken.
        repeated: how many of the new rows look like taught ones, and add up.
    """

    def __init__(
        self,
        state: State,
        source: Source,
        adds_up: bool = False,
        by_model: bool = False,
        anonymous: bool = False,
    ) -> None:
        self._state, self._sheet = state, Sheet(source, state)
        self._adds_up, self._by_model = adds_up, by_model
        self._has_identity = state.description.identifies_rows and not anonymous
        self.new = self.known = self.relabelled = self.repeated = 0

    def __iter__(self) -> Iterator[Part]:
        yield from self._new_rows()
        if not (self.new or self._sheet.held):
            raise PerdureError("The lesson has no row to learn: every weight is zero.")
        if self._sheet.held:
            yield from self._held_rows()

    def _new_rows(self) -> Iterator[Part]:
        """Those that the record lacks are taught as they are read. The others are held back."""
        sheet = self._sheet
        for first, rows, keys in sheet:
            is_known = self._state.record.holds(keys)
            if self._adds_up and not self._has_identity:
                self.repeated += int(is_known.sum())
                is_known[:] = False
            sheet.hold(first, rows, keys, is_known)
            if len(new := rows.take(~is_known)):
                self.new += len(new)
                labels = [names or () for names in sheet.labels(new)]
                features = sheet.source.featurise(new)
                yield Part(features, np.array(_weights(new)), keys[~is_known], labels)

    def _held_rows(self) -> Iterator[Part]:
        state, sheet = self._state, self._sheet
        found, grown = state.record.find(sheet.keys), set[int]()
        found = found.take(found.weight > 0)
        if not self._has_identity:
            grown = _grown_lessons(state, found, sheet.held)
            found = found.take(np.isin(found.lesson, [*grown]))
        taught = _weights_by_key(state, found)
        pairs = zip(found.key.tolist(), found.lesson.tolist(), strict=True)
        from_people = {key for key, lesson in pairs if not state.history[lesson].by_model}
        steps, unchanged = list[Step](), list[Step]()
        for key, rows in sheet.held.items():
            if self._by_model and key in from_people:
                self.known += len(rows)
                continue
            if self._adds_up and taught[key].keys() == {row.label for row in rows}:
                taught[key].clear()
            is_confirmed = not self._by_model and key not in from_people
            for step in self._replacing(rows, taught[key]):
                # A person who confirms a model's label makes it their own.
                is_needed = step.label != step.was or is_confirmed
                (steps if is_needed else unchanged).append(step)
        if not state.learner.keeps_sums and (self.new or steps):
            steps += unchanged  # A network that saw only the new rows would forget the others.
        yield from sheet.parts(steps)
        yield Part(np.zeros((0, 0)), np.zeros(0), extends=tuple(grown))

    def _replacing(self, rows: Sequence[UsableRow], taught: Weights) -> Iterator[Step]:
        """From the weight that one key was `taught` with under each label, to that of its rows."""
        same = [_taken(taught, row.label or (), row.weight) for row in rows]
        for row, kept in zip(rows, same, strict=True):
            if kept:
                yield Step(row, kept, row.label, row.label)
            rest, is_moved = row.weight - kept, False
            while taught and rest > ROUNDING * row.weight:
                was = next(iter(taught))
                moved = _taken(taught, was, rest)
                yield Step(row, moved, row.label, was)
                rest, is_moved = rest - moved, True
            if rest > ROUNDING * row.weight:
                yield Step(row, rest, row.label, None)
            if is_moved:
                self.relabelled += 1
            elif kept:
                self.known += 1
            else:
                self.new += 1
                self.repeated += 1
        for was, weight in taught.items():
            yield Step(rows[0], weight, None, was)


def _grown_lessons(state: State, found: Entries, held: Mapping[int, list[UsableRow]]) -> set[int]:
    """The earlier lessons all of whose rows are `held`, where rows have no identity.

    Some may have been corrected, as long as most have their old label. Among rows that look alike
    a correction is believed only if there are as many of them as before.
    """
    entries = state.record.entries
    sizes = np.bincount(entries.lesson, entries.weight.clip(0), len(state.history))
    shared = np.bincount(found.lesson, found.weight, len(state.history))
    free: dict[int, Weights] = {key: defaultdict(float) for key in held}
    for row in chain.from_iterable(held.values()):
        free[row.key][row.label or ()] += row.weight
    correctable = {
        key
        for key, weights in _weights_by_key(state, found).items()
        if len(held[key]) == len(weights) == 1
        or math.isclose(sum(weights.values()), sum(free[key].values()))
    }
    grown = set[int]()
    for lesson in np.flatnonzero((shared > 0) & (shared >= sizes * (1 - ROUNDING))).tolist():
        taught = _weights_by_key(state, found.take(found.lesson == lesson))
        left, corrected = {key: dict(free[key]) for key in taught}, 0.0
        for key, weights in taught.items():
            for names, weight in weights.items():
                lacking = weight - _taken(left[key], names, weight)
                if lacking > ROUNDING * weight:
                    corrected += lacking if key in correctable else math.inf
        earlier = [one for one in state.history[lesson].extends if sizes[one]]
        if grown.issuperset(earlier) and corrected < sizes[[lesson, *earlier]].sum() / 2:
            free |= left
            grown.add(lesson)
    return grown


class Undoing(NamedTuple):
    """The parts of a `Teach` that takes rows out, and words on those that it leaves in.

    `is_vouched_for` says that some rows go on the user's word, since the record lacks them.
    """

    parts: Iterator[Part]
    notice: str | None
    is_vouched_for: bool


def undoing(
    state: State, source: Source, force: bool = False, erase: bool = False, anonymous: bool = False
) -> Undoing:
    """Take out the rows of `source`. One without a label goes whatever it was taught as.

    Args:
        force: whether to take out rows that have another label now, and to trust that rows which
            the record lacks were taught before the model had one.
        erase: the same for other labels, and rows that an earlier undo took are no mistake.
        anonymous: as for `Lesson`.
    """
    if not state.learner.keeps_sums:
        state.learner.subtract([])  # It refuses, in its own words.
    sheet = Sheet(source, state)
    sheet.hold_all()
    has_identity = state.description.identifies_rows and not anonymous
    steps, unknown, corrected = _matched(state, sheet, has_identity, force or erase, erase)
    if erase and _are_gone(state, unknown, bool(steps)):
        unknown = []
    is_vouched = force and state.unknown_examples and all(x.label is not None for x in unknown)
    if unknown and not is_vouched:
        raise _never_taught(state, sheet, unknown)
    notice = None
    if corrected:
        labels = state.taught_as(np.array([row.key for row in corrected], np.uint64))
        now = quoted(["|".join(names_of(label or ())) for label in labels])
        notice = f"{sheet.naming(corrected)} had been given another label since ({now})"
        if not (steps or unknown):
            raise PerdureError(f"Nothing was undone: {notice}. Leave the labels out, or force it.")
        notice = f"Left in the model: {notice}."
    for name in {name for row in unknown for name in row.label or ()}:
        state.class_named(name)  # It refuses a name that is no class.
    vouched = [Step(row, row.weight, None, row.label) for row in unknown]
    parts = chain(sheet.parts(steps), sheet.parts(vouched, recorded=False))
    return Undoing(parts, notice, bool(vouched))


def _matched(
    state: State, sheet: Sheet, has_identity: bool, any_label: bool, all_labels: bool
) -> tuple[list[Step], list[UsableRow], list[UsableRow]]:
    """What takes out the held rows, those that the record lacks, and those corrected since."""
    found, table = state.record.find(sheet.keys), state.record.labels
    taught = _weights_by_key(state, found)
    # A lesson's file still has the names that its classes had then.
    renamed = {
        (key, table[label].given): table[label].now
        for key, label in zip(found.key.tolist(), found.label.tolist(), strict=True)
    }
    steps, unknown, corrected = list[Step](), list[UsableRow](), list[UsableRow]()
    for key, rows in sheet.held.items():
        left, labels = taught[key], {*taught[key]}
        for row in rows:
            label = row.label
            if label is not None and label not in labels:
                label = renamed.get((key, label))
                if label is None and labels and not any_label:
                    (corrected if has_identity else unknown).append(row)
                    continue
            if has_identity and labels:  # It counts once, so all of it goes.
                gone = [was for was in left if all_labels or label in (None, was)]
                steps += [Step(row, left.pop(was), None, was) for was in gone]
                continue
            was = next(iter(left), ()) if label is None else label
            if left.get(was, 0) >= row.weight * (1 - ROUNDING):
                steps.append(Step(row, _taken(left, was, row.weight), None, was))
            else:
                unknown.append(row)
    return steps, unknown, corrected


def _are_gone(state: State, rows: Sequence[UsableRow], others_are_held: bool) -> bool:
    """Whether rows that the record lacks were undone before, and are not just the wrong file."""
    undone = {event.examples for event in state.history if event.kind in ("undo", "erase")}
    is_all_on_record = (others_are_held or bool(undone)) and not state.unknown_examples
    return is_all_on_record or sum(row.weight for row in rows) in undone


def _never_taught(state: State, sheet: Sheet, rows: Sequence[UsableRow]) -> PerdureError:
    message = f"The model was never taught {sheet.naming(rows)}, or no longer holds that"
    if state.unknown_examples:
        message = (
            f"The model has no record of {sheet.naming(rows)}. {state.unknown_examples:,} of its "
            "examples are from before it kept one. If these are among them, with these labels, "
            "force the undo (--force)"
        )
    return PerdureError(f"{message}. Nothing was changed.")


def _weights(rows: Rows) -> list[float]:
    return [1.0] * len(rows) if rows.weights is None else list(rows.weights.tolist())


def _weights_by_key(state: State, entries: Entries) -> dict[int, Weights]:
    weights: dict[int, Weights] = defaultdict(dict)
    columns = (entries.key, entries.label, entries.weight.clip(0))
    for key, label, weight in zip(*(column.tolist() for column in columns), strict=True):
        names = state.record.labels[label].now
        weights[key][names] = weights[key].get(names, 0) + weight
    return weights


def _taken(weights: Weights, names: Names, most: float) -> float:
    """Take up to `most` out of `weights[names]`, and give how much that was."""
    had = weights.get(names, 0)
    if had - most > ROUNDING * had:
        weights[names] = had - most
        return most
    weights.pop(names, None)
    return had
