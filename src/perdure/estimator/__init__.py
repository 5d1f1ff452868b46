"""The scikit-learn estimators."""

from perdure.core.state import State
from perdure.estimator.multi_label import ContinualMultiLabelClassifier
from perdure.estimator.single_label import ContinualClassifier

__all__ = ["ContinualClassifier", "ContinualMultiLabelClassifier", "estimator_around"]


def estimator_around(
    state: State, device: str
) -> ContinualClassifier | ContinualMultiLabelClassifier:
    """The estimator of the right kind that holds `state`."""
    kind = ContinualMultiLabelClassifier if state.multi_label else ContinualClassifier
    return kind._around(state, device)
