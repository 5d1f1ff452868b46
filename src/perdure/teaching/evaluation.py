"""How well a model does on labelled data."""

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from perdure.errors import PerdureError
from perdure.inputs.chunks import Source
from perdure.inputs.notices import listed
from perdure.teaching.knowledge import Knowledge
from perdure.teaching.model_file import PathLike

CALIBRATION_BINS = 15


@dataclass(frozen=True)
class ClassFigures:
    """One class's figures, as shares. One with nothing to count is None."""

    examples: int
    recall: float | None
    precision: float | None
    f1: float | None


@dataclass(frozen=True)
class Evaluation:
    """Figures over the rows whose class the model predicts. Shares run from 0 to 1.

    Attributes:
        balanced_accuracy: the mean recall of the classes that the data holds.
        calibration_error: the mean gap between confidence and accuracy, over 15 equal bins.
        confusion: for each label in the data, how often each class was predicted.
        untaught: the rows of each label that the model was never taught, or has dropped.
    """

    examples: int
    accuracy: float
    balanced_accuracy: float
    calibration_error: float
    classes: dict[str, ClassFigures]
    confusion: dict[str, dict[str, int]]
    untaught: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)

    def plot(self, path: PathLike) -> None:
        """Save the confusion matrix as PNG, PDF or SVG, by the ending of `path`."""
        from perdure.teaching.confusion_plot import plot_confusion

        plot_confusion(Path(path).expanduser(), list(self.classes), self.confusion, self.accuracy)


def evaluate(knowledge: Knowledge, source: Source) -> Evaluation:
    names = knowledge.class_names
    outputs = {name: output for output, name in enumerate(names)}
    pairs: Counter[tuple[str, str]] = Counter()
    gaps = np.zeros(CALIBRATION_BINS)
    for chunk in source.chunks():
        probabilities, labels = knowledge.probabilities(chunk.features), chunk.labels or []
        best, truth = probabilities.argmax(1), np.array([outputs.get(y, -1) for y in labels])
        pairs.update(zip(labels, (names[output] for output in best), strict=True))
        confidence, right = probabilities.max(1)[truth >= 0], (best == truth)[truth >= 0]
        bins = np.ceil(confidence * CALIBRATION_BINS).astype(int) - 1
        gaps += np.bincount(bins, confidence - right, CALIBRATION_BINS)

    confusion: dict[str, dict[str, int]] = {}
    held: Counter[str] = Counter()
    answered: Counter[str] = Counter()
    for (label, answer), count in sorted(pairs.items()):
        confusion.setdefault(label, {})[answer] = count
        held[label] += count
        answered[answer] += count * (label in outputs)
    examples = answered.total()
    if not examples:
        raise PerdureError(
            f"None of the labels in {source.name} ({listed(list(held))}) is one of the model's "
            f"classes ({listed(names)})."
        )
    classes = {name: _figures(pairs[name, name], held[name], answered[name]) for name in names}
    return Evaluation(
        examples=examples,
        accuracy=sum(pairs[name, name] for name in names) / examples,
        balanced_accuracy=float(
            np.mean([one.recall or 0 for one in classes.values() if one.examples])
        ),
        calibration_error=float(np.abs(gaps).sum() / examples),
        classes=classes,
        confusion=confusion,
        untaught={label: count for label, count in held.items() if label not in outputs},
    )


def _figures(right: int, held: int, answered: int) -> ClassFigures:
    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    f1 = share(2 * right, held + answered)
    return ClassFigures(held, share(right, held), share(right, answered), f1)
