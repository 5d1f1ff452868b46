"""`Model`: a classifier with its encoder and input columns, as a model file holds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from perdure.analysis.answers import Answers, Prediction, answers_for
from perdure.analysis.batches import replayable, spans
from perdure.analysis.comparison import compare, require_harmless
from perdure.analysis.embedding import save_features
from perdure.analysis.evaluation import Evaluation, evaluate
from perdure.analysis.report import LessonReport, Sample
from perdure.analysis.sorting import sorted_into
from perdure.classifier import (
    chosen_settings,
    conflict,
    lesson_taught,
    starting_point,
)
from perdure.core.reading import lesson_rows
from perdure.core.state import State
from perdure.data.description import InputDescription
from perdure.data.rows import LabelUse, ReadOptions, Source
from perdure.data.sources import Data
from perdure.data.spreadsheets import UNSURE
from perdure.devices import checked_device
from perdure.encoders.featuriser import open_source
from perdure.encoders.kept import Encoders
from perdure.errors import PerdureError, unknown
from perdure.export.bundle import export_bundle
from perdure.learners.base import LearnerSettings
from perdure.progress import Progress, silent
from perdure.reviewer import Reviewer, warn_if_stale
from perdure.store import model_file
from perdure.store.model_file import PathLike

if TYPE_CHECKING:
    from perdure.estimator import ContinualClassifier

Labels = Any
MAX_DROP = 1.0


class Model(Reviewer):
    """Learns classes from texts, pictures and tables. Each command is one of its methods.

    Wherever a method takes `data`, that is a file, a folder, a data frame, an array, or a list of
    texts, pictures or records; `labels` and `sample_weight` go with data in memory. Further
    keywords say how to read it, as the commands' flags do: `label`, `text`, `ignore`, `encoder`
    and the other fields of `ReadOptions`. The model remembers its columns and encoder, and gives
    every label back as text. A call that is refused or interrupted leaves it exactly as it was.

    Args:
        head, method: as for `ContinualClassifier`.
        device: `cpu`, `cuda` or `auto`, for the encoder and the learner.
        progress: called as `progress(activity, done, total)` while data is read.
        settings: `width`, `scaling`, `hidden`, `lr`, `batch_size` and `epochs` as for
            `ContinualClassifier`, and `seed` for its `random_state`.
    """

    def __init__(
        self,
        head: str | LearnerSettings = "exact",
        method: Any = "naive",
        *,
        device: str = "cpu",
        progress: Progress = silent,
        **settings: Any,
    ) -> None:
        self._keywords = {"head": head, "method": method, **settings}
        chosen_settings(self._keywords)
        self._device, self._encoders = checked_device(device), Encoders()
        self.progress = progress

    def __repr__(self) -> str:
        state = self._state
        if not (state and state.labels):
            return f"<Model {chosen_settings(self._keywords)[0]}, not taught yet>"
        return f"<Model {state.settings.stored()['head']}: {state}>"

    @property
    def classes(self) -> list[str]:
        """The classes that are predicted, in the order of `predict_proba`'s columns."""
        state = self._state
        return state.class_names if state else []

    @property
    def description(self) -> InputDescription:
        """The columns and the encoder that the model remembers."""
        return self._taught.description

    @property
    def classifier(self) -> "ContinualClassifier":
        """A copy of the model as a scikit-learn estimator, which takes features."""
        from perdure.estimator import estimator_around

        return estimator_around(self._taught, self._device)

    def learn(
        self,
        data: Data,
        labels: Labels = None,
        *,
        force: bool = False,
        check: Data | None = None,
        check_labels: Labels = None,
        max_drop: float | None = None,
        **reading: Any,
    ) -> LessonReport:
        """Learn one lesson. One that was taught before is left out, unless it is forced.

        With labelled rows to `check` on, it raises `HarmfulLessonError` and learns nothing if the
        accuracy of the model's classes on them would fall by more than `max_drop` points (1).
        """
        if max_drop is not None and (check is None or not 0 <= max_drop <= 100):
            raise PerdureError("The largest drop is from 0 to 100 points, and needs rows to check.")
        with self._writing:
            source = self.read(data, labels, "required", **reading)
            before, sample = self.state_for(source.description), Sample()
            checked = comparison = None
            if check is not None and before.labels:  # A first lesson has nothing to harm.
                checked = replayable(self.read(check, check_labels))
            lesson, repeats = sample.watching(lesson_rows(source)), "forced" if force else "skipped"
            after, counts = lesson_taught(before, lesson, source.name, repeats)
            if after is before:
                return LessonReport()
            if checked:
                comparison = compare(before, after, checked)
                require_harmless(
                    comparison, MAX_DROP if max_drop is None else max_drop, checked.name
                )
            report = sample.report(before, after, counts, comparison)
            self._hold(after)
        return report

    def undo(
        self, data: Data, labels: Labels = None, *, force: bool = False, **reading: Any
    ) -> dict[str, float]:
        """Subtract a lesson exactly, and give its examples per label.

        With `force` the rows need not be a whole lesson, but each must have been taught.
        """
        _ = self._taught
        source = self.read(data, labels, "required", **reading)
        return self._subtract(lesson_rows(source), source.name, force)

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
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise PerdureError(f"The least confidence runs from 0 to 1, unlike {min_confidence}.")
        if top < 1:
            raise PerdureError(f"top must be at least 1, not {top}.")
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
        state, parts = self._taught, []
        for chunk in self.read(data, None, "ignored", **reading).chunks():
            rows = np.flatnonzero(chunk.usable)
            parts.append(np.full((len(chunk.usable), len(state.predicted)), np.nan))
            for span in spans(len(rows), len(state.labels)):
                parts[-1][rows[span]] = state.probabilities(chunk.features[span])
        return np.concatenate(parts)

    def evaluate(
        self, data: Data, labels: Labels = None, *, against: "Model | None" = None, **reading: Any
    ) -> Evaluation:
        """Accuracy, calibration, each class's figures, and precision against coverage.

        `against` is another model, such as an earlier version, to list what was fixed and broken.
        """
        state = self._taught
        warn_if_stale(state)
        source = self.read(data, labels, "required", **reading)
        if against is None:
            return evaluate(state, source)
        other, source, for_other = against._taught, replayable(source), None
        if other.multi_label != state.multi_label:
            raise PerdureError("The models cannot be compared: only one is a multi-label model.")
        if state.description.difference(other.description):
            for_other = against.read(data, labels, "required", **reading)
        evaluation = evaluate(state, source)
        return replace(evaluation, against=compare(other, state, source, for_other))

    def embed(
        self, data: Data, path: PathLike, labels: Labels = None, **reading: Any
    ) -> tuple[int, int]:
        """Save the features of `data` as an `.npz` file, and give their shape.

        An untaught model serves too, and uses `encoder` or the default one.
        """
        out = _named_as(path, ".npz")
        return save_features(out, self.read(data, labels, "optional", **reading))

    def require_settings(self, **settings: Any) -> None:
        """Refuse settings other than the model's own, which cannot change after a lesson."""
        if state := self._state:
            why = conflict(state.settings, state.seed, settings, state.learner.problem)
        else:
            why = conflict(*chosen_settings(self._keywords), settings)
        if why:
            raise PerdureError(
                f"The model was set up with {why}. Start a new model to change that."
            )

    def export(self, path: PathLike, *, bundle: bool = False) -> None:
        """Write one ONNX file from features to probabilities, with the class names inside.

        With `bundle`, write a folder from which `perdure_runtime` predicts raw inputs.
        """
        if bundle:
            export_bundle(Path(path).expanduser(), self._taught, self._encoders)
        else:
            super().export(_named_as(path, ".onnx"))

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: str = "cpu",
        progress: Progress = silent,
        *,
        to_predict: bool = False,
    ) -> Self:
        """Read a model file. `to_predict` skips the sums: it is faster, but cannot learn."""
        return cls.around(
            model_file.load(path, checked_device(device), to_predict), device, progress
        )

    @classmethod
    @contextmanager
    def editing(
        cls,
        path: PathLike,
        new: Self | None = None,
        device: str = "cpu",
        progress: Progress = silent,
    ) -> Iterator[Self]:
        """Lock a model file, yield its model, and save that if it changed without an error.

        Other writers wait, so no lesson is lost. `new` is used if there is no file yet.
        """
        with model_file.editing(path, may_be_new=new is not None) as held:
            exists = held.exists()
            model = cls.load(held, device, progress) if exists or new is None else new
            before = model._state if exists else None
            yield model
            if model._state is not before:
                model.save(held)

    @classmethod
    def revert(cls, path: PathLike) -> Self:
        """Take back the last change to a model file. Reverting again brings the change back."""
        return cls.around(model_file.revert(path))

    # For the service and the commands, which work on rows that are already encoded

    @property
    def state(self) -> State | None:
        """All that has been learnt, as a value that never changes."""
        return self._state

    @classmethod
    def around(cls, state: State, device: str = "cpu", progress: Progress = silent) -> Self:
        """A model that holds `state`."""
        model = cls(state.settings, seed=state.seed, device=device, progress=progress)
        return model._hold(state)

    def state_for(self, description: InputDescription) -> State:
        """What a lesson of such input builds on: the model's state, or that of nothing."""
        if not (state := self._state):
            return starting_point(self._keywords, description, self._device)
        return replace(state, description=description)

    def read(
        self,
        data: Data | Source,
        labels: Labels = None,
        use: LabelUse = "required",
        *,
        sample_weight: Any = None,
        **reading: Any,
    ) -> Source:
        """`data` as chunks of features, by the columns and the encoder that the model remembers."""
        if isinstance(data, Source):
            return data
        valid = [field.name for field in fields(ReadOptions)]
        for name in reading.keys() - valid:
            raise unknown("option", name, valid)
        state = self._state
        return open_source(
            data,
            replace(ReadOptions(device=self._device), **reading),
            labels=labels,
            weights=sample_weight,
            known=state.description if state else None,
            classes=state.names if state else (),
            label_use=use,
            encoders=self._encoders,
            progress=self.progress,
        )

    def _twin(self) -> Self:
        return type(self)(device=self._device, progress=self.progress, **self._keywords)


def _named_as(path: PathLike, suffix: str) -> Path:
    """Insisting on the ending keeps swapped arguments from overwriting a model or data."""
    if Path(path).suffix.lower() != suffix:
        raise PerdureError(f"The file to write must end in {suffix}, unlike {path}.")
    return Path(path).expanduser()
