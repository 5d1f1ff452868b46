"""A model file that is being served: its present state, and the one thread that changes it."""

import asyncio
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import BoundedSemaphore

import msgspec
import numpy as np

from perdure.analysis.answers import novelty_or_none
from perdure.core.changes import Change, Learn, folded
from perdure.core.rows import Rows
from perdure.core.state import State
from perdure.data.description import InputDescription
from perdure.data.memory_source import Inline
from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from perdure.service.background import GoOn
from perdure.service.limits import MAX_WAITING_CHANGES, Refusal, too_many
from perdure.service.notices import noticing
from perdure.service.schemas import Outcome
from perdure.storage import locked
from perdure.store import journal, model_file

FOLD_AT_CHANGES = 200
"""Every reader makes the journal's changes again, so it is kept short."""
FOLD_AT_BYTES = 32_000_000

Making = Callable[[Model], Change]
"""Gives a change to the model as it is when the change has its turn."""


class LiveModel:
    """Requests read `model`, which never changes. A change replaces it once it is on the disk.

    Args:
        path: the model file. If there is none, the first change makes it.
        new: the untaught model to start from in that case.
    """

    def __init__(self, path: Path, new: Model, device: str, read_only: bool) -> None:
        if not read_only and path.exists() and not os.access(path, os.W_OK):
            raise PerdureError(f"{path} cannot be written to, so serve it read-only (--read-only).")
        self.path, self.model, self.read_only, self._device = path, new, read_only, device
        self._journal: journal.Journal | None = None
        self._seen: tuple[object, ...] = (None, None)
        self._writer = ThreadPoolExecutor(1, "changes")
        self._places = BoundedSemaphore(MAX_WAITING_CHANGES)
        self._catch_up()

    # Answering

    @property
    def taught(self) -> Model:
        model = self.model
        if not model.classes:
            raise _untaught()
        return model

    # Changing

    def expect(self, description: InputDescription) -> None:
        """Settle the input of a model that has had no lesson."""
        if not self.model.state:
            self.model = self.model.holding(self.model.state_for(description))

    async def change(self, making: Making, receipt: str | None, may_repeat: bool = True) -> Outcome:
        """Wait until the change has had its turn, and is on the disk.

        Args:
            receipt: if the model has it already, nothing is changed.
            may_repeat: whether a lesson may have the very rows of an earlier one.
        """
        if not self._places.acquire(blocking=False):
            raise too_many("changes", MAX_WAITING_CHANGES)
        done = self._writer.submit(self._commit, making, receipt, may_repeat)
        done.add_done_callback(lambda _: self._places.release())
        return await asyncio.wrap_future(done)

    def note(self, change: Change) -> None:
        """Make a change that no request waits for."""
        self._writer.submit(self._commit, lambda _: change, None, True).result()

    def work(self, _: GoOn) -> None:
        """Pick up another writer's change, and fold a journal that has grown long."""
        if self._stamp() != self._seen:
            self._writer.submit(self._catch_up).result()
        state, position = self.model.state, self._journal
        if state and position and not self.read_only:
            is_long = state.labelling.in_journal >= FOLD_AT_CHANGES
            if is_long or position.size >= FOLD_AT_BYTES:
                self._writer.submit(self._fold).result()

    def close(self) -> None:
        self._writer.shutdown()
        try:
            if not self.read_only and journal.read(self.path):
                self._fold()
        except (PerdureError, OSError) as error:
            message = (
                f"The journal stays beside the model, since it could not be folded in. {error}"
            )
            warnings.warn(message, PerdureWarning, stacklevel=1)

    def _commit(self, making: Making, receipt: str | None, may_repeat: bool) -> Outcome:
        with locked(self.path), noticing() as notices:
            self._catch_up()
            unsettled = self.model
            try:
                is_made = not self._has(receipt) and self._make(making, receipt, may_repeat)
            except BaseException:  # A refused first lesson does not settle the input.
                self.model = unsettled
                raise
        state = self.model.state
        return Outcome(
            repeated=not is_made,
            classes=len(self.model.classes),
            examples=state.examples if state else 0,
            notices=notices,
        )

    def _has(self, receipt: str | None) -> bool:
        if not (receipt and (state := self.model.state)):
            return False
        key = receipt.partition(":")[0]
        earlier = next((one for one in state.labelling.receipts if one.startswith(key)), None)
        if earlier not in (None, receipt):
            raise Refusal(409, "That Idempotency-Key was used for another request. Use a new one.")
        return earlier is not None

    def _make(self, making: Making, receipt: str | None, may_repeat: bool) -> bool:
        change = msgspec.structs.replace(making(self.model), receipt=receipt)
        before = self.model.state
        if before is None:
            raise _untaught()
        after = change.made(before)
        if isinstance(change, Learn):
            if not may_repeat and (earlier := after.repeats(before)):
                warnings.warn(
                    f"These rows were already taught ({earlier}), so they were left out. To teach "
                    "them again, force it, or send an Idempotency-Key.",
                    PerdureWarning,
                    stacklevel=1,
                )
                return False
            after.warn_of_changes(before)
        _solve(after)
        if self._journal:
            self._journal = self._journal.appended(change.encoded())
        else:
            self._journal, after = model_file.fold(self.path, after), folded(after)
        self.model, self._seen = self.model.holding(after), self._stamp()
        return True

    def _fold(self) -> None:
        with locked(self.path):
            self._catch_up()
            if (state := self.model.state) and state.labelling.in_journal:
                self._journal = model_file.fold(self.path, state)
                self.model = self.model.holding(folded(state))
            else:  # It is void, or holds only a write that never finished.
                journal.path_for(self.path).unlink(missing_ok=True)
            self._seen = self._stamp()

    def _catch_up(self) -> None:
        stamp = self._stamp()  # Taken first, so that a change during the reading shows next time.
        if stamp == self._seen:
            return
        if self.path.exists():
            try:
                state, position = model_file.load_with_journal(
                    self.path, self._device, to_predict=self.read_only
                )
            except PerdureError as error:
                raise Refusal(503, str(error)) from error
            model = self.model.holding(state)
            _load_encoders(model, state.description)
            _solve(state)
            self.model, self._journal = model, position
            if not self.read_only:
                _prepare_for_lessons(state)
        else:  # The file was removed, so the next change writes all of it.
            self._journal = None
        self._seen = stamp

    def _stamp(self) -> tuple[object, ...]:
        """What another writer cannot leave as it was."""
        return tuple(map(_stamp_of, (self.path, journal.path_for(self.path))))


def _stamp_of(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _untaught() -> Refusal:
    return Refusal(409, "The model has no class yet. Teach it first.")


def _load_encoders(model: Model, description: InputDescription) -> None:
    """Opening an input loads them, so no request has to."""
    if description.encoders:
        blank = {"text": "", "images": b""}.get(description.kind, [None] * len(description.inputs))
        model.read(Inline([blank]), None, "ignored")


def _solve(state: State) -> None:
    """A learner may put off work until it is asked. No prediction is to wait for that."""
    if state.predicted:
        row = np.zeros((1, state.description.n_features))
        if not np.isfinite(state.logits(row)).all():
            raise PerdureError("Those numbers are too large for the model, which is as it was.")
        novelty_or_none(state, row)


def _prepare_for_lessons(state: State) -> None:
    """A file holds no factorisation. Leaving a row out needs the one that a lesson updates."""
    if names := state.class_names[:1]:
        row = np.zeros((1, state.description.n_features))
        with suppress(PerdureError):  # The learner has none.
            state.left_out(Rows(row, [tuple(names) if state.multi_label else names[0]]))
