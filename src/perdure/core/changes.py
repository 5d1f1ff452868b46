"""Every change to a model, as a value, and the one `apply` that makes it.

`Model`, the estimators, the commands, the service and the readers of its journal all come through
here. A change carries its features, so making it again needs no encoder.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress, groupby
from typing import TYPE_CHECKING, ClassVar

import msgspec
import numpy as np

from perdure.core.calibration import Calibration, recheck_calibration
from perdure.core.record import ROUNDING, Entries, Names, Record
from perdure.core.state import (
    HistoryEntry,
    Label,
    OldLesson,
    State,
    are_alike,
    as_count,
    as_float64,
    examples_of,
    quoted,
)
from perdure.data.labels import label_text
from perdure.data.limits import check_classes
from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.base import Examples, Learner

_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]{0,17}")


class Change(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag=str.lower):
    """Journals hold these under their classes' names, which may therefore never change.

    Attributes:
        event: for the history. A change without one is upkeep, or part of the change before it.
            It makes no new version, and `revert` does not stop at it.
    """

    event: HistoryEntry | None = None
    teaches: ClassVar[bool] = False
    """Whether it moves the learner's scores."""

    def made(self, state: State) -> State:
        """For `apply` alone."""
        raise NotImplementedError


def apply(state: State, change: Change, as_released: bool = False) -> State:
    """The state after `change`, or `state` itself if that turned out to change nothing.

    `as_released` is for an earlier release's journal, which must give the answers that it gave.
    """
    state.require_whole()
    before = state
    if change.teaches:
        before = replace(state, learner=state.learner.fork())
        if not as_released:
            before.learner.modernise()
    if (after := change.made(before)) is before:
        return state
    if after.labels and not after.predicted:
        raise PerdureError("That would leave only dropped classes. Drop fewer, or undo them too.")
    return after if as_released or isinstance(change, Recognise) else recheck_calibration(after)


def _noted(before: State, after: State, event: HistoryEntry | None, **facts: object) -> State:
    """`after`, with `event` as the version that follows `before`."""
    if event is None:
        return after if after is not before else replace(after)
    event = msgspec.structs.replace(event, version=before.version + 1, **facts)
    return replace(after, history=(*after.history, event))


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """Rows that are taught as `labels`, taken out as what they `were`, or with both relabelled.

    Attributes:
        features: [rows, features].
        weights: float64 [rows]. A row of weight 0 is only struck from the record.
        keys: uint64 [rows], or None for rows that the record lacks and is not to get.
        extends: as in `HistoryEntry`.
    """

    features: np.ndarray
    weights: np.ndarray
    keys: np.ndarray | None = None
    labels: list[Names] | None = None
    were: list[Names] | None = None
    extends: tuple[int, ...] = ()


if TYPE_CHECKING:  # A lesson streams its parts, and a journal lists them.
    Parts = Iterable[Part]
else:
    Parts = list[Part]


