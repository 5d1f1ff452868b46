"""What a lesson changed, and what the model made of its rows before it learnt them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from perdure.analysis.answers import best_guesses, novelty_or_none
from perdure.analysis.batches import columns_of, spans
from perdure.analysis.comparison import Comparison
from perdure.core.rows import Rows
from perdure.core.state import State

MOST_PER_CLASS = 24
LEAST_PER_CLASS = 3
MOST_ROWS = 2_048
DUPLICATE_PROBABILITY = 0.7
DUPLICATE_NOVELTY = 0.2


class Confusion(NamedTuple):
    """The old class that got the most probability, on average, from a new class's examples."""

    new: str
    old: str
    probability: float


@dataclass(frozen=True)
class LessonReport:
    """The outcome of `Model.learn`. All is empty if the lesson was a repeat and was left out.

    The last four fields score up to 24 rows of each class, and 2,048 in all. That needs the
    model's weights, so it is put off until one is read. They are empty for a multi-label model.

    Attributes:
        added, extended: the lesson's examples for each new class, and for each known one.
        examples: its rows, or their total weight.
        check: what changed on the rows that the lesson was checked against, if any.
        confusions: one for each new class, the strongest first, as scored before the lesson.
        duplicates: each new class whose rows were both familiar and taken for one old class,
            with that class. They are probably one thing under two names.
        foreseen: for each known class, the rows that were right before the lesson, and the rows
            that were scored.
        unrecognised: the classes that get none of their own rows, even after the lesson.
    """

    added: dict[str, float] = field(default_factory=dict)
    extended: dict[str, float] = field(default_factory=dict)
    confusions: list[Confusion] = field(default_factory=list)
    duplicates: dict[str, str] = field(default_factory=dict)
    foreseen: dict[str, tuple[int, int]] = field(default_factory=dict)
    unrecognised: list[str] = field(default_factory=list)
    check: Comparison | None = None
    examples: float = 0

    def __getattr__(self, name: str) -> Any:
        if name not in _SCORED:
            raise AttributeError(name)
        return self.__getstate__()[name]

    def __getstate__(self) -> dict[str, Any]:
        """Every field, with any scoring done and the two models let go."""
        values = vars(self)
        if pending := values.get("_pending"):
            values.update(_scored(*pending))
            values.pop("_pending", None)
        return values


_SCORED = ("confusions", "duplicates", "foreseen", "unrecognised")
_UNSCORED: WeakValueDictionary[int, LessonReport] = WeakValueDictionary()
"""The reports that somebody holds, by the learner that their lesson led to."""


class Sample:
    """The first few rows of each class in a lesson. They are never saved."""

    def __init__(self) -> None:
        self._rows: dict[str, list[np.ndarray]] = {}
        self._quota, self._size = MOST_PER_CLASS, 0

    def watching(self, lesson: Iterable[Rows]) -> Iterator[Rows]:
        for rows in lesson:
            for features, label in zip(rows.features, rows.labels, strict=True):
                if isinstance(label, str) and len(self._rows.get(label, ())) < self._quota:
                    self._keep(label, features)
            yield rows

    def _keep(self, label: str, features: np.ndarray) -> None:
        if self._size < MOST_ROWS:
            self._rows.setdefault(label, []).append(features.copy())
            self._size += 1
        while self._size >= MOST_ROWS and self._quota > LEAST_PER_CLASS:
            self._quota //= 2
            self._rows = {name: rows[: self._quota] for name, rows in self._rows.items()}
            self._size = sum(map(len, self._rows.values()))

    def report(
        self,
        before: State,
        after: State,
        counts: dict[str, float],
        check: Comparison | None = None,
    ) -> LessonReport:
        ordered = sorted(counts.items())
        report = LessonReport(
            {name: count for name, count in ordered if name not in before.counts},
            {name: count for name, count in ordered if name in before.counts},
            check=check,
            examples=after.history.lessons[-1].examples,
        )
        if self._rows:
            for name in _SCORED:
                del vars(report)[name]
            vars(report)["_pending"] = before, after, dict(sorted(self._rows.items()))
            # An unscored report holds two whole models, so a list of them would fill the memory.
            if earlier := _UNSCORED.pop(id(before.learner), None):
                earlier.__getstate__()
            _UNSCORED[id(after.learner)] = report
        return report


def _scored(before: State, after: State, sample: dict[str, list[np.ndarray]]) -> dict[str, Any]:
    """The values of the fields in `_SCORED`."""
    features = np.array([row for rows in sample.values() for row in rows])
    labels = [name for name, rows in sample.items() for _ in rows]
    answered = zip(labels, best_guesses(after, features), strict=True)
    recognised = {label for label, answer in answered if answer == label}
    confusions, duplicates, foreseen = [], {}, {}
    old, columns = before.class_names, columns_of(before.class_names)
    if old:
        parts = spans(len(features), len(before.labels))
        rows = (row for span in parts for row in before.probabilities(features[span]))
        for name, kept in sample.items():
            probabilities = np.array([next(rows) for _ in kept])
            if name in columns:
                foreseen[name] = int((probabilities.argmax(1) == columns[name]).sum()), len(kept)
            elif name not in before.counts:
                mean = probabilities.mean(0)
                confusions.append(Confusion(name, old[mean.argmax()], float(mean.max())))
    confusions.sort(key=lambda confusion: -confusion.probability)
    for new, likeliest, probability in confusions:
        if probability >= DUPLICATE_PROBABILITY:
            novelty = novelty_or_none(before, np.array(sample[new]))
            if novelty is not None and np.median(novelty) <= DUPLICATE_NOVELTY:
                duplicates[new] = likeliest
    unrecognised = [name for name in sample if name not in recognised]
    return dict(zip(_SCORED, (confusions, duplicates, foreseen, unrecognised), strict=True))
