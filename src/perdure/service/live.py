"""A model file that is being served: its present state, and the one thread that changes it."""

import asyncio
import os
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import BoundedSemaphore, Lock
from typing import Any, TypeVar

import numpy as np

from perdure.analysis.answers import novelty_or_none
from perdure.core.changes import Change, Teach, apply
from perdure.core.state import State
from perdure.data.description import InputDescription
from perdure.data.memory_source import Inline
from perdure.data.rows import UNSURE
from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from perdure.service.background import GoOn
from perdure.service.limits import MAX_WAITING_CHANGES, Refusal, too_many
from perdure.service.notices import noticing
from perdure.storage import Busy, locked
from perdure.store import journal, stored
from perdure.store.model_file import Notes
from perdure.store.stored import Stored

FOLD_AT_CHANGES = 200
"""Every reader makes the journal's changes again, so it is kept short."""
FOLD_AT_BYTES = 32_000_000
FOLD_WHEN_IDLE_SECONDS = 2.0
LOCK_SECONDS = 10.0

Making = Callable[[Model], Any]
"""Calls the methods of a copy of the model, as it is when its turn comes."""
Result = TypeVar("Result")


@dataclass(frozen=True)
class Done:
    """The outcome of one request, which is on the disk.

    Attributes:
        result: what its `Making` gave.
        repeated: whether its receipt was known, so that it was not carried out again.
    """

    result: Any
    before: State | None
    after: State | None
    changes: list[Change]
    notices: list[str]
    repeated: bool = False

    @property
    def added(self) -> list[str]:
        return _added(self.before, self.after, self.changes)


