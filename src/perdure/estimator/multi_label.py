"""`ContinualMultiLabelClassifier`: any number of labels for each row."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.special import logsumexp
from sklearn.metrics import accuracy_score

from perdure.classifier import plain_label
from perdure.core.state import Label, State
from perdure.data.labels import label_text
from perdure.data.tables.frames import as_frame
from perdure.errors import PerdureError
from perdure.estimator.arguments import Targets, require_y, single_labels
from perdure.estimator.base import Estimator

_SEVERAL = (list, tuple, set, frozenset, np.ndarray)


class ContinualMultiLabelClassifier(Estimator):
    """A classifier of rows with any number of labels, to which new labels can come at any time.

    It has the parameters and methods of `ContinualClassifier`, and needs the head `exact`. `y` is
    a matrix of 0 and 1 with a column for each label, a data frame of such columns, or a list of
    labels for each row. Rows that were taught before a label existed count as not having it.

    While every `y` has been flat, with one label for each row, it answers as a classifier of one
    label does. That is scikit-learn's convention, as in `OneVsRestClassifier`.

    Attributes:
        classes_: the labels, in the order of the answers' columns: that of `y`'s columns, and
            otherwise sorted.

    >>> x, y = [[0, 0], [0, 9], [9, 0], [9, 9]] * 5, [[], ["tall"], ["wide"], ["tall", "wide"]] * 5
    >>> ContinualMultiLabelClassifier().fit(x, y).predict([[9, 9], [0, 9]]).tolist()
    [[1, 1], [1, 0]]
    """

    _multi_label = True
    _one_each = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn one more lesson. The arguments are those of `ContinualClassifier.partial_fit`."""
        with self._writing:
            one_each = (self._one_each or not self._state) and _several(y) is None
            super().partial_fit(X, y, classes, sample_weight)
            self._one_each = one_each
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """1 for each label that a row has, and 0 for the others, [rows, labels]."""
        classes, scores = self._scores(X, State.log_probabilities)
        if self._one_each:
            return np.asarray(classes.take(scores.argmax(1)))
        return np.asarray(np.exp(scores) >= (self._taught.calibration.min_confidence or 0.5), int)

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """The logarithm of each label's own probability, [rows, labels]."""
        own = super().predict_log_proba(X)
        return own - logsumexp(own, 1, keepdims=True) if self._one_each else own

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Each label's log-odds, [rows, labels]."""
        if not self._one_each:
            return self._scores(X, State.logits)[1]
        scores = self.predict_log_proba(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of rows whose labels are all right."""
        predicted = self.predict(X)
        if self._one_each:
            return float(accuracy_score(y, predicted, sample_weight=sample_weight))
        names = [label_text(label) for label in self.classes_]
        pairs = zip(predicted, self._targets(y).by_row, strict=True)
        right = [{*compress(names, marks)} == {*labels} for marks, labels in pairs]
        return float(accuracy_score(right, [True] * len(right), sample_weight=sample_weight))

    def _targets(self, y: Any) -> Targets:
        if several := _several(y):
            return several
        single = single_labels(y)
        return single._replace(by_row=[(str(name),) for name in single.by_row])

    def _ordered(self, labels: Sequence[Label]) -> list[Label]:
        declared = {label_text(label): place for place, label in enumerate(self._declared)}
        return sorted(labels, key=lambda one: (declared.get(label_text(one), len(declared)), one))

    def _adopt(self, fresh: Self) -> None:
        super()._adopt(fresh)
        self._one_each = fresh._one_each


def _several(y: Any) -> Targets | None:
    """`y` as a table of 0 and 1 or as lists of labels, or None if it has one label for each row."""
    require_y(y)
    frame = as_frame(y)
    rows = y if frame is None else frame.to_numpy()
    if not isinstance(rows, list | tuple):
        rows = np.asarray(rows.toarray() if scipy.sparse.issparse(rows) else rows)
    is_matrix = getattr(rows, "ndim", 1) == 2
    if (is_matrix and frame is None and np.shape(rows)[1] == 1) or not len(rows):
        return None
    if not all(isinstance(row, _SEVERAL) for row in rows):
        return None
    by_row = [[plain_label(label) for label in row] for row in rows]
    values = {label for row in by_row for label in row}
    is_table = len({*map(len, by_row)}) == 1 and not isinstance(rows[0], set | frozenset)
    if is_table and values and values <= {0, 1}:
        declared = list(range(len(by_row[0])) if frame is None else frame.columns)
        names = [label_text(label, "A column of y") for label in declared]
        return Targets([tuple(compress(names, row)) for row in by_row], declared, declared)
    if is_matrix and not all(isinstance(label, str) for label in values):
        raise PerdureError("Unknown label type: a matrix y must hold only 0 and 1.")
    named = [tuple(label_text(one, f"Row {n} of y") for one in row) for n, row in enumerate(by_row)]
    return Targets(named, list(values))
