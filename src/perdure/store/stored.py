"""A model on the disk: its file and its journal, read and written together.

No writer deletes a journal that it has not folded in, and each version that is replaced is kept.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from perdure.core.changes import JOURNALLED, Change, Replace, apply
from perdure.core.state import HistoryEntry, State
from perdure.errors import PerdureError, PerdureWarning
from perdure.storage import (
    flush,
    locked,
    previous_version,
    replacing,
    require_replaceable,
    write_atomically,
)
from perdure.store import journal, model_file, versions
from perdure.store.journal import DamagedJournal, Journal
from perdure.store.model_file import Damaged, Notes
from perdure.store.versions import Version

_FOREIGN = "follows another version than the file now holds, so its changes are not in the model"


@dataclass(frozen=True)
class Stored:
    """A model as the disk holds it.

    Attributes:
        journal: None if the next change must be saved whole.
        filed: the version in the model file itself.
        earlier: the state before the last version, if the journal made that.
    """

    path: Path
    state: State
    notes: Notes
    journal: Journal | None = None
    filed: int = 0
    earlier: State | None = None

    @property
    def unfolded(self) -> int:
        """How many entries the journal adds to the model file."""
        return len(self.journal.lines) if self.journal else 0

    def _moved_to(self, state: State, notes: Notes) -> "Stored":
        earlier = self.earlier if state.version == self.state.version else self.state
        return replace(self, state=state, notes=notes, earlier=earlier)

    def changed(self, state: State, changes: Sequence[Change], notes: Notes) -> "Stored":
        """Put on the disk the `changes` that lead to `state`. Hold the model's lock."""
        position, after = self.journal, journal.noted(self.notes, notes)
        is_small = all(isinstance(change, JOURNALLED) for change in changes)
        if not (position and position.heading.id and is_small and self.state.labels):
            return save(self.path, state, notes=after)
        if self.state.version == self.filed < state.version:  # The file may be an old backup.
            state = state.as_version(max(state.version, versions.highest(self.path) + 1))
        position = position.appended(state.version, changes, notes)
        return replace(self._moved_to(state, after), journal=position)

    def is_on_disk(self) -> bool:
        """Whether the model file is still the one that this wrote, or started its journal on."""
        with suppress(PerdureError, OSError), model_file.opened(self.path) as file:
            if self.journal and file.checksum == self.journal.heading.follows:
                started = self.journal.heading.model_time
                return not self.unfolded or self.path.stat().st_mtime_ns == started
        return False

    def content(self) -> bytes:
        """One model file that holds all of it. Copied over the model, it follows no journal."""
        return model_file.serialised(self.state, self.notes)

    @contextmanager
    def folding(self) -> Iterator[Callable[["Stored"], "Stored"]]:
        """Write the files that hold the journal's changes, which needs no lock.

        It yields what puts them in place. Give that the model as it is by then, and hold the lock.
        Entries that came in between stay in the journal.
        """
        path, previous = self.path, previous_version(self.path)
        end = self.journal.end if self.journal else ("", 0)
        contents = {path: model_file.serialised(self.state, self.notes, end)}
        # `revert` is to take back the last change and not all of them, so the version before that
        # becomes the previous one. It needs a new file, unless it is the model file as it is now.
        if self.earlier and self.earlier.version != self.filed:
            contents[previous] = model_file.serialised(self.earlier, {})

        def commit(now: Stored) -> Stored:
            if not (self.journal and now.journal and now.journal.heading == self.journal.heading):
                return now
            if self.earlier:
                versions.keep(path, previous)
                if previous in contents:
                    versions.keep(path, path)
                else:
                    versions.make_previous(path)
            staged.close()  # The previous version is replaced first.
            rest = now.journal.lines[self.unfolded :]
            position = journal.started(path, checksums[path], self.journal.end[1], rest)
            versions.thin(path)
            earlier = now.earlier if now.state.version != self.state.version else None
            return replace(now, journal=position, filed=self.state.version, earlier=earlier)

        with suppress(_Abandoned), _saying_what_failed(path), ExitStack() as staged:
            checksums: dict[Path, str] = {}
            for target, content in contents.items():
                scratch = staged.enter_context(replacing(target, like=path))
                scratch.write_bytes(content)
                flush(scratch)
                with model_file.opened(scratch) as file:
                    checksums[target] = file.checksum
            yield commit
            raise _Abandoned  # Whatever has not been put in place is removed.

    def folded(self) -> "Stored":
        """Hold the model's lock."""
        if not self.unfolded:
            return self
        with self.folding() as commit:
            return commit(self)


