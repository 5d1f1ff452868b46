"""`ContinualClassifier`: labels and validation for scikit-learn."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from perdure.errors import PerdureError, PerdureWarning
from perdure.inputs.arrays import check_finite
from perdure.inputs.chunks import rows_per_chunk
from perdure.inputs.description import InputDescription
from perdure.inputs.labels import label_text
from perdure.inputs.notices import listed
from perdure.teaching import model_file
from perdure.teaching.export import export_onnx
from perdure.teaching.knowledge import Knowledge, Label, Rows, check_same_input
from perdure.teaching.model_file import PathLike
from perdure.teaching.settings import Settings

_LESSON_NAME = "an array"


class ContinualClassifier(ClassifierMixin, BaseEstimator):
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

    _knowledge: Knowledge
    _description: InputDescription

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
        fresh = clone(self).partial_fit(X, y)
        return self._hold(fresh._knowledge, fresh._description)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn one more lesson. `classes` is never needed, and is taken for compatibility."""
        if hasattr(self, "_knowledge"):
            x, before, description = self._features(X), self._knowledge, self._description
            if why := before.settings.difference(self._settings(x.shape[1], before.settings.seed)):
                raise PerdureError(
                    f"This classifier was fitted with {why}. Call fit to start anew."
                )
        else:
            trial = clone(self)  # Validation records the width, which a refused call must not.
            x = trial._features(X, reset=True)
            names = getattr(trial, "feature_names_in_", None)
            columns = None if names is None else tuple(names)
            description = InputDescription("numbers", x.shape[1], columns=columns)
            before = Knowledge.empty(self._settings(x.shape[1]), x.shape[1], self.device)
        labels, given = _labels(y, x.shape[0])
        after, _ = before.taught(_lesson(x, labels), _LESSON_NAME, given)
        after.warn_of_changes(before)
        if after.settings.is_closed_form and after.repeats(before):
            message = "These same rows were taught before, and now count double."
            warnings.warn(message, PerdureWarning, stacklevel=2)
        return self._hold(after, description)

    def undo(self, X: ArrayLike, y: ArrayLike, *, force: bool = False) -> Self:
        """Subtract a lesson exactly. With `force` the rows may be any that were taught."""
        check_is_fitted(self)
        x = self._features(X)
        lesson = _lesson(x, _labels(y, x.shape[0])[0])
        return self._hold(self._knowledge.untaught(lesson, "X and y", force)[0])

    def merge(self, *others: "ContinualClassifier", force: bool = False) -> Self:
        """Add what `others` have learnt to this one. `force` lets a shared lesson count double."""
        check_is_fitted(self)
        knowledge = self._knowledge
        for other in others:
            check_is_fitted(other)
            check_same_input(self._description, other._description)
            knowledge = knowledge.merged(other._knowledge, force)
        return self._hold(knowledge)

    def rename(self, old: Label, new: Label, *, pool: bool = False) -> Self:
        """Give a class another label. With `pool` that may be another class's, making them one."""
        check_is_fitted(self)
        return self._hold(self._knowledge.renamed(_plain(old), _plain(new), pool))

    def drop(self, label: Label) -> Self:
        """Stop a class from being predicted. What its examples taught stays in the model."""
        check_is_fitted(self)
        return self._hold(self._knowledge.without_class(label))

    def blank(self) -> Self:
        """An untaught classifier with these settings and column scales, so the two can merge."""
        check_is_fitted(self)
        blank: Self = clone(self)
        return blank._hold(self._knowledge.blank(self.device), self._description)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label for each row."""
        best = [logits.argmax(1) for logits in self._logits(X)]
        return self.classes_.take(torch.cat(best).numpy())

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Probabilities [rows, classes]. Those of `exact` are calibrated."""
        return torch.cat(list(self._logits(X))).softmax(1).numpy()

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        return torch.cat(list(self._logits(X))).log_softmax(1).numpy()

    def save(self, path: PathLike) -> None:
        """Write the model file that `load` and the commands read."""
        check_is_fitted(self)
        model_file.save(path, self._knowledge, self._description)

    @classmethod
    def load(cls, path: PathLike, device: str = "cpu") -> Self:
        """Read a model file. One that was taught text or images takes its encoder's features."""
        return cls._around(*model_file.load(path, device), device)

    def export(self, path: PathLike) -> None:
        """Write one ONNX file from features to probabilities, with the class names inside."""
        check_is_fitted(self)
        export_onnx(Path(path).expanduser(), self._knowledge, self._description)

    @classmethod
    def _around(cls, knowledge: Knowledge, description: InputDescription, device: str) -> Self:
        settings = asdict(knowledge.settings)
        classifier = cls(random_state=settings.pop("seed"), device=device, **settings)
        return classifier._hold(knowledge, description)

    def _hold(self, knowledge: Knowledge, description: InputDescription | None = None) -> Self:
        self._knowledge, self._description = knowledge, description or self._description
        self.n_features_in_ = knowledge.n_features
        self.__dict__.pop("feature_names_in_", None)
        if self._description.columns:
            self.feature_names_in_ = np.array(self._description.columns, dtype=object)
        if knowledge.labels:
            self.classes_ = np.array(knowledge.classes)
            self.class_count_ = knowledge.learner.counts.cpu().numpy()[knowledge.predicted]
        return self

    def _settings(self, n_features: int, drawn_seed: int | None = None) -> Settings:
        chosen = self.get_params(deep=False)
        seed = chosen.pop("random_state")
        del chosen["device"]
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(2**31) if drawn_seed is None else drawn_seed
        return replace(Settings(**chosen), seed=seed).resolved(n_features)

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

    def _logits(self, X: ArrayLike) -> Iterator[Tensor]:
        check_is_fitted(self)
        return (self._knowledge.logits(block) for _, block in _blocks(self._features(X)))


def _blocks(x: Any) -> Iterator[tuple[slice, np.ndarray]]:
    size = rows_per_chunk(x.shape[1])
    for start in range(0, x.shape[0], size):
        rows = slice(start, start + size)
        block = x[rows].toarray() if scipy.sparse.issparse(x) else x[rows]
        check_finite(block, "X", start)
        yield rows, block


def _lesson(x: Any, labels: list[str]) -> Iterator[Rows]:
    return (Rows(block, labels[rows]) for rows, block in _blocks(x))


def _plain(label: Any) -> Any:
    """NumPy's scalars as Python's, and bytes as text, so that a file can hold them."""
    label = label.item() if isinstance(label, np.generic) else label
    return label_text(label) if isinstance(label, bytes) else label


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
            spelled[key] = label_text(label := _plain(label), f"Row {row} of y")
            if isinstance(label, float) and not label.is_integer():
                raise PerdureError(
                    f"Unknown label type: continuous. Row {row} of y is {label}, which is a "
                    "measurement and not a class. Give such labels as text."
                )
            given.setdefault(spelled[key], label)
        names.append(spelled[key])
    return names, list(given.values())
