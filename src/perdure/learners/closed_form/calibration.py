"""From margins to logits, by rules that need only the sums.

A held-out set would have to be stored, and scoring each lesson before learning it would depend on
their order. The constants were fitted on validation parts of text, image, table and synthetic
data. docs/concepts/choosing.md gives the calibration that they reach.
"""

import numpy as np

from perdure.learners.closed_form.ridge import Fit

LARGE_CLASS = 500
PROBED_CLASSES = 256


def boosts(counts: np.ndarray, power: float) -> np.ndarray:
    """The ridge shrinks a small class's scores most. Large ones keep their natural odds."""
    boosts = (1 + LARGE_CLASS / counts) ** power
    return np.asarray(boosts * counts.sum() / (boosts @ counts))


def logit_scales(fit: Fit, taught: np.ndarray, power: float) -> np.ndarray:
    """The factor by which the score of each `taught` class becomes its logit."""
    boost = boosts(fit.counts[taught], power)
    classes, (signal, noise) = len(boost), signal_and_noise(fit)
    unevenness = _unevenness(fit, taught)
    crowded = _crowded_sharpness(fit, classes, signal, noise) / unevenness**0.2
    # Leaving one example out understates what a class of very few has learnt.
    signal = max(signal, 0.0) + 0.4 * classes / fit.examples
    noise = min(max(noise, 0.02), 1.0)
    # Bayes' rule gives this if the noise is Gaussian and falls evenly on all classes.
    ideal = classes * signal / noise
    # Real noise has heavier tails and falls on a few lookalikes, and the boosts magnify it.
    usual = 1.6 * classes**0.6 * signal**0.15 / noise**0.4 / unevenness**0.27
    return np.asarray(boost * min(ideal, max(usual, crowded) / boost.mean() ** 0.55))


def _crowded_sharpness(fit: Fit, classes: int, signal: float, noise: float) -> float:
    """A share of Bayes' sharpness, for classes so many that even their own rows score little."""
    seen = max(float(fit.explained.sum() / fit.variation.sum()), 1e-9)
    # Left out, one of a class's k rows meets only k - 1 others.
    unseen = min(max(signal, 0.0) / max(1 - classes / fit.examples, 0.5), seen)
    return 0.45 * classes * unseen / max(noise, 0.1 * seen) / (1 + (seen / 0.15) ** 2)


def log_odds(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the shift by which each of several labels' scores becomes its log-odds."""
    shares, variation = np.clip(fit.counts / fit.examples, 1e-6, 1 - 1e-6), fit.variation
    own = 1 - fit.examples / fit.spare * (1 - fit.explained / np.maximum(variation, 1e-9))
    # A label of few examples says little about its own signal, so it takes that of all.
    signal = np.clip((variation * own + 5 * signal_and_noise(fit)[0]) / (variation + 5), 0.05, 1)
    # A score estimates the label's probability, so the odds are even near a half. The ridge
    # shrinks a score towards the label's share, which moves that point a little the same way.
    scale = 13 * signal**0.55 / (4 * shares * (1 - shares)) ** 0.12
    return scale, -scale / 2 - 0.15 * np.log(shares / (1 - shares))


def signal_and_noise(fit: Fit) -> tuple[float, float]:
    """Unseen examples' centred scores, as `signal` times the centred label plus noise.

    The noise is given as a share of the labels' variation. Both come from generalised
    cross-validation, which estimates each example's residual had it been left out.
    """
    left_out, variation = fit.examples / fit.spare, max(fit.variation.sum(), 1e-30)
    signal = float(1 - left_out * (1 - fit.explained.sum() / variation))
    return signal, float(left_out**2 * fit.residual.sum() / variation - (1 - signal) ** 2)


def _unevenness(fit: Fit, taught: np.ndarray) -> float:
    """The kurtosis of classes' mean scores for the others, over a Gaussian's. At least 1."""
    probed = np.flatnonzero(taught)
    classes = len(probed)
    if classes > PROBED_CLASSES:  # Evenly spaced in an order that the sums alone decide.
        places = np.linspace(0, classes - 1, PROBED_CLASSES).astype(int)
        probed = probed[np.argsort(fit.bias[probed])[places]]
    squares = fourths = 0.0
    for some in np.array_split(probed, 1 + classes // 20_000):
        scores = fit.class_sums[some] / fit.counts[some, None] @ fit.weight.T + fit.bias
        scores[np.arange(len(some)), some] = 0
        scores -= scores.sum(1, keepdims=True) / (classes - 1)
        scores[np.arange(len(some)), some] = 0
        scores *= scores * taught
        squares, fourths = squares + scores.sum(), fourths + np.vdot(scores, scores)
    pairs = len(probed) * (classes - 1)
    return max(fourths / pairs / (squares / pairs + 1e-16) ** 2 / 3, 1.0)


def sharpness(fit: Fit, classes: int, trusted: float, has_pool: bool) -> float:
    """The factor by which the cosine readout's margins, relative to the best, become logits.

    `trusted` is the share of classes with a telling name, which vouches for some signal.
    """
    # With one example to a class, or none, the sums cannot tell how hard the problem is.
    told = max(1 - classes / max(fit.examples, 1), 0)
    signal = np.clip(signal_and_noise(fit)[0], 0.35 * trusted, 1)
    # The ridge understates a weak signal. But if many examples show none, there is none.
    doubt = min(0.05, 0.5 * (1 - told) + signal / 3)
    earned = 0.07 + 0.12 * np.log(classes) + (0.6 * told + 1 / classes) * np.log(signal + doubt)
    # Among hundreds of classes the ridge shows little signal even where the cosine is sure.
    crowded = max(classes / 100, 1) ** (0.27 * (1 - signal))
    # A pool widens the margins by more than it improves them, until taught rows replace it.
    widened = 1 + has_pool * 0.4 * classes / (classes + 10) / (1 + fit.examples / classes / 20)
    return float(crowded / widened * np.exp(2.35 - 1.8 / classes + told * earned))


def log_priors(support: np.ndarray) -> np.ndarray:
    """A class's size counts for less than Bayes' rule says, since new classes start small.

    Among many classes it counts least, or the large ones would together swamp a small one.
    """
    known = support > 0
    priors = (0.2 + 1 / known.sum()) * np.log(support + 0.1 * support[known].mean() + 30)
    return np.asarray(priors - priors[known].mean())
