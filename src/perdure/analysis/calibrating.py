"""`calibrate`: a temperature for the confidence, and thresholds that reach a precision."""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np

from perdure.analysis.answers import novelty_or_none
from perdure.analysis.batches import (
    batches,
    columns_of,
    label_set,
    marked,
    replayable,
    require_a_class,
)
from perdure.analysis.reliability import Claims, Cut, Reliability
from perdure.core.calibration import Calibration, classes_digest
from perdure.core.record import row_keys
from perdure.core.state import State
from perdure.data.rows import Source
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
        cut: the precision and the coverage of the thresholds, if a precision was asked for.
    """

    stored: Calibration
    untaught: int
    error_before: float
    error_after: float
    cut: Cut | None


def calibrate(state: State, source: Source, precision: float | None) -> CalibrationReport:
    source = replayable(source)
    temperature, rows, error_before = _temperature(state, source)
    if rows < LEAST_ROWS:
        raise PerdureError(
            f"{source.name} has too few rows to calibrate on: {rows}. It takes {LEAST_ROWS} at "
            f"the least, and {FEW_ROWS} or more to do it well."
        )
    stored = Calibration(
        temperature, None, 0.0, 1.0, rows, state.examples, classes_digest(state.class_names)
    )
    scaled, columns = replace(state, calibration=stored), columns_of(state.class_names)
    parts, novelties = [], []
    for batch in batches(source, len(state.labels)):
        truth = marked(batch.labels, columns)
        parts.append(Claims.of(scaled.probabilities(batch.features), truth, state.multi_label))
        wanted = precision and not state.multi_label
        novelty = novelty_or_none(state, batch.features) if wanted else None
        novelties.append(np.zeros(len(parts[-1].right)) if novelty is None else novelty)
    claims, novelty = Claims.joined(parts), np.concatenate(novelties)
    is_taught = all(state.record.holds(row_keys(source, x)).all() for x in source.rows())
    earlier = source.name if is_taught else None
    if precision:
        if novelty.any() and (earlier or rows < FEW_ROWS):  # They do not show how far rows stray.
            novelty = novelty.clip(_PLAINLY_NOVEL)
        least, most = _promised(claims, novelty, precision, rows, source.name)
        stored = replace(stored, precision=precision, min_confidence=least, max_novelty=most)
    reliability = Reliability(np.array([stored.min_confidence]))
    reliability.add(claims, novelty <= stored.max_novelty)

    if earlier:
        _warn(
            f"The rows of {source.name} were taught ({earlier}), so the model is surer of them "
            "than it should be of new ones. Calibrate on rows that it has not seen."
        )
    if rows < FEW_ROWS:
        _warn(
            f"{rows} rows are too few to calibrate well, and fresh data may fall short of these "
            f"figures. Use {FEW_ROWS} or more."
        )
    cut = reliability.cuts[0] if precision else None
    return CalibrationReport(
        stored, int((~claims.taught).sum()), error_before, reliability.error, cut
    )


def _temperature(state: State, source: Source) -> tuple[float, int, float]:
    """The likeliest temperature, the number of rows, and the calibration error so far.

    The loss is summed on a grid of temperatures, so that no logits need be kept.
    """
    from scipy.interpolate import CubicSpline
    from scipy.special import logsumexp

    columns, held, rows = columns_of(state.class_names), set[str](), 0
    # A prior that favours 1 keeps rows that are all right from making every answer certain.
    losses, before = _LOG_TEMPERATURES**2, Reliability()
    for batch in batches(source, len(state.labels)):
        truth = marked(batch.labels, columns)
        probabilities = state.probabilities(batch.features)
        before.add(Claims.of(probabilities, truth, state.multi_label))
        held.update(*map(label_set, batch.labels))
        rows += len(truth)
        logits = state.logits(batch.features) * state.calibration.temperature
        for place, temperature in enumerate(np.exp(_LOG_TEMPERATURES)):
            if state.multi_label:
                losses[place] += np.logaddexp(
                    0, np.where(truth, -logits, logits) / temperature
                ).sum()
            else:
                totals = logsumexp(logits[truth.any(1)] / temperature, 1)
                losses[place] += totals.sum() - logits[truth].sum() / temperature
    require_a_class(held, state.class_names, source.name)
    finer = np.linspace(_LOG_TEMPERATURES[0], _LOG_TEMPERATURES[-1], 2_401)
    best = finer[CubicSpline(_LOG_TEMPERATURES, losses)(finer).argmin()]
    return math.exp(best), rows, before.error


def _promised(
    claims: Claims, novelty: np.ndarray, precision: float, rows: int, where: str
) -> tuple[float, float]:
    found = thresholds(claims, novelty, precision, SAFETY)
    if (
        found is None and rows < FEW_ROWS
    ):  # The warning of too few rows then takes the promise back.
        found = thresholds(claims, novelty, precision, 0.0)
    if found is None:
        needed = math.ceil(SAFETY**2 * precision / (1 - precision))
        cause = (
            f"has too few rows to show it, which takes {needed:,} right answers and no wrong one"
        )
        if rows >= needed:
            cause = "has too many errors even among the surest answers"
        raise PerdureError(
            f"No threshold reaches a precision of {100 * precision:g}%: {where} {cause}. Ask for "
            "less, give more rows, or check their labels with audit."
        )
    return found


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
            takes_all = end + 1 == len(confidence) and not claims.multi_label
            best = 0.0 if takes_all else float(confidence[end : end + 2].mean()), float(limit)
    return best


def _warn(message: str) -> None:
    warnings.warn(message, PerdureWarning, stacklevel=4)
