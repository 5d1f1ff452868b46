"""What a lesson changed, and what the model made of its rows before it learnt them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from perdure.analysis.answers import best_guesses, novelty_or_none, spans
from perdure.analysis.compare import Comparison
from perdure.core.changes import Part
from perdure.core.lessons import Lesson
from perdure.core.state import State, as_count
from perdure.errors import PerdureError

MOST_PER_CLASS = 24
LEAST_PER_CLASS = 3
MOST_ROWS = 2_048
DUPLICATE_PROBABILITY = 0.6
DUPLICATE_NOVELTY = 0.2


class Confusion(NamedTuple):
    """The old class that got the most probability, on average, from a new class's examples."""

    new: str
    old: str
    probability: float


@dataclass(frozen=True)
class LessonReport:
    """The outcome of `Model.learn`. Rows that the model knew are only counted.

    The last four fields score up to 24 rows of each class, and 2,048 in all. That needs the
    model's weights, so it is put off until one is read. They are empty for a multi-label model.

    Attributes:
        added, extended: the lesson's examples for each new class, and for each known one.
        examples: the rows that it learnt, or their total weight.
        new, known, relabelled: how many rows the model did not know, knew under the same label,
            and knew under another.
        pool: the unlabelled rows that it learnt from.
        check: what changed on the rows that the lesson was checked against, if any.
        confusions: one for each new class, the strongest first, as scored before the lesson.
        duplicates: each new class whose rows were familiar, and which the model cannot tell from
            an old class even after the lesson, with that class. They are probably one thing.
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
    new: int = 0
    known: int = 0
    relabelled: int = 0
    pool: int = 0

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
        self._counts: dict[str, float] = {}
        self._examples = 0.0

    def watching(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            labels, were = part.labels or [], part.were or repeat(None)
            rows = zip(part.features, labels, were, part.weights.tolist(), strict=False)
            for features, names, was, weight in rows:
                if names == was:
                    continue
                self._examples += weight
                for name in names:
                    self._counts[name] = self._counts.get(name, 0) + weight
                if len(names) == 1 and len(self._rows.get(names[0], ())) < self._quota:
                    self._keep(names[0], features)
            yield part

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
        lesson: Lesson | None,
        had_pool: bool,
        check: Comparison | None = None,
    ) -> LessonReport:
        counts = dict.fromkeys(after.counts.keys() - before.counts, 0.0) | self._counts
        ordered = [(name, as_count(count)) for name, count in sorted(counts.items())]
        report = LessonReport(
            {name: count for name, count in ordered if name not in before.counts},
            {name: count for name, count in ordered if name in before.counts},
            check=check,
            examples=as_count(self._examples),
            new=lesson.new if lesson else 0,
            known=lesson.known if lesson else 0,
            relabelled=lesson.relabelled if lesson else 0,
            pool=after.pool * had_pool,
        )
        if self._rows and not after.multi_label:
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
    old, columns = before.class_names, {name: at for at, name in enumerate(before.class_names)}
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
        if (
            probability >= DUPLICATE_PROBABILITY
            and len(x := np.array(sample[new])) >= LEAST_PER_CLASS
        ):
            novelty = novelty_or_none(before, x)
            is_familiar = novelty is not None and np.median(novelty) <= DUPLICATE_NOVELTY
            if is_familiar and not _tells_apart(after, x, new, likeliest):
                duplicates[new] = likeliest
    unrecognised = [name for name in sample if name not in recognised]
    return dict(zip(_SCORED, (confusions, duplicates, foreseen, unrecognised), strict=True))


def _tells_apart(state: State, features: np.ndarray, new: str, old: str) -> bool:
    """Whether these taught rows of the class `new`, each left out, mostly prefer it to `old`."""
    pair = [state.class_names.index(name) for name in (old, new)]
    try:
        margins, enough = state.left_out(features, [new] * len(features)), 2 / 3
    except PerdureError:  # This learner cannot leave a row out, so each has a say in its own score.
        margins, enough = state.margins(features), 0.9
    return bool((np.diff(margins[:, pair]) > 0).mean() > enough)
