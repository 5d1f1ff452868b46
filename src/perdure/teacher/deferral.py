"""Which inputs a model answers itself, and which it defers to its teacher.

Each reply shows whether the model's guess agreed. A logistic curve through the latest of these
gives the chance of a disagreement at each confidence. The threshold is the lowest at which the
expected disagreements, among the latest inputs, stay within the allowance. Doubtful inputs alone
would show nothing of the sure ones, so a random share of those is audited.
"""

import threading
from collections import deque
from typing import Literal

import numpy as np
from scipy.special import expit, logit

AUDITED = 0.03
ALLOWANCE_USED = 0.95
"""The rest is a margin for the curve's error."""
WINDOW, REPLIES = 1_000, 300
"""Few replies, since the model improves, and old ones would make it doubt itself too long."""
LEAST_REPLIES, PRIOR_WEIGHT = 30, 0.5

Route = Literal["local", "audited", "deferred"]


class Deferral:
    """`agreement` is the share of all answers that are to be the teacher's own."""

    def __init__(self, agreement: float, seed: int = 0) -> None:
        self._allowance = ALLOWANCE_USED * (1 - agreement)
        self._random, self._lock = np.random.default_rng(seed), threading.Lock()
        self._inputs: deque[float] = deque(maxlen=WINDOW)
        self._replies: deque[tuple[float, bool]] = deque(maxlen=REPLIES)
        self._agreed = deque[bool](maxlen=200), deque[bool](maxlen=200)
        self.threshold = np.inf

    def route(self, confidence: float, is_withheld: bool = False) -> Route:
        """An answer that other thresholds have withheld is deferred in any case."""
        with self._lock:
            self._inputs.append(confidence)
            if is_withheld or confidence < self.threshold:
                return "deferred"
            return "audited" if self._random.random() < AUDITED else "local"

    def compare(self, confidence: float, agreed: bool, route: Route) -> None:
        """Take in whether the teacher's reply was the model's guess."""
        with self._lock:
            self._replies.append((confidence, agreed))
            self._agreed[route == "deferred"].append(agreed)
            if len(self._replies) >= LEAST_REPLIES:
                surest = np.sort(self._inputs)[::-1]
                seen = np.array(self._replies)
                risk = _curve(seen[:, 0], seen[:, 1], surest)
                local = np.searchsorted(risk.cumsum(), self._allowance * len(surest), "right")
                self.threshold = surest[local - 1] if local else np.inf

    def agreement(self, route: Route) -> float | None:
        """How often the model's guess was the teacher's on that side of the threshold, of late."""
        with self._lock:
            agreed = self._agreed[route == "deferred"]
            return sum(agreed) / len(agreed) if agreed else None


def _curve(confidence: np.ndarray, agreed: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The chance of a disagreement `at` some confidences, by Newton's method.

    The prior is that the confidence is calibrated. Most replies lie under the threshold, and a
    prior of no slope would flatten the curve just where it is used.
    """
    x, asked = (
        np.column_stack([np.ones(len(one)), logit(one.clip(1e-4, 1 - 1e-4))])
        for one in (confidence, at)
    )
    weights = prior = np.array([0.0, 1.0])
    for _ in range(15):
        p = expit(x @ weights)
        curvature = (x.T * (p * (1 - p))) @ x + PRIOR_WEIGHT * np.eye(2)
        slope = x.T @ (agreed - p) - PRIOR_WEIGHT * (weights - prior)
        step = np.linalg.solve(curvature, slope)
        weights = weights + step / max(1, abs(step).max())  # A full step can overshoot.
    return np.asarray(expit(-asked @ weights))
