"""What `Model` and the estimators share: holding a state, and each operation that changes it."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from perdure.core.calibration import stale_notice, staleness
from perdure.core.changes import Change, Drop, Merge, Rename, Teach, apply
from perdure.core.lessons import undoing
from perdure.core.priors import describing
from perdure.core.state import MAX_SEED, HistoryEntry, Label, State, as_count, quoted
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.data.rows import Source
from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.base import LearnerSettings, Problem, whole_number
from perdure.learners.registry import check_keywords, learner_settings, settings_named
from perdure.storage import PathLike
from perdure.store import stored
from perdure.store.migrate import Shown

FEW_EXAMPLES = 5
OUTNUMBERED = 100
# Kept outside the classifiers, since a lock can be neither pickled nor cloned.
_WRITERS: "WeakKeyDictionary[Classifier, threading.RLock]" = WeakKeyDictionary()


@dataclass
class Draft:
    """The changes of one call. The classifier gets all of them, or none.

    Attributes:
        changes: for a journal, if one wants them.
    """

    state: State
    changes: list[Change] | None = None

    def apply(self, change: Change | None) -> None:
        if change is None:
            return
        if self.changes is not None and isinstance(change, Teach):
            change = msgspec.structs.replace(change, parts=list(change.parts))
        before, self.state = self.state, apply(self.state, change)
        if self.changes is not None and self.state is not before:
            self.changes.append(change)

    def recognise(self, source: Source) -> Shown | None:
        """Put on record the rows of `source` that were a lesson before there was one."""
        if not (self.state.old_lessons and self.state.unknown_examples):
            return None
        shown = Shown(self.state, source)
        for change in shown.recognised():
            self.apply(change)
        return shown

    def undo(
        self, source: Source, event: HistoryEntry, force: bool, anonymous: bool = False
    ) -> dict[str, float]:
        """Take out the rows of `source`, and give their examples per class."""
        shown, before = self.recognise(source), self.state
        plan = undoing(before, source, force, event.kind == "erase", anonymous)
        noted = shown.subtraction(plan.is_vouched_for) if shown else None
        self.apply(Teach(plan.parts, old_lesson=noted, event=event))
        if plan.notice:
            warn(plan.notice)
        lost = {name: n - self.state.counts.get(name, 0) for name, n in before.counts.items()}
        return {name: as_count(round(n, 9)) for name, n in lost.items() if n}


class Classifier:
    """Holds one immutable `State`, and swaps it for the next.

    Changes from several threads take turns. A reader takes the state once and never waits, so
    it sees the model before a change or after it.
    """

    _state: State | None = None
    _changes: list[Change] | None = None
    _seen: Mapping[Path, tuple[HistoryEntry, ...]] = {}
    """The last change of each file that it was loaded from or saved to, as of then."""

    def merge(self, *others: Self, force: bool = False) -> Self:
        """Add what `others` have learnt to this one. `force` lets shared rows count twice."""
        with self._changing() as draft:
            for other in others:
                event = HistoryEntry.now(
                    "merge", next(iter(other._seen), Path("another model")).name
                )
                draft.apply(Merge(other._taught, force, event=event))
            if draft.state.described:
                draft.apply(describing(draft.state, "cpu"))
        return self

    def rename(self, old: Label, new: Label, *, pool: bool = False) -> Self:
        """Give a class another name. With `pool` that may be another class's, making them one.

        In later data, the old name keeps meaning the class.
        """
        old, new = plain_label(old), plain_label(new)
        with self._changing() as draft:
            event = HistoryEntry.now("rename", f"{old!r} {'into' if pool else 'to'} {new!r}")
            is_described = bool(draft.state.described)
            draft.apply(Rename(old, new, pool, event=event))
            if is_described:
                draft.apply(describing(draft.state, "cpu"))
        return self

    def drop(self, label: Label) -> Self:
        """Stop a class from being predicted. What its examples taught stays in the model."""
        label = plain_label(label)
        return self.apply(Drop(label, event=HistoryEntry.now("drop", repr(label))))

    def blank(self) -> Self:
        """An untaught model with these settings, columns and scales, so the two can merge."""
        return self._twin()._hold(self._taught.blank())

    def info(self) -> dict[str, Any]:
        """Classes, counts, lessons, size, calibration, and what it retains, as plain values."""
        from perdure.analysis.summary import summary

        return summary(self._settled)

    def save(self, path: PathLike) -> None:
        """Write the model file in one step, and keep the version that it replaces.

        It refuses if another writer has changed the file since this model was loaded from it.
        """
        path = Path(path).expanduser()
        with self._writing:
            state = stored.save(path, self._settled, self._seen.get(path.resolve())).state
            self._hold(state)._came_from(path)

    def export(self, path: PathLike) -> None:
        """Write one ONNX file from features to probabilities, with the class names inside."""
        from perdure.export.graph import export_onnx

        path, state = Path(path).expanduser(), self._taught
        if path.exists() and path.suffix.lower() != ".onnx":
            raise PerdureError(f"The file to replace must end in .onnx, unlike {path}.")
        export_onnx(path, state)

    # For subclasses and the service

    def apply(self, change: Change) -> Self:
        with self._changing() as draft:
            draft.apply(change)
        return self

    def _twin(self) -> Self:
        """An untaught classifier with the same arguments."""
        raise NotImplementedError

    def _hold(self, state: State) -> Self:
        self._state = state
        return self

    def _came_from(self, path: Path) -> Self:
        self._seen = {**self._seen, path.resolve(): self._settled.history[-1:]}
        return self

    @property
    def _settled(self) -> State:
        """The state, which has no class if all was undone."""
        if not (self._state and (self._state.labels or self._state.history)):
            raise PerdureError("The model has not been taught anything yet. Call learn first.")
        return self._state

    @property
    def _taught(self) -> State:
        if not (state := self._settled).labels:
            raise PerdureError("The model has no class, since all was undone. Teach it first.")
        return state

    @property
    def _writing(self) -> threading.RLock:
        """Held from reading the state to replacing it."""
        return _WRITERS.setdefault(self, threading.RLock())

    @contextmanager
    def _changing(self, start: State | None = None) -> Iterator[Draft]:
        """The one way to change the state. Whoever gives `start` must be `_writing` already."""
        with self._writing:
            before = start or self._taught
            draft = Draft(before, None if self._changes is None else [])
            yield draft
            if draft.state is not before:
                _warn_of_changes(before, draft.state)
                self._hold(draft.state)
                if self._changes is not None:
                    self._changes += draft.changes or ()


def _warn_of_changes(before: State, after: State) -> None:
    """Point out what a change did that its author may not expect."""
    restored = (before.dropped - after.dropped).intersection(after.names)
    if back := sorted(name for name in restored if after.counts[name] != before.counts[name]):
        warn(f"Dropped classes are predicted again, with their old examples: {quoted(back)}.")
    rare = sorted(_outnumbered(after) - _outnumbered(before))
    if rare and after.examples > before.examples:
        warn(
            f"Classes with under {FEW_EXAMPLES} examples, beside one {OUTNUMBERED} times as "
            f"large, may seldom be predicted: {quoted(rare)}. Teach more examples of them."
        )
    if not staleness(before) and (notice := stale_notice(after)):
        warn(notice)


def _outnumbered(state: State) -> set[str]:
    least = min(FEW_EXAMPLES, max(state.counts.values(), default=0) / OUTNUMBERED)
    return {name for name, count in state.counts.items() if 0 < count < least} - state.dropped


def warn(message: str) -> None:
    warnings.warn(message, PerdureWarning, stacklevel=4)


def chosen_settings(keywords: dict[str, Any]) -> tuple[LearnerSettings, int]:
    """The learner's settings and the seed, from `head`, `seed` and any other keywords."""
    settings = learner_settings(**keywords)
    check_keywords(settings, keywords)
    return settings, whole_number("seed", keywords.get("seed", 0), 0, MAX_SEED)


