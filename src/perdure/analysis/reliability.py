"""Whether confidence can be trusted: accuracy by confidence, and precision against coverage."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

BINS = 15
THRESHOLDS = np.array([*range(0, 950, 50), *range(950, 1000, 10), 995, 999]) / 1000
_FAINTEST_LABEL = 0.05


@dataclass(frozen=True)
class Bin:
    """The answers within one of 15 equal ranges of confidence: their number and their means."""

    answers: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Cut:
    """What answering only from `min_confidence` on gives. A row of an untaught class is an error.

    Attributes:
        precision: the share of the answers that are right, or None if there is none.
        coverage: the share of the rows that are answered. With several labels in a row, the share
            of the true labels that are found.
    """

    min_confidence: float
    precision: float | None
    coverage: float


@dataclass(frozen=True)
class Claims:
    """What a model says of labelled rows: each one's best class, or each label that it may have.

    Attributes:
        confidence, right: one for each claim.
        taught: whether the model could have been right.
        total: the rows, or their true labels, against which coverage is counted.
    """

    confidence: np.ndarray
    right: np.ndarray
    taught: np.ndarray
    total: int
    multi_label: bool

    @classmethod
    def of(cls, probabilities: np.ndarray, truth: np.ndarray, multi_label: bool) -> "Claims":
        """From probabilities and true classes, both [rows, classes]."""
        if multi_label:  # Most labels are plainly absent, and would drown the others.
            made = probabilities >= _FAINTEST_LABEL
            return cls(probabilities[made], truth[made], made[made], int(truth.sum()), True)
        best = np.arange(len(truth)), probabilities.argmax(1)
        return cls(probabilities[best], truth[best], truth.max(1), len(truth), False)

    @classmethod
    def joined(cls, parts: Sequence["Claims"]) -> "Claims":
        confidence, right, taught = np.hstack([(p.confidence, p.right, p.taught) for p in parts])
        total = sum(part.total for part in parts)
        return cls(confidence, right > 0, taught > 0, total, parts[0].multi_label)


class Reliability:
    """Sums up claims as they pass. `thresholds` are the confidences at which `cuts` are made."""

    def __init__(self, thresholds: np.ndarray = THRESHOLDS) -> None:
        self._thresholds, self._total = thresholds, 0
        self._bins = np.zeros((3, BINS))  # Answers, confidence and right answers.
        self._cuts = np.zeros((3, len(thresholds)))  # Answers, right answers and what is covered.

    def add(self, claims: Claims, allowed: np.ndarray | bool = True) -> None:
        """Claims that are not `allowed` count as unanswered at every threshold."""
        confidence, right = claims.confidence[claims.taught], claims.right[claims.taught]
        bins = np.ceil(confidence * BINS).astype(int).clip(1, BINS) - 1
        self._bins += [np.bincount(bins, weights, BINS) for weights in (None, confidence, right)]
        made = (claims.confidence >= self._thresholds[:, None]) & allowed
        answered, correct = made.sum(1), (made & claims.right).sum(1)
        self._cuts += [answered, correct, correct if claims.multi_label else answered]
        self._total += claims.total

    @property
    def error(self) -> float:
        """The mean gap between confidence and accuracy, over the bins."""
        answers, confidence, right = self._bins
        return float(np.abs(confidence - right).sum() / max(answers.sum(), 1))

    @property
    def bins(self) -> list[Bin]:
        return [Bin(int(n), sure / n, right / n) for n, sure, right in self._bins.T.tolist() if n]

    @property
    def cuts(self) -> list[Cut]:
        counted = zip(self._thresholds.tolist(), self._cuts.T.tolist(), strict=True)
        return [
            Cut(threshold, right / answered if answered else None, covered / max(self._total, 1))
            for threshold, (answered, right, covered) in counted
        ]
