"""What one model gets right that another got wrong, and the reverse, on the same labelled rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from perdure.analysis.answers import Prediction, best_guesses
from perdure.analysis.batches import batches, label_set, require_a_class
from perdure.core.state import State
from perdure.data.labels import RowLabel
from perdure.data.notices import listed
from perdure.data.rows import Source
from perdure.errors import PerdureError

ROWS_KEPT = 100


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
    """

    examples: int
    before: float
    after: float
    drop: float
    fixed: dict[str, int]
    broken: dict[str, int]
    broken_rows: list[BrokenRow]


class HarmfulLessonError(PerdureError):
    """A lesson failed its check, and was not learnt. `comparison` has what it would have broken."""

    comparison: Comparison


def compare(
    earlier: State, later: State, source: Source, for_earlier: Source | None = None
) -> Comparison:
    """`for_earlier` is the same data as the earlier model reads it, if that differs."""
    old, multi_label = set(earlier.class_names), later.multi_label
    known, held, examples = old.union(later.class_names), set(), 0
    fixed: Counter[str] = Counter()
    broken: Counter[str] = Counter()
    broken_rows: list[BrokenRow] = []
    # F1's two terms, for each model on all classes and then on the old ones.
    twice_right, sizes = [0] * 4, [0] * 4
    rows = zip(_answered(earlier, for_earlier or source), _answered(later, source), strict=False)
    for (its_row, _, _, before), (row, cells, label, after) in rows:
        if its_row != row:
            raise PerdureError(f"The two models cannot use the same rows of {source.name}.")
        held |= label_set(label)
        truth, was, now = label_set(label) & known, label_set(before), label_set(after)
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
    require_a_class(held, earlier.class_names, source.name)
    scores = np.divide(twice_right, sizes).tolist()
    drop = round(100 * (scores[2] - scores[3]), 9)
    by_class = (dict(sorted(counts.items())) for counts in (fixed, broken))
    return Comparison(
        examples, scores[0], scores[1], drop, next(by_class), next(by_class), broken_rows
    )


def _answered(
    state: State, source: Source
) -> Iterator[tuple[int, Sequence[str], RowLabel, Prediction]]:
    for batch in batches(source, len(state.labels)):
        guesses = best_guesses(state, batch.features)
        yield from zip(batch.rows.tolist(), batch.cells, batch.labels, guesses, strict=True)


def require_harmless(comparison: Comparison, max_drop: float, where: str) -> None:
    if comparison.drop > max_drop:
        worst = [f"{name} ({n:,})" for name, n in Counter(comparison.broken).most_common()]
        error = HarmfulLessonError(
            f"The lesson would cost the model's classes {comparison.drop:.2f} points on {where}, "
            f"where {max_drop:g} may go, so it was not learnt and the model is as it was. "
            f"It would break answers of {listed(worst)}."
        )
        error.comparison = comparison
        raise error
