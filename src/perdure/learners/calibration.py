"""From ridge scores to logits."""

from torch import Tensor

from perdure.learners.ridge import Fit

LARGE_CLASS = 500


def boosts(counts: Tensor) -> Tensor:
    boost = (1 + LARGE_CLASS / counts.double()) ** 0.6
    return boost * counts.sum() / (boost * counts).sum()


def sharpness(fit: Fit) -> float:
    return 12.0
