"""The methods of `Model` that close the loop: what to label, what to doubt and what to trust."""

import copy
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from perdure.analysis.audit import ROWS_LISTED, Audit, audit
from perdure.analysis.batches import as_lesson, replayable
from perdure.analysis.calibrating import CalibrationReport, calibrate
from perdure.analysis.erasure import Erasure, remains
from perdure.analysis.suggestions import Suggestions, suggest, suggest_new, without_rows_of
from perdure.analysis.summary import summary
from perdure.classifier import Classifier, starting_point
from perdure.core.reading import cache_keys, lesson_rows
from perdure.core.state import State
from perdure.data.description import InputDescription
from perdure.data.rows import LabelUse, Source
from perdure.data.sources import Data
from perdure.encoders import feature_cache
from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.base import whole_number
from perdure.storage import locked, previous_version
from perdure.store.model_file import PathLike

MOST_LISTED = 1_000_000


class Reviewer(Classifier):
    """A classifier that reads its own data, and can say which of it needs a person's eye."""

    _saved_since_erasure: frozenset[Path] | None = None

    def read(
        self, data: Data, labels: Any = None, use: LabelUse = "required", **reading: Any
    ) -> Source:
        raise NotImplementedError

    def state_for(self, description: InputDescription) -> State:
        raise NotImplementedError

    def holding(self, state: State) -> Self:
        """Another model that holds `state`, and shares this one's loaded encoders."""
        return copy.copy(self)._hold(state)

    def novelty(self, data: Data, **reading: Any) -> np.ndarray:
        """How unlike everything taught each row is, from 0 to 1. An unusable row has NaN."""
        state, parts = self._taught, []
        for chunk in self.read(data, None, "ignored", **reading).chunks():
            parts.append(np.full(len(chunk.usable), np.nan))
            if chunk.usable.any():
                parts[-1][chunk.usable] = state.novelty(chunk.features)
        return np.concatenate(parts)

    def suggest(
        self,
        data: Data,
        n: int = 50,
        *,
        new: bool = False,
        skip: Iterable[Data] = (),
        **reading: Any,
    ) -> Suggestions:
        """The `n` rows of an unlabelled pool that are most worth labelling, varied and distinct.

        With `new` they are the typical rows of groups that may be classes which the model lacks.
        An untaught model gives a varied sample. A model keeps no rows, so list in `skip` the data,
        such as earlier sheets, whose rows are not to be picked again.
        """
        n = whole_number("n", n, 1, MOST_LISTED)
        if isinstance(skip, str | os.PathLike):
            skip = [skip]
        source = self.read(data, None, "ignored", **reading)
        state = self._taught if new else self.state_for(source.description)
        reader = self.holding(state)  # It reads by the pool's columns, if it has none yet.
        source = without_rows_of(source, (reader.read(one, None, "ignored") for one in skip))
        return (suggest_new if new else suggest)(state, source, n)

    def audit(
        self, data: Data, labels: Any = None, *, n: int = ROWS_LISTED, **reading: Any
    ) -> Audit:
        """The `n` rows whose labels are likeliest to be wrong, and the classes that look alike.

        Each row is scored by a fresh `exact` learner that was taught all the others. This model
        lends it only its columns and encoder, if it has any, and stays as it is.
        """
        n = whole_number("n", n, 1, MOST_LISTED)
        source = self.read(data, labels, "required", **reading)
        return audit(starting_point({"head": "exact"}, source.description, "cpu"), source, n)

    def calibrate(
        self, data: Data, labels: Any = None, *, precision: float | None = None, **reading: Any
    ) -> CalibrationReport:
        """Fit the confidence on labelled rows that were not taught, in place of any earlier fit.

        With `precision`, a share such as 0.95, it also stores the thresholds on confidence and
        novelty that reach it, and `predict` applies them. Rows of untaught classes are errors.
        """
        if precision is not None and not 0 < precision < 1:
            raise PerdureError(
                f"The precision is a share between 0 and 1, such as 0.95, unlike {precision}."
            )
        with self._writing:
            state = self._taught
            report = calibrate(state, self.read(data, labels, "required", **reading), precision)
            self._hold(replace(state, calibration=report.stored))
        return report

    def erase(
        self, data: Data, labels: Any = None, *, force: bool = False, **reading: Any
    ) -> Erasure:
        """Undo a lesson, wipe its rows from the feature cache, and say what remains of them.

        The next save to a file also deletes that file's previous version, which still holds them.
        Rows that an earlier undo subtracted are not subtracted again.
        """
        with self._writing:
            state, counts = self._taught, {}
            source = replayable(self.read(data, labels, "required", **reading))
            rows, keys = as_lesson(source), cache_keys(source)
            if state.history.mention(rows) or not state.subtractions.mention(rows):
                counts = self._subtract(lesson_rows(source), source.name, force)
            self._hold(replace(self._taught))  # `editing` saves only what has changed.
            self._saved_since_erasure = frozenset()
            return Erasure(counts, feature_cache.erase(keys), remains(self._taught))

    def save(self, path: PathLike) -> None:
        """Write the model file in one step, and keep the version that it replaces.

        The first save to a file after `erase` keeps none.
        """
        path, saved = Path(path).expanduser(), self._saved_since_erasure
        previous = previous_version(path)
        if saved is None or previous in saved:
            super().save(path)
            return
        with locked(path):
            super().save(path)
            previous.unlink(missing_ok=True)
        self._saved_since_erasure = saved | {previous}

    def info(self) -> dict[str, Any]:
        """Classes, counts, lessons, size, calibration, and what it retains, as plain values."""
        state = self._taught
        fit = asdict(state.calibration) | {"stale": _staleness(state)}
        del fit["classes"]
        return summary(state) | {"calibration": fit if fit["rows"] else None}

    def _hold(self, state: State) -> Self:
        if self._state and not _staleness(self._state):
            warn_if_stale(state)
        return super()._hold(state)


def _staleness(state: State) -> str | None:
    return state.calibration.staleness(state.class_names, state.examples)


def warn_if_stale(state: State) -> None:
    if why := _staleness(state):
        warnings.warn(
            f"The model's calibration is stale: {why} since. It still applies, but may not hold. "
            "Calibrate again.",
            PerdureWarning,
            stacklevel=3,
        )
