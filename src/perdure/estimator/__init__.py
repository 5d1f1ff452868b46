"""The scikit-learn estimators."""

from perdure.estimator.multi_label import ContinualMultiLabelClassifier
from perdure.estimator.single_label import ContinualClassifier
from perdure.teaching.knowledge import Knowledge

__all__ = ["ContinualClassifier", "ContinualMultiLabelClassifier", "estimator_around"]


def estimator_around(
    knowledge: Knowledge, device: str
) -> ContinualClassifier | ContinualMultiLabelClassifier:
    """The estimator of the right kind that holds `knowledge`."""
    kind = ContinualMultiLabelClassifier if knowledge.multi_label else ContinualClassifier
    return kind._around(knowledge, device)