class Teach(Change, frozen=True):
    """A lesson, a correction or an undo. `lessons.py` works out its parts from the record.

    Attributes:
        given: the labels as the caller wrote them, where that was not as plain text.
        old_lesson: notes the rows for a model that has no record of them.
    """

    parts: Parts
    given: list[Label] = []
    old_lesson: OldLesson | None = None
    teaches = True

    def made(self, state: State) -> State:
        learner, tally = state.learner, _PartCounter(state)
        parts = filter(tally.add, self.parts)
        if learner.keeps_sums:
            _move_sums(learner, parts, tally)
        elif self.event and self.event.kind != "learn":
            learner.subtract([])  # It refuses, in its own words.
        else:  # What a network learnt under an old label stays in it, and fades.
            taught = (tally.examples(part, part.labels) for part in parts if part.labels)
            if (first := next(taught, None)) is not None:
                learner.teach(chain([first], taught))
        if not (tally.taught or tally.undone or tally.removed):
            return state
        if not tally.outputs:
            raise PerdureError(f"No row of {self.event and self.event.name} has a label.")
        after = self._counted(state, tally)
        if tally.relabelled:
            after = recheck_calibration(after, tally.relabelled)
        rows = tally.taught or tally.undone
        examples, classes = as_count(rows.total()), len(set(chain.from_iterable(rows)))
        extends = tuple(sorted(tally.extends))
        return _noted(state, after, self.event, examples=examples, classes=classes, extends=extends)

    def _counted(self, state: State, tally: "_PartCounter") -> State:
        learner, names = state.learner, list(tally.outputs)
        gained, lost = (_by_class(rows, tally.outputs) for rows in (tally.taught, tally.undone))
        had = np.array([state.counts.get(name, 0) for name in names]) + gained
        left = np.where(abs(had - lost) <= ROUNDING * had, 0, had - lost)
        if learner.keeps_sums and (tally.is_vouched_for or (left == 0)[lost > 0].any()):
            learner.regroup(np.arange(len(names)))
            doubted = learner.overdrawn() if tally.is_vouched_for else []
            if wrong := sorted({*doubted, *np.flatnonzero(left < 0).tolist()}):
                classes = quoted([names[output] for output in wrong])
                raise PerdureError(f"Some of those rows were never taught for {classes}.")
        written = {label_text(label): label for label in self.given}
        after = replace(
            _with_classes(state, [written.get(name, name) for name in names[len(state.labels) :]]),
            counts=dict(zip(names, map(as_count, left.tolist()), strict=True)),
            examples=as_count(max(state.examples + tally.taught.total() - tally.undone.total(), 0)),
            dropped=state.dropped.difference(compress(names, gained)),
            record=tally.record(state, self.event.source if self.event else ""),
            old_lessons=state.old_lessons + ((self.old_lesson,) if self.old_lesson else ()),
        )
        gone = {name for name, n in after.counts.items() if not n} - state.descriptions.keys()
        if not learner.keeps_sums:
            return replace(after, dropped=after.dropped | gone)
        after = _without_classes(after, gone)
        if tally.is_vouched_for and after.labels:  # Spoilt sums fail now, and not when asked.
            learner.logits(np.zeros((1, state.description.n_features)))
        return after


class _PartCounter:
    """Counts the parts of a `Teach` as they pass, and gives each new class an output."""

    def __init__(self, state: State) -> None:
        self.outputs, self._multi_label = dict(state.outputs), state.multi_label
        self.taught: Counter[Names] = Counter()
        self.undone: Counter[Names] = Counter()
        self.extends: set[int] = set()
        self.relabelled, self.is_vouched_for = 0.0, False
        self.removed: list[tuple[int, Names, float]] = []
        self._keys, self._weights = [Entries().key], [Entries().weight]
        self._labels: list[Names] = []

    def add(self, part: Part) -> bool:
        """Whether the part has anything for the learner."""
        weights, labels, were = part.weights.tolist(), part.labels or [], part.were or []
        if len(part.features) != len(weights) or {len(labels), len(were)} - {0, len(weights)}:
            raise PerdureError("A part of the lesson has columns of different lengths.")
        held = {*compress(labels, weights), *compress(were, weights)}
        for name in sorted({name for names in held for name in names}):
            self.outputs.setdefault(name, len(self.outputs))
        check_classes(len(self.outputs), "With this lesson the model")
        for counter, rows in ((self.taught, labels), (self.undone, were)):
            for names, weight in compress(zip(rows, weights, strict=False), weights):
                counter[names] += weight
        moves = zip(labels, were, weights, strict=False)
        self.relabelled += sum(weight for new, old, weight in moves if new != old)
        self.extends.update(part.extends)
        self.is_vouched_for |= part.keys is None and bool(were)
        if part.keys is not None:
            self.removed += zip(part.keys.tolist(), were, weights, strict=False)
            if labels:
                self._keys.append(part.keys)
                self._weights.append(part.weights)
                self._labels += labels
        return any(weights)

    def examples(self, part: Part, labels: list[Names] | None) -> Examples:
        held = part.weights > 0
        features = part.features if held.all() else part.features[held]
        named = list(compress(labels or [], held))
        return examples_of(features, named, part.weights[held], self.outputs, self._multi_label)

    def record(self, state: State, source: str) -> Record:
        def is_same_source(lesson: int) -> bool:
            return bool(source) and state.history[lesson].source == source

        rows = np.concatenate(self._keys), self._labels, np.concatenate(self._weights)
        return state.record.changed(self.removed, *rows, len(state.history), is_same_source)


