"""What `calibrate` stores in a model, and for how long it holds.

A calibration describes the model that it was fitted to. It outlives a few corrections, but not
another set of classes or a large lesson. While it is stale its figures are set aside, and the
confidence is the learner's own. A model that was asked for a precision must not begin to answer
everything, so it then answers where its own confidence reaches that precision.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from perdure.errors import PerdureError

if TYPE_CHECKING:
    from perdure.core.state import State

STALE_SHARE = 0.25
"""How much of a model's examples may come or go before its calibration is stale."""
RELABELLED_WEIGHT = 5
"""Wrong labels flatten every score, so mending one moves the confidence more than a new row."""


@dataclass(frozen=True)
class Calibration:
    """A fit on held-out rows. The defaults change nothing, and stand for a model without one.

    The temperature and the two thresholds are always those in force.

    Attributes:
        temperature: what the logits are divided by, before their softmax or sigmoid.
        precision: the precision that was asked for, if any.
        min_confidence: a row is answered only if its best probability is at least this. With
            several labels, a label is given from this probability on, or from 0.5 if it is 0.
        max_novelty: and only if its novelty is at most this. At 1, novelty is not needed.
        rows: the held-out rows that it was fitted on.
        examples: how many examples the model held then.
        classes: `classes_digest` of the classes that it predicted then.
        relabelled: how many examples have been given another label since.
        outdated: what has changed that no undo brings back, such as "its encoder".
        is_estimate: whether the rows were too few to show that the thresholds reach `precision`.
        set_aside: while it is stale, the fitted temperature and thresholds.
    """

    temperature: float = 1.0
    precision: float | None = None
    min_confidence: float = 0.0
    max_novelty: float = 1.0
    rows: int = 0
    examples: float = 0.0
    classes: str = ""
    relabelled: float = 0.0
    outdated: str = ""
    is_estimate: bool = False
    set_aside: tuple[float, float, float] | None = None

    def __post_init__(self) -> None:
        shares = (self.precision or 0, self.min_confidence, self.max_novelty)
        if not (0 < self.temperature < math.inf and all(0 <= share <= 1 for share in shares)):
            raise PerdureError("its calibration is out of range")

    def scaled(self, logits: np.ndarray) -> np.ndarray:
        """The calibrated logits."""
        return np.asarray(logits / self.temperature)

    def staleness(self, classes: Iterable[str], examples: float) -> str | None:
        """Why it does not fit a model that has these classes and examples, or None if it does."""
        if not self.rows:
            return None
        if self.outdated:
            return f"{self.outdated} has changed"
        if classes_digest(classes) != self.classes:
            return "its classes have changed"
        added, relabelled = abs(examples - self.examples), RELABELLED_WEIGHT * self.relabelled
        if added + relabelled <= STALE_SHARE * self.examples:
            return None
        if relabelled > added:
            return f"{self.relabelled:,.0f} of its examples have been relabelled"
        return f"it has gone from {self.examples:,.0f} to {examples:,.0f} examples"

    def after_renaming(self, before: Sequence[str], after: Sequence[str]) -> "Calibration":
        """A new name changes no answer, so it leaves a calibration as fresh as it was."""
        was_fresh = len(before) == len(after) and classes_digest(before) == self.classes
        return replace(self, classes=classes_digest(after)) if was_fresh else self


def classes_digest(classes: Iterable[str]) -> str:
    return hashlib.blake2b(json.dumps(sorted(classes)).encode(), digest_size=8).hexdigest()


def staleness(state: "State") -> str | None:
    return state.calibration.staleness(state.class_names, state.examples)


def recheck_calibration(state: "State", relabelled: float = 0, outdated: str = "") -> "State":
    """`state` with a stale calibration set aside, or with one that fits again back in force.

    Every change and every export ends with this. `relabelled` and `outdated` say what the change
    did that the classes and the number of examples do not show.
    """
    old = state.calibration
    if not old.rows:
        return state
    new = replace(old, relabelled=old.relabelled + relabelled, outdated=old.outdated or outdated)
    fitted = old.set_aside or (old.temperature, old.min_confidence, old.max_novelty)
    is_stale = new.staleness(state.class_names, state.examples)
    temperature, least, most = (1.0, old.precision or 0.0, 1.0) if is_stale else fitted
    new = replace(
        new,
        temperature=temperature,
        min_confidence=least,
        max_novelty=most,
        set_aside=fitted if is_stale else None,
    )
    return state if new == old else replace(state, calibration=new)


def calibration_facts(state: "State") -> dict[str, Any] | None:
    """Plain values for `info` and for a bundle. `precision` is there only while it is promised."""
    fit, stale = state.calibration, staleness(state)
    shown = ("temperature", "min_confidence", "max_novelty", "rows", "examples")
    promise = {
        "precision": None if stale or fit.is_estimate else fit.precision,
        "target": fit.precision,
    }
    facts = {name: getattr(fit, name) for name in shown} | promise | {"stale": stale}
    return facts if fit.rows else None


def stale_notice(state: "State") -> str | None:
    """What to tell whoever changes, asks or exports a model whose calibration is stale."""
    if not (why := staleness(state)):
        return None
    fit = state.calibration
    meanwhile = "It is set aside."
    if not fit.set_aside:
        meanwhile = "It promises nothing, and will be set aside at the model's next change."
    elif fit.precision:
        meanwhile = (
            "It is set aside, and no precision is promised. Meanwhile an answer needs a "
            f"confidence of {fit.precision:g}."
        )
    return f"The model's calibration is stale: {why} since. {meanwhile} Calibrate again."
