"""What the two estimators share: their parameters, their `X`, and their lessons."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from perdure.classifier import (
    Classifier,
    conflict,
    plain_label,
    starting_point,
    warn,
)
from perdure.core.changes import Teach
from perdure.core.lessons import Lesson
from perdure.core.state import HistoryEntry, Label, State, are_alike
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.data.rows import Source
from perdure.data.tables.frames import as_frame, is_mixed_frame
from perdure.devices import checked_device
from perdure.encoders.featuriser import open_source
from perdure.errors import PerdureError, listed
from perdure.estimator.arguments import Targets, are_texts, array_source, labelled, single_labels
from perdure.learners.base import LearnerSettings
from perdure.storage import PathLike
from perdure.store import stored

NEVER = -1e30
"""The logit of a class that is declared but has no example. Differences from it stay finite."""
_ARRAYS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32, np.float16]}


class Outputs(NamedTuple):
    """What a prediction reads, in one piece, so that no lesson can come between its parts.

    `places` has the position in `classes` of each class that the state predicts.
    """

    state: State
    classes: np.ndarray
    places: list[int]


class Estimator(Classifier, ClassifierMixin, BaseEstimator):
    """`ContinualClassifier` describes the parameters."""

    _multi_label: ClassVar[bool] = False
    _declared: tuple[Label, ...] = ()
    _outputs: Outputs

    def __init__(
        self,
        head: str | LearnerSettings = "exact",
        method: Any = "naive",
        *,
        width: int | None = None,
        scaling: str = "auto",
        hidden: int = 100,
        lr: float = 0.01,
        batch_size: int = 10,
        epochs: int | None = None,
        optimizer: str = "sgd",
        schedule: str = "constant",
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
        self.optimizer = optimizer
        self.schedule = schedule
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        call: str = super().__repr__(N_CHAR_MAX)
        return f"<{call}: {self._taught}>" if self.__sklearn_is_fitted__() else call

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Forget everything, and learn `X` [rows, features] with labels `y` as a first lesson."""
        fresh = self._twin().partial_fit(X, y, sample_weight=sample_weight)
        with self._writing:
            self._adopt(fresh)
            self.__dict__.pop("_seen", None)
            return self._hold(fresh._taught)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn one more lesson.

        Args:
            classes: labels to list in `classes_` from now on. One without examples has the
                probability 0. It is never required, and other labels may still come.
            sample_weight: for each row, where 2 counts as the row given twice.
        """
        with self._writing:
            if before := self._state:
                source = self._source(X, before.description, True)
                keywords = self._keywords(before.seed)
                if why := conflict(before.settings, before.seed, keywords, before.learner.problem):
                    raise PerdureError(
                        f"This classifier was fitted with {why}. Call fit to start anew."
                    )
            else:
                source = self._twin()._source(X, None, True)  # A refused call records no width.
                found = replace(source.description, multi_label=self._multi_label)
                before = starting_point(self._keywords(), found, checked_device(self.device))
            targets = self._targets(y)
            listed_classes = () if classes is None else single_labels(classes).given
            source = labelled(source, targets.by_row, sample_weight)
            declared, event = (
                [*targets.declared, *listed_classes],
                HistoryEntry.now("learn", "an array"),
            )
            lesson = Lesson(before, source, adds_up=True, anonymous=True)
            with self._changing(before) as draft:
                draft.apply(Teach(lesson, list(targets.given), event=event))
                if lesson.repeated == lesson.new and before.learner.keeps_sums:
                    warn("These rows were already taught, and now count double.")
                self._declared = tuple(dict.fromkeys([*self._declared, *declared]))
        return self

    def undo(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        force: bool = False,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Take taught rows out exactly, from any lessons. `force` is as for `Model.undo`."""
        with self._changing() as draft:
            source = self._source(X, draft.state.description)
            source = labelled(source, self._targets(y).by_row, sample_weight)
            draft.undo(source, HistoryEntry.now("undo", "an array"), force, anonymous=True)
        return self

    def rename(self, old: Label, new: Label, *, pool: bool = False) -> Self:
        """Give a class another label. With `pool` that may be another class's, making them one."""
        with self._writing:
            was = self._taught.class_named(plain_label(old))
            super().rename(old, new, pool=pool)
            moved = (plain_label(new) if label_text(one) == was else one for one in self._declared)
            self._declared = tuple(moved)
            return self._hold(self._taught)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Logits [rows, classes], or between two classes the second one's log-odds [rows]."""
        logits = self._scores(X, State.logits)[1]
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Probabilities [rows, classes]. Those of `exact` are calibrated."""
        return np.asarray(np.exp(self.predict_log_proba(X)))

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        logarithms = self._scores(X, State.log_probabilities)[1]
        return np.where(logarithms <= NEVER, -np.inf, logarithms)

    @classmethod
    def load(cls, path: PathLike, device: str = "cpu") -> Self:
        """Read a model file. One that was taught text or images takes its encoder's features."""
        path = Path(path).expanduser()
        state = stored.load(path, checked_device(device)).state
        if state.multi_label != cls._multi_label:
            other = f"Continual{'MultiLabel' * state.multi_label}Classifier"
            raise PerdureError(f"{path} holds a model for {other}, not for {cls.__name__}.")
        return cls._around(state, device)._came_from(path)

    # What the two kinds do differently

    def _targets(self, y: Any) -> Targets:
        return single_labels(y)

    def _ordered(self, labels: Sequence[Label]) -> list[Label]:
        return sorted(labels)

    def _adopt(self, fresh: Self) -> None:
        """Take over what a first lesson settled, beside the state."""
        self._declared = fresh._declared

    # The rest

    def _scores(
        self, X: ArrayLike, score: Callable[[State, np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The classes, and their scores [rows, classes]."""
        check_is_fitted(self)
        state, classes, places = self._outputs
        runs = list(map(partial(score, state), self._features(X, state)))
        scores = np.full((sum(map(len, runs)), len(classes)), NEVER)
        scores[:, places] = np.concatenate(runs)
        return classes, scores

    def _features(self, X: ArrayLike, state: State) -> Iterator[np.ndarray]:
        """Runs of rows. One without any input has the features 0."""
        source = self._source(X, state.description)
        for rows in source.rows():
            features = np.zeros((len(rows), state.description.n_features))
            features[rows.usable] = source.featurise(rows.take(rows.usable))
            yield features

    @classmethod
    def _around(cls, state: State, device: str) -> Self:
        own, fit = cls._get_param_names(), state.calibration
        settings = {name: value for name, value in state.settings.stored().items() if name in own}
        if (fit.min_confidence or fit.max_novelty < 1) and not state.multi_label:
            warn(
                "The model has stored thresholds, but `predict` answers every row, as scikit-learn "
                "expects. `answers` applies them, and gives None where the model is unsure."
            )
        return cls(random_state=state.seed, device=device, **settings)._hold(state)

    @property
    def _taught(self) -> State:
        check_is_fitted(self)
        return super()._taught

    def _twin(self) -> Self:
        twin: Self = clone(self)
        return twin

    def _hold(self, state: State) -> Self:
        description = state.description
        names = [column.name for column in description.mixed] or description.columns
        self._state = state
        self.n_features_in_ = len(names) if names else description.n_features
        if names:
            self.feature_names_in_ = np.array(names, dtype=object)
        else:
            self.__dict__.pop("feature_names_in_", None)
        if state.labels:
            known = {label_text(label): label for label in self._declared}
            known = {name: label for name, label in known.items() if name not in state.aliases}
            known |= dict(zip(state.names, state.labels, strict=True))
            kept = {name: label for name, label in known.items() if name not in state.dropped}
            labels = self._ordered(list(kept.values() if are_alike(kept.values()) else kept))
            places = {label_text(label): place for place, label in enumerate(labels)}
            classes = np.array(labels)
            self._outputs = Outputs(state, classes, [places[n] for n in state.class_names])
            self.class_count_ = np.array([state.counts.get(name, 0) for name in places])
            self.classes_ = classes
        else:  # All was undone.
            for name in ("classes_", "class_count_", "_outputs"):
                self.__dict__.pop(name, None)
        return self

    def _keywords(self, drawn_seed: int | None = None) -> dict[str, Any]:
        chosen: dict[str, Any] = self.get_params(deep=False)
        seed = chosen.pop("random_state")
        del chosen["device"]
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(2**31) if drawn_seed is None else drawn_seed
        return chosen | {"seed": seed}

    def _source(self, X: Any, known: InputDescription | None, teaching: bool = False) -> Source:
        """The rows of `X`, with its columns in the order first taught."""
        frame, names = as_frame(X), list(known.columns or ()) if known else []
        present = [] if frame is None else list(frame.columns)
        has_id = bool(known and known.id)
        if names not in ([], present) and str in map(type, present) and not has_id:
            if missing := [repr(name) for name in names if name not in set(present)]:
                raise PerdureError(f"X lacks columns that the classifier needs: {listed(missing)}.")
            X = frame.select(names).to_native() if frame is not None else X
        is_mixed = bool(known and known.mixed)
        is_table = frame is not None and (is_mixed or has_id or is_mixed_frame(X))
        if is_table or are_texts(X):
            if teaching:  # With labels beside it, none of its columns is taken for the label.
                labels = ["row"] * len(X)
                source = open_source(X, known=known, labels=labels, cache=True, teaching=True)
            else:
                source = open_source(X, known=known, label_use="ignored", cache=False)
            return replace(source, length=len(X))
        gaps = known.takes_gaps if known else frame is not None
        checks = _ARRAYS | {"ensure_all_finite": "allow-nan" if gaps else True}
        if known and is_mixed:  # Its features, as `perdure embed` gives them.
            if (x := check_array(X, **checks)).shape[1] != known.n_features:
                raise PerdureError(f"X must be a data frame with the columns of {known}.")
            return array_source(x, known)
        x = validate_data(self, X, reset=known is None, **checks)
        columns = tuple(getattr(self, "feature_names_in_", ())) or None
        return array_source(
            x, known or InputDescription("numbers", x.shape[1], columns=columns, gaps=gaps)
        )
