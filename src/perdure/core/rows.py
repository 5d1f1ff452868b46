"""A lesson's rows, from labels that are names to outputs that are numbers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from perdure.core.history import RowLabel, Tally
from perdure.data.limits import check_classes
from perdure.errors import PerdureError
from perdure.learners.base import Examples


@dataclass(frozen=True)
class Rows:
    """Part of a lesson.

    Attributes:
        features: floats [rows, features].
        labels: each row's label as `label_text` spells it, or in a multi-label model a tuple.
        contents: what identifies each row, where its features could round differently next time.
        weights: [rows], where 2 counts as the row twice and 0 leaves it out. None is all 1.
    """

    features: np.ndarray
    labels: Sequence[RowLabel]
    contents: Sequence[bytes] | None = None
    weights: np.ndarray | None = None

    def weighty(self) -> "Rows":
        """Without the rows of weight 0."""
        if self.weights is None or (kept := self.weights > 0).all():
            return self
        contents = self.contents and list(compress(self.contents, kept))
        labels = list(compress(self.labels, kept))
        return Rows(self.features[kept], labels, contents, self.weights[kept])


def as_float64(features: np.ndarray) -> np.ndarray:
    return np.array(features, np.float64, order="C")


def numbered(
    lesson: Iterable[Rows], outputs: dict[str, int], tally: Tally, first: int = 0
) -> Iterator[Examples]:
    """A lesson for a learner. Labels that `outputs` lacks are appended to it.

    The learner's outputs are those of `outputs`, counted from `first`.
    """
    for rows in map(Rows.weighty, lesson):
        if not rows.labels:
            continue
        is_single = isinstance(rows.labels[0], str)
        by_row = [(label,) if isinstance(label, str) else label for label in rows.labels]
        for name in sorted({name for names in by_row for name in names if name not in outputs}):
            outputs[name] = len(outputs)
        check_classes(len(outputs), "With this lesson the model")
        x, n_classes = as_float64(rows.features), first + len(outputs)
        tally.add(rows.labels, rows.contents or (row.tobytes() for row in x), rows.weights)
        y = np.array([first + outputs[name] for names in by_row for name in names], np.int64)
        if not is_single:
            marked, y = y, np.zeros((len(x), n_classes), bool)
            y[np.repeat(np.arange(len(x)), [len(names) for names in by_row]), marked] = True
        yield Examples(x, y, n_classes, rows.weights)
    if not tally.examples:
        raise PerdureError("The lesson has no row to learn: every weight is zero.")
