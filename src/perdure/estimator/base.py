"""What the two estimators share: their parameters, their `X`, and their lessons."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from perdure.classifier import (
    Classifier,
    conflict,
    lesson_taught,
    plain_label,
    starting_point,
)
from perdure.core.state import State, are_alike
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.data.notices import listed
from perdure.data.tables.memory import as_frame, is_mixed_frame
from perdure.devices import checked_device
from perdure.encoders.featuriser import frame_features
from perdure.encoders.kept import Encoders
from perdure.errors import PerdureError
from perdure.estimator.arguments import Targets, blocks, lesson, single_labels
from perdure.learners.base import LearnerSettings
from perdure.store import model_file
from perdure.store.model_file import PathLike
from perdure.store.schema import Label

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
    _encoders: Encoders | None = None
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
                x, keywords = self._features(X, before.description)[1], self._keywords(before.seed)
                if why := conflict(before.settings, before.seed, keywords, before.learner.problem):
                    raise PerdureError(
                        f"This classifier was fitted with {why}. Call fit to start anew."
                    )
            else:
                found, x = self._twin()._features(X)  # A refused call must record no width.
                found = replace(found, multi_label=self._multi_label)
                before = starting_point(self._keywords(), found, checked_device(self.device))
            targets = self._targets(y)
            declared = [
                *targets.declared,
                *(() if classes is None else single_labels(classes).given),
            ]
            rows = lesson(x, before.description, targets.by_row, sample_weight)
            after, _ = lesson_taught(before, rows, "an array", "noted", targets.given)
            self._declared = tuple(dict.fromkeys([*self._declared, *declared]))
            return self._hold(after)

    def undo(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        force: bool = False,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Subtract a lesson exactly. With `force` the rows may be any that were taught."""
        description, x = self._features(X, self._taught.description)
        self._subtract(
            lesson(x, description, self._targets(y).by_row, sample_weight), "X and y", force
        )
        return self

    def rename(self, old: Label, new: Label, *, pool: bool = False) -> Self:
        """Give a class another label. With `pool` that may be another class's, making them one."""
        with self._writing:
            after, was = (
                self._taught.renamed(plain_label(old), plain_label(new), pool),
                label_text(old),
            )
            moved = (plain_label(new) if label_text(one) == was else one for one in self._declared)
            self._declared = tuple(moved)
            return self._hold(after)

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
        state = model_file.load(path, checked_device(device))
        if state.multi_label != cls._multi_label:
            other = f"Continual{'MultiLabel' * state.multi_label}Classifier"
            raise PerdureError(f"{path} holds a model for {other}, not for {cls.__name__}.")
        return cls._around(state, device)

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
        x = self._features(X, state.description)[1]
        scores = np.full((x.shape[0], len(classes)), NEVER)
        for rows, block in blocks(x, state.description):
            scores[rows, places] = score(state, block)
        return classes, scores

    @classmethod
    def _around(cls, state: State, device: str) -> Self:
        stored, own = state.settings.stored(), cls._get_param_names()
        settings = {name: value for name, value in stored.items() if name in own}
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
            known |= dict(zip(state.names, state.labels, strict=True))
            kept = {name: label for name, label in known.items() if name not in state.dropped}
            labels = self._ordered(list(kept.values() if are_alike(kept.values()) else kept))
            places = {label_text(label): place for place, label in enumerate(labels)}
            classes = np.array(labels)
            self._outputs = Outputs(state, classes, [places[n] for n in state.class_names])
            self.class_count_ = np.array([state.counts.get(name, 0) for name in places])
            self.classes_ = classes
        return self

    def _keywords(self, drawn_seed: int | None = None) -> dict[str, Any]:
        chosen: dict[str, Any] = self.get_params(deep=False)
        seed = chosen.pop("random_state")
        del chosen["device"]
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(2**31) if drawn_seed is None else drawn_seed
        return chosen | {"seed": seed}

    def _features(
        self, X: Any, known: InputDescription | None = None
    ) -> tuple[InputDescription, Any]:
        """`X` as an array or a sparse matrix, with the columns in the order first taught."""
        frame, names = as_frame(X), list(known.columns or ()) if known else []
        present = [] if frame is None else list(frame.columns)
        if frame is not None and names not in ([], present) and str in map(type, present):
            if missing := [repr(name) for name in names if name not in set(present)]:
                raise PerdureError(f"X lacks columns that the classifier needs: {listed(missing)}.")
            X = frame.select(names).to_native()
        is_mixed = bool(known and known.mixed)
        if frame is not None and (is_mixed or is_mixed_frame(X)):
            if known and known.encoders and not self._encoders:
                self._encoders = Encoders()
            return frame_features(X, known, self._encoders)
        gaps = bool(known.gaps or is_mixed) if known else frame is not None
        checks = _ARRAYS | {"ensure_all_finite": "allow-nan" if gaps else True}
        if known and is_mixed:  # Its features, as `perdure embed` gives them.
            if (x := check_array(X, **checks)).shape[1] != known.n_features:
                raise PerdureError(f"X must be a data frame with the columns of {known}.")
            return known, x
        x = validate_data(self, X, reset=known is None, **checks)
        columns = tuple(getattr(self, "feature_names_in_", ())) or None
        return known or InputDescription("numbers", x.shape[1], columns=columns, gaps=gaps), x
