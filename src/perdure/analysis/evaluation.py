"""How well a model does on labelled data."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from perdure.analysis.answers import chosen
from perdure.analysis.batches import batches, columns_of, label_set, marked, require_a_class
from perdure.analysis.comparison import Comparison
from perdure.analysis.reliability import Bin, Claims, Cut, Reliability
from perdure.core.state import State
from perdure.data.rows import Source
from perdure.errors import PerdureError
from perdure.storage import PathLike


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
        accuracy: the share of rows that are right. With several labels, right in all of them.
        balanced_accuracy: the mean recall of the classes that the data holds.
        calibration_error: the mean gap between confidence and accuracy, over 15 equal bins.
        confusion: for each label in the data, how often each class was predicted. It is empty
            for a multi-label model.
        untaught: the rows of each label that the model was never taught, or has dropped.
        micro_f1, macro_f1: F1 over all labels at once, and the mean F1 of the classes that the
            data holds or the model answered.
        reliability: accuracy by confidence.
        cuts: precision against coverage, over all rows, for a range of thresholds.
        stored_cut: the same for the thresholds that `calibrate` stored, if any.
        against: what changed from another model to this one, if that was asked.
    """

    examples: int
    accuracy: float
    balanced_accuracy: float
    calibration_error: float
    classes: dict[str, ClassFigures]
    confusion: dict[str, dict[str, int]]
    untaught: dict[str, int]
    micro_f1: float = 0.0
    macro_f1: float = 0.0
    multi_label: bool = False
    reliability: list[Bin] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    stored_cut: Cut | None = None
    against: Comparison | None = None

    def to_json(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)

    def plot(self, path: PathLike) -> None:
        """Save the confusion matrix as PNG, PDF or SVG, by the ending of `path`."""
        from perdure.analysis.confusion_plot import plot_confusion

        if self.multi_label:
            raise PerdureError("A multi-label model has no confusion matrix.")
        plot_confusion(Path(path).expanduser(), list(self.classes), self.confusion, self.accuracy)

    def plot_reliability(self, path: PathLike) -> None:
        """Save accuracy against confidence, and precision against coverage, as `plot` does."""
        from perdure.analysis.reliability_plot import plot_reliability

        figures = self.reliability, self.calibration_error, self.cuts, self.stored_cut
        plot_reliability(Path(path).expanduser(), *figures)


def evaluate(state: State, source: Source) -> Evaluation:
    names, stored = state.class_names, state.calibration
    columns, examples, wholly_right = columns_of(names), 0, 0
    pairs: Counter[tuple[Any, str]] = Counter()
    held: Counter[str] = Counter()
    answered: Counter[str] = Counter()
    right: Counter[str] = Counter()
    reliability, as_stored = Reliability(), Reliability(np.array([stored.min_confidence]))
    for batch in batches(source, len(state.labels)):
        probabilities = state.probabilities(batch.features)
        claims = Claims.of(probabilities, marked(batch.labels, columns), state.multi_label)
        reliability.add(claims)
        if stored.max_novelty < 1:
            as_stored.add(claims, state.novelty(batch.features) <= stored.max_novelty)
        elif stored.precision:
            as_stored.add(claims)
        for label, answer in zip(batch.labels, chosen(state, probabilities), strict=True):
            held.update(label_set(label))
            truth, given = {name for name in label_set(label) if name in columns}, label_set(answer)
            if not state.multi_label:
                pairs[label, answer] += 1
            if truth or state.multi_label:
                answered.update(given)
                right.update(truth & given)
                examples, wholly_right = examples + 1, wholly_right + (truth == given)
    require_a_class(held, names, source.name)

    confusion: dict[str, dict[str, int]] = {}
    for (label, answer), count in sorted(pairs.items()):
        confusion.setdefault(label, {})[answer] = count
    classes = {name: _figures(right[name], held[name], answered[name]) for name in names}
    overall = _figures(right.total(), sum(held[name] for name in names), answered.total())
    return Evaluation(
        examples=examples,
        accuracy=wholly_right / examples,
        balanced_accuracy=_mean(one.recall for one in classes.values()),
        calibration_error=reliability.error,
        classes=classes,
        confusion=confusion,
        untaught={label: held[label] for label in sorted(held) if label not in columns},
        micro_f1=overall.f1 or 0.0,
        macro_f1=_mean(one.f1 for one in classes.values()),
        multi_label=state.multi_label,
        reliability=reliability.bins,
        cuts=reliability.cuts,
        stored_cut=as_stored.cuts[0] if stored.precision else None,
    )


def _mean(shares: Iterable[float | None]) -> float:
    return float(np.mean([share for share in shares if share is not None]))


def _figures(right: int, held: int, answered: int) -> ClassFigures:
    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    f1 = share(2 * right, held + answered)
    return ClassFigures(held, share(right, held), share(right, answered), f1)
