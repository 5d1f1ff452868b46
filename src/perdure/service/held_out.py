"""Accuracy on held-out rows, measured in the background as the model learns."""

import time
from itertools import takewhile
from os import PathLike
from typing import Any

from perdure.analysis.answers import best_guesses
from perdure.core.record import names_of
from perdure.core.state import State
from perdure.data.rows import Chunk
from perdure.errors import PerdureError
from perdure.service.background import GoOn
from perdure.service.live import LiveModel
from perdure.service.monitoring import Monitor
from perdure.service.schemas import Check, HeldOutState


class HeldOut:
    """A row of an untaught class counts as wrong, so all points of the curve can be compared."""

    def __init__(
        self, live: LiveModel, data: str | PathLike[str], reading: dict[str, Any], monitor: Monitor
    ) -> None:
        self._live, self._source = live, live.model.read(data, None, "required", **reading)
        live.expect(self._source.description)
        self._chunks: list[Chunk] = []
        self._monitor, self._error = monitor, ""
        self._measured: State | None = None

    def work(self, go_on: GoOn) -> None:
        if not (self._chunks or self._error):
            self._read(go_on)
        state, earlier = self._live.model.state, self._measured
        if not (self._chunks and state and state.predicted) or not go_on():
            return
        if earlier and (earlier.learner, earlier.classes) == (state.learner, state.classes):
            return
        if why := state.description.difference(self._source.description):
            raise PerdureError(f"The model does not fit {self._source.name}: {why}.")
        right = [
            names_of(guess) == names_of(label)
            for chunk in self._chunks
            for guess, label in zip(
                best_guesses(state, chunk.features), chunk.labels or [], strict=True
            )
        ]
        self._measured = state
        self._monitor.checked(
            Check(
                time=time.time(),
                version=getattr(state, "version", None),
                examples=state.examples,
                accuracy=sum(right) / len(right),
                precision=None,
                coverage=None,
            )
        )

    def _read(self, go_on: GoOn) -> None:
        try:
            self._chunks = list(takewhile(lambda _: go_on(), self._source.chunks()))
        except (PerdureError, OSError) as error:
            self._error = str(error)
            raise

    def state(self) -> HeldOutState:
        points = [(round(one.examples), one.accuracy) for one in self._monitor.timeline().checks]
        return HeldOutState(
            name=self._source.name, accuracy=list(points), error=self._error or None
        )
