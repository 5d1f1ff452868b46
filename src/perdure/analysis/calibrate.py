"""`calibrate`: a temperature for the confidence, and thresholds that reach a precision."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from perdure.analysis.answers import novelty_or_none
from perdure.analysis.batches import Encoded, RowBatch, marked
from perdure.analysis.evaluate import Claims, ClassFigures, Cut, evaluate, held_out, warn_all_taught
from perdure.core.calibration import Calibration, classes_digest
from perdure.core.state import State
from perdure.errors import PerdureError, PerdureWarning

LEAST_ROWS = 10
FEW_ROWS = 200
SAFETY = 1.2816
"""Standard errors between the precision seen and the one promised: a one-sided 90% bound."""
_PLAINLY_NOVEL = 0.5
_LOG_TEMPERATURES = np.log(2) * np.arange(-6, 6.1, 0.5)
_FAMILIAR_SHARES = np.array([0.99, *np.arange(0.975, 0.3, -0.025)])


@dataclass(frozen=True)
class CalibrationReport:
    """The outcome of `Model.calibrate`, as measured on its own rows.

    Attributes:
        stored: what the model now holds.
        untaught: the rows of classes that the model does not predict.
        error_before, error_after: the calibration error.
        cut: the precision and the coverage of the thresholds, if there are any.
        classes: each class's figures, which include those two.
        taught: how many rows the model was taught. They are left out. If that is all of them,
            as `all_taught` says, nothing is fitted.
    """

    stored: Calibration
    untaught: int
    error_before: float
    error_after: float
    cut: Cut | None
    classes: dict[str, ClassFigures] = field(default_factory=dict, repr=False)
    taught: int = 0
    all_taught: bool = False


def calibrate(state: State, data: Encoded, precision: float | None) -> CalibrationReport:
    after = before = evaluate(state, data)
    stored = state.calibration
    if before.all_taught:
        warn_all_taught(
            data.name, "The model is as it was. Calibrate on rows that it has not seen."
        )
    else:
        stored = _fitted(state, data, held_out(state, data)[0], precision)
        after = evaluate(replace(state, calibration=stored), data)
        if stored.rows < FEW_ROWS:
            message = (
                f"{stored.rows} rows are too few to calibrate well, and fresh data may fall short "
                f"of these figures. Use {FEW_ROWS} or more."
            )
            warnings.warn(message, PerdureWarning, stacklevel=3)
    return CalibrationReport(
        stored,
        untaught=0 if state.multi_label else sum(after.untaught.values()),
        error_before=before.calibration_error,
        error_after=after.calibration_error,
        cut=after.stored_cut,
        classes=after.classes,
        taught=after.taught,
        all_taught=after.all_taught,
    )


def renewed(state: State, data: Encoded) -> Calibration | None:
    """A new fit for the stored precision, or None if it has none or these rows give none."""
    left_out, _, all_taught = held_out(state, data)
    if all_taught or not state.calibration.rows:
        return None
    try:
        return _fitted(state, data, left_out, state.calibration.precision)
    except PerdureError:
        return None


def _fitted(
    state: State, data: Encoded, left_out: np.ndarray, precision: float | None
) -> Calibration:
    plain = replace(state, calibration=Calibration())
    temperature, rows, known = _temperature(plain, data.without(left_out, state))
    if known < LEAST_ROWS:
        raise PerdureError(
            f"{data.name} has too few rows to calibrate on: {known} of the model's classes that it "
            f"was not taught. It takes {LEAST_ROWS} at the least, and {FEW_ROWS} or more to do it "
            "well."
        )
    digest = classes_digest(state.class_names)
    fit = Calibration(temperature, rows=rows, examples=state.examples, classes=digest)
    if not precision:
        return fit
    scaled, parts, novelties = replace(state, calibration=fit), [], []
    for batch in data.without(left_out, state):
        truth = marked(batch.labels(state), state.class_names)
        parts.append(Claims.of(scaled.probabilities(batch.features), truth, state.multi_label))
        novelty = None if state.multi_label else novelty_or_none(state, batch.features)
        novelties.append(np.zeros(len(parts[-1].right)) if novelty is None else novelty)
    claims = Claims(*map(np.concatenate, zip(*parts, strict=True)))
    novelty = np.concatenate(novelties)
    if novelty.any() and rows < FEW_ROWS:  # They do not show how far familiar rows stray.
        novelty = novelty.clip(_PLAINLY_NOVEL)
    for safety in (SAFETY, 0.0)[: 1 + (rows < FEW_ROWS)]:
        if found := thresholds(claims, novelty, precision, safety):
            least, most = found
            # With several labels 0 would mean 0.5.
            least = least or state.multi_label * float(claims.confidence.min())
            chosen = replace(fit, precision=precision, min_confidence=least, max_novelty=most)
            return replace(chosen, is_estimate=not safety)
    needed = math.ceil(SAFETY**2 * precision / (1 - precision))
    cause = f"has too few rows to show it, which takes {needed:,} right answers and no wrong one"
    if rows >= needed:
        cause = "has too many errors even among the surest answers"
    raise PerdureError(
        f"No threshold reaches a precision of {100 * precision:g}%: {data.name} {cause}. Ask for "
        "less, give more rows, or check their labels with audit."
    )


def _temperature(state: State, batches: Iterable[RowBatch]) -> tuple[float, int, int]:
    """The likeliest temperature, the number of rows, and how many of them bear on it.

    The loss is summed on a grid of temperatures, so that no logits need be kept.
    """
    from scipy.interpolate import CubicSpline
    from scipy.special import logsumexp

    # A prior that favours 1 keeps rows that are all right from making every answer certain.
    losses, rows, known = _LOG_TEMPERATURES**2, 0, 0
    for batch in batches:
        truth, logits = marked(batch.labels(state), state.class_names), state.logits(batch.features)
        counts = truth.any(1) | state.multi_label
        rows, known = rows + len(truth), known + int(counts.sum())
        for place, temperature in enumerate(np.exp(_LOG_TEMPERATURES)):
            scaled = logits / temperature
            totals = np.logaddexp(0, scaled) if state.multi_label else logsumexp(scaled, 1)[counts]
            losses[place] += totals.sum() - scaled[truth].sum()
    finer = np.linspace(_LOG_TEMPERATURES[0], _LOG_TEMPERATURES[-1], 2_401)
    return math.exp(finer[CubicSpline(_LOG_TEMPERATURES, losses)(finer).argmin()]), rows, known


def thresholds(
    claims: Claims, novelty: np.ndarray, precision: float, safety: float
) -> tuple[float, float] | None:
    """The least confidence and the most novelty that keep the most claims at `precision`.

    It is Wilson's lower bound on their precision, `safety` standard errors down, that must hold.
    """
    order = np.argsort(-claims.confidence, kind="stable")
    confidence, right = claims.confidence[order], claims.right[order]
    # A threshold cannot fall between equal confidences.
    is_last = np.diff(confidence, append=-1) < 0
    # Even the loosest limit turns away what is stranger than nearly all rows of taught classes.
    limits = (
        np.quantile(novelty[claims.taught], _FAMILIAR_SHARES, method="higher")
        if novelty.any()
        else [1.0]
    )
    best, most_kept = None, 0
    for limit in limits:
        allowed = novelty[order] <= limit
        kept, correct = allowed.cumsum(), (allowed & right).cumsum()
        surplus = safety * np.sqrt(kept * precision * (1 - precision))
        (ends,) = np.nonzero(is_last & (correct - precision * kept >= surplus - 1e-9))
        if len(ends) and kept[ends[-1]] > most_kept:
            end, most_kept = ends[-1], kept[ends[-1]]
            least = 0.0 if end + 1 == len(confidence) else float(confidence[end : end + 2].mean())
            best = least, float(limit)
    return best
