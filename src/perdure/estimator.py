"""`ContinualClassifier`: labels and validation for scikit-learn."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from perdure.errors import PerdureError
from perdure.formats.model import Label
from perdure.inputs.arrays import check_finite
from perdure.inputs.chunks import rows_per_chunk
from perdure.inputs.description import InputDescription
from perdure.inputs.devices import resolve_device
from perdure.inputs.labels import label_text
from perdure.inputs.notices import listed
from perdure.teaching import model_file
from perdure.teaching.classifier import (
    Classifier,
    conflict,
    lesson_taught,
    plain_label,
    starting_point,
)
from perdure.teaching.knowledge import Knowledge
from perdure.teaching.model_file import PathLike
from perdure.teaching.rows import Rows

_LESSON_NAME = "an array"


class ContinualClassifier(Classifier, ClassifierMixin, BaseEstimator):
    """A classifier whose `partial_fit` takes new classes at any time.

    A call that is refused or interrupted leaves the classifier exactly as it was.

    Args:
        head: `exact`, which after any lessons equals the model fitted on all of them at once;
            `ncm`, the nearest class mean; or a network such as `mhc:0.1+lwn`.
        method: how a network is kept from forgetting: `naive`, `er`, `gem` or `ewc`, with any
            settings as in `er:memory=500,policy=reservoir`. A bare `er` keeps 2,000 rows in all.
        width: the random units of `exact`. By default up to 4,096, by the number of features.
        scaling: `rows` normalises each row, as suits encoder features. `columns` scales each
            column by the first lesson, as suits tables. `none` is for columns that are
            standardised already, and `auto` chooses among them from the first lesson.
        hidden, lr, batch_size: a network's width, learning rate and rows per step.
        epochs: a network's passes over a lesson. By default 5, and more for a small lesson.
        random_state: seeds the random layer or the network. Only models of one seed can merge.
        device: `cpu`, `cuda` or `auto`.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        class_count_: the examples taught for each of them.
        n_features_in_, feature_names_in_: as throughout scikit-learn. Once names are known, a
            data frame's columns are chosen by name.

    >>> classifier = ContinualClassifier().partial_fit([[0, 1], [1, 1]], ["cat", "cat"])
    >>> classifier.partial_fit([[8, 0], [9, 1]], ["ant", "ant"]).predict([[0, 0], [9, 0]]).tolist()
    ['cat', 'ant']
    """

    def __init__(
        self,
        head: str = "exact",
        method: str = "naive",
        *,
        width: int | None = None,
        scaling: str = "auto",
        hidden: int = 100,
        lr: float = 0.01,
        batch_size: int = 10,
        epochs: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        device: str = "cpu",
    ) -> None:
        self.head = head
        self.method = method
        self.width = width
        self.scaling = scaling
        self.hidden = hidden
        self.lr = lr
        self.batch_size = batch_size
        self.epochs = epochs
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Forget everything, and learn `X` [rows, features] with labels `y` as a first lesson."""
        with self._writing:
            return self._hold(self._twin().partial_fit(X, y)._taught)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn one more lesson."""
        with self._writing:
            if before := self._knowledge:
                x, keywords = self._features(X), self._keywords(before.seed)
                if why := conflict(before.settings, before.seed, keywords, before.learner.problem):
                    raise PerdureError(
                        f"This classifier was fitted with {why}. Call fit to start anew."
                    )
            else:
                trial = self._twin()  # Validation records the width, which a refused call must not.
                x = trial._features(X, reset=True)
                names = getattr(trial, "feature_names_in_", None)
                columns = None if names is None else tuple(names)
                description = InputDescription("numbers", x.shape[1], columns=columns)
                before = starting_point(self._keywords(), description, resolve_device(self.device))
            labels, given = _labels(y, x.shape[0])
            after, _ = lesson_taught(before, _lesson(x, labels), _LESSON_NAME, "noted", given)
            return self._hold(after)

    def undo(self, X: ArrayLike, y: ArrayLike, *, force: bool = False) -> Self:
        """Subtract a lesson exactly. With `force` the rows may be any that were taught."""
        check_is_fitted(self)
        x = self._features(X)
        self._subtract(_lesson(x, _labels(y, x.shape[0])[0]), "X and y", force)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label for each row."""
        knowledge = self._taught
        best = [knowledge.logits(x).argmax(1) for _, x in _blocks(self._features(X))]
        return np.array(knowledge.classes).take(np.concatenate(best))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Probabilities [rows, classes]. Those of `exact` are calibrated."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        knowledge, blocks = self._taught, _blocks(self._features(X))
        return np.concatenate([knowledge.log_probabilities(x) for _, x in blocks])

    @classmethod
    def load(cls, path: PathLike, device: str = "cpu") -> Self:
        """Read a model file. One that was taught text or images takes its encoder's features."""
        return cls._around(model_file.load(path, resolve_device(device)), device)

    @classmethod
    def _around(cls, knowledge: Knowledge, device: str) -> Self:
        stored, own = knowledge.settings.stored(), cls._get_param_names()
        settings = {name: value for name, value in stored.items() if name in own}
        return cls(random_state=knowledge.seed, device=device, **settings)._hold(knowledge)

    @property
    def _taught(self) -> Knowledge:
        check_is_fitted(self)
        return super()._taught

    def _twin(self) -> Self:
        twin: Self = clone(self)
        return twin

    def _hold(self, knowledge: Knowledge) -> Self:
        self._knowledge, self.n_features_in_ = knowledge, knowledge.description.n_features
        if columns := knowledge.description.columns:
            self.feature_names_in_ = np.array(columns, dtype=object)
        else:
            self.__dict__.pop("feature_names_in_", None)
        if knowledge.labels:
            self.classes_ = np.array(knowledge.classes)
            self.class_count_ = np.array([knowledge.counts[name] for name in knowledge.class_names])
        return self

    def _keywords(self, drawn_seed: int | None = None) -> dict[str, Any]:
        chosen: dict[str, Any] = self.get_params(deep=False)
        seed = chosen.pop("random_state")
        del chosen["device"]
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(2**31) if drawn_seed is None else drawn_seed
        return chosen | {"seed": seed}

    def _features(self, X: Any, reset: bool = False) -> Any:
        """`X` as an array or a sparse matrix, with the columns in the order first taught."""
        names = list(getattr(self, "feature_names_in_", ()))
        present = list(getattr(X, "columns", ()))
        if names and present != names and any(isinstance(name, str) for name in present):
            if missing := [repr(name) for name in names if name not in set(present)]:
                raise PerdureError(f"X lacks columns that the classifier needs: {listed(missing)}.")
            X = X[names]
        return validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=[np.float64, np.float32, np.float16]
        )


