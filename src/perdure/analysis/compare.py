"""What one model gets right that another got wrong, and the reverse, on the same labelled rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from perdure.analysis.answers import Prediction, best_guesses
from perdure.analysis.batches import Encoded, present_names, require_a_class
from perdure.core.state import State
from perdure.data.rows import RowLabel
from perdure.errors import PerdureError, listed

ROWS_KEPT = 100
MAX_DROP = 1.0


@dataclass(frozen=True)
class BrokenRow:
    """A row that the later model gets wrong, where the earlier one did not."""

    cells: Sequence[str]
    label: RowLabel
    before: Prediction
    after: Prediction


@dataclass(frozen=True)
class Comparison:
    """Two models' best answers, row by row. Stored thresholds leave no row unanswered here.

    Attributes:
        examples: the rows of classes that either model predicts.
        before, after: each model's accuracy on them, or micro-F1 with several labels in a row.
        drop: by how many points that fell on the classes that the earlier model predicts, so that
            gains on new classes cannot hide it. It is negative for a rise.
        fixed, broken: for each class, the rows that became right and that became wrong.
        broken_rows: the first 100 of those that became wrong.
        taught: how many rows either model was taught. They are left out, unless `all_taught`.
    """

    examples: int
    before: float
    after: float
    drop: float
    fixed: dict[str, int]
    broken: dict[str, int]
    broken_rows: list[BrokenRow]
    taught: int = 0
    all_taught: bool = False

    def __str__(self) -> str:
        rows = f"{self.examples:,} {'taught ' * self.all_taught}example{'s' * (self.examples != 1)}"
        left_out = f" Taught rows left out: {self.taught:,}."
        return (
            f"From {self.before:.1%} to {self.after:.1%} on {rows}: "
            f"{sum(self.fixed.values()):,} fixed and {sum(self.broken.values()):,} broken, and "
            f"{0 - self.drop:+.2f} points on the earlier classes."
            f"{left_out * bool(self.taught and not self.all_taught)}"
        )


class HarmfulLessonError(PerdureError):
    """A change failed its check, and was not made. `comparison` has what it would have broken."""

    comparison: Comparison


def compare(
    earlier: State, later: State, data: Encoded, for_earlier: Encoded | None = None
) -> Comparison:
    """`for_earlier` is the same data as the earlier model reads it, if that differs."""
    for_earlier, multi_label = for_earlier or data, later.multi_label
    old = set(present_names(later, earlier.class_names))
    known, held, examples = old.union(later.class_names), set[str](), 0
    taught, usable = data.taught(later)
    taught = np.union1d(taught, for_earlier.taught(earlier)[0])
    all_taught = len(taught) == usable
    left_out = np.setdiff1d(taught[: 0 if all_taught else None], _mistaught(later, data))
    fixed: Counter[str] = Counter()
    broken: Counter[str] = Counter()
    broken_rows: list[BrokenRow] = []
    # F1's two terms, for each model on all classes and then on the old ones.
    twice_right, sizes = [0] * 4, [0] * 4
    rows = zip(_answered(earlier, for_earlier, left_out), _answered(later, data, left_out))  # noqa: B905
    for (its_row, _, _, before), (row, cells, label, after) in rows:
        if its_row != row:
            raise PerdureError(f"The two models cannot use the same rows of {data.name}.")
        truth, was, now = (set(present_names(later, one)) for one in (label, before, after))
        held |= truth
        truth &= known
        if not (truth or multi_label):
            continue
        examples += 1
        scored = [(truth, was), (truth, now)]
        if multi_label or truth <= old:
            scored += [(truth & old, was), (truth & old, now & old if multi_label else now)]
        for place, (true, given) in enumerate(scored):
            twice_right[place] += 2 * len(true & given)
            sizes[place] += len(true) + len(given)
        changed = was ^ now if multi_label else (was ^ now) & truth
        fixed.update(changed - (now ^ truth))
        broken.update(lost := changed & (now ^ truth))
        if lost and len(broken_rows) < ROWS_KEPT:
            broken_rows.append(BrokenRow(cells, label, before, after))
    where = f"the rows of {data.name} that were not taught" if len(left_out) else data.name
    require_a_class(held, sorted(old), where)
    scores = np.divide(twice_right, sizes).tolist()
    return Comparison(
        examples,
        before=scores[0],
        after=scores[1],
        drop=round(100 * (scores[2] - scores[3]), 9),
        fixed=dict(sorted(fixed.items())),
        broken=dict(sorted(broken.items())),
        broken_rows=broken_rows,
        taught=len(taught if all_taught else left_out),
        all_taught=all_taught,
    )


def _mistaught(state: State, data: Encoded) -> list[int]:
    """Rows that were taught under another label flatter nothing. Left out, they would hide harm."""
    return [
        index
        for batch in data
        for index, label, taught in zip(
            batch.indices.tolist(), batch.labels(state), state.taught_as(batch.keys), strict=True
        )
        if taught is not None and present_names(state, taught) != label
    ]


def _answered(
    state: State, data: Encoded, left_out: np.ndarray
) -> Iterator[tuple[int, Sequence[str], RowLabel, Prediction]]:
    for batch in data.without(left_out, state):
        labels, guesses = batch.rows.labels or (), best_guesses(state, batch.features)
        yield from zip(batch.indices.tolist(), batch.cells, labels, guesses, strict=True)


def allowed_drop(max_drop: float | None, check: object) -> float:
    if max_drop is not None and (check is None or not 0 <= max_drop <= 100):
        raise PerdureError("The largest drop is from 0 to 100 points, and needs rows to check.")
    return MAX_DROP if max_drop is None else max_drop


def require_harmless(
    comparison: Comparison, max_drop: float, where: str, change: str = "lesson"
) -> None:
    if comparison.drop > max_drop:
        worst = [f"{name} ({n:,})" for name, n in Counter(comparison.broken).most_common()]
        error = HarmfulLessonError(
            f"The {change} would cost the model's classes {comparison.drop:.2f} points on {where}, "
            f"where {max_drop:g} may go, so the model is as it was. "
            f"It would break answers of {listed(worst)}."
        )
        error.comparison = comparison
        raise error
