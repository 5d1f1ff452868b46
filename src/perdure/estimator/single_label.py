"""`ContinualClassifier`: one class for each row."""

import numpy as np
from numpy.typing import ArrayLike

from perdure.core.state import Label, State
from perdure.estimator.base import Estimator


class ContinualClassifier(Estimator):
    """A classifier whose `partial_fit` takes new classes at any time.

    `X` is an array, a sparse matrix, a list or a series of texts, or a data frame of numbers,
    categories and texts, in which cells may be empty. A call that is refused or interrupted leaves
    the classifier exactly as it was, and any number of threads may teach it and predict with it.

    Args:
        head: a closed-form learner, `exact`, `ncm`, `lda` or `fecam`; a network such as
            `mhc:0.1+lwn`; or the `LearnerSettings` of a learner of your own. With `exact`, the
            order of the lessons does not matter for encoder features, and little for a table.
        method: how a network is kept from forgetting: a `Method`, or a name such as `er` or `der`
            with any settings, as in `er:memory=500`. A bare `er` keeps 2,000 rows in all.
        width: the random units of `exact`. By default up to 4,096, by the number of features.
        scaling: `rows` normalises each row, as suits encoder features. `columns` scales each
            column by the first lesson, as suits tables. `none` is for columns that are
            standardised already, and `auto` chooses among them from the first lesson.
        hidden, lr, batch_size: a network's width, learning rate and rows per step.
        epochs: a network's passes over a lesson. By default 5, and more for a small lesson.
        optimizer, schedule: a network's, such as `adam` and `cosine`.
        random_state: seeds the random layer or the network. Only models of one seed can merge.
        device: `cpu`, `cuda` or `auto`.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        class_count_: the examples taught for each of them, or their total weight.
        n_features_in_, feature_names_in_: as throughout scikit-learn. Once names are known, a
            data frame's columns are chosen by name.

    >>> classifier = ContinualClassifier().partial_fit([[0, 1], [1, 1]], ["cat", "cat"])
    >>> classifier.partial_fit([[8, 0], [9, 1]], ["ant", "ant"]).predict([[0, 0], [9, 0]]).tolist()
    ['cat', 'ant']
    """

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label for each row."""
        classes, logits = self._scores(X, State.logits)
        return np.asarray(classes.take(logits.argmax(1)))

    def answers(self, X: ArrayLike) -> list[Label | None]:
        """As `predict`, but None for a row that fails the thresholds that `calibrate` stored."""
        state = self._taught
        fit, labels, found = state.calibration, state.classes, []
        for features in self._features(X, state):
            probabilities = state.probabilities(features)
            is_sure = probabilities.max(1) >= fit.min_confidence
            if fit.max_novelty < 1:
                is_sure &= state.novelty(features) <= fit.max_novelty
            pairs = zip(probabilities.argmax(1), is_sure, strict=True)
            found += [labels[best] if sure else None for best, sure in pairs]
        return found
