"""Accuracy on held-out rows, measured in the background as the model learns."""

import hashlib
from itertools import takewhile
from os import PathLike
from typing import Any

from perdure.analysis.answers import best_guesses
from perdure.analysis.batches import label_set
from perdure.core.changes import Measure
from perdure.core.reading import row_keys
from perdure.core.state import State
from perdure.data.rows import Chunk
from perdure.errors import PerdureError
from perdure.service.background import GoOn
from perdure.service.live import LiveModel
from perdure.service.schemas import HeldOutState


class HeldOut:
    """A row of an untaught class counts as wrong, so all points of the curve can be compared."""

    def __init__(self, live: LiveModel, data: str | PathLike[str], reading: dict[str, Any]) -> None:
        self._live, self._source = live, live.model.read(data, None, "required", **reading)
        live.expect(self._source.description)
        self._chunks: list[Chunk] = []
        self._key, self._error = "", ""
        self._measured: State | None = None
        self._latest: tuple[tuple[int, float], ...] = ()

    def work(self, go_on: GoOn) -> None:
        if not (self._key or self._error):
            self._read(go_on)
        state, earlier = self._live.model.state, self._measured
        if not (self._key and state and state.predicted) or not go_on():
            return
        if earlier and (earlier.learner, earlier.classes) == (state.learner, state.classes):
            return
        if why := state.description.difference(self._source.description):
            raise PerdureError(f"The model does not fit {self._source.name}: {why}.")
        right = [
            label_set(guess) == label_set(label)
            for chunk in self._chunks
            for guess, label in zip(
                best_guesses(state, chunk.features), chunk.labels or [], strict=True
            )
        ]
        point = round(state.examples), round(sum(right) / len(right), 4)
        self._measured, self._latest = state, (point,)
        if not self._live.read_only and self._stored()[-1:] != self._latest:
            self._live.note(Measure(self._key, *point))

    def _read(self, go_on: GoOn) -> None:
        try:
            self._chunks = list(takewhile(lambda _: go_on(), self._source.chunks()))
        except (PerdureError, OSError) as error:
            self._error = str(error)
            raise
        digest = hashlib.blake2b(digest_size=10)
        for chunk in self._chunks:
            digest.update(b"".join(row_keys(self._source.description, chunk)))
            digest.update(ascii(chunk.labels).encode())
        self._key = digest.hexdigest()

    def _stored(self) -> tuple[tuple[int, float], ...]:
        state = self._live.model.state
        is_ours = state and state.predicted and state.labelling.held_out == self._key
        return state.labelling.accuracy if state and is_ours else ()

    def state(self) -> HeldOutState:
        points = self._latest if self._live.read_only else self._stored()
        return HeldOutState(
            name=self._source.name, accuracy=list(points), error=self._error or None
        )
