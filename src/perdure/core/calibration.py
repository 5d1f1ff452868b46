"""What `calibrate` stores in a model, and how it applies to logits."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from perdure.errors import PerdureError

STALE_SHARE = 0.25
"""How far the number of examples may move before a calibration is called stale."""


@dataclass(frozen=True)
class Calibration:
    """A fit on held-out rows. The defaults change nothing, and stand for a model without one.

    Attributes:
        temperature: what the logits are divided by, before their softmax or sigmoid.
        precision: the precision that the two thresholds were chosen for, if any.
        min_confidence: a row is answered only if its best probability is at least this. With
            several labels, a label is given from this probability on, or from 0.5 if it is 0.
        max_novelty: and only if its novelty is at most this. At 1, novelty is not needed.
        rows: the held-out rows that it was fitted on.
        examples: how many examples the model held then.
        classes: `classes_digest` of the classes that it predicted then.
    """

    temperature: float = 1.0
    precision: float | None = None
    min_confidence: float = 0.0
    max_novelty: float = 1.0
    rows: int = 0
    examples: float = 0.0
    classes: str = ""

    def __post_init__(self) -> None:
        shares = (self.precision or 0, self.min_confidence, self.max_novelty)
        if not (0 < self.temperature < math.inf and all(0 <= share <= 1 for share in shares)):
            raise PerdureError("its calibration is out of range")

    def scaled(self, logits: np.ndarray) -> np.ndarray:
        """The calibrated logits."""
        return np.asarray(logits / self.temperature)

    def staleness(self, classes: Iterable[str], examples: float) -> str | None:
        """Why it may not fit a model that has these classes and examples, or None if it does."""
        if not self.rows:
            return None
        if classes_digest(classes) != self.classes:
            return "its classes have changed"
        if abs(examples - self.examples) > STALE_SHARE * self.examples:
            return f"it has gone from {self.examples:,.0f} to {examples:,.0f} examples"
        return None

    def after_renaming(self, before: Sequence[str], after: Sequence[str]) -> "Calibration":
        """A new name changes no answer, so it leaves a calibration as fresh as it was."""
        was_fresh = len(before) == len(after) and classes_digest(before) == self.classes
        return replace(self, classes=classes_digest(after)) if was_fresh else self


def classes_digest(classes: Iterable[str]) -> str:
    return hashlib.blake2b(json.dumps(sorted(classes)).encode(), digest_size=8).hexdigest()