def starting_point(keywords: dict[str, Any], description: InputDescription, device: str) -> State:
    settings, seed = chosen_settings(keywords)
    return State.empty(settings, description, seed, device)


def conflict(
    settings: LearnerSettings, seed: int, keywords: dict[str, Any], problem: Problem | None = None
) -> str | None:
    """Words for a keyword that asks for another setting than a model's own."""
    if not keywords:
        return None
    own = settings.stored() | {"seed": seed}
    asked, asked_seed = chosen_settings({"head": own["head"], "seed": seed} | keywords)
    named = {*keywords, *settings_named(keywords.get("head", own["head"]))}
    given = asked.stored() | {"seed": asked_seed}
    # A setting may also agree as a new model would have it: `width=None` is the usual width.
    settled = given | (asked.for_new_model(problem).stored() if problem else {})
    for name, value in settled.items():
        mine = own.get(name, value)
        # A bare name stands for the settings that it had when the model was set up.
        is_its_name = isinstance(mine, str) and mine.partition(":")[0] == keywords.get(name)
        if name in named and mine not in (value, given.get(name, value)) and not is_its_name:
            return f"{name} {own[name]}, not {value}"
    return None


def plain_label(label: Any) -> Any:
    """NumPy's scalars as Python's, and bytes as text, so that a file can hold them."""
    label = label.item() if isinstance(label, np.generic) else label
    return label_text(label) if isinstance(label, bytes) else label
