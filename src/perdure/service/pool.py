"""The pool of unlabelled items, in memory: which to label next, and learning from the rest."""

import io
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from perdure.analysis import suggest
from perdure.analysis.answers import novelty_or_none
from perdure.analysis.batches import pictures_of
from perdure.analysis.suggest import sureness_of
from perdure.core import changes
from perdure.core.calibration import recheck_calibration, staleness
from perdure.core.priors import MAX_POOL_ROWS
from perdure.core.record import row_keys
from perdure.core.state import State
from perdure.data.pictures import Picture, open_picture, picture_name
from perdure.data.rows import Rows, Source, rows_at_once
from perdure.errors import PerdureError
from perdure.service.background import GoOn
from perdure.service.limits import MAX_POOL_BYTES, MAX_POOL_ITEMS, Refusal
from perdure.service.live import Done, LiveModel, solve
from perdure_runtime.cells import column_key

PICTURE_SIDE = 480
SHOWN_CHARACTERS = 5_000
ITEMS_SHOWN, ROUND = 7, 10
GROUPS_SOUGHT, GROUPS_SHOWN, ITEMS_PER_GROUP = 16, 6, 10
SEARCHED_FOR_GROUPS = 4_000
RENEWED_AFTER = 0.05
"""The pool is learnt from again once this share of the model's examples has changed."""
_SCORED_AT_ONCE = 128

Places = Sequence[int] | np.ndarray


class ServedPool:
    """Rows with the same input are one item. Its id is its key in a model's record of rows.

    So an item keeps its label when the pool is sorted, moved or added to.

    Attributes:
        keys: uint64 [items], in the order of the data.
        features: [items, features].
        places: each id's position in those.
    """

    def __init__(self, source: Source, path: Path, go_on: GoOn) -> None:
        self.description, self.places = source.description, dict[str, int]()
        runs, parts, size = [], [], 0
        item_of: list[int] = []
        for rows in takewhile(lambda _: go_on(), source.rows()):
            used, known = rows.take(rows.usable), len(self.places)
            ids = (f"{key:016x}" for key in row_keys(source, used).tolist())
            items = [self.places.setdefault(one, len(self.places)) for one in ids]
            places, firsts = np.unique(items, return_index=True)
            parts.append(source.featurise(used.take(firsts[places >= known])))
            runs.append(rows)
            item_of += items
            if len(item_of) > MAX_POOL_ITEMS or (size := size + parts[-1].nbytes) > MAX_POOL_BYTES:
                raise PerdureError(
                    f"A pool may have {MAX_POOL_ITEMS:,} rows, with {MAX_POOL_BYTES / 1e9:.0f} GB "
                    f"of features, and {source.name} has more. `perdure suggest` picks from a pool "
                    "of any size."
                )
        if not self.places:
            raise PerdureError(f"{source.name} has no row that can be used.")
        self.features = np.concatenate(parts)
        self.keys = np.array([int(one, 16) for one in self.places], np.uint64)
        self._rows = _joined(runs)
        if (
            path.is_dir()
            and (pictures := pictures_of(source, self._rows))
            and len(source.header) == 1
        ):
            # A download shows nothing of this machine, and can be taught from beside the pool.
            beside = path / ".."
            self._rows = replace(self._rows, cells=[[os.path.relpath(x, beside)] for x in pictures])
        usable = np.flatnonzero(self._rows.usable)
        self._item_of = np.zeros(len(self._rows), np.int64)
        self._item_of[usable] = item_of
        self._row_of = usable[np.unique(item_of, return_index=True)[1]]
        self._source = replace(
            source, featurise=lambda rows: self.features[self._item_of[rows.positions]]
        )

    def find(self, ids: Iterable[str]) -> list[int]:
        try:
            return [self.places[one] for one in dict.fromkeys(ids)]
        except KeyError as error:
            raise Refusal(404, f"The pool has no item {error}.") from None

    def source(self, places: Places | None = None, **columns: Any) -> Source:
        """These items, or every row as it was read, as data that needs no encoder."""
        rows = self._rows if places is None else self._rows.take(self._row_of[places])
        rows, step = replace(rows, **columns), rows_at_once(self.description)

        def runs() -> Iterator[Rows]:
            for start in range(0, len(rows), step):
                yield rows.take(np.arange(start, min(start + step, len(rows))))

        return replace(self._source, rows=runs, labelled=rows.labels is not None)

    def cells(self, place: int) -> Sequence[str]:
        return self._rows.cells[self._row_of[place]]

    def shown(self, place: int) -> dict[str, Any]:
        """What the model reads of an item: its first text, its first picture and other cells."""
        inputs = self.description.inputs
        first = {column.role: column for column in reversed(inputs) if column.encoder}
        others = {column_key(column.name) for column in inputs if column not in first.values()}
        is_bare = others == {""}  # An array has nothing to show but the row's number.
        text, picture = self._first("text", place), self._first("image", place)
        return {
            "id": f"{self.keys[place]:016x}",
            "text": text[:SHOWN_CHARACTERS] if text else None,
            "picture": None if picture is None else _name_of(picture),
            "cells": [
                (name, cell[:SHOWN_CHARACTERS])
                for name, cell in zip(self._source.header, self.cells(place), strict=True)
                if is_bare or column_key(name) in others
            ],
        }

    def picture(self, item: str) -> bytes:
        """An item's picture as a small JPEG, since browsers cannot show every format."""
        if (picture := self._first("image", *self.find([item]))) is None:
            raise Refusal(404, f"The item {item!r} has no picture.")
        image, content = open_picture(picture), io.BytesIO()
        image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        image.save(content, "JPEG", quality=88)
        return content.getvalue()

    def _first(self, role: str, place: int) -> Any:
        columns = zip(self.description.inputs, self._rows.inputs, strict=False)
        found = (values for one, values in columns if one.role == role and self._rows.block is None)
        return next((values[self._row_of[place]] for values in found), None)


