"""How well a model does on labelled rows, and whether its confidence can be trusted."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from perdure.analysis.answers import Lines, Sheet, labels_given, labels_guessed, table_html
from perdure.analysis.batches import Encoded, RowBatch, marked, require_a_class
from perdure.analysis.compare import Comparison
from perdure.core.calibration import staleness
from perdure.core.state import State
from perdure.errors import PerdureError, PerdureWarning
from perdure.storage import PathLike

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
class ClassFigures:
    """One class's figures, as shares. One with nothing to count is None.

    Attributes:
        stored_precision: under the stored thresholds, how often this answer is right.
        stored_coverage: under them, how many of this class's rows are answered.
    """

    examples: int
    recall: float | None
    precision: float | None
    f1: float | None
    stored_precision: float | None = None
    stored_coverage: float | None = None


@dataclass(frozen=True)
class Evaluation(Sheet):
    """Figures over the rows whose class the model predicts. Shares run from 0 to 1.

    As a table or a data frame it has a line for each class.

    Attributes:
        accuracy: the share of rows that are right. With several labels, right in all of them.
        balanced_accuracy: the mean recall of the classes that the data holds.
        calibration_error: the mean gap between confidence and accuracy, over 15 equal bins.
        confusion: for each label in the data, how often each class was predicted. It is empty
            for a multi-label model.
        untaught: the rows of each label that the model was never taught, or has dropped.
        micro_f1, macro_f1: F1 over all labels at once, and the mean F1 of the classes that the
            data holds or the model answered.
        reliability: accuracy by confidence.
        cuts: precision against coverage, over all rows, for a range of thresholds.
        stored_cut: the same for the thresholds that `calibrate` stored, if any.
        against: what changed from another model to this one, if that was asked.
        taught: how many rows the model was taught. They are left out, unless `all_taught`.
        stale: why the calibration no longer holds, if it does not.
    """

    examples: int
    accuracy: float
    balanced_accuracy: float
    calibration_error: float
    classes: dict[str, ClassFigures]
    confusion: dict[str, dict[str, int]]
    untaught: dict[str, int]
    micro_f1: float = 0.0
    macro_f1: float = 0.0
    multi_label: bool = False
    reliability: list[Bin] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    stored_cut: Cut | None = None
    against: Comparison | None = None
    taught: int = 0
    all_taught: bool = False
    stale: str | None = None

    def __str__(self) -> str:
        rows = f"{self.examples:,} {'taught ' * self.all_taught}example{'s' * (self.examples != 1)}"
        headline = f"Accuracy {self.accuracy:.1%} on {rows}"
        if self.multi_label:
            headline = (
                f"Micro F1 {self.micro_f1:.3f} and macro F1 {self.macro_f1:.3f} on {rows}; all "
                f"labels right in {self.accuracy:.1%}"
            )
        left_out = f" Taught rows left out: {self.taught:,}."
        return (
            f"{headline}; mean recall {self.balanced_accuracy:.1%}; calibration error "
            f"{self.calibration_error:.3f}.{left_out * bool(self.taught and not self.all_taught)}"
        )

    def to_json(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)

    def plot(self, path: PathLike) -> None:
        """Save the confusion matrix as PNG, PDF or SVG, by the ending of `path`."""
        from perdure.analysis import plots

        if self.multi_label:
            raise PerdureError("A multi-label model has no confusion matrix.")
        plots.save(plots.confusion(self), path)

    def plot_reliability(self, path: PathLike) -> None:
        """Save accuracy against confidence, and precision against coverage, as `plot` does."""
        from perdure.analysis import plots

        plots.save(plots.reliability(self), path)

    def _lines(self) -> Lines:
        shown = ["examples", "recall", "precision", "f1"]
        shown += ["stored_precision", "stored_coverage"] * bool(self.stored_cut)
        figures = self.classes.items()
        return ["class", *shown], ([c, *(getattr(one, x) for x in shown)] for c, one in figures)

    def _repr_html_(self) -> str:
        pictures = []
        if find_spec("matplotlib"):
            from perdure.analysis import plots

            drawn = [plots.confusion] * (not self.multi_label) + [plots.reliability]
            pictures = [plots.as_png(draw(self)) for draw in drawn]
        return table_html(*self._lines(), caption=str(self), pictures=pictures)


class Claims(NamedTuple):
    """What a model says of labelled rows: each one's best class, or each label that it may have.

    `taught` is whether the model could have been right. All three are [claims].
    """

    confidence: np.ndarray
    right: np.ndarray
    taught: np.ndarray

    @classmethod
    def of(cls, probabilities: np.ndarray, truth: np.ndarray, multi_label: bool) -> "Claims":
        """From probabilities and true classes, both [rows, classes]."""
        if multi_label:  # Most labels are plainly absent, and would drown the others.
            made = probabilities >= _FAINTEST_LABEL
            return cls(probabilities[made], truth[made], made[made])
        best = np.arange(len(truth)), probabilities.argmax(1)
        return cls(probabilities[best], truth[best], truth.max(1))


class _Tally:
    """Counts what a model gets right, as batches pass."""

    def __init__(self, state: State, batches: Iterable[RowBatch]) -> None:
        self.state, classes = state, len(state.predicted)
        self.rows = self.examples = self.wholly_right = 0
        self.labels: Counter[str] = Counter()
        self.pairs: Counter[tuple[str, str]] = Counter()
        self.guessed, self.right, self.given, self.kept, self.covered = np.zeros((5, classes), int)
        self.bins = np.zeros((3, BINS))  # Answers, confidence and right answers.
        self.cuts = np.zeros((2, len(THRESHOLDS)), int)  # Answers and right answers.
        for batch in batches:
            self._add(batch)

    def _add(self, batch: RowBatch) -> None:
        state, stored = self.state, self.state.calibration
        labels, names = batch.labels(state), state.class_names
        probabilities, truth = state.probabilities(batch.features), marked(labels, names)
        guessed, counts = labels_guessed(state, probabilities), truth.any(1) | state.multi_label
        self.rows, self.examples = self.rows + len(truth), self.examples + int(counts.sum())
        self.wholly_right += int((guessed == truth).all(1).sum())
        self.guessed += guessed[counts].sum(0)
        self.right += (guessed & truth).sum(0)
        self.labels.update(name for row in labels for name in row)
        if not state.multi_label:
            answers = zip(labels, guessed.argmax(1).tolist(), strict=True)
            self.pairs.update((label, names[answer]) for (label,), answer in answers)

        novelty = state.novelty(batch.features) if stored.max_novelty < 1 else None
        given = labels_given(
            state, probabilities, stored.min_confidence, stored.max_novelty, novelty
        )
        self.given += given.sum(0)
        self.kept += (given & truth).sum(0)
        self.covered += (truth & (given if state.multi_label else given.any(1, keepdims=True))).sum(
            0
        )

        confidence, right, taught = Claims.of(probabilities, truth, state.multi_label)
        made = confidence >= THRESHOLDS[:, None]
        self.cuts += [made.sum(1), (made & right).sum(1)]
        bins = np.ceil(confidence[taught] * BINS).astype(int).clip(1, BINS) - 1
        self.bins += [np.bincount(bins, x, BINS) for x in (None, confidence[taught], right[taught])]

    @property
    def true_labels(self) -> int:
        return sum(self.labels[name] for name in self.state.class_names)

    def cut(self, least: float, answers: int, right: int) -> Cut:
        covered = (right, self.true_labels) if self.state.multi_label else (answers, self.rows)
        return Cut(least, _share(right, answers), _share(*covered) or 0.0)

    @property
    def stored_cut(self) -> Cut:
        return self.cut(self.state.calibration.min_confidence, self.given.sum(), self.kept.sum())

    def figures(self, column: int, name: str) -> ClassFigures:
        held, right, guessed = self.labels[name], self.right[column], self.guessed[column]
        stored = _share(self.kept[column], self.given[column]), _share(self.covered[column], held)
        shares = _share(right, held), _share(right, guessed), _share(2 * right, held + guessed)
        return ClassFigures(held, *shares, *(stored if self.state.calibration.precision else ()))


def held_out(state: State, data: Encoded) -> tuple[np.ndarray, int, bool]:
    """The indices to leave out, how many rows were taught, and whether that is all of them."""
    taught, rows = data.taught(state)
    return taught[: 0 if len(taught) == rows else None], len(taught), len(taught) == rows


def warn_all_taught(name: str, outcome: str) -> None:
    message = f"All rows of {name} were taught, so they cannot show how new rows fare. {outcome}"
    warnings.warn(message, PerdureWarning, stacklevel=4)


def evaluate(state: State, data: Encoded) -> Evaluation:
    left_out, taught, all_taught = held_out(state, data)
    tally, names = _Tally(state, data.without(left_out, state)), state.class_names
    where = f"the rows of {data.name} that were not taught" if len(left_out) else data.name
    require_a_class(tally.labels, names, where)
    confusion: dict[str, dict[str, int]] = {}
    for (label, answer), count in sorted(tally.pairs.items()):
        confusion.setdefault(label, {})[answer] = count
    classes = {name: tally.figures(column, name) for column, name in enumerate(names)}
    answers, confidence, right = tally.bins
    return Evaluation(
        examples=tally.examples,
        accuracy=tally.wholly_right / tally.examples,
        balanced_accuracy=_mean(one.recall for one in classes.values()),
        calibration_error=float(np.abs(confidence - right).sum() / max(answers.sum(), 1)),
        classes=classes,
        confusion=confusion,
        untaught={label: n for label, n in sorted(tally.labels.items()) if label not in classes},
        micro_f1=float(2 * tally.right.sum() / (tally.true_labels + tally.guessed.sum())),
        macro_f1=_mean(one.f1 for one in classes.values()),
        multi_label=state.multi_label,
        reliability=[Bin(int(n), sure / n, ok / n) for n, sure, ok in tally.bins.T.tolist() if n],
        cuts=list(map(tally.cut, THRESHOLDS.tolist(), *tally.cuts)),
        stored_cut=tally.stored_cut if state.calibration.precision else None,
        taught=taught,
        all_taught=all_taught,
        stale=staleness(state),
    )


class Measurement(NamedTuple):
    """A row of an untaught class counts as wrong, so that any two versions can be compared.

    Attributes:
        rows: those that were scored.
        taught, all_taught: as in `Evaluation`.
        precision, coverage: under the thresholds in force, as in `Cut`.
    """

    rows: int
    taught: int
    all_taught: bool
    accuracy: float
    precision: float | None
    coverage: float


def measure(state: State, data: Encoded) -> Measurement:
    """The few figures that a service watches. It refuses no data, and warns of nothing."""
    left_out, taught, all_taught = held_out(state, data)
    tally = _Tally(state, data.without(left_out, state))
    accuracy, cut = tally.wholly_right / tally.rows, tally.stored_cut
    return Measurement(tally.rows, taught, all_taught, accuracy, cut.precision, cut.coverage)


def _mean(shares: Iterable[float | None]) -> float:
    return float(np.mean([share for share in shares if share is not None]))


def _share(part: int, whole: int) -> float | None:
    return float(part / whole) if whole else None
