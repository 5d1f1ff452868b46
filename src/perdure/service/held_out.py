"""Measuring each version on held-out rows, and renewing its calibration, in the background."""

import time
from dataclasses import replace
from itertools import takewhile
from typing import Any

from perdure.analysis.batches import Encoded
from perdure.analysis.calibrate import renewed
from perdure.analysis.evaluate import measure
from perdure.core.calibration import Calibration, staleness
from perdure.core.changes import Calibrate
from perdure.core.state import State
from perdure.errors import PerdureError
from perdure.model import Model
from perdure.service.background import GoOn
from perdure.service.live import LiveModel
from perdure.service.monitoring import Monitor
from perdure.service.schemas import Check, HeldOutState
from perdure.storage import PathLike


class HeldOut:
    def __init__(
        self, live: LiveModel, data: PathLike, reading: dict[str, Any], monitor: Monitor
    ) -> None:
        self._live, self._data, self._monitor = live, data, monitor
        self._source = live.model.read(data, None, "required", **reading)
        live.expect(self._source.description)
        self._rows: Encoded | None = None
        self._first = live.model.state.version if live.model.state else 0
        self._seen: object = None
        self._missing: list[str] = []
        self._error: str | None = None

    def work(self, go_on: GoOn) -> None:
        model = self._live.model
        if not (state := model.state) or self._seen == (state.learner, state.version):
            return
        self._seen, self._error = (state.learner, state.version), None
        try:
            if state.description.difference(self._source.description):  # As after an upgrade.
                self._source, self._rows = model.read(self._data, None, "required"), None
            if self._rows is None:
                rows = takewhile(lambda _: go_on(), self._source.rows())
                self._rows = Encoded(replace(self._source, rows=lambda: rows), whole=True)
            labels = {name for one in self._rows for names in one.labels(state) for name in names}
            self._missing = sorted(labels.difference(state.names))
            if state.predicted and go_on():
                self._check(state, self._rows)
        except (PerdureError, OSError) as error:
            self._error = str(error)
            raise

    def _check(self, state: State, rows: Encoded) -> None:
        # The calibration that the service was started with stays until there is a reason.
        is_due = not self._live.read_only and (staleness(state) or state.version != self._first)
        if is_due and (fit := renewed(state, rows)):
            self._live.submit(lambda model: _recalibrate(model, fit)).result()
            state = replace(state, calibration=fit)
        found = measure(state, rows)
        if found.all_taught:
            raise PerdureError(f"Every row of {rows.name} has been taught, so none is held out.")
        self._monitor.checked(
            Check(
                time=time.time(),
                version=state.version,
                examples=state.examples,
                accuracy=found.accuracy,
                precision=found.precision,
                coverage=found.coverage,
            )
        )

    def state(self) -> HeldOutState:
        points = [(round(one.examples), one.accuracy) for one in self._monitor.timeline().checks]
        return HeldOutState(
            name=self._source.name, accuracy=points, missing=self._missing, error=self._error
        )


def _recalibrate(model: Model, fit: Calibration) -> None:
    """Unless someone has asked for another precision meanwhile."""
    if (state := model.state) and state.calibration.precision == fit.precision:
        model.apply(Calibrate(fit))