class _Abandoned(Exception):
    pass


def load(path: Path, device: str = "cpu", to_predict: bool = False, writes: bool = False) -> Stored:
    """The model with its journal's changes made.

    Args:
        to_predict: leave unread what only learning needs.
        writes: whether the caller holds the lock, and so may set a foreign journal aside.
    """
    *_, stored = _states(path, device, to_predict, writes)
    return stored


def _states(path: Path, device: str, to_predict: bool, writes: bool) -> Iterator[Stored]:
    """The model after each entry of its journal, from none on."""
    content = journal.read(path)
    with model_file.opened(path) as file:
        position = journal.following(path, file, content) if content else None
        state = file.state(device, to_predict and not (position and position.lines))
    if content and not position:
        if writes:
            journal.set_aside(path, _FOREIGN)
        elif journal.read(path) != content:  # It was folded in while the file was being read.
            yield from _states(path, device, to_predict, writes)
            return
        else:
            warnings.warn(f"{journal.path_for(path)} {_FOREIGN}.", PerdureWarning, stacklevel=1)
    position = position or journal.empty(path, file.checksum)
    stored = Stored(path, state, file.header.notes, None, state.version)
    if file.format < model_file.VERSION and not (position.lines or position.damage):
        yield stored  # An earlier release would take today's journal for a void one, and delete it.
        return
    yield replace(stored, journal=replace(position, lines=()))
    for at in range(len(position.lines)):
        stored = stored._moved_to(*position.replayed(at, stored.state, stored.notes))
        yield replace(stored, journal=replace(position, lines=position.lines[: at + 1]))
    if position.damage:
        raise position.damaged(len(position.lines), position.damage)


def save(
    path: Path, state: State, seen: Sequence[HistoryEntry] | None = None, notes: Notes | None = None
) -> Stored:
    """Write the model file in one step, and keep the version that it replaces.

    Args:
        seen: the history that the file had when `state` came from it. If it has another now, then
            saving would drop someone's changes, and is refused.
        notes: by default, the file's own.
    """
    state.require_whole()
    with locked(path):
        require_replaceable(path, "a perdure model", model_file.is_model)
        history, kept_notes = _settled(path)
        if seen is not None and history and history[-1:] != tuple(seen[-1:]):
            raise PerdureError(
                f"{path} has changed since this model was loaded from it ({history[-1]}), and "
                "saving would drop that. Change it within `Model.editing`, which loads it anew and "
                "holds it, or save under another name."
            )
        shared = _shared(history, state.history)
        notes = kept_notes if notes is None and shared else notes or {}
        return _write(path, state, notes, history, shared)


def _write(
    path: Path, state: State, notes: Notes, history: Sequence[HistoryEntry], shared: int
) -> Stored:
    """`history` is that of the file, and its first `shared` events are the state's too."""
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise PerdureError(f"Cannot save to {path}, which is read-only or is not a file.")
    versions.most_bytes()  # A mistake in it shows before anything has changed.
    is_another = not history or tuple(history) != state.history
    if is_another:
        highest = max(history[-1].version if history else 0, versions.highest(path))
        state = state.as_version(max(state.version, highest + 1))
    erases = shared > 0 and any(x.kind == "erase" and x.version for x in state.history[shared:])
    content, previous = model_file.serialised(state, notes), previous_version(path)
    is_new = not path.exists()
    keeps = is_another and not (erases or is_new) and path.stat().st_size > 0
    with _saying_what_failed(path):
        if erases:
            versions.erase(path)
        elif keeps:
            versions.keep(path, previous)
        write_atomically(path, content, keep_previous=keeps)
    versions.thin(path)
    if is_new and previous.exists():
        message = (
            f"{previous} is left from an earlier model of this name. `perdure revert` goes to it."
        )
        warnings.warn(message, PerdureWarning, stacklevel=4)
    with model_file.opened(path) as file:
        return Stored(path, state, notes, journal.started(path, file.checksum), state.version)