def _move_sums(learner: Learner, parts: Iterator[Part], tally: _PartCounter) -> None:
    for (are_new, are_undone), run in groupby(parts, lambda x: (x.were is None, x.labels is None)):
        if are_new:
            learner.teach(tally.examples(part, part.labels) for part in run)
        elif are_undone:
            learner.subtract(tally.examples(part, part.were) for part in run)
        else:
            for part in run:
                now = tally.examples(part, part.labels).y
                learner.relabel(tally.examples(part, part.were), now)


def _by_class(rows: Mapping[Names, float], outputs: Mapping[str, int]) -> np.ndarray:
    weights = np.zeros(len(outputs))
    for names, weight in rows.items():
        weights[[outputs[name] for name in names]] += weight
    return weights


class Recognise(Change, frozen=True):
    """The rows of an old lesson have been shown again, and go into the record."""

    lesson: OldLesson
    keys: np.ndarray
    labels: list[Names]
    weights: np.ndarray

    def made(self, state: State) -> State:
        others = list(state.old_lessons)
        others.remove(self.lesson)
        record = state.record.changed([], self.keys, self.labels, self.weights, self.lesson.lesson)
        return replace(state, record=record, old_lessons=tuple(others))


class Describe(Change, frozen=True):
    """Gives the learner classes' names or descriptions as prior knowledge.

    Attributes:
        texts: for each class whose text changes, the new one, or "" for none.
        features: [texts, features], with NaN for none.
        declared: the description of each class that is to stay without examples. It may be "".
        uses_names: as in `State`.
    """

    texts: dict[str, str]
    features: np.ndarray
    declared: dict[str, str] = {}
    uses_names: bool = True
    teaches = True

    def made(self, state: State) -> State:
        after = _with_classes(state, [name for name in self.declared if name not in state.counts])
        check_classes(len(after.labels), "With these classes the model")
        if self.texts:
            outputs = np.array([after.outputs[name] for name in self.texts])
            state.learner.describe(outputs, as_float64(self.features), len(after.labels))
        after = replace(
            after,
            descriptions={**state.descriptions, **self.declared},
            described={name: x for name, x in {**state.described, **self.texts}.items() if x},
            uses_names=self.uses_names,
        )
        return _noted(state, after, self.event, classes=len(self.declared))


class Pool(Change, frozen=True):
    """Unlabelled rows [rows, features], in place of the earlier ones."""

    features: np.ndarray
    teaches = True

    def made(self, state: State) -> State:
        state.learner.learn_pool(as_float64(self.features))
        after = replace(state, pool=len(self.features))
        return _noted(state, recheck_calibration(after, outdated="its pool"), self.event)


