"""From ridge scores to logits, by rules that need only the sums.

A held-out set would have to be stored, and scoring each lesson before learning it would depend on
their order. The constants were fitted on validation parts of text, image, table and synthetic
data. docs/choosing.md gives the calibration that they reach.
"""

import torch
from torch import Tensor

from perdure.learners.gram import PANEL
from perdure.learners.ridge import Fit

LARGE_CLASS = 500


def logit_scales(fit: Fit, class_sums: Tensor, counts: Tensor) -> Tensor:
    """The factor [classes] by which each class's ridge score becomes its logit."""
    # The ridge shrinks a small class's scores most. Large ones keep their natural odds.
    boosts = (1 + LARGE_CLASS / counts.double()) ** 0.6
    boosts *= counts.sum() / (boosts * counts).sum()

    classes, (signal, noise) = len(counts), signal_and_noise(fit)
    # Leaving one example out understates what a class of very few has learnt.
    signal = max(signal, 0.0) + 0.4 * classes / fit.examples
    noise = min(max(noise, 0.02), 1.0)
    # Bayes' rule gives this if the noise is Gaussian and falls evenly on all classes.
    ideal = classes * signal / noise
    # Real noise has heavier tails and falls on a few lookalikes, and the boosts magnify it.
    unevenness = _unevenness(fit, class_sums / counts[:, None])
    usual = 1.6 * classes**0.6 * signal**0.15 / noise**0.4 / unevenness**0.27
    sharpness: float = min(ideal, usual / float(boosts.mean()) ** 0.55)
    return sharpness * boosts


def signal_and_noise(fit: Fit) -> tuple[float, float]:
    """Unseen examples' centred scores, as `signal` times the centred one-hot label plus noise.

    The noise is given as a share of the labels' variation. Both come from generalised
    cross-validation, which estimates each example's residual had it been left out.
    """
    left_out = fit.examples / fit.spare
    signal = 1 - left_out * (1 - fit.explained / fit.variation)
    return signal, left_out**2 * fit.residual / fit.variation - (1 - signal) ** 2


def _unevenness(fit: Fit, means: Tensor) -> float:
    """The kurtosis of each class's mean scores for the others, over a Gaussian's. At least 1."""
    classes, squares, fourths = len(means), 0.0, 0.0
    for start in range(0, classes, PANEL):
        scores = torch.addmm(fit.bias, means[start : start + PANEL], fit.weight.T)
        own = scores.diagonal(start)
        scores -= ((scores.sum(1) - own) / (classes - 1))[:, None]
        own.zero_()
        squares += float(scores.square_().sum())
        fourths += float(scores.square_().sum())
    pairs = classes * (classes - 1)
    return max(fourths / pairs / (squares / pairs + 1e-16) ** 2 / 3, 1.0)