def _settled(path: Path) -> tuple[tuple[HistoryEntry, ...], Notes]:
    """Fold the journal in, or set it aside. Gives the history and the notes, if readable."""
    try:
        if path.is_file():
            if journal.read(path):
                _recovered(path).folded()
            with model_file.opened(path) as file:
                return file.history, file.header.notes
    except Damaged:  # It can still be replaced.
        pass
    journal.set_aside(path, "follows a model file that is damaged or gone")
    return (), {}


def _recovered(path: Path) -> Stored:
    """The model with all that is sound of its journal."""
    try:
        for stored in _states(path, "cpu", False, True):  # noqa: B007
            pass
    except DamagedJournal:
        why = f"is damaged. The model has the {stored.unfolded:,} changes before the damage"
        journal.set_aside(path, why, keep=bool(stored.unfolded))
    return stored


@contextmanager
def _saying_what_failed(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Could not save {path} ({error.strerror}). It is as it was."
        raise OSError(error.errno, message) from error


def _shared(one: Sequence[HistoryEntry], other: Sequence[HistoryEntry]) -> int:
    """How many changes two histories have in common, before they part."""
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _parted(one: Sequence[HistoryEntry], other: Sequence[HistoryEntry]) -> list[HistoryEntry]:
    """The changes of `one` since it parted from `other`, without those that a merge brought."""
    return [event for event in one[_shared(one, other) :] if event.version]


# Going back


def history(path: Path) -> list[Version]:
    """The versions that `revert` can go to, oldest first, and the present one."""
    if not previous_version(path).is_file():
        model_file.require_file(path)
    present = []
    with suppress(Damaged, DamagedJournal):
        for stored in _states(path, "cpu", True, False) if path.is_file() else ():
            present.append(stored.state.history)
    # A fold that was cut short has kept a version that the journal still has too.
    latest = {events[-1:] for events in present}
    kept = [events for events in versions.histories(path).values() if events[-1:] not in latest]
    listed: dict[HistoryEntry, Version] = {}
    before: Sequence[HistoryEntry] = ()
    for events in (*kept, *present):
        if events and (last := events[-1]) not in listed:
            changes = _parted(events, before) or events[-1:]
            listed[last] = Version(last.version, last.time, last.source, changes)
            before = events
    return list(listed.values())


class Reverted(NamedTuple):
    """The outcome of `revert`.

    Attributes:
        version: the one that the model went back to.
        taken_back, brought_back: the changes that the model no longer has, and has again.
    """

    stored: Stored
    version: int
    taken_back: list[HistoryEntry]
    brought_back: list[HistoryEntry]


def revert(path: Path, to: int | str | None = None, source: str | None = None) -> Reverted:
    """Go back by one change, or `to` a version's number or a time. That is a change like others."""
    previous = previous_version(path)
    if not (previous.is_file() or versions.highest(path)):
        model_file.require_file(path)
    with locked(path):
        target = None if to is None else _state_at(path, versions.chosen(history(path), to))
        if to is None and (mended := _mended(path)):  # Its last change is lost already.
            return Reverted(mended, mended.state.version, [], [])
        events, notes = _settled(path)
        if not (target or previous.is_file()):
            raise PerdureError(f"{path} has no previous version to go back to ({previous.name}).")
        target = target or load(previous).state
        event = HistoryEntry.now("revert", f"to version {target.version}", source)
        after = apply(target, Replace(target, event=event), as_released=True)
        stored = _write(path, after, notes, events, 0)
    brought_back = _parted(target.history, events) if events else []
    return Reverted(stored, target.version, _parted(events, target.history), brought_back)


def _mended(path: Path) -> Stored | None:
    """Fold the journal in. If it was damaged, give the model with what was sound of it."""
    if path.is_file() and journal.read(path):
        try:
            load(path, writes=True).folded()
        except DamagedJournal:
            return _recovered(path).folded()
        except Damaged:  # The model file itself is, and the previous version will replace it.
            pass
    return None


def _state_at(path: Path, version: Version) -> State:
    """Of several files with that history, the newest. An earlier release's renames made none."""
    last = version.changes[-1]
    for kept, events in reversed(versions.histories(path).items()):
        if events[-1:] == (last,):
            return load(kept).state
    states = (stored.state for stored in _states(path, "cpu", False, False))
    return next(state for state in states if state.history[-1:] == (last,))
