"""What a lesson changed, and how its new classes get on with the old ones."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from perdure.errors import PerdureWarning
from perdure.inputs.notices import listed
from perdure.teaching.knowledge import Knowledge
from perdure.teaching.rows import Rows

ROWS_PER_CLASS = 24
MOST_CLASSES = 2_000


class Confusion(NamedTuple):
    """The old class that gets the most probability, on average, from a new class's examples."""

    new: str
    old: str
    probability: float


@dataclass(frozen=True)
class LessonReport:
    """The outcome of `Model.learn`. All is empty if the lesson was a repeat and was left out.

    Attributes:
        added, extended: the lesson's examples for each new class, and for each known one.
        confusions: one for each new class, the strongest first.
    """

    added: dict[str, float] = field(default_factory=dict)
    extended: dict[str, float] = field(default_factory=dict)
    confusions: list[Confusion] = field(default_factory=list)

    @property
    def examples(self) -> float:
        return sum(self.added.values()) + sum(self.extended.values())


class Sample:
    """The first few rows of each class in a lesson. They are never saved."""

    def __init__(self) -> None:
        self._rows: dict[str, list[np.ndarray]] = {}

    def watching(self, lesson: Iterable[Rows]) -> Iterator[Rows]:
        for rows in lesson:
            for features, label in zip(rows.features, rows.labels, strict=True):
                if label in self._rows or len(self._rows) < MOST_CLASSES:
                    kept = self._rows.setdefault(label, [])
                    if len(kept) < ROWS_PER_CLASS:
                        kept.append(features.copy())
            yield rows

    def report(self, before: Knowledge, after: Knowledge, counts: dict[str, float]) -> LessonReport:
        known, names = set(before.names), after.class_names
        is_old = np.array([name in known for name in names])
        confusions, missed = [], []
        for name, rows in sorted(self._rows.items()):
            probabilities = after.probabilities(np.array(rows))
            if name not in {names[best] for best in probabilities.argmax(1)}:
                missed.append(repr(name))
            if name not in known and is_old.any():
                mean = np.where(is_old, probabilities.mean(0), -1)
                confusions.append(Confusion(name, names[mean.argmax()], float(mean.max())))
        if missed:
            warnings.warn(
                f"The model does not recognise the examples just taught of {listed(missed)}. "
                "They may look like another class, or be too few.",
                PerdureWarning,
                stacklevel=3,
            )
        ordered = sorted(counts.items())
        return LessonReport(
            {name: count for name, count in ordered if name not in known},
            {name: count for name, count in ordered if name in known},
            sorted(confusions, key=lambda confusion: -confusion.probability),
        )