def estimator_around(knowledge: Knowledge, device: str) -> ContinualClassifier:
    return ContinualClassifier._around(knowledge, device)


def _blocks(x: Any) -> Iterator[tuple[slice, np.ndarray]]:
    size = rows_per_chunk(x.shape[1])
    for start in range(0, x.shape[0], size):
        rows = slice(start, start + size)
        block = x[rows].toarray() if scipy.sparse.issparse(x) else x[rows]
        check_finite(block, "X", start)
        yield rows, block


def _lesson(x: Any, labels: list[str]) -> Iterator[Rows]:
    return (Rows(block, labels[rows]) for rows, block in _blocks(x))


def _labels(y: Any, rows: int) -> tuple[list[str], list[Label]]:
    """Each row's class name, and each class's label as it was first written."""
    if y is None:
        raise PerdureError("ContinualClassifier requires y to be passed, but the target y is None.")
    # In a list that mixes them, NumPy would turn numbers and NaN into text.
    y = column_or_1d(np.array(y, dtype=object) if isinstance(y, list | tuple) else y, warn=True)
    if len(y) != rows:
        raise PerdureError(f"X and y have inconsistent numbers of samples: {rows} and {len(y)}.")
    names: list[str] = []
    spelled: dict[tuple[type, Any], str] = {}
    given: dict[str, Label] = {}
    for row, label in enumerate(y.tolist()):
        key = (type(label), label if np.isscalar(label) else None)
        if key not in spelled:
            spelled[key] = label_text(label := plain_label(label), f"Row {row} of y")
            if isinstance(label, float) and not label.is_integer():
                raise PerdureError(
                    f"Unknown label type: continuous. Row {row} of y is {label}, which is a "
                    "measurement and not a class. Give such labels as text."
                )
            given.setdefault(spelled[key], label)
        names.append(spelled[key])
    return names, list(given.values())