def _joined(runs: list[Rows]) -> Rows:
    """One run, whose positions count from 0. What is labelled on the page weighs 1."""

    def joined(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)
        return None if parts[0] is None else list(chain.from_iterable(parts))

    names = {field.name for field in fields(Rows)} - {"positions", "inputs", "labels", "weights"}
    return Rows(
        positions=np.arange(sum(map(len, runs))),
        inputs=tuple(map(joined, zip(*(rows.inputs for rows in runs), strict=True))),
        **{name: joined([getattr(rows, name) for rows in runs]) for name in names},
    )


def _name_of(picture: Picture) -> str:
    name = picture.name if isinstance(picture, Path) else picture_name(picture)
    return name.encode(errors="replace").decode()  # A file's name can hold any bytes.


class Sampler:
    """Uncertainty sampling by the rule of `suggest`, without scoring the whole pool at each label.

    It keeps a short queue, filled from the latest scores. `rescore` renews those a slice at a time.
    """

    def __init__(self, features: np.ndarray, state: State) -> None:
        self._features, self._sureness = features, np.zeros(len(features))
        self._random, self._lock = np.random.default_rng(0), threading.Lock()
        self._queue: list[int] = []
        self._state, self._cursor, self.stale = state, 0, len(features)

    def rescore(self) -> None:
        with self._lock:
            if not self.stale:
                return
            span = slice(self._cursor, min(self._cursor + _SCORED_AT_ONCE, len(self._features)))
            self.stale = max(self.stale - (span.stop - span.start), 0)
            self._cursor, state = span.stop % len(self._features), self._state
        self._sureness[span] = sureness_of(state, self._features[span])

    def next(self, state: State, is_open: np.ndarray, first: list[int]) -> list[int]:
        """The head of the queue, with `first` put before it. `is_open` is bool [items]."""
        with self._lock:
            if state.learner is not self._state.learner:
                self._state, self.stale = state, len(self._features)
            queue = [place for place in dict.fromkeys([*first, *self._queue]) if is_open[place]]
            if len(queue) < ITEMS_SHOWN:
                others = self._random.permutation(np.setdiff1d(np.flatnonzero(is_open), queue))
                least_sure = np.argsort(self._sureness[others], kind="stable")
                rows = others[least_sure[: suggest.candidates(ROUND)]]
                picks = suggest.worth_labelling(
                    self._features[rows], self._sureness[rows], ROUND, state.description.blocks
                )
                queue += rows[picks].tolist()
            self._queue = queue
            return queue[:ITEMS_SHOWN]

    def groups(self, state: State, is_open: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The largest groups of unfamiliar open items: each one's size, and its most typical."""
        with self._lock:
            rows = self._random.permutation(np.flatnonzero(is_open))[:SEARCHED_FOR_GROUPS]
        if not len(rows):
            return []
        features, novelty = self._features[rows], np.zeros(len(rows))
        if state.predicted:
            told = novelty_or_none(state, features)
            novelty = -sureness_of(state, features) if told is None else told
        # A small pool gets few groups, or each would have one item.
        sought = min(GROUPS_SOUGHT, -(-len(rows) // (2 * ITEMS_PER_GROUP)))
        found = suggest.unfamiliar_groups(
            features,
            novelty,
            sought * ITEMS_PER_GROUP,
            state.description.blocks,
            rows_per_group=ITEMS_PER_GROUP,
        )
        return [(size, rows[typical[:ITEMS_PER_GROUP]]) for size, typical in found[:GROUPS_SHOWN]]


class SelfTraining:
    """Learns from the pool as `learn --pool` does, but on a copy, so that no label waits for it.

    The lessons that come meanwhile are made on the copy too, and it then takes the model's place.
    """

    def __init__(self, live: LiveModel) -> None:
        self._live, self._first = live, live.model.state.version if live.model.state else 0
        self._meanwhile: list[Done] | None = None
        self._learnt: State | None = None
        live.on_done.append(self._note)

    def _note(self, done: Done) -> None:
        if (meanwhile := self._meanwhile) is not None:
            meanwhile.append(done)

    def renew(self, pool: ServedPool) -> None:
        meanwhile = self._meanwhile = list[Done]()
        try:
            base = self._live.model.state
            if base and self._is_due(base) and not base.description.difference(pool.description):
                self._renew(base, pool, meanwhile)
        finally:
            self._meanwhile = None

    def _is_due(self, state: State) -> bool:
        if not (state.description.encoder and state.learner.reads_names and state.predicted):
            return False
        if state.version == self._first and (state.examples or state.pool):
            return False  # Serving alone changes no answer of a taught model.
        if state.calibration.rows and not staleness(state):  # A new pool would void it.
            return False
        if not (learnt := self._learnt) or (learnt.pool, learnt.names) != (state.pool, state.names):
            return True
        since = takewhile(lambda event: event.version > learnt.version, reversed(state.history))
        # What was taken out must not live on in what the pool was taken for.
        sizes = [one.examples if one.kind == "learn" else np.inf for one in since]
        return sum(sizes) > RENEWED_AFTER * state.examples

    def _renew(self, base: State, pool: ServedPool, meanwhile: list[Done]) -> None:
        untaught = np.flatnonzero(~base.record.holds(pool.keys))
        features = pool.features[untaught[np.argsort(pool.keys[untaught])[:MAX_POOL_ROWS]]]
        learnt = copy = changes.apply(base, changes.Pool(features))
        solve(copy)
        for done in meanwhile:  # It grows while it is read.
            if done.before and done.after and done.before.learner is base.learner:
                for change in done.changes:
                    copy = changes.apply(copy, change)
                base = done.after
                solve(copy)
        self._live.amend(renewed := _Renewed(base, copy, threading.Event())).result()
        if renewed.is_made.is_set():
            self._learnt = learnt
            saved = {"pool": {"version": base.version}}  # With a note, the next fold saves it.
            self._live.submit(lambda _: None, notes=saved).result()


class _Renewed(changes.Change, frozen=True):
    """The learner of `copy`, unless the model has moved on from `base`."""

    base: State
    copy: State
    is_made: threading.Event

    def made(self, state: State) -> State:
        if state.learner is not self.base.learner:
            return state
        self.is_made.set()
        after = replace(state, learner=self.copy.learner, pool=self.copy.pool)
        return recheck_calibration(after, outdated="its pool")