class Rename(Change, frozen=True):
    """If `new` is a class already, `pool` makes the two one."""

    old: Label
    new: Label
    pool: bool = False

    def made(self, state: State) -> State:
        was, name = state.class_named(self.old), label_text(self.new, "The renamed class")
        is_pooled = name != was and name in state.counts
        if is_pooled:
            self._require_poolable(state, was, name)

        def renamed(one: str) -> str:
            return name if one == was else one

        labels = {
            renamed(one): self.new if one == was else label
            for one, label in zip(state.names, state.labels, strict=True)
            if not (is_pooled and one == was)
        }
        counts, outputs = dict.fromkeys(labels, 0.0), {one: at for at, one in enumerate(labels)}
        for one, count in state.counts.items():
            counts[renamed(one)] += count
        learner = state.learner
        if is_pooled:
            learner = learner.fork()
            learner.regroup(np.array([outputs[renamed(one)] for one in state.names]))
        # The old name is no prior knowledge of the new one. `Model` describes the class again.
        described = {one: text for one, text in state.described.items() if one not in (was, name)}
        if len(described) < len(state.described):
            learner, nothing = learner.fork(), np.full((1, state.description.n_features), np.nan)
            learner.describe(np.array([outputs[name]]), nothing, len(labels))
        aliases = {old: renamed(now) for old, now in {**state.aliases, was: was}.items()}
        descriptions = sorted(state.descriptions.items(), key=lambda pair: pair[0] == name)
        after = replace(
            state,
            learner=learner,
            labels=_alike(state, list(labels.values())),
            counts={one: as_count(count) for one, count in counts.items()},
            dropped=frozenset(labels.keys() - map(renamed, state.class_names)),
            aliases={old: now for old, now in aliases.items() if old != name},
            descriptions={renamed(one): text for one, text in descriptions},
            described=described,
            record=state.record.renamed(renamed),
            old_lessons=tuple(_after_renaming(one, was, name) for one in state.old_lessons),
        )
        calibration = state.calibration.after_renaming(state.class_names, after.class_names)
        return _noted(state, replace(after, calibration=calibration), self.event)

    def _require_poolable(self, state: State, was: str, name: str) -> None:
        if not self.pool:
            raise PerdureError(
                f"There is a class {name!r} already. To add {was!r} to it, pool them (--pool)."
            )
        if state.multi_label:
            raise PerdureError(
                "A multi-label model cannot pool two labels, since its sums do not tell which "
                "rows had both. Drop one, or give its rows the other label and teach them again."
            )


def _after_renaming(lesson: OldLesson, old: str, new: str) -> OldLesson:
    now = {label: new if name == old else name for label, name in lesson.renamed.items()}
    return msgspec.structs.replace(lesson, renamed={old: new} | now)


class Drop(Change, frozen=True):
    label: Label

    def made(self, state: State) -> State:
        if (name := state.class_named(self.label)) in state.dropped:
            raise PerdureError(f"The class {name!r} has been dropped already.")
        if len(state.predicted) == 1:
            raise PerdureError(f"{name!r} is the only class left, so it cannot be dropped.")
        return _noted(state, replace(state, dropped=state.dropped | {name}), self.event)


class Calibrate(Change, frozen=True):
    calibration: Calibration

    def made(self, state: State) -> State:
        return _noted(state, replace(state, calibration=self.calibration), self.event)


JOURNALLED = Teach | Recognise | Describe | Pool | Rename | Drop | Calibrate
"""The others hold a whole model, so they are saved as one."""


class Replace(Change, frozen=True):
    """The model becomes another, such as an earlier version, under the next version's number."""

    state: State

    def made(self, state: State) -> State:
        return _noted(state, self.state, self.event)


