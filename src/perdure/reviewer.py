"""The methods of `Model` that read data and ask the model about it."""

import copy
import os
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from perdure.analysis.answers import Answers, Prediction, answers_for, for_every_row
from perdure.analysis.audit import ROWS_LISTED, Audit, audit
from perdure.analysis.batches import Encoded
from perdure.analysis.calibrate import CalibrationReport, calibrate
from perdure.analysis.compare import compare
from perdure.analysis.evaluate import Evaluation, evaluate, warn_all_taught
from perdure.analysis.explain import Explanations, explain
from perdure.analysis.suggest import Suggestions, suggest
from perdure.classifier import Classifier, Draft, starting_point, warn
from perdure.core.calibration import stale_notice
from perdure.core.changes import Calibrate
from perdure.core.state import HistoryEntry, State
from perdure.data.description import InputDescription
from perdure.data.options import ReadOptions
from perdure.data.rows import UNSURE, LabelUse, Source
from perdure.data.sources import Data
from perdure.encoders.featuriser import open_source
from perdure.errors import PerdureError, unknown
from perdure.export.rows import save_features, sorted_into
from perdure.learners.base import whole_number
from perdure.progress import Progress
from perdure.storage import PathLike

Labels = Any
MOST_LISTED = 1_000_000


class Reviewer(Classifier):
    """A classifier that reads its own data, answers, and can say what needs a person's eye."""

    progress: Progress
    _keywords: dict[str, Any]
    _device: str

    def answers(
        self,
        data: Data,
        *,
        top: int = 1,
        min_confidence: float | None = None,
        novelty: bool = False,
        sort_into: PathLike | None = None,
        unknown: str = UNSURE,
        **reading: Any,
    ) -> Answers:
        """Each row's label and its `top` classes with their probabilities, as a stream.

        Args:
            min_confidence: the least probability for an answer, in place of stored thresholds.
            novelty: whether to say how unlike everything taught each row is.
            sort_into: a folder, in which each picture is copied to a folder named after its class,
                or after `unknown`. Nothing is overwritten.
        """
        state = self._taught
        warn_if_stale(state)
        source = self.read(data, None, "ignored", **reading)
        answers = answers_for(state, source, top, min_confidence, novelty)
        return answers if sort_into is None else sorted_into(answers, data, sort_into, unknown)

    def predict(
        self, data: Data, *, min_confidence: float | None = None, **options: Any
    ) -> list[Prediction | None]:
        """Each row's label, or None if it fails a threshold or cannot be used.

        A multi-label model gives a list for each row. The keywords are those of `answers`.
        """
        return [one.label for one in self.answers(data, min_confidence=min_confidence, **options)]

    def predict_proba(self, data: Data, **reading: Any) -> np.ndarray:
        """Probabilities [rows, classes]. A row that cannot be used has NaN."""
        state, source = self._taught, self.read(data, None, "ignored", **reading)
        return for_every_row(state, source, state.probabilities, len(state.predicted))

    def explain(self, data: Data, *, examples: Data | None = None, **reading: Any) -> Explanations:
        """The words, regions or columns that most favour each row's answer, as a stream.

        `examples` is any data, with labels or without. The taught rows in it that pushed each
        answer most are then given too. It is read by the model's columns.
        """
        state, source = self._taught, self.read(data, None, "ignored", **reading)
        warn_if_stale(state)
        taught = None if examples is None else self.read(examples, None, "ignored", cache=True)
        return explain(state, source, taught)

    def evaluate(
        self, data: Data, labels: Labels = None, *, against: Self | None = None, **reading: Any
    ) -> Evaluation:
        """Accuracy, calibration, each class's figures, and precision against coverage.

        Taught rows are left out and counted, unless all are. `against` is another model, such as
        an earlier version, to list what was fixed and broken.
        """
        warn_if_stale(state := self._taught)
        if against and against._taught.multi_label != state.multi_label:
            raise PerdureError("The models cannot be compared: only one is a multi-label model.")
        rows = Encoded(self.read(data, labels, "required", **reading))
        evaluation = evaluate(state := _recognising(state, rows.source), rows)
        if evaluation.all_taught:
            warn_all_taught(rows.name, "These are the figures of taught rows.")
        if against is None:
            return evaluation
        other, theirs = against._taught, None
        if state.description.difference(other.description):
            theirs = Encoded(against.read(data, labels, "required", **reading))
        return replace(evaluation, against=compare(other, state, rows, theirs))

    def embed(
        self, data: Data, path: PathLike, labels: Labels = None, **reading: Any
    ) -> tuple[int, int]:
        """Save the features of `data` as an `.npz` file, and give their shape.

        An untaught model serves too, and uses `encoder` or the default one.
        """
        out = named_as(path, ".npz")
        return save_features(out, self.read(data, labels, "optional", cache=True, **reading))

    def novelty(self, data: Data, **reading: Any) -> np.ndarray:
        """How unlike everything taught each row is, from 0 to 1. An unusable row has NaN."""
        state, source = self._taught, self.read(data, None, "ignored", **reading)
        return for_every_row(state, source, state.novelty)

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
        An untaught model gives a varied sample. Taught rows are never picked, and nor are those
        of the data in `skip`, such as sheets that are still being filled in.
        """
        n = whole_number("n", n, 1, MOST_LISTED)
        if isinstance(skip, str | os.PathLike):
            skip = [skip]
        source = self.read(data, None, "ignored", cache=True, **reading)
        state = self._taught if new else self.state_for(source.description)
        state.require_record()
        reader = self.holding(state)  # It reads by the pool's columns, if it has none yet.
        return suggest(state, source, n, new, (reader.read(x, None, "ignored") for x in skip))

    def audit(
        self, data: Data, labels: Any = None, *, n: int = ROWS_LISTED, **reading: Any
    ) -> Audit:
        """The `n` rows whose labels are likeliest to be wrong, and the classes that look alike.

        Each row is scored by an `exact` learner that was taught all the others. If this model is
        one, and has a record of all its rows, they count among the others. It stays as it is.
        """
        n = whole_number("n", n, 1, MOST_LISTED)
        source = self.read(data, labels, "required", **reading)
        state = self.state_for(source.description)
        is_whole = state.stored_bytes is None and not state.unknown_examples
        if not (is_whole and state.settings.name == "exact" and state.description.identifies_rows):
            state = starting_point({"head": "exact"}, source.description, "cpu")
        return audit(state, source, n)

    def calibrate(
        self, data: Data, labels: Any = None, *, precision: float | None = None, **reading: Any
    ) -> CalibrationReport:
        """Fit the confidence on labelled rows that were not taught, in place of any earlier fit.

        With `precision`, a share such as 0.95, it also stores the thresholds on confidence and
        novelty that reach it, and `predict` applies them. Rows of untaught classes are errors,
        and taught rows are left out.
        """
        if precision is not None and not 0 < precision < 1:
            raise PerdureError(
                f"The precision is a share between 0 and 1, such as 0.95, unlike {precision}."
            )
        with self._changing() as draft:
            source = self.read(data, labels, "required", **reading)
            report = calibrate(_recognising(draft.state, source), Encoded(source), precision)
            if not report.all_taught:
                event = HistoryEntry.now("calibrate", f"on {source.name}")
                draft.apply(Calibrate(report.stored, event=event))
        return report

    # For the service and the commands

    @property
    def state(self) -> State | None:
        return self._state

    def holding(self, state: State) -> Self:
        """Another model that holds `state`."""
        return copy.copy(self)._hold(state)

    def state_for(self, description: InputDescription) -> State:
        """What a lesson of such input builds on: the model's state, or that of nothing."""
        if not (state := self._state):
            return starting_point(self._keywords, description, self._device)
        return (
            state if description == state.description else replace(state, description=description)
        )

    def read(
        self,
        data: Data | Source,
        labels: Labels = None,
        use: LabelUse = "required",
        *,
        sample_weight: Any = None,
        cache: bool = False,
        teaching: bool = False,
        **reading: Any,
    ) -> Source:
        """`data`, by the columns and the encoder that the model remembers.

        Its features are stored only with `cache`, or where it is read for `teaching`.
        """
        if isinstance(data, Source):
            return data
        state = self._state
        # A lesson or an undo follows renames itself, and is recognised by its labels as written.
        spellings = state.spellings if state else {}
        return open_source(
            data,
            self._options(reading),
            labels=labels,
            weights=sample_weight,
            known=state.description if state else None,
            classes=list(spellings) if teaching or use == "optional" else spellings,
            label_use=use,
            cache=cache or teaching,
            teaching=teaching,
            progress=self.progress,
        )

    def _options(self, reading: dict[str, Any]) -> ReadOptions:
        valid = [field.name for field in fields(ReadOptions)]
        for name in reading.keys() - valid:
            raise unknown("option", name, valid)
        return replace(ReadOptions(device=self._device), **reading)


def _recognising(state: State, source: Source) -> State:
    """To score with: it knows the rows of `source` that were a lesson before there was a record."""
    draft = Draft(replace(state, stored_bytes=None))
    return replace(state, record=draft.state.record) if draft.recognise(source) else state


def warn_if_stale(state: State) -> None:
    if notice := stale_notice(state):
        warn(notice)


def named_as(path: PathLike, suffix: str) -> Path:
    """Insisting on the ending keeps swapped arguments from overwriting a model or data."""
    if Path(path).suffix.lower() != suffix:
        raise PerdureError(f"The file to write must end in {suffix}, unlike {path}.")
    return Path(path).expanduser()
