"""Labelling a pool: what is shown, and the change to the model that each action stands for."""

import copy
import io
from collections.abc import Sequence
from itertools import takewhile
from os import PathLike
from typing import Any

import numpy as np

from perdure.core.changes import Part, Teach
from perdure.core.record import names_of
from perdure.core.state import Event, State
from perdure.data.labels import label_text
from perdure.errors import PerdureError
from perdure.model import Model
from perdure.service import page_schemas as schemas
from perdure.service.background import GoOn
from perdure.service.chooser import Chooser
from perdure.service.limits import Refusal
from perdure.service.live import LiveModel
from perdure.service.pool import Pool
from perdure.service.schemas import Answer
from perdure.service.served import scored

LESSON_NAME = "the page"
RANKED = 5
_NO_GUESS = Answer(label=None, confidence=None, novelty=None, ranking=[])


class Desk:
    """A pool beside a live model. It is opened at once, and `work` encodes it."""

    def __init__(
        self,
        live: LiveModel,
        data: str | PathLike[str],
        reading: dict[str, Any],
        pixels: schemas.Pixels | None = None,
    ) -> None:
        self._live, self.pixels = live, pixels
        self._encoded, self._error = 0.0, ""
        self._ready: tuple[Pool, Chooser] | None = None
        reader = copy.copy(live.model)
        reader.progress = self._progress
        self._source = reader.read(data, None, "ignored", **reading)
        live.expect(self._source.description)

    def _progress(self, activity: str, done: float, total: float) -> None:
        self._encoded = min(done / max(total, 1), 1)

    def work(self, go_on: GoOn) -> None:
        """Encode the pool the first time, and from then on keep its scores up to date."""
        if self._ready:
            self._ready[1].rescore()
        elif not self._error:
            try:
                pool = Pool(self._source, takewhile(lambda _: go_on(), self._source.chunks()))
                chooser = Chooser(pool.features, self._state(self._live.model))
                while chooser.stale and go_on():
                    chooser.rescore()
                self._ready = pool, chooser
            except (PerdureError, OSError) as error:
                self._error = str(error)
                raise

    @property
    def pool(self) -> Pool:
        return self._parts[0]

    @property
    def _parts(self) -> tuple[Pool, Chooser]:
        if not self._ready:
            if self._error:
                raise Refusal(409, self._error)
            raise Refusal(429, "The pool is still being encoded. Try again soon.")
        return self._ready

    def _state(self, model: Model) -> State:
        state = model.state
        assert state is not None  # The pool has settled the model's input.
        if why := state.description.difference(self._source.description):
            raise Refusal(409, f"The model file was replaced, and does not fit the pool: {why}.")
        return state

    def _marks(self, state: State) -> dict[str, tuple[str, ...] | None]:
        """The labels of each item of this pool that has been dealt with. None is a skip."""
        found = state.record.taught(np.array([int(x, 16) for x in self.pool.ids], np.uint64))
        marks = {x: None for x in self._live.notes.get("skipped", {}) if x in self.pool.places}
        pairs = zip(self.pool.ids, found.label.tolist(), strict=True)
        return marks | {name: state.record.labels[label].now for name, label in pairs if label}

    def _open(self, state: State) -> np.ndarray:
        is_open = np.ones(len(self.pool.ids), bool)
        is_open[self.pool.find(self._marks(state))] = False
        return is_open

    # Showing

    def state(self) -> schemas.PoolState:
        name = self._source.name.encode(errors="replace").decode()
        progress = schemas.PoolState(name=name, ready=False, encoded=self._encoded)
        if not self._ready:
            return progress.model_copy(update={"error": self._error or None})
        try:
            state = self._state(self._live.model)
        except Refusal as error:
            return progress.model_copy(update={"error": str(error)})
        marks = list(self._marks(state).values())
        progress.ready, progress.size = True, len(self.pool.ids)
        progress.skipped, progress.labelled = marks.count(None), len(marks) - marks.count(None)
        return progress

    def next(self, first: list[str]) -> schemas.Items:
        (pool, chooser), state = self._parts, self._state(self._live.model)
        places = chooser.next(state, self._open(state), pool.find(first))
        return schemas.Items(items=self._items(places))

    def groups(self) -> schemas.Groups:
        state = self._state(self._live.model)
        found = self._parts[1].groups(state, self._open(state))
        groups = [schemas.Group(size=size, items=self._items(places)) for size, places in found]
        return schemas.Groups(groups=groups)

    def _items(self, places: Sequence[int]) -> list[schemas.Item]:
        pool, live = self.pool, self._live
        answers: Sequence[Answer | None] = [None] * len(places)
        if live.model.classes:
            found = scored(self._state(live.model), pool.source_of(places))
            answers = [one.answer(RANKED) for one in found]
        items = []
        for place, answer in zip(places, answers, strict=True):
            shown = pool.shown(place)
            if self.pixels:
                shown |= {"pixels": pool.features[place].tolist(), "cells": []}
            items.append(schemas.Item(**dict(answer or _NO_GUESS), **shown))
        return items

    def labels_csv(self) -> str:
        file = io.StringIO()
        self.pool.write_labels(file, self._marks(self._state(self._live.model)))
        return file.getvalue()

    def predictions_csv(self) -> str:
        model, file = self._live.taught, io.StringIO()
        self._state(model)
        model.answers(self.pool.whole()).write_csv(file)
        return file.getvalue()

    # Changing

    def labelling(self, model: Model, verdict: schemas.Verdict) -> None:
        items = tuple(dict.fromkeys(verdict.items))
        if verdict.labels is not None:
            labels = names_of(label_text(one, "The request") for one in verdict.labels)
            keys = np.array([int(item, 16) for item in items], np.uint64)
            features = self.pool.features[self.pool.find(items)]
            part = Part(features, np.ones(len(keys)), keys, [labels] * len(keys))
            with model._changing(self._state(model)) as draft:
                draft.apply(Teach([part], event=Event.now("learn", LESSON_NAME)))