class LiveModel:
    """Requests read `model`, which never changes. A change replaces it once it is on the disk.

    Args:
        path: the model file. If there is none, the first change makes it.
        new: the untaught model to start from in that case.
        lazy: whether to leave the sums unread until the first change.
        closed: whether to refuse a label that is no class.
        reading: the service's options, which say where an encoder that has moved is now.

    Attributes:
        on_done: told of each request that changed the model, on the thread that changes it.
    """

    def __init__(
        self,
        path: Path,
        new: Model,
        device: str,
        read_only: bool,
        lazy: bool = False,
        closed: bool = False,
        reading: dict[str, Any] | None = None,
    ) -> None:
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        for place in () if read_only else (path, folder):
            if place.exists() and not os.access(place, os.W_OK):
                raise PerdureError(f"{place} cannot be written to, so serve with --read-only.")
        self.path, self.model, self.read_only, self._device = path, new, read_only, device
        self.on_done: list[Callable[[Done], None]] = []
        self._stored: Stored | None = None
        self._closed = closed
        self._encoders = {k: (reading or {}).get(k) for k in ("encoder", "image_encoder")}
        self._seen: tuple[object, ...] | None = (None, None)
        self._is_light, self._changed_at, self._asked_at = lazy or read_only, 0.0, 0.0
        self._writer, self._folding = ThreadPoolExecutor(1, "changes"), Lock()
        self._places = BoundedSemaphore(MAX_WAITING_CHANGES)
        self._catch_up()

    @property
    def taught(self) -> Model:
        model = self.model
        if not model.classes:
            raise Refusal(409, "The model has no class yet. Teach it first.")
        return model

    @property
    def notes(self) -> Notes:
        return self._stored.notes if self._stored else {}

    @property
    def holds_sums(self) -> bool:
        return bool(self._stored and self._stored.state.stored_bytes is None)

    def copy(self) -> bytes:
        """A model file with every change that has been acknowledged."""
        now = self._stored
        if now is None and not self.path.exists():
            raise Refusal(409, "The model has had no lesson yet, so there is nothing to copy.")
        if now is None or now.state.stored_bytes is not None:
            now = stored.load(self.path)
        return now.content()

    # Changing

    def expect(self, description: InputDescription) -> None:
        """Settle the input of a model that has had no lesson."""
        if not self.model.state:
            self.model = self.model.holding(self.model.state_for(description))

    def submit(
        self, making: Making, receipt: str | None = None, notes: Notes | None = None
    ) -> Future[Done]:
        """Make all the changes of `making` as one step, or none.

        Args:
            receipt: `KEY:CONTENT`. If the model has it already, nothing is changed.
            notes: to keep with the changes, where None removes one. `making` may still fill it.
        """
        return self._queued(lambda: self._commit(making, receipt, {} if notes is None else notes))

    async def change(
        self, making: Making, receipt: str | None = None, notes: Notes | None = None
    ) -> Done:
        """`submit`, and wait."""
        return await asyncio.wrap_future(self.submit(making, receipt, notes))

    def revert(self, version: int, source: str | None = None) -> Future[Done]:
        """Take back the last change, provided that it made `version`."""

        def reverted() -> Done:
            with self._holding(), noticing() as notices:
                if not (before := self.model.state) or before.version != version:
                    raise Refusal(409, "The model has changed again since, so that stays.")
                result = stored.revert(self.path, source=source)
                self._catch_up()
            return Done(result, before, self.model.state, [], notices)

        return self._queued(reverted)

    def amend(self, change: Change) -> Future[None]:
        """Make a change that could be made again, such as a renewed pool, in memory alone.

        It has no event. The next fold saves it, and another writer's change drops it.
        """

        def amended() -> None:
            self._is_light = False
            self._catch_up()
            if self._stored:
                solve(after := apply(self._stored.state, change))
                self._hold(replace(self._stored, state=after))

        return self._queued(amended)

    def work(self, _: GoOn) -> None:
        """Pick up another writer's change, and fold the journal when it is long or all is quiet."""
        if self._stamp() != self._seen:
            self._writer.submit(self._catch_up).result()
        now = self._stored
        if now and now.journal and now.unfolded and not self.read_only:
            is_idle = time.monotonic() - self._changed_at > FOLD_WHEN_IDLE_SECONDS
            if is_idle or now.unfolded >= FOLD_AT_CHANGES or now.journal.size >= FOLD_AT_BYTES:
                self._fold(lambda job: self._writer.submit(job).result())

    def release(self) -> None:
        """Fold the journal, and let the sums go until the next change."""

        def lighten() -> None:
            self._is_light, self._seen = True, None
            self._catch_up()

        if self.holds_sums:
            self._fold(lambda job: self._writer.submit(job).result())
            self._writer.submit(lighten).result()

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        try:
            self._catch_up()
            self._fold(lambda job: job())
        except (PerdureError, OSError) as error:
            message = (
                f"The journal stays beside the model, since it could not be folded in. {error}"
            )
            warnings.warn(message, PerdureWarning, stacklevel=1)

    def _queued(self, job: Callable[[], Result]) -> Future[Result]:
        if not self._places.acquire(blocking=False):
            raise too_many("changes", MAX_WAITING_CHANGES)
        asked = time.monotonic()

        def in_turn() -> Result:
            self._asked_at = asked
            return job()

        done = self._writer.submit(in_turn)
        done.add_done_callback(lambda _: self._places.release())
        return done

    @contextmanager
    def _holding(self, asked_at: float | None = None) -> Iterator[None]:
        """Hold the model's lock, with the whole model as the disk has it."""
        # A request that stood in the queue behind one that waited does not wait as long again.
        waited = time.monotonic() - (asked_at or self._asked_at)
        try:
            with locked(self.path, max(LOCK_SECONDS - waited, 1)):
                self._is_light = False
                self._catch_up(writes=True)
                yield
        except Busy:
            why = f"Another process has held the model for {LOCK_SECONDS:g} s. Try again later."
            raise Refusal(503, why) from None

    def _commit(self, making: Making, receipt: str | None, notes: Notes) -> Done:
        with self._holding(), noticing() as notices:
            before, changes = self.model.state, list[Change]()
            if self._has(receipt):
                return Done(None, before, before, changes, notices, repeated=True)
            model = self.model.recording(changes)
            result = making(model)
            for name in _added(before, model.state, changes):
                if name == UNSURE:
                    raise PerdureError(f"{UNSURE!r} is the answer for no class, and cannot be one.")
                if self._closed and before:
                    before.class_named(name)  # It refuses, and names the nearest class.
            if receipt:
                notes = {**notes, "receipts": dict([receipt.split(":")])}
            if (after := model.state) and (changes or any(notes.values())):
                solve(after)
                if not self._is_untouched(self._stamp()):
                    raise Refusal(503, "The model's file was replaced meanwhile. Try again.")
                now = self._stored or Stored(self.path, after, {})
                self._wrote(now.changed(after, changes, notes))
                self._changed_at = time.monotonic()
        done = Done(result, before, self.model.state, changes, notices)
        for tell in self.on_done if changes else ():
            tell(done)
        return done

    def _has(self, receipt: str | None) -> bool:
        key, _, content = (receipt or "").partition(":")
        earlier = self.notes.get("receipts", {}).get(key)
        if earlier not in (None, content):
            raise Refusal(409, "That Idempotency-Key was used for another request. Use a new one.")
        return earlier is not None

    def _fold(self, run: Callable[[Callable[[], None]], None]) -> None:
        """This thread writes the files. Changes wait only while `run` puts them in place."""

        def finish() -> None:
            with self._holding(time.monotonic() - LOCK_SECONDS):
                if self._stored:
                    self._wrote(commit(self._stored))

        with self._folding:
            if (now := self._stored) and now.unfolded and not self.read_only:
                # A lesson of another process removes the files, and folds the journal itself.
                with suppress(FileNotFoundError), now.folding() as commit:
                    run(finish)

    def _hold(self, now: Stored) -> None:
        self._stored, self.model = now, self.model.holding(now.state)

    def _wrote(self, now: Stored) -> None:
        self._hold(now)
        stamp = self._stamp()
        self._seen = stamp if self._is_untouched(stamp) or now.is_on_disk() else None

    def _is_untouched(self, stamp: tuple[object, ...]) -> bool:
        """Whoever moves a backup into place takes no lock, so that can happen at any moment."""
        return self._seen is not None and stamp[0] == self._seen[0]

    def _catch_up(self, writes: bool = False) -> None:
        stamp, now = self._stamp(), self._stored  # First, so that a change meanwhile shows later.
        needs_sums = now and now.state.stored_bytes is not None and not self._is_light
        has_foreign_journal = writes and stamp[1] and not (now and now.unfolded)
        if stamp == self._seen and not (needs_sums or has_foreign_journal):
            return
        if self.path.exists():
            try:
                now = stored.load(self.path, self._device, self._is_light, writes)
            except PerdureError as error:
                raise Refusal(503, str(error)) from error
            _load_encoders(self.model.holding(now.state), now.state.description, self._encoders)
            solve(now.state)
            self._hold(now)
        elif now:  # The file was removed, so the next change writes all of it.
            self._stored = replace(now, journal=None)
        self._seen = stamp

    def _stamp(self) -> tuple[object, ...]:
        """What another writer cannot leave as it was."""
        return tuple(map(_stamp_of, (self.path, journal.path_for(self.path))))


def _added(before: State | None, after: State | None, changes: list[Change]) -> list[str]:
    """The classes that a lesson created."""
    if not (after and any(isinstance(one, Teach) for one in changes)):
        return []
    return sorted(after.counts.keys() - (before.counts if before else ()))


def _stamp_of(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _load_encoders(model: Model, description: InputDescription, places: dict[str, Any]) -> None:
    """Opening an input loads them, so no request has to."""
    if description.encoders:
        blank = {"text": "", "images": b""}.get(description.kind, [None] * len(description.inputs))
        has_moved = any(one.has_moved for one in description.encoders.values())
        model.read(Inline([blank]), None, "ignored", **(places if has_moved else {}))


def solve(state: State) -> None:
    """A learner may put off work until it is asked. No request is to wait for that."""
    if state.stored_bytes is None:
        state.learner.stay_ready()
    if state.predicted:
        row = np.zeros((1, state.description.n_features))
        if not np.isfinite(state.logits(row)).all():
            raise PerdureError("Those numbers are too large for the model, which is as it was.")
        novelty_or_none(state, row)
