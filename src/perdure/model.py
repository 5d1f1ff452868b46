"""`Model`: a classifier with its encoder and input columns, as a model file holds it."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from perdure.errors import PerdureError, PerdureWarning, unknown
from perdure.inputs.chunks import LabelUse
from perdure.inputs.devices import resolve_device
from perdure.inputs.sources import Data, InputDescription, ReadOptions, Source, open_source
from perdure.progress import Progress, silent
from perdure.storage import locked
from perdure.teaching import model_file
from perdure.teaching.answers import Answers
from perdure.teaching.embedding import save_features
from perdure.teaching.evaluation import Evaluation, evaluate
from perdure.teaching.export import export_onnx
from perdure.teaching.knowledge import Knowledge, Label, check_same_input
from perdure.teaching.model_file import PathLike
from perdure.teaching.reading import lesson_rows
from perdure.teaching.report import LessonReport, Sample
from perdure.teaching.settings import Settings
from perdure.teaching.summary import summary
from perdure.teaching.tensor_file import require_file

if TYPE_CHECKING:
    from perdure.estimator import ContinualClassifier

Labels = Iterable[object] | None


class Model:
    """Learns classes from files, texts or pictures. Each command is one of its methods.

    Wherever a method takes `data`, that is a file, a folder, a list of texts or a list of
    pictures' paths; `labels` goes with a list. Further keywords say how to read it: `label`,
    `text`, `ignore`, `encoder`, `image_size`, `encoding`, `decimal` and `sheet`. The model
    remembers its columns and encoder, and gives every label back as text. A call that is refused
    or interrupted leaves it exactly as it was.

    Args:
        head, method: as for `ContinualClassifier`.
        device: `cpu`, `cuda` or `auto`, for the encoder and the learner.
        progress: called as `progress(activity, done, total)` while data is read.
        settings: `width`, `scaling`, `hidden`, `lr`, `batch_size` and `epochs` as for
            `ContinualClassifier`, and `seed` for its `random_state`.
    """

    def __init__(
        self,
        head: str = "exact",
        method: str = "naive",
        *,
        device: str = "cpu",
        progress: Progress = silent,
        **settings: Any,
    ) -> None:
        _check_keywords("setting", settings, Settings)
        self._settings = Settings(head, method, **settings).checked()
        self._device = resolve_device(device)
        self._knowledge: Knowledge | None = None
        self._description: InputDescription | None = None
        self.progress = progress

    @property
    def classes(self) -> list[str]:
        """The classes that are predicted, in the order of `predict_proba`'s columns."""
        return self._knowledge.class_names if self._knowledge else []

    @property
    def description(self) -> InputDescription:
        """The columns and the encoder that the model remembers."""
        return self._taught[1]

    @property
    def classifier(self) -> "ContinualClassifier":
        """A copy of the model as a scikit-learn estimator, which takes features."""
        from perdure.estimator import ContinualClassifier

        return ContinualClassifier._around(*self._taught, self._device)

    def learn(
        self, data: Data, labels: Labels = None, *, force: bool = False, **reading: Any
    ) -> LessonReport:
        """Learn one lesson. One that was taught before is left out, unless it is forced."""
        source = self._open(data, labels, "required", reading)
        found, settings = source.description, self._settings
        if found.encoder and settings.scaling == "auto":
            settings = replace(settings, scaling="rows")
        before = self._knowledge or Knowledge.empty(settings, found.n_features, self._device)
        sample = Sample()
        after, counts = before.taught(sample.watching(lesson_rows(source)), source.name)
        if (earlier := after.repeats(before)) and not force:
            warnings.warn(
                f"The rows of {source.name} were already taught ({earlier.name}, {earlier.time}) "
                "and would count double, so they were left out. To teach them again, force it "
                "(--force).",
                PerdureWarning,
                stacklevel=2,
            )
            return LessonReport()
        after.warn_of_changes(before)
        report = sample.report(before, after, counts)
        self._knowledge, self._description = after, found
        return report

    def undo(
        self, data: Data, labels: Labels = None, *, force: bool = False, **reading: Any
    ) -> dict[str, int]:
        """Subtract a lesson exactly, and give its examples per label.

        With `force` the rows need not be a whole lesson, but each must have been taught.
        """
        knowledge = self._taught[0]
        source = self._open(data, labels, "required", reading)
        self._knowledge, counts = knowledge.untaught(lesson_rows(source), source.name, force)
        return counts

    def answers(
        self, data: Data, *, top: int = 1, min_confidence: float = 0.0, **reading: Any
    ) -> Answers:
        """Each row's label and its `top` classes with their probabilities, as a stream."""
        knowledge = self._taught[0]
        if not 0 <= min_confidence <= 1:
            raise PerdureError(f"The least confidence runs from 0 to 1, unlike {min_confidence}.")
        if top < 1:
            raise PerdureError(f"top must be at least 1, not {top}.")
        source = self._open(data, None, "ignored", reading)
        return Answers(knowledge, source, min(top, len(self.classes)), min_confidence)

    def predict(
        self, data: Data, *, min_confidence: float = 0.0, **reading: Any
    ) -> list[str | None]:
        """Each row's label, or None if it is below `min_confidence` or cannot be used."""
        return [one.label for one in self.answers(data, min_confidence=min_confidence, **reading)]

    def predict_proba(self, data: Data, **reading: Any) -> np.ndarray:
        """Probabilities [rows, classes]. A row that cannot be used has NaN."""
        knowledge, parts = self._taught[0], []
        for chunk in self._open(data, None, "ignored", reading).chunks():
            parts.append(np.full((len(chunk.usable), len(self.classes)), np.nan))
            parts[-1][chunk.usable] = knowledge.probabilities(chunk.features)
        return np.concatenate(parts)

    def evaluate(self, data: Data, labels: Labels = None, **reading: Any) -> Evaluation:
        """Accuracy, calibration, each class's figures and the confusion matrix."""
        return evaluate(self._taught[0], self._open(data, labels, "required", reading))

    def embed(
        self, data: Data, path: PathLike, labels: Labels = None, **reading: Any
    ) -> tuple[int, int]:
        """Save the features of `data` as an `.npz` file, and give their shape.

        An untaught model serves too, and uses `encoder` or the default one.
        """
        out = _named_as(path, ".npz")
        return save_features(out, self._open(data, labels, "optional", reading))

    def info(self) -> dict[str, Any]:
        """Classes, counts, lessons, size, and what the model retains, as plain values."""
        return summary(*self._taught)

    def merge(self, *others: "Model", force: bool = False) -> Self:
        """Add what `others` have learnt to this one. `force` lets a shared lesson count double."""
        knowledge, description = self._taught
        for other in others:
            check_same_input(description, other.description)
            knowledge = knowledge.merged(other._taught[0], force)
        self._knowledge = knowledge
        return self

    def rename(self, old: Label, new: Label, *, pool: bool = False) -> Self:
        """Give a class another name. With `pool` that may be another class's, making them one."""
        self._knowledge = self._taught[0].renamed(old, new, pool)
        return self

    def drop(self, label: Label) -> Self:
        """Stop a class from being predicted. What its examples taught stays in the model."""
        self._knowledge = self._taught[0].without_class(label)
        return self

    def blank(self) -> Self:
        """An untaught model with these settings, columns and scales, so the two can merge."""
        knowledge, description = self._taught
        return self._around(knowledge.blank(self._device), description, self._device, self.progress)

    def require_settings(self, **settings: Any) -> None:
        """Refuse settings other than the model's own, which cannot change after a lesson."""
        _check_keywords("setting", settings, Settings)
        if self._knowledge is None:
            own, asked = self._settings, replace(self._settings, **settings).checked()
        else:
            own = self._knowledge.settings
            asked = replace(own, **settings).resolved(self._knowledge.n_features)
        if why := own.difference(asked):
            raise PerdureError(
                f"The model was set up with {why}. Start a new model to change that."
            )

    def export(self, path: PathLike) -> None:
        """Write one ONNX file from features to probabilities, with the class names inside."""
        export_onnx(_named_as(path, ".onnx"), *self._taught)

    def save(self, path: PathLike) -> None:
        """Write the model file in one step, and keep the version that it replaces."""
        model_file.save(path, *self._taught)

    @classmethod
    def load(cls, path: PathLike, device: str = "cpu", progress: Progress = silent) -> Self:
        return cls._around(*model_file.load(path, device), device, progress)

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
        path = Path(path).expanduser()
        if new is None:
            require_file(path)
        with locked(path):
            exists = path.exists()
            model = cls.load(path, device, progress) if exists or new is None else new
            before = model._knowledge if exists else None
            yield model
            if model._knowledge is not before:
                model.save(path)

    @classmethod
    def revert(cls, path: PathLike) -> Self:
        """Take back the last change to a model file. Reverting again brings the change back."""
        return cls._around(*model_file.revert(path), "cpu", silent)

    @classmethod
    def _around(
        cls, knowledge: Knowledge, description: InputDescription, device: str, progress: Progress
    ) -> Self:
        model = cls(device=device, progress=progress)
        model._knowledge, model._description = knowledge, description
        return model

    @property
    def _taught(self) -> tuple[Knowledge, InputDescription]:
        if not (self._knowledge and self._knowledge.labels and self._description):
            raise PerdureError("The model has not been taught anything yet. Call learn first.")
        return self._knowledge, self._description

    def _open(self, data: Data, labels: Labels, use: LabelUse, reading: dict[str, Any]) -> Source:
        _check_keywords("option", reading, ReadOptions)
        ignore: Sequence[str] = reading.get("ignore") or ()
        reading = reading | {"ignore": [ignore] if isinstance(ignore, str) else ignore}
        return open_source(
            data,
            replace(ReadOptions(device=self._device), **reading),
            labels=labels,
            known=self._description,
            classes=self._knowledge.names if self._knowledge else (),
            label_use=use,
            progress=self.progress,
        )


def _check_keywords(kind: str, given: Iterable[str], record: Any) -> None:
    valid = [field.name for field in fields(record)]
    for name in given:
        if name not in valid:
            raise unknown(kind, name, valid)


def _named_as(path: PathLike, suffix: str) -> Path:
    """Insisting on the ending keeps swapped arguments from overwriting a model or data."""
    if Path(path).suffix.lower() != suffix:
        raise PerdureError(f"The file to write must end in {suffix}, unlike {path}.")
    return Path(path).expanduser()