class Merge(Change, frozen=True):
    """Gives what one model would know that had been taught the lessons of both."""

    other: State
    force: bool = False
    teaches = True

    def made(self, state: State) -> State:
        other = self.other
        other.require_whole()
        if why := state.description.difference(other.description):
            raise PerdureError(f"These models cannot be merged: {why}.")
        if bool(state.description.id) != bool(other.description.id):
            raise PerdureError("These models cannot be merged: only one knows its rows by an id.")
        state = _renamed_as_in(state, other)
        other = _renamed_as_in(other, state)
        theirs = other.learner.fork()
        theirs.modernise()
        pairs = zip(other.names, other.labels, strict=True)
        after = _with_classes(state, [label for name, label in pairs if name not in state.counts])
        check_classes(len(after.labels), "The merged model")
        state.learner.absorb(theirs, np.array([after.outputs[name] for name in other.names]))
        if not self.force and (shared := _shared(state, other)):
            raise PerdureError(
                f"Both models were taught {shared}, which would count double. Undo those in one "
                "of them first (`labels` finds them), or force the merge (--force)."
            )
        first, predicted = len(state.history), {*state.class_names, *other.class_names}
        history = [
            msgspec.structs.replace(one, version=0, extends=tuple(at + first for at in one.extends))
            for one in other.history
        ]
        old_lessons = [
            msgspec.structs.replace(one, lesson=one.lesson + first) for one in other.old_lessons
        ]
        aliases = {**other.aliases, **after.aliases}
        after = replace(
            after,
            counts={x: as_count(n + other.counts.get(x, 0)) for x, n in after.counts.items()},
            examples=as_count(state.examples + other.examples),
            dropped=frozenset(after.counts.keys() - predicted),
            aliases={old: now for old, now in aliases.items() if old not in after.counts},
            descriptions={**other.descriptions, **state.descriptions},
            described={**other.described, **state.described},
            pool=state.pool + other.pool,
            record=state.record.merged(other.record, first),
            old_lessons=(*state.old_lessons, *old_lessons),
            history=(*state.history, *history),
        )
        return _noted(state, after, self.event, examples=other.examples)


def _renamed_as_in(state: State, other: State) -> State:
    """A class that `other` has renamed goes by its new name, unless both names are classes."""
    for old in state.names:
        if (new := other.spellings.get(old, old)) not in state.counts:
            state = Rename(old, new).made(state)
    return state


def _shared(one: State, other: State) -> str | None:
    """Words for the rows that two models both hold."""
    shared = 0
    for mine, theirs in ((one, other), (other, one)):
        entries = mine.record.entries.take(mine.record.entries.weight > 0)
        is_shared = theirs.record.holds(entries.key)
        if not mine.description.identifies_rows:  # Rows may look alike, but not a whole lesson.
            is_shared &= ~np.isin(entries.lesson, entries.lesson[~is_shared])
        shared = max(shared, int(is_shared.sum()))
    digests = [{old.digest for old in x.old_lessons if not old.was_undone} for x in (one, other)]
    if shared:
        return f"{shared:,} of the same rows"
    return "one of their earlier lessons" if digests[0] & digests[1] else None


def _with_classes(state: State, new: Sequence[Label]) -> State:
    if not new:
        return state
    names = [label_text(label) for label in new]
    return replace(
        state,
        labels=_alike(state, [*state.labels, *new]),
        counts={**state.counts, **dict.fromkeys(names, 0)},
        aliases={old: now for old, now in state.aliases.items() if old not in names},
    )


def _without_classes(state: State, gone: set[str]) -> State:
    """Its learner must be a fresh fork."""
    if not gone:
        return state
    kept = np.array([name not in gone for name in state.names])
    if not kept.any():
        return replace(state.blank(), old_lessons=state.old_lessons, history=state.history)
    state.learner.regroup(np.where(kept, kept.cumsum() - 1, -1))
    return replace(
        state,
        labels=tuple(compress(state.labels, kept)),
        counts=dict(compress(state.counts.items(), kept)),
        dropped=state.dropped - gone,
        aliases={old: now for old, now in state.aliases.items() if now not in gone},
        described={name: text for name, text in state.described.items() if name not in gone},
    )


def _alike(state: State, labels: Sequence[Label]) -> tuple[Label, ...]:
    """One array cannot hold both numbers and text, so a mixture becomes one or the other."""
    if are_alike(labels):
        return tuple(labels)
    if state.labels and not isinstance(state.labels[0], str):
        if all(_WHOLE_NUMBER.fullmatch(label_text(label)) for label in labels):
            return tuple(map(int, labels))
        message = "The labels are now of more than one type, so all are given back as text."
        warnings.warn(message, PerdureWarning, stacklevel=5)
    return tuple(label if isinstance(label, str) else label_text(label) for label in labels)
