"""From ridge scores to logits, by rules that need only the sums.

A held-out set would have to be stored, and fitting on each lesson before learning it would depend
on their order. The constants were fitted on validation parts of text, image and table data; the
measured calibration is in docs/choosing.md.
"""

from torch import Tensor

from perdure.learners.ridge import Fit

LARGE_CLASS = 500


def logit_scales(fit: Fit, counts: Tensor) -> Tensor:
    """The factor [classes] by which each class's ridge score becomes its logit."""
    # The ridge shrinks a small class's scores most. Large ones keep their natural odds.
    boosts = (1 + LARGE_CLASS / counts.double()) ** 0.6
    boosts *= counts.sum() / (boosts * counts).sum()
    # Boosts magnify the noise in the scores too.
    sharpness: float = 2.5 * len(counts) ** 0.4 * _signal_to_noise(fit) ** 0.2
    return sharpness * boosts / boosts.mean() ** 0.6


def _signal_to_noise(fit: Fit) -> float:
    """How clearly the scores of unseen examples will show their class.

    Generalised cross-validation estimates the residuals with each example left out. Those split
    the centred scores into `signal` times the centred one-hot label, and `noise`.
    """
    left_out = fit.examples / fit.spare
    signal = 1 - left_out * (1 - fit.explained / fit.variation)
    noise = left_out**2 * fit.residual / fit.variation - (1 - signal) ** 2
    return max(signal, 0.05) / min(max(noise, 0.02), 1.0)
